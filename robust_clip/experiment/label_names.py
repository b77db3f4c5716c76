"""How a run's tables write labels: the names of their values, and which tag or word each is of."""

import json
from collections.abc import Sequence

import numpy as np

from robust_clip.data.dataset import Dataset, Split
from robust_clip.data.labels import names_or_blank

TAG_VALUES = ("absent", "present")
# By target, the column that says which of a row's labels a line is about.
PART_HEADINGS = {"tags": "tag", "tokens": "position"}


def values(dataset: Dataset) -> np.ndarray:
    """The name of each value of a label, to index by labels. UNLABELLED gives a blank."""
    return names_or_blank(TAG_VALUES if dataset.layout.target == "tags" else dataset.classes)


def of_rows(dataset: Dataset, split: Split, labels: np.ndarray) -> Sequence[str] | np.ndarray:
    """Each row's label. A list is written as JSON, in the form that --checked reads."""
    names = names_or_blank(dataset.classes)
    if labels.ndim == 1:
        return names[labels]
    if dataset.layout.target == "tags":
        lists = [names[np.flatnonzero(row == 1)] for row in labels]
    else:
        lists = [names[row[own]] for row, own in zip(labels, _at_words(split), strict=True)]
    return [json.dumps(own.tolist(), ensure_ascii=False) for own in lists]


def parts(raw: Dataset, split: Split) -> dict[str, np.ndarray]:
    """By heading, what tells apart the labels of a row. Each has one for every known label."""
    if split.labels.ndim == 1:
        return {}
    from robust_clip.data.features import words  # noqa: PLC0415 - pandas is slow to import.

    rows, columns = np.nonzero(split.labels >= 0)
    if raw.layout.target == "tags":
        return {"tag": np.array(raw.classes, object)[columns]}
    found = {"position": _at_words(split).cumsum(1, dtype=np.int32)[rows, columns] - 1}
    if sentences := words.sentences_of(raw.examples):
        places = zip(split.rows[rows], found["position"], strict=True)
        found["word"] = np.array([sentences[row][place] for row, place in places], object)
    return found


def _at_words(split: Split) -> np.ndarray:
    from robust_clip.data.features import words  # noqa: PLC0415 - pandas is slow to import.

    return words.at_words(split)
