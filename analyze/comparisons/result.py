"""The result of `compare`, and its chart."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import polars as pl

from ...schemas.findings import Finding, Support
from ..common.contexts import shortly
from ..common.overview import CHOSEN, Overview, renamed
from ..common.result import Result
from ..common.sentences import figure, interval_text, last_words, scope, short_site, span

if TYPE_CHECKING:
    import altair as alt

LISTED, FORM = 20, ".3f"


class CompareResult(Result):
    kind = "compare"
    title = "Two runs compared"
    caption = (
        "CKA is 1 where two layers arrange the samples in the same way, up to a rotation and a scale. It follows the "
        "directions of most variance, so a high value leaves room for a change that matters."
    )
    order = 3
    shown = ("compare_results", "compare_layers")

    @property
    def names(self) -> list[str]:
        return self.params["run"].split(",")

    @cached_property
    def matched(self) -> pl.DataFrame:
        """A row for each site of the first run: with its counterpart, or if the depths differ, with its best match."""
        table, (one, other) = self.table.drop_nulls("cka"), self.names
        same = (pl.col("site") == pl.col("other_site")) & (pl.col("layer") == pl.col("other_layer"))
        if self._by_layer:
            return table.filter(same)
        table = table.filter(~same) if one == other and not table.select(same.all()).item() else table
        return table.filter(pl.col("cka") == pl.col("cka").max().over("site", "layer")).unique(
            ["site", "layer"], maintain_order=True
        )

    @property
    def _by_layer(self) -> bool:
        same = self.table.filter(
            pl.col("site") == pl.col("other_site"), pl.col("layer") == pl.col("other_layer")
        )
        return (
            len(set(self.names)) == 2
            and len(set(self.summary["n_layers"])) == 1
            and bool(same["cka"].count())
        )

    def conclude(self) -> Finding:
        (one, other), row = self.names, self.matched.sort("cka", maintain_order=True).row(0, named=True)
        at = "over their tokens" if self.params["at"] == "all" else f"at `{self.params['at']}`"
        if self._by_layer:
            headline = f"`{one}` and `{other}` are least alike in {short_site(row)}, {at}."
            rest = f"; it runs from {span(self.matched['cka'], FORM)} over the layers" * (
                self.matched.height > 1
            )
        else:
            best = short_site({"site": row["other_site"], "layer": row["other_layer"]})
            headline = f"In `{one}`, {short_site(row)} has the weakest best match in `{other}`: {best}, {at}."
            rest = f"; the best matches run from {span(self.matched['cka'], FORM)}" * (
                self.matched.height > 1
            )
        if self.matched.height == 1:
            headline = f"`{one}` and `{other}` are compared in {short_site(row)}, {at}."
        elif self._by_layer and row["cka"] > 1 - 5e-7:
            headline = f"`{one}` and `{other}` arrange these samples in the same way in every layer, {at}."
        of = f"is their CKA there{interval_text(row, FORM)}, where 1 is the same arrangement{rest}"
        caveats = list(filter(None, (self._of_near_ties(row), self._of_differences())))
        return Finding(
            " ".join([f"{headline} {figure(row['cka'], FORM)} {of}{scope(self.params)}.", *caveats]),
            Support.DESCRIBED,
            headline,
            figure(row["cka"], FORM),
            of,
            "least CKA of matching layers",
            row["cka"],
            row["ci_low"],
            row["ci_high"],
            caveat=" ".join(caveats),
        )

    def _of_near_ties(self, row: dict[str, Any]) -> str | None:
        near = self.matched.filter(pl.col("cka") <= (row["ci_high"] or -1)).height - 1
        return (
            f"{near} other {'layers lie' if near > 1 else 'layer lies'} within that interval."
            if near > 0
            else None
        )

    def _of_differences(self) -> str | None:
        if (
            "compare_examples" not in self.tables
            or not (top := self["compare_examples"].row(0, named=True))["distance"]
        ):
            return None
        text = f"The example that differs most is {top['example_id']}"
        text += f", {last_words(top['prompt'], 60)!r}" if top["prompt"] else ""
        if self.params["at"] == "all" and "compare_tokens" in self.tables:
            text += f", and the token {self['compare_tokens'][:1].select(shortly()).item()!r}"
        return (
            f"{text}. compare_examples has them "
            f"all{', and so has compare_tokens' * ('compare_tokens' in self.tables)}."
        )

    def overview(self) -> Overview:
        rows = self.matched.with_columns((pl.col("cka") == pl.min("cka")).alias(CHOSEN))
        names = (
            {"layer": "layer", "site": "site"}
            | ({} if self._by_layer else {"other_layer": "best match"})
            | {"cka": "CKA"}
        )
        if "compare_layers" in self.tables and self._by_layer:
            rows = rows.join(
                self["compare_layers"]["site", "layer", "distance"],
                on=["site", "layer"],
                how="left",
                maintain_order="left",
            )
            names["distance"] = "distance"
        title = "Debiased CKA" + ", and the mean distance as a share of a vector's length" * (
            "distance" in names
        )
        return Overview(title, renamed(rows, names), "CKA", FORM, ranked=False)

    def details(self) -> list[pl.DataFrame]:
        frames = []
        if "compare_tokens" in self.tables:
            tokens = self["compare_tokens"].drop_nulls("before")[:LISTED]
            frames.append(
                tokens.select("example_id", "distance", largest_in_layer="layer", token=shortly(60, 20))
            )
        if "compare_examples" in self.tables:
            frames.append(self["compare_examples"][:LISTED].select("example_id", "distance", "prompt"))
        return frames

    def displays(self) -> list[pl.DataFrame]:
        return [*super().displays(), *self.details()]

    def counts(self) -> str:
        n, whole = self.table["n"][0], self.summary["samples"]
        return (
            f"CKA is of {n:,} distinct samples{f' of the {whole:,}' * (n < whole)}, in "
            f"{self.summary['groups']:,} groups."
        )

    def chart(self) -> "alt.TopLevelMixin":
        from .chart import compare_chart

        return compare_chart(self.table, self.matched, self.names, self._by_layer, self.counts())
