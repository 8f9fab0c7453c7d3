"""What can be read with no model, from the inputs up to each sample."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import polars as pl
from scipy import sparse

from ....schemas.kinds import NUMBERS, TEXT
from ....schemas.sites import Site
from ....store.runs import Run
from ...common.samples import input_spans
from ..features import Features, Lookup, site_features

WINDOW = 64
MAX_INPUT_TOKENS = 2**24
ENTRIES_AT_ONCE = 2**20
HELD_ENTRIES = 2**26
"""A matrix of the inputs with more entries is made again for each pass."""
MAX_INPUT_FEATURES = 2048
NEAR = 16
"""How many last tokens, and last numbers, have places of their own where they are coded densely."""
EMBEDDING_AXES = 32
EMBEDDING = Site("resid_pre", 0)
SAMPLED = 4096

Entries = tuple[np.ndarray, np.ndarray, np.ndarray]
"""For each entry of a sparse matrix: its line, the key of its column, and its value."""
Baselines = Iterator[tuple[str, Features]]


class Inputs:
    """The examples' inputs as one stream, and where each sample's start and end in it."""

    def __init__(self, run: Run, index: pl.DataFrame, seed: int) -> None:
        self.run, self.index, self.n, self.seed = run, index, index.height, seed
        texts, self.ends = input_spans(run, index)
        self.tokens, self.starts = texts.tokens, texts.starts
        self.stream = self.tokens[run.kind.input_column].to_numpy()
        self.n_random = int(np.clip(self.n // 4, 64, 1024))

    def back(self, span: slice, reach: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each input within reach of some samples: the sample's line, how far back it is, and its place."""
        line, offset = np.nonzero(np.arange(reach) <= (self.ends - self.starts)[span, None])
        return line, offset, self.ends[span][line] - offset

    def matrix(
        self, entries: Callable[[slice], Entries], reach: int, rng: np.random.Generator
    ) -> tuple[int, Callable[[slice], sparse.csr_array]]:
        """A column for each key, or if there are too many, for each hash of one."""
        step, seen, count = max(ENTRIES_AT_ONCE // reach, 1), pl.Series(dtype=pl.Int64), 0
        spans = [slice(start, start + step) for start in range(0, self.n, step)]
        for _, keys, _ in map(entries, spans):
            seen, count = seen.append(pl.Series(keys, dtype=pl.Int64)).unique(), count + len(keys)
        known, columns = seen.sort().to_numpy(), np.arange(len(seen))
        if len(known) > MAX_INPUT_FEATURES:
            columns = rng.integers(MAX_INPUT_FEATURES, size=len(known))
        width = int(columns.max()) + 1

        def block(span: slice) -> sparse.csr_array:
            line, keys, value = entries(span)
            places = np.array([line, columns[np.searchsorted(known, keys)]], np.int32)
            return sparse.csr_array((value.astype(np.float32), places), shape=(len(self.ends[span]), width))

        if count > HELD_ENTRIES:
            return width, block
        whole: Any = sparse.vstack([block(span) for span in spans], format="csr")
        return width, whole.__getitem__

    def through_relus(self, parts: list[Callable[[slice], np.ndarray]], rng: np.random.Generator) -> Features:
        """Random ReLU features of some sets of columns, to which each set adds as much variance."""
        step = max(self.n // SAMPLED, 1)
        mixings, bias = [], rng.standard_normal(self.n_random, np.float32)
        for part in parts:
            some = part(slice(0, self.n, step))
            spread = np.sqrt(some.var(0).sum() * len(parts))
            mixing = rng.standard_normal((some.shape[1], self.n_random), np.float32)
            mixings.append(mixing / spread if spread > 1e-6 else 0 * mixing)
            bias -= some.mean(0) @ mixings[-1]
        together = np.vstack(mixings)

        def block(span: slice) -> np.ndarray:
            mixed = np.hstack([part(span) for part in parts]) @ together
            return np.maximum(np.add(mixed, bias, out=mixed), 0, out=mixed)

        return Features.computed(self.n, self.n_random, block)


def _number_entries(line: np.ndarray, offset: np.ndarray, position: np.ndarray, seen: np.ndarray) -> Entries:
    """A number enters as itself, by its distance from the mark."""
    return line, offset, seen


def _token_entries(line: np.ndarray, offset: np.ndarray, position: np.ndarray, seen: np.ndarray) -> Entries:
    """A token is named three ways: by its distance from the mark, by its position, and by itself alone."""
    token, near, early = seen << 32, offset < WINDOW, position < WINDOW
    keys = np.concatenate([(token + 2 * offset + 1)[near], (token + 2 * position + 2)[early], token])
    return np.concatenate([line[near], line[early], line]), keys, np.ones(len(keys))


CODINGS = {TEXT: (_token_entries, MAX_INPUT_TOKENS), NUMBERS: (_number_entries, 0)}
"""How inputs become entries, and how many inputs in all can count from beyond the window."""


def _plain_inputs(inputs: Inputs) -> Baselines:
    """Every earlier token counts, unless there are so many samples that only the nearest can."""
    coding, most = CODINGS[inputs.run.kind]
    reach = min(max(WINDOW, most // inputs.n), int((inputs.ends - inputs.starts).max()) + 1)

    def entries(span: slice) -> Entries:
        line, offset, place = inputs.back(span, reach)
        return coding(line, offset, place - inputs.starts[span][line], inputs.stream[place])

    width, block = inputs.matrix(entries, reach, rng := np.random.default_rng([inputs.seed, 2]))
    mixing = rng.standard_normal((width, inputs.n_random), np.float32) / np.float32(np.sqrt(reach))
    bias = rng.standard_normal(inputs.n_random, np.float32) / 4
    yield "inputs", Features.computed(inputs.n, width, lambda span: block(span).toarray())
    yield (
        "random features of inputs",
        Features.computed(inputs.n, inputs.n_random, lambda span: np.maximum(block(span) @ mixing + bias, 0)),
    )


def _current_token(inputs: Inputs) -> Baselines:
    """A column for each of the commonest tokens. One that occurs once could only be memorised."""
    tokens, counts = np.unique(current := inputs.stream[inputs.ends], return_counts=True)
    common = tokens[np.argsort(-counts, kind="stable")[: min((counts > 1).sum(), MAX_INPUT_FEATURES)]]
    if len(tokens) > 1 and len(common):
        rows = np.full(tokens.max() + 1, len(common))
        rows[common] = np.arange(len(common))
        table = np.eye(len(common) + 1, len(common), dtype=np.float32)
        yield "current token", Lookup.into(table, rows[current])


def _numbers_so_far(tokens: pl.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """For each token, the whole number that ends with it, or NaN; and whether it goes on from the token before."""
    digits = pl.col("token").str.extract(r"^\s*([0-9]{1,15})$")
    follows = digits.is_not_null() & digits.shift().is_not_null() & (pl.col("position") > 0)
    table = tokens.select(digits=digits, joined=follows & ~pl.col("token").str.contains(r"^\s"))
    joined, values = table["joined"].to_numpy(), table["digits"].cast(pl.Float64).to_numpy(writable=True)
    shifts, depth = (
        10.0 ** table["digits"].str.len_chars().fill_null(0).to_numpy(),
        np.zeros(len(values), int),
    )
    depth[joined] = (np.arange(len(values)) - np.maximum.accumulate(np.arange(len(values)) * ~joined))[joined]
    for level in range(1, min(depth.max(), 15) + 1):
        places = np.flatnonzero(depth == level)
        values[places] += values[places - 1] * shifts[places]
    return values, joined


def _numbers_by_size(inputs: Inputs) -> Baselines:
    """The last numbers as themselves, and the other tokens by their distance, with a number as one token."""
    values, joined = _numbers_so_far(inputs.tokens)
    is_number, word, unfinished = ~np.isnan(values), np.cumsum(~joined), np.append(joined[1:], False)

    def words(span: slice) -> tuple[np.ndarray, np.ndarray]:
        line, offset, place = inputs.back(span, WINDOW)
        whole = (offset == 0) | ~unfinished[place]
        return line[whole], place[whole]

    sizes = np.zeros((inputs.n, NEAR))
    for start in range(0, inputs.n, step := ENTRIES_AT_ONCE // WINDOW):
        line, place = words(slice(start, start + step))
        line, place = line[is_number[place]], place[is_number[place]]
        nth = np.arange(len(line)) - np.searchsorted(line, line)
        sizes[start + line[nth < NEAR], nth[nth < NEAR]] = values[place[nth < NEAR]]
    sizes = sizes[:, sizes.min(0) < sizes.max(0)]
    if not sizes.size:
        return
    standard = ((sizes - sizes.mean(0)) / sizes.std(0)).astype(np.float32)

    def entries(span: slice) -> Entries:
        line, place = words(span)
        distance = word[inputs.ends[span]][line] - word[place]
        keys = (np.where(is_number[place], -1, inputs.stream[place]) << 32) + distance
        return line[distance < NEAR], keys[distance < NEAR], np.ones((distance < NEAR).sum())

    _, others = inputs.matrix(entries, WINDOW, rng := np.random.default_rng([inputs.seed, 5]))
    relus = inputs.through_relus([standard.__getitem__, lambda span: others(span).toarray()], rng)
    yield "numbers by size", relus.beside(standard)


def _embeddings(inputs: Inputs) -> Baselines:
    """The sample's own embedding; and random features of those that the run stores, of the tokens up to it."""
    run, rng = inputs.run, np.random.default_rng([inputs.seed, 6])
    if not run.has(EMBEDDING):
        return
    stored = inputs.tokens.drop_nulls("row_id")
    distinct = stored.unique("token_id", keep="first", maintain_order=True).sort("token_id")
    table = run.array_rows(EMBEDDING, distinct["row_id"].to_numpy()) if distinct.height > 1 else None
    lines_of, current = np.full(inputs.stream.max() + 1, -1), inputs.stream[inputs.ends]
    lines_of[distinct["token_id"].to_numpy()] = np.arange(distinct.height)
    if inputs.index["position"].null_count() or len(np.unique(current)) > 1:
        own = next(site_features(run, EMBEDDING, inputs.index, [np.arange(inputs.n)]))
        rows = lines_of[current]
        # It is its token's alone, unless the model adds positions to it or the sample is a mean.
        if table is not None and all((values == table[rows[lines]]).all() for lines, values in own.blocks()):
            own = Lookup.into(table, rows)
        yield "embedding", own

    if table is None:
        return
    mean = table.mean(0)
    axes = np.linalg.svd(table[:: 1 + len(table) // 1024] - mean, full_matrices=False)[2][:EMBEDDING_AXES]
    coded = np.vstack([table @ axes.T - mean @ axes.T, np.zeros((1, len(axes)), np.float32)])
    coded /= max(np.abs(coded).max(), np.finfo(np.float32).tiny)
    longest = int((inputs.ends - inputs.starts).max()) + 1

    def window(reach: int, span: slice) -> np.ndarray:
        line, offset, place = inputs.back(span, reach)
        tokens = np.full((len(inputs.ends[span]), reach), -1)
        tokens[line, offset] = lines_of[inputs.stream[place]]
        return coded[tokens]

    parts = [
        lambda span: window(1, span)[:, 0],
        lambda span: window(min(NEAR, longest), span).reshape(len(inputs.ends[span]), -1),
        lambda span: window(min(WINDOW, longest), span).sum(1),
    ]
    yield "random features of embeddings", inputs.through_relus(parts, rng)


BASELINES = {TEXT: (_plain_inputs, _current_token, _numbers_by_size, _embeddings), NUMBERS: (_plain_inputs,)}


def knows_embeddings(run: Run) -> bool:
    """Without them, a baseline cannot tell that a word is like others that it has seen."""
    return not run.kind.has_tokenizer or (run.has(EMBEDDING) and "all" in run.manifest.settings.at)


def baselines(run: Run, index: pl.DataFrame, seed: int) -> Baselines:
    """Each kind of baseline that these samples can have, by its name."""
    inputs = Inputs(run, index, seed)
    for make in BASELINES[run.kind]:
        yield from make(inputs)
