"""What a run or a store holds, in words: for a notebook, a Python prompt and the report."""

from collections.abc import Sequence

from ..schemas.sites import STREAM, format_numbers
from ..schemas.tables import PREFERENCE, RESERVED
from ..system.errors import listed
from ..system.markup import html_table
from ..system.terminal import screen_width, wrapped
from ..tasks.registry import TASKS
from .labels.tables import LabelledRun

Facts = Sequence[tuple[str, str]]


def description(run: LabelledRun) -> str:
    """The user's, or else the task's own."""
    task = TASKS.get(run.manifest.task.name)
    return run.additions.description or (task.description if task else "")


def in_short(run: LabelledRun) -> str:
    manifest = run.manifest
    model = "an untrained " * manifest.model.random_init + manifest.model.name
    return f"{model} on {manifest.layout.n_examples:,} examples" + ", unfinished" * (not manifest.complete)


def facts_of(run: LabelledRun) -> Facts:
    """It reads no array and no table of tokens."""
    manifest, settings = run.manifest, run.manifest.settings
    if not manifest.complete:
        return []
    first = next(run.pieces("examples")).row(0, named=True)
    labels = [name for name in run.columns("examples", "marks") if name not in (*RESERVED, *PREFERENCE)]
    stored = f"{', '.join(settings.sites or STREAM)} of layers {format_numbers(run.layers)}"
    facts = {
        "model": f"{manifest.model.n_layers} layers of width {run.width:,}, in {settings.dtype}",
        "task": description(run),
        "first prompt": repr(first["prompt"][-300:]) if first.get("prompt") else "",
        "labels": listed([*labels, *run.additions.labels_of("tokens")]),
        "marks": listed(run.mark_names),
        "stored": f"{stored}, at {'every token' if 'all' in settings.at else ', '.join(settings.at)}",
        "added sites": listed(run.additions.sites),
    }
    return [(name, text) for name, text in facts.items() if text]


def as_text(title: str, facts: Facts) -> str:
    width, gap = screen_width(), max((len(name) for name, _ in facts), default=0) + 4
    lines = [wrapped(f"  {name:{gap - 2}}{text}", width, " " * gap) for name, text in facts]
    return "\n".join([wrapped(title, width), *lines])


def as_html(title: str, facts: Facts) -> str:
    return f'<div class="tex2jax_ignore mathjax_ignore">{html_table([title, ""], facts)}</div>'
