"""The evidence on each label, for `fit` and the estimator alike.

The auditor sees only labels and probabilities. This adds what the features show: columns or
neighbours that leak the labels, and rows that belong to no class.
"""

import dataclasses

import numpy as np

from robust_clip._src.errors import listing
from robust_clip._src.notes import cautions
from robust_clip.audit.label_errors import Audit, audit
from robust_clip.audit.proportions import clopper_pearson
from robust_clip.data.dataset import Dataset
from robust_clip.data.features import grouping
from robust_clip.data.features.scaling import Scaling
from robust_clip.fit.cross_validation import Fitted

# A row is far if it is over this many times the usual distance from the nearest class's mean.
_FAR = 2


def judge(
    dataset: Dataset,
    labels: np.ndarray,
    probabilities: np.ndarray,
    groups: np.ndarray | None = None,
    reviewed: np.ndarray | None = None,
) -> Audit:
    """The auditor's evidence on every row of a file, with what reading the file has shown.

    Its classes are numbers, where the auditor's messages use their names.
    """
    names = np.array([*dataset.classes, None], object)
    checked = None if reviewed is None else names[reviewed]
    found = audit(names[labels], probabilities, names[:-1], groups, checked)
    if dataset.perfect:
        found = found.doubting(
            f"{listing(dataset.perfect, 4)} alone gives nearly every label. If it was made from "
            "the labels, it hides their errors: leave it out with --ignore.",
        )
    read = cautions(dataset.notes)
    numbers = np.arange(len(dataset.classes))
    return dataclasses.replace(found, names=numbers, remarks=(*found.remarks, *read))


def with_features(found: Audit, fitted: Fitted) -> tuple[Audit, np.ndarray]:
    """Adds the doubts that the training rows' features raise. Also gives the rows of no class."""
    train, groups = fitted.validation.raw, fitted.validation.folds.groups
    dense, terms = train.parts()
    # Not the networks' inputs, whose ranks would hide how far out a row lies.
    points = grouping.sketch(dense, terms, Scaling.fit(dense))
    order = np.argsort(train.rows, kind="stable")
    if neighbours_leak(points[order], train.labels[order], groups[order]):
        found = found.doubting(
            "Neighbouring rows have like features and mostly the same label, as in a log, so they "
            "leak their labels to each other. The model may do far worse on later rows. Add a "
            "column that numbers long blocks of time, and name it with --group.",
        )
    far = unlike_any_class(points, train.labels, fitted.probabilities.argmax(1))
    strays = np.unique(train.rows[far])
    if strays.size:
        found = found.doubting(
            f"{len(strays):,} rows are unlike any class, and their labels are little better than "
            f"guesses, so perhaps no label fits them: rows {listing(strays)}."
        )
        scores = found.scores.copy()
        scores[strays] = np.where(found.reviewed[strays], 0, np.maximum(scores[strays], 1 / 2))
        found = dataclasses.replace(found, scores=scores)
    return found, strays


def neighbours_leak(x: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> bool:
    """Whether, in the file's order, labels come in spells and the features drift.

    A held-out row's label can then be read off its neighbours, whatever the features mean.
    """
    shares, same = np.bincount(labels) / len(labels), labels[1:] == labels[:-1]
    # A file that is merely sorted by label has one spell for each class.
    has_spells = len(shares) < np.sum(~same) < (1 - shares @ shares) * len(same) / 2
    pairs = np.flatnonzero(same & (groups[1:] != groups[:-1]))
    if not has_spells or 2 * len(pairs) < same.sum():
        return False
    # Two unrelated rows of a class are twice its variance apart, so this is half of that.
    variance = np.square(x - _class_means(x, labels)[labels]).sum(1).mean()
    return bool(np.square(x[pairs + 1] - x[pairs]).sum(1).mean() < variance)


def unlike_any_class(x: np.ndarray, labels: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """The rows that lie far from every class, if together their labels are little above guesses.

    Most tables have outliers whose class is plain, and those are left alone.
    """
    means = _class_means(x, labels)[np.unique(labels)].astype(x.dtype)
    squares = np.square(x).sum(1) + (np.square(means).sum(1) - 2 * x @ means.T).min(1)
    far, agrees = squares > _FAR**2 * np.median(squares), predicted == labels
    if not far.any() or far.all():
        return np.zeros(len(x), bool)
    halfway = (agrees[~far].mean() + 1 / len(means)) / 2
    return far & (clopper_pearson(agrees[far].mean(), far.sum())[1] < halfway)


def _class_means(x: np.ndarray, labels: np.ndarray) -> np.ndarray:
    sums = np.stack([np.bincount(labels, column) for column in x.T], 1)
    return sums / np.maximum(np.bincount(labels), 1)[:, None]
