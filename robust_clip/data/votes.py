"""Reads several annotators' votes: from a long table, or from a column for each."""

import dataclasses
import pathlib

import numpy as np

from robust_clip._src.errors import InputError, listing
from robust_clip._src.notes import Caution, Note, about
from robust_clip.audit import Consensus, combine_votes
from robust_clip.data import labels, no_label, sources
from robust_clip.data.dataset import Dataset, Examples, Ids, Layout, Split
from robust_clip.data.datasets import Request, arrays, memory
from robust_clip.data.names import MISSING, fold, tidy
from robust_clip.data.pictures.files import Pictures, list_images
from robust_clip.data.reading import Reading
from robust_clip.data.tables import frames, table_files
from robust_clip.data.tables.table import Table, as_texts

# As they are called here, and then by crowd-kit.
_COLUMNS = {"item": "task", "annotator": "worker", "label": "label"}
_NO_VOTE = MISSING - {"none", "nil"}


@dataclasses.dataclass(frozen=True)
class Votes:
    """For each vote: the row of the training store, the annotator's name, and the class."""

    items: np.ndarray
    annotators: np.ndarray
    labels: np.ndarray

    def tally(self, shape: tuple[int, int]) -> np.ndarray:
        """Votes by row and class. Of one annotator's on a row, the last counts."""
        ballots = zip(self.items.tolist(), self.annotators.tolist(), strict=True)
        last, counts = dict(zip(ballots, self.labels, strict=True)), np.zeros(shape)
        np.add.at(counts, ([item for item, _ in last], list(last.values())), 1)
        return counts

    def consensus(self, num_classes: int, checked: np.ndarray) -> Consensus:
        """`checked` has, for each row, its true class or UNLABELLED."""
        classes = np.arange(num_classes)
        return combine_votes(
            self.items, self.annotators, self.labels, classes=classes, reviewed=checked
        )


@dataclasses.dataclass
class _Items:
    """The examples, before they have labels.

    Attributes:
      columns: By annotator, a vote or a blank for each row.
      test: A test split's features, whose labels are `tested`.
      truths: With --clean_label, each row's true label.
    """

    store: Examples
    layout: Layout
    notes: list[Note]
    ids: Ids | None = None
    columns: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    test: "Examples | None" = None
    tested: list[str] = dataclasses.field(default_factory=list)
    truths: list[str] = dataclasses.field(default_factory=list)


def read(
    source: object,
    data_dir: str | None,
    label: str | None,
    file: str | None,
    reading: Reading,
    clean_label: str | None = None,
    as_given: bool = False,
) -> tuple[Dataset, Votes | None]:
    """The data with any votes. With votes, each row that has one is labelled by the first."""
    request = Request("", data_dir, label, clean_label, reading, layout=Layout(as_given=as_given))
    found = _items(source, request, bool(file)) if sources.asks_for_votes(label, file) else None
    if found is None:
        return sources.read(source, data_dir, label, clean_label, reading, as_given=as_given), None
    size = found.store.shape[0]
    if file:
        items, annotators, texts = _long_table(file, size, found.ids, reading, found.notes)
    else:
        items = np.tile(np.arange(size), len(found.columns))
        annotators = np.repeat(list(found.columns), size)
        texts = [text for column in found.columns.values() for text in column]
    declared = reading.no_label and tidy(reading.no_label)
    cast = np.flatnonzero([fold(text) not in _NO_VOTE and tidy(text) != declared for text in texts])
    tested = ["" if tidy(text) == declared else text for text in found.tested]
    written = [*(texts[vote] for vote in cast.tolist()), *tested]
    codes, truth, classes, notes = labels.encode_with_truth(
        written, found.truths, "The votes", lambda at: f"votes {listing(at)}"
    )
    votes = Votes(items[cast], annotators[cast], codes[: len(cast)])
    first = np.full(size, labels.UNLABELLED, np.int32)
    first[votes.items[::-1]] = votes.labels[::-1]
    test = Split.labelled(found.test, codes[len(cast) :]) if found.test is not None else None
    notes = found.notes + notes + no_label.warnings(classes)
    dataset = Dataset.of(found.store, first, classes, notes, found.layout, found.ids, test)
    if clean_label:
        dataset = dataset.with_truth(truth, f"--clean_label={clean_label}")
    return dataset, votes


def agreed(dataset: Dataset, votes: Votes) -> Dataset:
    """The data with the consensus as its given labels, and its probabilities as the soft ones."""
    rows, size = dataset.train.rows, dataset.train.store.shape[0]
    found = votes.consensus(len(dataset.classes), np.full(size, labels.UNLABELLED))
    given, shares = np.full(size, labels.UNLABELLED, np.int32), np.zeros_like(found.probabilities)
    given[rows], shares[rows] = found.labels[rows], found.probabilities[rows]
    note = (
        f"The labels are the consensus of {found.votes.sum():,} votes by "
        f"{len(found.annotators):,} annotators, which is on average "
        f"{found.confidence[rows].mean():.1%} sure."
    )
    dataset = dataclasses.replace(
        dataset,
        soft_labels=shares.astype(np.float32),
        notes=(*dataset.notes, note, *map(Caution, found.doubts)),
    )
    if dataset.noisy_labels is None:
        return dataclasses.replace(dataset, train=dataset.train.relabel(given[rows]))
    return dataclasses.replace(dataset, noisy_labels=given)


def _items(source: object, request: Request, replaced: bool) -> _Items | None:
    """None if the label is one name with a colon in it, and no votes have `replaced` it."""
    label, notes = request.label, list[Note]()
    expected = [label, *label.split(":")] if label else []
    if memory.is_frame(source):
        frame = frames.as_pandas(source)
        layout = Layout("table", text_labels=memory.has_text_labels(frame, expected or ["label"]))
        table = frames.from_frame("The DataFrame", frame, expected)
        return _of_table(table, layout, request, replaced)
    if not isinstance(source, str):
        return _of_arrays(memory.as_arrays(source, request), request, replaced)
    if not sources.is_path(source):
        if replaced:
            raise InputError(f"--votes needs a file or folder of your own, not --dataset={source}.")
        return None
    if sources.holds_images(path := sources.existing(source)):
        dataclasses.replace(request, source=source).refuse_clean_label()
        pictures = Pictures(path, list_images(path, notes))
        return _Items(pictures, Layout("images"), notes, pictures.ids) if replaced else None
    if sources.holds_arrays(path):
        return _of_arrays(arrays.Arrays(path, request.layout.as_given), request, replaced)
    table = table_files.open_table(path, expected, request.reading)
    return _of_table(table, Layout("table"), request, replaced)


def _of_arrays(held: arrays.Arrays, request: Request, replaced: bool) -> _Items | None:
    if request.label in held.names and not replaced:
        return None
    names = request.label.split(":") if request.label else []
    x = held.features(held.require("x_train", "x"))
    columns = {name: held.labels(held.require(name), x.shape[0]) for name in names}
    found = _Items(x, held.layout, held.notes, columns=columns)
    if held.find("x_test") and held.find("y_test"):
        found.test = held.features(held.require("x_test"))
        found.tested = held.labels(held.require("y_test"), found.test.shape[0])
    if request.clean_label:
        found.truths = held.labels(held.require(request.clean_label), x.shape[0])
        names.append(request.clean_label)
    used = [held.find("x_train", "x"), *map(held.find, ("x_test", "y_test", *names))]
    found.notes += held.note_unused(used)
    return found


def _of_table(table: Table, layout: Layout, request: Request, replaced: bool) -> _Items | None:
    if request.label in table.columns and not replaced:
        return None
    clean = request.clean_label and _header(
        table, request.clean_label, "--clean_label names the column of true labels."
    )
    names = request.label.split(":") if request.label else []
    names = names or [name for name in table.columns if fold(name) == "label" and name != clean]
    headers = [_header(table, name, "--label names columns of labels.") for name in names]
    table.notes += [f"The votes replace the column {name!r}." for name in headers if replaced]
    rest = {name: cells for name, cells in table.columns.items() if name not in (*headers, clean)}
    found = _Items(dataclasses.replace(table, columns=rest, notes=[]), layout, table.notes)
    found.columns = {name: table.label_cells(name).tolist() for name in headers}
    found.truths = as_texts(table.columns[clean]).tolist() if clean else []
    if request.reading.id:
        name = _header(table, str(request.reading.id), "--id names a column.")
        found.ids = name, as_texts(table.columns[name]).tolist()
    return found


def _header(table: Table, name: str, advice: str) -> str:
    if not (header := table.find(name)):
        raise table.lacks(name, advice)
    return header


def _long_table(
    file: str, size: int, ids: Ids | None, reading: Reading, notes: list[Note]
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    path = pathlib.Path(file).expanduser()
    if not path.exists():
        raise InputError(f"--votes={file}: there is no such file.")
    table = table_files.open_table(path, list(_COLUMNS), Reading(reading.encoding, header=True))
    items, annotators, texts = (_column(table, *names) for names in _COLUMNS.items())
    notes += [about(file, note) for note in table.notes]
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
            Caution(
                f"Votes on unknown items are left out: {listing(map(repr, unknown))}. "
                f"Items are {named_by}."
            )
        )
    known = np.flatnonzero(rows >= 0)
    return rows[known], np.array(annotators)[known], [texts[vote] for vote in known.tolist()]


def _column(table: Table, name: str, other: str) -> list[str]:
    header = table.find(other) if name not in table.columns else name
    header = header or _header(table, name, "Votes need the columns item, annotator and label.")
    return list(map(tidy, table.label_cells(header).tolist()))
