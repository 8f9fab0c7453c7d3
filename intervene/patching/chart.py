"""The heat maps of `patch`: one for each site."""

from typing import Any

import altair as alt
import polars as pl

from ...analyze.common.drawing import both_ways, chart_of, head_map, titled, tooltips
from ...analyze.common.sentences import last_words
from .cells import unit_of

MOST_UNITS = 24
LONGEST_PROMPT = 50
LEGEND = ["Normalised", "effect"]
TIPS = ("effect", "ci_low", "ci_high", "estimate", "exact", "n")


def patch_chart(table: pl.DataFrame, summary: dict[str, Any], params: dict[str, Any]) -> Any:
    frame = table.with_columns(pl.col("place").replace(summary["positions"]))
    panels = [_panel(part, str(site)) for (site,), part in frame.partition_by("site", as_dict=True).items()]
    chart = alt.concat(*panels, columns=3)
    if any(unit_of(site) for site in frame["site"].unique()):
        chart = chart.resolve_scale(color="independent")
    source, base = summary["prompts"]
    details = [f"The mean over {summary['pairs']} pairs"]
    if source and summary["pairs"] == 1:
        details = [f"In {_end(source)}"] if params["noise"] else [f"From {_end(source)} into {_end(base)}"]
    if params["noise"]:
        details[0] += f", corrupted by noise on {params['noise']}"
    zero, one = ("corrupted", "clean") if params["direction"] == "restore" else ("clean", "corrupted")
    if summary["divergence"]:
        details.append(
            f"The KL divergence from the {zero} prompt's output, where 1 is that of the {one} one's"
        )
    else:
        details += [
            f"Measured by {summary['measure']}",
            f"0 is the {zero} prompt's output, and 1 the {one} one's",
        ]
    if "agreement" in summary:
        details.append(f"Estimated from the gradient; {summary['agreement']['cells']} cells are exact")
    title = f"Patching the paths into {params['into']}" if params["into"] else "Activation patching"
    return titled(chart, title, details)


def _end(prompt: str) -> str:
    return repr(last_words(prompt, LONGEST_PROMPT))


def _panel(frame: pl.DataFrame, site: str) -> Any:
    unit, places = unit_of(site), frame["place"].unique(maintain_order=True).to_list()
    scale = both_ways(frame["effect"]) if unit else alt.Scale(scheme="redblue", domain=[-1, 1], clamp=True)
    if unit == "head" and len(places) == 1:
        place = "all positions" if places[0] == "all" else places[0]
        return titled(head_map(frame, "effect", LEGEND, scale, *TIPS), site, f"at {place}")
    details, line = "", pl.col("layer").cast(pl.String)
    if unit:
        sizes = frame.group_by("layer", unit, maintain_order=True).agg(pl.col("effect").abs().max())
        if sizes.height > MOST_UNITS:
            details = f"the {MOST_UNITS} largest of {sizes.height:,}"
        largest = sizes.sort("effect", descending=True, nulls_last=True, maintain_order=True).head(MOST_UNITS)
        frame = frame.join(largest, on=["layer", unit], how="semi", maintain_order="left")
        line = pl.col(unit).cast(pl.String) if unit == "feature" else pl.format("{}.{}", "layer", unit)
    frame = frame.select("place", *(name for name in TIPS if name in frame.columns), line=line)
    lines = frame["line"].unique(maintain_order=True).to_list()
    panel = (
        chart_of(frame)
        .mark_rect()
        .encode(
            alt.X(
                "place:O",
                title="Token or mark",
                sort=places,
                axis=alt.Axis(labelAngle=-60, labelOverlap=len(places) > 30),
            ),
            alt.Y(
                "line:O",
                title=(unit or "layer").capitalize(),
                sort=lines[::-1],
                axis=alt.Axis(labelOverlap=True),
            ),
            alt.Color("effect:Q", title=LEGEND, scale=scale),
            tooltip=tooltips(frame, *frame.columns),
        )
        .properties(width=min(max(20 * len(places), 60), 520), height=min(16 * len(lines), 520))
    )
    return titled(panel, site, details)
