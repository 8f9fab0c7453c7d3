"""The result of `patch`."""

from typing import TYPE_CHECKING

import polars as pl

from ...analyze.common.overview import CHOSEN, MOST_COLUMNS, Overview, by_site, renamed
from ...analyze.common.result import Result
from ...analyze.common.sentences import figure, highest, interval_text, named_site, with_interval
from ...schemas.findings import Finding, Support

if TYPE_CHECKING:
    import altair as alt

SHOWN, LISTED = 20, 12


class PatchResult(Result):
    kind = "patch"
    marks_option = "at"
    title = "Patching"
    caption = (
        "How far putting one prompt's activation at a site and position into another's pass moves that one's "
        "output toward the first's; or with the KL divergence, in any direction."
    )
    order = 5
    version = 5
    shown = ("patch_results",)

    def displays(self) -> list[pl.DataFrame]:
        """Every site by place; or where there are heads, neurons or estimates, the largest cells."""
        if not {"head", "neuron", "feature", "estimate"} & set(self.table.columns):
            return [self.table.pivot("place", index=["site", "layer"], values="effect")]
        (frame,) = super().displays()
        return [
            frame.sort(pl.col("effect").abs(), descending=True, nulls_last=True, maintain_order=True).head(
                SHOWN
            )
        ]

    def conclude(self) -> Finding:
        best, into, divergence = self.summary["best"], self.params["into"], self.summary["divergence"]
        verb = f"patching the path into {into}" if into else "patching"
        place = f"{named_site(best)}, " + (
            "all positions" if best["place"] == "all" else f"position {best['place']}"
        )
        other = "the clean prompt" if self.params["direction"] == "restore" else "the corrupted prompt"
        of = f"of the way to {other}, by {self.summary['measure']}"
        of = "of the KL divergence between the two prompts" if divergence else of
        moves = f"{'changes the output by' if divergence else 'moves the output'} {with_interval(best, 'effect')} {of}."
        short = named_site(best).removeprefix("z of ") + (
            "" if best["place"] == "all" else f" at `{best['place']}`"
        )
        short = f"the path from {short} into {into}" if into else short
        text, limit = f"Over {best['n']} pairs, {verb} at {place} {moves}", None
        if best["chosen_on"]:
            text = f"In {best['chosen_on']} of the pairs, {verb} does most at {place}. "
            text += f"In the other {best['n']}, that {moves}"
        support, headline = Support.NOT_SHOWN, "The best place to patch is not shown to move the output."
        if not best["tested"]:
            pairs = (
                f"these {best['n']} pairs, of too few groups for a test" if best["n"] > 1 else "this one pair"
            )
            text, limit = f"In {pairs}, {verb} does most at {place}: it {moves}", "too few groups of pairs"
            support, headline = Support.DESCRIBED, f"In these prompts, patching {short} does most."
        elif divergence:
            text += " Any change counts, toward that prompt or not, so this is no test."
            support, headline, limit = (
                Support.DESCRIBED,
                f"Patching {short} changes the output most.",
                "KL is never negative",
            )
        elif best["ci_low"] is None:
            text += " Their mean gap cannot be told from zero, so that share has no interval."
            limit = "a mean gap that could be zero"
        elif best["ci_low"] <= 0 <= best["ci_high"]:
            text += " That is not distinguishable from no effect."
        else:
            way = "toward" if best["effect"] > 0 else "away from"
            support, headline = (
                Support.EDITED,
                f"Patching {short} {'does most: it ' * bool(best['chosen_on'])}moves the output {way} {other}'s.",
            )
        caveats = list(filter(None, (self._of_the_largest(), self._of_the_estimates())))
        untested = f"That is no test: {limit}." * (support is Support.DESCRIBED)
        pairs = f"{best['n']} {'held-out ' * bool(best['chosen_on'])}pair{'s' * (best['n'] > 1)}"
        return Finding(
            " ".join([text, *caveats]),
            support,
            "" if best["effect"] is None else headline,
            figure(best["effect"], ".0%"),
            f"{of if divergence else 'of the gap between the two prompts'} is its effect, in {pairs}"
            + interval_text(best, ".0%"),
            f"share {of}",
            best["effect"],
            best["ci_low"],
            best["ci_high"],
            limited_by=limit,
            caveat=" ".join(filter(None, (untested, self._of_all_pairs(other), *caveats))),
        )

    def overview(self) -> Overview:
        table, title = self.table, f"Each patch's effect on {self.summary['measure']}"
        title += f", in all {self.summary['pairs']} pairs" * (self.summary["pairs"] > 1)
        if {"head", "neuron", "feature", "estimate"} & set(table.columns):
            rows = self.displays()[0].head(LISTED)
            rows = rows.with_columns(
                site=pl.Series(named_site(row).removeprefix("z of ") for row in rows.to_dicts())
            )
            names = {"site": "patched", "place": "at", "effect": "effect", "exact": "exact"}
            return Overview(f"{title}: the largest", renamed(rows, names), "effect", ".0%")
        if table["place"].n_unique() == 1:
            return by_site(
                f"{title}, at {table['place'][0]}", table, {"effect": "effect"}, ".0%", self.summary["best"]
            )
        sizes = table.group_by("place", maintain_order=True).agg(pl.col("effect").abs().max())
        kept = sizes.sort("effect", descending=True, nulls_last=True, maintain_order=True)["place"][
            :MOST_COLUMNS
        ]
        unbroken = "at " + pl.col("place").str.replace(" ", ":").str.replace_all(" ", "·")
        rows = table.filter(pl.col("place").is_in(kept.implode())).with_columns(place=unbroken)
        title += f", at the {len(kept)} places where it is largest" * (len(kept) < sizes.height)
        best = self.summary["best"]
        chosen = (pl.col("site") == best["site"]) & (pl.col("layer") == best["layer"])
        grid = rows.pivot("place", index=["layer", "site"], values="effect").with_columns(
            chosen.alias(CHOSEN)
        )
        return Overview(title, grid, form=".0%", ranked=False)

    def counts(self) -> str:
        best = self.summary["best"]
        split = f": {best['chosen_on']} chose the place, and the other {best['n']} scored it" * bool(
            best["chosen_on"]
        )
        return f"It patched {self.summary['pairs']} pairs of prompts{split}."

    def _of_all_pairs(self, other: str) -> str | None:
        """Why the table differs from the headline; and if that is of a cell that does harm, which does most good."""
        if not (best := self.summary["best"])["chosen_on"]:
            return None
        text = f"The table also has the {best['chosen_on']} pairs that chose this place, so its figure for it differs."
        if (best["effect"] or 0) < 0 < (top := highest(self.table, "effect"))["effect"]:
            text += f" Toward {other}, {named_site(top).removeprefix('z of ')} does most there."
        return text

    def _of_the_largest(self) -> str | None:
        if not (cell := self.summary.get("largest")):
            return None
        how = "an estimate" if cell.get("exact") is False else "the best of many, and so too large"
        place = f"{named_site(cell)} at {cell['place']}"
        return f"The table's largest is another, {place}: {cell['effect']:z.0%}, which is {how}."

    def _of_the_estimates(self) -> str | None:
        if not (found := self.summary.get("agreement")):
            return None
        if not found["cells"]:
            return "All of these are estimates from the gradient, and none was checked by a patch."
        others = (
            "The other cells are estimates from the gradient. " if found["cells"] < self.table.height else ""
        )
        correlation = (
            "" if found["correlation"] is None else f" Its correlation is {figure(found['correlation'])}."
        )
        return (
            f"{others}In the {found['cells']} cells that were patched exactly, the estimate has the right sign in "
            f"{found['same_sign']}, and is off by up to {found['largest_error']:.2f}.{correlation}"
        )

    def chart(self) -> "alt.TopLevelMixin":
        from .chart import patch_chart

        return patch_chart(self.table, self.summary, self.params)
