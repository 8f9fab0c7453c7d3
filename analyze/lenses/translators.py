"""The maths of the tuned lens: an affine map for a site, fitted so that the readout gives the model's own output.

A translator (width + 1, width) holds what is added to the identity, with the bias as its last row. Every sample is
first divided by its size. The final norm ignores that, and it keeps a huge first token from deciding the fit.
"""

from collections.abc import Iterable

import numpy as np

from ...store.readout import Readout

PENALTIES = (1e-6, 1e-3, 1e-1, 10.0)
"""Of least squares, toward the identity, as shares of each input's mean square."""
RATE, BIAS_RATE, DAMPING = 0.01, 0.1, 10


def translate(values: np.ndarray, translator: np.ndarray) -> np.ndarray:
    return values + values @ translator[:-1] + translator[-1]


def scaled(readout: Readout, values: np.ndarray) -> np.ndarray:
    """(n, width + 1): the values and a 1, over the size that the final norm would divide them by."""
    return np.hstack([values, np.ones((len(values), 1), np.float32)]) / readout.size(values)


class Moments:
    """The means of the products that least squares needs: of scaled inputs, and of what they lack of each aim."""

    def __init__(self, readout: Readout, blocks: Iterable[tuple[np.ndarray, np.ndarray]]) -> None:
        self.readout, width, n = readout, readout.width, 0
        self.gram, self.crosses = np.zeros((width + 1, width + 1)), np.zeros((2, width + 1, width))
        for values, finals in blocks:
            inputs = scaled(readout, values).astype(float)
            self.gram += inputs.T @ inputs
            self.crosses += inputs.T @ (self._aims(values, finals) - inputs[:, :-1])
            n += len(values)
        self.gram, self.crosses = self.gram / n, self.crosses / n

    def _aims(self, values: np.ndarray, finals: np.ndarray) -> np.ndarray:
        """The last layer's direction, which is all that the readout sees; and the last layer itself."""
        return np.stack([finals / self.readout.size(finals), finals / self.readout.size(values)])

    def penalised(self, penalty: float) -> np.ndarray:
        squares = np.diag(self.gram)
        return self.gram + penalty * np.diag(np.where(squares > 0, squares, 1))

    def least_squares(self, values: np.ndarray, finals: np.ndarray) -> list[np.ndarray]:
        """For each aim, the fit whose penalty does best on these other samples."""
        inputs, found = scaled(self.readout, values), []
        for cross, aim in zip(self.crosses, self._aims(values, finals), strict=True):
            fits = [
                np.linalg.solve(self.penalised(penalty), cross).astype(np.float32) for penalty in PENALTIES
            ]
            found.append(
                fits[np.argmin([np.square(inputs[:, :-1] + inputs @ fit - aim).sum() for fit in fits])]
            )
        return found


class Teacher:
    """The model's own distribution at some samples."""

    def __init__(self, readout: Readout, finals: np.ndarray) -> None:
        self.readout, logits = readout, readout(finals)
        self.probabilities, totals = _softmax(logits)
        self.negative_entropy = np.einsum("nv,nv->n", self.probabilities, logits, dtype=float) - totals

    def divergence(self, values: np.ndarray) -> np.ndarray:
        """(n,): KL(the model ‖ the readout of these values), in nats."""
        logits = self.readout(values)
        agreement = np.einsum("nv,nv->n", self.probabilities, logits, dtype=float) - _softmax(logits)[1]
        return np.maximum(self.negative_entropy - agreement, 0)

    def gradient(self, values: np.ndarray) -> np.ndarray:
        """(n, width): of each sample's `divergence`."""
        logits = self.readout(values)
        slopes = _softmax(logits)[0]
        slopes -= self.probabilities
        return self.readout.backward(values, logits, slopes)


def _softmax(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With the logarithm of its denominator."""
    top = logits.max(1, keepdims=True)
    # Far lower ones would give denormal numbers, which slow a product many times over.
    shares = np.maximum(logits - top, -60)
    totals = np.exp(shares, out=shares).sum(1, keepdims=True)
    shares /= totals
    return shares, (top.astype(float) + np.log(totals))[:, 0]


class Descent:
    """Gradient descent on the divergence, preconditioned on both sides, so that one rate suits any model.

    The inputs' side is the inverse of their moments. The outputs' is that of the gradients' moments, which are
    about the curvature times the divergence.
    """

    def __init__(self, start: np.ndarray, moments: Moments, teacher: Teacher, values: np.ndarray) -> None:
        self.readout, self.translator = teacher.readout, start.copy()
        self.before = np.linalg.inv(moments.penalised(1)).astype(np.float32)
        inputs = scaled(self.readout, values)
        outputs = inputs[:, :-1] + inputs @ start
        gradients = teacher.gradient(outputs).astype(float)
        spread = gradients.T @ gradients / len(gradients)
        spread += (DAMPING * np.diag(spread).mean() + 1e-12) * np.eye(len(spread))
        self.after = (teacher.divergence(outputs).mean() * np.linalg.inv(spread)).astype(np.float32)

    def step(self, teacher: Teacher, values: np.ndarray, share: float) -> None:
        """One step, of this `share` of the full rate."""
        inputs = scaled(self.readout, values)
        gradients = teacher.gradient(inputs[:, :-1] + inputs @ self.translator) @ self.after
        self.translator -= share * RATE / len(inputs) * (inputs @ self.before).T @ gradients
        self.translator[-1] -= (
            share * BIAS_RATE * (inputs[:, -1] @ gradients) / (inputs[:, -1] @ inputs[:, -1])
        )
