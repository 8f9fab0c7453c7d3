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

from .lanes import LANES, at, larger, registers, same, shifted, with_sign

ROUNDER = 1.5 * 2**23
"""Adding it rounds a float32 to a whole number, which is then in the low bits."""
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
def _linear(weights: Any, start: int, inputs: Any, n_in: int, outputs: Any, n_out: int) -> None:
    for row in range(n_out):
        total = same(weights[start + n_out * n_in + row])
        for column in range(n_in):
            total += weights[start + row * n_in + column] * inputs[column]
        outputs[row] = total


@_inlined
def _linear_back(
    weights: Any, sums: Any, start: int, inputs: Any, n_in: int, slopes: Any, n_out: int, back: Any
) -> None:
    """It adds to the gradients of the weights in `sums`, and of the inputs in `back`."""
    for row in range(n_out):
        slope = slopes[row]
        sums[start + n_out * n_in + row] += slope
        for column in range(n_in):
            sums[start + row * n_in + column] += slope * inputs[column]
            back[column] += slope * weights[start + row * n_in + column]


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
    return n_weights + context * ((depth + 1) * (14 * width + 2) + 4 * width + 2)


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
    log2_scale, wide, triple = scale / math.log(2), 4 * w, 3 * w

    def gradient(weights: Any, batch: Any, depth: int, context: int, room: Any, found: Any) -> float:
        count, length, n_weights = len(batch), batch.shape[1] - 1, len(weights)
        embed, sums, loss = context * w, at(room, 0), 0.0
        head, kept = embed + 2 * w + depth * per_layer, n_weights
        back = kept + (depth + 1) * context * line
        given, scores = back + context * wide, at(room, back + context * (wide + 1))
        query, own, further, hidden = registers(w), registers(w), registers(w), registers(wide)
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
                    _linear(
                        weights, start, at(room, base + t * line), w, at(room, base + t * line + qkv), triple
                    )
                for t in range(0, length, 1 + (layer == depth - 1)):
                    here = base + t * line
                    token, top, total = at(room, here), same(-np.inf), same(0)
                    for d in range(w):
                        query[d], own[d] = token[qkv + d] * log2_scale, same(0)
                    for s in range(t + 1):
                        score = _dot(query, at(room, base + s * line + keys), same(-0.0), w)
                        scores[s], top = score, larger(top, score)
                    for s in range(t + 1):
                        weight, value = _exp2(scores[s] - top), at(room, base + s * line + values)
                        total += weight
                        for d in range(w):
                            own[d] += weight * value[d]
                    token[peak], token[share] = top, 1 / total
                    for d in range(w):
                        token[mixed + d] = own[d] * token[share]
                    _linear(weights, start + out, at(room, here + mixed), w, own, w)
                    for d in range(w):
                        token[mid + d] = token[d] + own[d]
                    _linear(weights, start + up, at(room, here + mid), w, hidden, wide)
                    for d in range(wide):
                        token[neurons + d], token[slopes + d] = _gelu(hidden[d])
                    _linear(weights, start + down, at(room, here + neurons), wide, own, w)
                    for d in range(w):
                        token[context * line + d] = token[mid + d] + own[d]

            # For each token, the gradient in the stream, and then in q, k and v.
            _clear(at(room, back), length * wide)
            for t in range(0, length, 2):
                final = at(room, kept + (depth * context + t) * line)
                _linear(weights, head, final, w, own, 1)
                scores[0] = own[0] - inputs[t + 1]
                errors = room[back + context * (wide + 1)]
                errors[used:] = 0
                for lane in range(used):
                    loss += errors[lane] ** 2
                _linear_back(weights, sums, head, final, w, scores, 1, at(room, back + t * wide))

            for layer in range(depth - 1, -1, -1):
                start, base = embed + 2 * w + layer * per_layer, kept + layer * context * line
                for t in range(0, length, 1 + (layer == depth - 1)):
                    here = base + t * line
                    token, stream = at(room, here), at(room, back + t * wide)
                    _clear(hidden, wide)
                    _linear_back(
                        weights, sums, start + down, at(room, here + neurons), wide, stream, w, hidden
                    )
                    for d in range(wide):
                        hidden[d] *= token[slopes + d]
                    _linear_back(weights, sums, start + up, at(room, here + mid), w, hidden, wide, stream)
                    _clear(further, w)
                    _linear_back(weights, sums, start + out, at(room, here + mixed), w, stream, w, further)
                    for d in range(w):
                        query[d], own[d], further[d] = (
                            token[qkv + d] * log2_scale,
                            same(0),
                            further[d] * token[share],
                        )
                    top, mean = token[peak], 0 - _dot(further, at(room, here + mixed), same(-0.0), w)
                    for s in range(t + 1):
                        key, into = at(room, base + s * line + keys), at(room, back + s * wide + keys)
                        weight = _exp2(_dot(query, key, same(-0.0), w) - top)
                        slope = weight * _dot(further, at(room, base + s * line + values), mean, w)
                        for d in range(w):
                            own[d] += slope * key[d]
                            into[d] += slope * query[d]
                            into[w + d] += weight * further[d]
                    for d in range(w):
                        stream[qkv + d] = own[d] * scale
                for t in range(length):
                    stream, of_inputs = at(room, back + t * wide), at(room, back + t * wide + qkv)
                    for d in range(w):
                        stream[keys + d] *= scale / log2_scale
                    _linear_back(
                        weights, sums, start, at(room, base + t * line), w, of_inputs, triple, stream
                    )
                    _clear(of_inputs, triple)

            for t in range(length):
                stream = at(room, back + t * wide)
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
