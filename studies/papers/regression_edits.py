"""Setting w as the paper's authors do: a reverse probe for each x position, whose output is written at any site."""

from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from ...intervene.common.metrics import Predictions
from ...intervene.common.outputs import outputs
from ...intervene.common.pairs import pairs_of_samples
from ...intervene.common.sample_edits import SampleEdit, random_directions
from ...schemas.sites import Site
from .regression_classes import NEW_W, classify, progress

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor

MODES = ("overwrite", "difference")
TRIED, STEERED = 50, 200
BINS = 40
Tables = dict[str, pl.DataFrame]


class SettingW:
    """Probes are fitted, and a site is chosen, on the sequences of `choosing`."""

    def __init__(self, editor: "Editor", choosing: pl.DataFrame) -> None:
        self.editor, self.run, self.choosing = editor, editor.run, choosing

    def changes(self, site: Site, index: pl.DataFrame) -> dict[str, SampleEdit]:
        """Each mode's change, and the overwriting of each sequence's own w."""
        fitted = _powers(self.choosing)
        values = self.run.values(site, self.choosing).reshape(len(fitted), -1)
        weights, own = np.linalg.lstsq(fitted, values)[0], _powers(index)
        true, new = (
            (each @ weights).reshape(index.height, -1) for each in (own, np.vander([NEW_W] * len(own), 3))
        )
        return {
            "overwrite": SampleEdit(site, index, new, "set"),
            "difference": SampleEdit(site, index, new - true),
            "true": SampleEdit(site, index, true, "set"),
        }

    def outputs(self, index: pl.DataFrame, edits: list[SampleEdit]) -> list[pl.DataFrame]:
        """Without each sequence's first prediction, which has nothing to go on."""
        found = outputs(self.editor, pairs_of_samples(self.run, index), edits, Predictions())
        return found.filter(pl.col("position") > 0).partition_by("trial")

    def best_sites(self, sites: list[Site]) -> dict[str, Site]:
        """For each mode, where it makes most progress."""
        tried = _first(self.choosing, TRIED)
        changes = [self.changes(site, tried) for site in sites]
        best = {}
        for mode in MODES:
            found = self.outputs(tried, [each[mode] for each in changes])
            best[mode] = sites[
                int(np.argmax([progress(*_slopes(each)["w_before", "w_after"]) for each in found]))
            ]
        return best


def set_w(
    editor: "Editor", sites: list[Site], choosing: str, scoring: str, mse: float
) -> tuple[dict[str, Any], Tables]:
    """A model's columns of `regression_models`, and its other tables. The two conditions choose sequences."""
    run = editor.run
    setting = SettingW(editor, fitted := run.samples(at="x", where=choosing))
    index, line, slopes, tables = _first(run.samples(at="x", where=scoring), STEERED), {}, [], {}
    for mode, site in setting.best_sites(sites).items():
        changes, direction = setting.changes(site, index), random_directions(run.values, site, fitted, 1, 0)
        (random,) = changes[mode].along(direction, run.values(site, index))
        edited, control, true = setting.outputs(index, [changes[mode], random, changes["true"]])
        own, by_chance, intact = _slopes(edited), _slopes(control), None
        line["edit_site" if mode == "overwrite" else "difference_site"] = f"{site.name} {site.layer}"
        if mode == "overwrite":
            line["true_w_mse"] = intact = true.select(
                (pl.col("output_after") - pl.col("expected")).pow(2).mean()
            ).item()
            line["uncontrolled_class"] = classify(own, mse, None)
            tables["regression_ratios"] = pl.concat(
                [
                    _histogram("no edit", edited, "output_before"),
                    _histogram(f"w set to {NEW_W}", edited, "output_after"),
                    _histogram("the true w", true, "output_after"),
                    _histogram("random edit", control, "output_after"),
                ]
            )
        line[f"{mode}_w"] = own["w_after"].median()
        line[f"{mode}_progress"] = progress(*own["w_before", "w_after"])
        line[f"{mode}_random"] = progress(*by_chance["w_before", "w_after"])
        line[f"{mode}_class"] = classify(own, mse, intact)
        slopes += [
            each.with_columns(edit=pl.lit(name), mode=pl.lit(mode))
            for name, each in (("steered", own), ("random", by_chance))
        ]
    true_w = run.examples.select("example_id", "w")
    return line, tables | {
        "regression_slopes": pl.concat(slopes).join(true_w, on="example_id", maintain_order="left")
    }


def _histogram(edit: str, outputs: pl.DataFrame, column: str) -> pl.DataFrame:
    """The authors' measure: |ŷ / x| of each prediction. Those over 1 are in no bin, so the shares can sum to less."""
    counts, edges = np.histogram((outputs[column] / outputs["input"]).abs(), BINS, (0, 1))
    return pl.DataFrame(
        {"edit": edit, "ratio": (edges[:-1] + edges[1:]) / 2, "share": counts / outputs.height}
    )


def _first(index: pl.DataFrame, count: int) -> pl.DataFrame:
    return index.filter(pl.col("example_id").rank("dense") <= count)


def _powers(index: pl.DataFrame) -> np.ndarray:
    return np.vander(index.unique("example_id", maintain_order=True)["w"].to_numpy(), 3)


def _slopes(outputs: pl.DataFrame) -> pl.DataFrame:
    """The slope that the model acts on in each sequence, by least squares: ŷ / x is wild where x is small."""
    x = pl.col("input")
    return outputs.group_by("example_id", maintain_order=True).agg(
        **{f"w_{when}": (x * pl.col(f"output_{when}")).sum() / (x * x).sum() for when in ("before", "after")}
    )
