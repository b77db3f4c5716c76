"""A table as it was saved, before any column is given a meaning."""

import collections
import dataclasses
import datetime
import itertools
import math
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from robust_clip._errors import InputError, listing, suggestion
from robust_clip.data import labels as label_texts
from robust_clip.data.dataset import Dataset
from robust_clip.data.names import fold

MAX_COLUMNS = 20_000
MAX_CELLS = 200_000_000
HEADER_SEARCH_ROWS = 200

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
    """

    source: str
    columns: dict[str, pd.Series]
    lines: np.ndarray | None = None
    notes: list[str] = dataclasses.field(default_factory=list)
    delimiter: str | None = None
    rows: np.ndarray | None = None

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), len(self.columns)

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


def to_dataset(table: Table, label: str, clean_label: str | None = None) -> Dataset:
    """Reads the labels from one column, and keeps all the others as they are."""
    header = table.find(label)
    if header is None:
        raise table.lacks(label, "Name the label column with --label.")
    clean = clean_label and table.find(clean_label, reserved=[header])
    if clean_label and not clean:
        raise table.lacks(clean_label, "--clean_label names the column of true labels.")
    labels, truth, classes, notes = label_texts.encode_with_truth(
        as_texts(table.columns[header]).tolist(),
        as_texts(table.columns[clean]).tolist() if clean else [],
        f"Column {header!r} of {table.source}",
        table.place,
    )
    rest = {name: column for name, column in table.columns.items() if name not in (header, clean)}
    if not rest:
        raise InputError(f"{table.source} has no column to learn from.")
    store = dataclasses.replace(table, columns=rest, notes=[])
    dataset = Dataset.of(store, labels, classes, table.notes + notes, {"kind": "table"})
    return dataset.with_truth(truth, f"Column {clean!r} of {table.source}") if clean else dataset


def check_size(source: str, rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"{source} has {columns:,} columns; the limit is {MAX_COLUMNS:,}.")
    if rows * columns > MAX_CELLS:
        raise InputError(
            f"{source} has more than the limit of {MAX_CELLS:,} cells. `train` can stream larger "
            "data from .npy files."
        )


def cell_text(value: Any) -> str:
    """A typed cell as a text file would hold it, so that every format reads alike."""
    if value is None or value is pd.NA or value is pd.NaT:
        return ""
    if isinstance(value, float | np.floating):
        return "" if math.isnan(value) else str(value).removesuffix(".0")
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def as_texts(column: pd.Series) -> pd.Series:
    return text_series(list(map(cell_text, column))) if column.dtype.kind == "f" else column


def find_header(rows: Sequence[Row], expected: Iterable[str]) -> tuple[int, bool]:
    """Which of the first rows is the header, and whether it names an expected column.

    A title above the header is told from it by being mostly empty, or much narrower.
    """
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in rows]
    typical = sorted(filled)[len(filled) * 3 // 4]
    wide = [i for i, count in enumerate(filled) if 2 * count > typical]
    wanted = {fold(name) for name in expected}
    # Only near the top: further down, a match is a value that happens to equal a column's name.
    named = [i for i in wide[:20] if wanted & {fold(cell) for cell in rows[i][1]}]
    return (named[0], True) if named else (wide[0], False)


def from_rows(source: str, rows: Iterator[Row], expected: Iterable[str], ragged: bool) -> Table:
    """Builds a table from numbered rows. `ragged` allows rows to stop short, as a sheet's do."""
    empty: list[int] = []

    def filled() -> Iterator[Row]:
        for line, cells in rows:
            check_size(source, 1, len(cells))
            if any(map(str.strip, cells)):
                yield line, cells
            else:
                empty.append(line)

    body = filled()
    top = list(itertools.islice(body, HEADER_SEARCH_ROWS))
    if len(top) < 2:
        raise InputError(f"{source} has no data: it needs a header and at least one row below it.")
    start, _ = find_header(top, expected)
    notes, (header_line, header), top = [], top[start], top[start + 1 :]
    if start:
        notes.append(f"The header is on line {header_line}; what is above it is taken as a title.")
    one_longer = not ragged and all(len(cells) == len(header) + 1 for _, cells in top)
    if one_longer and any(cells[-1].strip() for _, cells in top):
        if len({cells[0] for _, cells in top}) < len(top):
            raise InputError(f"{source}: every row has one more field than the header.")
        header = ["", *header]  # R writes row names under no heading.
    width, lines, repeats = len(header), [], []
    chunks: list[pa.Array] = []
    pending: list[str] = []
    for line, cells in itertools.chain(top, body):
        if len(cells) != width:
            too_short = len(cells) < width and not ragged and any(header[len(cells) :])
            if too_short or any(map(str.strip, cells[width:])):
                raise InputError(
                    f"{source}, line {line}: it has {len(cells)} field{'s' * (len(cells) > 1)} "
                    f"where the header has {width}. It begins {cells[0][:40]!r}."
                )
            cells = (cells + [""] * width)[:width]
        if cells == header:
            repeats.append(line)
            continue
        lines.append(line)
        pending += cells
        if len(pending) > 2**18:  # Arrow holds a cell in a tenth of a Python string's memory.
            check_size(source, len(lines), width)
            chunks.append(pa.array(pending, pa.large_string()))
            pending = []
    if not lines:
        raise InputError(f"{source} has a header and no rows.")
    if inner := [line for line in empty if header_line < line < lines[-1]]:
        notes.append(f"Empty lines are skipped and not counted as rows: {listing(inner, 8)}.")
    if repeats:
        notes.append(f"Lines that repeat the header are skipped: {listing(repeats, 8)}.")
    cells_in_order = pa.concat_arrays([*chunks, pa.array(pending, pa.large_string())])
    starts = np.arange(len(lines)) * width
    columns = [text_series(cells_in_order.take(starts + i)) for i in range(width)]
    return Table(
        source, _name_columns(source, header, columns, expected, notes), np.array(lines), notes
    )


def from_frame(source: str, frame: pd.DataFrame, expected: Iterable[str] = ()) -> Table:
    """Builds a table from typed columns. A column of equal-length vectors is spread out."""
    check_size(source, *frame.shape)
    if frame.empty:
        raise InputError(f"{source} has no rows, or no columns.")
    header: list[str] = []
    columns = []
    for name, column in frame.reset_index(drop=True).items():
        parts = {str(name): column}
        if (
            isinstance(column.iloc[0], np.ndarray | list)
            and (matrix := _matrix(column)) is not None
        ):
            check_size(source, len(matrix), len(header) + matrix.shape[1])
            parts = {f"{name}[{i}]": pd.Series(values) for i, values in enumerate(matrix.T)}
        for part_name, part in parts.items():
            header.append(part_name)
            # Integers too large for a float are ids, whose digits must survive.
            exact = part.dtype.kind == "f" or (part.dtype.kind in "iu" and part.abs().max() < 2**53)
            if exact is not pd.NA and exact:
                columns.append(pd.Series(part.to_numpy(np.float64, na_value=np.nan)))
            else:
                columns.append(text_series(list(map(cell_text, part.astype(object)))))
    notes: list[str] = []
    return Table(source, _name_columns(source, header, columns, expected, notes), None, notes)


def _matrix(column: pd.Series) -> np.ndarray | None:
    try:
        matrix = np.array(column.tolist(), np.float64)
    except (ValueError, TypeError):
        return None
    return matrix if matrix.ndim == 2 else None


def text_series(values: Any) -> pd.Series:
    return pd.Series(values, dtype=pd.ArrowDtype(pa.large_string()))


def _name_columns(
    source: str,
    header: list[str],
    columns: list[pd.Series],
    expected: Iterable[str],
    notes: list[str],
) -> dict[str, pd.Series]:
    named: dict[str, pd.Series] = {}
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
        named[name] = column
    return named
