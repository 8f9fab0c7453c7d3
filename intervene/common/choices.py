"""The samples, sites and groups that experiments on stored samples take by default."""

from collections.abc import Sequence

import polars as pl

from ...analyze.common.samples import choose_samples, default_group, drop_missing
from ...schemas.sites import SITES, Names, parse_names, sweep
from ...store.runs import Run
from ...tasks.registry import task_class
from .cases import one_per_prompt, require_in_prompt


def usual_group(run: Run, marks: str) -> str:
    return (
        default_group(run, marks)
        or default_group(run, task_class(run.manifest.task.name).answer_mark)
        or "prompt"
    )


def sites_to_edit(run: Run, sites: Names | None, layers: list[int], usual: str) -> str:
    """Those named; or else the usual ones, if the run has them; or else those that it has."""
    has_usual = all(map(run.has, sweep(usual, layers)))
    stored = [name for name in run.manifest.settings.sites if name in SITES]
    return ",".join(parse_names(sites or (stored if stored and not has_usual else usual)))


def editable_samples(
    run: Run, marks: str, where: str | None, target: str, labels: Sequence[str | None], notes: list[str]
) -> pl.DataFrame:
    """The samples that have the target, each position once. The run must have `labels` too."""
    index = drop_missing(choose_samples(run, marks, where, [target, *labels]), [target], notes)
    require_in_prompt(run, index)
    return one_per_prompt(run, index).unique(["example_id", "position"], keep="first", maintain_order=True)
