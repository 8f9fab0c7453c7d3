"""The result of `swap`."""

from typing import TYPE_CHECKING

from ...analyze.common.overview import Overview, renamed
from ...analyze.common.result import Result
from ...analyze.common.sentences import LEVEL, last_words, named_site, p_text
from ...schemas.findings import Finding, Support

if TYPE_CHECKING:
    import altair as alt


class SwapResult(Result):
    kind = "swap"
    title = "Partial swap"
    caption = (
        "Left: the answers as the k most influential dimensions are swapped. Middle: a search succeeds "
        "where its line touches 0. If decoys succeed as readily, reaching the target says nothing. Right: "
        "each dimension alone."
    )
    order = 4
    version = 2
    about = "target"
    shown = ("swap_results", "swap_summary")
    shown_when_null = ("least_k",)

    def conclude(self) -> Finding:
        (real, *controls), searches = self["swap_summary"].to_dicts(), self.table.filter(search="influence")
        text = f"reaches {self.params['target']} in {real['reached']} of {real['n']} prompts"
        if searches.height == 1:
            row = searches.row(0, named=True)
            needs = (
                row["least_k"] is not None
                and f"needs {row['least_k']:,} of {self.summary['width']:,} dimensions to give"
            )
            prompt = last_words(row["prompt"].strip(), 60)
            text = f"{needs or 'never gives'} {row['goal']} for “{prompt}” (unedited: {row['unedited']})"
        text += "".join(
            f"; {row['search']} reaches its goal in {row['reached']} of {row['n']}" for row in controls
        )
        verdict, p_value, limit = self.verdict()
        passed, marks = p_value is not None and p_value <= LEVEL, self.params["at"].replace(",", "` and `")
        target, reached = f"`{self.params['target']}`", real["reached"]
        if not reached:
            claim = f"never gives {target}"
        elif limit:
            claim = f"gives {target}, with too few controls for a test"
        else:
            claim = (
                f"gives {target}, {'' if passed else 'but is not shown to do so '}sooner than the controls do"
            )
        of = "prompts reach it"
        if reached and searches.height == 1:
            of += f", with {searches['least_k'][0]:,} of {self.summary['width']:,} dimensions swapped"
        return Finding(
            f"Swapping {named_site(self.params)} {text}. {verdict}".strip(),
            Support.EDITED if passed else Support.DESCRIBED if limit else Support.NOT_SHOWN,
            f"Swapping dimensions between `{marks}` in layer {self.params['layer']} {claim}.",
            f"{real['reached']} of {real['n']}",
            of,
            "share of prompts that reach the target",
            real["share"],
            real["ci_low"],
            real["ci_high"],
            max((row["share"] or 0 for row in controls), default=None),
            p_value,
            limit,
            verdict if limit else "",
        )

    def overview(self) -> Overview:
        names = {"search": "search", "reached": "reached", "n": "of", "median_k": "median dimensions"}
        return Overview(
            "Each search", renamed(self["swap_summary"].drop("ci_low", "ci_high"), names), form="g"
        )

    def verdict(self) -> tuple[str, float | None, str | None]:
        """In words, with its p-value and any limit. The target must come sooner than by both controls."""
        real, *controls = self["swap_summary"].to_dicts()
        if not real["reached"]:
            return "", None, "no controls" if len(controls) < 2 else None
        if len(controls) < 2:
            return (
                "Without both controls, that says nothing of what those dimensions hold.",
                None,
                "no controls",
            )
        p_value, least = (max(row[name] for row in controls) for name in ("p_value", "least_p"))
        test = p_text(p_value)
        if p_value <= LEVEL:
            return (
                f"The target comes sooner than by random orders, and sooner than decoys do ({test}).",
                p_value,
                None,
            )
        if least > LEVEL:
            text = f"That is too little for a verdict ({test}): with so few prompts and controls, p cannot fall below"
            return f"{text} {least:.2g}.", p_value, "too few prompts and controls"
        return f"That is not distinguishable from the controls ({test}).", p_value, None

    def chart(self) -> "alt.TopLevelMixin":
        from .chart import swap_chart

        return swap_chart(self.table, self["swap_curves"], self["swap_influence"], self.params)
