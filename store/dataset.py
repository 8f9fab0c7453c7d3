"""A shuffled stream of some sites' vectors, for training a sparse autoencoder or a transcoder."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from ..schemas.sites import READABLE, Names, Numbers, parse_names, parse_numbers, sweep
from ..system.errors import InputError, require_at_least
from .runs import Run
from .stores import open_store


class ActivationDataset(IterableDataset[Any]):
    """Yields each sample once an epoch, whatever the number of DataLoader workers.

    For one site of one layer, a sample is its vector. For several, or with `tokens`, it is a dictionary: a vector
    under each name such as `mlp_out_8`, with the `token_id`, `example_id` and `position` that they all belong to.

    A text's first position is often tens of times larger than any other, and would decide a squared error.
    Leave it out with `where="position > 0"`.

    Parts are dealt to the workers in a seeded random order, and each worker shuffles through a buffer of
    `buffer_rows`, so it holds that and one part. With `distinct`, a prefix that examples share comes once.
    Call `set_epoch` before each epoch for a new order.
    """

    def __init__(
        self,
        run: Run,
        site: Names,
        layer: Numbers,
        *,
        at: Names | None = None,
        where: str | None = None,
        distinct: bool = False,
        buffer_rows: int = 65_536,
        seed: int = 0,
        tokens: bool = False,
    ) -> None:
        require_at_least(1, buffer_rows=buffer_rows)
        if not parse_names(site):
            raise InputError("Name a site, such as resid_post.")
        self.sites = sweep(
            site, parse_numbers(layer, "layer"), [name for name in READABLE if name != "pattern"]
        )
        self.buffer_rows, self.seed = buffer_rows, seed
        run.announce(self.sites)
        index = run.samples(at=at, where=where)
        self.group, rows = run.locate(index)
        lines = np.unique(rows, return_index=True)[1] if distinct else np.argsort(rows, kind="stable")
        self.rows, self.labelled = rows[lines], tokens or len(self.sites) > 1
        names = [
            name for name in ("token_id", "example_id", "position") if self.labelled and name in index.columns
        ]
        self.labels = {name: index[name].to_numpy()[lines] for name in names if not index[name].null_count()}
        self.epoch = torch.zeros((), dtype=torch.long).share_memory_()  # persistent workers see it too
        # A worker opens the run for itself, and never uses polars, whose threads do not survive a fork.
        self.place = run.store.location if run.store.root.fetch else run.store.root.root, run.name, run.id

    def __len__(self) -> int:
        return len(self.rows)

    def set_epoch(self, epoch: int) -> None:
        self.epoch.fill_(epoch)

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        place, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        run = open_store(self.place[0]).run(self.place[1])
        run.require_id(self.place[2])
        parts = list(run.parts(self.group, self.rows))
        order = np.random.default_rng([self.seed, int(self.epoch)]).permutation(len(parts))
        rng = np.random.default_rng([self.seed, int(self.epoch), place])
        buffer: list[Any] = []
        for part, lines in (parts[each] for each in order[place::workers]):
            rows, repeats = np.unique(self.rows[lines], return_inverse=True)
            values = [run.read_part(site, self.group, part, rows) for site in self.sites]
            shuffled, slots = rng.permutation(len(lines)), rng.integers(self.buffer_rows, size=len(lines))
            for each, slot in zip(shuffled, slots, strict=True):
                sample = self._sample([own[repeats[each]] for own in values], lines[each])
                if len(buffer) < self.buffer_rows:
                    buffer.append(sample)
                else:
                    yield buffer[slot]
                    buffer[slot] = sample
        for slot in rng.permutation(len(buffer)):
            yield buffer[slot]

    def _sample(self, vectors: list[np.ndarray], line: int) -> Any:
        tensors = {
            str(site): torch.from_numpy(each.copy()) for site, each in zip(self.sites, vectors, strict=True)
        }
        if not self.labelled:
            return tensors[str(self.sites[0])]
        return tensors | {name: int(values[line]) for name, values in self.labels.items()}
