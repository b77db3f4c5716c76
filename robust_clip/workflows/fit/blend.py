"""Weighs candidates by how well their out-of-fold logits explain the noisy labels.

The label is modelled as a draw from softmax(sum of weight x logits), replaced with some chance by
a uniform one. That likelihood ranks candidates with far less variance than accuracy on noisy
labels does. Fitting it also calibrates the logits, which clipping distorts.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy import optimize, special

# Keeps weights finite on separable data, and spreads them over candidates that do equally well.
_RIDGE = 0.2
_MOST_VALUES = 2**19


@dataclasses.dataclass(frozen=True)
class Blend:
    """How much each candidate counts.

    Attributes:
      weights: One per candidate, never negative.
      shares: The weights as parts of the whole, with each candidate's logits at unit spread.
      offset: Added to the score of the second of two classes.
      noise_rate: The chance that a label was moved to another class.
      loss: The mean negative log-likelihood of the given labels.
    """

    weights: np.ndarray
    shares: np.ndarray
    offset: float
    noise_rate: float
    loss: float

    def logits(self, outputs: Sequence[np.ndarray]) -> np.ndarray:
        return combine(outputs, self.weights, self.offset)


def per_class(outputs: np.ndarray) -> np.ndarray:
    """Centred logits with one column per class; a lone score becomes two."""
    if outputs.shape[-1] == 1:
        return np.concatenate([-outputs, outputs], -1) / 2
    return outputs - outputs.mean(-1, keepdims=True)


def combine(outputs: Sequence[np.ndarray], weights: np.ndarray, offset: float) -> np.ndarray:
    total = np.zeros(outputs[0].shape)
    for weight, output in zip(weights, outputs, strict=True):
        total += weight * output.astype(np.float64)
    return per_class(total + offset)


def fit(outputs: Sequence[np.ndarray], labels: np.ndarray, balanced: bool) -> Blend:
    """The most likely blend. If `balanced`, every class counts the same, as in BER and AUC."""
    count = min(len(labels), max(4096, _MOST_VALUES // outputs[0].shape[1]))
    rows = np.linspace(0, len(labels) - 1, count).astype(int)
    stack, labels = np.stack([per_class(output[rows]) for output in outputs]), labels[rows]
    spread = np.maximum(stack.std((1, 2)), 1e-6)
    stack, classes = (stack / spread[:, None, None]).astype(np.float64), stack.shape[-1]
    sizes = np.bincount(labels)
    emphasis = count / (sizes[labels] * np.count_nonzero(sizes)) if balanced else np.ones(count)
    direction = np.array([-0.5, 0.5]) if classes == 2 else np.zeros(classes)
    given = np.arange(count), labels

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        weights, offset, uniform = point[:-2], point[-2], point[-1]
        p = special.softmax(np.tensordot(weights, stack, 1) + offset * direction, axis=1)
        own = p[given]
        likelihood = (1 - uniform) * own + uniform / classes
        pull = emphasis * (1 - uniform) * own / likelihood
        slopes = p * pull[:, None]
        slopes[given] -= pull
        by_uniform = -emphasis @ ((1 / classes - own) / likelihood)
        gradient = [*np.tensordot(stack, slopes, 2), slopes.sum(0) @ direction, by_uniform]
        shrunk = np.append(point[:-1], 0)
        value = -emphasis @ np.log(likelihood) + _RIDGE * shrunk @ shrunk / 2
        return value / count, (np.array(gradient) + _RIDGE * shrunk) / count

    start = [2 / len(outputs)] * len(outputs) + [0, 0.3]
    bounds = [(0, None)] * len(outputs) + [(None, None), (1e-4, 0.99)]
    best = optimize.minimize(
        objective, start, jac=True, bounds=bounds, method="L-BFGS-B", options={"ftol": 1e-7}
    )
    weights = best.x[:-2]
    weights = np.where(weights > 0.01 * weights.sum(), weights, 0)  # Not worth storing or running.
    return Blend(
        weights=weights / spread,
        shares=weights / max(weights.sum(), 1e-12),
        offset=float(best.x[-2]),
        noise_rate=float(best.x[-1] * (classes - 1) / classes),
        loss=float(best.fun - _RIDGE * best.x[:-1] @ best.x[:-1] / (2 * count)),
    )
