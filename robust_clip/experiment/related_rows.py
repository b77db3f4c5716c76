"""--group: finds the rows that must stay on one side of the test and validation splits.

A model that is tested on a copy of a training row, or on another visit of the same patient, is
credited with what it only remembers. Rows are compared as the file has them, and not as a
pretrained model sees them, so that models which read the same columns get the same split.
"""

# Tables, text and SciPy's graphs need libraries that other runs need not wait for.
# ruff: noqa: PLC0415

import dataclasses
import math
import pathlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib import recfunctions

from robust_clip._src.errors import listing
from robust_clip.data.dataset import Dataset, Examples, Pairs, Rows, Split
from robust_clip.data.features.featuriser import Featurised
from robust_clip.data.features.preprocessing import Preprocessing
from robust_clip.data.pictures.crops import Crop, CroppedRows
from robust_clip.data.pictures.files import Pictures
from robust_clip.data.pictures.pixels import Range
from robust_clip.data.reading import Reading

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

    from robust_clip.data.tables.table import Table

AUTOMATIC, ROW_BY_ROW = "auto", "none"
# Copies show in a thumbnail, and in this many characters from each end of a text.
_THUMBNAIL, _TEXT_END, _MOST_TERMS = Crop(12, 12), 500, 8_000
# A row that makes up over this share of the data, and has more copies than this, is a common case
# that new data will hold too.
_COMMON_SHARE, _FEW_COPIES = 0.05, 4
# A group that is larger than this share of the rows cannot be held out for testing.
_LARGEST_GROUP = 0.2
# The features are standardised by a sample of about this many values.
_SAMPLE_VALUES = 2**22


@dataclasses.dataclass(frozen=True)
class Related:
    """A number for each row of the training store, the same for related rows; and why they are."""

    codes: np.ndarray
    note: str


def group_columns(raw: Dataset, reading: Reading) -> tuple[tuple[str, ...], list[str]]:
    """The columns that --group names, and those that `fit` would take for groups too; and notes."""
    if reading.group == ROW_BY_ROW:
        return (), []
    named = () if reading.group == AUTOMATIC else reading.group
    if raw.layout.kind != "table":
        return (named,) if isinstance(named, str) else named, []  # Featurising will refuse any.
    from robust_clip.data.features import grouping, leaks, roles
    from robust_clip.data.tables.table import Table

    table = dataclasses.replace(raw.train.store_as(Table), notes=[]).take(raw.train.rows)
    found = roles.declared(table, dataclasses.replace(reading, group=named))
    labels = raw.train.labels
    chosen, notes = list(found.groups), []
    roles.add_groups(found, table, labels)
    codes = {name: roles.codes_of(table.columns[name]) for name in found.groups}

    def largest(names: list[str]) -> float:
        groups = grouping.joined([codes[name] for name in names], len(labels))
        return np.bincount(groups).max() / len(labels)

    # Users and products cross, and together would join all rows. The leakier one goes first.
    for name in sorted(
        found.groups[len(chosen) :], key=lambda n: -leaks.agreement(codes[n], labels)
    ):
        if not chosen or largest([*chosen, name]) <= max(_LARGEST_GROUP, largest(chosen)):
            chosen.append(name)
        else:
            notes.append(
                f"Rows with the same {name!r} are not kept together, since with "
                f"{listing(map(repr, chosen))} that would join too many. To test on new values of "
                f"it instead, give --group={name}."
            )
    return tuple(chosen), notes


def find(raw: Dataset, dataset: Featurised) -> Related | None:
    """None if every training row of `dataset`, which is `raw` as features, stands alone."""
    from robust_clip.data.features import grouping

    rows, names = dataset.train.rows, dataset.featuriser.groups
    declared, reasons = [], []
    if names:
        from robust_clip.data.features import roles
        from robust_clip.data.tables.table import Table

        columns = raw.train.store_as(Table).columns
        declared = [roles.codes_of(columns[name])[rows] for name in names]
        reasons.append(f"rows with the same {' or '.join(map(repr, names))}")
    if isinstance(dataset.train.store, Pairs):
        return _of_pairs(raw, rows, declared, reasons)
    split, terms = _compared(raw.examples, dataset)
    found = grouping.find(split, terms, declared, max(_FEW_COPIES, _COMMON_SHARE * len(rows)))
    if found.repeats:
        reasons.append(f"identical rows ({found.repeats:,} repeat another)")
    if found.near_copies:
        reasons.append(f"near-copies ({found.near_copies:,} rows)")
    return _related(raw, rows, found.of_row, reasons)


def _of_pairs(
    raw: Dataset, rows: np.ndarray, declared: list[np.ndarray], reasons: list[str]
) -> Related | None:
    """A model remembers an item's reward, so pairs that share one stay together if they can."""
    from scipy import sparse

    from robust_clip.data.datasets.preference import PROMPT
    from robust_clip.data.features import grouping, pairs
    from robust_clip.data.tables.table import Table

    items, index = pairs.items_of(raw.examples)
    index, prompts = index[rows], None
    if isinstance(items, Rows):
        every = Split.whole(_Vectors(items), np.zeros(items.shape[0]))
        index = np.unique(grouping.digests(every, None), return_inverse=True)[1][index]
    else:
        assert isinstance(items, Table)
        if PROMPT in items.columns:
            prompts = pairs.text_codes(items, PROMPT)[index[:, 0]]
        index = pairs.text_codes(items, pairs.RESPONSE)[index]  # It is remembered under any prompt.
    graph = sparse.coo_matrix((np.ones(len(index)), index.T), (items.shape[0],) * 2)
    linked = sparse.csgraph.connected_components(graph, directed=False)[1][index[:, 0]]
    same = np.unique(np.sort(index), axis=0, return_inverse=True)[1]
    options = {"pairs that share an item": [linked]}
    if prompts is not None:  # The strictest comes first.
        options = {
            "pairs that share a prompt or an item": [prompts, linked],
            "pairs with the same prompt or the same two items": [prompts, same],
            "pairs with the same prompt": [prompts],
        } | options
    for reason, codes in options.items():
        of_row = grouping.joined([*declared, *codes], len(rows))
        if np.bincount(of_row).max() <= _LARGEST_GROUP * len(rows):
            return _related(raw, rows, of_row, [*reasons, reason])
    of_row = grouping.joined([*declared, same], len(rows))
    found = _related(raw, rows, of_row, [*reasons, "pairs of the same two items"], always=True)
    assert found
    note = "Shared items join too many pairs, so the test pairs have items that were trained on."
    return Related(found.codes, f"{note} {found.note}")


def _related(
    raw: Dataset, rows: np.ndarray, of_row: np.ndarray, reasons: list[str], always: bool = False
) -> Related | None:
    if (count := len(np.unique(of_row))) == len(rows) and not always:
        return None
    codes = np.full(raw.train.store.shape[0], -1)
    codes[rows] = of_row
    return Related(
        codes,
        f"Kept on one side of every split: {listing(reasons)}. That makes {count:,} groups of the "
        f"{len(rows):,} rows. --group=none splits row by row.",
    )


@dataclasses.dataclass(frozen=True)
class _Vectors:
    """Examples of any shape as rows of numbers, a block at a time.

    They are float64, so that processors which round differently still find the same copies.
    """

    store: Rows
    preprocessing: Preprocessing | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.store.shape[0], self[np.arange(1)].shape[1]

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float64)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        x = self.store[rows]
        x = recfunctions.structured_to_unstructured(x) if x.dtype.names else x
        x = x.reshape(len(x), math.prod(x.shape[1:])).astype(np.float64)
        if self.preprocessing:
            return self.preprocessing.standardised(x).astype(np.float64)
        return np.nan_to_num(x)


def _compared(examples: Examples, dataset: Featurised) -> tuple[Split, "csr_matrix | None"]:
    """The training rows as vectors whose distances mean something, and any terms of their texts."""
    train, deep, terms = dataset.train, dataset.featuriser.deep, None
    if isinstance(examples, Pictures):
        thumbnails = _Vectors(_thumbnails(examples.files, train.rows, deep))
        return Split.whole(thumbnails, train.labels), None
    if isinstance(examples, Rows):
        split = dataclasses.replace(train, store=examples)
    else:
        split, terms = _of_table(examples, dataset)
    if len(split.example_shape) != 1 or split.store.dtype.names:
        return dataclasses.replace(split, store=_Vectors(split.store)), None
    sample = split.spread(max(256, _SAMPLE_VALUES // max(1, split.example_shape[0])))
    vectors = _Vectors(split.store, Preprocessing.fit(sample))
    return dataclasses.replace(split, store=vectors), terms


def _of_table(table: "Table", dataset: Featurised) -> tuple[Split, "csr_matrix | None"]:
    featuriser, train = dataset.featuriser, dataset.train
    if not featuriser.has_media:
        return train, None
    from robust_clip.data.features import columns, media, ngrams
    from robust_clip.data.features.tables import TableFeaturiser

    table = columns.select(dataclasses.replace(table, notes=[]), featuriser.columns)
    labelled, x, terms = table.take(train.rows), np.zeros((len(train), 0)), None
    if isinstance(featuriser, TableFeaturiser):  # A pretrained model reads no plain columns.
        x = columns.apply(labelled, featuriser.columns, featuriser.decimal_mark, new_rows=False)
    if files := media.paths_in(table, featuriser.columns):
        x = np.concatenate([x, _thumbnails(files, train.rows, featuriser.deep)], 1)
    if texts := media.joined_texts(labelled, featuriser.columns):
        ends = [f"{text[:_TEXT_END]} {text[_TEXT_END:][-_TEXT_END:]}" for text in texts]
        learnt = ngrams.learn(ends, _MOST_TERMS)
        terms = ngrams.apply(ends, learnt).astype(np.float64)
    return Split.whole(x, train.labels), terms


def _thumbnails(
    files: Sequence[pathlib.Path | None], rows: np.ndarray, deep: Range | None
) -> np.ndarray:
    """A row that names no picture is black."""
    x = np.zeros((len(rows), 3 * _THUMBNAIL.side**2), np.uint8)
    has_one = np.array([files[row] is not None for row in rows])
    named = [file for row in rows if (file := files[row])]
    pictures = CroppedRows(named, _THUMBNAIL, deep, drafts=True)[np.arange(len(named))]
    x[has_one] = pictures.reshape(len(pictures), x.shape[1])
    return x
