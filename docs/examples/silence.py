"""An intervention of one's own: take away what one MLP writes at the last token, in each layer in turn."""

from collections.abc import Callable
from typing import Any

import altair as alt
import numpy as np
import polars as pl

from midstream.analyze import Computed, Result, analysis, held_out_half, mean_interval, rank_p_value
from midstream.intervene import (
    MetricOptions,
    Pair,
    activations,
    choose_metric,
    choose_pairs,
    effects,
    experiment,
)
from midstream.schemas import Edit, Finding, InputError, Label, Support
from midstream.store import Run


class SilenceOptions(MetricOptions):  # it brings metric, answer, against, seed, model, device and recompute
    where: str | None = None
    sample: int = 40
    group: Label = None  # a label, or a SQL expression


class SilenceResult(Result):
    kind = "silence"
    title = "Silencing each MLP"
    caption = "The change in the metric with one MLP silenced at the last token, with its 95% interval."

    def conclude(self) -> Finding:
        best = self.summary
        passed = best["p_value"] <= 0.05
        claim = "does more than" if passed else "is not shown to do more than"
        headline = f"Silencing MLP {best['layer']} {claim} a random move of the same length."
        return Finding(
            f"{headline} It changes {best['measure']} by {best['estimate']:.2f} (p = {best['p_value']:.3f}).",
            Support.EDITED if passed else Support.NOT_SHOWN,
            headline,
            **{
                name: best[name]
                for name in ("measure", "estimate", "ci_low", "ci_high", "control", "p_value")
            },
        )

    def chart(self) -> alt.LayerChart:
        base = alt.Chart(self.table).encode(x="layer:O")
        bars = base.mark_rule().encode(alt.Y("ci_low:Q", title="Change"), y2="ci_high:Q")
        return bars + base.mark_circle(size=60).encode(alt.Y("effect:Q", title="Change"))


@analysis(SilenceOptions)
def silence(run: Run, options: SilenceOptions) -> SilenceResult:
    metric = choose_metric(run, options.metric, options.answer, options.against)
    pairs = choose_pairs(
        run, where=options.where, sample=options.sample, group=options.group, seed=options.seed
    )
    pairs = pairs.where([metric.fits(pair) for pair in pairs])
    if len(set(pairs.groups)) < 6:
        raise InputError("This takes six groups of examples that the metric can score.")

    def work(model: Any) -> Computed:
        written = activations(
            model, [pair.base for pair in pairs], [("mlp_out", each) for each in run.layers]
        )

        def moving(layer: int, direction: np.ndarray | None = None) -> Callable[[Pair], list[Edit]]:
            """A condition: undo what the MLP wrote, or move as far along a unit vector."""

            def edits(pair: Pair) -> list[Edit]:
                own = written[pair.number]["mlp_out", layer][-1]
                move = -own if direction is None else np.linalg.norm(own) * direction
                return [Edit(site="mlp_out", layer=layer, at="last", operation="add", values=move)]

            return edits

        changes = effects(model, pairs, [moving(layer) for layer in run.layers], metric).change
        rows = [
            (layer, *mean_interval(each, pairs.groups))
            for layer, each in zip(run.layers, changes.T, strict=True)
        ]
        table = pl.DataFrame(rows, ["layer", "effect", "ci_low", "ci_high"], orient="row")

        # The largest of many effects is too large, so half of the groups choose the layer, and the others test it.
        held_out = held_out_half(pairs.groups, options.seed)
        best = int(np.abs(changes[~held_out].mean(0)).argmax())
        # The random directions are mixtures of what that MLP writes. Evenly drawn ones would be a weaker control.
        layer, rng = run.layers[best], np.random.default_rng(options.seed)
        vectors = np.array([each["mlp_out", layer][-1] for each in written])
        directions = rng.standard_normal((39, len(pairs))) @ (vectors - vectors.mean(0))
        controls = [moving(layer, each / np.linalg.norm(each)) for each in directions]
        random = effects(
            model, [pair for pair in pairs if held_out[pair.number]], controls, metric
        ).change.mean(0)
        found = mean_interval(changes[held_out, best], pairs.groups[held_out])
        summary = {"layer": layer, "measure": metric.words, "control": random.mean(), **found._asdict()}
        summary["p_value"] = rank_p_value(np.abs([found.estimate, *random]))
        return Computed({"silence_results": table}, summary)

    return experiment(SilenceResult, run, options, work)
