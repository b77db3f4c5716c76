"""Weighs candidates by how well their out-of-fold logits explain the noisy labels.

The label is modelled as a draw from softmax(sum of weight x logits), replaced with some chance by
a random one. That likelihood ranks candidates with far less variance than accuracy on noisy
labels does. Fitting it also calibrates the logits, which clipping distorts.

Unlike judge.py, it has the same few parameters of noise whatever the logits, so that the
likelihoods of different candidates can be compared.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy import optimize, special

from robust_clip.audit.arrays import BLOCK_VALUES, EPSILON, TINY, TOLERANCE

# Keeps weights finite on separable data, and spreads them over candidates that do equally well.
_RIDGE = 0.1
# Where the data cannot tell an unsure model from wrong labels, this leans towards wrong labels.
_SHARPNESS = 1.0
# Random labels fall evenly on the classes, unless the data says otherwise.
_EVENNESS = 2.0
# A candidate with less of the total weight is not worth storing or running.
_LEAST_SHARE = 0.01
# Of more classes than twice this, a row has its likeliest, and as many that stand for the rest.
_LIKELIEST = 16
# A class with fewer rows than this is not learnt, and is not judged.
LEAST_ROWS = 5
# Enough rows to fix a few parameters. With few classes, more are taken, up to a block's values.
_ENOUGH_ROWS = 8192
# The chance of a slip stays this far from 0 and 1, so that every label is possible.
LEAST_CHANCE = 1e-4
# Where the offset and that chance are in the `point` of a blend of one candidate.
OFFSET, CHANCE = 1, 2


@dataclasses.dataclass(frozen=True)
class Blend:
    """How much each candidate counts.

    Attributes:
      weights: One per candidate, never negative.
      shares: The weights as parts of the whole, by how much each makes the logits vary.
      offset: Added to the score of the second of two classes.
      replaced: By class, the chance that a label is replaced by that class.
      loss: The mean negative log-likelihood of the given labels.
      point: The optimiser's own form of all that, from which a search can go on.
    """

    weights: np.ndarray
    shares: np.ndarray
    offset: float
    replaced: np.ndarray
    loss: float
    point: np.ndarray

    def logits(self, outputs: Sequence[np.ndarray]) -> np.ndarray:
        total = np.zeros(outputs[0].shape)
        for weight, output in zip(self.weights, outputs, strict=True):
            if weight:
                total += weight * output.astype(np.float64)
        return centred(total + self.offset)


def centred(outputs: np.ndarray) -> np.ndarray:
    """Centred logits with one column per class; a lone score becomes two."""
    if outputs.shape[-1] == 1:
        return np.concatenate([-outputs, outputs], -1) / 2
    return outputs - outputs.mean(-1, keepdims=True)


def fit(
    outputs: Sequence[np.ndarray], labels: np.ndarray, emphasis: np.ndarray | None = None
) -> Blend:
    """The most likely blend. `emphasis` is how much each row counts."""
    return Likelihood(outputs, labels, emphasis).best()


def sample(size: int, classes: int) -> np.ndarray:
    """As many evenly spaced rows as a likelihood needs."""
    count = min(size, max(_ENOUGH_ROWS, BLOCK_VALUES // classes))
    return np.linspace(0, size - 1, count).astype(int)


def spread(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The deviation of [..., rows, classes]. A tiny class is far below, and is left out."""
    common = np.bincount(labels, minlength=logits.shape[-1]) >= LEAST_ROWS
    logits = centred(logits[..., common]) if 1 < common.sum() < len(common) else logits
    return np.maximum(logits.std((-2, -1)), EPSILON)


class Likelihood:
    """Of the given labels, and of the true ones in the rows where `truth` is not negative."""

    def __init__(
        self,
        outputs: Sequence[np.ndarray],
        labels: np.ndarray,
        emphasis: np.ndarray | None = None,
        truth: np.ndarray | None = None,
    ) -> None:
        rows = sample(len(labels), outputs[0].shape[1])
        stack, self.labels = np.stack([centred(output[rows]) for output in outputs]), labels[rows]
        self.spread, self.classes = spread(stack, self.labels), stack.shape[-1]
        self.variation = np.maximum(stack.std(1).mean(1) / self.spread, EPSILON**2)
        stack /= self.spread[:, None, None]
        self.emphasis = np.ones(len(rows)) if emphasis is None else emphasis[rows]
        # Random labels cannot be falling evenly on a class that has next to none.
        sizes = np.bincount(self.labels, minlength=self.classes)
        rare = sizes < min(LEAST_ROWS, sizes.mean() / 4)
        self.usual = np.where(rare, np.log(sizes / sizes.mean() + EPSILON), 0)
        self.known = np.zeros(len(rows), bool) if truth is None else truth[rows] >= 0
        target = self.labels if truth is None else np.where(self.known, truth[rows], self.labels)
        self.same, self.bias = target == self.labels, np.zeros(1)
        if self.classes > 2 * _LIKELIEST:
            stack, self.bias = _fewer_classes(stack, target)
            target = np.zeros_like(target)
        self.stack, self.target = stack.astype(np.float64), (np.arange(len(rows)), target)
        self.direction = centred(np.ones(1)) if self.classes == 2 else np.zeros(stack.shape[-1])

    def best(self, held: dict[int, float] | None = None, near: Blend | None = None) -> Blend:
        """The most likely blend, with any `held` entries of its `point` fixed.

        The point is the weights, the offset, the chance of a random label, and where those fall.
        """
        size, count = len(self.stack), len(self.labels)
        start = np.array([3 / size] * size + [0, 0.3] + [0] * self.classes)
        start = start if near is None else near.point
        bounds = np.tile([-np.inf, np.inf], (len(start), 1))
        bounds[:size, 0], bounds[size + 1] = EPSILON, (LEAST_CHANCE, 1 - LEAST_CHANCE)
        for index, value in (held or {}).items():
            bounds[index] = value
        options = {"ftol": 1e-7 if size > 1 else 1e-9}
        for _ in range(4):  # One poor step can stop L-BFGS-B on a slope, and a fresh start goes on.
            point = optimize.minimize(
                self._objective, start, jac=True, bounds=bounds, method="L-BFGS-B", options=options
            )
            start = point.x
            if np.abs(np.clip(start - point.jac, *bounds.T) - start).max() < TOLERANCE:
                break
        found = point.x[:size]
        weights = np.where(found > _LEAST_SHARE * found.sum(), found, 0)
        return Blend(
            weights=weights / self.spread,
            shares=weights * self.variation / (weights @ self.variation),
            offset=float(point.x[size]),
            replaced=point.x[size + 1] * special.softmax(point.x[size + 2 :] + self.usual),
            loss=float(point.fun - self._penalty(point.x) / count),
            point=point.x,
        )

    def _objective(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        size, count = len(self.stack), len(self.labels)
        weights, (offset, chance), tilt = point[:size], point[size : size + 2], point[size + 2 :]
        logits = np.tensordot(weights, self.stack, 1) + offset * self.direction + self.bias
        p, landing = special.softmax(logits, axis=1), special.softmax(tilt + self.usual)
        own = np.maximum(p[self.target], TINY)
        kept, replaced = self.same * own, landing[self.labels] * np.where(self.known, own, 1)
        likelihood = (1 - chance) * kept + chance * replaced
        scale = self.emphasis / likelihood
        pull = scale * ((1 - chance) * kept + chance * replaced * self.known)
        slopes = p * pull[:, None]
        slopes[self.target] -= pull
        landed = chance * np.bincount(self.labels, scale * replaced, self.classes)
        gradient = np.concatenate(
            [
                np.tensordot(self.stack, slopes, 2) + _RIDGE * weights - _SHARPNESS / weights.sum(),
                [slopes.sum(0) @ self.direction + _RIDGE * offset, scale @ (kept - replaced)],
                landing * landed.sum() - landed + _EVENNESS * tilt,
            ]
        )
        return (self._penalty(point) - self.emphasis @ np.log(likelihood)) / count, gradient / count

    def _penalty(self, point: np.ndarray) -> float:
        size = len(self.stack)
        shrunk, tilt = point[: size + 1], point[size + 2 :]
        squares = _RIDGE * shrunk @ shrunk + _EVENNESS * tilt @ tilt
        return squares / 2 - _SHARPNESS * np.log(point[:size].sum())


def _fewer_classes(stack: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The target's column, the likeliest and a spread of the rest, with the log of their counts."""
    mean, classes = stack.mean(0), stack.shape[-1]
    mean[np.arange(len(target)), target] = np.inf
    edges = np.unique(np.geomspace(_LIKELIEST, classes, _LIKELIEST + 1).round()).astype(int)
    ranks = np.concatenate([np.arange(_LIKELIEST), (edges[:-1] + edges[1:]) // 2])
    columns = np.argsort(-mean, axis=1)[:, ranks]
    bias = np.concatenate([np.zeros(_LIKELIEST), np.log(np.diff(edges))])
    return np.take_along_axis(stack, columns[None], 2), bias
