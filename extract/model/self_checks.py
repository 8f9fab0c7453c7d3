"""The checks that every run makes on a few of its own prompts, in float32, before the long work."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...schemas.sites import Site
from ...store.readout import Readout
from ...system.errors import ModelError, first_line
from ...system.terminal import say
from ..engine.batches import Batch, PlainBatch, TreeBatch
from ..engine.hooks import visiting
from .adapters import Subject
from .devices import is_out_of_memory
from .precision import in_float32, upcast

TOLERANCE = {"mlp": 1e-3, "readout": 1e-3, "causal": 1e-2, "sharing": 1e-3}
POSITIONS = 16
SPARE_BYTES = 2e9
VOCABULARY_BLOCK = 8192


@dataclass
class Trace:
    """The stream at every site, and the logits, for some positions of some sequences."""

    streams: dict[Site, Tensor]
    logits: Tensor


def relative_error(found: Tensor, expected: Tensor, scale: Tensor | None = None) -> float:
    """The largest error of any vector, relative to its length."""
    lengths = expected.norm(dim=-1) if scale is None else scale
    error = ((found - expected).norm(dim=-1) / lengths.clamp_min(1e-12)).max()
    return float(error.nan_to_num(nan=1e30, posinf=1e30))


def _positions(length: int) -> np.ndarray:
    return np.unique(np.linspace(0, length - 1, POSITIONS).round().astype(int))


def _trace(batch: Batch, positions: Sequence[np.ndarray], extendable: bool = False) -> Trace:
    slots = np.concatenate([path[chosen] for path, chosen in zip(batch.slots, positions, strict=True)])
    streams: dict[Site, Tensor] = {}

    def keep(site: Site, stream: Tensor, _: Tensor | None) -> None:
        streams[site] = stream[torch.from_numpy(slots)].float().cpu()

    with visiting(batch.subject, range(len(batch.subject.blocks)), keep):
        return Trace(streams, batch.logits(slots, extendable=extendable).float().cpu())


def _join(traces: Sequence[Trace], lines: slice = slice(None)) -> Trace:
    streams = {site: torch.cat([each.streams[site][lines] for each in traces]) for site in traces[0].streams}
    return Trace(streams, torch.cat([each.logits[lines] for each in traces]))


def _difference(found: Trace, expected: Trace) -> float:
    return max(relative_error(found.streams[site], values) for site, values in expected.streams.items())


def mlp_error(subject: Subject, trace: Trace) -> float:
    """How far `resid_mid` plus the MLP path's output is from `resid_post`, which the next block must read."""
    errors = []
    for layer, block in enumerate(subject.blocks):
        before, middle, after = (trace.streams[Site(f"resid_{n}", layer)] for n in ("pre", "mid", "post"))
        read = (before if subject.layout.parallel else middle)[None].to(next(block.parameters()).device)
        with upcast(block.parameters()):
            added = subject.layout.mlp_out(block, read)[0].cpu()
        # Against what the block added, so that a large stream hides nothing; rounding grows with the stream.
        scale = (after - before).norm(dim=-1) + 1e-2 * after.norm(dim=-1)
        errors.append(relative_error(middle + added, after, scale))
        if layer:
            errors.append(relative_error(before, trace.streams[Site("resid_post", layer - 1)]))
    return max(errors)


def readout_error(subject: Subject, readout: Readout, trace: Trace) -> float:
    final = readout.normalise(trace.streams[Site("resid_post", len(subject.blocks) - 1)].numpy())
    blocks = [
        slice(start, start + VOCABULARY_BLOCK) for start in range(0, readout.n_tokens, VOCABULARY_BLOCK)
    ]
    logits = np.concatenate([readout.logits(final, block) for block in blocks], axis=1)
    return relative_error(torch.from_numpy(logits).flatten(), trace.logits.flatten())


def sharing_error(subject: Subject, sequences: Sequence[np.ndarray], plain: Trace) -> float:
    """The packed tree against plain passes. The first sequence's last token goes through the cache."""
    positions = [_positions(len(sequence)) for sequence in sequences]
    stem = [sequences[0][:-1]] if len(sequences[0]) > 1 else []
    # The first sequence goes last, so that its slots are as far as can be from its positions.
    batch = TreeBatch(subject, [*sequences[::-1], *stem])
    batch.slots[: len(sequences)] = batch.slots[: len(sequences)][::-1]
    error = _difference(_trace(batch, positions + [np.zeros(0, int)] * len(stem), extendable=True), plain)
    if stem:
        logits = batch.extend([len(sequences)], [int(sequences[0][-1])]).float().cpu()
        error = max(error, relative_error(logits, plain.logits[len(positions[0]) - 1][None]))
    return error


def _plain_trace(subject: Subject, sequences: Sequence[np.ndarray]) -> Trace:
    return _join([_trace(PlainBatch(subject, [each]), [_positions(len(each))]) for each in sequences])


def _choose_layout(subject: Subject, sequences: Sequence[np.ndarray]) -> tuple[Trace, float]:
    problem = ""
    for layout in list(subject.candidates):
        subject.candidates = [layout]
        try:
            trace = _plain_trace(subject, sequences)
            require_finite(trace.streams, "float32")
            error = mlp_error(subject, trace)
        except (TypeError, ValueError, RuntimeError, LookupError) as failure:
            if is_out_of_memory(failure):
                raise
            problem = first_line(failure)
            continue
        if error <= TOLERANCE["mlp"]:
            return trace, error
        problem = f"relative error {error:.2g}"
    raise _refusal(subject, f"resid_mid sent through the MLP does not give resid_post ({problem})")


def require_finite(streams: dict[Site, Tensor], dtype: str, where: str = "") -> None:
    for site, values in streams.items():
        if not values.isfinite().all():
            cure = "Try --dtype bfloat16 or float32." if dtype == "float16" else "Its weights may be damaged."
            raise ModelError(
                f"The model gives non-finite activations (NaN or infinity) in {dtype}, from {site.name} of "
                f"layer {site.layer}{where}. {cure}"
            )


def _refusal(subject: Subject, reason: str) -> ModelError:
    return ModelError(f"A self-check failed for this {subject.family} model: {reason}. It is not supported.")


def check_model(
    subject: Subject, readout: Readout | None, sequences: Sequence[np.ndarray]
) -> tuple[dict[str, float | None], bool]:
    """The measured errors, and whether prefixes can share their work. The longest sequence comes first."""
    errors: dict[str, float | None] = {}
    with in_float32(subject, SPARE_BYTES):
        plain, errors["mlp"] = _choose_layout(subject, sequences)
        if readout:
            errors["readout"] = error = readout_error(subject, readout, plain)
            if error > TOLERANCE["readout"]:
                raise _refusal(subject, f"the readout does not give its logits (relative error {error:.2g})")

        # A row is stored once for all prompts that start alike, which holds only if nothing looks ahead.
        early = _positions(len(sequences[0]))
        early = early[: (len(early) + 1) // 2]
        prefix = _trace(PlainBatch(subject, [sequences[0][: early[-1] + 1]]), [early])
        errors["causal"] = error = _difference(prefix, _join([plain], slice(len(early))))
        if error > TOLERANCE["causal"]:
            raise _refusal(subject, f"activations depend on later tokens (relative error {error:.2g})")

        errors["sharing"] = None
        if not subject.layout.packs:
            problem = "packing is not known to be right for this model"
        else:
            try:
                errors["sharing"] = error = sharing_error(subject, sequences, plain)
                problem = f"the sharing check failed (relative error {error:.2g})" * (
                    error > TOLERANCE["sharing"]
                )
            except (TypeError, ValueError, RuntimeError, LookupError, AttributeError) as failure:
                problem = f"the sharing check failed ({first_line(failure)})"
    if problem and not subject.is_toy:
        say(f"Using plain batches, since {problem}. The numbers are the same; it takes longer.")
    return errors, not problem
