"""How a measure of the output depends on every value of some sites, from one backward pass."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ...schemas.kinds import NUMBERS, TEXT
from ...schemas.sites import Site
from ..model.devices import to_device
from .decoding import Decoder
from .edits import SiteEdit
from .passes import OUTPUT, Engine, Read
from .variants import Output, Values, Variant, site_edits

Asked = tuple[Sequence[Tensor] | Tensor, Sequence[Tensor]]
"""For each variant, its logits and its scores."""


class Probe:
    """An edit that changes nothing, but leaves a tensor by which to differentiate."""

    def __init__(self, cut: bool) -> None:
        self.cut = cut
        self.zeros: Tensor | None = None

    def __call__(self, values: Tensor) -> Tensor:
        if self.zeros is None:  # in a plain batch, a prompt's answers each have a copy of it
            self.zeros = values.new_zeros(()).expand_as(values).requires_grad_()
        return (values.detach() if self.cut else values) + self.zeros


def site_gradients(
    engine: Engine,
    variants: Sequence[Variant],
    firsts: Sequence[int],
    sites: Sequence[Site],
    packed: bool,
    through: Sequence[Mapping[Site, np.ndarray]] | None = None,
    cut: Collection[Site] = (),
) -> list[Values]:
    """For each variant and site, the gradient (tokens, width), which is left at 0 before its position in `firsts`.

    It is that of the variant's measure; or with `through`, of the sum of those sites' values with those weights.
    It passes through none of the sites in `cut`.
    """
    probes = {(i, site): Probe(site in cut) for i in range(len(variants)) for site in {*sites, *cut}}
    edits = site_edits(variants) + [
        SiteEdit(site, i, range(firsts[i], len(variants[i].tokens)), probe)
        for (i, site), probe in probes.items()
    ]
    found: list[Values] = [{} for _ in variants]
    with torch.enable_grad():
        if through:
            total = _weighted(engine, variants, edits, packed, firsts, through)
        else:
            logits, scores = ASKED[engine.adapter.kind](engine, variants, edits, packed)
            outputs = [Output(own, each, each.detach()) for each, own in zip(logits, scores, strict=True)]
            measures = [variant.measure for variant in variants if variant.measure]
            total = torch.stack(
                [each.function(own) for each, own in zip(measures, outputs, strict=True)]
            ).sum()
        leaves = {
            key: probe.zeros for key, probe in probes.items() if probe.zeros is not None and key[1] in sites
        }
        slopes = torch.autograd.grad(total, list(leaves.values()), materialize_grads=True)
    of_leaves = dict(zip(leaves, slopes, strict=True))
    for site in sites:  # a site's come to the host together, since each copy is a wait
        if own := {i: of_leaves[i, site] for i in range(len(variants)) if (i, site) in leaves}:
            together = torch.cat(list(own.values())).cpu().split(list(map(len, own.values())))
            for i, slope in zip(own, together, strict=True):
                found[i][site] = np.pad(slope.numpy(), ((firsts[i], 0), (0, 0)))
    return found


def _weighted(
    engine: Engine,
    variants: Sequence[Variant],
    edits: Sequence[SiteEdit],
    packed: bool,
    firsts: Sequence[int],
    weights: Sequence[Mapping[Site, np.ndarray]],
) -> Tensor:
    batch = engine.batch([each.tokens for each in variants], edits, packed=packed)
    slots = np.concatenate([path[first:] for path, first in zip(batch.slots, firsts, strict=True)])
    found, terms = engine.run(batch, [Read(site, slots) for site in weights[0]], edits, grad=True), []
    for site, values in zip(weights[0], found, strict=True):
        own = np.concatenate([each[site][first:] for each, first in zip(weights, firsts, strict=True)])
        terms.append((values * to_device(own, values.device)).sum().to(engine.adapter.device))
    return torch.stack(terms).sum()


def _logprobs(engine: Engine, variants: Sequence[Variant], edits: Sequence[SiteEdit], packed: bool) -> Asked:
    prompts, answers = [each.tokens for each in variants], [each.answers for each in variants]
    return Decoder(engine, prompts, answers, edits, packed=packed).logprobs()


def _numbers(engine: Engine, variants: Sequence[Variant], edits: Sequence[SiteEdit], packed: bool) -> Asked:
    batch = engine.batch([each.tokens for each in variants], edits, packed=packed)
    slots = [path[list(each.read)] for path, each in zip(batch.slots, variants, strict=True)]
    (outputs,) = engine.run(batch, [Read(OUTPUT, np.concatenate(slots))], edits, grad=True)
    return (own := outputs[:, 0].split(list(map(len, slots)))), own


ASKED = {TEXT: _logprobs, NUMBERS: _numbers}
