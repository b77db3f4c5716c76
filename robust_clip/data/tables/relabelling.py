"""Writes a table's file again with some labels changed, and all else as it was."""

import codecs
import io
import pathlib
import re
import tempfile

import numpy as np

from robust_clip._src.errors import InputError
from robust_clip.data.reading import Reading
from robust_clip.data.tables import (
    delimited,
    packed,
    relabel_json,
    relabel_parquet,
    relabel_workbook,
    table_files,
)
from robust_clip.data.tables.edits import Copies, Edit, Unfaithful, spliced
from robust_clip.data.tables.table import Table, as_texts

_KIND_OF_SUFFIX = {".parquet": "parquet", ".xlsx": "xlsx", ".csv": "text", ".tsv": "text"}
# The mark of UTF-32 begins with that of UTF-16, so it is tried first.
_CODEC_OF_MARK = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


def rewrite(
    path: pathlib.Path, table: Table, column: str, copies: Copies, reading: Reading, suffix: str
) -> bytes:
    """The new file's contents. `suffix` is that of its name, and decides any compression.

    Raises:
      Unfaithful: If anything but these labels would change.
    """
    kind, suffix = table_files.kind_of(path), suffix.lower()
    if _KIND_OF_SUFFIX.get(suffix, kind) != kind:
        raise InputError(f"The table keeps its format, so --output cannot end in {suffix}.")
    if kind == "parquet":
        return relabel_parquet.rewrite(path, column, copies)
    if kind == "xlsx":
        content = relabel_workbook.rewrite(path, table, column, copies)
    else:
        content = packed.pack(_text(path, table, column, copies, reading), path, suffix)
    _check_cells(content, table, column, copies, reading)
    return content


def _text(path: pathlib.Path, table: Table, column: str, copies: Copies, reading: Reading) -> bytes:
    data = packed.read(path)
    text = delimited.decode(str(path), data, reading.encoding)
    mark = next((mark for mark in _CODEC_OF_MARK if data.startswith(mark)), b"")
    codec = _CODEC_OF_MARK.get(mark, text.codec)
    if mark + text.content.encode(codec, "replace") != data:
        raise Unfaithful(f"its bytes change when they are read as {codec} and written again")
    find_edits = relabel_json.edits if table.delimiter is None else _delimited_edits
    edits = find_edits(text.content, table, column, copies)
    return mark + spliced(text.content, edits).encode(codec)


def _delimited_edits(content: str, table: Table, column: str, copies: Copies) -> list[Edit[str]]:
    lines, starts = np.asarray(table.lines).tolist(), [0]
    for line in io.StringIO(content, newline=""):
        starts.append(starts[-1] + len(line))
    gap = " +" if table.delimiter == " " else re.escape(str(table.delimiter))
    bare = rf"[^{re.escape(str(table.delimiter))}\r\n]*"
    field = rf'(?>"(?:[^"]|"")*" *(?={gap}|[\r\n]|\Z)|{bare})'
    pattern = re.compile(rf"(?: *{field}{gap}){{{table.places[column]}}} *({field})")
    blank = '""' if table.delimiter == " " else ""

    def span(row: int) -> tuple[int, int]:
        end = starts[lines[row + 1] - 1] if row + 1 < len(lines) else len(content)
        found = pattern.match(content, starts[lines[row] - 1], end)
        if not found:
            raise Unfaithful(f"the label of {table.place([row])} cannot be found")
        return found.span(1)

    return [
        (*span(row), blank if model is None else content[slice(*span(model))])
        for row, model in copies.items()
    ]


def _check_cells(
    content: bytes, table: Table, column: str, copies: Copies, reading: Reading
) -> None:
    """Reads the new file back, to see that each edit hit its cell. Other bytes were copied."""
    with tempfile.TemporaryDirectory() as folder:
        copy = pathlib.Path(folder, "table")
        copy.write_bytes(content)
        try:
            again = table_files.open_table(copy, [column], reading)
        except InputError as error:
            raise Unfaithful("it could not be read with these labels") from error
    for name, cells in table.columns.items():
        expected = as_texts(cells).tolist()
        if name == column:
            models = (copies.get(row, row) for row in range(len(table)))
            expected = ["" if model is None else expected[model] for model in models]
        if name not in again.columns or as_texts(again.columns[name]).tolist() != expected:
            raise Unfaithful(f"column {name!r} would not read back as it should")
