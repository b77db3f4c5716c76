"""Reads numbers as spreadsheets write them: decimal commas, grouping, currency and percent."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa

from robust_clip.data.names import MISSING, fold

_DECORATED = re.compile(r"([(+-]?) ?[$€£¥]? ?([+-]?[\d.,][\d.,' ]*(?:e[+-]?\d+)?) ?([%$€£¥]?)(\)?)")
_SPELLINGS = {
    decimal: re.compile(
        rf"[+-]?(?:\d*|[1-9]\d{{0,2}}(?:(?:[{group}' ]\d{{2}})*[{group}' ]\d{{3}})+)"
        rf"(?:[{decimal}]\d*)?(?:e[+-]?\d+)?"
    )
    for decimal, group in (".,", ",.")
}
_LARGEST = 1e150  # Squares must stay finite.


class Numerals:
    """One column's cells, read under each of the two decimal marks.

    Attributes:
      values: By mark, the number in each cell, or NaN if it holds none.
      blank: Whether each cell is empty or a usual word for a missing value.
    """

    def __init__(self, column: pd.Series) -> None:
        if column.dtype.kind == "f":
            self.blank = column.isna().to_numpy()
            self.values = dict.fromkeys(".,", _finite(column.to_numpy()))
            return
        codes, uniques = pd.factorize(column)
        texts = uniques.tolist()
        try:
            # Most columns are plain, and then one value that cannot be a grouping settles it.
            plain = pa.array(texts).cast(pa.float64()).to_numpy()
            if any("." in t and np.isnan(_parse(t, ",")) for t in texts[:50]):
                self.blank = np.isnan(plain)[codes]
                self.values = {".": _finite(plain)[codes], ",": np.full(len(codes), np.nan)}
                return
        except pa.ArrowInvalid:
            pass
        self.blank = np.array([len(t) < 30 and fold(t) in MISSING for t in texts])[codes]
        self.values = {m: _finite(np.array([_parse(t, m) for t in texts]))[codes] for m in ".,"}

    def evidence(self) -> str | None:
        """The decimal mark under which more cells are numbers, if most are."""
        point, comma = (int(np.isfinite(self.values[mark]).sum()) for mark in ".,")
        if point == comma or 2 * max(point, comma) < (~self.blank).sum():
            return None
        return "." if point > comma else ","

    def read(self, usual_mark: str) -> np.ndarray:
        """The numbers. A cell that is one only under the other mark is still unambiguous."""
        mark = self.evidence() or usual_mark
        first, second = self.values[mark], self.values["," if mark == "." else "."]
        return np.where(np.isnan(first), second, first)

    def ambiguous_rows(self) -> np.ndarray:
        """Cells such as 1,234, in a column that does not say which mark is the decimal one."""
        differ = np.abs(self.values["."] - self.values[","]) > 0
        return np.flatnonzero(differ & (self.evidence() is None))


def _parse(text: str, mark: str) -> float:
    if len(text) > 400:
        return np.nan
    text = fold(text).replace("\u2212", "-").replace("\u2019", "'")
    # Accounting systems put the minus last.
    match = _DECORATED.fullmatch("-" + text[:-1] if text.endswith("-") else text)
    if not match or (match[1] == "(") != (match[4] == ")"):
        return np.nan
    digits = match[2].strip()
    if not _SPELLINGS[mark].fullmatch(digits):
        return np.nan
    try:
        value = float(re.sub(rf"[^\de+\-{mark}]", "", digits).replace(",", "."))
    except ValueError:
        return np.nan
    return value * (-1 if match[1] in ("-", "(") else 1) / (100 if match[3] == "%" else 1)


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.abs(values) < _LARGEST, values, np.nan)
