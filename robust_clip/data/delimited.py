"""Splits text into rows and fields."""

import codecs
import csv
import gzip
import io
import itertools
import pathlib
import re
import zlib
from collections.abc import Iterator, Sequence

from robust_clip._errors import InputError
from robust_clip.data import table_rows
from robust_clip.data.table import MAX_TEXT_BYTES, Row

_DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", " ": "spaces"}
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def open_text(
    path: pathlib.Path, expected: Sequence[str], zipped: bool
) -> tuple[Iterator[Row], list[str], str]:
    text, notes = _decode(path, _read_bytes(path, zipped))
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
        filled = table_rows.filled(_split("", sample, delimiter))
        rows.extend(itertools.islice(filled, table_rows.HEADER_SEARCH_ROWS))
    except InputError:
        pass  # The rows before the fault still count.
    if not rows:
        return False, False, 0.0, 0
    start, named = table_rows.find_header(rows, expected)
    width = len(rows[start][1])
    agreeing = sum(len(cells) - width in (0, 1) for _, cells in rows[start:]) / len(rows[start:])
    if delimiter == " ":  # A word within a heading is no evidence, unless the rows split alike.
        return named and agreeing > 0.5, width > 1, round(agreeing, 1), 0
    # With no header to tell them apart, commas that fit no better than semicolons are decimal.
    decimal = delimiter == "," and not expected
    return named, width > 1, round(agreeing, 1), 1 if decimal else width
