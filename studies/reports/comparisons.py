"""Where several runs have had the same question, their answers on one axis."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import altair as alt
import polars as pl

from ...analyze.common.drawing import RELATIVE_DEPTH, chart_of, colours, titled, tooltips, with_depth
from ...analyze.common.result import Result
from ...analyze.common.samples import site_keys
from ...analyze.common.sentences import pooled, scope
from ...analyze.probes.result import ProbeResult


def comparable(results: Sequence[Result]) -> list[list[Result]]:
    alike: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        plain_probe = isinstance(result, ProbeResult) and result.held_out and not result.params["by"]
        if plain_probe or "lens_detection" in result.tables:
            question = {name: value for name, value in result.params.items() if name != "layers"}
            alike[json.dumps([result.kind, question])].append(result)
    return [
        group
        for group in alike.values()
        if len({each.saved[0].record.run for each in group}) > 1
        and not any("head" in site_keys(each.table) for each in group)
    ]


def comparison_chart(group: list[Result]) -> Any:
    first, frame = group[0], pl.concat(map(_by_relative_depth, group))
    measure = first.table["metric"][0] if first.kind == "probe" else "Share with the target on top"
    chart = (
        chart_of(frame)
        .mark_line(point=True)
        .encode(
            RELATIVE_DEPTH,
            alt.Y("value:Q", title=measure),
            alt.Color(
                "run:N", title="Run", scale=colours(frame["run"].unique(maintain_order=True).to_list())
            ),
            tooltip=tooltips(frame, "run", "site", "layer", "value"),
        )
    )
    return titled(
        chart.properties(width=560, height=280),
        f"{first.title}: {first.params['target']}{scope(first.params)}",
    )


def _by_relative_depth(result: Any) -> pl.DataFrame:
    table = result.table
    if result.kind == "probe":
        table = table.filter(pl.col("degree").eq_missing(pl.col("degree").max()), metric=table["metric"][0])
    else:
        table = pooled(table).filter(within=1).rename({"share": "score"})
    return with_depth(table).select(
        "run", "site", "layer", x=pl.col("depth") / result.summary["n_layers"], value="score"
    )
