"""Reads --checked for tags, words and pairs: a row's whole list, or one of its labels."""

import pathlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from robust_clip._src.errors import InputError, listing, suggestion
from robust_clip.data import list_labels
from robust_clip.data.dataset import Dataset, Split
from robust_clip.data.features import words
from robust_clip.data.labels import UNLABELLED, class_of
from robust_clip.data.names import fold, tidy, unpadded
from robust_clip.data.reading import Reading
from robust_clip.data.tables import list_cells, table_files
from robust_clip.data.tables.table import Table, as_texts, cell_text
from robust_clip.experiment.label_names import PART_HEADINGS, TAG_VALUES
from robust_clip.experiment.settings import Settings
from robust_clip.experiment.user_code import Supplied
from robust_clip.fit.decisions import DROP


class _Line(NamedTuple):
    """`part` is the tag's name or the word's position, if `items` is only that one's label."""

    row: int
    items: list[str]
    where: str
    part: str = ""


def read(settings: Settings, dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """For each row of the training store: its true labels or UNLABELLED, and if it is dropped."""
    given, source = dataset.given_labels(), str(settings.checked)
    truth, dropped = np.full_like(given, UNLABELLED), np.zeros(len(given), bool)
    if isinstance(settings.checked, Supplied):
        lines = _of_mapping(settings.checked.value)
    else:
        lines = _of_file(source, settings, dataset)
    for line in lines:
        if not 0 <= (row := line.row) < len(given):
            raise InputError(f"{line.where}: rows are numbered 0 to {len(given) - 1:,}, not {row}.")
        is_tie = settings.target == "preference" and list(map(fold, line.items)) == ["tie"]
        if line.items == [DROP] or is_tie:
            dropped[row] = True
            continue
        found = _labels(line, dataset)
        if ((found >= 0) & (truth[row] >= 0) & (found != truth[row])).any():
            raise InputError(f"{line.where} contradicts an earlier line on row {row}. Keep one.")
        truth[row] = np.where(found < 0, truth[row], found)
    if settings.target == "tokens":
        truth[given < 0] = UNLABELLED  # A judge has features only for the words that have a label.
    truth[dropped] = UNLABELLED
    if truth.max() < 0 and not dropped.any():
        raise InputError(f"--checked={source} decides no row.")
    return truth, dropped


def _of_mapping(checked: object) -> Iterator[_Line]:
    if not isinstance(checked, Mapping):
        raise InputError("checked must map row numbers to true labels, as in {17: ['a', 'b']}.")
    for row, label in checked.items():
        if isinstance(row, bool) or not isinstance(row, int | np.integer):
            raise InputError(f"checked names row {row!r}, but rows are numbered from 0.")
        items = label if isinstance(label, list | tuple | set | np.ndarray) else [label]
        if label is not None:
            yield _Line(int(row), list(map(cell_text, items)), f"checked, row {row}")


def _of_file(source: str, settings: Settings, dataset: Dataset) -> Iterator[_Line]:
    if not (path := pathlib.Path(source).expanduser()).is_file():
        raise InputError(
            f"--checked={source}: there is no such file. `fit` has one class for each row, so its "
            f"workdir cannot serve --target={settings.target}."
        )
    reading = Reading(encoding=settings.reading.encoding)
    table = table_files.open_table(path, ["row", "label"], reading, whole=["label"])
    if not (header := table.find("label")):
        raise table.lacks("label", "It must hold the true labels of the rows that were checked.")
    part = table.find(PART_HEADINGS.get(str(settings.target), "\0"))
    parts = as_texts(table.columns[part]).tolist() if part else [""] * len(table)
    if settings.target == "tags":
        cells = list_cells.names(table, header, dataset.layout.spaced_tags)
    else:
        cells = list_cells.words(table, header)
    blank = as_texts(table.columns[header]).str.strip() == ""
    rows = _rows(table, dataset)
    for index in np.flatnonzero(~blank).tolist():  # A blank decides nothing.
        place = table.place([index]) if table.lines is None else f"line {table.lines[index]}"
        where = f"{source}, {place}"  # Its "row" could be taken for that of the data.
        if isinstance(row := rows[index], str):
            raise InputError(f"{where}: {row!r} names no one row of the training data.")
        yield _Line(row, cells[index] or [], where, tidy(parts[index]))


def _rows(table: Table, dataset: Dataset) -> list[int | str]:
    """Each line's row, by its id if the file has ids. If there is no such row, what it says."""
    heading, ids = dataset.ids or ("", ())
    if heading and heading != "row" and (header := table.find(heading)):
        row_of: dict[str, int | None] = {}
        for row, name in enumerate(map(unpadded, map(tidy, ids))):
            row_of[name] = None if name in row_of else row
        texts = as_texts(table.columns[header]).tolist()
        found = [row_of.get(unpadded(tidy(text.removeprefix("'")))) for text in texts]
        if None not in found or "row" not in table.columns or None not in row_of.values():
            return [text if row is None else row for text, row in zip(texts, found, strict=True)]
    if not (header := table.find("row")):
        raise table.lacks("row", "It must number the checked rows from 0, as suspects.csv does.")
    texts = list(map(tidy, as_texts(table.columns[header])))
    return [int(text) if text.isdecimal() else text for text in texts]


def _labels(line: _Line, dataset: Dataset) -> np.ndarray:
    """What a line says of each of its row's labels, or UNLABELLED."""
    if dataset.layout.target == "tags":
        return _tags(line, dataset)
    if dataset.layout.target == "preference":
        return np.array(_class(" ".join(line.items), dataset.classes, line))
    one_row = Split(dataset.train.store, np.array([line.row]), np.zeros(1))
    places = np.flatnonzero(words.at_words(one_row)[0])
    found = np.full(dataset.train.labels.shape[1], UNLABELLED)
    if line.part:
        if not line.part.isdecimal() or int(line.part) >= len(places):
            raise InputError(f"{line.where}: row {line.row} has no word at position {line.part}.")
        places = places[[int(line.part)]]
    elif not isinstance(one_row.store, words.Pieces):  # An array's padding need not be listed.
        places = places[: len(line.items)]
    if len(line.items) != len(places):
        raise InputError(
            f"{line.where} has {len(line.items)} labels for {len(places)} words of row {line.row}."
        )
    found[places] = [
        UNLABELLED if item in ("", *list_labels.PADDING) else _class(item, dataset.classes, line)
        for item in line.items
    ]
    return found


def _tags(line: _Line, dataset: Dataset) -> np.ndarray:
    names, items = dataset.classes, line.items
    if line.part and items:  # On any line, [] is about the whole row.
        found = np.full(len(names), UNLABELLED)
        found[_class(line.part, names, line)] = _class(" ".join(items), TAG_VALUES, line)
        return found
    column = list_labels.Lists([items], line.where, lambda _: "its label")
    if dataset.layout.multi_hot and list_labels.is_multi_hot(column):
        width = len(names) - dataset.unseen_classes
        return np.pad(list_labels.multi_hot(column, width)[0], (0, dataset.unseen_classes))
    return np.isin(range(len(names)), [_class(item, names, line) for item in items]).astype(int)


def _class(text: str, names: Sequence[str], line: _Line) -> int:
    if (found := class_of(text, names)) == UNLABELLED:
        raise InputError(
            f"{line.where}: {text!r} is none of {listing(map(repr, names))}."
            f"{suggestion(text, names)}"
        )
    return found
