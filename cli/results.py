"""Running an analysis from its command's flags, and showing the result."""

import sys
from collections.abc import Callable
from typing import Any

from .. import store as stores
from .options import arguments
from .output import print_table


def analyse(function: Callable[..., Any], flags: dict[str, Any], several_runs: bool = False) -> None:
    if flags["chart"]:  # a bad name should not wait for the long work
        from ..analyze.common.drawing import chart_format

        chart_format(flags["chart"])
    store = stores.open_store(flags["store"], results=flags["results"])
    if several_runs and "," in (flags["run"] or ""):
        run = [store.run(name.strip()) for name in flags["run"].split(",")]
    else:
        run = store.run(flags["run"])
    result = function(run, **arguments(flags))
    for index, frame in enumerate(result.displays() if flags["format"] == "table" else [result.table]):
        print(end="\n" * bool(index))
        print_table(frame, flags["format"])
    if flags["chart"]:
        result.save_chart(flags["chart"])
    saved = ", ".join(each.record.id for each in result.saved)
    print(
        f"Saved as {saved}" + (f"; the chart is {flags['chart']}" if flags["chart"] else ""), file=sys.stderr
    )
