"""Opens delimited text, Parquet and xlsx files as tables."""

import codecs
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
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"PAR1" or path.suffix.lower() == ".parquet":
        return _open_parquet(path, expected)
    if magic == b"PK\x03\x04" or path.suffix.lower() == ".xlsx":
        return _open_workbook(path, expected)
    if magic == b"\xd0\xcf\x11\xe0":
        raise InputError(f"{path} is an old or encrypted Excel file. Save it as .xlsx or .csv.")
    return _open_text(path, expected, zipped=magic.startswith(b"\x1f\x8b"))


def _open_text(path: pathlib.Path, expected: Sequence[str], zipped: bool) -> Table:
    text, notes = _decode(path, _read_bytes(path, zipped))
    text, first_line = text.lstrip("\ufeff").rstrip("\x1a"), 1
    if hint := re.match(r'"?sep=(.)"?[,;\t]*(\r\n|\r|\n)', text):  # Excel's own convention.
        text, first_line, delimiter = text[hint.end() :], 2, hint[1]
    else:
        delimiter = max(_DELIMITERS, key=lambda d: _fit(text[: 2**22], d, expected))
    if delimiter != ",":
        notes.append(f"Fields are separated by {_DELIMITERS.get(delimiter, repr(delimiter))}.")
    rows = _split(str(path), text, delimiter, first_line)
    table = tables.from_rows(str(path), rows, expected, ragged=False)
    table.notes[:0], table.delimiter = notes, delimiter
    return table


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
        filled = (row for row in _split("", sample, delimiter) if any(map(str.strip, row[1])))
        rows.extend(itertools.islice(filled, tables.HEADER_SEARCH_ROWS))
    except InputError:
        pass  # The rows before the fault still count.
    if not rows:
        return False, False, 0.0, 0
    start, named = tables.find_header(rows, expected)
    width = len(rows[start][1])
    agreeing = sum(len(cells) - width in (0, 1) for _, cells in rows[start:]) / len(rows[start:])
    return named, width > 1, round(agreeing, 1), width * (delimiter != " ")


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
    import openpyxl  # noqa: PLC0415 - slow to import, and only workbooks need it.

    def rows_of(name: str) -> Iterator[Row]:
        sheet = workbook[name]
        sheet.reset_dimensions()  # Some writers record a wrong size, which would cut rows off.
        for line, values in enumerate(sheet.iter_rows(values_only=True), 1):
            yield line, list(map(tables.cell_text, values))

    def names_a_column(name: str) -> bool:
        filled = (row for row in rows_of(name) if any(map(str.strip, row[1])))
        top = list(itertools.islice(filled, tables.HEADER_SEARCH_ROWS))
        return len(top) > 1 and tables.find_header(top, expected)[1]

    try:
        with zipfile.ZipFile(path) as archive:
            check_decoded_size(path, sum(e.file_size for e in archive.infolist()), MAX_TEXT_BYTES)
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About styles and extensions, which are not read.
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets = [sheet.title for sheet in workbook.worksheets]
            fitting = [name for name in sheets if names_a_column(name)] or sheets[:1]
            if len(fitting) > 1:
                raise InputError(
                    f"{path} is ambiguous: the sheets {listing(map(repr, fitting))} could each be "
                    "the data. Save the one you mean as a file of its own."
                )
            table = tables.from_rows(str(path), rows_of(fitting[0]), expected, ragged=True)
    except InputError:
        raise
    except Exception as error:  # A damaged workbook surfaces as many types.
        raise InputError(f"{path} is not a readable xlsx file: {error}.") from error
    if len(sheets) > 1:
        table.notes.insert(0, f"Of {len(sheets)} sheets, only {fitting[0]!r} is read.")
    return table
