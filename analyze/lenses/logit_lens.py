"""`lens`: what each layer would say, through the run's own readout."""

from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import polars as pl

from ...schemas import options as o
from ...schemas.examples import as_text
from ...schemas.options import Flag, saved_arguments
from ...schemas.sites import Site, format_numbers
from ...store.runs import Run
from ...system.errors import InputError, require_at_least, require_choice
from ...system.terminal import track
from ..common.intervals import Bootstrap
from ..common.result import Findings, Result, fingerprint
from ..common.samples import (
    choose_samples,
    codes,
    default_group,
    drop_missing,
    find_examples,
    link,
    require_run,
    row_keys,
)
from ..common.sentences import figure, pooled, scope, with_interval
from .ranks import target_ranks, top_tokens
from .spellings import Spellings
from .tables import count_tables, first_sites, first_table, found, rank_table

if TYPE_CHECKING:
    import altair as alt


class LensResult(Result):
    kind = "lens"
    title = "Logit lens"
    caption = (
        "The share of samples whose target is among the top tokens at each depth. Only the gap above the "
        "shuffled targets and the decoy says that the model holds this example's value. The bars show where"
        " it first appears."
    )
    order = 1
    about = "target"
    version = 2
    shown = ("lens_detection", "lens_summary", "lens_grid")

    def displays(self) -> list[pl.DataFrame]:
        if "lens_grid" not in self.tables:
            return super().displays()
        cells = self.table.with_columns(pl.col("token").map_elements(repr, pl.String))
        return [cells.pivot("rank", index=["example_id", "position", "site", "layer"], values="token")]

    def sentence(self) -> str | None:
        if "lens_summary" not in self.tables:
            return None
        rows = {
            row["targets"]: row for row in pooled(self["lens_summary"]).filter(within=1).iter_rows(named=True)
        }
        own = rows["target"]
        decoy = f", decoy {figure(rows['decoy']['share'], '.0%')}" if "decoy" in rows else ""
        text = (
            f"The lens puts {self.params['target']} on top in some layer for {own['detected']:,} of {own['n']:,} "
            f"samples{scope(self.params)}: {with_interval(own, 'share', '.0%')}; shuffled targets "
            f"{rows['shuffled']['share']:.0%}{decoy}."
        )
        if own["detected"] and own.get("mlp") is not None:
            text += f" An MLP brings it there in {own['mlp'] / own['detected']:.0%} of those."
        return text

    def chart(self) -> "alt.TopLevelMixin":
        from .chart import grid_chart, lens_chart

        if "lens_grid" in self.tables:
            return grid_chart(self.table)
        return lens_chart(self.table, self["lens_first"], self.params)


def lens(
    run: Run,
    *,
    target: Annotated[str | None, Flag("The label to look for: a number or a word.", "LABEL")] = None,
    at: o.At = "last",
    where: o.Where = None,
    sites: o.Sites = None,
    layers: o.Layers = None,
    top_k: Annotated[int, Flag("A target counts as detected within this rank.")] = 10,
    exact: Annotated[bool, Flag("Give every rank in full, and log-probabilities. Slower.")] = False,
    match: Annotated[str, Flag("whole, or first-token to score targets of several tokens.")] = "whole",
    against: Annotated[str | None, Flag("A decoy label to look for as well.", "LABEL")] = None,
    by: o.By = None,
    example: o.ExampleIds = None,
    prompt: o.Prompt = None,
    norm: Annotated[bool, Flag("Apply the final norm.")] = True,
    seed: o.Seed = 0,
    recompute: o.Recompute = False,
) -> LensResult:
    """Rank a label's value among all tokens at each layer, beside shuffled targets and a decoy.

    With `example` or `prompt`, gives that example's top tokens by layer instead, and marks any that spell
    `target` or `against`. docs/lens.md describes each option.
    """
    require_run(run).tokenizer  # noqa: B018 - a toy run has none, and says so
    require_choice("match", match, ("whole", "first-token"))
    require_at_least(1, top_k=top_k)
    require_at_least(0, seed=seed)
    if target is None and example is None and prompt is None:
        raise InputError("The lens needs a --target label to look for, or an --example or --prompt to show.")
    kept = run.choose_layers(layers)
    sites = run.choose_sites(sites)
    chosen = run.sweep(sites, kept)
    if not sites:  # after a gap in the layers, a target may have arrived earlier
        gaps = [Site("resid_pre", layer) for layer in kept if layer and layer - 1 not in kept]
        chosen = sorted(chosen + gaps, key=lambda site: site.order)
    index = choose_samples(run, at, where, [target, against, by])
    params = saved_arguments(lens, locals(), apart=("example", "prompt", "exact", "by", "seed"))
    params["layers"] = format_numbers(kept)
    if example is not None or prompt is not None:
        ids = find_examples(run, example, prompt)
        if (index := index.filter(pl.col("example_id").is_in(ids))).is_empty():
            raise InputError(
                f"Example {format_numbers(ids)} has no sample at these marks that passes --where."
            )
        params["example"] = format_numbers(ids)
        compute = _grid
    else:
        params |= {"exact": exact, "by": by, "seed": seed}
        compute = _detect
    reads = chosen
    if not sites and compute is _detect:  # it also decodes what each half of a layer added
        reads = chosen + run.sweep("attn_out,mlp_out", kept)
    key = fingerprint(index, "example_id", "position")
    return LensResult.obtain(
        run, params, key, lambda: compute(run, index, chosen, params), recompute, reads
    ).announce()


def _texts(column: pl.Series) -> list[str | None]:
    return [None if value is None else as_text(value) for value in column]


def _grid(run: Run, index: pl.DataFrame, sites: list[Site], params: dict[str, Any]) -> Findings:
    readout = run.readout
    spellings, k = Spellings(run.tokenizer, readout.n_tokens), min(params["top_k"], readout.n_tokens)
    values = np.concatenate([run.values(site, index) for site in track(sites, "Reading")])
    tokens, probabilities = top_tokens(readout, readout.normalise(values, norm=params["norm"]), k)
    labels = {name: _texts(index[name]) for name in (params["target"], params["against"]) if name}
    known = spellings.of(
        (text for texts in labels.values() for text in texts if text), params["match"] != "whole"
    )
    samples = index.select("example_id", "position", "prompt").to_dicts()
    lines = []
    for row, (best, chances) in enumerate(zip(tokens.tolist(), probabilities.tolist(), strict=True)):
        site, line = sites[row // index.height], row % index.height
        for rank, (token, probability) in enumerate(zip(best, chances, strict=True), 1):
            spelled = [name for name, texts in labels.items() if token in known.get(texts[line] or "", ())]
            place = {"site": site.name, "layer": site.layer, "rank": rank, "token_id": token}
            lines.append(
                samples[line]
                | place
                | {"token": spellings.texts[token], "probability": probability, "spells": ", ".join(spelled)}
            )
    return Findings({"lens_grid": pl.DataFrame(lines)})


def _shuffle(texts: list[str | None], numeric: bool, seed: int) -> list[str | None]:
    """Each sample takes another's target: for numbers, one with as many digits."""
    rng, order = np.random.default_rng(seed), np.arange(len(texts))
    sizes = np.array([len(text or "") * numeric for text in texts])
    for size in np.unique(sizes):
        order[sizes == size] = rng.permutation(order[sizes == size])
    return [texts[line] for line in order]


def _targets(
    run: Run, index: pl.DataFrame, params: dict[str, Any], notes: list[str]
) -> tuple[pl.DataFrame, list[str], np.ndarray]:
    """The samples that can be scored, the names of the sets of targets, and their tokens (n, sets, spellings)."""
    target, against, first_token = params["target"], params["against"], params["match"] == "first-token"
    index = drop_missing(index, [target], notes)
    texts = [text for name in filter(None, (target, against)) for text in _texts(index[name]) if text]
    known = Spellings(run.tokenizer, run.readout.n_tokens).of(texts, first_token)
    usable = pl.Series([text in known for text in _texts(index[target])])
    reason = (
        "shares its first token with another value"
        if first_token
        else "takes several tokens (see --match first-token)"
    )
    if not usable.any():
        raise InputError(f"Every value of {target!r} {reason}.")
    if not usable.all():
        notes.append(f"Left out {(~usable).sum():,} of {index.height:,} samples whose {target} {reason}.")
    index = index.filter(usable)
    sets = {"target": _texts(index[target])}
    sets["shuffled"] = _shuffle(sets["target"], index[target].dtype.is_numeric(), params["seed"])
    if against:
        pairs = zip(_texts(index[against]), sets["target"], strict=True)
        sets["decoy"] = [decoy if decoy in known and decoy != own else None for decoy, own in pairs]
        if unscored := sets["decoy"].count(None):
            notes.append(
                f"The decoy leaves out {unscored:,} samples whose {against} is missing, equals the target, or {reason}."
            )
    tokens = np.full((index.height, len(sets), max(map(len, known.values()))), -1)
    for s, each in enumerate(sets.values()):
        for line, text in enumerate(each):
            tokens[line, s, : len(known.get(text or "", ()))] = known.get(text or "", ())
    return index, list(sets), tokens


def _detect(run: Run, chosen: pl.DataFrame, sites: list[Site], params: dict[str, Any]) -> Findings:
    notes: list[str] = []
    index, names, tokens = _targets(run, chosen, params, notes)
    readout, top_k = run.readout, params["top_k"]

    def rank(
        site: Site, samples: pl.DataFrame, wanted: np.ndarray, k: int | None
    ) -> tuple[np.ndarray, np.ndarray]:
        return target_ranks(
            readout, readout.normalise(run.values(site, samples), norm=params["norm"]), wanted, k
        )

    swept = [
        rank(site, index, tokens, None if params["exact"] else top_k)
        for site in track(sites, f"Lens on {run.name}")
    ]
    ranks, logprobs = (np.stack(each) for each in zip(*swept, strict=True))
    firsts = {within: first_sites(ranks, within) for within in dict.fromkeys((1, top_k))}

    alone = None
    if not params["sites"]:  # in the layer where a target first appears, decode what each half added
        alone = np.zeros((len(firsts), 2, *tokens.shape[:2]), bool)
        layer_of = np.array([-1 if site.name == "resid_pre" else site.layer for site in sites] + [-1])
        first_layers = np.stack([layer_of[first] for first in firsts.values()])
        for layer in track(np.unique(first_layers[first_layers >= 0]).tolist(), "Attributing"):
            for t, within in enumerate(firsts):
                here = first_layers[t] == layer
                lines = np.flatnonzero(here.any(1))
                for half, name in enumerate(("attn_out", "mlp_out") if len(lines) else ()):
                    own = rank(
                        Site(name, layer), index[lines], np.where(here[..., None], tokens, -1)[lines], within
                    )[0]
                    alone[t, half, lines] |= found(own, within)

    group = default_group(run, params["at"]) or "example_id"
    units = link([row_keys(run, index), codes(index[group])])
    first = first_table(index, sites, firsts, alone, names)
    tables = count_tables(
        index,
        sites,
        ranks,
        tokens.max(2) >= 0,
        first,
        names,
        list(firsts),
        params["by"],
        lambda lines: Bootstrap(units[lines], params["seed"]),
    )
    tables |= {
        "lens_results": rank_table(index, sites, ranks, logprobs, names),
        "lens_first": first.drop("_line"),
    }
    if run.manifest.model.parallel:
        notes.append("Attention and MLP run in parallel in this model: the MLP never saw resid_mid.")
    return Findings(
        tables,
        {
            "n": index.height,
            "left_out": chosen.height - index.height,
            "n_layers": run.manifest.model.n_layers,
        },
        notes,
    )
