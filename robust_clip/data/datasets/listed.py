"""What the readers of tags, words and pairs share: tables that keep their lists, and arrays."""

import dataclasses
import pathlib
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pandas as pd

from robust_clip._src.errors import InputError, listing
from robust_clip.data.dataset import Dataset, Examples, Layout, Split
from robust_clip.data.datasets import Request, arrays, memory
from robust_clip.data.list_labels import Encoded, Lists
from robust_clip.data.tables import frames, table_files
from robust_clip.data.tables.table import Table, cell_text

# From the labels, then any true ones, then those of any test split, to their numbers.
Encode = Callable[[Sequence[Lists]], Encoded]


def open_table(source: object, request: Request, whole: Sequence[str]) -> Table | None:
    """A file, a DataFrame or a list of dicts, whose `whole` columns keep their lists. Else None."""
    if isinstance(source, pathlib.Path):
        return table_files.open_table(source, whole, request.reading, whole)
    if isinstance(source, list) and source and all(isinstance(row, Mapping) for row in source):
        source = pd.DataFrame(source, dtype=object)
    name = f"{request.split}_data" if request.split else "The DataFrame"
    return frames.from_frame(name, source, whole, whole) if memory.is_frame(source) else None


def open_arrays(source: object, request: Request) -> arrays.Arrays:
    if not isinstance(source, arrays.Arrays):
        source = memory.as_arrays(source if request.labelled else {"x": source}, request)
    return source


def label_names(request: Request, usual: Sequence[str]) -> list[str]:
    """What the column of given labels may be called, in order of preference."""
    if request.split:
        return list(dict.fromkeys([*request.label_names, *usual]))
    return [request.label] if request.label else list(usual)


def of_table(table: Table, taken: Sequence[str], found: Encoded, request: Request) -> Dataset:
    """The data set whose labels were in the columns `taken`, of which the first names them."""
    rest = {name: cells for name, cells in table.columns.items() if name not in taken}
    if not rest:
        raise InputError(f"{table.source} has no column to learn from.")
    store = dataclasses.replace(table, columns=rest, notes=[])
    layout = Layout("table", label=taken[0])
    return _dataset(store, found._replace(notes=table.notes + found.notes), layout, None, request)


def of_arrays(held: arrays.Arrays, encode: Encode, request: Request) -> Dataset:
    """From x_train and y_train, with x_test and y_test if both are there; or from x and y."""
    if request.split:
        x_name, y_name = arrays.names_of_split(held, request)
    else:
        x_name = held.require("x_train", "x")
        y_name = request.label or held.require("y_train", "y")
    x, test, used = held.features(x_name), None, [x_name, y_name, request.clean_label]
    columns = [lists_of(held, held.require(name), x.shape[0]) for name in used[1:] if name]
    if not request.split and (x_test := held.find("x_test")) and (y_test := held.find("y_test")):
        test, used = held.features(x_test), [*used, x_test, y_test]
        columns.append(lists_of(held, y_test, test.shape[0]))
    found = encode(columns)
    notes = [*held.notes, *found.notes, *([] if request.split else held.note_unused(used))]
    return _dataset(x, found._replace(notes=notes), held.layout, test, request)


def lists_of(held: arrays.Arrays, name: str, count: int) -> Lists:
    """An array with a row for each example, or a list of lists."""
    value, source = held.as_given(name), f"{name} in {held.source}"
    headers = tuple(map(str, frames.as_pandas(value))) if memory.is_frame(value) else ()
    if hasattr(value, "toarray"):  # A sparse matrix, as scikit-learn's binariser can give.
        value = value.toarray()
    rows = value if isinstance(value, list | tuple) else np.asarray(value).tolist()
    if not isinstance(rows, list | tuple) or len(rows) != count:
        raise InputError(f"{source} needs a row of labels for each of {count:,} examples.")
    for row, cell in enumerate(rows):
        if cell is not None and not isinstance(cell, list | tuple | set | np.ndarray):
            raise InputError(f"{source} needs a list for each example, and row {row} is {cell!r}.")
    cells = [None if cell is None else list(map(cell_text, cell)) for cell in rows]
    return Lists(cells, source, lambda at: f"row {listing(at)}", headers)


def _dataset(
    x: Examples, found: Encoded, layout: Layout, x_test: "Examples | None", request: Request
) -> Dataset:
    layout = dataclasses.replace(layout, target=request.layout.target, multi_hot=found.multi_hot)
    test = None if x_test is None else Split.labelled(x_test, found.labels[-1])
    notes = list(found.notes)
    if (blank := np.flatnonzero(found.labels[0].max(1, initial=-1) < 0)).size:
        notes.append(f"Rows left out for having no label: {len(blank):,} ({listing(blank)}).")
    dataset = Dataset.of(x, found.labels[0], found.classes, notes, layout, test=test)
    if not len(dataset.train):
        raise InputError(f"{getattr(x, 'source', 'The data')} has no row with a label.")
    if not request.clean_label:
        return dataset
    if found.labels[1].shape != found.labels[0].shape:
        raise InputError(f"{request.clean_label} must have as many labels in a row as the others.")
    return dataset.with_truth(found.labels[1], f"--clean_label={request.clean_label}")
