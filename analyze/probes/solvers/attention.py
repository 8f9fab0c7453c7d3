"""Attention pooling: a query for each training set, learned together with a classifier that is then dropped."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import softmax

from ....schemas.sites import Site
from ....system.memory import require_memory
from ...common.outliers import outsized
from ...common.pooling import ATTENTION, Texts, attention_weights, pool_tokens, starts_of
from ..features import MEMORY_BYTES
from .fits import Training, View
from .ridge import safe_scale

STEPS, BATCH_TOKENS, BATCH_TEXTS = 150, 2048, (16, 256)
RATE = 0.1
"""Over the root of the width, so that a step moves a score as far in any model."""
DECAY, QUERY_DECAY = 0.1, 0.03
SHUNNED = -20.0
"""The logit of an outsized token. It would otherwise take all of the attention, and leave no gradient."""


def attended(texts: Texts, site: Site, seed: int, trainings: Sequence[Training]) -> list[View]:
    """All training sets share each batch, and each learns only from its own texts."""
    width, every = texts.run.width_of(site), np.arange(len(texts.sizes))
    cure = "Choose fewer with --sample, or use --pool mean or max."
    require_memory(
        8 * len(every) * width * len(trainings), f"Attention pooling of {len(every):,} texts", cure
    )
    held = texts.read(site, every) if 4 * texts.sizes.sum() * width <= MEMORY_BYTES else None
    within = Texts(texts.run, texts.tokens, starts_of(texts.sizes), texts.sizes)

    def read(lines: np.ndarray) -> np.ndarray:
        return texts.read(site, lines) if held is None else held[within.places(lines)]

    queries = _queries(read, texts.sizes, trainings, np.random.default_rng([seed, 8]))
    pooled = np.empty((len(trainings), len(every), width), np.float32)
    for lines in texts.blocks(width):
        values = read(lines)
        for own, query in zip(pooled, queries, strict=True):
            own[lines] = pool_tokens(values, texts.sizes[lines], ATTENTION, query)
    return [View(own, query=query) for own, query in zip(pooled, queries, strict=True)]


def _queries(
    read: Callable[[np.ndarray], np.ndarray],
    sizes: np.ndarray,
    trainings: Sequence[Training],
    rng: np.random.Generator,
) -> np.ndarray:
    """(trainings, width), for the raw values. Adam starts from the mean over the tokens."""
    count = min(int(np.clip(BATCH_TOKENS // sizes.mean(), *BATCH_TEXTS)), len(sizes))
    some = read(rng.permutation(len(sizes))[: 2 * count])
    usual = some[~(large := outsized(some))]
    mean, scale = usual.mean(0), safe_scale(usual.var(0), 1e-2 * np.square(usual).mean(0))
    shunned = (some[large].mean(0) - mean) / scale if large.any() else None

    masks, labels = (np.stack(each, 1) for each in zip(*trainings, strict=True))
    wanted = np.eye(labels.max() + 1, dtype=np.float32)[labels]
    # Each class counts the same, so that a rare one is worth attending to.
    shares = masks / np.maximum((wanted * ((wanted * masks[..., None]).sum(0))).sum(2), 1)
    shares = (shares * len(sizes) / count / wanted.shape[2]).astype(np.float32)
    # For each training set, the query and then each class's weights. The last line has the biases.
    weights, first, second = np.zeros((3, len(mean) + 1, len(trainings), 1 + wanted.shape[2]), np.float32)
    decays = np.array([QUERY_DECAY, *[DECAY] * wanted.shape[2]], np.float32)
    for step in range(1, STEPS + 1):
        _shun(weights[:-1, :, 0], shunned)
        lines = rng.choice(len(sizes), count, replace=False)
        values = (read(lines) - mean) / scale
        gradient = _gradient(values, sizes[lines], weights, wanted[lines], shares[lines])
        gradient[:-1] += decays * weights[:-1]
        first += 0.1 * (gradient - first)
        second += 0.01 * (np.square(gradient) - second)
        move = first / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.99**step)) + 1e-8)
        weights -= RATE * min(1, 2 - 2 * step / STEPS) / len(mean) ** 0.5 * move
    _shun(weights[:-1, :, 0], shunned)
    return weights[:-1, :, 0].T / scale


def _shun(queries: np.ndarray, token: np.ndarray | None) -> None:
    if token is not None:
        queries -= np.outer(token / (token @ token), np.maximum(token @ queries - SHUNNED, 0))


def _gradient(
    values: np.ndarray, sizes: np.ndarray, weights: np.ndarray, wanted: np.ndarray, shares: np.ndarray
) -> np.ndarray:
    """Of the cross-entropy with `wanted` (texts, trainings, classes), in which each text has its share."""
    products = (values @ weights[:-1].reshape(len(weights) - 1, -1)).reshape(len(values), *weights.shape[1:])
    attention, scores = attention_weights(products[..., :1], sizes), products[..., 1:]
    pooled = np.add.reduceat(attention * scores, starts_of(sizes))
    errors = (softmax(pooled + weights[-1, :, 1:], 2) - wanted) * shares[..., None]
    by_scores = attention * np.repeat(errors, sizes, axis=0)
    by_logits = (by_scores * (scores - np.repeat(pooled, sizes, axis=0))).sum(2, keepdims=True)
    slopes = np.concatenate([by_logits, by_scores], 2).reshape(len(values), -1)
    slopes[np.abs(slopes) < 1e-20] = 0
    by_biases = np.pad(errors.sum(0), ((0, 0), (1, 0)))
    return np.vstack([values.T @ slopes, by_biases.reshape(1, -1)]).reshape(weights.shape)
