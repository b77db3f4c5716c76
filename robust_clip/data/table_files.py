"""Opens delimited text, Parquet and xlsx files as tables."""

import codecs
import contextlib
import csv
import gzip
import io
import itertools
import pathlib
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from robust_clip._errors import InputError, listing
from robust_clip.data import table as tables
from robust_clip.data.dataset import check_decoded_size
from robust_clip.data.table import Row, Table

MAX_TEXT_BYTES = 2**30
_DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", " ": "spaces"}
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def open_table(path: pathlib.Path, expected: Sequence[str]) -> Table:
    """Reads a file by its content, not its name. `expected` columns help to find the header."""
    kind = _kind(path)
    if kind == "parquet":
        return _open_parquet(path, expected)
    if kind == "xlsx":
        return _open_workbook(path, expected)
    rows, notes, delimiter = _open_text(path, expected)
    table = tables.from_rows(str(path), rows, expected, ragged=False)
    table.notes[:0], table.delimiter = notes, delimiter
    return table


def open_cells(path: pathlib.Path, most_rows: int) -> list[Row]:
    """The rows that are not empty, from a text file or a sheet that may have no header."""

    def filled(rows: Iterator[Row]) -> list[Row]:
        found = list(itertools.islice(_filled(rows), most_rows + 1))
        if len(found) > most_rows:
            raise InputError(f"{path} has more than the limit of {most_rows:,} rows.")
        return found

    if _kind(path) != "xlsx":
        return filled(_open_text(path, ())[0])
    with _workbook(path) as workbook:
        sheets = [rows for sheet in workbook.worksheets if (rows := filled(_rows_of(sheet)))]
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


def _filled(rows: Iterator[Row]) -> Iterator[Row]:
    return (row for row in rows if any(map(str.strip, row[1])))


def _open_text(path: pathlib.Path, expected: Sequence[str]) -> tuple[Iterator[Row], list[str], str]:
    text, notes = _decode(path, _read_bytes(path, zipped=_kind(path) == "gzip"))
    text, first_line = text.lstrip("\ufeff").rstrip("\x1a"), 1
    if hint := re.match(r'"?sep=(.)"?[,;\t]*(\r\n|\r|\n)', text):  # Excel's own convention.
        text, first_line, delimiter = text[hint.end() :], 2, hint[1]
    else:
        delimiter = max(_DELIMITERS, key=lambda d: _fit(text[: 2**22], d, expected))
    if delimiter != ",":
        notes.append(f"Fields are separated by {_DELIMITERS.get(delimiter, repr(delimiter))}.")
    return _split(str(path), text, delimiter, first_line), notes, delimiter


def _read_bytes(path: pathlib.Path, zipped: bool) -> bytes:
    too_large = InputError(
        f"{path} holds more than the limit of {MAX_TEXT_BYTES // 2**20:,} MiB of text. Save it as "
        "Parquet or npz."
    )
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise too_large
    if not zipped:
        return path.read_bytes()
    try:
        with gzip.open(path) as file:
            # Seeking measures the text without keeping it.
            if file.seek(MAX_TEXT_BYTES + 1) > MAX_TEXT_BYTES:
                raise too_large
            file.seek(0)
            return file.read()
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file: {error}.") from error


def _decode(path: pathlib.Path, data: bytes) -> tuple[str, list[str]]:
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    head = data[:4096]
    if encoding is None and 3 * head.count(0) > len(head):
        encoding = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    for candidate in [encoding] if encoding else ["utf-8", "cp1252"]:
        try:
            text = data.decode(candidate)
        except UnicodeDecodeError as error:
            problem = error
            continue
        if re.search("[\x00-\x08\x0e-\x19]", text[:65536]):
            break
        return text, [] if candidate == "utf-8" else [f"The text is read as {candidate}."]
    else:
        if not re.search(b"[\x00-\x08]", head) or encoding:
            line = data.count(b"\n", 0, problem.start) + 1
            raise InputError(f"{path}, line {line}: the text cannot be decoded. Save it as UTF-8.")
    raise InputError(f"{path} is not a text table, Parquet, xlsx or npz file.")


def _split(source: str, text: str, delimiter: str, first_line: int = 1) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), 2**24))
    lines: Iterator[str] = io.StringIO(text, newline="")
    if delimiter == " ":
        lines = (line.strip() for line in lines)
    elif delimiter != "\t":  # Strict parsing refuses a space after a closing quote.
        padded = re.compile(rf'(?<=[^"{re.escape(delimiter)}\s]") +(?={re.escape(delimiter)}|\s*$)')
        lines = (padded.sub("", line) if '" ' in line else line for line in lines)
    # Strict, or one unclosed quote would swallow the rows after it without a word.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = first_line
    try:
        for cells in reader:
            yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        raise InputError(f"{source}, line {line}: its quotes do not pair up ({error}).") from error


def _fit(sample: str, delimiter: str, expected: Sequence[str]) -> tuple[bool, bool, float, int]:
    """How well a delimiter explains the first rows; larger is better."""
    rows: list[Row] = []
    try:
        filled = _filled(_split("", sample, delimiter))
        rows.extend(itertools.islice(filled, tables.HEADER_SEARCH_ROWS))
    except InputError:
        pass  # The rows before the fault still count.
    if not rows:
        return False, False, 0.0, 0
    start, named = tables.find_header(rows, expected)
    width = len(rows[start][1])
    agreeing = sum(len(cells) - width in (0, 1) for _, cells in rows[start:]) / len(rows[start:])
    if delimiter == " ":  # A word within a heading is no evidence, unless the rows split alike.
        return named and agreeing > 0.5, width > 1, round(agreeing, 1), 0
    # With no header to tell them apart, commas that fit no better than semicolons are decimal.
    decimal = delimiter == "," and not expected
    return named, width > 1, round(agreeing, 1), 1 if decimal else width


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
    return tables.from_frame(str(path), frame, expected)


def _open_workbook(path: pathlib.Path, expected: Sequence[str]) -> Table:
    def names_a_column(sheet: Any) -> bool:
        top = list(itertools.islice(_filled(_rows_of(sheet)), tables.HEADER_SEARCH_ROWS))
        return len(top) > 1 and tables.find_header(top, expected)[1]

    with _workbook(path) as workbook:
        sheets = workbook.worksheets
        fitting = list(filter(names_a_column, sheets)) or sheets[:1]
        if len(fitting) > 1:
            raise InputError(
                f"{path} is ambiguous: the sheets {listing(repr(s.title) for s in fitting)} could "
                "each be the data. Save the one you mean as a file of its own."
            )
        table = tables.from_rows(str(path), _rows_of(fitting[0]), expected, ragged=True)
    if len(sheets) > 1:
        table.notes.insert(0, f"Of {len(sheets)} sheets, only {fitting[0].title!r} is read.")
    return table


@contextlib.contextmanager
def _workbook(path: pathlib.Path) -> Iterator[Any]:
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


def _rows_of(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # Some writers record a wrong size, which would cut rows off.
    for line, values in enumerate(sheet.iter_rows(values_only=True), 1):
        yield line, list(map(tables.cell_text, values))
