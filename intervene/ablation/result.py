"""The result of `ablate`, and its chart."""

from typing import TYPE_CHECKING, Any

import polars as pl

from ...analyze.common.overview import Overview, form_for, renamed
from ...analyze.common.result import Result
from ...analyze.common.sentences import LEVEL, interval_text, p_text, with_interval
from ...analyze.common.statistics import can_pass
from ...schemas.findings import Finding, Support

if TYPE_CHECKING:
    import altair as alt

VERBS = {"zero": "Zeroing", "mean": "Mean-ablating", "resample": "Resampling"}


class AblationResult(Result):
    kind = "ablate"
    title = "Ablation"
    caption = (
        "The change in the metric when a set is knocked out, or kept alone, beside random sets of the same size. "
        "Later layers can make up for a set that matters, so a small effect does not show that it is unused."
    )
    order = 5
    version = 2
    shown = ("ablate_results",)

    @property
    def action(self) -> str:
        verb, at = VERBS[self.params["mode"]], f" at {self.params['at']}" * (self.params["at"] != "all")
        if self.params["keep"]:
            return f"Keeping {self.summary['set']}, and {verb.lower()} the other {self.summary['others']}{at}"
        return f"{verb} {self.summary['set']}{at}"

    @property
    def controls(self) -> int:
        """Fewer than were asked for, if too few other features fire."""
        return self["ablate_null"].height if "ablate_null" in self.tables else 0

    def conclude(self) -> Finding:
        (row, *rest), summary, keep = self.table.to_dicts(), self.summary, self.params["keep"]
        action, form = self.action + "," * keep, "z.2f" if abs(row["effect"]) >= 0.05 else ".3g"
        text = (
            f"{action} takes {summary['measure']} from {row['before']:{form}} to {row['after']:{form}}: "
            f"a change of {with_interval(row, 'effect', form.lstrip('z'))}."
        )
        if preferred := summary.get("preferred"):
            text += f" The right answer leads in {preferred[0]} of {row['n']} examples, and then in {preferred[1]}."
        measure, column, ends = f"change in {summary['measure']}", "effect", (row["ci_low"], row["ci_high"])
        if keep:
            text += f" With none of them kept it is {rest[-1]['after']:{form}}, "
            if row["faithfulness"] is None:
                text += "which cannot be told from the whole model's, so there is no faithfulness."
            else:
                measure, column = f"faithfulness, by {summary['measure']}", "faithfulness"
                ends = row["faithfulness_low"], row["faithfulness_high"]
                share = {"score": row[column], "ci_low": ends[0], "ci_high": ends[1]}
                text += f"so the faithfulness is {with_interval(share)}."
        support, verdict, limit = self._test(row)
        claim = "keeps the output nearer to the model's than" if keep else "changes the output more than"
        headlines = {
            Support.EDITED: f"{claim} random sets do",
            Support.NOT_SHOWN: f"is not shown to {'keep more of the output' if keep else 'do more'} than random sets",
            Support.DESCRIBED: f"takes the metric from {row['before']:{form}} to {row['after']:{form}}, with "
            + ("too few random sets for a test" if self.controls else "no control"),
        }
        control = rest[0][column] if self.controls else None
        bounds = interval_text(dict(zip(("ci_low", "ci_high"), ends, strict=True)), form.lstrip("z"))
        if column == "effect":
            of = f"is the {measure}{bounds}"
            of += f", from {row['before']:{form}} to {row['after']:{form}}" * (not limit)
        else:
            of = f"is its faithfulness{bounds}, where 1 is the whole model and 0 is none of them"
        if control is not None:
            of += f"; random sets average {control:{form}}"
            of += f" ({p_text(row['p_value'])})" * (not limit)
        return Finding(
            f"{text} {verdict}",
            support,
            f"{action} {headlines[support]}.",
            format(row[column], form),
            of,
            measure,
            row[column],
            *ends,
            control,
            row["p_value"],
            limit,
            verdict if limit and self.controls else "",
        )

    def overview(self) -> Overview:
        names = {"set": "set", "effect": "change", "after": "after", "faithfulness": "faithfulness"}
        title = f"Change in {self.summary['measure']}"
        title += ". For random sets it is the mean, with the range of 95% of them" * bool(self.controls)
        return Overview(title, renamed(self.table, names), form=form_for(self.table["effect"]))

    def counts(self) -> str:
        return f"It edited {self.table['n'][0]:,} examples."

    def _test(self, row: dict[str, Any]) -> tuple[Support, str, str | None]:
        """What the random sets show, that in words, and why they can show nothing."""
        controls = self.controls
        if not controls:
            return Support.DESCRIBED, "No random set was tried.", "no controls"
        others, p_value = (
            f"{controls} random sets of {self.summary.get('random_size', row['size']):,}",
            p_text(row["p_value"]),
        )
        if row["p_value"] <= LEVEL:
            stands_out = "is smaller than with" if self.params["keep"] else "stands out among"
            return Support.EDITED, f"The change {stands_out} {others} ({p_value}).", None
        if not can_pass(controls) and controls < self.params["controls"]:
            return (
                Support.DESCRIBED,
                f"Only {others} could be made of the features that fire here.",
                "too few other sets",
            )
        if not can_pass(controls):
            return (
                Support.DESCRIBED,
                f"{others} are too few to test that: it takes --controls 19.",
                "too few controls",
            )
        if (1 + (copies := self["ablate_null"].filter(units=row["units"]).height)) / (1 + controls) > LEVEL:
            text = f"There are too few other sets to test that: {copies} of the {others} are this one."
            return Support.DESCRIBED, text, "too few other sets"
        return (
            Support.NOT_SHOWN,
            f"The change is not distinguishable from what {others} do ({p_value}).",
            None,
        )

    def chart(self) -> "alt.TopLevelMixin":
        import altair as alt

        from ...analyze.common.drawing import BLUE, GREY, chart_of, titled, tooltips

        own = self.table.filter(pl.col("set") != "random").select(
            "set", "units", "effect", "ci_low", "ci_high"
        )
        axis = f"Change in {self.summary['measure']}"
        x, y = alt.X("effect:Q", title=axis), alt.Y("set:N", title=None, sort=["chosen", "random", "none"])
        tips = tooltips(own, "units", "effect")
        layers = [
            chart_of(own)
            .mark_rule(color=BLUE, strokeWidth=2)
            .encode(alt.X("ci_low:Q", title=axis), alt.X2("ci_high:Q"), y),
            chart_of(own).mark_circle(color=BLUE, size=90, opacity=1).encode(x, y, tooltip=tips),
        ]
        if "ablate_null" in self.tables:
            null = self["ablate_null"].select(
                pl.col("units").str.slice(0, 200), "effect", set=pl.lit("random")
            )
            layers.append(chart_of(null).mark_tick(color=GREY, thickness=2).encode(x, y, tooltip=tips))
        return titled(
            alt.layer(*layers).properties(width=480, height=90),
            self.action,
            f"Over {self.table['n'][0]} examples; the line is a 95% interval, and each tick a random set",
        )
