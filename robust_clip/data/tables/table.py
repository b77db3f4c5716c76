"""A table as it was saved, before any column is given a meaning."""

import collections
import dataclasses
import datetime
import itertools
import math
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from robust_clip._src.errors import InputError, listing, suggestion
from robust_clip._src.notes import Note
from robust_clip.data import labels as label_texts
from robust_clip.data.names import fold
from robust_clip.data.tables.numerals import Numerals

MAX_COLUMNS = 20_000
MAX_CELLS = 200_000_000
MAX_TEXT_BYTES = 2**30

Row = tuple[int, list[str]]


@dataclasses.dataclass
class Table:
    """Columns of text, or of float64 where the file itself says that they are numbers.

    Attributes:
      source: The name to use in messages.
      columns: By header, in the file's order. A missing text is "".
      lines: For each data row, its line in the file; None if the format has no lines.
      notes: Choices made in reading.
      delimiter: That of a text file.
      rows: In a part of a table, each row's number in the whole.
      categories: The columns that the file declares to be categories.
      texts: Those that it declares to be text, beside others that it declares to be numbers.
      lists: Of the columns that were asked for, the items of a cell that held several.
      places: In a text file or a sheet, each column's place in a row, from 0.
      sheet: In a workbook, the sheet's name.
      unnamed: Whether it had no header.
    """

    source: str
    columns: dict[str, pd.Series]
    lines: np.ndarray | None = None
    notes: list[Note] = dataclasses.field(default_factory=list)
    delimiter: str | None = None
    rows: np.ndarray | None = None
    categories: set[str] = dataclasses.field(default_factory=set)
    texts: set[str] = dataclasses.field(default_factory=set)
    lists: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    places: dict[str, int] = dataclasses.field(default_factory=dict)
    sheet: str | None = None
    unnamed: bool = False

    def __post_init__(self) -> None:
        self._numerals: dict[str, Numerals] = {}

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), len(self.columns)

    @property
    def usual_label(self) -> str:
        return list(self.columns)[-1] if self.unnamed else "label"

    def numerals(self, name: str, unit: str | None = None) -> Numerals:
        """A column read as numbers, in the given unit or else its commonest."""
        known = self._numerals.get(name)
        if known is None or unit not in (None, known.unit):
            known = self._numerals[name] = Numerals(self.columns[name], unit)
        return known

    def label_cells(self, name: str) -> pd.Series:
        """A column of labels as texts. Lists among them get a warning."""
        if items := self.lists.get(name):
            self.notes.append(label_texts.several_classes([str(items)]))
        return as_texts(self.columns[name])

    def with_columns(self, columns: dict[str, pd.Series]) -> "Table":
        return dataclasses.replace(self, columns=columns)

    def take(self, rows: np.ndarray) -> "Table":
        """Some rows, as a table that adds to the same notes."""
        columns = {name: c.iloc[rows].reset_index(drop=True) for name, c in self.columns.items()}
        return dataclasses.replace(self, columns=columns, rows=rows)

    def place(self, rows: Sequence[int] | np.ndarray) -> str:
        """Where some data rows are, for a message."""
        rows = rows if self.rows is None else self.rows[rows]
        text = f"row{'s' * (len(rows) > 1)} {listing(rows, 8)}"
        if self.lines is not None:
            text += f" (line{'s' * (len(rows) > 1)} {listing(self.lines[rows], 8)})"
        return text

    def find(self, name: str, reserved: Iterable[str] = ()) -> str | None:
        """The header that means `name`: an exact match, or else the only near one."""
        if name in self.columns:
            return name
        free = [header for header in self.columns if header not in set(reserved)]
        near = [header for header in free if header.strip() == name.strip()]
        near = near or [header for header in free if fold(header) == fold(name)]
        if len(near) > 1:
            raise InputError(
                f"{self.source} has no column {name!r}, and it is ambiguous which of "
                f"{listing(map(repr, near))} is meant. Use the exact name."
            )
        if near:
            self.notes.append(f"Column {near[0]!r} is taken to be {name!r}.")
        return near[0] if near else None

    def lacks(self, name: str, advice: str) -> InputError:
        return InputError(
            f"{self.source} has no column {name!r}; its columns are {listing(self.columns)}."
            f"{suggestion(name, self.columns)} {advice}"
        )


def check_size(source: str, rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"{source} has {columns:,} columns; the limit is {MAX_COLUMNS:,}.")
    if rows * columns > MAX_CELLS:
        raise InputError(
            f"{source} has more than the limit of {MAX_CELLS:,} cells. `train` can stream larger "
            "data from .npy files."
        )


def cell_text(value: object) -> str:
    """A typed cell as a text file would hold it, so that every format reads alike."""
    if value is None or value is pd.NA or value is pd.NaT:
        return ""
    if isinstance(value, float | np.floating):
        return "" if math.isnan(value) else str(value).removesuffix(".0")
    if isinstance(value, datetime.timedelta):
        return str(datetime.timedelta(seconds=value.total_seconds()))
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def as_texts(column: pd.Series) -> pd.Series:
    return text_series(list(map(cell_text, column))) if column.dtype.kind == "f" else column


def text_series(values: Sequence[str] | np.ndarray | pa.Array) -> pd.Series:
    # Given a list, pandas would first pad every text to the length of the longest.
    return pd.Series(pd.arrays.ArrowExtensionArray(pa.array(values, pa.large_string())))


def name_columns(
    source: str,
    header: list[str],
    columns: list[pd.Series],
    expected: Iterable[str],
    notes: list[Note],
) -> tuple[dict[str, pd.Series], dict[str, int]]:
    """The columns by name, and the place of each."""
    named: dict[str, pd.Series] = {}
    places = {}
    header = [unicodedata.normalize("NFC", name) for name in header]
    counts, wanted = collections.Counter(header), list(expected)
    for place, (name, column) in enumerate(zip(header, columns, strict=True)):
        if not name.strip():
            if column.dtype.kind != "f" and (column.str.strip() == "").all():
                continue  # A trailing delimiter, or a margin in a sheet.
            name = f"Unnamed: {place}"
        elif counts[name] > 1 and wanted == [name]:
            raise InputError(f"{source} has {counts[name]} columns named {name!r}. Rename one.")
        elif name in named:
            new = next(
                n for i in itertools.count(1) if (n := f"{name}.{i}") not in (*named, *header)
            )
            notes.append(f"Column {name!r} appears again, and is called {new!r} there.")
            name = new
        named[name], places[name] = column, place
    return named, places
