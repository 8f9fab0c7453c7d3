"""`attention`: where each head looks."""

from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import polars as pl

from ...schemas import options as o
from ...schemas.findings import Finding, Support
from ...schemas.options import Flag, Options
from ...schemas.sites import Names, Site, format_numbers, parse_names
from ...schemas.units import Units
from ...store.runs import Run
from ...system.errors import InputError, require_choice
from ...system.terminal import track
from ..common.asking import analysis
from ..common.intervals import Jackknife, number
from ..common.overview import Overview, renamed
from ..common.result import Computed, Result, fingerprint
from ..common.samples import choose_samples, codes, default_group, find_examples, related
from ..common.sentences import interval_text, scope

if TYPE_CHECKING:
    import altair as alt

RELATIVE = {"first": pl.lit(0, pl.Int64), "previous": pl.col("position") - 1, "self": pl.col("position")}
"""Places to attend to that need no mark. A mark of the same name comes first."""
SHOWN = 10
MAX_LINES = 5_000_000
BOUNDS: dict[str, Any] = dict.fromkeys(("ci_low", "ci_high"), pl.Float64)


class AttentionResult(Result):
    kind = "attention"
    marks_option = "to"
    title = "Attention"
    caption = (
        "The share of each head's attention that goes from one place to another. Attending to a token does not "
        "show that the head takes anything from it."
    )
    order = 4
    shown = ("attention_results", "attention_patterns")

    def displays(self) -> list[pl.DataFrame]:
        """The heads that attend most; or for an example, where each head looks most from its last token."""
        (frame,) = super().displays()
        frame = frame.sort("attention", descending=True, maintain_order=True)
        if "attention_results" in self.tables:
            return [pl.concat(part.head(SHOWN) for part in frame.partition_by("from_mark", "to_mark"))]
        last = frame.filter(pl.col("position") == pl.col("position").max()).unique(
            ["layer", "head"], keep="first"
        )
        return [last.sort("layer", "head").drop("example_id")]

    @property
    def _from_the_last(self) -> pl.DataFrame:
        """For an example: each head's most attended token, the highest first."""
        return self.displays()[0].sort("attention", descending=True, maintain_order=True)

    def _sentence(self) -> str:
        said = []
        for part in self.table.partition_by("from_mark", "to_mark")[:3]:
            rows = part.sort("attention", descending=True, maintain_order=True).head(3).to_dicts()
            heads = ", ".join(f"{row['layer']}.{row['head']} ({row['attention']:.2f})" for row in rows)
            said.append(
                f"From {rows[0]['from_mark']} to {rows[0]['to_mark']}{scope(self.params)}, the heads that attend "
                f"most are {heads}; an even spread gives {rows[0]['even']:.2f}."
            )
        return " ".join(said)

    def conclude(self) -> Finding:
        if "attention_results" not in self.tables:
            row = self._from_the_last.row(0, named=True)
            return Finding(
                f"From the last token of this example, head {row['layer']}.{row['head']} is the most focused: "
                f"{row['attention']:.0%} of its attention is on {row['to_token']!r}, at position {row['to_position']}."
            )
        part = self.table.partition_by("from_mark", "to_mark")[0]
        row, *_ = rows = part.sort("attention", descending=True, maintain_order=True).head(3).to_dicts()
        heads = [f"{each['layer']}.{each['head']}" for each in rows]
        return Finding(
            self._sentence(),
            Support.DESCRIBED,
            f"The heads that attend most from `{row['from_mark']}` to `{row['to_mark']}` are {', '.join(heads)}.",
            f"{row['attention']:.0%}",
            f"of the attention of {heads[0]} goes there{interval_text(row, '.0%')}; an even spread would give "
            f"{row['even']:.0%}",
            measure=f"attention of head {row['layer']}.{row['head']}, the highest of all",
            estimate=row["attention"],
            control=row["even"],
            caveat="Attending to a token does not show that a head takes anything from it.",
        )

    def overview(self) -> Overview:
        head = pl.format("{}.{}", "layer", "head")
        if "attention_results" not in self.tables:
            names = {"head": "head", "to_position": "position", "to_token": "token", "attention": "attention"}
            rows = renamed(self._from_the_last.with_columns(head=head), names)
            return Overview("Where each head looks most from the last token", rows, "attention", ".0%")
        parts = self.table.partition_by("from_mark", "to_mark")
        each = max(SHOWN // len(parts), 3)
        frame = pl.concat(
            part.sort("attention", descending=True, maintain_order=True).head(each) for part in parts
        )
        frame = frame.with_columns(head=head)
        names = {"from_mark": "from", "to_mark": "to", "head": "head", "attention": "attention"}
        return Overview("The heads that attend most", renamed(frame, names), "attention", ".0%")

    def chart(self) -> "alt.TopLevelMixin":
        from .charts import attention_chart, pattern_chart

        return (
            attention_chart(self.table) if "attention_results" in self.tables else pattern_chart(self.table)
        )


class AttentionOptions(Options):
    at: Annotated[
        Names | None,
        Flag("Attend from these marks, or all. Default: last, or an example's all.", "MARKS", listed=True),
    ] = None
    to: Annotated[
        Names | None,
        Flag("To these marks, or first, previous or self. Default: each mark.", "MARKS", listed=True),
    ] = None
    where: o.Where = None
    layers: o.Layers = None
    heads: o.Heads = None
    group: o.Group = None
    example: o.ExampleIds = None
    prompt: o.Prompt = None


@analysis(AttentionOptions)
def attention(run: Run, options: AttentionOptions) -> AttentionResult:
    """Average each head's attention from one mark to another; or with `example` or `prompt`, give its patterns."""
    at = options.at
    kept, one = run.choose_layers(options.layers), options.example is not None or options.prompt is not None
    run.terms(Site("pattern", kept[0]))
    chosen, at = run.choose_heads(options.heads, kept), at or ("all" if one else "last")
    index = choose_samples(run, at, options.where, [options.group])
    if index["position"].null_count():
        raise InputError("A pattern has no mean over an example. Choose a mark, or all.")
    params = options.saved("example", "prompt", at=at) | {"layers": format_numbers(kept)}
    if one:
        ids = find_examples(run, options.example, options.prompt)
        if len(ids) > 1 or options.to is not None:
            raise InputError(
                "A picture is of one example, and of all that it attends to. Give one, and no --to."
            )
        if (index := index.filter(example_id=ids[0]).unique("position", maintain_order=True)).is_empty():
            raise InputError(f"Example {ids[0]} has no sample at these marks that passes --where.")
        params["example"] = ids[0]

    def compute() -> Computed:
        return _patterns(run, index, chosen) if one else _averages(run, index, chosen, params)

    return AttentionResult.obtain(
        run, params, fingerprint(index, "example_id", "position"), compute, options.recompute
    ).announce()


def _patterns(run: Run, index: pl.DataFrame, heads: Units) -> Computed:
    size = int((index["position"] + 1).sum()) * sum(map(len, heads.values()))
    if size > MAX_LINES:
        raise InputError(
            f"These patterns have {size:,} entries. Choose fewer with --heads, --layers or --at."
        )
    tokens = run.lines_of("tokens", index["example_id"][:1]).select(to_position="position", to_token="token")
    pairs = index.select("example_id", "position", "token", "row_id").join(
        tokens, how="cross", maintain_order="left_right"
    )
    pairs = pairs.filter(pl.col("to_position") <= pl.col("position"))
    frames = []
    for layer, own in heads.items():
        weights = run.patterns.weights(layer, pairs["row_id"].to_numpy(), pairs["to_position"].to_numpy())
        places = pl.DataFrame({"layer": [layer] * len(own), "head": own})
        lines = places.join(pairs.drop("row_id"), how="cross", maintain_order="left_right")
        frames.append(lines.with_columns(attention=weights[:, own].T.ravel().astype(float)))
    return Computed({"attention_patterns": pl.concat(frames)})


def _attended(run: Run, index: pl.DataFrame, name: str) -> pl.DataFrame:
    """For each line of `index`, each position of that name which it can see."""
    lines = index.select("example_id", "position", "row_id").with_row_index("line")
    if name in run.marks["mark"]:
        marked = run.marks.filter(mark=name).select("example_id", key="position").unique(maintain_order=True)
        lines = lines.join(marked, on="example_id", maintain_order="left_right")
    else:
        lines = lines.with_columns(key=RELATIVE[name])
    return lines.filter(pl.col("key").is_between(0, pl.col("position")))


def _averages(run: Run, index: pl.DataFrame, heads: Units, params: dict[str, Any]) -> Computed:
    marks, asked = run.marks["mark"].unique(maintain_order=True).to_list(), parse_names(params["to"])
    for name in asked:
        require_choice("mark to attend to", name, dict.fromkeys([*marks, *RELATIVE]))
    if "mark" not in index.columns:
        index = index.with_columns(mark=pl.lit("all"))
    lines, notes = [], []
    for (source,), samples in index.partition_by("mark", as_dict=True).items():
        others = [each for each in marks if each not in (source, "last")]
        for name in (
            asked or [each for each in others if _attended(run, samples, each).height] or list(RELATIVE)
        ):
            keys = _attended(run, samples, name)
            missing = samples.height - keys["line"].n_unique()
            if missing and (asked or keys.height):
                notes.append(
                    f"From {source} to {name}, left out {missing:,} of {samples.height:,} samples that have no "
                    f"{name} at or before them."
                )
            if keys.height:
                found = _average(run, samples, keys, heads, params)
                lines += [{"from_mark": source, "to_mark": name} | line for line in found]
    if not lines:
        raise InputError(
            f"No sample at {params['at']} has {params['to'] or 'a mark'} at or before it, and a token cannot attend "
            "to a later one. --at is the mark that attends, and --to the one attended to."
        )
    return Computed({"attention_results": pl.DataFrame(lines, schema_overrides=BOUNDS)}, notes=notes)


def _average(
    run: Run, samples: pl.DataFrame, keys: pl.DataFrame, heads: Units, params: dict[str, Any]
) -> list[dict[str, Any]]:
    """A mark that occurs several times gets the sum of the attention to each."""
    kept, starts, counts = np.unique(keys["line"].to_numpy(), return_index=True, return_counts=True)
    samples, lines = samples[kept], []
    if (
        "all" in samples["mark"]
    ):  # nearly all examples share some first token, which would link them into one group
        jack = Jackknife(codes(samples[params["group"] or default_group(run, "all") or "example_id"]))
    else:
        jack = Jackknife(related(run, samples, samples["mark"][0], params["group"]))
    shared = {"even": float(np.mean(counts / (samples["position"].to_numpy() + 1))), "n": samples.height}
    for layer in track(list(heads), "Reading patterns"):
        weights = run.patterns.weights(layer, keys["row_id"].to_numpy(), keys["key"].to_numpy())
        means, variances = jack.means(np.add.reduceat(weights, starts))
        for head in heads[layer]:
            low, high = jack.mean_bounds(means[head], variances[head])
            bounds = {"ci_low": number(low), "ci_high": number(high)}
            lines.append({"layer": layer, "head": head, "attention": means[head]} | bounds | shared)
    return lines
