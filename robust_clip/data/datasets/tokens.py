"""--target=tokens: sentences as lists of words, or as arrays, with a label for each word.

A table keeps its words in one column, `tokens`, as JSON.
"""

import dataclasses
import functools
import json
import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from robust_clip._src.errors import InputError
from robust_clip.data import list_labels
from robust_clip.data.dataset import Dataset, Split
from robust_clip.data.datasets import Request, listed
from robust_clip.data.list_labels import Lists
from robust_clip.data.tables import conll, list_cells
from robust_clip.data.tables.conll import WORDS
from robust_clip.data.tables.table import Table, text_series

_USUAL = ("label", "labels", "ner_tags", "tags")


def load(source: object, request: Request) -> Dataset:
    names = listed.label_names(request, _USUAL)
    whole = [*WORDS, *names, *filter(None, [request.clean_label])]
    table = conll.open_file(source, request.reading) if isinstance(source, pathlib.Path) else None
    if table is None:
        table = listed.open_table(_as_records(source, request), request, whole)
    encode = functools.partial(
        list_labels.of_words, settled=bool(request.split), no_label=request.reading.no_label
    )
    if table is None:
        return _of_arrays(source, encode, request)
    table, lengths = _with_words(table)
    if not request.labelled:
        return Dataset.without_labels(dataclasses.replace(table, notes=[]), table.notes)
    if len(table) > 1 and lengths.max() == 1:
        raise InputError(
            f"{table.source} has one word in each row. Put each sentence's words in one row, as a "
            "list, or write a CoNLL file with a blank line between sentences."
        )
    if not (header := next(filter(None, map(table.find, names)), None)):
        raise table.lacks(names[0], "Name the column of the words' labels with --label.")
    taken = [header]
    if request.clean_label:
        if not (of_truth := table.find(request.clean_label)):
            raise table.lacks(request.clean_label, "--clean_label names the true labels.")
        taken.append(of_truth)
    found = encode([_labels(table, name, lengths) for name in taken])
    return listed.of_table(table, taken, found, request)


def _as_records(source: Any, request: Request) -> object:
    """Sentences that a caller holds as lists of words, alone or as (sentences, labels)."""

    def are_sentences(x: Any) -> bool:
        is_column = getattr(x, "ndim", 0) == 1 and x.dtype.kind in "OUT"  # Of pandas or NumPy.
        cells = list(x) if isinstance(x, list | tuple) or is_column else []
        firsts = (cell[0] for cell in cells if hasattr(cell, "__len__") and len(cell))
        return bool(cells) and not isinstance(cells[0], dict) and isinstance(next(firsts, ""), str)

    if not request.labelled and are_sentences(source):
        return [{WORDS[0]: words} for words in source]
    if isinstance(source, tuple) and source and are_sentences(source[0]):
        if len(source) != 2 or len(source[0]) != len(source[1]):
            raise InputError(
                "Give words as (sentences, labels), two lists of one length, and any test "
                "sentences as test_data."
            )
        return [{WORDS[0]: words, "label": labels} for words, labels in zip(*source, strict=True)]
    return source


def _with_words(table: Table) -> tuple[Table, np.ndarray]:
    """The table with its words in their one form, and how many each row has."""
    if not (header := next(filter(None, map(table.find, WORDS)), None)):
        raise table.lacks(WORDS[0], "It must hold each sentence's list of words.")
    sentences = [words or [] for words in list_cells.words(table, header)]
    texts = text_series([json.dumps(words, ensure_ascii=False) for words in sentences])
    others = {name: cells for name, cells in table.columns.items() if name != header}
    return table.with_columns({WORDS[0]: texts} | others), np.array(list(map(len, sentences)))


def _labels(table: Table, header: str, lengths: np.ndarray) -> Lists:
    source = f"Column {header!r} of {table.source}"
    found = Lists(list_cells.words(table, header), source, table.place)
    if (ragged := np.flatnonzero((found.lengths != lengths) & ~found.blank)).size:
        raise InputError(
            f"{source} needs one label for each word, which it lacks in {table.place(ragged)}. "
            f"The first has {lengths[ragged[0]]} words and {found.lengths[ragged[0]]} labels."
        )
    return found


def _of_arrays(source: object, encode: listed.Encode, request: Request) -> Dataset:
    """x is [sentences, words, ...], and y is [sentences, words] with -1 or -100 for padding."""
    held = listed.open_arrays(source, request)
    held.layout = dataclasses.replace(held.layout, as_given=True)
    if not request.labelled:
        x = held.features(held.require("x_test", "x", "x_train"))
        return Dataset.without_labels(x, held.notes)
    return listed.of_arrays(held, encode, request).with_labels(_as_wide_as_features)


def places_of(shape: Sequence[int], dtype: np.dtype) -> int:
    """How many words each sentence of an array has room for. A dict of arrays has its first's."""
    shape = dtype[0].shape if dtype.names else shape
    if not shape:
        raise InputError("With --target=tokens, x must be [sentences, words, ...].")
    return shape[0]


def _as_wide_as_features(split: Split) -> np.ndarray:
    places, width = places_of(split.example_shape, split.store.dtype), split.labels.shape[1]
    if width > places:
        raise InputError(f"x has room for {places} words in a sentence, and y has {width} labels.")
    return np.pad(split.labels, [(0, 0), (0, places - width)], constant_values=-1)
