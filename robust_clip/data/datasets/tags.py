"""--target=tags: a list of names for each row, a row of 0s and 1s, or a column for each tag."""

import dataclasses
import functools
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from robust_clip._src.notes import Caution
from robust_clip.data import list_labels
from robust_clip.data.dataset import Dataset
from robust_clip.data.datasets import Request, listed
from robust_clip.data.list_labels import Encoded, Lists
from robust_clip.data.names import is_named_as_label
from robust_clip.data.reading import COLUMN_FLAGS, ColumnNames
from robust_clip.data.tables import list_cells
from robust_clip.data.tables.table import Table, as_texts

_USUAL = ("label", "labels", "tags")
_SPACED = (
    "The tags are taken to be separated by spaces. If a tag has a space in it, separate them by "
    "semicolons, or write lists."
)
# With fewer rows, a column may equal a tag by chance.
_FEWEST_ROWS = 20


def load(source: object, request: Request) -> Dataset:
    names, trained = listed.label_names(request, _USUAL), request.layout
    whole = [*names, *filter(None, [request.clean_label])]
    # A few rows of the names 0 and 1 could pass for multi-hot, so a split follows its data.
    may_be_multi_hot = trained.multi_hot or not request.split
    encode = functools.partial(
        list_labels.of_tags, settled=bool(request.split), may_be_multi_hot=may_be_multi_hot
    )
    if (table := listed.open_table(source, request, whole)) is None:
        return listed.of_arrays(listed.open_arrays(source, request), encode, request)
    headers = next(filter(None, (_headers(table, name) for name in names)), None)
    if not headers:
        raise table.lacks(names[0], "Name the column of tags with --label, or several as a:b:c.")
    every = [headers]
    if request.clean_label:
        if not (of_truth := _headers(table, request.clean_label)):
            raise table.lacks(request.clean_label, "--clean_label names the column of true tags.")
        every.append(of_truth)
    spaced = trained.spaced_tags if request.split else list_cells.are_spaced(table, headers[0])
    if spaced and not request.split:
        table.notes.append(Caution(_SPACED))
    found = encode([_lists(table, own, spaced) for own in every])
    if len(headers) > 1:
        found = found._replace(classes=_trained_names(headers, request))
    taken = [name for own in every for name in own]
    taken += [] if request.split else _copies(table, taken, found, request)
    dataset = listed.of_table(table, taken, found, request)
    return dataclasses.replace(
        dataset, layout=dataclasses.replace(dataset.layout, spaced_tags=spaced)
    )


def _trained_names(headers: Sequence[str], request: Request) -> tuple[str, ...]:
    """Columns of true tags have headers of their own, and stand for the given ones in order."""
    given = [name for name in request.label_names if name.count(":") == len(headers) - 1]
    return tuple(given[-1].split(":") if given else headers)


def _headers(table: Table, name: str) -> list[str]:
    """Those of one column of lists, or of a:b:c; none if the table lacks it."""
    if header := table.find(name):
        return [header]
    parts = {part: table.find(part) for part in name.split(":")}
    if any(parts.values()) and (lacking := [part for part, found in parts.items() if not found]):
        raise table.lacks(lacking[0], f"{name} names a column for each tag.")
    return [header for header in parts.values() if header]


def _lists(table: Table, headers: list[str], spaced: bool) -> Lists:
    source = f"Column {':'.join(headers)!r} of {table.source}"
    if len(headers) == 1:
        return Lists(list_cells.names(table, headers[0], spaced), source, table.place)
    columns = (as_texts(table.columns[header]).tolist() for header in headers)
    return Lists(list(zip(*columns, strict=True)), source, table.place, tuple(headers))


def _copies(table: Table, taken: list[str], found: Encoded, request: Request) -> list[str]:
    """Columns such as clean_label, which would give the tags away if they were features."""
    words = set(re.findall(r"[^\W\d]\w*", " ".join(found.classes)))
    named = {name for flag in COLUMN_FLAGS for name in _parts(getattr(request.reading, flag))}
    declared = {*taken, *map(table.find, named)}
    free = [n for n in table.columns if n not in declared and n.partition("[")[0] not in named]
    labels = found.labels[0]

    def holds_tags(name: str) -> bool:
        cells = as_texts(table.columns[name])
        own = set(re.findall(r"\w+", " ".join(cells[:1000])))
        if own and len(table) >= _FEWEST_ROWS and _copies_a_tag(cells, labels):
            return True
        if own <= {"0", "1", "True", "False"}:
            return bool(own) and is_named_as_label(name)
        return own <= words or (own <= set(found.classes) and is_named_as_label(name))

    copies = list(filter(holds_tags, free))
    if len(copies) + len(taken) == len(table.columns):
        return []  # They are all that there is to learn from.
    for name in dict.fromkeys(name.partition("[")[0] for name in copies):
        note = f"Column {name!r} holds tags too, so it is left out. --categorical would keep it."
        table.notes.append(Caution(note))
    return copies


def _copies_a_tag(cells: pd.Series, labels: np.ndarray) -> bool:
    """Whether it has two values, such as yes and no, of which one says that some tag is present."""
    if len(values := cells.unique()) != 2:
        return False
    marks = ((cells == value).to_numpy(bool)[:, None] for value in values)
    is_mixed = (labels == 0).any(0) & (labels == 1).any(0)
    return any((((labels < 0) | (labels == mark)).all(0) & is_mixed).any() for mark in marks)


def _parts(names: ColumnNames) -> Sequence[str]:
    return [names, *names.split(":")] if isinstance(names, str) else names
