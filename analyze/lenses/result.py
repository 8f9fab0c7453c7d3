"""The result of `lens`."""

from functools import partial
from typing import TYPE_CHECKING, Any

import polars as pl

from ...schemas.findings import Finding, Support
from ..common.overview import MOST_COLUMNS, Overview, by_site
from ..common.result import Result
from ..common.samples import site_keys
from ..common.sentences import (
    LEVEL,
    capitalised,
    figure,
    highest,
    interval_text,
    named_site,
    p_text,
    pooled,
    scope,
    short_site,
    with_interval,
)

if TYPE_CHECKING:
    import altair as alt


class LensResult(Result):
    kind = "lens"
    title = "Logit lens"
    caption = (
        "The share of samples whose target is among the top tokens at each layer. Only the gap above the "
        "shuffled targets and the decoy says that the model holds this example's value. Samples whose "
        "target begins the model's own output are left out, but for the line that says so. The bars show where "
        "it first appears."
    )
    order = 1
    about = "target"
    version = 3
    shown = ("lens_detection", "lens_summary", "lens_logprobs", "lens_grid")

    def __init__(self, saved: Any) -> None:
        super().__init__(saved)
        self.is_grid = "lens_grid" in self.tables
        self.name = "tuned lens" if self.params.get("tuned") else "lens"
        self.name = "Jacobian lens" if self.params.get("jacobian") else self.name
        vars(self)["title"] = self.title if self.name == "lens" else capitalised(self.name)
        if self.is_grid:
            vars(self)["title"] += ", top tokens"
            vars(self)["caption"] = (
                "The tokens that each layer would give. A frame marks one that spells a label."
            )

    def displays(self) -> list[pl.DataFrame]:
        """A grid has a column for each rank; or with several positions, a line for each and a column for each site."""
        if not self.is_grid:
            return super().displays()
        cells = self.table.with_columns(pl.col("^(token|input)$").map_elements(repr, pl.String))
        if (
            cells["position"].n_unique() == 1
            or cells["position"].n_unique() <= cells["example_id"].n_unique()
        ):
            return [cells.pivot("rank", index=["example_id", "position", *site_keys(cells)], values="token")]
        column = pl.concat_str(pl.col("^(position|input)$"), separator=" ")
        tops = cells.filter(rank=1).with_columns(column=column)
        return [
            part.pivot("column", index=["example_id", *site_keys(cells)], values="token")
            for part in tops.partition_by("example_id")
        ]

    @property
    def totals(self) -> dict[str, dict[str, Any]]:
        """For the target and each control, how often it is on top anywhere."""
        return {row["targets"]: row for row in pooled(self["lens_summary"]).filter(within=1).to_dicts()}

    @property
    def _part(self) -> str:
        return "the first token of " if self.params["match"] != "whole" else ""

    def _sentence(self) -> str:
        rows, own = self.totals, self.totals["target"]
        if not own["n"]:
            return (
                f"In every sample{scope(self.params)}, {self.params['target']} begins the model's own output."
            )
        decoy = f", decoy {figure(rows['decoy']['share'], '.0%')}" if "decoy" in rows else ""
        place = "head" if "head" in site_keys(self.table) else "layer"
        text = (
            f"The {self.name} puts {self._part}{self.params['target']} on top in some {place} for "
            f"{own['detected']:,} of {own['n']:,} samples{scope(self.params)}: "
            f"{with_interval(own, 'share', '.0%')}; shuffled targets "
            f"{figure(rows['shuffled']['share'], '.0%')}{decoy}."
        )
        if (p_value := own["p_value"]) is None:
            text += " That is not tested."
        elif p_value > LEVEL:
            text += f" That is not distinguishable from shuffled targets ({p_text(p_value)})."
        else:
            text += f" That is more than shuffled targets give ({p_text(p_value)})."
            if own.get("mlp") is not None:
                text += f" An MLP brings it there in {own['mlp'] / own['detected']:.0%} of those."
        if own["detected"] and "head" in site_keys(self.table):
            best = highest(self._on_top, "detected")
            text += f" No site has more hits than {named_site(best)}, with {best['detected']:,}."
        if own["own_output"]:
            text += (
                f" Not counted: {own['own_output']:,} hits whose token also begins the model's own output."
            )
        if self.params.get("tuned"):
            text += " This lens is trained to foresee the output, so a hit may be its own forecast."
        return text

    def _of_the_grid(self) -> Finding:
        first = self.table.filter(example_id=self.table["example_id"][0], rank=1)
        if self.name != "lens" and "n_layers" in self.summary:  # the last layer has no map
            mapped = first.filter(
                (pl.col("site") != "resid_post") | (pl.col("layer") < self.summary["n_layers"] - 1)
            )
            first = mapped if mapped.height else first
        row = first.filter(pl.col("position").eq_missing(pl.max("position"))).row(-1, named=True)
        count = self.table["example_id"].n_unique()
        return Finding(
            f"In example {row['example_id']}{f', the first of {count}' * (count > 1)}, the {self.name} at "
            f"{named_site(row)} gives {row['token']!r} next, with {row['probability']:.0%}."
        )

    def conclude(self) -> Finding:
        if self.is_grid:
            return self._of_the_grid()
        if not (own := self.totals["target"])["n"]:
            return Finding(self._sentence())
        found = partial(
            Finding,
            self._sentence(),
            measure="share of samples with the target on top somewhere",
            estimate=own["share"],
            control=self.totals["shuffled"]["share"],
            **{name: own[name] for name in ("ci_low", "ci_high", "p_value")},
        )
        of = f"of {own['n']:,} samples have it as the top token in some layer{interval_text(own, '.0%')}"
        of += f", against {figure(self.totals['shuffled']['share'], '.0%')} for shuffled targets"
        if "decoy" in self.totals:
            of += f" and {figure(self.totals['decoy']['share'], '.0%')} for `{self.params['against']}`"
        found = partial(found, figure=f"{own['share']:.0%}", of=of)
        if own["own_output"]:
            caveat = f"{own['own_output']:,} more hits are not counted, since that token begins the model's own output."
            found = partial(found, caveat=caveat)
        sought = f"{self._part}`{self.params['target']}`"
        if own["p_value"] is None:
            words = f"Whether the {self.name} finds {sought} more often than by chance could not be tested."
            return found(Support.DESCRIBED, words, limited_by="too few groups")
        if own["p_value"] > LEVEL:
            words = f"The {self.name} is not shown to find {sought} more often than another sample's."
            return found(Support.NOT_SHOWN, words)
        peak = short_site(best := highest(self._on_top, "detected"))
        if (best["site"], best["layer"]) == ("resid_post", self.summary["n_layers"] - 1):
            peak += ", which is the model's own output"
        words = f"The {self.name} finds {sought} inside the model, most often at {peak}."
        if self.params.get("tuned"):
            words = f"A lens trained to foresee the output gives {sought}, most often at {peak}."
        return found(Support.READ, words)

    @property
    def _on_top(self) -> pl.DataFrame:
        return pooled(self.table).filter(within=1)

    def counts(self) -> str | None:
        if self.is_grid:
            return None
        return (
            f"{self.totals['target']['n']:,} samples count. Any whose target cannot be looked for as one token, or is "
            "what the model goes on to say, are left out."
        )

    def overview(self) -> Overview:
        if not self.is_grid:
            names = {
                "share": "target",
                "shuffled": "shuffled targets",
                "decoy": f"decoy: {self.params['against']}",
            }
            title = f"Share of samples with {self.params['target']} as the top token"
            return by_site(title, self._on_top, names, ".0%", highest(self._on_top, "detected"))
        grid = self.displays()[0]
        grid = grid.filter(example_id=grid["example_id"][0])
        keys = [name for name in grid.columns if name in ("example_id", "position", *site_keys(grid))]
        tokens = [name for name in grid.columns if name not in keys]
        if "position" in keys:
            title, tokens = "The likeliest next tokens, by rank", tokens[:MOST_COLUMNS]
        else:
            title, tokens = "The likeliest token to follow each of the last positions", tokens[-MOST_COLUMNS:]
        unbroken = (pl.Series(name.replace(" ", ":", 1).replace(" ", "·"), grid[name]) for name in tokens)
        return Overview(title, grid.select(*keys[::-1], *unbroken), ranked=False)

    def chart(self) -> "alt.TopLevelMixin":
        from .chart import lens_chart
        from .grid_chart import grid_chart

        if self.is_grid:
            return grid_chart(self.table, self.title)
        logprobs = self["lens_logprobs"] if "lens_logprobs" in self.tables else None
        return lens_chart(self.table, self["lens_first"], logprobs, self.params)

    def lead_chart(self) -> "alt.TopLevelMixin":
        from .chart import detection_chart

        if self.is_grid:
            return self.chart()
        return detection_chart(self._on_top, self.params, f"{self.title}: {self.params['target']} on top")
