"""Finds a table's labels: a class in each cell, or a list with a share for each class."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from robust_clip.data import soft_labels
from robust_clip.data.names import fold
from robust_clip.data.tables.table import Table, as_texts


class LabelColumn(NamedTuple):
    """The labels of a table.

    Attributes:
      header: What the file calls them.
      columns: Where the table has them. A list is spread over a column for each of its items.
      texts: Each row's class as it is written. Of a soft label, the likeliest.
      shares: The soft labels, if that is what they are.
    """

    header: str
    columns: list[str]
    texts: list[str]
    shares: np.ndarray | None = None


def find(table: Table, name: str, reserved: Iterable[str] = ()) -> LabelColumn | None:
    """None if no column means `name`."""
    if header := table.find(name, reserved):
        columns, shares = [header], _of_texts(table, header)
        if shares is None:
            return LabelColumn(header, columns, table.label_cells(header).tolist())
    else:
        columns = [c for c in table.columns if fold(c).startswith(f"{fold(name)}[")]
        if len(columns) < 2:
            return None
        header = columns[0].rpartition("[")[0]
        items = np.stack([table.numerals(column).read(".") for column in columns], 1)
        blank = np.isnan(items).all(1)
        shares = soft_labels.checked(items, _source(table, header), table.place, blank)
    table.notes.append(soft_labels.note(f"Column {header!r}"))
    return LabelColumn(header, columns, soft_labels.likeliest(shares), shares)


def _of_texts(table: Table, header: str) -> np.ndarray | None:
    texts = as_texts(table.columns[header]).tolist()
    if table.lists.get(header):  # Lists of several lengths have lost their brackets.
        texts = [text if text.startswith("[") else f"[{text}]" for text in texts]
    return soft_labels.parse(texts, _source(table, header), table.place)


def _source(table: Table, header: str) -> str:
    return f"Column {header!r} of {table.source}"
