"""Reading a run."""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, Self

import numpy as np
import polars as pl

from ..schemas.manifest import READOUT, Manifest
from ..schemas.sites import (
    ALL_SITES,
    HEAD_SITES,
    READABLE,
    SITES,
    STREAM,
    Names,
    Numbers,
    Site,
    choose_layers,
    format_numbers,
    from_the_end,
    is_every_token,
    make_site,
    parse_marks,
    parse_names,
    require_site,
    sweep,
)
from ..schemas.units import Units, by_head, parse_units, require_within
from ..system.errors import InputError, StoreError, require_choice, unknown
from ..system.memory import BYTES_PER_CELL, FEWER, require_memory
from ..system.terminal import caution
from .added_sites import AddedSite, add_array, places_by_value
from .answers import AnswerLabels
from .catalog import Catalog
from .disk.exact import EXACT, ExactVectors
from .disk.folder import Folder
from .introductions import Facts, as_html, as_text, facts_of, in_short
from .labels.added import KEYS, SITE
from .labels.api import label
from .labels.expressions import with_next_token
from .labels.tables import LabelledRun, gather
from .patterns import Patterns
from .projections import Projection
from .readout import Readout
from .rounding import UNIT, Ruined, Spared, named, ruined_rows
from .selecting import stored_tokens

KEY = ["example_id", "position"]
NOT_JUST_MLP = (
    "After its MLP, a layer of this model also scales the stream or adds an input of its own. mlp_out is resid_post "
    "less resid_mid, so it holds all of that, and what is put down to an MLP may not be its doing."
)


@dataclass(frozen=True)
class Activations:
    """`values` (n, width), and a row of `index` for each."""

    values: np.ndarray
    index: pl.DataFrame


class Run(LabelledRun):
    """One model over one set of examples. Get one from `Store.run`."""

    def __init__(self, store: Catalog, folder: Folder, manifest: Manifest) -> None:
        super().__init__(store, folder, manifest)
        self._arrays = set(manifest.sites)
        self._announced: set[str] = set()
        self.spared = Spared()

    @classmethod
    def open(cls, store: Catalog, name: str) -> "Run":
        """A finished run."""
        found = store.run_files(name)
        found.require_complete()
        return cls(store, found.folder, found.manifest)

    def __repr__(self) -> str:
        return as_text(*self._introduction())

    def _repr_html_(self) -> str:
        return as_html(*self._introduction())

    def _introduction(self) -> tuple[str, Facts]:
        return f"Run {self.name!r}: {in_short(self)}", facts_of(self)

    def activations(
        self,
        site: str,
        layer: int | Iterable[int] | None = None,
        *,
        at: Names | None = None,
        where: str | None = None,
        head: int | None = None,
    ) -> Activations:
        """A site's values at some marks (by default at every stored token), by example and position.

        A site that has heads gives them side by side, or only `head`. A list of layers gives (n, layers, width).
        An added site needs no layer.
        """
        if isinstance(site, str) and site not in ALL_SITES:
            self.refresh()
            require_choice("site", site, [*READABLE, *self.additions.sites])
            index = self.samples(at=at, where=where)
            return Activations(self.values(make_site(*self.added_site(site).site, head), index), index)
        if not isinstance(site, str) or isinstance(layer, str | None):
            raise InputError(
                'This takes one site, and a layer or a list of them: activations("resid_post", [0, -1]).'
            )
        several = isinstance(layer, Iterable)
        layers = [
            self.choose_layers(each)[0] for each in (layer if several else [layer])
        ] or self.choose_layers([])
        run = self.sparing(chosen := [make_site(site, each, head) for each in layers])
        index = run.samples(at=at, where=where)
        run.announce(chosen)
        if head is not None:
            self.choose_heads([f"{each}.{head}" for each in layers], layers)
        if not several:
            return Activations(self.values(chosen[0], index), index)
        shape = index.height, len(chosen), self.width_of(chosen[0])
        require_memory(4 * prod(shape), f"{index.height:,} values of {len(chosen)} layers", FEWER)
        values = np.empty(shape, np.float32)
        for place, each in enumerate(chosen):
            values[:, place] = self.values(each, index)
        return Activations(values, index)

    def add_labels(self, source: Any = None, **options: Any) -> pl.DataFrame:
        """Add or replace labels or marks, from a frame or a file. It takes the options of `label`."""
        return label(self, source=source, **options)

    def add_site(
        self, name: str, values: Any, *, at: Names | None = None, where: str | None = None, layer: int = 0
    ) -> None:
        """Add or replace a site of your own. `values` (n, width) is in the order of `samples(at=at, where=where)`.

        It is kept as float32. `layer` only says where tables and charts put it.
        """
        self.refresh()
        n_layers, marks = self.manifest.model.n_layers, ",".join(parse_marks(at)) or "all"
        require_choice("layer", layer := from_the_end(layer, n_layers), range(n_layers))
        add_array(self, name, values, self.samples(at=at, where=where), marks, int(layer))

    def added_site(self, name: str) -> AddedSite:
        self.look_for(SITE + name)
        require_choice("added site", name, self.additions.sites)
        return AddedSite(self.additions.sites[name])

    @cached_property
    def readout(self) -> Readout:
        """Call it on vectors (n, width) for the logits (n, vocabulary)."""
        self.require_readout()
        return Readout.from_bytes(self.manifest.readout, self.read(READOUT))

    def projection(self, site: Site) -> Projection:
        """What takes `z` or `neurons` of a layer into the stream."""
        return Projection.of(self.readout.tensors, site.array)

    @cached_property
    def answers(self) -> AnswerLabels:
        return AnswerLabels(self)

    @cached_property
    def patterns(self) -> Patterns:
        return Patterns(self, self.tokens)

    @property
    def n_heads(self) -> int:
        """In a layer of a run that stores heads."""
        return self.manifest.model.inner.heads if self.manifest.model.inner else 0

    @property
    def samples_per_prompt(self) -> int:
        made = self.manifest.task.generation
        return made.sampling.samples if made else 1

    def width_of(self, site: Site) -> int:
        if site.is_added:
            return self.added_site(site.name).width
        self.terms(site)
        if not (inner := self.manifest.model.inner) or site.name in SITES:
            return self.width
        if site.name == "neurons":
            return inner.neurons
        heads = inner.heads if site.head is None else 1
        if site.name == "pattern":
            return heads * self.patterns.longest
        return heads * (inner.head_size if site.name == "z" else self.width)

    @property
    def prompt_marks(self) -> pl.DataFrame:
        """The lines of `marks` that are not on generated tokens."""
        if not self.manifest.task.generation:
            return self.marks
        return self.marks.join(self.tokens.filter("generated"), on=KEY, how="anti", maintain_order="left")

    def samples(self, *, at: Names | None = None, where: str | None = None) -> pl.DataFrame:
        """The `index` that `activations` would return."""
        names = parse_marks(at)
        self.look_for_marks(names)
        if names in ([], ["all"]):
            index = self._with_examples(self._chosen_tokens(where))
        else:
            index = self._with_examples(self._marked(names))
            if where is not None:
                index = index.filter(self.scoped_sql().matches(index, where))
        if names != ["mean"] and (index["row_id"].null_count() or not self.manifest.layout.n_rows):
            raise self.lacks(names)
        return self._as_index(index)

    def samples_at(self, keys: pl.DataFrame) -> pl.DataFrame:
        """The `samples` of some stored tokens, which are given by `example_id` and `position`."""
        return self._as_index(self._with_examples(self._tokens_at(keys)))

    def _as_index(self, lines: pl.DataFrame) -> pl.DataFrame:
        index = lines.select(*KEY, "row_id", pl.exclude(*KEY, "row_id"))
        return (
            index.filter(self.unruined(*self.locate(index))) if self.spared.sites and index.height else index
        )

    def sparing(self, sites: Iterable[Site]) -> Self:
        """The run without the samples at which rounding has ruined any of these. Most runs have none."""
        if not (doubtful := self._doubtful(sites) - self.spared.sites):
            return self
        run = copy(self)
        run.spared = Spared(self.spared.sites | doubtful)
        return run

    def require_unruined(self, sites: Iterable[Site]) -> None:
        """Samples that were chosen before the run was `sparing` these sites may be ruined there."""
        if doubtful := self._doubtful(sites) - self.spared.sites:
            raise Ruined(doubtful)

    def unruined(self, group: str, rows: np.ndarray, further: bool = False) -> np.ndarray:
        """Which rows are sound at all the sites that it is `sparing`. `further` rows are counted with the last."""
        sound = np.ones(len(rows), bool)
        for part, lines in self.parts(group, rows) if self.spared.sites else ():
            for terms in map(self.terms, self.spared.sites):
                after, before = (self.read_rows(f"{group}/{term}", part, rows[lines]) for term in terms)
                sound[lines] &= ~ruined_rows(after, after - before, self.manifest.settings.dtype)
        self.spared.count(sound, further)
        return sound

    def _doubtful(self, sites: Iterable[Site]) -> frozenset[Site]:
        """Those that are differences of 16-bit arrays, in a run that did not keep the worst exactly."""
        if self.manifest.settings.dtype not in UNIT or EXACT in self.manifest.files:
            return frozenset()
        return frozenset(site for site in sites if len(self.terms(site)) == 2)

    @cached_property
    def _exact(self) -> ExactVectors:
        return ExactVectors(self.checked(EXACT))

    def lacks(self, marks: list[str]) -> InputError:
        return InputError(
            f"The run {self.name!r} was extracted only at {', '.join(self.manifest.settings.at)}, and so lacks "
            f"activations at {', '.join(marks) or 'tokens'}."
        )

    def _marked(self, names: list[str]) -> pl.DataFrame:
        kept = self.manifest.settings.at
        if "mean" in names:
            if len(names) > 1:
                raise InputError("A mean is not a position: ask for `mean` apart from other marks.")
            if "mean" not in kept:
                raise InputError(f"The run {self.name!r} has no means. Extract it with --at mean.")
            nothing = pl.lit(None, pl.Int64)
            return self.examples.drop_nulls("mean_row").select(
                "example_id", position=nothing, row_id=nothing, mark=pl.lit("mean")
            )
        for name in names:
            if name not in (known := self.mark_names + ["mean"] * ("mean" in kept)):
                raise InputError(f"{unknown('mark', name, known).message} `label` adds one, with --mark.")
        marks = self.marks.filter(pl.col("mark").is_in(names))
        return marks.join(self._tokens_at(marks[KEY]), on=KEY, how="left", maintain_order="left")

    def _chosen_tokens(self, where: str | None) -> pl.DataFrame:
        size = BYTES_PER_CELL * len(self.columns("tokens", "examples"))
        if where is None:
            if self.only is None:
                layout = self.manifest.layout
                count = layout.n_tokens if "all" in self.manifest.settings.at else layout.n_rows
                require_memory(size * count, f"{count:,} samples", FEWER)
            return self._tokens_at(None)
        keys, count = [pl.DataFrame(schema=dict.fromkeys(KEY, pl.Int64))], 0
        for batch in stored_tokens(self, where, KEY):
            keys.append(batch)
            count += batch.height
            require_memory(size * count, f"{count:,} samples and more", FEWER)
        return self._tokens_at(pl.concat(keys, how="vertical_relaxed"))

    def _tokens_at(self, keys: pl.DataFrame | None) -> pl.DataFrame:
        """With None, those that have rows."""
        columns = self.columns(*KEYS)
        pieces = (with_next_token(piece, columns) for piece in self.pieces("tokens"))
        return gather(pieces if keys is not None else (each.drop_nulls("row_id") for each in pieces), keys)

    def _with_examples(self, lines: pl.DataFrame) -> pl.DataFrame:
        examples = self.lines_of("examples", lines["example_id"].unique())
        return lines.join(examples, on="example_id", how="left", maintain_order="left").sort(
            KEY, maintain_order=True
        )

    def sampled(self, count: int, at: Names | None, where: str | None, seed: int) -> list[int]:
        """A seeded choice among the examples that have such samples."""
        if where is None:
            ids = self.marks["example_id"].unique()
        elif is_every_token(at):
            batches = (batch["example_id"].unique() for batch in stored_tokens(self, where, ["example_id"]))
            ids = pl.concat([pl.Series("example_id", [], pl.Int64), *batches]).unique()
        else:
            ids = self.samples(at=at, where=where)["example_id"].unique()
        return sorted(np.random.default_rng(seed).permutation(ids.sort().to_numpy())[:count].tolist())

    def values(self, site: Site, index: pl.DataFrame) -> np.ndarray:
        """A site's values for the lines of an index from `samples`, in any order."""
        require_memory(4 * index.height * self.width_of(site), f"{index.height:,} values of {site}", FEWER)
        out = np.empty((index.height, self.width_of(site)), np.float32)
        for lines, values in self.stream(site, index):
            out[lines] = values
        return out

    def stream(self, site: Site, index: pl.DataFrame) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """`values` a part at a time: the lines of `index` that the part holds, and their values."""
        if site.is_added:
            added = self.added_site(site.name)
            yield from added.stream(added.keys(index))
            return
        self.terms(site)
        group, rows = self.locate(index)
        for part, lines in self.parts(group, rows):
            yield lines, self.read_part(site, group, part, rows[lines])

    def locate(self, index: pl.DataFrame) -> tuple[str, np.ndarray]:
        """The Zarr group that holds the lines of an index, and their rows there."""
        means = "mark" in index.columns and (index["mark"] == "mean").any()
        return "means" if means else "activations", index["mean_row" if means else "row_id"].to_numpy()

    def parts(self, group: str, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Each part that holds some of `rows`, with their places in it."""
        return places_by_value(rows // self.manifest.layout.shape(group)[1])

    def read_part(self, site: Site, group: str, part: int, rows: np.ndarray) -> np.ndarray:
        heads = slice(None) if site.head is None else slice(site.head, site.head + 1)
        if site.name == "pattern":
            if group == "means":
                raise InputError("A pattern has no mean over an example. Choose a mark, or all.")
            return self.patterns.padded(site.layer, rows, heads).reshape(len(rows), -1)
        first, *other = (self.read_rows(f"{group}/{term}", part, rows) for term in self.terms(site))
        if site.name == "head_out":
            return self._linear_over(group, site).parts(first, self.n_heads, heads).reshape(len(rows), -1)
        if site.name == "z":
            return first.reshape(len(rows), self.n_heads, -1)[:, heads].reshape(len(rows), -1)
        if not other:
            return first
        added = first - other[0]
        if self._doubtful([site]) and ruined_rows(first, added, self.manifest.settings.dtype).any():
            raise Ruined([site])
        return self._exact.put(f"{group}/{site}", rows, added) if EXACT in self.manifest.files else added

    def added(self, site: Site, index: pl.DataFrame) -> np.ndarray:
        """`values`, but for one head's `z`, or for `neurons`, what they add to the stream."""
        if site.is_added and (width := self.width_of(site)) != self.width:
            raise InputError(
                f"{site} has width {width:,}, so it is no part of a stream of width {self.width:,}."
            )
        if site.name == "neurons":
            return self._linear_over(self.locate(index)[0], site)(self.values(site, index))
        return self.values(make_site("head_out", site.layer, site.head) if site.name == "z" else site, index)

    def _linear_over(self, group: str, site: Site) -> Projection:
        projection = self.projection(site)
        if group == "means" and projection.eps is not None:
            raise InputError(
                f"This model has a norm after the projection of {site.array.name}, so its mean does not give the "
                "mean of what it adds. Choose a mark, or all."
            )
        return projection

    def array_rows(self, array: Site, rows: np.ndarray) -> np.ndarray:
        """Rows of a stored array, which may be kept as the next layer's input and not for its own layer."""
        path = f"activations/{array}"
        out = np.empty((len(rows), self.manifest.arrays[path].shape[1]), np.float32)
        for part, lines in self.parts("activations", rows):
            out[lines] = self.read_rows(path, part, rows[lines])
        return out

    def has(self, site: Site) -> bool:
        return site.layer in self.layers and bool(site.terms(self._arrays))

    def final_site(self, reason: str) -> Site:
        """The last layer's output, which the run must have."""
        final = Site("resid_post", self.manifest.model.n_layers - 1)
        if final.layer in self.manifest.settings.layers:
            self.choose_layers(final.layer)  # a partial copy says how to fetch it
        if not self.has(final):
            raise InputError(
                f"The run {self.name!r} lacks resid_post of the last layer, {final.layer}. {reason}, so extract "
                "with resid_post in --sites, and that layer in --layers."
            )
        return final

    def terms(self, site: Site) -> tuple[Site, ...]:
        """The array that is a site, or the two whose difference is."""
        if site.is_added and site.name in self.additions.sites:
            return (site,)
        self.choose_layers(site.layer)
        if not (terms := site.terms(self._arrays)):
            stored = ",".join(self.manifest.settings.sites or STREAM)
            raise InputError(
                f"The run {self.name!r} was extracted with --sites {stored}, and so lacks {site.name} of layer "
                f"{site.layer}. Choose among those, or extract a run with {site.name} in --sites."
            )
        return terms

    def choose_sites(self, sites: Names | None) -> Names | None:
        """The sites asked for. By default None, for the stream; or in a run without all of it, those stored.

        Heads and neurons are many, so they are the default only where there is nothing else.
        """
        stored = self.manifest.settings.sites
        if sites or not stored or set(STREAM) <= set(stored):
            return sites or None
        return (
            [name for name in stored if name in SITES]
            or [name for name in stored if name != "pattern"]
            or stored
        )

    def sweep(self, sites: Names | None, layers: list[int], valid: Sequence[str] = SITES) -> list[Site]:
        """The sites of a sweep in model order, all of which the run must have."""
        if added := [name for name in parse_names(sites) if name in self.additions.sites]:
            raise InputError(f"{added[0]} is an added site, and this takes only the model's own.")
        chosen = sweep(self.choose_sites(sites), layers, valid)
        for site in chosen:
            self.terms(site)
        return chosen

    def sweep_all(
        self, sites: Names | None, layers: list[int], valid: Sequence[str] = READABLE
    ) -> list[Site]:
        """A sweep that can name added sites too. They come last, whatever the layers."""
        names = parse_names(sites)
        for name in names:
            require_site(name, [*valid, *self.additions.sites])
        added = [self.added_site(name).site for name in names if name not in valid]
        own = [name for name in names if name in valid]
        return (self.sweep(own, layers, valid) if own or not added else []) + added

    def sweep_heads(
        self, sites: Names | None, layers: list[int], heads: Names | None, valid: Sequence[str] = READABLE
    ) -> list[Site]:
        """A sweep that takes each head apart. Naming `heads` makes `z` the default site."""
        chosen = self.sweep_all(sites or (None if heads is None else "z"), layers, valid)
        if heads is not None and not any(site.name in HEAD_SITES for site in chosen):
            raise InputError("--heads needs a site that has heads in --sites, such as z.")
        return by_head(chosen, self.choose_heads(heads, layers))

    def choose_heads(self, heads: Names | None, layers: list[int]) -> Units:
        """Those named, or all of `layers`."""
        if heads is None:
            return {layer: list(range(self.n_heads)) for layer in layers}
        chosen = parse_units(heads, "head", self.manifest.model.n_layers, self.n_heads)
        require_within(chosen, "head", layers)
        return chosen

    def cautions(self, sites: Iterable[Site]) -> list[str]:
        """What a reader of these sites has to be told."""
        dtype, names = (
            self.manifest.settings.dtype,
            named(site for site in sites if len(self.terms(site)) == 2),
        )
        notes = [] if self.manifest.model.whole_mlp or "mlp_out" not in names else [NOT_JUST_MLP]
        return notes + self.spared.cautions(names, dtype)

    def announce(self, sites: Iterable[Site]) -> None:
        """Print `cautions`, each once."""
        for note in self.cautions(sites):
            if note not in self._announced:
                self._announced.add(note)
                caution(note)

    def choose_layers(self, layers: Numbers | None) -> list[int]:
        layers = from_the_end(layers, self.manifest.model.n_layers)
        if len(self.layers) < len(self.manifest.settings.layers):
            chosen = choose_layers(layers, self.manifest.settings.layers)
            if layers is not None and (absent := format_numbers(set(chosen) - set(self.layers))):
                raise InputError(
                    f"This copy of {self.name!r} has layers {format_numbers(self.layers)} only. "
                    f"Fetch the others with `midstream pull` and --layers {absent}."
                )
        return choose_layers(layers, self.layers)

    def require_readout(self) -> None:
        if not self.has_readout:
            raise StoreError(
                f"The run {self.name!r} was published without its readout, which is part of the model's "
                f"weights. Restore it from the model with: midstream restore {self.store} --run {self.name}"
            )
