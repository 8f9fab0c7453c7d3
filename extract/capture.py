"""Copying the stream out of a model as it runs."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..schemas.sites import Site
from .checks import require_finite
from .devices import dtype_name
from .hooks import Stop
from .subject import Subject


class Capture:
    """A visitor that fills `rows` (sites, slots, width) and `means` (sites, spans, width), on the host."""

    def __init__(
        self,
        subject: Subject,
        sites: Sequence[Site],
        slots: np.ndarray,
        spans: Sequence[np.ndarray],
        stop: bool,
    ) -> None:
        self.subject, self.stop = subject, stop
        self.arrays = {site: index for index, site in enumerate(sites)}
        self.layers = sorted({site.layer for site in sites})
        self.last = sites[-1]
        self.slots = torch.from_numpy(slots).to(subject.device)
        self.spans = [torch.from_numpy(span).to(subject.device) for span in spans]
        self.pinned = subject.device.type == "cuda"
        self.rows = torch.empty(
            len(sites), len(slots), subject.width, dtype=subject.dtype, pin_memory=self.pinned
        )
        self.means = torch.empty(len(sites), len(spans), subject.width, pin_memory=self.pinned)
        self.devices: set[torch.device] = set()

    def __call__(self, site: Site, stream: Tensor, _: Tensor | None) -> None:
        if (array := self.arrays.get(site)) is None:
            return
        self.devices.add(stream.device)
        if stream.is_cpu and stream.dtype == self.rows.dtype:
            torch.index_select(stream, 0, self.slots.cpu(), out=self.rows[array])
        else:
            self.rows[array].copy_(stream[self.slots.to(stream.device)], non_blocking=self.pinned)
        if self.spans:
            means = [stream[span.to(stream.device)].mean(0, dtype=torch.float32) for span in self.spans]
            self.means[array].copy_(torch.stack(means), non_blocking=self.pinned)
        if self.stop and site == self.last:
            raise Stop

    def finish(self, where: str) -> None:
        """Wait for the copies, and refuse values that are not finite."""
        for device in self.devices:
            if device.type == "cuda":
                torch.cuda.synchronize(device)
        for values in (self.rows, self.means):
            # Blocks only add to the stream, so what is not finite in any layer is not finite in the last.
            if not values[-1].isfinite().all():
                require_finite(
                    dict(zip(self.arrays, values, strict=True)), dtype_name(self.subject.dtype), where
                )
