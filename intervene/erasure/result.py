"""The result of `erase`."""

from dataclasses import asdict, fields
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from ...analyze.common.conclusions import Conclusion, Support
from ...analyze.common.result import Result
from ...analyze.common.sentences import LEVEL, named_site, p_text, scope, span, with_interval
from ...analyze.probes.result import HEADLINES
from ...schemas.sites import Site
from ...system.errors import require_choice
from .leace import Eraser

if TYPE_CHECKING:
    import altair as alt


def eraser_arrays(site: Site, eraser: Eraser) -> dict[str, np.ndarray]:
    return {f"{site}/{name}": np.ascontiguousarray(each) for name, each in asdict(eraser).items()}


class EraseResult(Result):
    kind = "erase"
    title = "Erasure"
    caption = (
        "What a fresh probe reads before and after the erasure, and the harm to the model's answers beside that "
        "of erasing shuffled labels. Harm does not show use: what is correlated with the label is erased with it."
    )
    order = 8
    about = "target"
    shown = ("erase_results",)

    def eraser(self, site: str, layer: int) -> Eraser:
        """A function from activations (n, width) to the same with the label erased."""
        place, arrays = Site(site, layer), self.saved[0].arrays()
        require_choice(
            "site of this erasure",
            str(place),
            (str(Site(*row)) for row in self.table["site", "layer"].rows()),
        )
        return Eraser(*(arrays[f"{place}/{field.name}"] for field in fields(Eraser)))

    def _harmed(self) -> pl.DataFrame:
        return self.table.filter(pl.col("p_value") <= LEVEL, pl.col("harm") > 0)

    def sentence(self) -> str:
        table, rows = self.table, self.table.to_dicts()
        place = named_site(rows[0]) if len(rows) == 1 else f"each of {len(rows)} sites in turn"
        text = f"{self.params['target']} was erased at {self.params['at']}{scope(self.params)}, in {place}."
        if table["after"].is_not_null().any():
            metric = HEADLINES[rows[0]["metric"]]
            text += f" A fresh probe scores {metric} {span(table['before'])} before, and {span(table['after'])} after"
            left = sum(row["after_low"] is not None and row["after_low"] > row["chance"] for row in rows)
            text += f": still above chance{f' at {left} of them' if len(rows) > 1 else ''}." if left else "."
        if "harm" not in table.columns:
            return text
        if 1 / (1 + self.params["controls"]) > LEVEL:
            return f"{text} There are too few random erasures for a test of the harm: it takes 19."
        harmed, least = self._harmed().height, p_text(min(row["p_value"] for row in rows))
        if not harmed:
            return f"{text} The harm to the model is not shown to exceed that of random erasures ({least})."
        if len(rows) > 1:
            return f"{text} It harms the model more than random erasures do at {harmed} of them ({least})."
        return (
            f"{text} It harms the model more than random erasures do ({least}): the {rows[0]['measure']} is "
            f"{with_interval(rows[0], 'harm', '.2g')}, against {rows[0]['control']:z.2g}."
        )

    def conclusion(self) -> Conclusion | None:
        if "harm" not in (table := self.table).columns:
            return None
        start = f"Erasing `{self.params['target']}`, with all that goes with it,"
        of = f"is the {table['measure'][0]}; random erasures {span(table['control'], '.2g')}"
        if not (harmed := self._harmed().height):
            words = f"{start} is not shown to harm the model more than random erasures."
            return Conclusion(Support.NOT_SHOWN, words, span(table["harm"], ".2g"), of)
        often = f" at {harmed} of {table.height} sites" if table.height > 1 else ""
        return Conclusion(Support.EDITED, f"{start} harms the model{often}.", span(table["harm"], ".2g"), of)

    def chart(self) -> "alt.TopLevelMixin":
        from ..charts import Panel, scores_by_site

        table = self.table
        probes = table.with_columns(ci_low="after_low", ci_high="after_high")
        series = {"after": "after", "before": "before", "chance": "chance"}
        panels: list[Panel] = [
            ("A fresh probe", probes, series, table["metric"][0].replace("_", " ").replace("r2", "R²"))
        ]
        if "harm" in table.columns:
            series = {"harm": "the label's erasure", "control": "random erasures"}
            panels.append(("The model", table, series, table["measure"][0].capitalize()))
        return scores_by_site(panels, f"Erasing {self.params['target']} at {self.params['at']}")
