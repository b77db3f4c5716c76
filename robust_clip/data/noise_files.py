"""Reads the files that describe label noise: a transition matrix, or the labels themselves."""

import json
import pathlib
from collections.abc import Sequence

import numpy as np

from robust_clip import noise
from robust_clip._src.errors import InputError, listing, suggestion
from robust_clip._src.notes import Note, about
from robust_clip.data.dataset import Split
from robust_clip.data.datasets import arrays
from robust_clip.data.labels import MAX_CLASSES, UNLABELLED, class_of
from robust_clip.data.names import tidy
from robust_clip.data.reading import Reading
from robust_clip.data.tables import table_files
from robust_clip.data.tables.numerals import Numerals
from robust_clip.data.tables.table import as_texts, text_series

_LABEL_COLUMNS = ("given_label", "noisy_label", "label")


def read_matrix(source: str, classes: Sequence[str], encoding: str | None = None) -> np.ndarray:
    """T[true, given] in the order of `classes`, from text, xlsx, .json or .npy."""
    path, name = pathlib.Path(source).expanduser(), f"The transition matrix in {source}"
    if not path.is_file():
        kinds = ("symmetric", "pair", "instance")
        raise InputError(
            f"--noise={source}: it must be {', '.join(kinds)} or the file of a transition matrix, "
            f"and there is no such file.{suggestion(source.lower(), kinds)}"
        )
    if path.suffix.lower() == ".npy":
        values = arrays.read_npy(path)
    elif path.suffix.lower() == ".json":
        try:
            values = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name} is not valid JSON: {error}.") from error
    else:
        values = _from_cells(
            table_files.open_cells(path, MAX_CLASSES + 20, encoding), classes, name
        )
    matrix = noise.check_matrix(values, name)
    if len(matrix) != len(classes):
        raise InputError(_wrong_size(name, len(matrix), len(matrix), classes))
    return matrix


def _from_cells(rows: list[tuple[int, list[str]]], classes: Sequence[str], name: str) -> np.ndarray:
    """Class names may head the columns, the rows or both, and then they set the order."""
    rows = [(line, [cell.strip() for cell in cells]) for line, cells in rows]
    rows = [row for row in rows if not row[1][0].startswith("#")]
    while rows and sum(map(bool, rows[0][1])) == 1 and np.isnan(_numbers(rows[0][1])).all():
        rows = rows[1:]  # A title.
    size = len(classes)
    width = max((max(i for i, c in enumerate(cells, 1) if c) for _, cells in rows), default=0)
    cells = np.array([(cells + [""] * width)[:width] for _, cells in rows], object)
    top, left = len(rows) - size, width - size
    column_order = row_order = list(range(size))
    if top in (0, 1) and left in (0, 1):
        if top:  # R writes no corner cell, so its header is one short.
            header = [cell for cell in cells[0] if cell][-size:]
            column_order = _order(header, classes)
        row_order = _order(cells[top:, 0], classes) if left else column_order
        column_order = column_order if top else row_order
    if top not in (0, 1) or left not in (0, 1) or not (row_order and column_order):
        named = len(rows) > 0 and np.isnan(_numbers(cells.ravel())).any()
        hint = " Any headings must be the names of those classes." if named else ""
        raise InputError(_wrong_size(name, len(rows), width, classes) + hint)
    values = _numbers(cells[top:, left:].ravel()).reshape(size, size)
    if (bad := np.argwhere(np.isnan(values))).size:
        row, column = bad[0] + (top, left)
        raise InputError(f"{name} has {cells[row, column]!r} on line {rows[row][0]}: not a number.")
    return values[np.ix_(np.argsort(row_order), np.argsort(column_order))]


def _numbers(cells: Sequence[str] | np.ndarray) -> np.ndarray:
    return Numerals(text_series(list(cells))).read(".")


def _order(headings: Sequence[str] | np.ndarray, classes: Sequence[str]) -> list[int]:
    """The class of each heading, or nothing unless they name every class once."""
    found = [class_of(heading, classes) for heading in headings]
    if sorted(found) == list(range(len(classes))):
        return found
    # pandas numbers the rows and columns of a matrix that has no names.
    plain = list(headings) == list(map(str, range(len(classes))))
    return list(range(len(classes))) if plain else []


def _wrong_size(name: str, rows: int, columns: int, classes: Sequence[str]) -> str:
    return (
        f"{name} is {rows} x {columns}, but the data has {len(classes)} classes "
        f"({listing(classes)}), so its size must be {len(classes)} x {len(classes)}."
    )


def read_labels(
    source: str, split: Split, classes: Sequence[str], encoding: str | None = None
) -> tuple[np.ndarray, list[Note]]:
    """The label of each row of `split`, from a .npy or a table; and notes on how it was read."""
    path, rows, notes = pathlib.Path(source).expanduser(), None, []
    if not path.is_file():
        raise InputError(f"--noisy_labels={source}: there is no such file.")
    if path.suffix.lower() == ".npy":
        texts = arrays.as_label_texts(arrays.read_npy(path))
    else:
        table = table_files.open_table(path, _LABEL_COLUMNS, Reading(encoding, header=True))
        column = next(filter(None, map(table.find, _LABEL_COLUMNS)), None)
        if column is None:
            raise table.lacks(_LABEL_COLUMNS[0], "Name the column of noisy labels so, or `label`.")
        texts = as_texts(table.columns[column]).tolist()
        if heading := table.find("row"):
            rows = Numerals(table.columns[heading]).read(".")
        notes = [about(source, note) for note in table.notes]
    total = split.store.shape[0]
    if rows is None:
        if len(texts) != total:
            raise InputError(
                f"{source} has {len(texts):,} labels, but the data has {total:,} training rows. "
                "Give one for each, in order, or number them from 0 in a column `row`."
            )
        rows = np.arange(total)
    usable = np.zeros(len(rows), bool)
    usable[np.unique(rows, return_index=True)[1]] = True
    if (bad := np.flatnonzero(~usable | ~np.isin(rows, np.arange(total)))).size:
        raise InputError(
            f"{source}: `row` must hold distinct numbers from 0 to {total - 1:,}, and its entry "
            f"{bad[0] + 1:,} does not."
        )

    written = np.full(total, "", object)
    written[rows.astype(int)] = texts
    code = {text: class_of(text, classes) for text in set(written[split.rows])}
    numbered = {str(index): index for index in range(len(classes))}
    if all(tidy(text) in numbered and code[text] == UNLABELLED for text in code):
        code = {text: numbered[tidy(text)] for text in code}
        notes.append(f"{source} holds class numbers, from 0, for {listing(classes)}.")
    labels = np.array([code[text] for text in written[split.rows]], np.int32)
    if (bad := split.rows[labels == UNLABELLED]).size:
        found = f"the label {written[bad[0]]!r}" if written[bad[0]].strip() else "no label"
        raise InputError(
            f"{source} has {found} for row {bad[0]}, which is trained on and needs one of "
            f"{listing(classes)}."
        )
    return labels, notes
