"""Opens delimited text, Parquet and xlsx files as tables."""

import itertools
import pathlib
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from robust_clip._errors import InputError
from robust_clip.data import delimited, frames, table_rows, workbooks
from robust_clip.data import table as tables
from robust_clip.data.dataset import check_decoded_size
from robust_clip.data.table import Row, Table


def open_table(path: pathlib.Path, expected: Sequence[str]) -> Table:
    """Reads a file by its content, not its name. `expected` columns help to find the header."""
    kind = _kind(path)
    if kind == "parquet":
        return _open_parquet(path, expected)
    if kind == "xlsx":
        return workbooks.open_workbook(path, expected)
    rows, notes, delimiter = delimited.open_text(path, expected, _kind(path) == "gzip")
    table = table_rows.from_rows(str(path), rows, expected, ragged=False)
    table.notes[:0], table.delimiter = notes, delimiter
    return table


def open_cells(path: pathlib.Path, most_rows: int) -> list[Row]:
    """The rows that are not empty, from a text file or a sheet that may have no header."""

    def filled(rows: Iterator[Row]) -> list[Row]:
        found = list(itertools.islice(table_rows.filled(rows), most_rows + 1))
        if len(found) > most_rows:
            raise InputError(f"{path} has more than the limit of {most_rows:,} rows.")
        return found

    if _kind(path) != "xlsx":
        return filled(delimited.open_text(path, (), _kind(path) == "gzip")[0])
    with workbooks.opened(path) as workbook:
        sheets = [
            rows for sheet in workbook.worksheets if (rows := filled(workbooks.rows_of(sheet)))
        ]
    if len(sheets) > 1:
        raise InputError(f"{path} has {len(sheets)} sheets. Save the one you mean by itself.")
    return sheets[0] if sheets else []


def _kind(path: pathlib.Path) -> str:
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"PAR1" or path.suffix.lower() == ".parquet":
        return "parquet"
    if magic == b"PK\x03\x04" or path.suffix.lower() == ".xlsx":
        return "xlsx"
    if magic == b"\xd0\xcf\x11\xe0":
        raise InputError(f"{path} is an old or encrypted Excel file. Save it as .xlsx or .csv.")
    return "gzip" if magic.startswith(b"\x1f\x8b") else "text"


def _open_parquet(path: pathlib.Path, expected: Sequence[str]) -> Table:
    try:
        with pq.ParquetFile(path) as file:
            meta = file.metadata
            tables.check_size(str(path), meta.num_rows, meta.num_columns)
            groups = (meta.row_group(i) for i in range(meta.num_row_groups))
            check_decoded_size(path, sum(group.total_byte_size for group in groups))
            frame = file.read().to_pandas()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from error
    if any(name is not None and name not in frame for name in frame.index.names):
        frame = frame.reset_index()
    return frames.from_frame(str(path), frame, expected)
