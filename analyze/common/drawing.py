"""What all charts share: colours, the axis of layers, and saving."""

import json
import os
import re
import textwrap
from functools import cache
from pathlib import Path
from typing import Any

import altair as alt
import polars as pl
import vl_convert

from ...schemas.sites import HEAD_SITES, SITE_KINDS, Site
from ...system.atomic import write_bytes
from ...system.errors import InputError, require_choice
from ...system.memory import free_address_space
from ...system.terminal import printable
from .samples import site_keys

PALETTE = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999"]
"""Okabe and Ito's colours, which stay apart under colour blindness, and a grey."""
BLUE, ORANGE, GREEN, PINK, GREY = *PALETTE[:4], PALETTE[-1]
NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
FORMATS = ("html", "svg", "png", "pdf")
TITLE_LETTERS, SUBTITLE_LETTERS = 80, 110
RELATIVE_DEPTH = alt.X("x:Q", title="Relative depth (1 is the end of the last layer)")
STEPS = {name: kind.depth for name, kind in SITE_KINDS.items()}
STEP = pl.col("site").replace_strict(STEPS, default=1.0, return_dtype=pl.Float64)
"""An added site is drawn at the end of its layer."""


def axis_to_one(title: str, values: pl.DataFrame) -> dict[str, Any]:
    """The title and scale of an axis for scores that are at most 1. The title says if the lowest are cut off."""
    low = values.min().min_horizontal().item() or 0
    cut = " (under −1 is drawn at −1)" if low < -1 else ""
    return {"title": title + cut, "scale": alt.Scale(domain=[min(max(low, -1), 0), 1], clamp=True)}


def chart_of(frame: pl.DataFrame) -> alt.Chart:
    """A chart that holds its data. Fields have our own names only, since Vega reads dots in a name as a path."""
    # Altair copies a list at each step of building a chart, and leaves a tuple alone.
    return alt.Chart({"values": tuple(frame.fill_nan(None).to_dicts())})


def with_depth(frame: pl.DataFrame) -> pl.DataFrame:
    depth = pl.col("layer") + STEP
    place = pl.format("{} {}", "layer", "site")
    if "head" in site_keys(frame):
        place = pl.coalesce(pl.format("{}.{} {}", "layer", "head", "site"), place)
    return frame.with_columns(depth=depth, place=place)


def with_layer_axis(frame: pl.DataFrame) -> tuple[pl.DataFrame, alt.X]:
    """The frame with `x`, and its axis. A layer's last site is drawn at the layer's number, and others before it."""
    names = sorted(frame["site"].unique(), key=lambda name: (Site(name, 0).order, name))
    steps = {name: STEPS.get(name, 1.0) for name in names}
    last = steps[names[-1]]
    x = pl.col("layer") + 0.8 * (STEP - last)
    earlier = [name for name in names if steps[name] < last]
    if earlier and frame.filter(site="resid_pre")["layer"].unique().to_list() == [0]:
        earlier = [*earlier[1:], "the embedding"]
    title = f"Layer ({' and '.join(name for name in names if steps[name] == last)}"
    title += f"; just before it, {' or '.join(earlier)})" if earlier else ")"
    low, high = frame.select(low=pl.min("layer"), high=pl.max("layer")).row(0)
    axis = alt.Axis(values=list(range(low, high + 1, 1 + (high - low) // 16)), format="d")
    scale = alt.Scale(zero=False, nice=False, padding=10)
    return frame.with_columns(x=x.round(2)), alt.X("x:Q", title=title, axis=axis, scale=scale)


def split_heads(frame: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The lines about whole sites, and those about heads."""
    of_heads = pl.col("site").is_in(HEAD_SITES)
    return frame.filter(~of_heads), frame.filter(of_heads)


def both_ways(values: pl.Series) -> alt.Scale:
    """Red for negative, and blue for positive."""
    reach = max(map(abs, values.drop_nulls().to_list()), default=0) or 1
    return alt.Scale(scheme="redblue", domain=[-reach, reach], domainMid=0)


def head_map(frame: pl.DataFrame, value: str, legend: str | list[str], scale: alt.Scale, *tips: str) -> Any:
    """A cell for each layer and head."""
    frame = frame.select(
        *dict.fromkeys(name for name in ("layer", "head", value, *tips) if name in frame.columns)
    )
    return (
        chart_of(frame)
        .mark_rect()
        .encode(
            alt.X("head:O", title="Head", axis=alt.Axis(labelAngle=0, labelOverlap=True)),
            alt.Y("layer:O", title="Layer", sort="descending", axis=alt.Axis(labelOverlap=True)),
            alt.Color(f"{value}:Q", title=legend, scale=scale),
            tooltip=tooltips(frame, *frame.columns),
        )
        .properties(
            width=min(24 * frame["head"].n_unique(), 480), height=min(20 * frame["layer"].n_unique(), 480)
        )
    )


def visible(token: str) -> str:
    return printable(token).replace(" ", "·")


def token_label(position: int, token: str) -> str:
    return f"{position} {visible(token)}"


def colours(names: list[Any], palette: list[str] = PALETTE) -> alt.Scale:
    return (
        alt.Scale(domain=names, range=palette)
        if len(names) <= len(palette)
        else alt.Scale(domain=names, scheme="viridis")
    )


def tooltips(frame: pl.DataFrame, *names: str) -> list[alt.Tooltip]:
    return [
        alt.Tooltip(f"{name}:Q", format=".4~g") if frame[name].dtype.is_float() else alt.Tooltip(f"{name}:N")
        for name in names
        if name in frame.columns
    ]


def titled(chart: Any, title: str, subtitle: str | list[str] = "") -> Any:
    """Long lines are broken between words."""
    details = [subtitle] if isinstance(subtitle, str) else subtitle
    details = [line for each in details for line in _lines(each, SUBTITLE_LETTERS)]
    lines = _lines(title, TITLE_LETTERS)
    text = lines if len(lines) > 1 else title
    return chart.properties(title=alt.Title(text, subtitle=details or "", anchor="start", offset=10))


def _lines(text: str, letters: int) -> list[str]:
    return textwrap.wrap(text, letters, break_long_words=False, break_on_hyphens=False)


def script_json(value: Any) -> str:
    """JSON that is safe inside a script element, whatever text it holds."""
    return json.dumps(value, separators=(",", ":"), default=str).replace("<", "\\u003c")


def specification(chart: Any) -> dict[str, Any]:
    """The chart as Vega-Lite, with symbols for control characters, which SVG cannot hold."""

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: clean(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(clean, value))
        return (
            NOT_XML.sub(lambda match: chr(min(0x2400 + ord(match[0]), 0xFFFD)), value)
            if isinstance(value, str)
            else value
        )

    spec = clean(chart.to_dict(validate=False))
    # Vega-Lite would paste titles, which hold users' text, into the expressions for its ARIA labels.
    config = {"aria": False, "legend": {"titleLimit": 0, "labelLimit": 320}}
    return spec | {"config": spec.get("config", {}) | config}


@cache
def _require_room_to_draw() -> None:
    """vl-convert's JavaScript engine reserves its addresses once, and ends the process if it cannot."""
    if free_address_space() < 64 * 2**30:
        raise InputError(
            "Drawing reserves over 64 GiB of address space, though it uses little, and `ulimit -v` forbids that. "
            "Results are saved: run this again without that limit."
        )


def vega_script() -> str:
    """Vega, Vega-Lite and `vegaEmbed`, to put in a page so that it needs no network."""
    _require_room_to_draw()
    return vl_convert.javascript_bundle().replace("</script", "<\\/script").replace("<!--", "\\x3C!--")  # type: ignore[call-arg]


def render(chart: Any, format: str) -> bytes:
    _require_room_to_draw()
    spec = specification(chart)
    if format == "html":
        return (
            '<!doctype html><meta charset="utf-8"><title>midstream</title><link rel="icon" href="data:,">'
            f'<div id="chart"></div><script>{vega_script()}</script>'
            f'<script>vegaEmbed("#chart", {script_json(spec)}, {{actions: false, renderer: "svg"}})</script>'
        ).encode()
    if format == "svg":
        return vl_convert.vegalite_to_svg(spec).encode()
    return vl_convert.vegalite_to_png(spec, scale=2) if format == "png" else vl_convert.vegalite_to_pdf(spec)


def chart_format(path: str | os.PathLike[str]) -> str:
    """The format that a path asks for, if a chart can be written there."""
    path = Path(path)
    require_choice("chart format", path.suffix[1:].lower(), FORMATS)
    if path.is_dir():
        raise InputError(f"{path} is a folder.")
    return path.suffix[1:].lower()


def save_chart(chart: Any, path: str | os.PathLike[str]) -> None:
    content = render(chart, chart_format(path))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write_bytes(Path(path), content)
