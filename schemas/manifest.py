"""What a run and a saved analysis record about themselves. docs/reference/format.md describes each field."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, FiniteFloat, model_validator

from .findings import Finding
from .kinds import NUMBERS, TEXT, ModelKind
from .sampling import Sampling
from .sites import MAX_NUMBER, READABLE, SITES, Site, parse_sites, stored_sites
from .spelling import AnswerRules
from .units import Inner

FORMAT = 2
MAX_CHUNK_VALUES = 2**22
PATTERN_CHUNK = 2048
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._+-]{0,127}$"

Name = Annotated[str, Field(pattern=NAME_PATTERN)]
Count = Annotated[int, Field(ge=0, lt=2**53)]
Text = Annotated[str, Field(max_length=4096)]  # with any constraint, pydantic also refuses lone surrogates
Positive = Annotated[int, Field(gt=0, lt=2**53)]
_ARRAY = rf"(activations|means|patterns)/({'|'.join(READABLE)})_[0-9]+"
_RUN_FILE = (
    rf"^(((activations|means|patterns)/|{_ARRAY}/)?zarr\.json"
    r"|tables/[a-z]+\.parquet|(shards|tails|tokenizer)\.json|readout\.safetensors)$"
)
RunChecksums = dict[Annotated[str, Field(pattern=_RUN_FILE)], str]
_Shard = Annotated[str, Field(pattern=rf"^{_ARRAY}/c\.[0-9]+\.0$")]
ShardChecksums = dict[_Shard, str]
ShardTails = dict[_Shard, tuple[Count, str]]
"""Each shard's size, and the checksum of its end, which has those of its chunks."""
_RESULT_FILE = r"^([a-z_]+\.parquet|(arrays|piece\.[0-9]+)\.safetensors)$"
ResultChecksums = dict[Annotated[str, Field(pattern=_RESULT_FILE)], str]
Dtype = Literal["float32", "bfloat16", "float16"]
Codec = Literal["lz4", "zstd", "none"]
READOUT = "readout.safetensors"


class Settings(BaseModel):
    """What decides a run's numbers. A run resumes only under equal settings."""

    weights: str
    examples: str
    dtype: Dtype
    layers: list[Annotated[int, Field(ge=0, le=MAX_NUMBER)]]
    at: list[Text]
    predict: bool
    sites: list[Text] = []
    """Empty for the stream, which is the default."""


class Signature(BaseModel):
    """A sketch of what a model computes from some inputs, in float32."""

    inputs: list[Annotated[list[int | FiniteFloat], Field(min_length=1)]] = Field(min_length=1)
    values: list[FiniteFloat]
    tolerance: FiniteFloat
    """How far rounding can move a value."""
    hooks: list[Text] = []
    """Where the model had a user's hooks. One may act only on inputs that are not among these."""
    end_tokens: list[int] = []
    """Those that end a prediction."""

    def matches(self, other: "Signature") -> bool:
        if len(self.values) != len(other.values):
            return False
        return all(abs(a - b) <= self.tolerance for a, b in zip(self.values, other.values, strict=True))


class ArrayInfo(BaseModel):
    shape: tuple[Count, Positive]
    dtype: Dtype
    """As it lies on disk."""
    codec: Codec


class ModelInfo(BaseModel):
    name: Text
    origin: Literal["hub", "folder", "memory"]
    revision: Text | None = None
    family: str
    n_layers: Positive
    width: Positive
    inner: Inner | None = None
    """Recorded by a run that stores heads or neurons."""
    parallel: bool
    whole_mlp: bool = True
    """False if a block scales the stream after its MLP, or adds something else."""
    random_init: bool = False
    spread: bool = False
    config: dict[str, Any] = {}


class ModelId(BaseModel):
    """Enough to tell whether another run is of the same model."""

    name: Text
    revision: Text | None = None
    random_init: bool = False
    dtype: Text | None = None
    weights: Text | None = None

    def is_same(self, other: "ModelId") -> bool:
        """In another dtype the weights have another digest, and then the name and the revision decide."""
        if self.weights and other.weights and self.dtype == other.dtype:
            return self.weights == other.weights
        revisions = {self.revision, other.revision} - {None}
        names = {each.name.rpartition("/")[2] for each in (self, other)}
        return len(names) == 1 and len(revisions) < 2 and self.random_init == other.random_init


class Generation(BaseModel):
    """How a run's continuations were made."""

    sampling: Sampling
    source: str
    """A digest of all that decides their tokens."""
    request: str
    """A digest of all else that decides the run's examples."""


class TaskInfo(BaseModel):
    name: Text
    options: dict[str, Any] = {}
    groups: dict[str, str] = {}
    """For a mark, the label whose values a probe keeps within one fold."""
    sample: int | None = None
    seed: int = 0
    bos: bool | None = None
    date: str | None = None
    generation: Generation | None = None
    around: tuple[str, str] | None = None
    """The text before and after each example's own, if it is the same for all."""
    answers: AnswerRules | None = None
    """A run that lacks them may be outdated: see store/outdated.py."""
    notes: list[str] = []


class Layout(BaseModel):
    n_examples: Count
    n_tokens: Count
    n_rows: Count
    n_parts: Positive
    part_rows: Positive
    chunk_rows: Positive
    part_means: Count = 0
    part_keys: list[Positive] = []
    """In a run with patterns, the lines that each part has of them: a row at position p has p + 1."""

    @property
    def groups(self) -> list[str]:
        """The Zarr groups that the run has lines for."""
        sizes = {"activations": self.n_rows, "means": self.part_means, "patterns": len(self.part_keys)}
        return [group for group, size in sizes.items() if size]

    def shape(self, group: str) -> tuple[int, int, int]:
        """The rows in an array of a Zarr group, in each of its shards, and in each chunk."""
        if group == "patterns":
            chunk = min(most := max(self.part_keys), PATTERN_CHUNK)
            part = -(-most // chunk) * chunk
            return self.n_parts * part, part, chunk
        rows, part = (self.n_examples, self.part_means) if group == "means" else (self.n_rows, self.part_rows)
        return rows, part, min(part, self.chunk_rows)

    def filled(self, group: str, part: int) -> int:
        """How many rows of its shard a part writes."""
        rows, part_rows, _ = self.shape(group)
        return (
            self.part_keys[part] if group == "patterns" else max(min(rows - part * part_rows, part_rows), 0)
        )

    def arrays(self, sites: Sequence[Site]) -> list[tuple[str, Site]]:
        """Each array of these sites, with its group."""
        return [
            (group, site)
            for group in self.groups
            for site in sites
            if (group == "patterns") == (site.name == "pattern")
        ]


def array_width(site: Site, width: int, inner: Inner | None) -> int:
    if site.name in SITES:
        return width
    if not inner:
        raise ValueError("it does not say how many heads and neurons a layer has")
    return inner.width(site.name)


def plan_arrays(
    settings: Settings, layout: Layout, width: int, inner: Inner | None, codec: Codec
) -> dict[str, ArrayInfo]:
    """A run's arrays, by their paths. Only with no codec do 16-bit values stay 16 bits."""
    return {
        f"{group}/{site}": ArrayInfo(
            shape=(layout.shape(group)[0], array_width(site, width, inner)),
            dtype=settings.dtype if codec == "none" and group != "means" else "float32",
            codec=codec,
        )
        for group, site in layout.arrays(stored_sites(settings.layers, settings.sites))
    }


class ReadoutInfo(BaseModel):
    """logits = cap(scale * (norm(stream) @ unembedding.T + bias))"""

    norm: Literal["rms", "layer", "none"]
    eps: Annotated[FiniteFloat, Field(ge=0)] = 0.0
    scale: FiniteFloat = 1.0
    soft_cap: FiniteFloat | None = None


class Manifest(BaseModel):
    format: int = FORMAT
    name: Name
    id: Annotated[str, Field(pattern=r"^[0-9]{1,9}-[0-9a-f]{12}$")]
    replaces: list[str] = []
    complete: bool = False
    settings: Settings
    model: ModelInfo
    task: TaskInfo
    options: dict[str, Any] = {}
    signature: Signature | None = None
    layout: Layout
    arrays: dict[str, ArrayInfo] = {}
    readout: ReadoutInfo
    shared: bool
    checks: dict[str, float | None]
    device: str
    batch_tokens: Positive | None = None
    versions: dict[str, str]
    columns: dict[Name, bool | Count | float | Text | None] = {}
    files: RunChecksums = {}

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> Self:
        """Rows are found by this arithmetic, so it must hold before any is read."""
        layout, layers = self.layout, self.settings.layers
        if not layers or layers != sorted(set(layers)) or layers[-1] >= self.model.n_layers:
            raise ValueError("its layers are not some of the model's, in order")
        if layout.n_parts != -(-(layout.n_rows or layout.n_examples) // layout.part_rows):
            raise ValueError("its parts do not add up to its rows")
        if layout.part_rows % layout.chunk_rows:
            raise ValueError("its chunks do not fit its parts")
        sites = self.settings.sites
        if sites != parse_sites(sites, READABLE) or not layout.groups:
            raise ValueError("its sites are not in order, or it has none")
        if len(layout.part_keys) != (layout.n_parts if "pattern" in sites else 0):
            raise ValueError("its patterns do not fit its parts")
        planned = plan_arrays(self.settings, layout, self.model.width, self.model.inner, self.codec)
        for path, array in planned.items():
            if layout.shape(path.partition("/")[0])[2] * array.shape[1] > MAX_CHUNK_VALUES:
                raise ValueError("its chunks are too large")
        if self.format == 1:
            self.arrays = planned
        elif self.arrays != planned:
            raise ValueError("its arrays are not those of its settings")
        return self

    @property
    def codec(self) -> Codec:
        return next(iter(self.arrays.values())).codec if self.arrays else "lz4"

    @property
    def sites(self) -> list[Site]:
        return stored_sites(self.settings.layers, self.settings.sites)

    @property
    def model_id(self) -> ModelId:
        known = self.model.model_dump(include={"name", "revision", "random_init"})
        return ModelId(**known, dtype=self.settings.dtype, weights=self.settings.weights)

    @property
    def kind(self) -> ModelKind:
        return NUMBERS if self.model.family == "toy" else TEXT


class AutoencoderSummary(BaseModel):
    """What made a site of features, and how well it fitted."""

    source: Text
    weights: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
    """The checksum of its file in `autoencoders/`."""
    reads: tuple[str, Count]
    writes: tuple[str, Count]
    explained: float
    active: float
    tested: Count
    """The tokens that those two were measured on."""
    scale: float
    """What it divides a token by, on average. Most divide by nothing."""
    outsized: bool
    """Whether first tokens are far larger than others, and so are left out of pools and edits of all tokens."""
    notes: list[str] = []


class SiteSummary(BaseModel):
    """A site that was added to a run."""

    name: Name
    layer: Count
    width: Positive
    at: Text
    count: Count
    starts: list[int]
    """The least key that each piece can hold."""
    autoencoder: AutoencoderSummary | None = None


class LabelSummary(BaseModel):
    """The summary of a result of `label`."""

    holds: dict[str, str]
    tables: dict[str, Literal["examples", "tokens", "marks", "sites"]]
    in_place_of_own: list[str]
    replaces: list[str]
    number: int
    answers: AnswerRules | None = None
    """In one that `rescore` saved."""
    joins: str = ""
    """There, a digest of how they spell answers, if that is not as the run did."""
    site: SiteSummary | None = None


class Read(BaseModel):
    """All that a result read, each by name with a digest. It is current while they match."""

    runs: dict[Name, Text] = {}
    labels: dict[Name, dict[str, Text]] = {}
    """By run. A digest is empty for a label of the run's own, and for one that was looked for and not found."""
    results: dict[Name, Text] = {}
    files: dict[Text, Text] = {}


class Analysis(BaseModel):
    format: int = FORMAT
    id: Name
    kind: Name
    version: int
    run: str
    run_id: str
    params: dict[str, Any]
    summary: dict[str, Any] = {}
    notes: list[str] = []
    finding: Finding | None = None
    read: Read | None = None
    model: ModelId | None = None
    answers_as_tokens: bool = False
    """False if any answers that it scored were joined by rules about punctuation: see store/outdated.py."""
    leaves_out_fitted: bool = False
    """False if it would have scored a tuned lens or a subspace on the samples that those were fitted on."""
    labels: dict[str, str] | None = None
    """The part of `read` that is about its own run's labels, which is all that an earlier result has."""
    labels_of: str | None = None
    """The run that those were added to, if it is another."""
    files: ResultChecksums = {}

    @property
    def leaks(self) -> str | None:
        """Why its samples may not be held out."""
        source = self.params.get(
            {"lens": "tuned", "probe": "subspace", "umap": "subspace"}.get(self.kind, "")
        )
        if source and not self.leaves_out_fitted and "example" not in self.params:
            return f"it may count samples that {source} was fitted on"
        return None

    def asks(self, params: Mapping[str, Any]) -> bool:
        """Whether these are its parameters, but for any that it lacks and that they do not use."""
        unused = {
            name for name, value in params.items() if value is None or value is False
        } - self.params.keys()
        return self.params == {name: value for name, value in params.items() if name not in unused}

    @model_validator(mode="after")
    def _says_what_it_adds(self) -> Self:
        """A run's tables are put together by this."""
        if self.kind == "label" and (own := LabelSummary(**self.summary)).holds.keys() != own.tables.keys():
            raise ValueError("its labels are not those of its tables")
        return self
