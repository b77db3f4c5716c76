"""Builds a table from typed columns."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from robust_clip._errors import InputError
from robust_clip.data.table import Table, cell_text, check_size, name_columns, text_series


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
    return Table(source, name_columns(source, header, columns, expected, notes), None, notes)


def _matrix(column: pd.Series) -> np.ndarray | None:
    try:
        matrix = np.array(column.tolist(), np.float64)
    except (ValueError, TypeError):
        return None
    return matrix if matrix.ndim == 2 else None
