"""The result of `erase`."""

from dataclasses import asdict, fields
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from ...analyze.common.overview import Overview, by_site, form_for
from ...analyze.common.result import Result
from ...analyze.common.sentences import (
    LEVEL,
    capitalised,
    interval_text,
    named_site,
    p_text,
    scope,
    span,
    with_interval,
)
from ...analyze.common.statistics import can_pass
from ...analyze.probes.findings import HEADLINES
from ...schemas.findings import Finding, Support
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

    def conclude(self) -> Finding:
        table, rows = self.table, self.table.to_dicts()
        place = named_site(rows[0]) if len(rows) == 1 else f"each of {len(rows)} sites in turn"
        text = f"{self.params['target']} was erased at {self.params['at']}{scope(self.params)}, in {place}."
        left = 0
        if table["after"].is_not_null().any():
            metric = HEADLINES[rows[0]["metric"]]
            text += f" A fresh probe scores {metric} {span(table['before'])} before, and {span(table['after'])} after"
            left = sum(row["after_low"] is not None and row["after_low"] > row["chance"] for row in rows)
            text += f": still above chance{f' at {left} of them' if len(rows) > 1 else ''}." if left else "."
        if "harm" not in table.columns:
            return Finding(text, limited_by="the model was not run")
        harmed = table.filter(pl.col("p_value") <= LEVEL, pl.col("harm") > 0).height
        least, one, limit = min(row["p_value"] for row in rows), rows[0] if len(rows) == 1 else {}, None
        support, claim = Support.EDITED, "harms the model" + f" at {harmed} of {len(rows)} sites" * (not one)
        if not can_pass(self.params["controls"]):
            text += " There are too few random erasures for a test of the harm: it takes 19."
            support, claim, limit = (
                Support.DESCRIBED,
                "was measured, with too few random erasures for a test",
                "too few controls",
            )
        elif not harmed:
            text += (
                f" The harm to the model is not shown to exceed that of random erasures ({p_text(least)})."
            )
            support, claim = Support.NOT_SHOWN, "is not shown to harm the model more than random erasures"
        elif one:
            text += (
                f" It harms the model more than random erasures do ({p_text(least)}): the {one['measure']} is "
                f"{with_interval(one, 'harm', '.2g')}, against {one['control']:z.2g}."
            )
        else:
            text += f" It harms the model more than random erasures do at {harmed} of them ({p_text(least)})."
        return Finding(
            text,
            support,
            f"Erasing `{self.params['target']}`, with all that goes with it, {claim}.",
            span(table["harm"], ".2g"),
            f"is the {rows[0]['measure']}{interval_text(one, '.2g')}, against {span(table['control'], '.2g')} for "
            "random erasures",
            measure=rows[0]["measure"],
            estimate=one.get("harm"),
            **{name: one.get(name) for name in ("ci_low", "ci_high", "control")},
            p_value=least,
            limited_by=limit,
            caveat=f"The erasure is not whole: a fresh probe still reads the label at {left} of {len(rows)} sites."
            * bool(left),
        )

    def overview(self) -> Overview:
        probes = {"after": "probe after", "before": "probe before"}
        if "harm" not in self.table.columns:
            return by_site("What a fresh probe reads", self.table, probes)
        names = {"harm": "the label's erasure", "control": "random erasures"} | dict(reversed(probes.items()))
        title = f"The {self.table['measure'][0]}, and what a fresh probe reads"
        return by_site(title, self.table, names, form_for(self.table["harm"]))

    def chart(self) -> "alt.TopLevelMixin":
        from ..common.charts import Panel, scores_by_site

        table = self.table
        probes = table.with_columns(ci_low="after_low", ci_high="after_high")
        series = {"after": "after", "before": "before", "chance": "chance"}
        panels: list[Panel] = [
            ("A fresh probe", probes, series, table["metric"][0].replace("_", " ").replace("r2", "R²"))
        ]
        if "harm" in table.columns:
            series = {"harm": "the label's erasure", "control": "random erasures"}
            panels.append(("The model", table, series, capitalised(table["measure"][0])))
        return scores_by_site(panels, f"Erasing {self.params['target']} at {self.params['at']}")
