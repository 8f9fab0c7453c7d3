"""Copying the stream out of a model as it runs."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from ...schemas.sites import Site
from ..model.devices import dtype_name
from ..model.readouts import as_numpy
from ..model.self_checks import require_finite
from .hooks import Stop

Sink = Callable[[str, Site, np.ndarray], None]
"""Takes the next lines of an array: its group (`activations` or `means`), its site, and the values."""


class Capture(threading.local):
    """A visitor that hands on each site as soon as it exists, so that no batch is ever held whole.

    One serves all threads, since torch's hooks cannot safely come and go while a model runs.
    """

    def __init__(self, sites: Sequence[Site]) -> None:
        self.sites, self.last = set(sites), sites[-1]
        self.layers = sorted({site.layer for site in sites})
        self.sink: Sink | None = None

    @contextmanager
    def taking(
        self, slots: np.ndarray, spans: Sequence[np.ndarray], sink: Sink, *, stop: bool, where: str
    ) -> Iterator[None]:
        """For this thread's next batch, give `sink` the rows at `slots` and the mean over each of `spans`."""
        self.slots, self.spans = torch.from_numpy(slots), [torch.from_numpy(span) for span in spans]
        self.sink, self.stop, self.where = sink, stop, where
        try:
            yield
        finally:
            self.sink = None

    def __call__(self, site: Site, stream: Tensor, _: Tensor | None) -> None:
        if not self.sink or site not in self.sites:
            return
        found = {}
        if len(self.slots):
            found["activations"] = stream.index_select(0, self.slots.to(stream.device))
        if self.spans:
            found["means"] = torch.stack([stream[span].mean(0, dtype=torch.float32) for span in self.spans])
        for group, values in found.items():
            if not values.sum(dtype=torch.float32).isfinite():  # far quicker than a test of each value
                require_finite({site: values}, dtype_name(stream.dtype), self.where)
            self.sink(group, site, as_numpy(values))
        if self.stop and site == self.last:
            raise Stop
