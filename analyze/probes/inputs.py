"""What a probe is given at one place of a sweep: a site's values, pooled or not, and what has to be learned first."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from ...schemas.sites import Site, site_of
from ...store.runs import Run
from ...system.errors import InputError
from ...system.memory import require_memory
from ..common.pooling import ATTENTION, Texts
from .features import Features, site_features
from .solvers.attention import attended
from .solvers.fits import Learner
from .solvers.selection import best_dimensions


class Source(NamedTuple):
    """A site, and how a text's tokens are pooled there."""

    site: Site
    pool: str | None = None

    @classmethod
    def of(cls, line: dict[str, Any], pooled: bool) -> "Source":
        return cls(site_of(line), line["pool"] if pooled else None)

    def __str__(self) -> str:
        return f"{self.site}/{self.pool}" if self.pool else str(self.site)

    @property
    def columns(self) -> dict[str, Any]:
        return self.site.columns | ({"pool": self.pool} if self.pool else {})


class Input(NamedTuple):
    features: Features
    """With `learn`, these serve only for the p-value."""
    learn: Learner | None = None
    columns: np.ndarray | None = None
    """If `features` has only some of the site's dimensions, those."""


@dataclass(frozen=True)
class Reader:
    run: Run
    index: pl.DataFrame
    parts: Sequence[np.ndarray]
    """The lines of each slice."""
    texts: Texts | None = None

    def whole(self, source: Source, queries: Sequence[np.ndarray | None] = ()) -> Iterator[Features]:
        """For each slice, all of the site's dimensions. Attention takes a query for each."""
        if not (self.texts and source.pool):
            return site_features(self.run, source.site, self.index, list(self.parts))
        texts, pool = self.texts, source.pool
        return (
            Features.of(texts[lines].pooled(source.site, pool, query))
            for lines, query in zip(self.parts, queries or [None] * len(self.parts), strict=True)
        )

    def to_fit(self, source: Source, best_k: int | None, seed: int) -> Iterator[Input]:
        site, sparse = source.site, is_sparse(self.run, source.site)
        if self.texts and source.pool == ATTENTION:
            means = self.whole(Source(site, "mean"))
            for lines, features in zip(self.parts, means, strict=True):
                yield Input(features, partial(attended, self.texts[lines], site, seed))
            return
        found = (
            self._firing(source, bool(best_k)) if sparse else ((each, None) for each in self.whole(source))
        )
        for features, columns in found:
            yield Input(features, partial(best_dimensions, features, best_k) if best_k else None, columns)

    def _firing(self, source: Source, narrowed: bool) -> Iterator[tuple[Features, np.ndarray]]:
        """Without the features that fire in fewer than two samples, which no probe could both learn and use."""
        values = sparse_values(self.run, source, self.index, self.texts)
        for lines in self.parts:
            own = values[lines]
            if not len(columns := np.flatnonzero(np.bincount(own.indices, minlength=1) > 1)):
                raise InputError(f"No feature of {source.site} fires in more than one of these samples.")
            size = len(columns) * min(len(lines), len(columns))
            what = f"A probe of {len(columns):,} features in {len(lines):,} samples"
            require_memory((24 if narrowed else 128) * size, what, "Choose fewer with --best-k or --sample.")
            own = own[:, columns]
            yield (
                Features.computed(len(lines), len(columns), lambda span, own=own: own[span].toarray()),
                columns,
            )


def is_sparse(run: Run, site: Site) -> bool:
    return site.is_added and run.added_site(site.name).is_sparse


def autoencoders_of(run: Run, sites: Sequence[Site]) -> dict[str, str | None]:
    """For each added site, the digest of the weights that made it, if any did."""
    made = {site.name: run.added_site(site.name).about.autoencoder for site in sites if site.is_added}
    return {name: each and each.weights for name, each in made.items()}


def sparse_values(run: Run, source: Source, index: pl.DataFrame, texts: Texts | None) -> csr_array:
    if texts and source.pool:
        return texts.sparse(source.site, source.pool)
    added = run.added_site(source.site.name)
    return added.sparse(added.keys(index))
