"""The checks that every run makes on a few of its own prompts, before the long work."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...schemas.sites import SITE_KINDS, SITES, Site
from ...store.readout import Readout
from ...system.errors import ModelError, first_line
from ..engine.edits import SiteEdit
from ..engine.passes import OUTPUT, Abilities, Engine, Read
from .adapters import Adapter
from .devices import dtype_name, is_out_of_memory
from .families import context_length, quantisation
from .precision import in_float32
from .traces import (
    Difference,
    Errors,
    Trace,
    batch_trace,
    checked_positions,
    checked_slots,
    difference,
    join,
    plain_traces,
    relative_error,
    site_errors,
    trace,
)

TOLERANCE: dict[str, float] = dict.fromkeys(
    ("mlp", "readout", "sharing", "halves", "decoding", "skipping"), 1e-3
)
TOLERANCE |= dict.fromkeys(("causal", "kernel"), 1e-2)
FURTHER_SLOTS = 512
"""A watched model's trees may be this much larger than its longest prompt."""
MOST_UNSHARED = 4096
"""A prompt that goes further past the longest shared start is never packed, so no mask grows with its square."""
IN_FLOAT32, FIRST_LAYERS, NO_DOUBT = 128, 4, 1e-4
"""So many tokens of a prompt go through every layer in float32. For the rest, see `_at_length`."""
SHORT = 12
"""The tokens of a prompt that the checks of `attn_out`, `mlp_out` and the cache use."""
VOCABULARY_BLOCK = 8192
FP8_ROUNDING = 2**-4


def mlp_error(adapter: Adapter, plain: Trace) -> float:
    """How far `resid_mid` plus the MLP path's output is from `resid_post`."""
    errors = []
    for layer, (block, layout) in enumerate(zip(adapter.blocks, adapter.layouts, strict=True)):
        before, middle, after = (plain.streams[Site(f"resid_{n}", layer)] for n in ("pre", "mid", "post"))
        read = (before if layout.parallel else middle)[None].to(next(block.parameters()).device)
        added = layout.mlp_out(block, read)[0].cpu()
        # Against what the block added, so that a large stream hides nothing; rounding grows with the stream.
        scale = (after - before).norm(dim=-1) + 1e-2 * after.norm(dim=-1)
        errors.append(relative_error(middle + added, after, scale))
    return max(errors)


def gap_error(plain: Trace) -> float:
    """How far any block's input is from the output of the one before, which is stored for both."""
    inputs = [site for site in plain.streams if site.name == "resid_pre" and site.layer]
    return max((relative_error(plain.streams[site], plain.streams[site.array]) for site in inputs), default=0)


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
    known = trace(engine, engine.batch([first]), last).streams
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


def readout_error(adapter: Adapter, readout: Readout, plain: Trace) -> float:
    final = readout.normalise(plain.streams[Site("resid_post", len(adapter.blocks) - 1)].numpy())
    blocks = [
        slice(start, start + VOCABULARY_BLOCK) for start in range(0, readout.n_tokens, VOCABULARY_BLOCK)
    ]
    logits = np.concatenate([readout.logits(final, block) for block in blocks], axis=1)
    return relative_error(torch.from_numpy(logits).flatten(), plain.logits.flatten())


def sharing_error(
    adapter: Adapter,
    sequences: Sequence[np.ndarray],
    plain: Trace,
    rounding: Errors | None = None,
    others: Sequence[np.ndarray] = (),
) -> Difference:
    """The packed tree against plain passes. In float32, the first sequence's last token also goes through the cache."""
    engine, count = Engine(adapter, Abilities()), len(others) + len(sequences)
    stem = [sequences[0][:-1]] if len(sequences[0]) > 1 else []
    extends = bool(stem) and not plain.depth and rounding is None
    # The first sequence goes last, so that its slots are as far as can be from its positions.
    batch = engine.batch([*others, *sequences[::-1], *stem], packed=True, extendable=extends)
    slots = checked_slots(batch.slots[len(others) : count][::-1])
    found = difference(trace(engine, batch, slots, depth=plain.depth), plain, rounding)
    if not extends:
        return found
    (logits,) = engine.run(batch, [Read(OUTPUT, batch.extend([count], [int(sequences[0][-1])]))])
    expected = plain.logits[len(checked_positions(len(sequences[0]))) - 1]
    error = max(found.worst, relative_error(logits.cpu(), expected[None]))
    return Difference(error, error)


def wide_sharing_error(adapter: Adapter, slots: int) -> float:
    """The same for a sequence as long as any tree, at the end of a tree twice as large.

    Whatever a model does by a token's slot and not its position, or only past some length, shows there.
    """
    length = min(slots, context_length(adapter.config) or slots)
    inputs = adapter.fixed_inputs(length + 2 * slots)
    sequence, starts = inputs[:length], range(length, 2 * slots, length // 2)
    others = [np.append(sequence[: length // 3], inputs[start : start + length // 2]) for start in starts]
    return sharing_error(adapter, [sequence], plain_traces(adapter, [sequence]), others=others).worst


def halves_error(adapter: Adapter, sequence: np.ndarray) -> float:
    """How far the modules' outputs that stand for `attn_out` and `mlp_out` are from what the stream gains."""
    engine, errors = Engine(adapter, Abilities(exact=True)), []
    batch = engine.batch([sequence[:SHORT]])
    streams = trace(engine, batch, batch.slots[0], SITES).streams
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


def causal_error(
    adapter: Adapter, sequence: np.ndarray, plain: Trace, rounding: Errors | None = None
) -> Difference:
    """A row is stored once for all prompts that start alike, which holds only if nothing looks ahead."""
    engine, early = Engine(adapter, Abilities()), checked_positions(len(sequence))
    early = early[: (len(early) + 1) // 2]
    prefix = trace(engine, engine.batch([sequence[: early[-1] + 1]]), early, depth=plain.depth)
    return difference(prefix, join([plain], slice(len(early))), rounding)


def _check_layout(adapter: Adapter, sequences: Sequence[np.ndarray]) -> tuple[Trace, float]:
    claim = "resid_mid sent through the MLP does not give resid_post"
    if adapter.watched:
        claim = "a layer's output depends on more than the token's resid_mid"
    try:
        plain = plain_traces(adapter, sequences)
        for site, values in plain.streams.items():
            if not values.isfinite().all():
                raise not_finite(site, "float32")
        if (gap := gap_error(plain)) > TOLERANCE["mlp"]:
            raise _refusal(
                adapter, f"the stream changes between one layer and the next (relative error {gap:.2g})"
            )
        error = rest_error(adapter) if adapter.watched else mlp_error(adapter, plain)
    except (TypeError, ValueError, RuntimeError, LookupError, AttributeError) as failure:
        if is_out_of_memory(failure):
            raise
        raise _refusal(adapter, f"it does not run with its sites read ({first_line(failure)})") from failure
    if error > TOLERANCE["mlp"]:
        raise _refusal(adapter, f"{claim} (relative error {error:.2g})")
    return plain, max(error, gap)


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
    starts = [each[:IN_FLOAT32] for each in sequences]
    with in_float32(adapter.model):
        plain, errors["mlp"] = _check_layout(adapter, starts)
        if readout:
            errors["readout"] = error = readout_error(adapter, readout, plain)
            if error > TOLERANCE["readout"]:
                raise _refusal(adapter, f"the readout does not give its logits (relative error {error:.2g})")
        checks: dict[str, Callable[[], float | None]] = {
            "causal": lambda: _require_causal(adapter, causal_error(adapter, starts[0], plain).worst),
            "halves": partial(_attempt, lambda: halves_error(adapter, longest)),
        }
        if packing:
            checks["sharing"] = partial(_attempt, lambda: sharing_error(adapter, starts, plain).worst, True)
        if adapter.kind.has_tokenizer:
            checks["decoding"] = partial(_attempt, lambda: decoding_error(adapter, longest))
        found = dict(zip(checks, adapter.together(list(checks.values())), strict=True))
        causal, sharing = found["causal"] or 0.0, found.get("sharing")
        errors |= {"halves": found["halves"], "decoding": found.get("decoding")}
        if adapter.watched:
            errors["skipping"] = _attempt(lambda: skipping_error(adapter))

    own, rounding, errors["kernel"] = _check_kernel(adapter, starts, plain)
    if rounding and not adapter.has_fp8_weights:
        errors["rounding"] = max(float(each.median()) for each in rounding.values())
    if rounding:
        sharing = _also(sharing, lambda: sharing_error(adapter, starts, own, rounding).typical)
    if len(longest) > IN_FLOAT32:
        error = _at_length(adapter, partial(causal_error, adapter, longest), [longest], rounding).typical
        causal = _require_causal(adapter, max(causal, error))
        long = partial(sharing_error, adapter, packed)
        sharing = _also(sharing, lambda: _at_length(adapter, long, packed, rounding).worst)
    if adapter.watched and abilities_of({"sharing": sharing}).packs:
        errors["most_packed"] = slots = len(packed[0]) + FURTHER_SLOTS
        with in_float32(adapter.model):
            sharing = _also(sharing, lambda: wide_sharing_error(adapter, slots))
    return errors | {"causal": causal, "sharing": sharing}


def _require_causal(adapter: Adapter, error: float) -> float:
    if error > TOLERANCE["causal"]:
        raise _refusal(adapter, f"activations depend on later tokens (relative error {error:.2g})")
    return error


def _check_kernel(
    adapter: Adapter, sequences: Sequence[np.ndarray], wide: Trace
) -> tuple[Trace, Errors | None, float]:
    """One batch as the run computes it, against the same with attention spelled out.

    It gives the latter's trace; in 16 bits, how far that is from the `wide` one of float32; and the error.
    """
    with sdpa_kernel(SDPBackend.MATH):
        spelled_out = batch_trace(adapter, sequences)
    rounding = None
    if adapter.has_fp8_weights:  # in float32 they lose their scales, so that is nothing to measure against
        rounding = dict.fromkeys(wide.streams, torch.tensor(FP8_ROUNDING))
    elif adapter.dtype != torch.float32:  # an overflow is left to the writers, who know if its site is stored
        errors = site_errors(spelled_out, wide)
        rounding = {site: errors[site] for site, each in spelled_out.streams.items() if each.isfinite().all()}
    error = difference(batch_trace(adapter, sequences), spelled_out, rounding).typical
    if error > TOLERANCE["kernel"]:
        raise ModelError(
            f"A self-check failed: in {dtype_name(adapter.dtype)} on {adapter.device}, torch's fused attention gives "
            f"other activations than plain attention (relative error {error:.2g}). Try another --dtype, --device or "
            "version of torch."
        )
    return spelled_out, rounding, error


def _at_length(
    adapter: Adapter,
    check: Callable[[Trace, Errors | None], Difference],
    sequences: Sequence[np.ndarray],
    rounding: Errors | None,
) -> Difference:
    """A check of long prompts. It is in the run's own dtype, since float32 would need twice the run's memory.

    A listed family goes through its first layers of every kind. Any doubt is settled in all layers and in
    float32, if that fits.
    """
    kinds = list(getattr(adapter.config, "layer_types", None) or [None])
    first = max(FIRST_LAYERS, 1 + max(map(kinds.index, kinds)))
    depth = first if first < len(adapter.blocks) and not adapter.watched else None
    found = check(plain_traces(adapter, sequences, depth), rounding)
    if found.worst <= NO_DOUBT or (depth is None and rounding is None):
        return found
    with in_float32(adapter.model):
        settled = _attempt(lambda: check(plain_traces(adapter, sequences), None).worst, may_be_large=True)
    return found if settled is None else Difference(*[max(found.typical, settled)] * 2)


def _also(error: float | None, check: Callable[[], float]) -> float | None:
    """The larger of a tree's errors, or None if either check could not run."""
    further = None if error is None else _attempt(check, may_be_large=True)
    return None if error is None or further is None else max(error, further)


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
