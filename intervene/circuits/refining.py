"""Learning a mask of a given size, starting from the first estimate's ranking."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

WIDER, NARROWING = 3, 0.7
"""The mask starts so many times too large, and reaches its size after this share of the steps."""
RATE, HARDENING, LIMIT = 0.7, 1.04, 4
"""Each step moves a unit's logit by up to the rate, pushes it away from 0, and keeps it within the limit."""
MOMENTS = np.array([[0.7], [0.9]])
LOG_PRICES = (-30, 5)


def weights_of(logits: np.ndarray) -> np.ndarray:
    """A sigmoid that reaches 0 and 1."""
    return (1.2 * expit(logits) - 0.1).clip(0, 1)


def first_state(sizes: np.ndarray, count: int) -> np.ndarray:
    """(3, units): each one's logit, and Adam's two moments. `sizes` are those of the first estimate's scores."""
    logs = np.log(np.maximum(sizes, np.finfo(np.float32).tiny))
    last = np.sort(logs)[::-1][min(WIDER * count, len(sizes) - 1)]
    return np.stack([(2 * (logs - last)).clip(-LIMIT, LIMIT), 0 * logs, 0 * logs])


def next_state(
    state: np.ndarray, slopes: Callable[[np.ndarray], np.ndarray], step: int, steps: int, count: int
) -> np.ndarray:
    """One step of Adam on the loss plus a price for each unit. The price is that which leaves the mask its size."""
    gains = -slopes(weights_of(state[0])).astype(float)
    moments = MOMENTS * state[1:] + (1 - MOMENTS) * np.stack([gains, gains**2])
    mean, square = moments / (1 - MOMENTS ** (step + 1))
    size = count * WIDER ** max(1 - (step + 1) / (NARROWING * steps), 0)

    def moved(log_price: float) -> np.ndarray:
        price = np.exp(log_price)
        return (HARDENING * state[0] + RATE * (mean - price) / np.sqrt(square + price**2)).clip(-LIMIT, LIMIT)

    def excess(log_price: float) -> float:
        return weights_of(moved(log_price)).sum() - size

    low, high = LOG_PRICES
    log_price = (
        low if excess(low) <= 0 else high if excess(high) >= 0 else brentq(excess, low, high, xtol=0.01)
    )
    return np.vstack([moved(log_price), moments])  # type: ignore[arg-type]
