"""--target=tags: a list of names for each row, a row of 0s and 1s, or a column for each tag."""

import dataclasses
import functools
import re
from collections.abc import Sequence

from robust_clip._src.errors import InputError
from robust_clip._src.notes import Caution
from robust_clip.data import list_labels
from robust_clip.data.dataset import Dataset
from robust_clip.data.datasets import Request, listed, memory
from robust_clip.data.list_labels import Encoded, Lists
from robust_clip.data.tables import frames, list_cells
from robust_clip.data.tables.table import Table, as_texts

_USUAL = ("label", "labels", "tags")


def load(source: object, request: Request) -> Dataset:
    names, trained = listed.label_names(request, _USUAL), request.layout
    whole = [*names, *filter(None, [request.clean_label])]
    # A few rows of the names 0 and 1 could pass for multi-hot, so a split follows its data.
    may_be_multi_hot = trained.multi_hot or not request.split
    encode = functools.partial(
        list_labels.of_tags, settled=bool(request.split), may_be_multi_hot=may_be_multi_hot
    )
    if (table := listed.open_table(source, request, whole)) is None:
        held = listed.open_arrays(source, request)
        dataset = listed.of_arrays(held, encode, request)
        y = None if request.split else held.as_given(request.label or held.require("y_train", "y"))
        if memory.is_frame(y) and dataset.layout.multi_hot:
            return dataclasses.replace(dataset, classes=tuple(map(str, frames.as_pandas(y))))
        return dataset
    headers = next(filter(None, (_headers(table, name) for name in names)), None)
    if not headers:
        raise table.lacks(names[0], "Name the column of tags with --label, or several as a:b:c.")
    every = [headers]
    if request.clean_label:
        if not (of_truth := _headers(table, request.clean_label)):
            raise table.lacks(request.clean_label, "--clean_label names the column of true tags.")
        every.append(of_truth)
    columns = [_lists(table, own) for own in every]
    if len(headers) > 1:
        labels = [list_labels.multi_hot(column, len(headers)) for column in columns]
        found = Encoded(labels, _trained_names(headers, request), [], multi_hot=True)
    else:
        found = encode(columns)
    taken = [name for own in every for name in own]
    return listed.of_table(table, [*taken, *_other_tags(table, taken, found)], found, request)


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


def _lists(table: Table, headers: list[str]) -> Lists:
    source = f"Column {':'.join(headers)!r} of {table.source}"
    if len(headers) == 1:
        return Lists(list_cells.names(table, headers[0]), source, table.place)
    columns = (as_texts(table.columns[header]).tolist() for header in headers)
    return Lists(list(zip(*columns, strict=True)), source, table.place)


def _other_tags(table: Table, taken: list[str], found: Encoded) -> list[str]:
    """Columns such as clean_label, which would give the tags away if they were features."""
    words = set(re.findall(r"\w+", " ".join(found.classes))) | {"0", "1"}
    others = [
        name
        for name, cells in table.columns.items()
        if name not in taken and re.search("(?i)label|tag", name)
        if set(re.findall(r"\w+", " ".join(as_texts(cells[:1000])))) <= words
    ]
    if others and len(others) + len(taken) == len(table.columns):
        raise InputError(f"{table.source} has only columns of tags, and none to learn from.")
    for name in dict.fromkeys(name.partition("[")[0] for name in others):
        table.notes.append(Caution(f"Column {name!r} holds tags too, so it is left out."))
    return others
