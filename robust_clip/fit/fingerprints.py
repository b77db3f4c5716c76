"""Hashes of what each row holds, which stay the same when a file is sorted or saved again.

A fingerprint is written as hexadecimal hashes, joined by hyphens: of the columns' names; of the
row's cells, or its photograph's bytes; of its id, if it has one; and, among identical rows, its
rank, their counts and its label. Numbers count by their value, to about 12 digits.
"""

import dataclasses
import functools
import hashlib
import math
import re
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from robust_clip.data.dataset import Rows
from robust_clip.data.datasets.images import Pictures
from robust_clip.data.names import fold
from robust_clip.data.tables.table import Table

# What a reader finds in a file, apart from the labels.
Examples = Table | Pictures | Rows

_BLOCK_CELLS = 2**22
# A longer run of digits is an id, of which a float would lose the end.
_NUMBER = r"^[+-]?(\d{1,15}([.,]\d*)?|[.,]\d+)([eE][+-]?\d{1,3})?$"
_BLANK = r"^(NA|N/A|NaN|nan|NULL|null|None|<NA>)$"
# About 12 digits. Programs that save a table again, as Excel does with 15, agree on that many.
_KEPT_BITS = 40
_FORM = re.compile(
    r"(?P<columns>[0-9a-f]{4})-(?P<contents>[0-9a-f]{14})"
    r"(-(?P<id_column>[0-9a-f]{4})(?P<id>[0-9a-f]{12}))?"
    r"(-(?P<rank>\d+)\.(?P<alike>\d+)\.(?P<twins>\d+)\.(?P<label>[0-9a-f]{4}))?"
)


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """What one row is, apart from where it stands. Twins are rows with the same contents.

    >>> Fingerprint.parse("00aa-0123456789abcd-0.2.3.ffff").twins
    3

    Attributes:
      columns: A hash of the names of the columns that `contents` covers.
      contents: A hash of its cells, other than the label and the id; or of its file's bytes.
      id_column: A hash of the name of the id column, if the row has an id of its own.
      id: A hash of that id, or of the name of its file.
      rank: Its place, from 0, among the twins that have its label.
      alike: How many those are.
      twins: How many twins there are, of any label. All these counts include the row itself.
      label: A hash of its label, if it has twins.
    """

    columns: str
    contents: str
    id_column: str = ""
    id: str = ""
    rank: int = 0
    alike: int = 1
    twins: int = 1
    label: str = ""

    def __str__(self) -> str:
        among = f"{self.rank}.{self.alike}.{self.twins}.{self.label}" if self.twins > 1 else ""
        return "-".join(
            filter(None, (self.columns, self.contents, self.id_column + self.id, among))
        )

    @staticmethod
    def parse(text: str) -> "Fingerprint | None":
        found = _FORM.fullmatch(text)
        if not found:
            return None
        parsed = Fingerprint(
            found["columns"],
            found["contents"],
            found["id_column"] or "",
            found["id"] or "",
            int(found["rank"] or 0),
            int(found["alike"] or 1),
            int(found["twins"] or 1),
            found["label"] or "",
        )
        return parsed if parsed.rank < parsed.alike <= parsed.twins else None


def of_columns(names: Iterable[str]) -> str:
    """A short hash of some columns' names, in any order and case."""
    return _digest("\x1f".join(sorted(map(fold, names))).encode(), 4)


@functools.lru_cache(4096)
def of_label(name: str) -> str:
    return _digest(name.encode(), 4)


def of_id(text: str) -> str:
    return _digest(text.encode(errors="backslashreplace"), 12)


def of_contents(examples: Examples, columns: Sequence[str]) -> list[str]:
    """A hash for each row: of these columns of a table, of a picture's file, or of an array."""
    if isinstance(examples, Pictures):
        return [_digest(file.read_bytes()) for file in examples.files]
    count, width = examples.shape[0], math.prod(examples.shape[1:])
    step, hashes = max(1, _BLOCK_CELLS // max(1, width)), []
    for start in range(0, count, step):
        rows = np.arange(start, min(count, start + step))
        if isinstance(examples, Table):
            names = sorted(columns, key=lambda name: (fold(name), name))
            hashes += _of_cells([examples.columns[name] for name in names], rows)
        else:
            hashes += [_digest(row.tobytes()) for row in _rounded(examples[rows])]
    return hashes


def _of_cells(columns: list[pd.Series], rows: np.ndarray) -> list[str]:
    """A number counts by its value, so 0.50, 0,5 and a typed 0.5 are one."""
    numbers = np.full((len(rows), len(columns)), np.nan)
    blanks = pa.array([""] * len(rows), pa.large_string())
    texts = [blanks]
    for place, column in enumerate(columns):
        cells = column.iloc[rows[0] : rows[-1] + 1]
        if cells.dtype.kind == "f":
            numbers[:, place] = cells
            texts.append(blanks)
            continue
        text = pc.utf8_trim_whitespace(pc.utf8_normalize(pa.array(cells, pa.large_string()), "NFD"))
        numeric = pc.match_substring_regex(text, _NUMBER)
        decimals = pc.replace_substring(pc.if_else(numeric, text, "nan"), ",", ".")
        numbers[:, place] = pc.cast(decimals, pa.float64()).to_numpy()
        text = pc.if_else(pc.or_(numeric, pc.match_substring_regex(text, _BLANK)), "", text)
        truth = pc.match_substring_regex(text, "^(?i:true|false)$")
        texts.append(pc.replace_substring(pc.if_else(truth, pc.utf8_lower(text), text), "\r", ""))
    joined = pc.binary_join_element_wise(*texts, pa.scalar("\x1f", pa.large_string()))
    return [
        _digest(values.tobytes() + text)
        for values, text in zip(
            _rounded(numbers), joined.cast(pa.large_binary()).to_pylist(), strict=True
        )
    ]


def _rounded(values: np.ndarray) -> np.ndarray:
    """Whole numbers stay exact. Every NaN, and each zero, gets one spelling."""
    if values.dtype == np.uint8:
        return values
    values = values.astype("<f8")
    fraction, exponent = np.frexp(values)
    rounded = np.ldexp(np.round(fraction * 2.0**_KEPT_BITS), exponent - _KEPT_BITS)
    rounded = np.where(values == np.round(values), values, rounded)
    return np.where(np.isnan(values), np.nan, rounded + 0.0)


def _digest(content: bytes, length: int = 14) -> str:
    return hashlib.blake2b(content, digest_size=length // 2).hexdigest()
