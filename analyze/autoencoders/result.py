"""A description of an autoencoder's features."""

from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import polars as pl

from ...schemas.findings import Finding, Support
from ...schemas.sites import Site
from ...system.arguments import for_caller
from ..common.contexts import shortly
from ..common.overview import Overview
from ..common.result import Result
from ..common.sentences import named_site

if TYPE_CHECKING:
    import altair as alt

LISTED, SELECTIVE = 12, 0.01
"""Features that fire on more of the tokens than this are less often about one thing."""


def percent(share: float) -> str:
    return f"{100 * share:.2g}%" if 0 < share < 0.1 else f"{share:.0%}"


class FeatureResult(Result):
    kind = "feature"
    title = "Features"
    caption = (
        "How many features fire on each share of the tokens. A feature's top examples suggest what it is about; they "
        "do not show what it does at weaker activations, or that the model uses it."
    )
    order = 3
    about = "name"
    shown = ("feature_results",)
    focus: list[int] | None = None
    """The features that were asked for, which changes only what is shown."""

    @property
    def function_name(self) -> str:
        return "features"

    def showing(self, features: list[int]) -> Self:
        self.focus, vars(self)["table"] = features, self.examples(features)
        return self

    @cached_property
    def _all(self) -> pl.DataFrame:
        return self["feature_results"]

    def examples(self, features: list[int]) -> pl.DataFrame:
        return self["feature_examples"].filter(pl.col("feature").is_in(features))

    def profiles(self, features: list[int]) -> pl.DataFrame:
        """A line for each of these, with its top `example` and the tokens that it `promotes`, as text."""
        lines = pl.DataFrame({"feature": features}, {"feature": pl.Int64}).join(
            self._all, on="feature", maintain_order="left"
        )
        example = self.examples(features).filter(rank=1).select("feature", example=shortly())
        tokens = pl.DataFrame(schema={"feature": pl.Int64, "promotes": pl.List(pl.String)})
        if "feature_tokens" in self.tables:
            tokens = (
                self["feature_tokens"]
                .filter(pl.col("feature").is_in(features))
                .group_by("feature")
                .agg(promotes="token")
            )
        return lines.join(example, on="feature", how="left", maintain_order="left").join(
            tokens, on="feature", how="left", maintain_order="left"
        )

    @property
    def typical(self) -> list[int]:
        """The commonest of the selective ones, and then the others."""
        dense, count = pl.col("density") > SELECTIVE, pl.col("count")
        order = dense, pl.when(dense).then(count).otherwise(-count)
        return self._all.filter(count > 0).sort(order, maintain_order=True)["feature"][:LISTED].to_list()

    def conclude(self) -> Finding:
        summary, table = self.summary, self._all
        site, dead = named_site(Site(*summary["writes"]).columns), (table["count"] == 0).sum()
        source = f", from {named_site(Site(*summary['reads']).columns)}," * (
            summary["reads"] != summary["writes"]
        )
        active = table["count"].sum() / summary["tokens"]
        active = f"{active:.3g}" if active < 1000 else f"{active:,.0f}"
        headline = (
            f"`{self.params['name']}` has {table.height:,} features of {site}, and about {active} fire on "
            "a token."
        )
        of = f"of that site's variance is explained by them{source} in {summary['tested']:,} tokens from the whole run"
        never = (
            f"{dead:,} features never fire in the {summary['tokens']:,} tokens that are described."
            * bool(dead)
        )
        share = f"{summary['explained']:.0%}"
        return Finding(
            f"{headline} {share} {of}. {never}".strip(),
            Support.DESCRIBED,
            headline,
            share,
            of,
            "variance explained",
            summary["explained"],
            caveat=never,
        )

    def displays(self) -> list[pl.DataFrame]:
        return [self.table.drop("run", "analysis_id", "site")] if self.focus else [self.overview().rows]

    def details(self) -> list[pl.DataFrame]:
        return []

    def overview(self) -> Overview:
        if not self.focus:
            rows = self.profiles(self.typical).select(
                pl.col("feature").cast(pl.String),
                pl.col("density").map_elements(percent, pl.String).alias("fires on"),
                pl.col("example").alias("top example"),
                pl.col("promotes").list.head(3).map_elements(quoted, pl.String),
            )
            return Overview(for_caller("Some of the selective ones; --features 12,40 shows any"), rows)
        each = max(2 * LISTED // len(self.focus), 1)
        rows = self.table.filter(pl.col("rank") <= each).select(
            pl.col("feature").cast(pl.String), "activation", "example_id", text=shortly(50, 20)
        )
        profiles = self.profiles(self.focus).to_dicts()
        return Overview(
            " ".join(f"{in_words(row, 5)}." for row in profiles[:4]) + " Top examples", rows, form=".3g"
        )

    def chart(self) -> "alt.TopLevelMixin":
        import altair as alt

        from ..common.drawing import BLUE, ORANGE, chart_of, titled

        step = (pl.col("density").log10() * 4).floor() / 4
        bins = self._all.filter(pl.col("count") > 0).group_by(step=step).len("features").sort("step")
        bins = bins.select("features", low=10 ** pl.col("step"), high=10 ** (pl.col("step") + 0.25), none=0)
        axis = alt.Axis(format="~%", values=[10.0**power for power in range(-9, 1)])
        chart = (
            chart_of(bins)
            .mark_rect(color=BLUE, stroke="white")
            .encode(
                alt.X(
                    "low:Q",
                    title="Share of tokens on which a feature fires",
                    scale=alt.Scale(type="log"),
                    axis=axis,
                ),
                alt.X2("high:Q"),
                alt.Y("features:Q", title="Features"),
                alt.Y2("none:Q"),
            )
        )
        if self.focus:
            own = self._all.filter(pl.col("feature").is_in(self.focus[:LISTED]), pl.col("count") > 0)
            marks = chart_of(own.select("feature", low="density")).encode(x="low:Q")
            chart += marks.mark_rule(color=ORANGE, size=2)
            chart += marks.mark_text(angle=270, align="right", dy=-8, dx=-3).encode(
                text="feature:N", y=alt.value(0)
            )
        details = (
            f"In {self.summary['tokens']:,} tokens; {(self._all['count'] == 0).sum():,} features never fire"
        )
        return titled(
            chart.properties(width=480, height=220),
            f"The density of {self.params['name']}'s features",
            details,
        )


def quoted(tokens: Any) -> str:
    return " ".join(map(repr, tokens))


def in_words(profile: dict[str, Any], most: int) -> str:
    if not profile["count"]:
        return f"Feature {profile['feature']} never fires here"
    promotes = f", and promotes {quoted(profile['promotes'][:most])}" if profile["promotes"] else ""
    return f"Feature {profile['feature']} fires on {percent(profile['density'])} of the tokens{promotes}"
