"""An analysis of one's own: how often an example's nearest neighbour has its value of a label, at each layer."""

import altair as alt
import numpy as np
import polars as pl
from sklearn.metrics import pairwise_distances_argmin

from midstream.analyze import Computed, Result, analysis, best_of, held_out_half, mean_interval, rank_p_value
from midstream.schemas import Finding, Label, Options, Support
from midstream.store import Run


class NeighbourOptions(Options):  # it brings recompute
    target: Label  # a label, or a SQL expression
    group: Label = "prompt"
    site: str = "resid_post"
    seed: int = 0


class NeighbourResult(Result):
    kind = "neighbours"
    title = "Nearest neighbours"
    caption = "The share of examples whose nearest neighbour has the same label, with its 95% interval."
    about = "target"

    def conclude(self) -> Finding:
        best, target = self.summary, self.params["target"]
        passed = best["p_value"] <= 0.05
        claim = "share" if passed else "are not shown to share"
        return Finding(
            f"Neighbours {claim} their {target} more often than by chance (p = {best['p_value']:.3f}): "
            f"{best['estimate']:.0%} do in layer {best['layer']}, and {best['control']:.0%} with shuffled labels.",
            Support.READ if passed else Support.NOT_SHOWN,
            f"Neighbours {claim} their `{target}` more often than by chance.",
            figure=f"{best['estimate']:.0%}",
            of=f"of neighbours agree in layer {best['layer']}",
            measure="share of neighbours that agree",
            **{name: best[name] for name in ("estimate", "ci_low", "ci_high", "control", "p_value")},
        )

    def chart(self) -> alt.LayerChart:
        base = alt.Chart(self.table).encode(x="layer:O")
        bars = base.mark_rule().encode(alt.Y("ci_low:Q", title="Share"), y2="ci_high:Q")
        return bars + base.mark_circle(size=60).encode(alt.Y("share:Q", title="Share"))


@analysis(NeighbourOptions)
def neighbours(run: Run, options: NeighbourOptions) -> NeighbourResult:
    def compute() -> Computed:
        # With one example of each group, the labels can be shuffled freely.
        samples = run.samples(at="last").with_row_index("row").drop_nulls(options.target)
        samples = samples.unique(options.group, keep="first", maintain_order=True)
        labels, rows = samples[options.target].to_numpy(), samples["row"].to_numpy()
        asking = held_out_half(rows, [options.seed, 1])

        nearest = []  # for each layer: among the other half, the neighbour of each example that asks
        for layer in run.layers:
            values = run.activations(options.site, layer, at="last").values[rows]
            nearest.append(pairwise_distances_argmin(values[asking], values[~asking]))

        def agreeing(labels: np.ndarray) -> np.ndarray:
            """(examples, layers)."""
            return labels[~asking][np.transpose(nearest)] == labels[asking, None]

        hits, rng = agreeing(labels), np.random.default_rng(options.seed)
        shuffled = np.array([agreeing(rng.permutation(labels)).mean(0) for _ in range(199)])
        best, found = best_of(hits, rows[asking], options.seed)
        summary = {"layer": run.layers[best], "control": shuffled[:, best].mean(), **found._asdict()}
        summary["p_value"] = rank_p_value(
            [hits.mean(0).max(), *shuffled.max(1)]
        )  # it allows for all the layers
        shares = [
            (layer, *mean_interval(each, rows[asking]))
            for layer, each in zip(run.layers, hits.T, strict=True)
        ]
        table = pl.DataFrame(shares, ["layer", "share", "ci_low", "ci_high"], orient="row")
        return Computed({"neighbours_results": table}, summary)

    return NeighbourResult.of(run, options, compute, reads=[(options.site, layer) for layer in run.layers])
