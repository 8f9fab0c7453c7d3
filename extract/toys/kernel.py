"""A toy transformer's loss and gradient, compiled for one width, with a sequence in each lane.

The weights are one vector, in the order of `ToyTransformer.parameters()`. Attention is computed again in the backward
pass, in base 2, and the last layer is computed only where there is a prediction.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import njit

from .lanes import LANES, at, larger, registers, same, shifted, unchecked, with_sign

ROUNDER = 1.5 * 2**23
"""Adding it rounds a float32 to a whole number, which is then in the low bits."""
TOKENS = 8
"""So many tokens' activations and gradients stay in the nearest cache."""
_inlined: Any = njit(inline="always", error_model="numpy")


@_inlined
def _exp2(x: Any) -> Any:
    """For x up to 0, within 3e-7 of its size. It stops at 2⁻⁶⁰, which keeps products clear of denormal numbers."""
    x = larger(-60, x)
    whole = x + ROUNDER
    f = x - (whole - ROUNDER)
    return shifted(
        ((((1.3276467e-3 * f + 9.6755412e-3) * f + 5.5507133e-2) * f + 0.24022120) * f + 0.69314697) * f
        + 1.0000001,
        whole,
    )


@_inlined
def _gelu(x: Any) -> Any:
    """With its slope. The normal's tail is formula 26.2.17 of Abramowitz and Stegun, which is within 8e-8."""
    density, t = 0.39894228 * _exp2(-0.72134752 * x * x), 1 / (1 + 0.2316419 * with_sign(x, 1))
    tail = (
        density
        * t
        * ((((1.330274429 * t - 1.821255978) * t + 1.781477937) * t - 0.356563782) * t + 0.319381530)
    )
    below = 0.5 + with_sign(0.5 - tail, x)
    return x * below, below + x * density


@_inlined
def _linear(weights: Any, start: int, inputs: Any, n_in: int, outputs: Any, n_out: int, tile: int) -> None:
    """A tile of rows is summed at once, so that no sum waits for its own last term."""
    totals = registers(tile)
    for first in range(0, n_out, tile):
        for d in range(tile):
            totals[d] = same(weights[start + n_out * n_in + first + d])
        for column in range(n_in):
            for d in range(tile):
                totals[d] += weights[start + (first + d) * n_in + column] * inputs[column]
        for d in range(tile):
            outputs[first + d] = totals[d]


@_inlined
def _to_inputs(weights: Any, start: int, slopes: Any, n_out: int, back: Any, n_in: int, tile: int) -> None:
    """It adds a linear map's gradient in its inputs to `back`."""
    totals = registers(tile)
    for first in range(0, n_in, tile):
        for d in range(tile):
            totals[d] = back[first + d]
        for row in range(n_out):
            for d in range(tile):
                totals[d] += slopes[row] * weights[start + row * n_in + first + d]
        for d in range(tile):
            back[first + d] = totals[d]


@_inlined
def _to_weights(
    sums: Any, start: int, slopes: Any, n_out: int, inputs: Any, n_in: int, tile: int, tokens: Any
) -> None:
    """It adds a linear map's gradient in its weights to `sums`, over `tokens`: their end and their step, in lines."""
    totals, bias, (end, step) = registers(tile), same(0), tokens
    for low in range(0, end, TOKENS * step):
        high = min(low + TOKENS * step, end)
        for row in range(n_out):
            for first in range(0, n_in, tile):
                bias = sums[start + n_out * n_in + row]
                for d in range(tile):
                    totals[d] = sums[start + row * n_in + first + d]
                for token in range(low, high, step):
                    bias += slopes[token + row]
                    for d in range(tile):
                        totals[d] += slopes[token + row] * inputs[token + first + d]
                for d in range(tile):
                    sums[start + row * n_in + first + d] = totals[d]
            sums[start + n_out * n_in + row] = bias


@_inlined
def _clear(values: Any, count: int) -> None:
    for place in range(count):
        values[place] = same(0)


@_inlined
def _dot(one: Any, other: Any, start: Any, width: int) -> Any:
    for each in range(width):
        start += one[each] * other[each]
    return start


def kept_size(depth: int, width: int, context: int, n_weights: int) -> int:
    """The lines of the array that `compiled` works in."""
    return n_weights + context * ((depth + 2) * (14 * width + 2) + 3)


@cache
def compiled(width: int) -> Callable[[np.ndarray, np.ndarray, int, int, np.ndarray, np.ndarray], float]:
    """From weights, sequences (batch, length), depth, context and room, it gives the loss and fills the gradient."""
    w, scale, line = width, width**-0.5, 14 * width + 2
    # What is kept of a token in a layer: its input, q k v, attention's output, its peak and the inverse of its sum,
    # the stream after it, and the neurons with their slopes.
    qkv, keys, values, mixed, peak, share, mid, neurons, slopes = (
        w,
        2 * w,
        3 * w,
        4 * w,
        5 * w,
        5 * w + 1,
        5 * w + 2,
        6 * w + 2,
        10 * w + 2,
    )
    # Where a layer's weights start, after those of q k v.
    out, up, down, per_layer = 3 * w * (w + 1), 4 * w * (w + 1), 8 * w * (w + 1), 12 * w * w + 9 * w
    log2_scale, wide, triple, double = scale / math.log(2), 4 * w, 3 * w, 2 * w

    def gradient(vector: Any, batch: Any, depth: int, context: int, room: Any, found: Any) -> float:
        count, length, n_weights = len(batch), batch.shape[1] - 1, len(vector)
        weights = unchecked(vector)
        embed, sums, loss = context * w, at(room, 0), 0.0
        head, kept = embed + 2 * w + depth * per_layer, n_weights
        back = kept + (depth + 1) * context * line
        given, scores = back + context * line, at(room, back + context * (line + 1))
        query, own, further, hidden = registers(w), registers(w), registers(w), registers(wide)
        queries, mixes, tops, totals = registers(double), registers(double), registers(2), registers(2)
        _clear(sums, n_weights)
        for first in range(0, count, LANES):
            used = min(LANES, count - first)
            room[given : given + length + 1] = 0
            for lane in range(used):
                for t in range(length + 1):
                    room[given + t, lane] = batch[first + lane, t]
            inputs = at(room, given)
            for t in range(length):
                token = at(room, kept + t * line)
                for d in range(w):
                    token[d] = weights[embed + d] * inputs[t] + (weights[embed + w + d] + weights[t * w + d])

            for layer in range(depth):
                start, base = embed + 2 * w + layer * per_layer, kept + layer * context * line
                for t in range(length):
                    here = base + t * line
                    _linear(weights, start, at(room, here), w, at(room, here + qkv), triple, w)
                step = 1 + (layer == depth - 1)
                for t in range(0, length, 2 * step):  # two queries share each reading of a key and a value
                    pair = t, min(t + step, length - 1)
                    for j in range(2):
                        tops[j], totals[j] = same(-np.inf), same(0)
                        for d in range(w):
                            queries[j * w + d] = at(room, base + pair[j] * line + qkv)[d] * log2_scale
                            mixes[j * w + d] = same(0)
                    for s in range(pair[1] + 1):
                        for j in range(2):
                            if j or s <= t:
                                score = same(-0.0)
                                for d in range(w):
                                    score += queries[j * w + d] * at(room, base + s * line + keys)[d]
                                scores[2 * s + j], tops[j] = score, larger(tops[j], score)
                    for s in range(pair[1] + 1):
                        for j in range(2):
                            if j or s <= t:
                                weight = _exp2(scores[2 * s + j] - tops[j])
                                totals[j] += weight
                                for d in range(w):
                                    mixes[j * w + d] += weight * at(room, base + s * line + values)[d]
                    for j in range(2):
                        token = at(room, base + pair[j] * line)
                        token[peak], token[share] = tops[j], 1 / totals[j]
                        for d in range(w):
                            token[mixed + d] = mixes[j * w + d] * token[share]
                for t in range(0, length, step):
                    here = base + t * line
                    token = at(room, here)
                    _linear(weights, start + out, at(room, here + mixed), w, own, w, w)
                    for d in range(w):
                        token[mid + d] = token[d] + own[d]
                    _linear(weights, start + up, at(room, here + mid), w, hidden, wide, w)
                    for d in range(wide):
                        token[neurons + d], token[slopes + d] = _gelu(hidden[d])
                    _linear(weights, start + down, at(room, here + neurons), wide, own, w, w)
                    for d in range(w):
                        token[context * line + d] = token[mid + d] + own[d]

            # For each token, the gradient in the stream, then in q, k and v, and then the prediction's error.
            every, predicting = (length * line, line), (length * line, 2 * line)
            for t in range(length):
                _clear(at(room, back + t * line), wide)
            for t in range(0, length, 2):
                _linear(weights, head, at(room, kept + (depth * context + t) * line), w, own, 1, 1)
                error = back + t * line + mixed
                at(room, error)[0] = own[0] - inputs[t + 1]
                room[error, used:] = 0
                for lane in range(used):
                    loss += room[error, lane] ** 2
                _to_inputs(weights, head, at(room, error), 1, at(room, back + t * line), w, w)
            _to_weights(
                sums,
                head,
                at(room, back + mixed),
                1,
                at(room, kept + depth * context * line),
                w,
                w,
                predicting,
            )

            for layer in range(depth - 1, -1, -1):
                start, base = embed + 2 * w + layer * per_layer, kept + layer * context * line
                step, tokens = (2, predicting) if layer == depth - 1 else (1, every)
                _to_weights(sums, start + down, at(room, back), w, at(room, base + neurons), wide, w, tokens)
                for t in range(0, length, step):
                    token, stream = at(room, base + t * line), at(room, back + t * line)
                    _clear(hidden, wide)
                    _to_inputs(weights, start + down, stream, w, hidden, wide, w)
                    for d in range(wide):
                        token[slopes + d] *= hidden[d]
                    _to_inputs(weights, start + up, at(room, base + t * line + slopes), wide, stream, w, w)
                _to_weights(
                    sums, start + up, at(room, base + slopes), wide, at(room, base + mid), w, w, tokens
                )
                _to_weights(sums, start + out, at(room, back), w, at(room, base + mixed), w, w, tokens)
                for t in range(0, length, step):
                    here = base + t * line
                    token, stream = at(room, here), at(room, back + t * line)
                    _clear(further, w)
                    _to_inputs(weights, start + out, stream, w, further, w, w)
                    for d in range(w):
                        query[d], own[d], further[d] = (
                            token[qkv + d] * log2_scale,
                            same(0),
                            further[d] * token[share],
                        )
                    top, mean = token[peak], 0 - _dot(further, at(room, here + mixed), same(-0.0), w)
                    for s in range(t + 1):
                        key, into = at(room, base + s * line + keys), at(room, back + s * line + keys)
                        weight = _exp2(_dot(query, key, same(-0.0), w) - top)
                        slope = weight * _dot(further, at(room, base + s * line + values), mean, w)
                        for d in range(w):
                            own[d] += slope * key[d]
                            into[d] += slope * query[d]
                            into[w + d] += weight * further[d]
                    for d in range(w):
                        stream[qkv + d] = own[d] * scale
                for t in range(length):
                    stream, of_inputs = at(room, back + t * line), at(room, back + t * line + qkv)
                    for d in range(w):
                        stream[keys + d] *= scale / log2_scale
                    _to_inputs(weights, start, of_inputs, triple, stream, w, w)
                _to_weights(sums, start, at(room, back + qkv), triple, at(room, base), w, w, every)
                for t in range(length):
                    _clear(at(room, back + t * line + qkv), triple)

            for t in range(length):
                stream = at(room, back + t * line)
                for d in range(w):
                    sums[t * w + d] += stream[d]
                    sums[embed + d] += stream[d] * inputs[t]
                    sums[embed + w + d] += stream[d]
        predictions = count * (length + 1) // 2
        for place in range(n_weights):
            total_of_lanes = 0.0
            for lane in range(LANES):
                total_of_lanes += room[place, lane]
            found[place] = 2 * total_of_lanes / predictions
        return loss / predictions

    return njit(gradient, cache=True, error_model="numpy")
