"""The checks that every run makes on a few of its own prompts, in float32, before the long work."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...schemas.sites import SITE_KINDS, SITES, STREAM, Site
from ...store.readout import Readout
from ...system.errors import ModelError, first_line
from ..engine.batches import Batch
from ..engine.edits import SiteEdit
from ..engine.passes import OUTPUT, Abilities, Engine, Read
from .adapters import Adapter
from .devices import is_out_of_memory
from .families import context_length, quantisation
from .precision import SPARE_BYTES, in_float32, upcast

TOLERANCE = dict.fromkeys(("mlp", "readout", "sharing", "halves", "decoding", "skipping"), 1e-3) | {
    "causal": 1e-2
}
FURTHER_SLOTS = 512
"""A watched model's trees may be this much larger than its longest prompt."""
MOST_UNSHARED = 4096
"""A prompt that goes further past the longest shared start is never packed, so no mask grows with its square."""
IN_EVERY_LAYER, FIRST_LAYERS, NO_DOUBT = 128, 4, 1e-4
"""So many tokens of a prompt go through every layer. For the rest, see `_at_length`."""
POSITIONS = 16
SHORT = 12
"""The tokens of a prompt that the checks of `attn_out`, `mlp_out` and the cache use."""
VOCABULARY_BLOCK = 8192


@dataclass
class Trace:
    """The stream at every site, and the logits, for some positions of some sequences."""

    streams: dict[Site, Tensor]
    logits: Tensor
    depth: int | None = None
    """How many first layers it has, if not all. Then it has no logits."""


def relative_error(found: Tensor, expected: Tensor, scale: Tensor | None = None) -> float:
    """The largest error of any vector, relative to its length."""
    lengths = expected.norm(dim=-1) if scale is None else scale
    error = ((found - expected).norm(dim=-1) / lengths.clamp_min(1e-12)).max()
    return float(error.nan_to_num(nan=1e30, posinf=1e30))


def _positions(length: int) -> np.ndarray:
    return np.unique(np.linspace(0, length - 1, POSITIONS).round().astype(int))


def _trace(
    engine: Engine, batch: Batch, slots: np.ndarray, names: Sequence[str] = STREAM, depth: int | None = None
) -> Trace:
    """With a `depth`, the model stops after so many layers."""
    sites = [Site(name, layer) for layer in range(depth or len(engine.adapter.blocks)) for name in names]
    reads = [Read(site, slots) for site in (sites if depth else [*sites, OUTPUT])]
    found = [each.float().cpu() for each in engine.run(batch, reads)]
    return Trace(
        dict(zip(sites, found, strict=False)), torch.zeros(len(slots), 0) if depth else found[-1], depth
    )


def _join(traces: Sequence[Trace], lines: slice = slice(None)) -> Trace:
    streams = {site: torch.cat([each.streams[site][lines] for each in traces]) for site in traces[0].streams}
    return Trace(streams, torch.cat([each.logits[lines] for each in traces]), traces[0].depth)


def _difference(found: Trace, expected: Trace) -> float:
    return max(relative_error(found.streams[site], values) for site, values in expected.streams.items())


def mlp_error(adapter: Adapter, trace: Trace) -> float:
    """How far `resid_mid` plus the MLP path's output is from `resid_post`."""
    errors = []
    for layer, (block, layout) in enumerate(zip(adapter.blocks, adapter.layouts, strict=True)):
        before, middle, after = (trace.streams[Site(f"resid_{n}", layer)] for n in ("pre", "mid", "post"))
        read = (before if layout.parallel else middle)[None].to(next(block.parameters()).device)
        with upcast(block.parameters()):
            added = layout.mlp_out(block, read)[0].cpu()
        # Against what the block added, so that a large stream hides nothing; rounding grows with the stream.
        scale = (after - before).norm(dim=-1) + 1e-2 * after.norm(dim=-1)
        errors.append(relative_error(middle + added, after, scale))
    return max(errors)


def gap_error(trace: Trace) -> float:
    """How far any block's input is from the output of the one before, which is stored for both."""
    inputs = [site for site in trace.streams if site.name == "resid_pre" and site.layer]
    return max((relative_error(trace.streams[site], trace.streams[site.array]) for site in inputs), default=0)


def rest_error(adapter: Adapter) -> float:
    """For a watched model, how far anything but a token's own `resid_mid` decides its `resid_post`.

    Two prompts end in the same token. Given the first's `resid_mid` there, the second must get its `resid_post`.
    """
    engine, inputs = Engine(adapter, Abilities(skips=False)), adapter.fixed_inputs(2 * SHORT)
    first, second, last = (
        inputs[:SHORT],
        np.append(inputs[SHORT:-1], inputs[SHORT - 1]),
        np.array([SHORT - 1]),
    )
    known = _trace(engine, engine.batch([first]), last).streams
    given = [
        site
        for site in known
        if site.name == "resid_mid" or (site.name == "resid_pre" and adapter.layouts[site.layer].parallel)
    ]
    edits = [SiteEdit(site, 0, range(SHORT - 1, SHORT), known[site].to) for site in given]
    outputs = [site for site in known if site.name == "resid_post"]
    found = engine.run(engine.batch([second], edits), [Read(site, last) for site in outputs], edits)
    scales = [
        (known[site] - known[Site("resid_pre", site.layer)]).norm() + 1e-2 * known[site].norm()
        for site in outputs
    ]
    return max(
        relative_error(each.cpu(), known[site], scale)
        for each, site, scale in zip(found, outputs, scales, strict=True)
    )


def skipping_error(adapter: Adapter) -> float:
    """Edits with the layers below them skipped, and without. Some models hand keys or indices from layer to layer."""
    sequences, count, errors = [adapter.fixed_inputs(SHORT)] * 2, len(adapter.blocks), []
    for layer in {1, count // 2, count // 2 + 1, count - 1} & set(range(count)):
        edits, found = [SiteEdit(Site("resid_post", layer), 1, range(1), torch.neg)], []
        for skips in (True, False):
            engine = Engine(adapter, Abilities(skips=skips))
            batch = engine.batch(sequences, edits)
            found += engine.run(batch, [Read(OUTPUT, np.array([path[-1] for path in batch.slots]))], edits)
        errors.append(relative_error(*found))
    return max(errors)


def readout_error(adapter: Adapter, readout: Readout, trace: Trace) -> float:
    final = readout.normalise(trace.streams[Site("resid_post", len(adapter.blocks) - 1)].numpy())
    blocks = [
        slice(start, start + VOCABULARY_BLOCK) for start in range(0, readout.n_tokens, VOCABULARY_BLOCK)
    ]
    logits = np.concatenate([readout.logits(final, block) for block in blocks], axis=1)
    return relative_error(torch.from_numpy(logits).flatten(), trace.logits.flatten())


def sharing_error(
    adapter: Adapter, sequences: Sequence[np.ndarray], plain: Trace, others: Sequence[np.ndarray] = ()
) -> float:
    """The packed tree against plain passes. The first sequence's last token goes through the cache."""
    engine, positions = Engine(adapter, Abilities()), [_positions(len(sequence)) for sequence in sequences]
    stem = [sequences[0][:-1]] if len(sequences[0]) > 1 else []
    # The first sequence goes last, so that its slots are as far as can be from its positions.
    batch = engine.batch([*others, *sequences[::-1], *stem], packed=True, extendable=True)
    count = len(others) + len(sequences)
    wanted = [path[chosen] for path, chosen in zip(batch.slots[count - 1 :: -1], positions, strict=False)]
    error = _difference(_trace(engine, batch, np.concatenate(wanted), depth=plain.depth), plain)
    if stem and not plain.depth:
        (logits,) = engine.run(batch, [Read(OUTPUT, batch.extend([count], [int(sequences[0][-1])]))])
        error = max(error, relative_error(logits.cpu(), plain.logits[len(positions[0]) - 1][None]))
    return error


def wide_sharing_error(adapter: Adapter, slots: int) -> float:
    """The same for a sequence as long as any tree, at the end of a tree twice as large.

    Whatever a model does by a token's slot and not its position, or only past some length, shows there.
    """
    length = min(slots, context_length(adapter.config) or slots)
    inputs = adapter.fixed_inputs(length + 2 * slots)
    sequence, starts = inputs[:length], range(length, 2 * slots, length // 2)
    others = [np.append(sequence[: length // 3], inputs[start : start + length // 2]) for start in starts]
    return sharing_error(adapter, [sequence], _plain_traces(adapter, [sequence]), others)


def halves_error(adapter: Adapter, sequence: np.ndarray) -> float:
    """How far the modules' outputs that stand for `attn_out` and `mlp_out` are from what the stream gains."""
    engine, errors = Engine(adapter, Abilities(exact=True)), []
    batch = engine.batch([sequence[:SHORT]])
    streams = _trace(engine, batch, batch.slots[0], SITES).streams
    for site, added in streams.items():
        if pair := SITE_KINDS[site.name].difference:
            after, before = (streams[Site(name, site.layer)] for name in pair)
            errors.append(
                relative_error(before + added, after, added.norm(dim=-1) + 1e-2 * after.norm(dim=-1))
            )
    return max(errors)


def decoding_error(adapter: Adapter, sequence: np.ndarray) -> float:
    """A token after each of two prompts of unequal length, from a plain batch's cache and without one."""
    found = []
    for caches in (True, False):
        engine = Engine(adapter, Abilities(caches=caches))
        length = max(min(len(sequence) - 1, SHORT), 1)
        batch = engine.batch([sequence[: (length + 1) // 2], sequence[:length]], extendable=True)
        if caches:
            engine.run(batch, [Read(OUTPUT, batch.slots[0][:1])])
        found += engine.run(batch, [Read(OUTPUT, batch.extend([0, 1], [int(sequence[-1])] * 2))])
    return relative_error(*found)


def causal_error(adapter: Adapter, sequence: np.ndarray, plain: Trace) -> float:
    """A row is stored once for all prompts that start alike, which holds only if nothing looks ahead."""
    early = _positions(len(sequence))
    early = early[: (len(early) + 1) // 2]
    prefix = _plain_trace(adapter, sequence[: early[-1] + 1], early, plain.depth)
    return _difference(prefix, _join([plain], slice(len(early))))


def _plain_trace(adapter: Adapter, sequence: np.ndarray, positions: np.ndarray, depth: int | None) -> Trace:
    engine = Engine(adapter, Abilities())
    return _trace(engine, engine.batch([sequence]), positions, depth=depth)


def _plain_traces(adapter: Adapter, sequences: Sequence[np.ndarray], depth: int | None = None) -> Trace:
    return _join([_plain_trace(adapter, each, _positions(len(each)), depth) for each in sequences])


def _check_layout(adapter: Adapter, sequences: Sequence[np.ndarray]) -> tuple[Trace, float]:
    claim = "resid_mid sent through the MLP does not give resid_post"
    if adapter.watched:
        claim = "a layer's output depends on more than the token's resid_mid"
    try:
        trace = _plain_traces(adapter, sequences)
        for site, values in trace.streams.items():
            if not values.isfinite().all():
                raise not_finite(site, "float32")
        if (gap := gap_error(trace)) > TOLERANCE["mlp"]:
            raise _refusal(
                adapter, f"the stream changes between one layer and the next (relative error {gap:.2g})"
            )
        error = rest_error(adapter) if adapter.watched else mlp_error(adapter, trace)
    except (TypeError, ValueError, RuntimeError, LookupError, AttributeError) as failure:
        if is_out_of_memory(failure):
            raise
        raise _refusal(adapter, f"it does not run with its sites read ({first_line(failure)})") from failure
    if error > TOLERANCE["mlp"]:
        raise _refusal(adapter, f"{claim} (relative error {error:.2g})")
    return trace, max(error, gap)


def not_finite(site: Site, dtype: str, where: str = "") -> ModelError:
    cure = "Try --dtype bfloat16 or float32." if dtype == "float16" else "Its weights may be damaged."
    return ModelError(
        f"The model gives non-finite activations (NaN or infinity) in {dtype}, from {site.name} of "
        f"layer {site.layer}{where}. {cure}"
    )


def _refusal(adapter: Adapter, reason: str) -> ModelError:
    method = quantisation(adapter.model.config) if adapter.config else None
    which = f"{adapter.family} model, quantised with {method}" if method else f"{adapter.family} model"
    return ModelError(f"A self-check failed for this {which}: {reason}. It is not supported.")


def check_model(
    adapter: Adapter,
    readout: Readout | None,
    sequences: Sequence[np.ndarray],
    packing: bool = True,
    shared: int | None = None,
) -> dict[str, float | None]:
    """The measured errors, with None for a fast path that cannot run. The longest sequence comes first.

    `shared` is the longest start that two prompts have in common, where that is known.
    """
    errors: dict[str, float | None] = {}
    packing = packing and (adapter.watched or adapter.layouts[0].packs)
    longest, packed = sequences[0], sequences
    if shared is not None and len(longest) > shared + MOST_UNSHARED:
        errors["most_packed"] = shared + MOST_UNSHARED
        packed = [each[: shared + MOST_UNSHARED] for each in sequences]
    some = sequences if adapter.watched else [each[:IN_EVERY_LAYER] for each in sequences]
    with in_float32(adapter, SPARE_BYTES):
        plain, errors["mlp"] = _check_layout(adapter, some)
        if readout:
            errors["readout"] = error = readout_error(adapter, readout, plain)
            if error > TOLERANCE["readout"]:
                raise _refusal(adapter, f"the readout does not give its logits (relative error {error:.2g})")

        errors["causal"] = error = causal_error(adapter, some[0], plain)
        if len(longest) > len(some[0]):
            errors["causal"] = error = max(
                error, _at_length(adapter, partial(_causal_alone, adapter, longest))
            )
        if error > TOLERANCE["causal"]:
            raise _refusal(adapter, f"activations depend on later tokens (relative error {error:.2g})")

        def sharing() -> float:
            long = partial(_sharing_alone, adapter, packed)
            if len(packed[0]) < len(some[0]):
                return long(None)
            error = sharing_error(adapter, some, plain)
            return max(error, _at_length(adapter, long)) if len(packed[0]) > len(some[0]) else error

        errors["halves"] = _attempt(lambda: halves_error(adapter, longest))
        errors["sharing"] = _attempt(sharing, may_be_large=True) if packing else None
        errors["decoding"] = None
        if adapter.watched and abilities_of(errors).packs:
            errors["most_packed"] = slots = len(packed[0]) + FURTHER_SLOTS
            wide = _attempt(lambda: wide_sharing_error(adapter, slots), may_be_large=True)
            errors["sharing"] = wide and max(wide, errors["sharing"] or 0)
        if adapter.watched:
            errors["skipping"] = _attempt(lambda: skipping_error(adapter))
        if adapter.kind.has_tokenizer:
            errors["decoding"] = _attempt(lambda: decoding_error(adapter, longest))
    return errors


def _at_length(adapter: Adapter, check: Callable[[int | None], float]) -> float:
    """A check of a known family's long prompts: in its first layers of every kind, and at any doubt in all."""
    kinds = list(getattr(adapter.config, "layer_types", None) or [None])
    depth = max(FIRST_LAYERS, 1 + max(map(kinds.index, kinds)))
    if depth < len(adapter.blocks) and (error := check(depth)) <= NO_DOUBT:
        return error
    return check(None)


def _causal_alone(adapter: Adapter, sequence: np.ndarray, depth: int | None) -> float:
    return causal_error(adapter, sequence, _plain_traces(adapter, [sequence], depth))


def _sharing_alone(adapter: Adapter, sequences: Sequence[np.ndarray], depth: int | None) -> float:
    return sharing_error(adapter, sequences, _plain_traces(adapter, sequences, depth))


def _attempt(check: Callable[[], float], may_be_large: bool = False) -> float | None:
    """A tree that does not fit is a reason for plain batches. A short check's lack of memory says nothing."""
    try:
        return check()
    except Exception as error:  # a model can raise anything
        if is_out_of_memory(error) and not may_be_large:
            raise
        return None


def abilities_of(errors: Mapping[str, float | None]) -> Abilities:
    def passed(name: str) -> bool:
        return (error := errors.get(name)) is not None and error <= TOLERANCE[name]

    return Abilities(
        packs=passed("sharing"),
        caches=passed("decoding"),
        exact=passed("halves"),
        skips="skipping" not in errors or passed("skipping"),
        most_packed=int(errors.get("most_packed") or 0) or None,
    )
