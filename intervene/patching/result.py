"""The result of `patch`."""

from typing import TYPE_CHECKING

import polars as pl

from ...analyze.common.conclusions import Conclusion, Support
from ...analyze.common.result import Result
from ...analyze.common.sentences import figure, named_site, with_interval

if TYPE_CHECKING:
    import altair as alt

SHOWN = 20


class PatchResult(Result):
    kind = "patch"
    marks_option = "at"
    title = "Patching"
    caption = (
        "How far putting one prompt's activation at a site and position into another's pass moves that one's "
        "output toward the first's."
    )
    order = 5
    version = 4
    shown = ("patch_results",)

    def displays(self) -> list[pl.DataFrame]:
        """Every site by place; or where there are heads, neurons or estimates, the largest cells."""
        if not {"head", "neuron", "estimate"} & set(self.table.columns):
            return [self.table.pivot("place", index=["site", "layer"], values="effect")]
        (frame,) = super().displays()
        return [
            frame.sort(pl.col("effect").abs(), descending=True, nulls_last=True, maintain_order=True).head(
                SHOWN
            )
        ]

    def sentence(self) -> str:
        return " ".join(filter(None, (self._of_the_best(), self._of_the_largest(), self._of_the_estimates())))

    def _of_the_largest(self) -> str | None:
        if not (cell := self.summary.get("largest")):
            return None
        how = "an estimate" if cell.get("exact") is False else "the best of many, and so too large"
        place = f"{named_site(cell)} at {cell['place']}"
        return f"The table's largest is another, {place}: {cell['effect']:z.2f}, which is {how}."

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

    def _of_the_best(self) -> str:
        best = self.summary["best"]
        position = "all positions" if best["place"] == "all" else f"position {best['place']}"
        place, effect = f"{named_site(best)}, {position}", with_interval(best, "effect")
        verb = f"patching the path into {self.params['into']}" if self.params["into"] else "patching"
        end = "the source" if self.params["direction"] == "restore" else "the corrupted prompt"
        if not best["tested"]:
            pairs = f"these {best['n']} pairs, too few for a test" if best["several"] else "this one pair"
            return f"In {pairs}, {verb} does most at {place}: {effect} of the way to {end}."
        text = f"Over {best['n']} pairs, {verb} at {place} moves the output {effect} of the way to {end}."
        if best["chosen_on"]:
            text = (
                f"In {best['chosen_on']} of the pairs, {verb} does most at {place}. In the other {best['n']}, that "
                f"moves the output {effect} of the way to {end}."
            )
        if best["ci_low"] is None:
            return f"{text} Their mean gap cannot be told from zero, so that share has no interval."
        if best["ci_low"] <= 0 <= best["ci_high"]:
            return f"{text} That is not distinguishable from no effect."
        return text

    def conclusion(self) -> Conclusion | None:
        if (best := self.summary["best"])["effect"] is None:
            return None
        place = named_site(best) + ("" if best["place"] == "all" else f" at `{best['place']}`")
        if self.params["into"]:
            place = f"the path from {place} into {self.params['into']}"
        numbers = f"{best['effect']:z.0%}", "of the way to the other prompt's output"
        if not best["tested"]:
            return Conclusion(Support.DESCRIBED, f"In these prompts, patching {place} does most.", *numbers)
        if best["ci_low"] is None or best["ci_low"] <= 0 <= best["ci_high"]:
            return Conclusion(
                Support.NOT_SHOWN, "The best place to patch is not shown to move the output.", *numbers
            )
        way = "toward" if best["effect"] > 0 else "away from"
        words = f"Taking {place} from another prompt moves the output {way} that prompt's."
        return Conclusion(Support.EDITED, words, *numbers)

    def chart(self) -> "alt.TopLevelMixin":
        from .chart import patch_chart

        return patch_chart(self.table, self.summary, self.params)
