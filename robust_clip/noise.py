"""Label noise. Each function draws once for a whole data set, so each example keeps its label."""

import types
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from robust_clip._src import entities as marks
from robust_clip._src.errors import InputError
from robust_clip._src.randomness import stream

__all__ = [
    "CIFAR10_PAIRS",
    "MNIST_PAIRS",
    "entities",
    "instance",
    "mutual_contamination",
    "pair",
    "symmetric",
    "transition",
]

MNIST_PAIRS: Mapping[int, int] = types.MappingProxyType({2: 7, 3: 8, 5: 6, 6: 5, 7: 1})
# Truck to automobile, bird to airplane, deer to horse, and cat and dog to each other.
CIFAR10_PAIRS: Mapping[int, int] = types.MappingProxyType({9: 1, 2: 0, 4: 7, 3: 5, 5: 3})

# Thirds written to two decimals sum to 0.99.
_ROW_SUM_TOLERANCE = 0.0101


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


def pair(
    labels: ArrayLike,
    num_classes: int,
    rate: float,
    seed: int,
    pairs: Mapping[int, int] | None = None,
) -> np.ndarray:
    """Moves each label, with probability `rate`, to one fixed class (Patrini et al., 2017).

    `pairs` maps a true class to the one it is mistaken for, as `MNIST_PAIRS` and `CIFAR10_PAIRS`
    do; a class that it leaves out keeps its labels. By default each class goes to the next.

    >>> rc.noise.pair([3, 5, 0], 10, rate=1.0, seed=0, pairs=rc.noise.CIFAR10_PAIRS).tolist()
    [5, 3, 0]
    """
    labels, targets = _check_labels(labels, num_classes), np.arange(num_classes)
    if pairs is None:
        targets = np.roll(targets, -1)
    elif pairs:
        sources, values = _check_labels(list(pairs.items()), num_classes, "Paired classes").T
        targets[sources] = values
    flipped = stream(seed, "flip").random_sample(labels.shape) < _check_rate(rate)
    return np.where(flipped, targets[labels], labels).astype(np.int32)


def transition(labels: ArrayLike, matrix: ArrayLike, seed: int) -> np.ndarray:
    """Gives an example of true class i the label j with probability T[i, j] (Menon, sec. 2).

    >>> rc.noise.transition([0, 1, 2], [[1, 0, 0], [0, 0, 1], [0, 0, 1]], seed=0).tolist()
    [0, 2, 2]
    """
    matrix = check_matrix(matrix)
    labels = _check_labels(labels, len(matrix))
    draws = stream(seed, "transition").random_sample(labels.shape)
    given = np.empty(labels.shape, np.int32)
    for true, row in enumerate(matrix.cumsum(1)):
        given[labels == true] = np.searchsorted(row / row[-1], draws[labels == true], "right")
    return given


def entities(
    sentences: Sequence[Sequence[str]], rate: float, seed: int, only_missing: bool = False
) -> list[list[str]]:
    """Changes each whole entity, with probability `rate`, to one of the other kinds or to none.

    This is symmetric noise (Menon, sec. 2) with an entity as the example. With `only_missing` it
    always becomes none, which is the commonest mistake of people and of gazetteers. No label is
    written that the sentences lack, but for O.

    >>> rc.noise.entities([["B-PER", "I-PER", "O"]], rate=1.0, seed=0, only_missing=True)
    [['O', 'O', 'O']]
    """
    noisy = [list(labels) for labels in sentences]
    found = [(labels, entity) for labels in noisy for entity in marks.find(labels)]
    name_of = {marks.parts(label): label for labels in noisy for label in labels}
    kinds = sorted({entity.kind for _, entity in found})
    changed = stream(seed, "flip").random_sample(len(found)) < _check_rate(rate)
    draws = stream(seed, "shift").random_sample(len(found))
    for index in np.flatnonzero(changed):
        labels, (kind, start, stop) = found[index]
        places = [known[0] for known in map(marks.parts, labels[start:stop]) if known]
        options = [[marks.OUTSIDE] * len(places)]
        for other in () if only_missing else kinds:
            if other != kind and all((place, other) in name_of for place in places):
                options.append([name_of[place, other] for place in places])
        labels[start:stop] = options[int(draws[index] * len(options))]
    return noisy


def instance(
    features: ArrayLike, labels: ArrayLike, num_classes: int, rate: float, seed: int
) -> np.ndarray:
    """Noise whose wrong label depends on the features (Xia et al., 2020).

    Each example's chance of a flip is drawn from N(rate, 0.1^2) cut to [0, 1]. The other classes
    share it by a softmax of x W, where W is standard normal and there is one for each true
    class. So the features' scale matters: standardise them. A rate of 0 changes nothing.

    >>> x, labels = np.ones((500, 100)), np.zeros(500, int)
    >>> given = rc.noise.instance(x, labels, num_classes=10, rate=0.4, seed=0)
    >>> print(f"{np.mean(given != 0):.1f}", len(set(given[given != 0].tolist())) < 4)
    0.4 True
    """
    features, labels = np.asarray(features), _check_labels(labels, num_classes)
    if labels.ndim != 1 or features.shape[:1] != labels.shape or not np.isfinite(features).all():
        raise InputError(
            f"Instance noise needs finite features for each label, got shapes {features.shape} "
            f"and {labels.shape}."
        )
    return instance_by_class(lambda rows: [features[rows]], labels, num_classes, rate, seed)


def instance_by_class(
    read: Callable[[np.ndarray], Iterable[np.ndarray]],
    labels: np.ndarray,
    num_classes: int,
    rate: float,
    seed: int,
) -> np.ndarray:
    """`instance` for features too large for memory: `read` gives those of some rows, in blocks."""
    given, random = labels.astype(np.int32), stream(seed, "instance")
    if not _check_rate(rate):
        return given
    chances = np.full(len(labels), np.inf)
    while (outside := (chances < 0) | (chances > 1)).any():
        chances[outside] = random.normal(rate, 0.1, outside.sum())
    flipped = stream(seed, "flip").random_sample(len(labels)) < chances
    draws = random.random_sample(len(labels))
    for true in np.unique(labels[flipped]):
        rows, projection = np.flatnonzero(flipped & (labels == true)), None
        for block in read(rows):
            x, here, rows = block.reshape(len(block), -1), rows[: len(block)], rows[len(block) :]
            if projection is None:
                projection = stream(seed, "projection", true).randn(x.shape[1], num_classes)
            scores = x @ projection
            scores[:, true] = -np.inf
            shares = np.exp(scores - scores.max(1, keepdims=True)).cumsum(1)
            given[here] = (shares / shares[:, -1:] <= draws[here, None]).sum(1)
    return given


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
            "swap the two. Charoenphakdee et al. use 0.65 and 0.45."
        )


def check_matrix(matrix: ArrayLike, name: str = "The transition matrix") -> np.ndarray:
    """The matrix as floats, if it is square and each row is a distribution."""
    try:
        matrix = np.asarray(matrix, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be rows of numbers, all of one length.") from error
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise InputError(f"{name} has shape {matrix.shape}; it needs a row and column per class.")
    if (bad := np.argwhere(~(np.isfinite(matrix) & (matrix >= 0)))).size:
        row, column = bad[0]
        raise InputError(
            f"{name} has {matrix[row, column]:g} in row {row + 1}, column {column + 1}; every "
            "entry must be a probability."
        )
    sums = matrix.sum(1)
    if (off := np.flatnonzero(np.abs(sums - 1) > _ROW_SUM_TOLERANCE)).size:
        hint = ""
        if np.allclose(matrix.sum(0), 1, rtol=0, atol=_ROW_SUM_TOLERANCE):
            hint = " Its columns do, so transpose it."
        elif np.allclose(sums, 100, rtol=_ROW_SUM_TOLERANCE):
            hint = " If these are percentages, divide them by 100."
        raise InputError(
            f"{name} is not stochastic: row {off[0] + 1} sums to {sums[off[0]]:g}. Each row "
            f"holds one true class's chances of each label, and must sum to 1.{hint}"
        )
    return matrix


def _check_labels(labels: ArrayLike, num_classes: int, name: str = "Labels") -> np.ndarray:
    labels = np.asarray(labels)
    if num_classes < 2:
        raise InputError(f"Label noise needs two or more classes, got {num_classes}.")
    if labels.dtype.kind not in "iub" or np.any((labels < 0) | (labels >= num_classes)):
        raise InputError(f"{name} must be whole numbers from 0 to {num_classes - 1}.")
    return labels.astype(np.int64)


def _check_rate(rate: float) -> float:
    if not 0 <= rate <= 1:
        raise InputError(f"A noise rate must lie between 0 and 1, got {rate}.")
    return rate
