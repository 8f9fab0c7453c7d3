"""A probe's score for every token of some texts."""

from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from ...analyze.common.overview import Overview, renamed
from ...analyze.common.result import Result
from ...analyze.common.sentences import named_site, span
from ...schemas.findings import Finding
from ...system.terminal import printable

if TYPE_CHECKING:
    import altair as alt

SHOWN, LISTED = 8, 200
LOW, HIGH = np.array([213, 94, 0]), np.array([0, 114, 178])
"""Okabe and Ito's orange and blue."""


class MonitorResult(Result):
    kind = "monitor"
    title = "A probe on new text"
    caption = (
        "Each token is coloured by the probe's output there, which rests on the text up to it. The probe's "
        "accuracy was not measured on these tokens."
    )
    order = 2
    version = 2
    shown = ("monitor_tokens", "monitor_results")

    @property
    def function_name(self) -> str:
        return "apply_probe"

    @property
    def measure(self) -> str:
        target, kind = self.summary["target"], self.summary["measure"]
        if kind == "value":
            return f"predicted {target}"
        return (
            f"{'probability of' if kind == 'probability' else 'lead for'} {target} = {self.params['value']}"
        )

    @property
    def ends(self) -> tuple[float, float]:
        """The scores that get the full colours."""
        if self.summary["measure"] == "probability":
            return 0, 1
        scores = self.table.filter(outlier=False)["score"].to_numpy()
        low, high = np.quantile(scores, [0.02, 0.98]).tolist()
        if self.summary["measure"] == "margin":
            low, high = -max(-low, high), max(-low, high)
        return (low, high) if low < high else (low - 1, high + 1)

    @property
    def firsts(self) -> list[pl.DataFrame]:
        """The first texts, with the score that each token is coloured by."""
        shade = pl.when("outlier").then(sum(self.ends) / 2).otherwise("score")
        return self.table.with_columns(shade=shade).partition_by("prompt_id", maintain_order=True)[:SHOWN]

    def displays(self) -> list[pl.DataFrame]:
        tokens, texts = super().displays()
        unused = ["token_id"] + [name for name in ("generated", "outlier") if not tokens[name].any()]
        return [tokens.drop(unused), texts] if tokens.height <= LISTED else [texts]

    def highlighted(self) -> Any:
        from rich.text import Text

        (low, high), text = self.ends, Text()
        for part in self.firsts:
            for token, score in part.select("token", "shade").rows():
                lean = float(np.clip(2 * (score - low) / (high - low) - 1, -1, 1))
                red, green, blue = (255 + 0.7 * abs(lean) * ((HIGH if lean > 0 else LOW) - 255)).astype(int)
                text.append(printable(token), f"black on rgb({red},{green},{blue})")
            text.append("\n")
        return text.append(printable(f"The {self.measure}, from {low:.3g} in orange to {high:.3g} in blue."))

    def conclude(self) -> Finding:
        texts, reading = self["monitor_results"], self.summary["reading"]
        subject, scores = f"the {self.measure} at {named_site(self.params)}", texts["score"].drop_nulls()
        if scores.is_empty():
            lacks = "The text has" if texts.height == 1 else "The texts have"
            return Finding(
                f"{lacks} no score as a whole, since the probe was trained {reading}. Token by token, {subject} "
                f"runs from {span(self.table.filter(outlier=False)['score'], '.3g')}."
            )
        whose = "the text" if texts.height == 1 else f"{len(scores):,} texts"
        lacking = f" The other {texts.height - len(scores):,} have no such tokens." * (
            len(scores) < texts.height
        )
        verb = "is" if len(scores) == 1 else "runs from"
        found = f"{verb} {span(scores, '.3g')}, {reading}"
        flags = texts.get_column("flagged", default=pl.Series()).drop_nulls()
        if len(flags):
            passing = (
                f"{flags.sum():,} of them are" if len(flags) > 1 else "It is" if flags[0] else "It is not"
            )
            lacking = f" {passing} flagged at the probe's threshold.{lacking}"
        return Finding(f"For {whose}, {subject} {found}, as the probe was trained.{lacking}")

    def overview(self) -> Overview:
        if (texts := self["monitor_results"]).height > 1:
            value = "score" if texts["score"].count() else "median"
            names = {"prompt": "text", "score": self.summary["reading"], "median": "median of its tokens"}
            names["flagged"] = "flagged"
            return Overview(f"The {self.measure}", renamed(texts, names), names[value])
        tokens = self.table.select("position", pl.col("token").map_elements(repr, pl.String), "score")
        return Overview(f"The {self.measure}, token by token", tokens, "score", ranked=False)

    def chart(self) -> "alt.TopLevelMixin":
        from .chart import monitor_chart

        title = f"The probe's {self.measure}, token by token"
        return monitor_chart(
            self.firsts, self.ends, title, named_site(self.params), self["monitor_results"].height
        )
