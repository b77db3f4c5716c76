"""Builds a table from typed columns."""

import json
from collections.abc import Collection, Iterator

import numpy as np
import pandas as pd
import pyarrow as pa

from robust_clip._src.errors import InputError
from robust_clip._src.notes import Note
from robust_clip.data.names import fold
from robust_clip.data.tables.table import Table, cell_text, check_size, name_columns, text_series


def as_pandas(frame: pd.DataFrame | pa.Table) -> pd.DataFrame:
    """A table of polars or Arrow as one of pandas."""
    return frame if isinstance(frame, pd.DataFrame) else frame.to_pandas()


def from_frame(
    source: str,
    frame: pd.DataFrame | pa.Table,
    expected: Collection[str] = (),
    whole: Collection[str] = (),
) -> Table:
    """A column of equal-length vectors is spread out, and so is one of dictionaries.

    In the `whole` columns, each list is written as JSON instead, as a text file would hold it.
    """
    frame = as_pandas(frame)
    check_size(source, *frame.shape)
    if frame.empty:
        raise InputError(f"{source} has no rows, or no columns.")
    header: list[str] = []
    columns, notes, categories, texts = [], list[Note](), set(), set()
    lists: dict[str, list[str]] = {}
    for name, column in frame.reset_index(drop=True).items():
        if fold(str(name)) in map(fold, whole):
            column = pd.Series(list(map(_as_one_cell, column)), dtype=object)
        if name in expected and column.dtype == object:
            lists[str(name)] = _first_list(column)
        for part_name, part in _parts(source, str(name), column, notes):
            header.append(part_name)
            check_size(source, len(frame), len(header))
            columns.append(_cells(part))
            if isinstance(part.dtype, pd.CategoricalDtype) or "dictionary" in str(part.dtype):
                categories.add(part_name)
            elif pd.api.types.infer_dtype(part) == "string":
                texts.add(part_name)
    named, _ = name_columns(source, header, columns, expected, notes)
    # Where everything is text, as after read_csv(dtype=str), the types say nothing.
    typed = any(column.dtype.kind == "f" for column in columns)
    texts = texts if typed else set()
    return Table(source, named, None, notes, categories=categories, texts=texts, lists=lists)


def _as_one_cell(value: object) -> str:
    if not isinstance(value, np.ndarray | list | tuple | set | dict):
        return cell_text(value)
    return json.dumps(value, ensure_ascii=False, default=_as_plain)


def _as_plain(value: object) -> object:
    if isinstance(value, set):
        return sorted(value, key=str)
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else cell_text(value)


def _first_list(column: pd.Series) -> list[str]:
    """The items of the first cell that holds several, if any does."""
    several = (cell for cell in column if isinstance(cell, np.ndarray | list) and len(cell) > 1)
    return list(map(cell_text, next(several, ())))


def _parts(
    source: str, name: str, column: pd.Series, notes: list[Note]
) -> Iterator[tuple[str, pd.Series]]:
    first = column.iloc[column.notna().argmax()]
    if isinstance(first, dict):
        inner = pd.DataFrame([v if isinstance(v, dict) else {} for v in column], dtype=object)
        for key, part in inner.items():
            yield from _parts(source, f"{name}.{key}", part, notes)
    elif isinstance(first, np.ndarray | list) and (matrix := _matrix(source, column)) is not None:
        yield from ((f"{name}[{i}]", pd.Series(values)) for i, values in enumerate(matrix.T))
    elif isinstance(first, np.ndarray | list):
        notes.append(
            f"Column {name!r} holds lists that are not numbers of one length; read as text."
        )
        yield name, column.map(lambda v: " ".join(map(cell_text, np.ravel(np.array(v, object)))))
    else:
        yield name, column


def _matrix(source: str, column: pd.Series) -> np.ndarray | None:
    """A row with no vector, or an empty one, is missing throughout."""
    known = np.array([isinstance(v, np.ndarray | list) and len(v) > 0 for v in column])
    if not known.any():
        return None
    check_size(source, len(column), len(column.iloc[known.argmax()]))
    try:
        vectors = np.array(column[known].tolist(), np.float64)
    except (ValueError, TypeError):
        return None
    matrix = np.full((len(column), vectors[0].size), np.nan)
    matrix[known] = vectors.reshape(len(vectors), -1)
    return matrix


def _cells(part: pd.Series) -> pd.Series:
    if part.dtype.kind == "m":
        part = part.dt.total_seconds()
    kind = pd.api.types.infer_dtype(part)
    numbers = kind in ("floating", "integer", "mixed-integer-float", "decimal")
    # Integers too large for a float are ids, whose digits must survive.
    if numbers and (kind != "integer" or not (part.dropna().abs() >= 2**53).any()):
        return pd.Series(part.to_numpy(np.float64, na_value=np.nan))
    if kind == "string":
        return text_series(part.to_numpy(object, na_value=""))
    return text_series(list(map(cell_text, part.astype(object))))
