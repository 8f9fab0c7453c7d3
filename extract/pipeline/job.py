"""One run, planned. Planning needs no weights, and writes nothing."""

import re
from datetime import date
from pathlib import Path

from ...schemas.sites import READABLE, SITES, STREAM, choose_layers, parse_names, parse_sites, stored_sites
from ...store.disk.folder import Folder
from ...store.disk.layout import run_manifests
from ...store.disk.writers import require_run_name
from ...system.errors import InputError
from ...system.terminal import format_bytes
from ...tasks.base import Task
from ...tasks.framing import Frame
from ...tasks.readers.records import sample_table
from ..engine.loaded_model import LoadedModel
from ..model.devices import dtype_name
from ..model.families import inner_shape, require_inner_site
from ..model.loading import Source
from ..options import Options
from .corpus import build_corpus
from .handlers import HANDLERS
from .plan import Widths, estimate_bytes, make_layout, make_plan, pattern_bytes


def default_name(source: Source, task: Task, options: Options) -> str:
    words = [source.name.rpartition("/")[2], task.title]
    if shots := task.options.get("shots"):
        words.append(f"{shots}shot")
    if options.chat:
        words.append("chat")
    if options.random_init:
        words.append("untrained")
    return re.sub(r"[^A-Za-z0-9._+-]+", "-", "-".join(words))[-120:].strip("._+-")


class Job:
    def __init__(
        self, model: LoadedModel, task: Task, frame: Frame, out: Path, name: str, options: Options
    ) -> None:
        require_run_name(name)
        source, shape = model.source, model.source.shape
        if task.kind != source.kind:
            raise InputError(
                f"{source.name} is a {source.kind.name}, {source.kind.other_task.format(task=task.name)}"
            )
        self.model, self.task, self.frame, self.options = model, task, frame, options
        self.out, self.root, self.name, self.dtype = out, Folder(out.resolve()), name, dtype_name(model.dtype)
        self.layers = choose_layers(options.layers, range(shape.n_layers))
        self.sites = parse_sites(options.sites or task.sites, READABLE)
        if tuple(self.sites) == STREAM:
            self.sites = []
        self.at = sorted(parse_names(options.at)) or ["all"]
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

        self.handler = HANDLERS[source.kind](source, task, frame, options, self._date())
        table = sample_table(task.table, options.sample, options.seed)
        self.corpus = build_corpus(task, table, self.handler.encode, options.skip_bad)
        self.plan = make_plan(self.corpus, self.at)
        self.arrays = stored_sites(self.layers, self.sites)
        self.widths = Widths.of(self.arrays, shape.width, self.inner)
        self.layout = make_layout(self.plan, self.widths, options.part_rows, model.device.type == "cpu")
        self.size = estimate_bytes(self.layout, self.widths, self.dtype, options.codec, shape.n_outputs)

    def describe(self) -> str:
        layout, count = self.layout, len(self.arrays)
        arrays = "1 array" if count == 1 else f"{count} arrays"
        if not self.inner:
            arrays += f" of width {self.widths.model}"
        return (
            f"{self.name}: {layout.n_examples:,} examples, {layout.n_tokens:,} tokens, {layout.n_rows:,} rows in "
            f"{arrays}; about {format_bytes(self.size)} ({self.dtype} on {self.model.device}). "
            + self.describe_patterns()
        ).strip()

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
