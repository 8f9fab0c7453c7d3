"""The top tokens of some samples at each site."""

from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from ...schemas.sites import Site
from ...store.runs import Run
from ...system.terminal import track
from ..common.samples import with_site
from .ranks import top_tokens
from .spellings import Spellings

Normalised = Callable[[Site, pl.DataFrame], np.ndarray]
"""For a site and some samples, what the unembedding is applied to."""


def grid_table(
    run: Run,
    index: pl.DataFrame,
    sites: list[Site],
    normalised: Normalised,
    top_k: int,
    labels: Sequence[str],
    first_token: bool,
) -> pl.DataFrame:
    """`lens_grid`. `input` is the prompt's own token, and `spells` names the `labels` whose value a token is."""
    spellings, k = Spellings(run.tokenizer, run.readout.n_tokens), min(top_k, run.readout.n_tokens)
    known = {name: spellings.of(run, index, name, first_token) for name in labels}
    samples = index.select("example_id", "position", "prompt", input="token")[
        np.repeat(range(index.height), k)
    ]
    frames = []
    for site in track(sites, f"Lens on {run.name}"):
        tokens, probabilities = top_tokens(run.readout, normalised(site, index), k)
        spells = [
            ", ".join(name for name, own in known.items() if token in own[line].tokens)
            for line, best in enumerate(tokens.tolist())
            for token in best
        ]
        frames.append(
            with_site(samples, site).with_columns(
                rank=np.tile(np.arange(1, k + 1), index.height),
                token_id=tokens.ravel(),
                token=pl.Series([spellings.texts[token] for token in tokens.ravel()]),
                probability=probabilities.ravel().astype(float),
                spells=pl.Series(spells),
            )
        )
    return pl.concat(frames, how="diagonal")
