"""Builds a table from rows of text, among which it finds the header."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from robust_clip._src.errors import InputError, listing
from robust_clip._src.notes import Note
from robust_clip.data.names import MISSING, fold
from robust_clip.data.tables.numerals import Numerals
from robust_clip.data.tables.table import Row, Table, check_size, name_columns, text_series

HEADER_SEARCH_ROWS = 200


def find_header(rows: Sequence[Row], expected: Iterable[str]) -> tuple[int, bool]:
    """Which of the first rows is the header, and whether it names an expected column.

    A title above the header is told from it by being mostly empty, or much narrower.
    """
    counts = [sum(bool(cell.strip()) for cell in cells) for _, cells in rows]
    typical = sorted(counts)[len(counts) * 3 // 4]
    wide = [i for i, count in enumerate(counts) if 2 * count > typical]
    wanted = {fold(name) for name in expected}
    # Only near the top: further down, a match is a value that happens to equal a column's name.
    named = [i for i in wide[:20] if wanted & {fold(cell) for cell in rows[i][1]}]
    return (named[0], True) if named else (wide[0], False)


def from_rows(
    source: str, rows: Iterator[Row], expected: Iterable[str], ragged: bool, has_header: bool | None
) -> Table:
    """Builds a table from numbered rows. `ragged` allows rows to stop short, as a sheet's do."""
    empty: list[int] = []

    def kept() -> Iterator[Row]:
        for line, cells in rows:
            check_size(source, 1, len(cells))
            if any(map(str.strip, cells)):
                yield line, cells
            else:
                empty.append(line)

    body = kept()
    top = list(itertools.islice(body, HEADER_SEARCH_ROWS))
    if len(top) < (1 if has_header is False else 2):
        raise InputError(f"{source} has no data: it needs a header and at least one row below it.")
    start, _ = find_header(top, () if has_header is False else expected)
    notes, (header_line, header) = list[Note](), top[start]
    first = top[0 if len(top[0][1]) == len(header) else start]
    if has_header is None and _is_data(first, top, set(expected)):
        raise InputError(
            f"{source} seems to have no header: line {top[0][0]} looks like the rows below it. "
            "Pass --noheader to call the columns column1, column2 and so on, with the labels in "
            "the last unless --label says otherwise; or --header if that line does name them. "
            "For a CoNLL file, give `train` --target=tokens."
        )
    if start:
        notes.append(f"The table begins on line {header_line}; what is above is taken as a title.")
    if has_header is False:
        width = max(len(cells) for _, cells in top[start:]) if ragged else len(header)
        header, start = [f"column{place + 1}" for place in range(width)], start - 1
    top = top[start + 1 :]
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
    if has_header is False:  # A trailing delimiter, or a margin in a sheet, makes no column.
        header = [
            name * bool((c.str.strip() != "").any())
            for name, c in zip(header, columns, strict=True)
        ]
    named, places = name_columns(source, header, columns, expected, notes)
    return Table(source, named, np.array(lines), notes, places=places, unnamed=has_header is False)


def _is_data(first: Row, rows: Sequence[Row], expected: set[str]) -> bool:
    """Whether a would-be header has a number above numbers, and a category above categories."""
    line, header = first
    if len(expected) > 1 and expected <= set(header):
        return False
    body = [
        cells for at, cells in rows if at > line and cells != header and len(cells) == len(header)
    ]
    like, unlike, numbers = 0, 0, []
    for name, column in zip(header, zip(*body, strict=True), strict=False):
        values = Numerals(text_series([name, *column])).read(".")
        if not name.strip():
            continue
        if np.isfinite(values[1:]).mean() > 0.8:
            numbers.append(values[0])
            unlike += bool(np.isnan(values[0])) and fold(name) not in MISSING
        elif 3 * len(set(column)) <= len(column) or name in expected:
            like, unlike = like + (name in column), unlike + (name not in column)
    # Columns may be numbered, or named by year or wavelength.
    steps = np.diff(numbers)
    counting = len(numbers) > 1 and (steps > 0).all() and (len(steps) > 1 or steps[0] == 1)
    counting = counting and np.allclose(steps, steps[0], rtol=0.1)
    return not unlike and not counting and like + len(numbers) > 0


def filled(rows: Iterator[Row]) -> Iterator[Row]:
    return (row for row in rows if any(map(str.strip, row[1])))
