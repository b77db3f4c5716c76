"""Weighs candidates by how well their out-of-fold logits explain the noisy labels.

The label is modelled as a draw from softmax(sum of weight x logits), replaced with some chance by
a random one. That likelihood ranks candidates with far less variance than accuracy on noisy
labels does. Fitting it also calibrates the logits, which clipping distorts.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy import optimize, special

# Keeps weights finite on separable data, and spreads them over candidates that do equally well.
_RIDGE = 0.1
# Where the data cannot tell an unsure model from wrong labels, this leans towards wrong labels.
_SHARPNESS = 1.0
# Random labels fall evenly on the classes, unless the data says otherwise.
_EVENNESS = 2.0
_MOST_VALUES = 2**19


@dataclasses.dataclass(frozen=True)
class Blend:
    """How much each candidate counts.

    Attributes:
      weights: One per candidate, never negative.
      shares: The weights as parts of the whole, by how much each makes the logits vary.
      offset: Added to the score of the second of two classes.
      replaced: By class, the chance that a label is replaced by that class.
      loss: The mean negative log-likelihood of the given labels.
    """

    weights: np.ndarray
    shares: np.ndarray
    offset: float
    replaced: np.ndarray
    loss: float

    def logits(self, outputs: Sequence[np.ndarray]) -> np.ndarray:
        return combine(outputs, self.weights, self.offset)


def centred(outputs: np.ndarray) -> np.ndarray:
    """Centred logits with one column per class; a lone score becomes two."""
    if outputs.shape[-1] == 1:
        return np.concatenate([-outputs, outputs], -1) / 2
    return outputs - outputs.mean(-1, keepdims=True)


def combine(outputs: Sequence[np.ndarray], weights: np.ndarray, offset: float) -> np.ndarray:
    total = np.zeros(outputs[0].shape)
    for weight, output in zip(weights, outputs, strict=True):
        total += weight * output.astype(np.float64)
    return centred(total + offset)


def fit(outputs: Sequence[np.ndarray], labels: np.ndarray, balanced: bool) -> Blend:
    """The most likely blend. If `balanced`, every class counts the same, as in BER and AUC."""
    count = min(len(labels), max(4096, _MOST_VALUES // outputs[0].shape[1]))
    rows = np.linspace(0, len(labels) - 1, count).astype(int)
    stack, labels = np.stack([centred(output[rows]) for output in outputs]), labels[rows]
    spread = np.maximum(stack.std((1, 2)), 1e-6)
    stack, classes = (stack / spread[:, None, None]).astype(np.float64), stack.shape[-1]
    sizes = np.bincount(labels)
    emphasis = count / (sizes[labels] * np.count_nonzero(sizes)) if balanced else np.ones(count)
    direction = np.array([-0.5, 0.5]) if classes == 2 else np.zeros(classes)
    given = np.arange(count), labels

    size = len(outputs)

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        weights, offset, chance, tilt = (
            point[:size],
            point[size],
            point[size + 1],
            point[size + 2 :],
        )
        p = special.softmax(np.tensordot(weights, stack, 1) + offset * direction, axis=1)
        own, landing = p[given], special.softmax(tilt)
        likelihood = (1 - chance) * own + chance * landing[labels]
        scale = emphasis / likelihood
        pull = scale * (1 - chance) * own
        slopes = p * pull[:, None]
        slopes[given] -= pull
        landed = np.bincount(labels, scale, classes) * chance * landing
        gradient = np.concatenate(
            [
                np.tensordot(stack, slopes, 2) + _RIDGE * weights - _SHARPNESS / weights.sum(),
                [slopes.sum(0) @ direction + _RIDGE * offset, scale @ (own - landing[labels])],
                landing * landed.sum() - landed + _EVENNESS * tilt,
            ]
        )
        return (-emphasis @ np.log(likelihood) + penalty(point)) / count, gradient / count

    def penalty(point: np.ndarray) -> float:
        shrunk, tilt = point[: size + 1], point[size + 2 :]
        squares = _RIDGE * shrunk @ shrunk + _EVENNESS * tilt @ tilt
        return squares / 2 - _SHARPNESS * np.log(point[:size].sum())

    start = [3 / size] * size + [0, 0.3] + [0] * classes
    bounds = [(1e-6, None)] * size + [(None, None), (1e-4, 0.99)] + [(None, None)] * classes
    best = optimize.minimize(
        objective, start, jac=True, bounds=bounds, method="L-BFGS-B", options={"ftol": 1e-7}
    )
    weights, chance = best.x[:size], best.x[size + 1]
    weights = np.where(weights > 0.01 * weights.sum(), weights, 0)  # Not worth storing or running.
    parts = weights * np.maximum(stack.std(1).mean(1), 1e-9)
    return Blend(
        weights=weights / spread,
        shares=parts / parts.sum(),
        offset=float(best.x[size]),
        replaced=chance * special.softmax(best.x[size + 2 :]),
        loss=float(best.fun - penalty(best.x) / count),
    )
