"""Opens delimited text, JSON Lines, Parquet and xlsx files as tables."""

import io
import itertools
import json
import pathlib
import re
import zipfile
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset

from robust_clip._src.errors import InputError
from robust_clip.data.dataset import check_decoded_size
from robust_clip.data.reading import DEFAULT_READING, Reading
from robust_clip.data.tables import delimited, frames, packed, table_rows, workbooks
from robust_clip.data.tables.table import MAX_TEXT_BYTES, Row, Table, check_size


def open_table(
    path: pathlib.Path,
    expected: Sequence[str],
    reading: Reading = DEFAULT_READING,
    whole: Sequence[str] = (),
) -> Table:
    """Reads a file by its content, not its name.

    `expected` columns help to find the header. In the `whole` ones, a list stays one cell, as JSON.
    """
    kind = kind_of(path)
    if kind == "parquet":
        return _open_parquet(path, expected, whole)
    if kind == "xlsx":
        return workbooks.open_workbook(path, expected, reading.header)
    # Notes are stored, and a word that one quoted might be from an ignored column.
    text = delimited.decode(
        str(path), packed.read(path), reading.encoding, quotes=not reading.ignore
    )
    if is_json(text.content):
        table = _open_json(text, expected, whole)
    else:
        rows, delimiter = delimited.split(text, expected)
        table = table_rows.from_rows(str(path), rows, expected, False, reading.header)
        table.delimiter = delimiter
    table.notes[:0] = text.notes
    return table


def is_json(content: str) -> bool:
    return bool(re.match(r'\s*\[?\s*\{\s*"', content))


def open_cells(path: pathlib.Path, most_rows: int, encoding: str | None = None) -> list[Row]:
    """The rows that are not empty, from a text file or a sheet that may have no header."""

    def filled(rows: Iterator[Row]) -> list[Row]:
        found = list(itertools.islice(table_rows.filled(rows), most_rows + 1))
        if len(found) > most_rows:
            raise InputError(f"{path} has more than the limit of {most_rows:,} rows.")
        return found

    if kind_of(path) != "xlsx":
        return filled(
            delimited.split(delimited.decode(str(path), packed.read(path), encoding), ())[0]
        )
    with workbooks.opened(path) as workbook:
        sheets = [
            rows for sheet in workbook.worksheets if (rows := filled(workbooks.rows_of(sheet)))
        ]
    if len(sheets) > 1:
        raise InputError(f"{path} has {len(sheets)} sheets. Save the one you mean by itself.")
    return sheets[0] if sheets else []


def kind_of(path: pathlib.Path) -> str:
    if path.is_dir():
        return "parquet"
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"PAR1" or path.suffix.lower() == ".parquet":
        return "parquet"
    if magic == b"\xd0\xcf\x11\xe0":
        raise InputError(f"{path} is an old or encrypted Excel file. Save it as .xlsx or .csv.")
    if magic != b"PK\x03\x04":
        return "xlsx" if path.suffix.lower() == ".xlsx" else "text"
    if not zipfile.is_zipfile(path):
        return "text" if path.suffix.lower() == ".zip" else "xlsx"
    with zipfile.ZipFile(path) as archive:
        return "xlsx" if "[Content_Types].xml" in archive.namelist() else "text"


def parquet_dataset(path: pathlib.Path) -> pyarrow.dataset.FileSystemDataset:
    """A file, or a folder of them whose subfolders may be named COLUMN=VALUE."""
    return pyarrow.dataset.dataset(path, format="parquet", partitioning="hive")


def _open_parquet(path: pathlib.Path, expected: Sequence[str], whole: Sequence[str]) -> Table:
    try:
        dataset, values, size = parquet_dataset(path), 0, 0
        for fragment in dataset.get_fragments():
            if lacking := set(fragment.physical_schema.names) - set(dataset.schema.names):
                raise InputError(
                    f"{path}: only some of its files have the column {lacking.pop()!r}."
                )
            meta = fragment.metadata
            check_size(str(path), meta.num_rows, meta.num_columns)
            for group in map(meta.row_group, range(meta.num_row_groups)):
                # Counting values, not rows, covers the items of lists.
                values += sum(group.column(i).num_values for i in range(meta.num_columns))
                size += group.total_byte_size
        check_size(str(path), values, 1)
        check_decoded_size(path, size)
        batches, size = [], 0
        for batch in dataset.to_batches(batch_size=4096, batch_readahead=0, fragment_readahead=1):
            # A text that repeats is stored once, so only reading shows its size.
            size += sum(
                c.nbytes
                for c in batch.columns
                if "string" in str(c.type) or "binary" in str(c.type)
            )
            check_decoded_size(f"The text of {path}", size, MAX_TEXT_BYTES)
            batches.append(batch)
        frame = pa.Table.from_batches(batches, dataset.schema).to_pandas(integer_object_nulls=True)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from error
    # Arrow restores the categories of text only; pandas' own record has those of numbers too.
    for column in (dataset.schema.pandas_metadata or {}).get("columns", ()):
        if column["pandas_type"] == "categorical" and column["name"] in frame:
            frame[column["name"]] = frame[column["name"]].astype("category")
    if any(name is not None and name not in frame for name in frame.index.names):
        frame = frame.reset_index()
    for column, names in _class_names(dataset.schema).items():
        if column in whole:
            frame[column] = [_named(numbers, names) for numbers in frame[column]]
    return frames.from_frame(str(path), frame, expected, whole)


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Hugging Face's datasets writes a list of classes as numbers, and their names beside them."""
    stored = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = stored.get("info", {}).get("features", {})
    items = {name: x.get("feature", {}) for name, x in features.items() if isinstance(x, dict)}
    return {name: item["names"] for name, item in items.items() if "names" in item}


def _named(numbers: np.ndarray | None, names: list[str]) -> list[str] | None:
    return None if numbers is None else [names[n] if 0 <= n < len(names) else "" for n in numbers]


def _open_json(text: delimited.Text, expected: Sequence[str], whole: Sequence[str]) -> Table:
    """An object on each line, or one array of objects. Nested keys are joined with dots."""
    is_array, records, lines = text.content.lstrip().startswith("["), [], []
    for number, line in enumerate(
        [text.content] if is_array else io.StringIO(text.content, None), 1
    ):
        if line.strip():
            try:
                found = json.loads(line)
                found = found if is_array else [found]
                if not all(isinstance(record, dict) for record in found):
                    raise ValueError("it holds something other than an object")
            except (ValueError, RecursionError) as error:
                raise InputError(
                    f"{text.source}, line {number}: not valid JSON ({error})."
                ) from error
            records += [dict(flattened(record)) for record in found]
            lines.append(number)
    check_size(text.source, len(records), len({key for record in records for key in record}))
    table = frames.from_frame(text.source, pd.DataFrame(records, dtype=object), expected, whole)
    table.lines = None if is_array else np.array(lines)
    return table


def flattened(record: dict[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in record.items():
        yield from (
            flattened(value, f"{prefix}{key}.")
            if isinstance(value, dict)
            else [(prefix + key, value)]
        )
