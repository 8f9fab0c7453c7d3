"""The rank of a target among all tokens, without computing most logits."""

import numpy as np
from scipy.special import logsumexp

from ...store.readout import Readout

LOGITS_AT_ONCE = 2**25
ROWS_AT_ONCE, TOKENS_AT_ONCE = 512, 1024
SEED_ROWS = 48
AXES = 64
ROUNDING = 1e-4
"""Far more than two float32 products can differ by."""
BEYOND = 0
"""The rank of a target that is outside the top k, or is not scored."""


def _best(logits: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """(n, sets): the logit of each set's best spelling, or -inf. `tokens` is (n, sets, spellings), padded with -1."""
    picked = np.take_along_axis(logits, tokens.reshape(len(tokens), -1), axis=1).reshape(tokens.shape)
    return np.where(tokens >= 0, picked, -np.inf)


def _above(logits: np.ndarray, spellings: np.ndarray, margin: np.ndarray | float = 0) -> np.ndarray:
    """(n, sets): how many other tokens reach each set's best spelling. A tie is no lead."""
    levels = spellings.max(2) + margin
    reaching = np.column_stack([(logits >= level[:, None]).sum(1, dtype=np.int32) for level in levels.T])
    return reaching - (spellings >= levels[..., None]).sum(2)


def blocks(lines: np.ndarray, n_tokens: int) -> list[np.ndarray]:
    step = max(1, LOGITS_AT_ONCE // n_tokens)
    return [lines[start : start + step] for start in range(0, len(lines), step)]


def _above_in(
    readout: Readout, normalised: np.ndarray, tokens: np.ndarray, among: np.ndarray, margin: float
) -> np.ndarray:
    """(n, sets): how many of some tokens reach each set's best spelling, by a share of the largest logit."""
    among = np.union1d(among, tokens[tokens >= 0])
    logits = readout.logits(normalised, among)
    spellings = _best(logits, np.where(tokens >= 0, np.searchsorted(among, tokens), -1))
    return _above(logits, spellings, margin * np.abs(logits).max(1, keepdims=True))


def _first_axes(rows: np.ndarray) -> np.ndarray:
    """(width, axes): orthonormal, and near the rows' first principal axes, by subspace iteration."""
    axes = rows[:: max(len(rows) // AXES, 1)][:AXES].T
    for _ in range(2):
        axes = np.linalg.qr(rows.T @ (rows @ axes))[0]
    return axes.astype(np.float32)


class Ceilings:
    """Upper bounds on every logit of some rows, at a small part of their cost.

    A row is its coordinates on the rows' first principal axes, plus a rest. By Cauchy-Schwarz, the rest adds
    to a logit at most its length times that of the token's own rest.
    """

    def __init__(self, readout: Readout, rows: np.ndarray) -> None:
        self.unembedding = unembedding = readout.tensors["unembedding"]
        self.bias = readout.tensors.get("bias", np.zeros(len(unembedding), np.float32))
        self.axes = _first_axes(rows[:: 1 + len(rows) // (8 * AXES)].astype(float))
        self.centre, squares = readout.moments  # what all tokens share moves no rank
        products = unembedding @ np.column_stack([self.axes, self.centre])
        along = products[:, :-1] - self.centre @ self.axes
        self.longest = np.sqrt(squares.max())
        rests = squares - 2 * products[:, -1] + self.centre @ self.centre - np.vecdot(along, along)
        rests = np.sqrt(np.maximum(rests, 0) + ROUNDING * (squares + self.centre @ self.centre))
        self.terms = np.column_stack([along, rests, self.bias, np.ones_like(rests)])

    def rivals(self, rows: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """(rows, vocabulary): whether a token could reach the best spelling of one of the row's sets."""
        distinct, places = np.unique(tokens, return_inverse=True)
        own = rows @ (self.unembedding[distinct] - self.centre).T + self.bias[distinct]
        levels = _best(own, np.where(tokens >= 0, places.reshape(tokens.shape), -1)).max(2)
        levels = levels.min(1, where=levels > -np.inf, initial=np.inf)
        levels -= ROUNDING * (np.linalg.norm(rows, axis=1) * self.longest + np.abs(levels))
        along = rows @ self.axes
        rests = np.linalg.norm(rows - along @ self.axes.T, axis=1)
        terms = np.column_stack([along, rests, np.ones_like(rests), -levels])
        out = np.empty((len(rows), len(self.terms)), bool)
        for at in range(0, len(self.terms), TOKENS_AT_ONCE):  # small enough to stay in the cache
            np.greater_equal(
                terms @ self.terms[at : at + TOKENS_AT_ONCE].T, 0, out=out[:, at : at + TOKENS_AT_ONCE]
            )
        return out


def target_ranks(
    readout: Readout, normalised: np.ndarray, tokens: np.ndarray, top_k: int | np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Ranks (n, sets) from 1, and the log-probability of all of each set's spellings if `top_k` is None.

    Each set may have its own `top_k`. A few rows get the whole vocabulary, and their top tokens make a short
    list. If k tokens of that list beat a target, it is provably outside the top k. Any other target is near
    the top, where `Ceilings` rules out most tokens.
    """
    ranks, logprobs = np.full(tokens.shape[:2], BEYOND), np.full(tokens.shape[:2], np.nan)
    todo = tokens.max(2) >= 0

    def left() -> np.ndarray:
        return np.flatnonzero(todo.any(1))

    def settle(lines: np.ndarray, above: np.ndarray) -> None:
        ranks[lines], todo[lines] = np.where(todo[lines], 1 + above, BEYOND), False

    def in_full(lines: np.ndarray) -> np.ndarray:
        logits = readout.logits(normalised[lines])
        spellings = _best(logits, tokens[lines])
        settle(lines, _above(logits, spellings))
        if top_k is None:
            found = np.logaddexp.reduce(spellings, axis=2) - logsumexp(logits, axis=1, keepdims=True)
            logprobs[lines] = np.where(tokens[lines].max(2) >= 0, found, np.nan)
        return logits

    if top_k is not None and len(left()) > 2 * SEED_ROWS and 4 * (k := np.max(top_k)) < readout.n_tokens:
        seeds = left()[np.linspace(0, len(left()) - 1, SEED_ROWS).astype(int)]
        short = np.unique(np.argpartition(in_full(seeds), -2 * k, axis=1)[:, -2 * k :])
        for lines in blocks(left(), len(short) + len(np.unique(tokens))):
            todo[lines] &= _above_in(readout, normalised[lines], tokens[lines], short, ROUNDING) < top_k
        if len(left()) > 4 * AXES and normalised.shape[1] >= 4 * AXES and readout.info.scale > 0:
            ceilings = Ceilings(readout, normalised[left()])
            for lines in np.array_split(left(), 1 + len(left()) // ROWS_AT_ONCE):
                wanted = np.where(todo[lines, :, None], tokens[lines], -1)
                rivals = ceilings.rivals(normalised[lines], wanted)
                few = np.array([np.count_nonzero(each) for each in rivals]) < readout.n_tokens / 32
                if few.mean() < 0.25:
                    break  # these rows vary in too many directions
                among = np.flatnonzero(rivals[few].any(0))
                settle(lines[few], _above_in(readout, normalised[lines[few]], wanted[few], among, 0))
    for lines in blocks(left(), readout.n_tokens):
        in_full(lines)
    ranks[ranks > (np.inf if top_k is None else top_k)] = BEYOND
    return ranks, logprobs


def ranks_and_leaders(
    readout: Readout, normalised: np.ndarray, tokens: np.ndarray, top_k: int | None, candidates: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`target_ranks`, and from the same search, each row's candidate that is alone on top of all tokens, or -1."""
    best = np.concatenate(
        [
            candidates[readout.logits(normalised[lines], candidates).argmax(1)]
            for lines in blocks(np.arange(len(normalised)), len(candidates))
        ]
    )
    sets = np.pad(tokens, ((0, 0), (0, 1), (0, 0)), constant_values=-1)
    sets[:, -1, 0] = best
    within = None if top_k is None else np.array([top_k] * tokens.shape[1] + [1])
    ranks, logprobs = target_ranks(readout, normalised, sets, within)
    return ranks[:, :-1], logprobs[:, :-1], np.where(ranks[:, -1] == 1, best, -1)


def leaders(readout: Readout, normalised: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    return ranks_and_leaders(readout, normalised, np.zeros((len(normalised), 0, 1), int), 1, candidates)[2]


def top_tokens(readout: Readout, normalised: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The k likeliest tokens of each row (n, k), best first, and their probabilities."""
    tokens, probabilities = [], []
    for lines in blocks(np.arange(len(normalised)), readout.n_tokens):
        logits = readout.logits(normalised[lines])
        best = np.argpartition(logits, -k, axis=1)[:, -k:]
        best = np.take_along_axis(best, np.argsort(-np.take_along_axis(logits, best, 1), axis=1), 1)
        tokens.append(best)
        probabilities.append(
            np.exp(np.take_along_axis(logits, best, 1) - logsumexp(logits, axis=1, keepdims=True))
        )
    return np.concatenate(tokens), np.concatenate(probabilities)
