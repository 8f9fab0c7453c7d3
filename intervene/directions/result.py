"""Directions as a saved result."""

import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from safetensors.numpy import save

from ...analyze.common.overview import Overview, by_site
from ...analyze.common.result import Result
from ...analyze.common.sentences import LEVEL, highest, named_site, p_text, short_site
from ...schemas.findings import Finding, Support
from ...schemas.manifest import ModelId
from ...schemas.sites import Site, site_of
from ...system.atomic import replacing
from ...system.errors import InputError, require_choice
from .agreement import FEWEST

if TYPE_CHECKING:
    import altair as alt


def export_format(path: str | os.PathLike[str], count: int) -> str:
    """The format that a path asks for, if it can hold `count` directions."""
    path = Path(path)
    require_choice("kind of file", path.suffix.lower(), (".safetensors", ".npy"))
    if path.suffix.lower() == ".npy" and count > 1:
        raise InputError("A .npy file holds one direction. Choose one layer, or write a .safetensors file.")
    if path.is_dir():
        raise InputError(f"{path} is a folder.")
    return path.suffix.lower()


class DirectionResult(Result):
    kind = "direction"
    title = "Direction"
    caption = (
        "The direction's length as a share of the stream's, and the share of pairs that are put in order by the "
        "direction of the other pairs, where chance is a half. Neither shows that the model uses it."
    )
    order = 6
    about = "target"
    shown = ("direction_results",)

    @cached_property
    def vectors(self) -> dict[Site, np.ndarray]:
        arrays = self.saved[0].arrays()
        return {site: arrays[str(site)] for site in map(site_of, self.table.to_dicts())}

    @property
    def model(self) -> ModelId:
        return self.saved[0].record.model or ModelId(name=self.summary["model"])

    def vector(self, layer: int) -> np.ndarray:
        """float32 (width,): what a strength of 1 adds."""
        by_layer = {site.layer: vector for site, vector in self.vectors.items()}
        require_choice("layer of this direction", layer, by_layer)
        return by_layer[layer].copy()

    def export(self, path: str | os.PathLike[str], layer: int | None = None) -> Path:
        """Write a .safetensors file, with a tensor such as `resid_post_12` for each layer, or one layer's .npy."""
        vectors, path = {str(site): each for site, each in self.vectors.items()}, Path(path).expanduser()
        if layer is not None:
            vectors = {str(Site(self.params["site"], layer)): self.vector(layer)}
        format = export_format(path, len(vectors))
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch, scratch.open("wb") as file:
            if format == ".npy":
                np.save(file, next(iter(vectors.values())))
            else:
                known = self.model.model_dump(exclude={"name"}, exclude_defaults=True)
                known |= {"model": self.summary["model"], "toward": self.summary["toward"]}
                file.write(save(vectors, {name: str(value) for name, value in known.items()}))
        return path

    def conclude(self) -> Finding:
        toward, pairs = self.summary["toward"], self.summary["pairs"]
        if not (tested := self.table.drop_nulls("p_value")).height:
            text = f"The direction is toward {toward}. It is not tested, since that takes {FEWEST} pairs."
            return Finding(text, limited_by="too few pairs")
        best = highest(tested, "cosine")
        passed, several = best["p_value"] <= LEVEL, tested.height > 1
        verdict = f"{'have' if passed else 'are not shown to have'} a direction in common"
        family = f", allowing for the {tested.height} layers" * several
        text = f"The differences of {pairs:,} pairs, toward {toward}, {verdict} ({p_text(best['p_value'])}{family})."
        if passed:
            cosine = f"highest, {best['cosine']:.2f}," if several else f"{best['cosine']:.2f}"
            text += (
                f" Their mean cosine is {cosine} at {named_site(best)}. To see what it does, steer with it."
            )
        return Finding(
            text,
            Support.READ if passed else Support.NOT_SHOWN,
            f"The contrasts toward `{toward}` {verdict}.",
            f"{best['cosine']:.2f}",
            f"is the mean cosine between two of them in {short_site(best)}{', where it is highest' * several} "
            f"({p_text(best['p_value'])})",
            measure="mean cosine" + ", the highest of the layers" * several,
            estimate=best["cosine"],
            p_value=best["p_value"],
            caveat="That does not show that the model uses it. To see what it does, steer with it." * passed,
        )

    def overview(self) -> Overview:
        table = self.table.with_columns(length=self.table["norm"] / self.table["stream_norm"])
        names = (
            {"cosine": "mean cosine", "held_out": "held-out pairs in order"}
            if table["cosine"].count()
            else {}
        )
        names["length"] = "length over the stream's"
        return by_site("The direction in each layer", table, names, chosen=highest(table, "cosine"))

    def chart(self) -> "alt.TopLevelMixin":
        import altair as alt
        import polars as pl

        from ...analyze.common.drawing import BLUE, chart_of, titled, tooltips

        frame = self.table.select(
            "layer", "cosine", "held_out", length=pl.col("norm") / pl.col("stream_norm")
        )
        titles = {
            "length": "Length, as a share of the stream's",
            "cosine": "Mean cosine between two pairs' differences",
            "held_out": "Share of held-out pairs in order",
        }
        panels = [
            chart_of(frame)
            .mark_line(point=alt.OverlayMarkDef(color=BLUE), color=BLUE)
            .encode(
                alt.X("layer:Q", title="Layer", axis=alt.Axis(tickMinStep=1)),
                alt.Y(f"{column}:Q", title=title),
                tooltip=tooltips(frame, *frame.columns),
            )
            .properties(width=240, height=240)
            for column, title in titles.items()
            if frame[column].null_count() < frame.height
        ]
        subtitle = f"{self.params['site']} at {self.params['at']}"
        return titled(alt.hconcat(*panels), f"The direction toward {self.summary['toward']}", subtitle)
