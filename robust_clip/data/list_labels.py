"""Turns each row's list of tags, or of its words' labels, into a row of numbers."""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from robust_clip._src import entities
from robust_clip._src.errors import InputError, listing
from robust_clip._src.notes import Caution, Note
from robust_clip.data import labels as label_texts
from robust_clip.data.labels import UNLABELLED
from robust_clip.data.names import fold, tidy

# Labels are held in one matrix, with a column for each tag, or for each word of the longest row.
MAX_LABELS = 2**29
_MULTI_HOT = {"0": 0, "false": 0, "1": 1, "true": 1, "": -1, "-1": -1, "-100": -1, "nan": -1}
PADDING = ("-1", "-100")


class Lists(NamedTuple):
    """One column or array of lists.

    Attributes:
      cells: Each row's items, or None if it has no label.
      source: What to call them in a message.
      place: Describes where some rows are.
      headers: If each item comes from a column of its own, their names.
    """

    cells: Sequence[Sequence[str] | None]
    source: str
    place: Callable[[np.ndarray], str]
    headers: tuple[str, ...] = ()

    @property
    def lengths(self) -> np.ndarray:
        return np.array([len(cell or ()) for cell in self.cells])

    @property
    def blank(self) -> np.ndarray:
        return np.array([cell is None for cell in self.cells])

    @property
    def items(self) -> list[str]:
        return list(itertools.chain.from_iterable(cell or () for cell in self.cells))


class Encoded(NamedTuple):
    """A matrix for each of several `Lists`, and the names that they share."""

    labels: list[np.ndarray]
    classes: tuple[str, ...]
    notes: list[Note]
    multi_hot: bool = False


def of_tags(columns: Sequence[Lists], settled: bool, may_be_multi_hot: bool = True) -> Encoded:
    """[rows, tags] of 1, 0, or -1 for unknown. If the names are `settled`, none is merged."""
    if columns[0].headers or (may_be_multi_hot and is_multi_hot(columns[0])):
        return _of_multi_hot(columns)
    for column in columns:
        if shares := [item for item in set(column.items) if re.fullmatch(r"0?\.\d*[1-9]\d*", item)]:
            raise InputError(
                f"{column.source} holds {min(shares)}. Tags must be lists of names, or rows of 0s "
                "and 1s."
            )
    codes, classes, notes = _codes(columns, settled)
    labels = []
    for column, own in zip(columns, codes, strict=True):
        matrix = _matrix(column, len(classes), 0)
        rows = np.arange(len(matrix)).repeat(column.lengths)
        matrix[rows[own >= 0], own[own >= 0]] = 1
        matrix[column.blank] = UNLABELLED
        labels.append(matrix)
    return Encoded(labels, classes, notes)


def _of_multi_hot(columns: Sequence[Lists]) -> Encoded:
    width, notes = int(columns[0].lengths.max()), list[Note]()
    names = columns[0].headers or tuple(map(str, range(width)))
    if not columns[0].headers:
        notes.append(f"The tags are read as rows of 0s and 1s, and are called 0 to {width - 1}.")
    labels = []
    for column in columns:
        matrix = _with_absences(multi_hot(column, width), column, notes)
        # Columns under other names, as those of the true tags are, go by their order.
        if sorted(column.headers) == sorted(names):
            matrix = matrix[:, list(map(column.headers.index, names))]
        labels.append(matrix)
    return Encoded(labels, names, notes, multi_hot=True)


def _with_absences(matrix: np.ndarray, column: Lists, notes: list[Note]) -> np.ndarray:
    """Where there is no 0, a -1 or else a blank must be how the file says that a tag is absent."""
    has_zero = (matrix == 0).any(0)
    if has_zero.all() or (matrix >= 0).all():
        return matrix
    texts = np.full(matrix.shape, None)
    texts[~column.blank] = np.reshape(list(map(tidy, column.items)), (-1, matrix.shape[1]))
    if not has_zero.any() and (texts == "-1").any():
        notes.append(f"{column.source} has no 0, so its -1 is read as a tag that is absent.")
        return np.where(texts == "-1", 0, matrix)
    has_label = (matrix >= 0).any(1) | ~has_zero.any()
    is_absent = np.isin(texts, ["", "nan"]) & ~has_zero & has_label[:, None]
    if count := np.count_nonzero(is_absent.any(0)):
        notes.append(
            f"{column.source} has no 0 for {count} of its tags, so a blank is absent there."
        )
    return np.where(is_absent, 0, matrix)


def multi_hot(column: Lists, width: int) -> np.ndarray:
    """Every row that has a label must have `width` items, each 0, 1 or unknown."""
    if (ragged := np.flatnonzero((column.lengths != width) & ~column.blank)).size:
        raise InputError(
            f"{column.source} holds rows of 0s and 1s, so each needs one for each of {width} tags. "
            f"There are {column.lengths[ragged[0]]} in {column.place(ragged[:1])}."
        )
    items = column.items
    value_of = {item: _MULTI_HOT.get(fold(tidy(item))) for item in set(items)}
    if bad := [item for item, value in value_of.items() if value is None]:
        row = np.flatnonzero(~column.blank)[items.index(min(bad)) // width]
        raise InputError(
            f"{column.source} must say 0 or 1 of each tag, and has {min(bad)!r} in "
            f"{column.place(np.array([row]))}."
        )
    matrix = _matrix(column, width, UNLABELLED)
    matrix[~column.blank] = np.reshape([value_of[item] for item in items], (-1, width))
    return matrix


def of_words(columns: Sequence[Lists], settled: bool, no_label: str | None) -> Encoded:
    """[rows, words of the longest], filled up with -1, which a word with no label has too."""
    blanks = {*PADDING, tidy(no_label or "")}
    columns = [
        column._replace(cells=[c and ["" if x in blanks else x for x in c] for c in column.cells])
        for column in columns
    ]
    codes, classes, notes = _codes(columns, settled)
    check_marks(classes, columns[0].source)
    labels = []
    for column, own in zip(columns, codes, strict=True):
        matrix = _matrix(column, column.lengths.max(), UNLABELLED)
        matrix[np.arange(matrix.shape[1]) < column.lengths[:, None]] = own
        labels.append(matrix)
    return Encoded(labels, classes, notes + _on_entities(columns[0], labels[0], classes))


def check_marks(classes: Sequence[str], source: str) -> None:
    """Refuses labels of which only some mark entities, since those could not be scored."""
    is_meant = any(re.match(r"[BI][-_].", name) for name in classes)
    if is_meant and (others := [name for name in classes if not entities.parts(name)]):
        raise InputError(
            f"{source} marks entities with labels such as B-PER, but also has "
            f"{listing(map(repr, others))}. Each label must be O, or begin with B-, I-, E-, S-, "
            "L- or U-."
        )


def _on_entities(column: Lists, labels: np.ndarray, classes: Sequence[str]) -> list[Note]:
    if not entities.are_marked(classes):
        return ["The labels mark no entities, so F1 is the mean of each class's, over words."]
    rows = []
    for row, codes in enumerate(labels):
        names = [classes[code] for code in codes[codes >= 0]]
        rows += [row for found in entities.find(names) if names[found.start][0] in "IEL"]
    if not rows:
        return []
    note = (
        f"Entities that begin with no B- label: {len(rows):,}, first in "
        f"{column.place(np.array(rows[:1]))}. Each is read as beginning there, as in IOB1."
    )
    return [note if 2 * len(set(rows)) > len(labels) else Caution(note)]


def is_multi_hot(column: Lists) -> bool:
    """Lists of the names 0 and 1 are told from it by their lengths."""
    lengths = column.lengths[~column.blank]
    if not lengths.size or any(fold(tidy(item)) not in _MULTI_HOT for item in set(column.items)):
        return False
    repeats = any(len(set(cell)) < len(cell) for cell in column.cells if cell)
    return repeats or lengths.min() == lengths.max() > 0


def _codes(
    columns: Sequence[Lists], settled: bool
) -> tuple[list[np.ndarray], tuple[str, ...], list[Note]]:
    """The class of every item of each column, by the rules for a column of single labels."""
    items = [item for column in columns for item in column.items]
    ends = np.cumsum([column.lengths.sum() for column in columns])

    def place(at: np.ndarray) -> str:
        index = ends.searchsorted(at[0], "right")
        own = at[at < ends[index]] - np.append(0, ends)[index]
        rows = columns[index].lengths.cumsum().searchsorted(own, "right")
        return f"an item in {columns[index].place(np.unique(rows))}"

    if nested := next((item for item in set(items) if re.match(r"[\[{].+[]}]$", item)), None):
        raise InputError(f"{columns[0].source} must hold lists of names, and has {nested[:60]!r}.")
    notes: list[Note] = []
    if settled:
        codes, classes = label_texts.as_written(items)
    else:
        codes, classes, notes = label_texts.encode(items, columns[0].source, place)
    return np.split(codes, ends[:-1]), classes, notes


def _matrix(column: Lists, width: int, filling: int) -> np.ndarray:
    if len(column.cells) * width > MAX_LABELS:
        raise InputError(
            f"{column.source} has {len(column.cells):,} rows, and up to {width:,} labels in one. "
            f"The limit on their product is {MAX_LABELS:,}."
        )
    return np.full((len(column.cells), width), filling, np.int32)
