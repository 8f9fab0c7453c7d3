"""A signature of what a model computes. Hooks, an adapter's scale and patched code change no weight."""

import itertools
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...schemas.manifest import Signature
from ...schemas.sites import Site
from ...system.errors import ModelError
from ..engine.edits import SiteEdit
from ..engine.passes import OUTPUT, Abilities, Engine, Read
from .adapters import Adapter
from .precision import in_float32, users_hooks

FIXED_LENGTH = 16
OWN_LENGTH = 48
MIN_TOLERANCE = 1e-4
NUDGE = 1 + 2**-22
"""Scaling the embeddings by this changes nothing but how every later sum is rounded."""


def make_signature(
    adapter: Adapter, prompt: np.ndarray, context: int | None, end_tokens: Iterable[int]
) -> Signature:
    """From some fixed inputs, and from the start of one of the run's own."""
    sequences = [adapter.fixed_inputs(FIXED_LENGTH)[:context], prompt[:OWN_LENGTH]]
    with in_float32(adapter.model):
        values, again = _sketch(adapter, sequences, (1, NUDGE))
    return Signature(
        inputs=[each.tolist() for each in sequences],
        values=values.round(7).tolist(),
        tolerance=max(MIN_TOLERANCE, 10 * float(np.abs(values - again).max())),
        hooks=users_hooks(adapter.model),
        end_tokens=sorted(end_tokens),
    )


def same_signature(adapter: Adapter, signature: Signature) -> bool:
    """Call it while the model computes in float32."""
    if not all(len(each) <= OWN_LENGTH and adapter.can_take(np.array(each)) for each in signature.inputs):
        return False
    (values,) = _sketch(
        adapter, [np.array(each, adapter.kind.input_dtype) for each in signature.inputs], (1,)
    )
    return signature.matches(signature.model_copy(update={"values": values.tolist()}))


def _sketch(adapter: Adapter, sequences: Sequence[np.ndarray], scales: Sequence[float]) -> np.ndarray:
    """For each scale of the embeddings, the last layer's stream and the output, summed up by `_summarise`."""
    engine, last = Engine(adapter, Abilities()), Site("resid_post", len(adapter.blocks) - 1)
    cases = list(itertools.product(scales, sequences))
    edits = [
        SiteEdit(Site("resid_pre", 0), index, range(len(sequence)), partial(torch.mul, other=scale))
        for index, (scale, sequence) in enumerate(cases)
    ]
    batch = engine.batch([sequence for _, sequence in cases], edits)
    slots = np.concatenate(batch.slots)
    found = engine.run(batch, [Read(last, slots), Read(OUTPUT, slots)], edits)
    return np.hstack([list(map(_summarise, values.cpu().chunk(len(scales)))) for values in found])


def _summarise(values_nd: Tensor) -> np.ndarray:
    """A number of about 1 for each position, and one for the size of all."""
    values = values_nd.double().nan_to_num(0, 0, 0).numpy()
    lengths = np.linalg.norm(values, axis=1)
    usual = np.median(lengths) + 1e-6
    direction = np.random.RandomState(0).standard_normal(values.shape[1])  # NumPy never changes this stream
    return np.append(values @ direction / np.hypot(lengths, usual), np.log(usual))


def require_wide_weights(adapter: Adapter) -> None:
    """An 8-bit float layer applies its scales only while its weights are 8-bit."""
    if adapter.has_fp8_weights:
        raise ModelError(
            "The model has FP8 weights, which lose their scales in the float32 that edits and heads are "
            "computed in. Name its checkpoint, and midstream loads it dequantised."
        )
