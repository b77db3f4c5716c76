"""Reads several annotators' votes: from a long table, or from a column for each."""

import dataclasses
import pathlib
from typing import Any

import numpy as np

from robust_clip._errors import WARNING, InputError, listing
from robust_clip.data import arrays, images, labels, sources, table_files
from robust_clip.data.dataset import Dataset, Split
from robust_clip.data.hints import Hints
from robust_clip.data.names import MISSING, fold, tidy
from robust_clip.data.table import Table, as_texts

# As they are called here, and then by crowd-kit.
_COLUMNS = {"item": "task", "annotator": "worker", "label": "label"}


@dataclasses.dataclass(frozen=True)
class Votes:
    """For each vote: the row of the training store, the annotator's name, and the class."""

    items: np.ndarray
    annotators: np.ndarray
    labels: np.ndarray

    def tally(self, shape: tuple[int, int]) -> np.ndarray:
        """Votes by row and class. Of one annotator's on a row, the last counts."""
        last = dict(
            zip(
                zip(self.items.tolist(), self.annotators.tolist(), strict=True),
                self.labels,
                strict=True,
            )
        )
        counts = np.zeros(shape)
        np.add.at(counts, ([item for item, _ in last], list(last.values())), 1)
        return counts


def read(
    source: str, data_dir: str | None, label: str | None, file: str | None, hints: Hints
) -> tuple[Dataset, Votes | None]:
    """The data with any votes. With votes, each row that has one is labelled by the first."""
    several = (label or "").split(":")
    if not file and len(several) < 2:
        return sources.read(source, data_dir, label, None, hints), None
    path, notes, test = sources.existing(source), list[str](), None
    kind = sources.kind_of(path)
    if kind == "table":
        store: Any = table_files.open_table(
            path, [label or "label", *several] if label else [], hints
        )
        names, notes = list(store.columns), store.notes
    elif kind == "arrays":
        held = arrays.Arrays(path)
        store, names, notes = held.features(held.require("x_train", "x")), held.names, held.notes
    else:
        store, names = images.Pictures(path, images.list_images(path, notes)), []
    if not file and (label in names or kind == "images"):  # An exact name wins.
        return sources.read(source, data_dir, label, None, hints), None
    size, ids = store.shape[0], getattr(store, "ids", None)
    if kind == "table":
        voting = [store.find(name) for name in several if not file or label]
        if None in voting:
            raise store.lacks(several[voting.index(None)], "--label names columns of labels.")
        voting = voting or [name for name in store.columns if fold(name) == "label"]
        notes += [f"The votes replace the column {name!r}." for name in voting if file]
        columns = [as_texts(store.columns[name]).tolist() for name in voting]
        if hints.id and (name := store.find(str(hints.id))):
            ids = name, as_texts(store.columns[name]).tolist()
        rest = {name: cells for name, cells in store.columns.items() if name not in voting}
        store = dataclasses.replace(store.with_columns(rest), notes=[])
    else:
        columns = [held.labels(held.require(name), size) for name in several if not file]
    if file:
        items, annotators, texts = _long_table(file, size, ids, hints, notes)
    else:
        items, annotators = np.tile(np.arange(size), len(several)), np.repeat(several, size)
        texts = [text for column in columns for text in column]
    # With gaps to mark, a word for a missing value means no vote.
    cast = np.array([fold(text) not in MISSING - {"none", "nil"} for text in texts], bool)
    texts, items, annotators = (
        [t for t, c in zip(texts, cast, strict=True) if c],
        items[cast],
        annotators[cast],
    )
    tested = []
    if kind == "arrays" and held.find("x_test") and held.find("y_test"):
        test = held.features(held.require("x_test"))
        tested = held.labels(held.require("y_test"), test.shape[0])
    codes, classes, more = labels.encode(
        [*texts, *tested], "The votes", lambda at: f"votes {listing(at)}"
    )
    codes, test = (
        codes[: len(texts)],
        test is not None and Split.labelled(test, codes[len(texts) :]),
    )
    votes = Votes(items[codes >= 0], annotators[codes >= 0], codes[codes >= 0])
    first = np.full(size, labels.UNLABELLED, np.int32)
    first[votes.items[::-1]] = votes.labels[::-1]
    encoding = held.encoding if kind == "arrays" else {"kind": kind}
    return Dataset.of(store, first, classes, notes + more, encoding, ids, test or None), votes


def _long_table(
    file: str, size: int, ids: tuple[str, list[str]] | None, hints: Hints, notes: list[str]
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    path = pathlib.Path(file).expanduser()
    if not path.exists():
        raise InputError(f"--votes={file}: there is no such file.")
    table = table_files.open_table(path, list(_COLUMNS), Hints(hints.encoding, header=True))
    items, annotators, texts = (_column(table, *names) for names in _COLUMNS.items())
    notes += [note if file in note else f"{file}: {note}" for note in table.notes]
    keys = list(map(tidy, ids[1])) if ids else list(map(str, range(size)))
    row_of = {key: row for row, key in enumerate(keys)}
    if ids and len(row_of) < size:
        raise InputError(f"Votes name items by {ids[0]!r}, but some rows share a value of it.")
    if ids and ids[0] == "file" and not any(item in row_of for item in items):
        row_of = {str(row): row for row in range(size)}
    rows = np.array([row_of.get(item, -1) for item in items])
    named_by = (
        f"values of {ids[0]!r}"
        if ids
        else f"row numbers from 0 to {size - 1:,}, unless --id names a column"
    )
    if 2 * (rows < 0).sum() > len(rows):
        raise InputError(
            f"{file}: most items, such as {items[int(rows.argmin())]!r}, are not in the data. "
            f"They must be {named_by}."
        )
    if unknown := sorted({item for item, row in zip(items, rows, strict=True) if row < 0}):
        if not ids and unknown == [str(size)] and "0" not in items:
            raise InputError(f"{file} numbers its items from 1. They must be {named_by}.")
        notes.append(
            f"{WARNING}Votes on unknown items are left out: {listing(map(repr, unknown))}. "
            f"Items are {named_by}."
        )
    known = np.flatnonzero(rows >= 0)
    return rows[known], np.array(annotators)[known], [texts[vote] for vote in known.tolist()]


def _column(table: Table, name: str, other: str) -> list[str]:
    if not (header := table.find(name) or table.find(other)):
        raise table.lacks(name, "Votes need the columns item, annotator and label.")
    return list(map(tidy, as_texts(table.columns[header]).tolist()))
