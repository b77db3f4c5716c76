"""Exact metrics over a whole set, on the host."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from robust_clip._src import entities

__all__ = ["auc", "average_precision", "balanced_accuracy", "best_threshold", "entity_f1"]


def balanced_accuracy(predictions: ArrayLike, labels: ArrayLike) -> float:
    """1 - BER: the mean, over the classes in `labels`, of each class's accuracy.

    >>> rc.metrics.balanced_accuracy([1, 1, 1, 1], [1, 1, 1, 0])
    0.5
    """
    predictions, labels = _paired(predictions, labels)
    _, classes = np.unique(labels, return_inverse=True)
    return float(np.mean(np.bincount(classes, predictions == labels) / np.bincount(classes)))


def auc(scores: ArrayLike, labels: ArrayLike) -> float:
    """The chance that a positive outscores a negative, with a tie counting half.

    Labels are in {0, 1} or {-1, +1}. The result is NaN if a class is missing or a score is NaN.

    >>> rc.metrics.auc([0.9, 0.4, 0.4, 0.1], [1, 1, 0, 0])
    0.875
    """
    values, positives, negatives = _counts_by_score(scores, labels)
    pairs = positives.sum() * negatives.sum()
    if pairs == 0 or np.isnan(values).any():
        return float("nan")
    return float(positives @ (np.cumsum(negatives) - negatives / 2) / pairs)


def best_threshold(scores: ArrayLike, labels: ArrayLike) -> float:
    """The t for which `scores > t` has the best balanced accuracy, midway between two scores.

    Mutual contamination only scales and shifts balanced accuracy, so corrupted labels will do.

    >>> rc.metrics.best_threshold([5.0, 6.0, 8.0, 9.0], [0, 0, 1, 1])
    7.0
    """
    values, positives, negatives = _counts_by_score(scores, labels)
    gain = np.cumsum(negatives) * positives.sum() - np.cumsum(positives) * negatives.sum()
    best = int(np.argmax(gain))
    return float(values[best : best + 2].mean())


def average_precision(scores: ArrayLike, labels: ArrayLike) -> float:
    """The mean, over the positives, of the precision among all that score at least as high.

    >>> rc.metrics.average_precision([0.9, 0.8, 0.7, 0.6], [1, 0, 0, 1])
    0.75
    """
    _, positives, negatives = (counts[::-1] for counts in _counts_by_score(scores, labels))
    precision = positives.cumsum() / (positives + negatives).cumsum()
    return float(positives @ precision / positives.sum()) if positives.any() else float("nan")


def entity_f1(predictions: Sequence[Sequence[str]], labels: Sequence[Sequence[str]]) -> float:
    """2 right / (predicted + true), over the entities that each sentence's word labels mark.

    An entity is right if its kind and both its ends are, as in the CoNLL evaluation and seqeval.

    >>> rc.metrics.entity_f1([["B-PER", "O", "B-LOC"]], [["B-PER", "I-PER", "B-LOC"]])
    0.5
    """
    if list(map(len, predictions)) != list(map(len, labels)):
        raise ValueError("Need one prediction for each label of each sentence.")
    predicted, true = (
        {(row, entity) for row, names in enumerate(sentences) for entity in entities.find(names)}
        for sentences in (predictions, labels)
    )
    return 2 * len(predicted & true) / max(len(predicted) + len(true), 1)


def _counts_by_score(
    scores: ArrayLike, labels: ArrayLike
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    scores, labels = _paired(scores, labels)
    if not np.isin(labels, (-1, 0, 1)).all():
        raise ValueError("labels must be in {0, 1} or {-1, +1}.")
    values, rank = np.unique(scores.astype(np.float64), return_inverse=True)
    return values, np.bincount(rank, labels == 1), np.bincount(rank, labels != 1)


def _paired(outputs: ArrayLike, labels: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    outputs, labels = np.asarray(outputs), np.asarray(labels)
    if outputs.shape != labels.shape or labels.ndim != 1 or not labels.size:
        raise ValueError(
            f"Need one value per label, got shapes {outputs.shape} and {labels.shape}."
        )
    return outputs, labels
