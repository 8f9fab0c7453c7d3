"""The five figures of the regression study."""

from typing import Any

import altair as alt
import numpy as np
import polars as pl

from ...analyze.common.drawing import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PALETTE,
    PINK,
    axis_to_one,
    chart_of,
    colours,
    titled,
    tooltips,
)
from .regression_classes import CLASSES, NEW_W, RULE

SMALL = {"width": 135, "height": 95}
SHAPE = ["depth", "width"]
UNIT = alt.Scale(domain=[0, 1], clamp=True)


def figures(
    models: pl.DataFrame, curves: pl.DataFrame, slopes: pl.DataFrame, ratios: pl.DataFrame | None
) -> dict[str, tuple[Any, str]]:
    models = models.sort(*SHAPE, "seed").with_columns(model=pl.format("L{} H{}", *SHAPE))
    names = models.select("run", "model", *SHAPE)
    curves, slopes = (names.join(each, on="run", maintain_order="left_right") for each in (curves, slopes))
    spread = ""
    if models["seed"].n_unique() > 1:
        spread = " With several seeds, bands, ranges and separate points show their spread."
    return {
        "context": (
            titled(_by_context(curves), "1. Encoding of w, by context length and degree"),
            "Held-out R² of a Taylor probe at each model's best site. A gap between degrees 1 and 2 means that "
            "the site holds w² more than w." + spread,
        ),
        "encoding": (
            titled(_heat_maps(models), "2. Encoding over the grid, with each model's best site"),
            "Mean R² over contexts 8, 16, …, 64. The site is chosen on half the sequences and scored on the other "
            "half. Below are the controls: an untrained model of each shape, and the linear probe applied to "
            "sequences outside the training range (negative R² is shaded as 0)." + spread,
        ),
        "error": (
            titled(_against_error(models, curves), "3. Encoding against error"),
            "Five models, evenly spaced from the least accurate to the most. Each curve is divided by its own "
            "largest value. If the model relies on the encoding, the two fall together." + spread,
        ),
        "variance": (
            titled(_variance(models), "4. Variance explained by [w, w²]"),
            "The reverse probe's held-out share of variance at each model's best site, beside shuffled labels. "
            "Near 1, the site holds little but w." + spread,
        ),
        "intervention": (
            titled(_intervention(models, slopes, ratios), f"5. The slope ŵ after setting w to {NEW_W}"),
            "Each model is edited at every x, at the site that does best on other sequences. The histograms are of "
            "single predictions. Then come the median and the quartiles of each sequence's slope ŵ. "
            "Grey is a random edit of the same norm. Slopes past ±0.8 are drawn there. "
            + RULE
            + " Last is the progress, in "
            "root-mean-square distance, when a learned subspace is taken from a donor." + spread,
        ),
    }


def _over_seeds(frame: pl.DataFrame, keys: list[str], value: str) -> pl.DataFrame:
    column = pl.col(value)
    return frame.group_by(keys, maintain_order=True).agg(
        value=column.mean(), low=column.min(), high=column.max()
    )


def _bands(frame: pl.DataFrame, y_title: str, colour: alt.Color) -> Any:
    base = alt.Chart().encode(alt.X("context:Q", title="Context length", scale=alt.Scale(nice=False)), colour)
    band = base.mark_area(opacity=0.2).encode(alt.Y("low:Q", title=y_title, scale=UNIT), alt.Y2("high:Q"))
    line = base.mark_line(strokeWidth=1.5).encode(
        alt.Y("value:Q", title=y_title, scale=UNIT), tooltip=tooltips(frame, *frame.columns)
    )
    return alt.layer(band, line, data=chart_of(frame).data)


def _by_context(curves: pl.DataFrame) -> Any:
    frame = _over_seeds(curves, [*SHAPE, "degree", "context"], "r2")
    colour = alt.Color(
        "degree:N", title="Degree", scale=colours([1, 2, 3, 4, 5]), legend=alt.Legend(symbolOpacity=1)
    )
    return (
        _bands(frame, "R²", colour)
        .properties(**SMALL)
        .facet(
            row=alt.Row("depth:O", title="Layers"), column=alt.Column("width:O", title="Width"), spacing=10
        )
    )


def _heat_maps(models: pl.DataFrame) -> Any:
    def heat_map(column: str, title: str, site: str | None = None) -> Any:
        frame = _over_seeds(models, SHAPE, column)
        sites = dict(models.group_by("model").agg(pl.col(site).mode().sort().first()).rows()) if site else {}
        texts = []
        for depth, width, value, low, high in frame.rows():
            lines = [f"{value:z.2f}"]
            if low != high:
                lines.append(f"{low:z.2f} to {high:z.2f}")
            if best := sites.get(f"L{depth} H{width}"):
                lines.append(best)
            texts.append("\n".join(lines))
        frame = frame.with_columns(text=pl.Series(texts))
        base = chart_of(frame).encode(
            alt.X("width:O", title="Width", axis=alt.Axis(labelAngle=0)),
            alt.Y("depth:O", title="Layers", sort="descending"),
            tooltip=tooltips(frame, *SHAPE, "value", "low", "high"),
        )
        cells = base.mark_rect().encode(
            alt.Color("value:Q", title="R²", scale=alt.Scale(scheme="viridis", domain=[0, 1], clamp=True))
        )
        ink = alt.condition("datum.value > 0.55", alt.value("black"), alt.value("white"))
        labels = base.mark_text(lineBreak="\n", fontSize=10, dy=-5 if site else 0).encode(
            text="text:N", color=ink
        )
        return alt.layer(cells, labels).properties(width=alt.Step(72), height=alt.Step(44), title=title)

    return alt.concat(
        heat_map("linear_r2", "Linear", "linear_site"),
        heat_map("quadratic_r2", "Quadratic", "quadratic_site"),
        heat_map("quadratic_untrained", "Control: untrained, quadratic"),
        heat_map("ood_r2", "Control: linear probe, out of distribution"),
        columns=2,
    )


def _against_error(models: pl.DataFrame, curves: pl.DataFrame) -> Any:
    ranked = (
        models.group_by("model", maintain_order=True)
        .agg(pl.col("mse", "tracking_r").mean())
        .sort("mse", descending=True)
    )
    names = {"1 − R² (degree 2)": 1 - pl.col("r2"), "model's MSE": pl.col("mse")}
    colour = alt.Color(
        "series:N",
        title=None,
        scale=colours(list(names)),
        legend=alt.Legend(orient="bottom", symbolOpacity=1),
    )
    panels = []
    for model, mse, r in ranked[np.unique(np.linspace(0, ranked.height - 1, 5).round().astype(int))].rows():
        own = curves.filter(model=model, degree=2)
        long = pl.concat(
            own.select("context", series=pl.lit(name), scaled=each / each.max().over("run"))
            for name, each in names.items()
        )
        panel = _bands(_over_seeds(long, ["series", "context"], "scaled"), "Share of its largest", colour)
        between = ""
        if r is not None:
            between = f"R² between curves {r**2:z.2f}" + (" (opposed)" if r < 0 else "")
        panels.append(titled(panel.properties(width=135, height=130), model, [f"MSE {mse:.1g}", between]))
    return alt.hconcat(*panels)


def _model_axis(models: pl.DataFrame) -> alt.X:
    return alt.X(
        "model:N", title="Model (layers, width)", sort=models["model"].unique(maintain_order=True).to_list()
    )


def _variance(models: pl.DataFrame) -> Any:
    series = {"variance": "reverse probe", "variance_control": "shuffled labels"}
    frame = pl.concat(
        models.select("model", "seed", "variance_site", share=column, series=pl.lit(name))
        for column, name in series.items()
    )
    return (
        chart_of(frame)
        .mark_circle(size=60, opacity=1)
        .encode(
            _model_axis(models),
            alt.Y("share:Q", title="Share of variance explained"),
            alt.Color("series:N", title=None, scale=colours(list(series.values()), [BLUE, GREY])),
            tooltip=tooltips(frame, *frame.columns),
        )
        .properties(width=alt.Step(27), height=220)
    )


def _histograms(models: pl.DataFrame, ratios: pl.DataFrame) -> Any:
    frame = models.select("run", "model").join(ratios, on="run", maintain_order="left_right")
    frame = frame.group_by("model", "edit", "ratio", maintain_order=True).agg(pl.mean("share"))
    scale = colours(frame["edit"].unique(maintain_order=True).to_list(), [PALETTE[6], BLUE, ORANGE, GREY])
    chart = (
        chart_of(frame)
        .mark_line(interpolate="step", strokeWidth=1.5)
        .encode(
            alt.X("ratio:Q", title="|ŷ / x|", axis=alt.Axis(values=[0, NEW_W, 1])),
            alt.Y("share:Q", title=None, axis=alt.Axis(format="%")),
            alt.Color("edit:N", title=None, scale=scale),
        )
    )
    facets = alt.Facet("model:N", title=None, sort=models["model"].unique(maintain_order=True).to_list())
    return titled(
        chart.properties(**SMALL).facet(facets, columns=5).resolve_scale(y="independent"),
        "The paper's histogram",
        "Each has its own scale. Shares are of all predictions, and ratios over 1 are not drawn",
    )


def _intervention(models: pl.DataFrame, slopes: pl.DataFrame, ratios: pl.DataFrame | None) -> Any:
    scale = colours([*CLASSES, "random edit"], [GREEN, BLUE, PINK, PALETTE[6], ORANGE, GREY])
    panels = [] if ratios is None else [_histograms(models, ratios)]
    for mode, title in (
        ("overwrite", "Overwriting the site, as in the paper"),
        ("difference", "Adding the difference"),
    ):
        w = pl.col("w_after")
        frame = (
            slopes.filter(mode=mode)
            .group_by("run", "edit", maintain_order=True)
            .agg(median=w.median(), low=w.quantile(0.25), high=w.quantile(0.75))
        )
        frame = frame.join(models, on="run", maintain_order="left").select(
            "model",
            "seed",
            "median",
            "low",
            "high",
            site=f"{mode}_site" if f"{mode}_site" in models.columns else "edit_site",
            slot=pl.format("{} {}", "edit", "seed"),
            outcome=pl.when(edit="steered").then(f"{mode}_class").otherwise(pl.lit("random edit")),
        )
        y = {"title": "ŵ", "scale": alt.Scale(domain=[-0.8, 0.8], clamp=True)}
        base = chart_of(frame).encode(
            _model_axis(models),
            alt.XOffset("slot:N"),
            alt.Color("outcome:N", title="Class", scale=scale),
            tooltip=tooltips(frame, "model", "seed", "site", "outcome", "median", "low", "high"),
        )
        goal = (
            chart_of(pl.DataFrame({"goal": [NEW_W]}))
            .mark_rule(strokeDash=[4, 3])
            .encode(alt.Y("goal:Q", **y))
        )
        layers = (
            goal,
            base.mark_rule(strokeWidth=1.5).encode(alt.Y("low:Q", **y), alt.Y2("high:Q")),
            base.mark_circle(size=45, opacity=1).encode(alt.Y("median:Q", **y)),
        )
        panels.append(
            alt.layer(*layers).properties(
                width=max(27 * models["model"].n_unique(), 260), height=200, title=title
            )
        )
    if "align_score" in models.columns:
        panels.append(_aligned(models))
    return alt.vconcat(*panels).resolve_scale(color="independent")


def _aligned(models: pl.DataFrame) -> Any:
    series = {"align_score": "learned", "align_decoy": "toward a decoy", "align_untrained": "untrained model"}
    frame = pl.concat(
        models.select("model", "seed", "align_site", series=pl.lit(name), progress=column)
        for column, name in series.items()
    )
    return (
        chart_of(frame.reverse())
        .mark_circle(size=45, opacity=1)
        .encode(
            _model_axis(models),
            alt.Y("progress:Q", **axis_to_one("Progress", frame.select("progress"))),
            alt.Color("series:N", title=None, scale=colours(list(series.values()), [BLUE, ORANGE, GREY])),
            tooltip=tooltips(frame, *frame.columns),
        )
        .properties(
            width=max(27 * models["model"].n_unique(), 260),
            height=200,
            title="Interchanging a learned subspace",
        )
    )
