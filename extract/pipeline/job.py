"""One run, planned. Planning needs no weights, and writes nothing."""

import re
from datetime import date
from pathlib import Path

import polars as pl

from ...schemas.manifest import Generation
from ...schemas.sampling import GENERATED_MARKS, Sampling
from ...schemas.sites import READABLE, SITES, STREAM, choose_layers, parse_marks, parse_sites, stored_sites
from ...schemas.turns import Parts
from ...store.disk.folder import Folder
from ...store.disk.layout import run_manifests
from ...store.disk.writers import require_run_name
from ...system.errors import InputError, require_choice
from ...system.terminal import format_bytes
from ...tasks.base import Task
from ...tasks.marking import MarkRule
from ...tasks.readers.records import sample_table
from ..engine.loaded_model import LoadedModel
from ..model.devices import dtype_name
from ..model.families import inner_shape, require_inner_site
from ..model.loading import Source
from ..options import Options
from .asked import Asked
from .building import build_corpus
from .continuations import require_free_names
from .corpus import Corpus
from .handlers import HANDLERS
from .plan import RAW_BYTES_PER_VALUE, Widths, estimate_bytes, make_layout, make_plan, pattern_bytes


def default_name(source: Source, task: Task, options: Options) -> str:
    words = [source.name.rpartition("/")[2], task.title]
    if shots := task.options.get("shots"):
        words.append(f"{shots}shot")
    if options.chat:
        words.append("chat")
    if options.generate:
        words.append("generated")
    if options.random_init:
        words.append("untrained")
    return re.sub(r"[^A-Za-z0-9._+-]+", "-", "-".join(words))[-120:].strip("._+-")


class Job:
    """With --generate, its corpus is the prompts alone, until it is `arrange`d again with their continuations."""

    def __init__(self, model: LoadedModel, asked: Asked, out: Path, name: str, options: Options) -> None:
        require_run_name(name)
        source, shape, task = model.source, model.source.shape, asked.task
        self.task, self.frame, self.replies, self.sampling = asked
        self.generation: Generation | None = None
        if task.kind != source.kind:
            raise InputError(
                f"{source.name} is a {source.kind.name}, {source.kind.other_task.format(task=task.name)}"
            )
        self.model, self.options = model, options
        self.out, self.root, self.name, self.dtype = out, Folder(out.resolve()), name, dtype_name(model.dtype)
        self.layers = choose_layers(options.layers, range(shape.n_layers))
        self.sites = parse_sites(options.sites or task.sites, READABLE)
        if tuple(self.sites) == STREAM:
            self.sites = []
        self.at = sorted(parse_marks(options.at)) or ["all"]
        if "all" in self.at:
            self.at = [name for name in self.at if name in ("all", "mean")]
        self.inner = None
        if set(self.sites) - set(SITES):
            config = source.settings()
            self.inner = inner_shape(config, shape.width)
            for site in self.sites:
                require_inner_site(site, self.inner, config.get("model_type", "toy"))
        if "pattern" in self.sites and self.at == ["mean"]:
            raise InputError(
                "A pattern has no mean over an example. Add a mark to --at, or choose other --sites."
            )

        self.handler = HANDLERS[source.kind](source, asked, options, self._date())
        self.table = sample_table(task.table, options.sample, options.seed)
        corpus = build_corpus(self.table, self.handler)
        self.arrays = stored_sites(self.layers, self.sites)
        self.widths = Widths.of(self.arrays, shape.width, self.inner)
        to_come = [*GENERATED_MARKS, *self.replies.names] if self.sampling else []
        in_prompts = corpus.marks["mark"].unique(maintain_order=True).to_list()
        own = [MarkRule.parse(rule).name for rule in task.options.get("mark", ())]
        named = [*(in_prompts if self.sampling else own), *(to_come or self.replies.names)]
        if twice := [name for name in named if named.count(name) > 1]:
            raise InputError(f"Two marks would be called {twice[0]!r}. Give yours another name.")
        for mark in self.at:
            require_choice(
                "mark", mark, dict.fromkeys([*in_prompts, *to_come, *self.replies.names, "mean", "all"])
            )
        if self.sampling:
            require_free_names(task)
            self._plan(corpus, [mark if mark not in to_come else "last" for mark in self.at])
        else:
            self.arrange(corpus)

    def arrange(self, corpus: Corpus) -> None:
        """Plan for the examples as they are to be stored."""
        marked = dict(corpus.marks.unique(["example_id", "mark"])["mark"].value_counts().rows())
        for name in self.replies.names:
            if name in self.at and name not in marked:
                kept = " The generated text is kept, for a run with other marks." if self.sampling else ""
                shown = corpus.labels["continuation"][0] if self.sampling else str(corpus.text(0))
                raise InputError(
                    f"The mark {name!r} is in no reply, so --at has nothing to store. "
                    f"The first ends {shown[-200:]!r}.{kept}"
                )
            if absent := len(corpus) - marked.get(name, 0):
                corpus.notes.append(f"The mark {name!r} is not in {absent:,} of the {len(corpus):,} replies.")
        if "mean" in self.at and (absent := self.unaveraged(corpus).sum()):
            if absent == len(corpus):
                raise InputError(
                    f"No reply has {self.replies.mean_over}, so --mean-over has nothing to average."
                )
            corpus.notes.append(
                f"{absent:,} of the {len(corpus):,} replies have no {self.replies.mean_over}, and so no mean."
            )
        self._plan(corpus, self.at)

    def unaveraged(self, corpus: Corpus) -> pl.Series:
        """Which examples lack the part of a reply that the mean is over."""
        part = self.replies.mean_over
        return corpus.prompts[part if part in Parts._fields else "content"].list.len() == 0

    def _plan(self, corpus: Corpus, at: list[str]) -> None:
        model, options = self.model, self.options
        self.corpus, self.plan = corpus, make_plan(corpus, at)
        self.layout = make_layout(
            self.plan, self.widths, options.part_rows, model.device.type == "cpu", model.offload
        )
        self.size = estimate_bytes(
            self.layout, self.widths, self.dtype, options.codec, model.source.shape.n_outputs
        )

    def describe(self) -> str:
        if self.sampling and not self.generation:
            return self._describe_prompts(self.sampling)
        layout, count = self.layout, len(self.arrays)
        arrays = "1 array" if count == 1 else f"{count} arrays"
        if not self.inner:
            arrays += f" of width {self.widths.model}"
        return (
            f"{self.name}: {layout.n_examples:,} examples, {layout.n_tokens:,} tokens, {layout.n_rows:,} rows in "
            f"{arrays}; about {format_bytes(self.size)} ({self.dtype} on {self.model.device}). "
            + self.describe_patterns()
        ).strip()

    def _describe_prompts(self, sampling: Sampling) -> str:
        texts, layout = len(self.corpus) * sampling.samples, self.layout
        tokens = texts * sampling.max_new_tokens
        rows = tokens if "all" in self.at else texts * len(self.at)
        row = sum(self.widths.rows) * RAW_BYTES_PER_VALUE["float32" if "mean" in self.at else self.dtype]
        return (
            f"{self.name}: {layout.n_examples:,} prompts, and up to {tokens:,} tokens to generate in {texts:,} texts; "
            f"at full length about {format_bytes(self.size + rows * row)}"
            f"{', and more for their patterns' if self.widths.patterns else ''} ({self.dtype} on {self.model.device})."
        )

    def describe_patterns(self) -> str:
        if not (size := pattern_bytes(self.layout, self.widths, self.dtype, self.options.codec)):
            return ""
        return f"Patterns take {format_bytes(size)} of that, and grow with the square of a prompt's length. "

    def _date(self) -> date:
        """A chat template can hold today's date, and a resumed run must see the prompts that it began with."""
        manifests = run_manifests(self.root, self.name).values()
        earlier = [each for each in manifests if each and not (self.options.overwrite and each.complete)]
        return (
            date.fromisoformat(earlier[-1].task.date) if earlier and earlier[-1].task.date else date.today()
        )
