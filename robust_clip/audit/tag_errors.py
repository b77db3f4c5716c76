"""Judges each tag of each row, as a label of two classes: absent or present."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from robust_clip._src.errors import InputError
from robust_clip.audit import arguments
from robust_clip.audit.arguments import NO_LABEL
from robust_clip.audit.label_errors import LabelErrors, audit_indices

_STATES = np.array(["absent", "present"])
_MARKS = {0, 1, NO_LABEL, None}


def find_tag_errors(
    labels: ArrayLike | Iterable[object],
    probabilities: ArrayLike,
    *,
    classes: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    reviewed: ArrayLike | Iterable[object] | None = None,
) -> LabelErrors:
    """Finds the tags that are likely to be missing or spurious, where a row may have several.

    Every tag of every row is one label of `find_label_errors`, absent or present. All tags share
    the chances of being left out and of being added, since one tag alone seldom shows them.

    Args:
      labels: For each row, a list of its tags, as `classes` or as columns of `probabilities`; or
        None for no label. Or multi-hot rows, [rows, tags], in which -1 or NaN is unknown. If every
        row has a 0 or 1 for each tag, the rows are read as multi-hot.
      probabilities: [rows, tags], each row from a model that was not trained on it.
      classes: The name of each column. By default, the headings of a DataFrame of probabilities.
      groups: Rows with the same value are not separate evidence.
      reviewed: Like `labels`: the true tags where someone has checked them.

    Returns:
      Arrays of [rows, tags], in the order of `classes`. `suggested` is multi-hot, and `joint` has
      the order absent, present.

    >>> truth = np.eye(3, dtype=int)[np.arange(300) % 3]
    >>> labels = np.where(np.arange(300)[:, None] < 30, 1 - truth, truth)
    >>> found = rc.audit.find_tag_errors(labels, 0.1 + 0.8 * truth)
    >>> found.verdict, found.flagged.sum(0).tolist(), found.suggested[0].tolist()
    ('ok', [30, 30, 30], [1, 0, 0])
    """
    p = arguments.as_chances(probabilities, 2, "[rows, tags]")
    size, count = p.shape
    if classes is None:
        classes = getattr(probabilities, "columns", None)
    names = np.arange(count) if classes is None else np.asarray(classes)
    if not len(set(arguments.as_values(names))) == names.size == count:
        raise InputError(f"classes must name the {count} columns of probabilities, once each.")
    p = arguments.aligned(p, probabilities, classes)
    given, truth = _multi_hot(labels, classes, p.shape, "labels"), np.full(p.shape, NO_LABEL)
    if reviewed is not None:
        truth = _multi_hot(reviewed, classes, p.shape, "reviewed")
    # Copies of a row are one piece of evidence for each of its tags.
    group = count * arguments.groups_of(groups, size)[:, None] + np.arange(count)
    both = np.stack([1 - p.ravel(), p.ravel()], 1)
    found = audit_indices(given.ravel(), both, _STATES, group.ravel(), truth.ravel()).conclude()
    return dataclasses.replace(
        found,
        scores=found.scores.reshape(p.shape),
        suggested=(found.suggested == _STATES[1]).astype(int).reshape(p.shape),
        flagged=found.flagged.reshape(p.shape),
        judged=found.judged.reshape(p.shape),
    )


def _multi_hot(
    labels: Any, classes: ArrayLike | None, shape: tuple[int, ...], name: str
) -> np.ndarray:
    """[rows, tags] of 1, 0, and -1 for unknown."""
    size, count = shape
    labels = labels.toarray() if sparse.issparse(labels) else labels
    # A large array of numbers need not be read item by item.
    if getattr(labels, "shape", None) == shape and np.asarray(labels).dtype.kind in "biuf":
        marks = np.nan_to_num(np.asarray(labels, np.float32), nan=NO_LABEL)
        if np.isin(marks, (NO_LABEL, 0, 1)).all():
            return arguments.aligned(marks.astype(np.intp), labels, classes, name)
    rows = arguments.as_lists(labels, size, name, "tags")
    present = {number: row for number, row in enumerate(rows) if row is not None}
    found = np.full(shape, NO_LABEL)
    if _are_marks(present, count, name):
        for number, row in present.items():
            found[number] = [NO_LABEL if mark is None else mark for mark in row]
        return arguments.aligned(found, labels, classes, name)
    owners = np.repeat(list(present), list(map(len, present.values()))).astype(np.intp)
    tags = np.array([tag for row in present.values() for tag in row], object)
    columns = arguments.as_indices(
        tags, classes, count, name, lambda at: f"A tag in row {owners[at]}"
    )
    found[list(present)] = 0
    found[owners[columns != NO_LABEL], columns[columns != NO_LABEL]] = 1
    return found


def _are_marks(rows: dict[int, list[object]], count: int, name: str) -> bool:
    """Whether these are multi-hot rows. Faulty ones must not pass for lists of the tags 0 and 1."""
    if all(len(row) == count and set(row) <= _MARKS for row in rows.values()):
        return True
    if not any(row.count(0) > 1 or row.count(1) > 1 for row in rows.values()):
        return False
    number, row = next((n, r) for n, r in rows.items() if len(r) != count or set(r) - _MARKS)
    raise InputError(
        f"Row {number} of {name} is {row!r:.60}. Multi-hot rows need a 0 or 1 for each of the "
        f"{count} columns of probabilities, and a list of columns names each only once."
    )
