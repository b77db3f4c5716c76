"""--no_label: a value, such as -1, that a file writes where a row has no label."""

import dataclasses

import numpy as np

from robust_clip._src.errors import InputError, listing
from robust_clip._src.notes import Caution, Note
from robust_clip.data.dataset import Dataset, Split
from robust_clip.data.labels import UNLABELLED
from robust_clip.data.names import tidy

USUAL = "-1"


def apply(dataset: Dataset, value: str | None) -> Dataset:
    """The data without the class `value`. With None, a warning if some class looks like one."""
    if value is None:
        return dataclasses.replace(dataset, notes=(*dataset.notes, *warnings(dataset.classes)))
    if (value := tidy(value)) not in dataset.classes:
        note = f"--no_label={value} has no effect: the labels are {listing(dataset.classes)}."
        return dataclasses.replace(dataset, notes=(*dataset.notes, note))
    classes = tuple(name for name in dataset.classes if name != value)
    if len(classes) < 2:
        raise InputError(f"--no_label={value} leaves only one class, and two are needed.")
    # The last entry keeps a row unlabelled that already was.
    codes = [classes.index(name) if name != value else UNLABELLED for name in dataset.classes]
    recode = np.array([*codes, UNLABELLED], np.int32)
    noisy = None if dataset.noisy_labels is None else recode[dataset.noisy_labels]

    def without(split: Split) -> Split:
        return split.relabel(recode[split.labels]).take(recode[split.labels] >= 0)

    train, test = without(dataset.train), dataset.test and without(dataset.test)
    train = train if noisy is None else train.take(noisy[train.rows] >= 0)
    count = len(dataset.train) - len(train)
    note = f"Rows whose label is {value}, and which so have none: {count:,}."
    return dataclasses.replace(
        dataset,
        train=train,
        test=test or None,
        classes=classes,
        noisy_labels=noisy,
        soft_labels=dataset.shares_under(codes, len(classes)),
        notes=(*dataset.notes, note),
    )


def warnings(classes: tuple[str, ...]) -> list[Note]:
    """Beside classes numbered from 0, -1 often means no label. Beside 1 alone it is a class."""
    if USUAL in classes and "0" in classes and all(c == USUAL or c.isdigit() for c in classes):
        return [Caution("-1 is read as a class. If it means no label, add --no_label=-1.")]
    return []
