"""What a few checked rows teach of all the others.

No loss can see a regular mistake, such as wolves that are mostly labelled dogs, since the model
learns it too. Checked rows show it. A lesson is a logistic regression of the true class on what is
known of every row: its scores z, their softmax p, the one-hot label y, and any features x.

    log P(true class) = prior + a log p + b y + bias + z A + y B + x C + constant

The prior is the judge's own posterior, so a lesson starts there and moves as far as the checks
demand. The numbers a and b say how far the model and the labels can be trusted. The matrices say
which classes are confused, and need more checks. So the checks are cross-validated, to find how
much freedom those matrices can be given.

It models the true class *given* z and y. That stays right if the rows were picked by z and y, as
suspects are, where a count of confusions would not.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
import threadpoolctl
from scipy import linalg, optimize, special

from robust_clip.audit.arguments import NO_LABEL
from robust_clip.audit.channel import Channel

# The judge can be certain, and no check would overturn a probability of 0. So these shares of its
# noise matrix and of its beliefs are spread over all the classes.
_DOUBT_OF_NOISE, _DOUBT_OF_BELIEF = 0.05, 1e-3
# A check is taken to be a random class this often, so that one slip does not relabel a whole class.
_SLIP = 0.1
# The deviations of the normal priors on a and b.
_TRUST_DEVIATIONS = np.array([0.5, 1.0])
_FOLDS = 5


class Freedom(NamedTuple):
    """The deviation of the normal prior on each entry: of the bias, A and B; and of C."""

    classes: float
    features: float


_FREEDOMS = tuple(Freedom(classes, 0.0) for classes in (0.0, 0.5, 1.0, 2.0, 4.0))
_WITH_FEATURES = (Freedom(1.0, 1.5), Freedom(2.0, 1.5))


class Clues(NamedTuple):
    """What is known of some rows, as the terms of the equation above.

    Attributes:
      prior: [rows, classes].
      trusted: [rows, classes, 2]: log p and y.
      of_classes: [rows, 1 + 2 classes]: a constant, z and y. Each of the two is centred, and has a
        length of about 1.
      features: [rows, width], of unit length. The width may be 0.
    """

    prior: np.ndarray
    trusted: np.ndarray
    of_classes: np.ndarray
    features: np.ndarray

    @staticmethod
    def of(
        scores: np.ndarray,
        labels: np.ndarray,
        features: np.ndarray,
        channel: Channel,
        length: float,
    ) -> "Clues":
        """`length` is the usual one of a row of scores."""
        beliefs, count = channel.beliefs(scores), scores.shape[1]
        log_p = np.log((1 - _DOUBT_OF_BELIEF) * beliefs + _DOUBT_OF_BELIEF / count)
        y = (labels[:, None] == np.arange(count)).astype(float)
        noise = (1 - _DOUBT_OF_NOISE) * channel.transition.T[labels] + _DOUBT_OF_NOISE / count
        prior = log_p + np.where(labels[:, None] == NO_LABEL, 0, np.log(noise))
        of_classes = np.hstack([np.full((len(y), 1), 1 / 2), scores / length, y - 1 / count])
        return Clues(prior, np.stack([log_p, y], -1), of_classes, features)

    def take(self, rows: np.ndarray) -> "Clues":
        return Clues(*(part[rows] for part in self))

    @property
    def inputs(self) -> np.ndarray:
        return np.hstack([self.of_classes, self.features])


@dataclasses.dataclass(frozen=True)
class Lesson:
    """The fitted equation.

    Attributes:
      trust: a and b.
      matrix: The bias, A, B and C, one above the other.
    """

    trust: np.ndarray
    matrix: np.ndarray

    def posterior(self, clues: Clues) -> np.ndarray:
        logits = clues.prior + clues.trusted @ self.trust + clues.inputs @ self.matrix
        return special.softmax(logits, axis=1)


def learn(clues: Clues, truth: np.ndarray) -> Lesson:
    """From the checked rows. Each freedom counts by how well it foresees held-out checks."""
    freedoms = _FREEDOMS + (_WITH_FEATURES if clues.features.size else ())
    # NumPy and SciPy each bring a BLAS, whose threads would fight over these small products.
    with threadpoolctl.threadpool_limits(1):
        shares = special.softmax([_held_out_fit(clues, truth, freedom) for freedom in freedoms])
        lessons = [_fit(clues, truth, freedom) for freedom in freedoms]
    return Lesson(
        np.average([lesson.trust for lesson in lessons], 0, shares),
        np.average([lesson.matrix for lesson in lessons], 0, shares),
    )


def _held_out_fit(clues: Clues, truth: np.ndarray, freedom: Freedom) -> float:
    """The log-likelihood of the checks, each under a lesson that was learnt without it."""
    fold, total = np.arange(len(truth)) % _FOLDS, 0.0
    for held in (fold == number for number in np.unique(fold)):
        posterior = _fit(clues.take(~held), truth[~held], freedom).posterior(clues.take(held))
        total += np.log(_chance_of_checks(posterior, truth[held])).sum()
    return total


def _chance_of_checks(posterior: np.ndarray, checks: np.ndarray) -> np.ndarray:
    return (1 - _SLIP) * posterior[np.arange(len(checks)), checks] + _SLIP / posterior.shape[1]


def _fit(clues: Clues, truth: np.ndarray, freedom: Freedom) -> Lesson:
    """The most probable lesson. Each parameter is searched for in units of its deviation."""
    count, each = clues.prior.shape[1], np.arange(len(truth))
    deviations = np.repeat(freedom, [clues.of_classes.shape[1], clues.features.shape[1]])
    free = np.flatnonzero(deviations)
    # The matrix lies in the span of the checked rows, which is small however wide they are.
    basis, inputs = linalg.qr((clues.inputs * deviations)[:, free].T, mode="economic")
    trusted = clues.trusted * _TRUST_DEVIATIONS

    def cost(point: np.ndarray) -> tuple[float, np.ndarray]:
        logits = clues.prior + trusted @ point[:2] + inputs.T @ point[2:].reshape(-1, count)
        posterior = special.softmax(logits, axis=1)
        chance = _chance_of_checks(posterior, truth)
        is_no_slip = 1 - _SLIP / count / chance
        posterior[each, truth] -= 1
        slopes = posterior * is_no_slip[:, None]
        gradient = np.append(np.tensordot(slopes, trusted, 2), inputs @ slopes)
        return point @ point / 2 - np.log(chance).sum(), point + gradient

    start = np.zeros(2 + len(inputs) * count)
    point = optimize.minimize(cost, start, jac=True, method="L-BFGS-B", options={"ftol": 1e-6}).x
    matrix = np.zeros((len(deviations), count))
    matrix[free] = deviations[free, None] * (basis @ point[2:].reshape(-1, count))
    return Lesson(point[:2] * _TRUST_DEVIATIONS, matrix)
