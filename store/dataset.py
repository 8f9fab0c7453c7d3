"""A shuffled stream of one site's vectors, for training a sparse autoencoder."""

from collections.abc import Iterator

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from ..schemas.sites import READABLE, Names, Site, require_site
from ..system.errors import require_at_least
from .runs import Run
from .stores import open_store


class ActivationDataset(IterableDataset[torch.Tensor]):
    """Yields each sample's vector once an epoch, whatever the number of DataLoader workers.

    Parts are dealt to the workers in a seeded random order, and each worker shuffles through a buffer of
    `buffer_rows`, so it holds that and one part. With `distinct`, a prefix that examples share comes once.
    Call `set_epoch` before each epoch for a new order.
    """

    def __init__(
        self,
        run: Run,
        site: str,
        layer: int,
        *,
        at: Names | None = None,
        where: str | None = None,
        distinct: bool = False,
        buffer_rows: int = 65_536,
        seed: int = 0,
    ) -> None:
        require_at_least(1, buffer_rows=buffer_rows)
        require_site(site, [name for name in READABLE if name != "pattern"])
        self.site, self.buffer_rows, self.seed = Site(site, layer), buffer_rows, seed
        run.announce([self.site])
        self.group, rows = run.locate(run.samples(at=at, where=where))
        self.rows = np.unique(rows) if distinct else np.sort(rows)
        self.epoch = torch.zeros((), dtype=torch.long).share_memory_()  # persistent workers see it too
        # A worker opens the run for itself, and never uses polars, whose threads do not survive a fork.
        self.place = run.store.location if run.store.root.fetch else run.store.root.root, run.name, run.id

    def __len__(self) -> int:
        return len(self.rows)

    def set_epoch(self, epoch: int) -> None:
        self.epoch.fill_(epoch)

    def __iter__(self) -> Iterator[torch.Tensor]:
        worker = get_worker_info()
        place, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        run = open_store(self.place[0]).run(self.place[1])
        run.require_id(self.place[2])
        parts = list(run.parts(self.group, self.rows))
        order = np.random.default_rng([self.seed, int(self.epoch)]).permutation(len(parts))
        rng = np.random.default_rng([self.seed, int(self.epoch), place])
        buffer: list[np.ndarray] = []
        for part, lines in (parts[each] for each in order[place::workers]):
            rows, repeats = np.unique(self.rows[lines], return_inverse=True)
            values = run.read_part(self.site, self.group, part, rows)
            for row, slot in zip(
                rng.permutation(repeats), rng.integers(self.buffer_rows, size=len(lines)), strict=True
            ):
                if len(buffer) < self.buffer_rows:
                    buffer.append(values[row].copy())
                else:
                    yield torch.from_numpy(buffer[slot])
                    buffer[slot] = values[row].copy()
        for slot in rng.permutation(len(buffer)):
            yield torch.from_numpy(buffer[slot])
