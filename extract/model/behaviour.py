"""Knowing a model by what it computes. Hooks, an adapter's scale and patched code change no weight."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...schemas.manifest import Manifest, Signature
from ...schemas.sites import Site
from ...system.errors import ModelError
from ..engine.edits import SiteEdit
from ..engine.passes import OUTPUT, Abilities, Engine, Read
from .adapters import Adapter
from .precision import in_float32
from .self_checks import SPARE_BYTES

FIXED_LENGTH = 16
OWN_LENGTH = 48
MIN_TOLERANCE = 1e-4
NUDGE = 1 + 2**-22
"""Scaling the embeddings by this changes nothing but how every later sum is rounded."""
ROW_TOLERANCE = {"float32": 1e-3, "float16": 0.01, "bfloat16": 0.05}


def make_signature(adapter: Adapter, prompt: np.ndarray, context: int | None) -> Signature:
    """From some fixed inputs, and from the start of one of the run's own."""
    sequences = [adapter.fixed_inputs(FIXED_LENGTH)[:context], prompt[:OWN_LENGTH]]
    with in_float32(adapter, SPARE_BYTES):
        values, again = _sketch(adapter, sequences), _sketch(adapter, sequences, NUDGE)
    return Signature(
        inputs=[each.tolist() for each in sequences],
        values=values.round(7).tolist(),
        tolerance=max(MIN_TOLERANCE, 10 * float(np.abs(values - again).max())),
    )


def same_signature(adapter: Adapter, signature: Signature) -> bool:
    """Call it while the model computes in float32."""
    if not all(len(each) <= OWN_LENGTH and adapter.can_take(np.array(each)) for each in signature.inputs):
        return False
    values = _sketch(adapter, [np.array(each, adapter.kind.input_dtype) for each in signature.inputs])
    return signature.matches(signature.model_copy(update={"values": values.tolist()}))


def _sketch(adapter: Adapter, sequences: Sequence[np.ndarray], nudge: float = 1.0) -> np.ndarray:
    """The last layer's stream and the output, each as a number for each position and one for its size."""
    engine, last = Engine(adapter, Abilities()), Site("resid_post", len(adapter.blocks) - 1)
    edits = [
        SiteEdit(Site("resid_pre", 0), index, range(len(each)), lambda values: values * nudge)
        for index, each in enumerate(sequences)
    ]
    batch = engine.batch(sequences, edits)
    slots, found = np.concatenate(batch.slots), []
    for values in engine.run(batch, [Read(last, slots), Read(OUTPUT, slots)], edits):
        values = values.cpu().double().nan_to_num(0, 0, 0).numpy()
        lengths = np.linalg.norm(values, axis=1)
        usual = np.median(lengths) + 1e-6
        direction = np.random.RandomState(0).standard_normal(
            values.shape[1]
        )  # NumPy never changes this stream
        found += [values @ direction / np.hypot(lengths, usual), [np.log(usual)]]
    return np.concatenate(found)


def require_wide_weights(adapter: Adapter) -> None:
    """An 8-bit float layer applies its scales only while its weights are 8-bit."""
    if any(
        weight.is_floating_point() and weight.element_size() == 1 for weight in adapter.model.parameters()
    ):
        raise ModelError(
            "The model has FP8 weights, which lose their scales in the float32 that edits are computed in. "
            "Extract and edit a checkpoint that is not quantised."
        )


class StoredRows(NamedTuple):
    """What a run holds of one site, at some positions of some sequences."""

    site: Site
    sequences: list[np.ndarray]
    positions: list[np.ndarray]
    values: np.ndarray


class RowCheck:
    """Whether an unedited pass in float32 gives stored rows.

    Make it while the model is in the run's dtype. How far 16 bits lie from float32 differs from model to
    model, so that is measured, and four times as much is allowed.
    """

    def __init__(self, engine: Engine, stored: StoredRows) -> None:
        self.engine, self.stored = engine, stored
        self.rounded = None if engine.adapter.dtype == torch.float32 else self._compute()

    def problem(self, manifest: Manifest) -> str | None:
        """Call it while the model computes in float32."""
        found, stored = self._compute(), torch.from_numpy(self.stored.values)
        allowed = ROW_TOLERANCE[manifest.settings.dtype]
        if self.rounded is None:
            noise = max(manifest.checks.get(name) or 0 for name in ("causal", "sharing"))
            error, allowed = float(_errors(found, stored).max()), max(allowed, 10 * noise)
        else:  # one rounding can send a token to another expert, so the largest error says little
            noise = float(_errors(found, self.rounded).median())
            error, allowed = float(_errors(found, stored).median()), min(max(allowed, 4 * noise), 1)
        if error <= allowed:
            return None
        site = self.stored.site
        return (
            f"gives other activations, unedited and in float32, than those stored ({site.name} of layer "
            f"{site.layer} is off by {error:.2g} of its length, where rounding explains {allowed:.2g})"
        )

    def _compute(self) -> Tensor:
        found = []
        for sequence, positions in zip(self.stored.sequences, self.stored.positions, strict=True):
            batch = self.engine.batch([sequence[: positions.max() + 1]])
            found += self.engine.run(batch, [Read(self.stored.site, batch.slots[0][positions])])
        return torch.cat(found).float().cpu()


def _errors(found: Tensor, expected: Tensor) -> Tensor:
    lengths = expected.norm(dim=-1)
    return ((found - expected).norm(dim=-1) / (lengths + 1e-2 * lengths.median() + 1e-12)).nan_to_num(
        nan=1e30
    )
