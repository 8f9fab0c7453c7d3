"""`lens`: what each layer would say, through the run's own readout."""

from dataclasses import field
from typing import Annotated, Any

import numpy as np
import polars as pl

from ...schemas import options as o
from ...schemas.options import Flag, Options
from ...schemas.sites import VECTORS, Site, format_numbers
from ...store.runs import KEY, Run
from ...system.errors import InputError, require_at_least, require_choice
from ...system.terminal import track
from ..common.asking import analysis
from ..common.result import Computed, fingerprint
from ..common.samples import (
    choose_samples,
    default_group,
    find_examples,
    related,
    require_apart_from_heads,
)
from .grid import Normalised, grid_table
from .jacobian_result import JacobianResult
from .maps import LensMaps
from .ranks import ranks_and_leaders, target_ranks
from .result import LensResult
from .tables import Sightings, count_tables, first_sites, first_table, found, logprob_table, rank_table
from .targets import find_targets
from .tuned_result import TunedResult


class LensOptions(Options):
    target: Annotated[str | None, Flag("The label to look for: a number or a word.", "LABEL")] = field(
        default=None, kw_only=False
    )
    at: o.At = "last"
    where: o.Where = None
    sites: o.Sites = None
    layers: o.Layers = None
    heads: o.Heads = None
    top_k: Annotated[int, Flag("A target counts as detected within this rank.")] = 10
    exact: Annotated[bool, Flag("Give every rank in full, and log-probabilities. Slower.")] = False
    match: Annotated[str, Flag("whole, or first-token to score targets of several tokens.")] = "whole"
    against: Annotated[str | None, Flag("A decoy label to look for as well.", "LABEL")] = None
    by: o.By = None
    group: Annotated[str | None, Flag("Samples with one value of this label are related.", "LABEL")] = None
    example: o.ExampleIds = None
    prompt: o.Prompt = None
    norm: Annotated[bool, Flag("Apply the final norm.")] = True
    tuned: Annotated[
        Any, Flag("Use a lens that tune-lens saved, here or in another store.", "[STORE:]ID")
    ] = None
    jacobian: Annotated[Any, Flag("Or one that jacobian-lens saved.", "[STORE:]ID")] = None
    seed: o.Seed = 0


@analysis(LensOptions)
def lens(run: Run, options: LensOptions) -> LensResult:
    """Rank a label's value among all tokens at each layer, beside shuffled targets and a decoy.

    With `example` or `prompt`, gives that example's top tokens by layer instead, or with `at="all"` by layer and
    position, and marks any that spell `target` or `against`. docs/reference/lens.md describes each option.
    """
    sites = options.sites
    run.tokenizer  # noqa: B018 - a toy run has none, and says so
    require_choice("match", options.match, ("whole", "first-token"))
    require_at_least(1, top_k=options.top_k)
    if options.target is None and options.example is None and options.prompt is None:
        raise InputError("The lens needs a --target label to look for, or an --example or --prompt to show.")
    if translators := _maps(run, options):
        chosen = translators.sweep(run, sites, options.layers)
        kept = sorted({site.layer for site in chosen})
    else:
        kept, sites = (
            run.choose_layers(options.layers),
            run.choose_sites(sites or (None if options.heads is None else "head_out")),
        )
        chosen = run.sweep_heads(sites, kept, options.heads, VECTORS)
    require_apart_from_heads(options.by, chosen)
    attributed = not sites and not translators
    if attributed:  # after a gap in the layers, a target may have arrived earlier
        gaps = [Site("resid_pre", layer) for layer in kept if layer and layer - 1 not in kept]
        chosen = sorted(chosen + gaps, key=lambda site: site.order)
    index = choose_samples(
        run, options.at, options.where, [options.target, options.against, options.by, options.group]
    )
    apart = ("example", "prompt", "exact", "by", "group", "seed", "tuned", "jacobian")
    params = options.saved(*apart, sites=sites) | {"layers": format_numbers(kept)}
    if translators:
        params[translators.kind] = translators.id
    if of_examples := options.example is not None or options.prompt is not None:
        ids = find_examples(run, options.example, options.prompt)
        if (index := index.filter(pl.col("example_id").is_in(ids))).is_empty():
            raise InputError(
                f"Example {format_numbers(ids)} has no sample at these marks that passes --where."
            )
        params["example"] = format_numbers(ids)
    else:
        params |= {"exact": options.exact, "by": options.by, "group": options.group, "seed": options.seed}
    if translators:
        index = translators.usable(run, index, scored=not of_examples)

    def normalised(site: Site, samples: pl.DataFrame) -> np.ndarray:
        values = run.added(site, samples)
        return run.readout.normalise(
            translators.translate(values, *site) if translators else values, norm=options.norm
        )

    def compute() -> Computed:
        if of_examples:
            labels, samples = (
                list(filter(None, (options.target, options.against))),
                index.unique(KEY, keep="first", maintain_order=True),
            )
            table = grid_table(
                run, samples, chosen, normalised, options.top_k, labels, options.match != "whole"
            )
            findings = Computed({"lens_grid": table}, {"n_layers": run.manifest.model.n_layers})
        else:
            findings = _detect(run, index, chosen, normalised, attributed, params)
        if translators:
            findings.notes.append(translators.limit)
        return findings

    # Where it says which half of a layer brought a target, it also decodes what each half added.
    reads = chosen + run.sweep("attn_out,mlp_out", kept) if attributed and not of_examples else chosen
    key: Any = fingerprint(index, "example_id", "position")
    if of_examples or options.exact or options.match != "whole":  # an earlier release saved less for these
        key = [key, "in full"]
    return LensResult.obtain(run, params, key, compute, options.recompute, reads).announce()


def _maps(run: Run, options: LensOptions) -> LensMaps | None:
    given = {TunedResult: options.tuned, JacobianResult: options.jacobian}
    if not (kinds := [kind for kind, wanted in given.items() if wanted is not None]):
        return None
    if len(kinds) > 1:
        raise InputError("Give --tuned or --jacobian, not both.")
    if options.heads is not None or not options.norm:
        raise InputError(
            f"A {kinds[0].name} takes the stream through the final norm: no --heads, and no --no-norm."
        )
    return kinds[0].for_run(run, given[kinds[0]])


def _detect(
    run: Run,
    chosen: pl.DataFrame,
    sites: list[Site],
    normalised: Normalised,
    attributed: bool,
    params: dict[str, Any],
) -> Computed:
    notes: list[str] = []
    targets = find_targets(run, chosen, params, notes)
    index, names, tokens = targets.index, targets.names, targets.tokens
    readout, top_k = run.readout, params["top_k"]

    limit, candidates = None if params["exact"] else top_k, targets.candidates
    swept = [
        ranks_and_leaders(readout, normalised(site, index), tokens, limit, candidates)
        for site in track(sites, f"Lens on {run.name}")
    ]
    ranks, logprobs, on_top = (np.stack(each) for each in zip(*swept, strict=True))
    firsts = {within: first_sites(ranks, within) for within in dict.fromkeys((1, top_k))}

    alone = None
    if attributed:  # in the layer where a target first appears, decode what each half added
        alone = np.zeros((len(firsts), 2, *tokens.shape[:2]), bool)
        layer_of = np.array([-1 if site.name == "resid_pre" else site.layer for site in sites] + [-1])
        first_layers = np.stack([layer_of[first] for first in firsts.values()])
        for layer in track(np.unique(first_layers[first_layers >= 0]).tolist(), "Attributing"):
            for t, within in enumerate(firsts):
                here = first_layers[t] == layer
                lines = np.flatnonzero(here.any(1))
                for half, name in enumerate(("attn_out", "mlp_out") if len(lines) else ()):
                    wanted = np.where(here[..., None], tokens, -1)[lines]
                    own = target_ranks(readout, normalised(Site(name, layer), index[lines]), wanted, within)[
                        0
                    ]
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
    if params["exact"]:
        tables["lens_logprobs"] = logprob_table(targets, sites, logprobs)
    if run.manifest.model.parallel:
        notes.append("Attention and MLP run in parallel in this model: the MLP never saw resid_mid.")
    return Computed(
        tables,
        {
            "n": index.height,
            "left_out": chosen.height - index.height,
            "n_layers": run.manifest.model.n_layers,
        },
        notes,
    )
