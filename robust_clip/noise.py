"""Label noise. Each function draws once for a whole data set, so each example keeps its label."""

import numpy as np
from numpy.typing import ArrayLike

from robust_clip._errors import InputError
from robust_clip._random import stream

__all__ = ["mutual_contamination", "symmetric"]


def symmetric(labels: ArrayLike, num_classes: int, rate: float, seed: int) -> np.ndarray:
    """Moves each label, with probability `rate`, to one of the other classes (Menon, sec. 2).

    For one seed, the labels that are wrong at a lower rate are wrong in the same way at a higher.

    >>> rc.noise.symmetric([0, 1, 0, 1], num_classes=2, rate=1.0, seed=0).tolist()
    [1, 0, 1, 0]
    """
    labels = _check_labels(labels, num_classes)
    flipped = stream(seed, "flip").random_sample(labels.shape) < _check_rate(rate)
    shift = stream(seed, "shift").randint(1, num_classes, labels.shape)
    return np.where(flipped, (labels + shift) % num_classes, labels).astype(np.int32)


def mutual_contamination(
    labels: ArrayLike, pi: float, pi_prime: float, seed: int, set_size: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Draws the two corrupted sets X_CP and X_CN of Charoenphakdee et al., without replacement.

    Args:
      labels: The true classes, 0 or 1.
      pi: The share of true positives in the set labelled 1.
      pi_prime: The share of true positives in the set labelled 0. It must be below `pi`.
      seed: Fixes the draw.
      set_size: Examples in each set; by default as many as `labels` can supply.

    Returns:
      The indices of the examples drawn, and the label that each is given.

    >>> labels = np.arange(100) % 2
    >>> rows, given = rc.noise.mutual_contamination(labels, 0.8, 0.3, seed=0, set_size=10)
    >>> float(labels[rows][given == 1].mean()), float(labels[rows][given == 0].mean())
    (0.8, 0.3)
    """
    labels = _check_labels(labels, 2)
    check_priors(pi, pi_prime)
    random = stream(seed, "contamination")
    positives, negatives = (random.permutation(np.flatnonzero(labels == c)) for c in (1, 0))

    def fits(size: int) -> bool:
        needed = round(pi * size) + round(pi_prime * size)
        return needed <= len(positives) and 2 * size - needed <= len(negatives)

    bound = min((len(positives) + 1) / (pi + pi_prime), (len(negatives) + 1) / (2 - pi - pi_prime))
    largest = next(size for size in range(int(bound), -1, -1) if fits(size))
    size = largest if set_size is None else set_size
    if size < 1 or not fits(size):
        raise InputError(
            f"Two sets of {size:,} with pi={pi} and pi_prime={pi_prime} cannot be drawn from "
            f"{len(positives):,} positive and {len(negatives):,} negative examples. Each can hold "
            f"at most {largest:,}."
        )
    first, second = round(pi * size), round(pi_prime * size)
    rows = np.concatenate(
        [
            positives[:first],
            negatives[: size - first],
            positives[first : first + second],
            negatives[size - first : 2 * size - first - second],
        ]
    )
    return rows, np.repeat(np.array([1, 0], np.int32), size)


def check_priors(pi: float, pi_prime: float) -> None:
    if not 0 <= pi_prime < pi <= 1:
        raise InputError(
            f"pi and pi_prime must satisfy 0 <= pi_prime < pi <= 1, got pi={pi} and "
            f"pi_prime={pi_prime}. They are the shares of true positives in the sets labelled "
            "positive and negative: equal shares carry no signal, and if pi is the smaller, "
            "swap the two. The poster uses pi=0.65 and pi_prime=0.45."
        )


def _check_labels(labels: ArrayLike, num_classes: int) -> np.ndarray:
    labels = np.asarray(labels)
    if num_classes < 2:
        raise InputError(f"Label noise needs two or more classes, got {num_classes}.")
    if labels.dtype.kind not in "iub" or np.any((labels < 0) | (labels >= num_classes)):
        raise InputError(f"Labels must be whole numbers from 0 to {num_classes - 1}.")
    return labels.astype(np.int64)


def _check_rate(rate: float) -> float:
    if not 0 <= rate <= 1:
        raise InputError(f"A noise rate must lie between 0 and 1, got {rate}.")
    return rate
