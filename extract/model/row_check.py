"""Whether a model gives the rows that a run has stored."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...schemas.manifest import Manifest
from ...schemas.sites import Site, stored_sites
from ...system.terminal import caution
from ..engine.passes import Engine, Read
from .adapters import Adapter
from .precision import users_hooks
from .readouts import copy_readout
from .self_checks import IN_FLOAT32, abilities_of, check_model

TOLERANCE = {"float32": 1e-3, "float16": 0.01, "bfloat16": 0.05}
USUAL_EXAMPLES = 3
MOST_EXAMPLES = 256
CHECKED_TOKENS = 64


class StoredRows(NamedTuple):
    """What a run holds of one site, at some positions of one example."""

    sequence: np.ndarray
    positions: np.ndarray
    values: np.ndarray


def engine_for(adapter: Adapter, manifest: Manifest, sequence: np.ndarray, alterable: bool) -> Engine:
    """The run's own self-checks hold, unless it has too few.

    For a run with no signature, they also show that nothing has been put between blocks, or after the last.
    """
    checks = manifest.checks
    if not manifest.signature:
        readout = copy_readout(adapter) if alterable and not manifest.signature else None
        checks = check_model(adapter, readout, [sequence[:CHECKED_TOKENS]])
    abilities = abilities_of(checks)
    return Engine(adapter, replace(abilities, packs=abilities.packs and manifest.shared))


class RowCheck:
    """An unedited pass, against the stored rows of the deepest site of `layers`.

    A few examples are enough, unless the model has other hooks than it had. Those may act on one token or
    position only, so then the examples cover every token and length.
    """

    def __init__(self, engine: Engine, manifest: Manifest, layers: Sequence[int]) -> None:
        sites = stored_sites(layers, manifest.settings.sites)
        self.engine, self.manifest = engine, manifest
        self.site = max(sites, key=lambda site: (site.name != "pattern", site.order))
        self.has_rows = bool(manifest.layout.n_rows) and self.site.name != "pattern"
        """A run of only means, or only patterns, has none."""
        self.new_hooks = users_hooks(engine.adapter.model) != (
            manifest.signature.hooks if manifest.signature else []
        )
        self.examples: list[StoredRows] = []
        self._rounded: list[tuple[StoredRows, Tensor]] = []
        """In a 16-bit run, rows of each example that float32 also computes, and what the run's dtype gives."""
        self._long: dict[int, Tensor] = {}
        """And what it gives for the long examples, for which float32 would need twice the run's memory."""
        self._seen: set[float] = set()
        self._longest = 0

    @property
    def is_full(self) -> bool:
        return len(self.examples) >= (MOST_EXAMPLES if self.new_hooks else USUAL_EXAMPLES)

    def wants(self, sequence: np.ndarray) -> bool:
        if self.is_full or not self.new_hooks:
            return not self.is_full
        return len(sequence) > self._longest or not self._seen.issuperset(sequence.tolist())

    def add(self, rows: StoredRows) -> None:
        """Call it while the model is in the run's dtype, since how far that lies from float32 is measured."""
        self.examples.append(rows)
        self._seen.update(rows.sequence.tolist())
        self._longest = max(self._longest, len(rows.sequence))
        if self.engine.adapter.dtype == torch.float32:
            return
        if rows.positions.max() >= IN_FLOAT32:
            self._long[len(self.examples) - 1] = self._compute(rows)
            rows = rows._replace(positions=np.arange(IN_FLOAT32))
        self._rounded.append((rows, self._compute(rows)))

    def problem(self, alterable: bool) -> str | None:
        """Call it while the model computes in float32."""
        if self.examples and (mismatch := self._mismatch()):
            return mismatch
        manifest = self.manifest
        reaches_output = self.examples and self.site == Site("resid_post", manifest.model.n_layers - 1)
        if manifest.signature or reaches_output or not alterable:
            return None
        gap = "the run is of format 1, and holds no tokens' rows of the last layer to check the model against"
        if self.new_hooks and manifest.model.origin != "memory":
            return f"has hooks, and {gap}"
        caution(f"A change to the model since it was extracted may go unseen: {gap}.")
        return None

    def _mismatch(self) -> str | None:
        wide = list(map(self._compute, [rows for rows, _ in self._rounded] or self.examples))
        found = torch.cat([self._long.get(number, each) for number, each in enumerate(wide)])
        errors = _errors(found, torch.from_numpy(np.concatenate([each.values for each in self.examples])))
        allowed = TOLERANCE[self.manifest.settings.dtype]
        if not self._rounded:
            noise = max(self.manifest.checks.get(name) or 0 for name in ("causal", "sharing"))
            error, allowed = float(errors.max()), max(allowed, 10 * noise)
        else:
            # One rounding can send a token to another expert, so the largest error counts only under suspicion.
            summary = torch.max if self.new_hooks else torch.median
            noise = float(summary(_errors(torch.cat(wide), torch.cat([own for _, own in self._rounded]))))
            error, allowed = float(summary(errors)), min(max(allowed, 4 * noise), 1)
        if error <= allowed:
            return None
        return (
            f"gives other activations, unedited, than those stored ({self.site.name} of layer "
            f"{self.site.layer} is off by {error:.2g} of its length, where rounding explains {allowed:.2g})"
        )

    def _compute(self, rows: StoredRows) -> Tensor:
        batch = self.engine.batch([rows.sequence[: rows.positions.max() + 1]])
        return self.engine.run(batch, [Read(self.site, rows.positions)])[0].cpu().float()


def _errors(found: Tensor, expected: Tensor) -> Tensor:
    lengths = expected.norm(dim=-1)
    return ((found - expected).norm(dim=-1) / (lengths + 1e-2 * lengths.median() + 1e-12)).nan_to_num(
        nan=1e30
    )
