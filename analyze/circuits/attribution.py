"""`attribute`: what each head and MLP writes directly into a logit."""

from collections.abc import Iterator
from dataclasses import field
from itertools import compress
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import polars as pl

from ...schemas import options as o
from ...schemas.findings import Finding, Support
from ...schemas.options import Flag, Options
from ...schemas.sites import Site, format_numbers
from ...schemas.vocabulary import token_texts
from ...store.runs import Run
from ...system.errors import InputError, require_at_least
from ...system.terminal import track
from ..common.answer_tokens import answers_at, first_tokens
from ..common.asking import analysis
from ..common.intervals import Jackknife
from ..common.overview import Overview, renamed
from ..common.result import Computed, Result, fingerprint
from ..common.samples import choose_samples, drop_missing, related
from ..common.sentences import interval_text, part_name, scope, with_interval

if TYPE_CHECKING:
    import altair as alt

SHOWN = 15
Sides = list[list[int]]
"""The tokens of the target, and of any answer that it is set against."""
SCHEMA: dict[str, Any] = {"part": pl.String, "layer": pl.Int64, "head": pl.Int64}


class AttributionResult(Result):
    kind = "attribute"
    title = "Direct attribution"
    caption = (
        "What each part adds to the logit by its own write to the stream, through the final norm. A part that "
        "works through later layers shows nothing here, and later layers can make up for one that is removed."
    )
    order = 4
    about = "target"
    shown = ("attribute_results", "attribute_neurons")

    @property
    def largest(self) -> pl.DataFrame:
        return self.table.sort(pl.col("logit").abs(), descending=True, maintain_order=True)

    def displays(self) -> list[pl.DataFrame]:
        """The largest parts, and the others as one line."""
        frame, *neurons = super().displays()
        frame = frame.sort(pl.col("logit").abs(), descending=True, maintain_order=True)
        if (rest := frame[SHOWN:]).height:
            sums = rest.select(pl.col("^(logit|share)$").sum(), part=pl.lit(f"{rest.height} others"))
            frame = pl.concat([frame.head(SHOWN), sums], how="diagonal")
        return [frame, *neurons]

    def _sentence(self) -> str:
        params, parts = self.params, self.largest.filter(pl.col("part") != "remainder")
        measure = f"The logit of {params['target']}"
        if params["against"]:
            measure += f" less that of {params['against']}"
        text = f"{measure} at {params['at']}{scope(params)} averages {with_interval(self.summary, 'logit')}."
        if "preferred" in self.summary:
            text += f" It is above zero in {self.summary['preferred']:,} of {self.summary['n']:,} samples."
        for verb, own in (
            ("add", parts.filter(pl.col("logit") > 0)),
            ("take away", parts.filter(pl.col("logit") < 0)),
        ):
            if named := [f"{part_name(row)} ({row['logit']:+.2f})" for row in own.head(3).to_dicts()]:
                text += f" These {verb} most directly: {', '.join(named)}."
        return text

    def conclude(self) -> Finding:
        adding = self.largest.filter(pl.col("part") != "remainder", pl.col("logit") > 0).head(3)
        total: dict[str, Any] = {name: self.summary.get(name) for name in ("ci_low", "ci_high")}
        total |= {
            "estimate": self.summary["logit"],
            "measure": "logit difference" if self.params["against"] else "logit",
        }
        if adding.is_empty():
            return Finding(self._sentence(), **total)
        names, params = list(map(part_name, adding.to_dicts())), self.params
        opposing = self.largest.filter(pl.col("part") != "remainder", pl.col("logit") < 0).head(1).to_dicts()
        against = "".join(
            f", and {row['logit']:+.2f} from {part_name(row)}, the most against" for row in opposing
        )
        rival = f" rather than `{params['against']}`" if params["against"] else ""
        return Finding(
            self._sentence(),
            Support.DESCRIBED,
            f"The parts that write most directly for `{params['target']}`{rival} are {', '.join(names)}.",
            f"{adding['logit'][0]:+.2f}",
            f"logits come from {names[0]}{interval_text(adding.row(0, named=True))}{against}; all parts "
            f"together give {self.summary['logit']:+.2f}",
            **total,
            caveat="This counts only what a part writes straight to the output. One that works through later layers "
            "shows nothing here.",
        )

    def overview(self) -> Overview:
        parts = self.largest.head(SHOWN)
        parts = parts.with_columns(part=pl.Series(map(part_name, parts.to_dicts())))
        lead = f"lead of {self.params['target']} over {self.params['against']}"
        title = f"The largest parts of the {lead if self.params['against'] else 'logit of ' + self.params['target']}"
        return Overview(title, renamed(parts, {"part": "part", "logit": "logits"}), "logits")

    def counts(self) -> str:
        return f"It is the mean of {self.summary['n']:,} samples."

    def chart(self) -> "alt.TopLevelMixin":
        from .charts import attribution_chart

        neurons = self["attribute_neurons"] if "attribute_neurons" in self.tables else None
        return attribution_chart(self.table, self.largest, neurons, self.summary, self.params)


class AttributionOptions(Options):
    target: Annotated[str, Flag("The label whose logit to explain: a number or a word.", "LABEL")] = field(
        kw_only=False
    )
    against: o.Against = None
    at: o.At = "last"
    where: o.Where = None
    layers: o.Layers = None
    top: Annotated[int, Flag("How many neurons to list, if they are stored.", "N")] = 20
    group: o.Group = None


@analysis(AttributionOptions)
def attribute(run: Run, options: AttributionOptions) -> AttributionResult:
    """Split the logit of `target`, or its lead over `against`, among the embedding, the heads and the MLPs.

    The parts and the remainder add up to the whole. docs/reference/heads.md has the method.
    """
    if not run.manifest.model.whole_mlp:
        raise InputError(
            "This model's layers scale the stream or add inputs of their own, so its output is not the sum of what "
            "attention and the MLPs wrote. Use `patch` instead."
        )
    run.tokenizer  # noqa: B018 - a toy run has none, and says so
    require_at_least(0, top=options.top)
    kept, notes = run.choose_layers(options.layers), []
    run.final_site("Attribution needs it for the final norm")
    labels = [options.target, options.against] if options.against else [options.target]
    index = drop_missing(
        choose_samples(run, options.at, options.where, [*labels, options.group]), labels, notes
    )
    if index["position"].null_count():
        raise InputError("A mean is not a position, so it has no logit. Choose a mark, or all.")
    params = options.saved() | {"layers": format_numbers(kept)}

    def compute() -> Computed:
        samples, tokens = _first_tokens(run, index, labels, notes)
        return _attribute(run, samples, tokens, kept, params, notes)

    halves = [Site(name, layer) for layer in kept for name in ("attn_out", "mlp_out")]
    reads = [site for site in halves if run.has(site) and not run.has(_inner(site))]
    key = [fingerprint(index, "example_id", "position"), run.has(Site("resid_pre", 0))]
    return AttributionResult.obtain(run, params, key, compute, options.recompute, reads).announce()


def _inner(half: Site) -> Site:
    return Site("z" if half.name == "attn_out" else "neurons", half.layer)


def _first_tokens(
    run: Run, index: pl.DataFrame, labels: list[str], notes: list[str]
) -> tuple[pl.DataFrame, list[Sides]]:
    """The samples that can be scored, and the tokens with which each label's answer can begin there."""
    answers = list(zip(*answers_at(run, index, labels, notes), strict=True))
    tokens = [list(map(first_tokens, line)) for line in answers]
    usable = np.array(
        [all(line) and not any(set(line[0]) & set(each) for each in line[1:]) for line in tokens]
    )
    reason = (
        f"{' or '.join(labels)} merges with the white space that ends the prompt, or follows open thoughts"
    )
    if len(labels) > 1:
        reason = f"{' and '.join(labels)} begin with the same token, or {reason}"
    starts = sorted({tokens[0] for line in answers for each in line for tokens in each if len(tokens) > 1})
    blank = {
        token
        for token, text in zip(starts, token_texts(run.tokenizer, starts), strict=True)
        if text.isspace()
    }
    spaced = np.array(
        [any(len(own) > 1 and own[0] in blank for each in line for own in each) for line in answers]
    )
    if spaced.any():
        usable &= ~spaced
        reason += ", or is spelled with a bare space first (end such prompts with the space)"
    if not usable.any():
        raise InputError(f"In every sample, {reason}. So there is no logit to explain.")
    if not usable.all():
        notes.append(f"Left out {(~usable).sum():,} of {index.height:,} samples in which {reason}.")
    if long := sum(any(len(own) > 1 for each in line for own in each) for line in compress(answers, usable)):
        notes.append(f"In {long:,} samples a value takes several tokens, and only the first is explained.")
    return index.filter(usable), list(compress(tokens, usable))


def _logits(run: Run, final_nd: np.ndarray, tokens: list[Sides]) -> tuple[np.ndarray, np.ndarray]:
    """(n,) the model's own logit or lead, and (n, width) the direction along which a part adds to it.

    A set's logit is the log of the sum of its tokens' exponentials. Its direction is their mean, by probability.
    """
    whole, directions = np.zeros(len(final_nd)), np.zeros_like(final_nd)
    for line, (final, normalised) in enumerate(zip(final_nd, run.readout.normalise(final_nd), strict=True)):
        for sign, own in zip((1, -1), map(np.array, tokens[line]), strict=False):
            logits = run.readout.logits(normalised[None], own)[0].astype(float)
            whole[line] += sign * (total := np.logaddexp.reduce(logits))
            directions[line] += sign * np.exp(logits - total) @ run.readout.directions(final[None], own)
    return whole, directions


class _Parts:
    """What sites add along each sample's direction."""

    def __init__(self, run: Run, index: pl.DataFrame, directions_nd: np.ndarray, jack: Jackknife) -> None:
        self.run, self.index, self.directions, self.jack = run, index, directions_nd, jack
        self.neurons: list[pl.DataFrame] = []

    def along(self, values_nd: np.ndarray) -> np.ndarray:
        return np.einsum("nd,nd->n", values_nd, self.directions, dtype=float)

    def stored(self, site: Site) -> np.ndarray | None:
        return self.along(self.run.values(site, self.index)) if self.run.has(site) else None

    def half(self, site: Site) -> tuple[np.ndarray | None, np.ndarray | None]:
        """All that attention or the MLP adds, and (n, k) what each of its inner values does, if they are known."""
        if not self.run.has(inner := _inner(site)):
            return self.stored(site), None
        values, projection = self.run.values(inner, self.index), self.run.projection(inner)
        each = projection.along(values, self.directions)
        return each.sum(1, dtype=float) + self.along(projection.bias * projection.gains(values)), each

    def of_layer(self, layer: int) -> Iterator[tuple[str, int | None, np.ndarray]]:
        """Each part that the run gives: its kind, its head, and its logit in each sample."""
        (attention, z), (mlp, neurons) = (self.half(Site(name, layer)) for name in ("attn_out", "mlp_out"))
        ends = [Site("resid_pre", layer).array, Site("resid_post", layer)]
        both = None
        if (attention is None or mlp is None) and all(map(self.run.has, ends)):
            both = self.along(self.run.values(ends[1], self.index) - self.run.values(ends[0], self.index))
        if both is not None and attention is not None:
            mlp = both - attention
        elif both is not None and mlp is not None:
            attention = both - mlp
        elif both is not None:
            yield "layer", None, both
        if z is not None:
            for head, values in enumerate(z.reshape(len(z), self.run.n_heads, -1).sum(2, dtype=float).T):
                yield "head", head, values
        elif attention is not None:
            yield "attention", None, attention
        if mlp is not None:
            yield "mlp", None, mlp
        if neurons is not None:
            places = pl.DataFrame(
                {"layer": np.full(neurons.shape[1], layer), "neuron": np.arange(neurons.shape[1])}
            )
            self.neurons.append(places.hstack(_means(self.jack, neurons)))


def _means(jack: Jackknife, values_nk: np.ndarray) -> pl.DataFrame:
    means, variances = jack.means(values_nk)
    half = jack.reach * np.sqrt(variances)
    return pl.DataFrame({"logit": means, "ci_low": means - half, "ci_high": means + half}).fill_nan(None)


def _attribute(
    run: Run,
    index: pl.DataFrame,
    tokens: list[Sides],
    layers: list[int],
    params: dict[str, Any],
    notes: list[str],
) -> Computed:
    whole, directions = _logits(
        run, run.values(Site("resid_post", run.manifest.model.n_layers - 1), index), tokens
    )
    jack = Jackknife(related(run, index, params["at"], params["group"]))
    parts, found = _Parts(run, index, directions, jack), {}
    if (embedding := parts.stored(Site("resid_pre", 0))) is not None:
        found["embedding", None, None] = embedding
    for layer in track(layers, f"Attributing {run.name}"):
        found |= {(part, layer, head): values for part, head, values in parts.of_layer(layer)}
    found["remainder", None, None] = whole - sum(found.values(), np.zeros(len(whole)))
    places, values = pl.DataFrame(list(found), SCHEMA, orient="row"), np.stack(list(found.values()), 1)

    summary = _means(jack, whole[:, None]).row(0, named=True) | {"n": index.height}
    share = pl.col("logit") / summary["logit"]
    if params["against"]:
        summary["preferred"] = int((whole > 0).sum())
    if any(len(each) > 1 for line in tokens for each in line):
        notes.append(
            "An answer with several tokens to begin with has the logit of their summed probability. The parts explain "
            "the mean logit, weighted by probability; what the number of likely tokens adds is in the remainder."
        )
    if not params["against"]:
        share = pl.lit(None, pl.Float64)
        notes.append(
            "A logit includes whatever raises or lowers all tokens alike, which changes no probability. "
            "--against leaves that out."
        )
    elif summary["ci_low"] is not None and summary["ci_low"] <= 0 <= summary["ci_high"]:
        share = pl.lit(None, pl.Float64)
        notes.append("The whole cannot be told from zero, so parts are not given as shares of it.")
    notes += _what_is_missing(run, places)
    results = places.hstack(_means(jack, values)).with_columns(share=share, n=pl.lit(index.height, pl.Int64))
    samples = index.select("example_id", "position").join(places, how="cross", maintain_order="left_right")
    tables = {"attribute_results": results, "attribute_samples": samples.with_columns(logit=values.ravel())}
    if parts.neurons and params["top"]:
        ranked = pl.concat(parts.neurons).sort(pl.col("logit").abs(), descending=True, maintain_order=True)
        tables["attribute_neurons"] = ranked.head(params["top"])
        notes.append(
            f"The neurons listed are the largest of {ranked.height:,} on these samples, so their intervals flatter "
            "them. They are part of their MLPs' lines."
        )
    return Computed(tables, summary, notes)


def _what_is_missing(run: Run, places: pl.DataFrame) -> list[str]:
    kinds, notes = set(places.select("part", "layer").rows()), []
    lacking = [
        layer
        for layer in range(run.manifest.model.n_layers)
        if ("layer", layer) not in kinds
        and not (("mlp", layer) in kinds and {("head", layer), ("attention", layer)} & kinds)
    ]
    held = ["the biases of attention's output and of the readout"]
    if ("embedding", None) not in kinds:
        held.append("the embedding")
    if lacking:
        held.append(f"what is not listed of layers {format_numbers(lacking)}")
    if run.readout.info.soft_cap:
        held.append("what the soft cap on logits takes off")
    if len(held) > 1:
        notes.append(f"The remainder holds {'; '.join(held)}.")
    if "head" not in places["part"]:
        notes.append(
            "The run has no z, so attention is not split into heads. Extract with --sites resid_post,z."
        )
    return notes
