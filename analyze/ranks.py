"""The rank of a target among all tokens, without computing most logits."""

import numpy as np
from scipy.special import logsumexp

from ..store.readout import Readout

LOGITS_AT_ONCE = 2**25
SEED_ROWS = 48
BEYOND = 0
"""The rank of a target that is outside the top k, or is not scored."""


def _best(logits: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """(n, sets): the logit of each set's best spelling, or -inf. `tokens` is (n, sets, spellings), padded with -1."""
    picked = np.take_along_axis(logits, tokens.reshape(len(tokens), -1), axis=1).reshape(tokens.shape)
    return np.where(tokens >= 0, picked, -np.inf)


def _above(logits: np.ndarray, levels: np.ndarray) -> np.ndarray:
    return np.array(
        [[np.count_nonzero(row > level) for level in each] for row, each in zip(logits, levels, strict=True)]
    )


def blocks(lines: np.ndarray, n_tokens: int) -> list[np.ndarray]:
    step = max(1, LOGITS_AT_ONCE // n_tokens)
    return [lines[start : start + step] for start in range(0, len(lines), step)]


def target_ranks(
    readout: Readout, normalised: np.ndarray, tokens: np.ndarray, top_k: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Ranks (n, sets) from 1, and the log-probability of all the first set's spellings if `top_k` is None.

    A few rows get the whole vocabulary, and their top tokens make a short list. If k tokens of that list
    beat a target, it is provably outside the top k. Only the other rows need the whole vocabulary.
    """
    n = len(normalised)
    ranks, logprobs = np.full(tokens.shape[:2], BEYOND), np.full(n, np.nan)
    scored = tokens.max(2) >= 0
    todo = scored.any(1)

    def in_full(lines: np.ndarray) -> np.ndarray:
        logits = readout.logits(normalised[lines])
        spellings = _best(logits, tokens[lines])
        ranks[lines] = 1 + _above(logits, spellings.max(2))
        if top_k is None:
            logprobs[lines] = np.logaddexp.reduce(spellings[:, 0], axis=1) - np.asarray(
                logsumexp(logits, axis=1)
            )
        todo[lines] = False
        return logits

    if top_k is not None and todo.sum() > 2 * SEED_ROWS and 4 * top_k < readout.n_tokens:
        seeds = np.flatnonzero(todo)[np.linspace(0, todo.sum() - 1, SEED_ROWS).astype(int)]
        leaders = np.argpartition(in_full(seeds), -2 * top_k, axis=1)[:, -2 * top_k :]
        short = np.union1d(leaders, tokens[tokens >= 0])
        places = np.where(tokens >= 0, np.searchsorted(short, tokens), -1)
        for lines in blocks(np.flatnonzero(todo), 4 * len(short)):
            logits = readout.logits(normalised[lines], short)
            margin = 1e-4 * np.abs(logits).max(1, keepdims=True)  # far more than two products can differ by
            beaten = (logits[:, None] > (_best(logits, places[lines]).max(2) + margin)[..., None]).sum(2)
            todo[lines] = (scored[lines] & (beaten < top_k)).any(1)
    for lines in blocks(np.flatnonzero(todo), readout.n_tokens):
        in_full(lines)
    ranks[~scored | (ranks > (top_k or np.inf))] = BEYOND
    return ranks, logprobs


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
