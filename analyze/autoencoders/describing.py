"""Each feature's density, its top examples in context, and the tokens that it promotes."""

from collections.abc import Iterator

import numpy as np
import polars as pl
import torch
from scipy.sparse import csr_array

from ...schemas.sites import SITES, Names, is_every_token
from ...schemas.vocabulary import spell_out
from ...store.added_sites import AddedSite
from ...store.runs import KEY, Run
from ...store.selecting import stored_tokens
from ...system.errors import InputError, MidstreamError
from ...system.terminal import progress, track
from ..common.contexts import in_context
from ..common.outliers import OUTSIZED
from ..common.pooling import PLACE
from ..common.result import Computed
from .encoding import autoencoder_of, made_by

AT_ONCE, PROMOTED, LOGITS_AT_ONCE = 2**14, 10, 2**24


class Tally:
    """Of tokens that come in the order of their rows."""

    def __init__(self, width: int, top: int) -> None:
        self.top, self.tokens, self.last_row = top, 0, -1
        self.counts, self.sums, self.floors = np.zeros((3, width))
        self.best = pl.DataFrame(
            schema={"feature": pl.Int64, "activation": pl.Float32} | dict.fromkeys(KEY, pl.Int64)
        )

    def add(self, rows: pl.DataFrame, values: csr_array) -> None:
        """A row counts for all its `tokens`, and is an example once."""
        line, width = np.repeat(np.arange(rows.height), np.diff(values.indptr)), len(self.counts)
        weights = rows["tokens"].to_numpy()[line]
        self.counts += np.bincount(values.indices, weights, width)
        self.sums += np.bincount(values.indices, weights * values.data, width)
        self.tokens += int(rows["tokens"].sum())
        high = (np.abs(values.data) > self.floors[values.indices]) & (
            rows["row_id"].to_numpy() > self.last_row
        )[line]
        self.last_row = rows["row_id"][-1]
        new = pl.DataFrame({"feature": values.indices[high], "activation": values.data[high]}).hstack(
            rows[KEY][line[high]]
        )
        both = pl.concat([self.best, new], how="vertical_relaxed")
        both = both.sort("feature", pl.col("activation").abs(), descending=[False, True], maintain_order=True)
        self.best = both.filter(pl.int_range(pl.len()).over("feature") < self.top)
        last = self.best.filter(pl.int_range(pl.len()).over("feature") == self.top - 1)
        self.floors[last["feature"].to_numpy()] = last["activation"].abs().to_numpy()


def describe(run: Run, added: AddedSite, at: Names | None, where: str | None, top: int) -> Computed:
    about, tally, left_out = made_by(added), Tally(added.width, top), 0
    with progress(f"Describing {added.name}", added.about.count) as advance:
        for rows in _rows(run, at, where):
            large = added.outsized(rows["row_id"].to_numpy())
            left_out += int(rows["tokens"].filter(large).sum())
            if (usual := rows.filter(~large)).height:
                tally.add(usual, added.sparse(usual["row_id"].to_numpy()))
            advance(rows.height)
    if not tally.tokens:
        raise InputError(
            f"No token of {run.name!r} is left to describe the features on. See --at and --where."
        )
    site, notes = pl.lit(added.name).alias("site"), list(about.notes)
    examples = tally.best.with_columns(rank=pl.int_range(1, pl.len() + 1).over("feature"))
    examples = in_context(run, examples.select(site, "feature", "rank", *KEY, "activation"))
    results = pl.DataFrame(
        {"feature": np.arange(added.width), "count": tally.counts.astype(np.int64), "sum": tally.sums}
    )
    peaks = examples.filter(rank=1).select("feature", max="activation")
    results = results.join(peaks, on="feature", how="left", maintain_order="left").select(
        site,
        "feature",
        "count",
        density=pl.col("count") / tally.tokens,
        mean=(pl.col("sum") / pl.col("count")).fill_nan(None),
        max="max",
    )
    tables = {"feature_results": results, "feature_examples": examples}
    if left_out:
        notes.append(
            f"These figures and examples leave out {left_out:,} of {left_out + tally.tokens:,} tokens as over "
            f"{OUTSIZED} times the usual length, which first tokens and full stops can be."
        )
    if about.writes[0] in SITES and run.kind.has_tokenizer:
        try:
            run.require_readout()
            tables["feature_tokens"] = _promoted(run, added, np.flatnonzero(tally.counts)).select(
                site, pl.all()
            )
        except MidstreamError as error:
            notes.append(f"The tokens that features promote are left out. {error.message}")
    lacking = about.writes[0] in SITES and run.kind.has_tokenizer and "feature_tokens" not in tables
    summary = about.model_dump(exclude={"notes"}) | {"tokens": tally.tokens, "provisional": lacking}
    return Computed(tables, summary, notes)


def _rows(run: Run, at: Names | None, where: str | None) -> Iterator[pl.DataFrame]:
    """Some rows at a time, in order: each with its first token, and how many it has."""
    if is_every_token(at):
        batches = stored_tokens(run, where, PLACE, "row_id, example_id")
    else:
        batches = [run.samples(at=at, where=where).select(PLACE).unique().sort("row_id", "example_id")]
    for batch in batches:
        if run.spared.sites:
            batch = batch.filter(run.unruined("activations", batch["row_id"].to_numpy(), True))
        rows = batch.group_by("row_id", maintain_order=True).agg(
            pl.first(*KEY).cast(pl.Int64), tokens=pl.len()
        )
        yield from rows.iter_slices(AT_ONCE)


def _promoted(run: Run, added: AddedSite, features: np.ndarray) -> pl.DataFrame:
    """The logits that a unit of each feature adds directly, above their mean, before the final norm's scale."""
    readout, decoder = run.readout, autoencoder_of(run, added).tensors["decoder"]
    tokens = np.arange(min(readout.n_tokens, run.tokenizer.get_vocab_size()))
    directions = torch.from_numpy(readout.token_directions(tokens))
    directions -= directions.mean(0)
    blocks = torch.from_numpy(features).split(max(LOGITS_AT_ONCE // len(tokens), 1))
    count = min(PROMOTED, len(tokens))
    found = [
        (decoder[each] @ directions.T).topk(count)
        for each in track(blocks, "Finding the tokens that they promote")
    ]
    logits, ids = (torch.cat(each).ravel().numpy() for each in zip(*found, strict=True))
    distinct, places = np.unique(ids, return_inverse=True)
    texts = pl.Series([spell_out(run.tokenizer, [each])[0] for each in distinct.tolist()], dtype=pl.String)
    ranks = np.tile(np.arange(1, count + 1), len(features))
    return pl.DataFrame(
        {
            "feature": np.repeat(features, count),
            "rank": ranks,
            "token_id": ids,
            "token": texts[places],
            "logit": logits,
        }
    )
