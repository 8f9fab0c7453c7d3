"""`lens`: what each layer would say, through the run's own readout."""

from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import polars as pl

from ...schemas import options as o
from ...schemas.options import Flag, saved_arguments
from ...schemas.sites import READABLE, Site, format_numbers
from ...store.runs import Run
from ...system.errors import InputError, require_at_least, require_choice
from ...system.terminal import track
from ..common.asking import analysis
from ..common.result import Findings, Result, fingerprint
from ..common.samples import (
    choose_samples,
    default_group,
    find_examples,
    related,
    require_apart_from_heads,
    require_run,
    site_keys,
)
from ..common.sentences import LEVEL, figure, highest, named_site, p_text, pooled, scope, with_interval
from .ranks import leaders, target_ranks, top_tokens
from .spellings import Spellings
from .tables import Sightings, count_tables, first_sites, first_table, found, rank_table
from .targets import find_targets, texts_of

if TYPE_CHECKING:
    import altair as alt


class LensResult(Result):
    kind = "lens"
    title = "Logit lens"
    caption = (
        "The share of samples whose target is among the top tokens at each depth. Only the gap above the "
        "shuffled targets and the decoy says that the model holds this example's value. Samples whose "
        "target begins the model's own output are left out, but for the line that says so. The bars show where "
        "it first appears."
    )
    order = 1
    about = "target"
    version = 3
    shown = ("lens_detection", "lens_summary", "lens_grid")

    def displays(self) -> list[pl.DataFrame]:
        if "lens_grid" not in self.tables:
            return super().displays()
        cells = self.table.with_columns(pl.col("token").map_elements(repr, pl.String))
        return [cells.pivot("rank", index=["example_id", "position", *site_keys(cells)], values="token")]

    def sentence(self) -> str | None:
        if "lens_summary" not in self.tables:
            return None
        rows = {row["targets"]: row for row in pooled(self["lens_summary"]).filter(within=1).to_dicts()}
        own, target = rows["target"], self.params["target"]
        if not own["n"]:
            return f"In every sample{scope(self.params)}, {target} begins the model's own output."
        decoy = f", decoy {figure(rows['decoy']['share'], '.0%')}" if "decoy" in rows else ""
        place = "head" if "head" in site_keys(self.table) else "layer"
        text = (
            f"The lens puts {target} on top in some {place} for {own['detected']:,} of {own['n']:,} "
            f"samples{scope(self.params)}: {with_interval(own, 'share', '.0%')}; shuffled targets "
            f"{figure(rows['shuffled']['share'], '.0%')}{decoy}."
        )
        if (p_value := own.get("p_value")) is None:
            text += " That is not tested."
        elif p_value > LEVEL:
            text += f" That is not distinguishable from shuffled targets ({p_text(p_value)})."
        else:
            text += f" That is more than shuffled targets give ({p_text(p_value)})."
            if own.get("mlp") is not None:
                text += f" An MLP brings it there in {own['mlp'] / own['detected']:.0%} of those."
        if own["detected"] and "head" in site_keys(self.table):
            best = highest(pooled(self.table).filter(within=1), "detected")
            text += f" No site has more hits than {named_site(best)}, with {best['detected']:,}."
        if own.get("own_output"):
            text += (
                f" Not counted: {own['own_output']:,} hits whose token also begins the model's own output."
            )
        return text

    def chart(self) -> "alt.TopLevelMixin":
        from .chart import grid_chart, lens_chart

        if "lens_grid" in self.tables:
            return grid_chart(self.table)
        return lens_chart(self.table, self["lens_first"], self.params)


@analysis
def lens(
    run: Run,
    *,
    target: Annotated[str | None, Flag("The label to look for: a number or a word.", "LABEL")] = None,
    at: o.At = "last",
    where: o.Where = None,
    sites: o.Sites = None,
    layers: o.Layers = None,
    heads: o.Heads = None,
    top_k: Annotated[int, Flag("A target counts as detected within this rank.")] = 10,
    exact: Annotated[bool, Flag("Give every rank in full, and log-probabilities. Slower.")] = False,
    match: Annotated[str, Flag("whole, or first-token to score targets of several tokens.")] = "whole",
    against: Annotated[str | None, Flag("A decoy label to look for as well.", "LABEL")] = None,
    by: o.By = None,
    group: Annotated[str | None, Flag("Samples with one value of this label are related.", "LABEL")] = None,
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
    if target is None and example is None and prompt is None:
        raise InputError("The lens needs a --target label to look for, or an --example or --prompt to show.")
    kept = run.choose_layers(layers)
    sites = run.choose_sites(sites or (None if heads is None else "head_out"))
    chosen = run.sweep_heads(sites, kept, heads, [name for name in READABLE if name != "pattern"])
    require_apart_from_heads(by, chosen)
    if not sites:  # after a gap in the layers, a target may have arrived earlier
        gaps = [Site("resid_pre", layer) for layer in kept if layer and layer - 1 not in kept]
        chosen = sorted(chosen + gaps, key=lambda site: site.order)
    index = choose_samples(run, at, where, [target, against, by, group])
    params = saved_arguments(lens, locals(), apart=("example", "prompt", "exact", "by", "group", "seed"))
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
        params |= {"exact": exact, "by": by, "group": group, "seed": seed}
        compute = _detect
    reads = chosen
    if not sites and compute is _detect:  # it also decodes what each half of a layer added
        reads = chosen + run.sweep("attn_out,mlp_out", kept)
    key = fingerprint(index, "example_id", "position")
    return LensResult.obtain(
        run, params, key, lambda: compute(run, index, chosen, params), recompute, reads
    ).announce()


def _grid(run: Run, index: pl.DataFrame, sites: list[Site], params: dict[str, Any]) -> Findings:
    readout = run.readout
    spellings, k = Spellings(run.tokenizer, readout.n_tokens), min(params["top_k"], readout.n_tokens)
    values = np.concatenate([run.added(site, index) for site in track(sites, "Reading")])
    tokens, probabilities = top_tokens(readout, readout.normalise(values, norm=params["norm"]), k)
    labels = {name: texts_of(index[name]) for name in (params["target"], params["against"]) if name}
    known = spellings.of(
        (text for texts in labels.values() for text in texts if text), params["match"] != "whole"
    )
    samples = index.select("example_id", "position", "prompt").to_dicts()
    lines = []
    for row, (best, chances) in enumerate(zip(tokens.tolist(), probabilities.tolist(), strict=True)):
        site, line = sites[row // index.height], row % index.height
        for rank, (token, probability) in enumerate(zip(best, chances, strict=True), 1):
            spelled = [name for name, texts in labels.items() if token in known.get(texts[line] or "", ())]
            place = site.columns | {"rank": rank, "token_id": token}
            lines.append(
                samples[line]
                | place
                | {"token": spellings.texts[token], "probability": probability, "spells": ", ".join(spelled)}
            )
    return Findings({"lens_grid": pl.DataFrame(lines, infer_schema_length=None)})


def _detect(run: Run, chosen: pl.DataFrame, sites: list[Site], params: dict[str, Any]) -> Findings:
    notes: list[str] = []
    targets = find_targets(run, chosen, params, notes)
    index, names, tokens = targets.index, targets.names, targets.tokens
    readout, top_k = run.readout, params["top_k"]

    def rank(
        site: Site, samples: pl.DataFrame, wanted: np.ndarray, k: int | None
    ) -> tuple[np.ndarray, np.ndarray]:
        return target_ranks(
            readout, readout.normalise(run.values(site, samples), norm=params["norm"]), wanted, k
        )

    swept, candidates = [], targets.candidates
    for site in track(sites, f"Lens on {run.name}"):
        normalised = readout.normalise(run.added(site, index), norm=params["norm"])
        found_here = target_ranks(readout, normalised, tokens, None if params["exact"] else top_k)
        swept.append((*found_here, leaders(readout, normalised, candidates)))
    ranks, logprobs, on_top = (np.stack(each) for each in zip(*swept, strict=True))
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

    group = params["group"] or default_group(run, params["at"]) or "example_id"
    units = related(run, index, params["at"], group)
    if units.min() == units.max():
        notes.append(
            f"The samples form one group, linked by their {group} or by rows that they share, such as a common first "
            "token. So there is no interval and no p-value. Choose later marks, or a finer --group."
        )
    first = first_table(targets, sites, firsts, alone)
    tables = count_tables(targets, sites, Sightings(ranks, on_top, first), units, params)
    if apart := int(targets.own[:, 0].sum()):
        notes.append(
            f"In {apart:,} of {index.height:,} samples the {params['target']} begins the model's own output. They are "
            "left out of `n` and `share`, and their hits are counted in `own_output`."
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
