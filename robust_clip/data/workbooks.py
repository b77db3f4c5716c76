"""Reads xlsx workbooks."""

import contextlib
import itertools
import pathlib
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any

from robust_clip._errors import InputError, listing
from robust_clip.data import table as tables
from robust_clip.data import table_rows
from robust_clip.data.dataset import check_decoded_size
from robust_clip.data.table import MAX_TEXT_BYTES, Row, Table


def open_workbook(path: pathlib.Path, expected: Sequence[str]) -> Table:
    def names_a_column(sheet: Any) -> bool:
        top = list(
            itertools.islice(table_rows.filled(rows_of(sheet)), table_rows.HEADER_SEARCH_ROWS)
        )
        return len(top) > 1 and table_rows.find_header(top, expected)[1]

    with opened(path) as workbook:
        sheets = workbook.worksheets
        fitting = list(filter(names_a_column, sheets)) or sheets[:1]
        if len(fitting) > 1:
            raise InputError(
                f"{path} is ambiguous: the sheets {listing(repr(s.title) for s in fitting)} could "
                "each be the data. Save the one you mean as a file of its own."
            )
        table = table_rows.from_rows(str(path), rows_of(fitting[0]), expected, ragged=True)
    if len(sheets) > 1:
        table.notes.insert(0, f"Of {len(sheets)} sheets, only {fitting[0].title!r} is read.")
    return table


@contextlib.contextmanager
def opened(path: pathlib.Path) -> Iterator[Any]:
    import openpyxl  # noqa: PLC0415 - slow to import, and only workbooks need it.

    try:
        with zipfile.ZipFile(path) as archive:
            check_decoded_size(path, sum(e.file_size for e in archive.infolist()), MAX_TEXT_BYTES)
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About styles and extensions, which are not read.
            yield openpyxl.load_workbook(file, read_only=True, data_only=True)
    except InputError:
        raise
    except Exception as error:  # A damaged workbook surfaces as many types.
        raise InputError(f"{path} is not a readable xlsx file: {error}.") from error


def rows_of(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # Some writers record a wrong size, which would cut rows off.
    for line, values in enumerate(sheet.iter_rows(values_only=True), 1):
        yield line, list(map(tables.cell_text, values))
