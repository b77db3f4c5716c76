"""Finds the columns that give the label away, and those that tie rows together."""

import re

import numpy as np
import pandas as pd

from robust_clip.data.features.column_kinds import is_named_as_id

RECODING, CLASS_ID, ORDER, PERFECT = (
    "a copy of the label",
    "an id of the class",
    "the row order, which follows the label",
    "perfect",
)
_SUBJECT = re.compile(
    r"(?i)(^|[\W_])(customer|client|patient|subject|user|participant|account|speaker|session|household)([\W_]?(no|nr|num|number|code|name))?$"
)
_LEAST_ROWS, _LEAST_GROUPS = 20, 20


def examine(values: np.ndarray, labels: np.ndarray, ordered: bool) -> str | None:
    """How one column gives the labels away, if it does.

    Args:
      values: A number for each row, or NaN. Unless `ordered`, it is only a category's code.
      labels: The given classes, in the file's order.
      ordered: Whether the values are numbers or dates.
    """
    size, classes = len(labels), len(np.unique(labels))
    if size < max(_LEAST_ROWS, 3 * classes):
        return None
    codes, uniques = pd.factorize(values, use_na_sentinel=False)
    by_chance = size * (1 - np.square(np.bincount(labels) / size).sum())
    if by_chance < 10:  # Nearly all rows are of one class.
        return None
    if len(uniques) <= size / 5:
        pairs = np.unique(codes * (labels.max() + 1) + labels, return_counts=True)
        best = np.zeros(len(uniques), int)
        np.maximum.at(best, pairs[0] // (labels.max() + 1), pairs[1])
        if best.sum() == size and len(uniques) == classes:
            return RECODING
        if size - best.sum() <= by_chance / 100:
            return PERFECT
    if not ordered or len(uniques) < classes or np.isnan(values).any():
        return None
    steps = np.diff(values)
    counts_rows = ((steps > 0).all() or (steps < 0).all()) and not (values % 1).any()
    if counts_rows and np.count_nonzero(np.diff(labels)) < by_chance / 4:
        return ORDER
    # Ties go in a random order, or in a file sorted by label any constant would look perfect.
    order = np.lexsort((np.random.RandomState(0).permutation(size), values))
    return PERFECT if np.count_nonzero(np.diff(labels[order])) < classes + by_chance / 200 else None


def in_array(x: np.ndarray, labels: np.ndarray) -> dict[int, str]:
    """How each column that gives the labels away does so."""
    found = {i: examine(x[:, i].astype(np.float64), labels, True) for i in range(x.shape[1])}
    return {index: leak for index, leak in found.items() if leak}


def may_be_group(name: str) -> bool:
    """Whether a column is named as one that says who or what each row is about."""
    return bool(_SUBJECT.search(name.strip()) or is_named_as_id(name))


def is_group(name: str, codes: np.ndarray, labels: np.ndarray) -> bool:
    """Whether a column that `may_be_group` has a few rows for each of its values."""
    sizes = np.bincount(codes[codes >= 0])
    if len(sizes) < _LEAST_GROUPS or sizes[sizes > 1].sum() < 0.2 * len(codes):
        return False
    if _SUBJECT.search(name.strip()):
        return bool(np.median(sizes) > 1 or is_named_as_id(name) or agreement(codes, labels) > 0.5)
    return bool(np.median(sizes) < 10) or agreement(codes, labels) > 0.5


def may_restate(codes: np.ndarray, labels: np.ndarray) -> bool:
    """Whether a column may be the classes in other words, however many of the labels are wrong.

    It has no more values than there are classes, and goes with them beyond chance.
    """
    codes, labels = codes[codes >= 0], labels[codes >= 0]
    if not 1 < len(np.unique(codes)) <= len(np.unique(labels)):
        return False
    from scipy import stats  # noqa: PLC0415 - slow to import.

    return stats.chi2_contingency(stats.contingency.crosstab(codes, labels).count).pvalue < 0.001


def is_class_id(codes: np.ndarray, labels: np.ndarray) -> bool:
    """Whether the groups are the classes, so that holding one out would lose its class."""
    groups, classes = np.unique(codes[codes >= 0]), np.unique(labels)
    return len(groups) <= len(classes) and agreement(codes, labels) > 0.5


def agreement(codes: np.ndarray, labels: np.ndarray) -> float:
    """How much more often than chance rows of one code share a label: 0 is chance, and 1 always."""
    order = np.lexsort((np.random.RandomState(0).permutation(len(codes)), codes))
    together = (np.diff(codes[order]) == 0) & (codes[order][1:] >= 0)
    chance = np.square(np.bincount(labels) / len(labels)).sum()
    same = np.diff(labels[order])[together] == 0
    return float((same.mean() - chance) / max(1 - chance, 1e-9)) if same.size else 0.0
