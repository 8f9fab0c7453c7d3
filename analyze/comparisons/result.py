"""The result of `compare`, and its chart."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import polars as pl

from ...schemas.findings import Finding, Support
from ..common.contexts import shortly
from ..common.overview import CHOSEN, Overview, renamed
from ..common.result import Result
from ..common.sentences import figure, interval_text, last_words, named_site, scope, short_site, span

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
        ours, theirs = (
            set(self.table.select(f"{side}site", f"{side}layer").rows()) for side in ("", "other_")
        )
        return len(set(self.names)) == 2 and len(set(self.summary["n_layers"])) == 1 and ours == theirs

    def conclude(self) -> Finding:
        (one, other), row = self.names, self.matched.sort("cka", maintain_order=True).row(0, named=True)
        at = "over their tokens" if self.params["at"] == "all" else f"at `{self.params['at']}`"
        at += ", which is a different token in each" * self.summary.get("unlike_tokens", False)
        theirs = {"site": row["other_site"], "layer": row["other_layer"]}
        name = (
            short_site
            if set(self.table["site"]) | set(self.table["other_site"]) == {"resid_post"}
            else named_site
        )
        here, there, spread = name(row), name(theirs), span(self.matched["cka"], FORM)
        rest = f"; {'the layers' if self._by_layer else 'the best matches'} run from {spread}" * (
            " to " in spread
        )
        if self.table.height == 1:
            headline = f"In `{one}`, {here} is compared with {there} of `{other}`, {at}."
        elif self.matched.height == 1:
            headline = f"In `{one}`, {here} is most like {there} of `{other}`, {at}."
        elif not self._by_layer:
            headline = f"In `{one}`, {here} has the weakest best match: {there} of `{other}`, {at}."
        elif row["cka"] > 1 - 5e-7:
            headline = f"`{one}` and `{other}` arrange these samples in the same way in every layer, {at}."
        elif not self._near(row):
            headline = f"`{one}` and `{other}` are least alike in {here}, {at}."
        else:
            headline = (
                f"`{one}` and `{other}` seem least alike in {here}, {at}, though other layers may be as low."
            )
        of = f"is their CKA there{interval_text(row, FORM)}, where 1 is the same arrangement{rest}"
        caveats = self._of_differences()
        return Finding(
            f"{headline} {figure(row['cka'], FORM)} {of}{scope(self.params)}. {caveats}".strip(),
            Support.DESCRIBED,
            headline,
            figure(row["cka"], FORM),
            of,
            "least CKA of matching layers",
            row["cka"],
            row["ci_low"],
            row["ci_high"],
            caveat=caveats,
        )

    def _near(self, row: dict[str, Any]) -> int:
        """How many other layers lie within its interval."""
        return self.matched.filter(pl.col("cka") <= (row["ci_high"] or 1)).height - 1

    def _of_differences(self) -> str:
        if (
            "compare_examples" not in self.tables
            or not (top := self["compare_examples"].row(0, named=True))["distance"]
        ):
            return ""
        text = f"The example that differs most is {top['example_id']}"
        text += f", {last_words(top['prompt'], 60)!r}." if top["prompt"] else "."
        if self.params["at"] == "all" and "compare_tokens" in self.tables:
            token = self["compare_tokens"][:1].select("example_id", shortly()).row(0)
            text += f" The token that differs most is in example {token[0]}: {token[1]!r}."
        return f"{text} For the rest, see compare_examples{' and compare_tokens' * ('compare_tokens' in self.tables)}."

    def overview(self) -> Overview:
        rows = self.matched.with_columns((pl.col("cka") == pl.min("cka")).alias(CHOSEN))
        theirs = {} if self._by_layer else {"other_layer": "best match", "other_site": "its site"}
        names = {"layer": "layer", "site": "site"} | theirs | {"cka": "CKA"}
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
