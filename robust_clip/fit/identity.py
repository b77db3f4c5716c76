"""Tells which row is which, after rows have been sorted, added or removed.

Each row has a fingerprint, which stays the same when its file is sorted or saved again. It is
written as hexadecimal hashes, joined by hyphens: of the columns' names; of the row's cells, or its
photograph's bytes; of its id, if it has one; and, among identical rows, its rank, their counts and
its label. Numbers count by their value, to about 12 digits.
"""

import collections
import dataclasses
import functools
import hashlib
import itertools
import math
import re
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from robust_clip.data.dataset import Examples
from robust_clip.data.names import fold, tidy, unpadded
from robust_clip.data.pictures.files import Pictures
from robust_clip.data.tables.table import Table, as_texts, cell_text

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
# pandas and R write these afresh with each save, so they say nothing of a row.
_INDEX = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__")
# How a spreadsheet saves a number of 12 digits or more.
_ROUNDED = re.compile(r"\d([.,]\d+)?E\+\d+", re.I)
_ITEM_LENGTH, _ITEM_COLUMNS = 80, 4
# A hash of column names has 65,536 values, so among many more guesses one would fit by chance.
_MOST_GUESSES = 1000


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


class Unplaced(Exception):
    """A row cannot be told for certain. The text says why."""


class RowIndex:
    """The rows of one data set, by what they are.

    Args:
      examples: What the file holds, apart from the labels.
      labels: The name of each row's given class, or "".
      id_column: The column of a table that names its rows.
      declared: Whether the user said so with --id. A guessed id may be only a row number.
      voted: Whether the labels are majorities, which change as votes come in.
      earlier_columns: The columns that the table had when it was fitted, if they are known.
      hidden: The columns whose values must not be shown. Fingerprints still cover them.
    """

    def __init__(
        self,
        examples: Examples,
        labels: Sequence[str],
        id_column: str | None = None,
        *,
        declared: bool = False,
        voted: bool = False,
        earlier_columns: Sequence[str] = (),
        hidden: Collection[str] = (),
    ) -> None:
        self.examples, self.labels = examples, labels
        self.columns = list(examples.columns) if isinstance(examples, Table) else []
        self.id_column = id_column if id_column in self.columns else None
        if isinstance(examples, Pictures):
            self.id_column = examples.ids[0]
        self.voted, self.hidden = voted, hidden
        self._declared, self._earlier_columns = declared, earlier_columns
        # Each of these reads the whole data, and is asked once for every line of a file.
        self._ids = functools.cache(self._read_ids)
        self._rows_by_id = functools.cache(self._group_by_id)
        self._rows_by_number = functools.cache(self._group_by_number)
        self._contents = functools.cache(self._hash_contents)
        self._rows_by_contents = functools.cache(self._group_by_contents)
        self._twins_by_label = functools.cache(self._group_by_label)
        self._columns_of = functools.cache(self._find_columns)
        self._id_column_of = functools.cache(self._find_id_column)
        self._is_reused = functools.cache(self._may_be_reused)

    def __len__(self) -> int:
        return len(self.labels)

    @functools.cached_property
    def fingerprints(self) -> list[str]:
        """For each row, a text that no other row has, and by which `find` knows it again."""
        columns = tuple(self._content_columns(self.id_column))
        layout, id_hashes = _hash_of_columns(columns), [("", "")] * len(self)
        if self.id_column:
            column_hash = _hash_of_columns([self.id_column])
            for id_hash, rows in self._rows_by_id(self.id_column).items():
                if len(rows) == 1:
                    id_hashes[rows[0]] = column_hash, id_hash
        found = [""] * len(self)
        for contents, twins in self._rows_by_contents(columns).items():
            for label, alike in self._group_by_label(columns, contents).items():
                for rank, row in enumerate(alike):
                    among = rank, len(alike), len(twins)
                    found[row] = str(Fingerprint(layout, contents, *id_hashes[row], *among, label))
        return found

    @functools.cached_property
    def population(self) -> str:
        """A hash of all the rows and their labels, in any order."""
        lines = sorted(map(" ".join, zip(self.fingerprints, self.labels, strict=True)))
        return hashlib.sha256("\n".join(lines).encode(errors="backslashreplace")).hexdigest()

    @property
    def shows_ids(self) -> bool:
        return self.id_column is not None and self.id_column not in self.hidden

    @functools.cached_property
    def items(self) -> list[str]:
        """For each row, what a person knows it by: its id, its file, or the start of its cells."""
        if self.id_column and self.shows_ids:
            return self._ids(self.id_column)
        if isinstance(self.examples, Table):
            shown = [name for name in self._content_columns(None) if name not in self.hidden]
            return _previews(self.examples, shown)
        assert not isinstance(self.examples, Pictures)
        if len(self.examples.shape) != 2:
            return [""] * len(self)
        blocks = np.array_split(np.arange(len(self)), 1 + len(self) // 4096)
        starts = (row for rows in blocks for row in self.examples[rows][:, :_ITEM_COLUMNS].tolist())
        return [f"[{', '.join(f'{value:.4g}' for value in row)}]" for row in starts]

    def find_id(self, text: str) -> int | None:
        """The row with this id or file name, or None if there is none."""
        assert self.id_column
        by_id = self._rows_by_id(self.id_column)
        # Our own files put an apostrophe before what looks like a formula.
        spellings = (_hash_of_id(tidy(t)) for t in (text, text.removeprefix("'")))
        rows = next((by_id[spelling] for spelling in spellings if spelling in by_id), [])
        if not rows and _ROUNDED.fullmatch(text):
            raise Unplaced(f"a spreadsheet has rounded its {self.id_column} past knowing")
        if not rows and tidy(text).isdecimal():  # A spreadsheet drops the zeros that pad an id.
            rows = self._rows_by_number(self.id_column).get(unpadded(tidy(text)), [])
        if len(rows) > 1:
            raise Unplaced(f"{len(rows)} rows have that {self.id_column}")
        return rows[0] if rows else None

    def find(self, wanted: Fingerprint, given: str, new: str, row: int | None) -> int | None:
        """Where a row now stands, or None if it is gone.

        Args:
          wanted: What the row was.
          given: The label that it had then.
          new: The label that it is to get, and may have got already.
          row: Where it stood then.

        Raises:
          Unplaced: If it could be more than one row, or if another row may have taken its id.
        """
        id_column = self._id_column_of(wanted.id_column)
        columns = self._columns_of(wanted.columns, id_column)
        twins = self._twins(wanted, columns)
        if id_column:
            named = self._rows_by_id(id_column).get(wanted.id, [])
            if len(named) > 1:
                raise Unplaced(f"{len(named)} rows now have its {id_column}")
            unchanged = bool(named) and self._is_twin(named[0], wanted, columns)
            if not self._is_reused(id_column):
                if named and twins and not unchanged and not self._declared:
                    raise Unplaced(f"one row has its {id_column}, and another has its contents")
                return named[0] if named else None
            if unchanged and (wanted.twins == 1 or self._has_label(named[0], wanted)):
                return named[0]
            if named and not twins:
                raise Unplaced(f"its {id_column} now belongs to other contents")
        if columns is None:
            raise Unplaced("the columns are not those that it had")
        return self._among_twins(wanted, columns, given, new, row)

    def rows_beyond(self, earlier: Sequence[Fingerprint]) -> set[int]:
        """The rows that are none of these, which are all that the data once had."""
        id_column = self._lasting_id(max(earlier, key=lambda one: bool(one.id_column)))
        rows = set(range(len(self)))
        if id_column:
            by_id = self._rows_by_id(id_column)
            rows -= {row for one in earlier for row in by_id.get(one.id, ())}
        columns = self._columns_of(earlier[0].columns, self._id_column_of(earlier[0].id_column))
        if columns is None:
            return rows
        # Each earlier row that has no id accounts for one row with its contents.
        counts = collections.Counter(one.contents for one in earlier if not (id_column and one.id))
        for contents, twins in self._rows_by_contents(columns).items():
            unclaimed = [row for row in twins if row in rows]
            rows -= set(unclaimed[: counts[contents]])
        return rows

    def may_have_become(self, wanted: Fingerprint, rows: set[int]) -> bool:
        """Whether a row that is gone may be one of these: edited, or with its id rewritten."""
        if not (id_column := self._lasting_id(wanted)):
            return bool(rows)
        return not rows.isdisjoint(self._twins(wanted, self._columns_of(wanted.columns, id_column)))

    def _lasting_id(self, wanted: Fingerprint) -> str | None:
        """The column of its id, if it has one that no other row can have taken."""
        column = self._id_column_of(wanted.id_column)
        return column if column and not self._is_reused(column) else None

    def _twins(self, wanted: Fingerprint, columns: tuple[str, ...] | None) -> list[int]:
        return [] if columns is None else self._rows_by_contents(columns).get(wanted.contents, [])

    def _is_twin(
        self, row: int | None, wanted: Fingerprint, columns: tuple[str, ...] | None
    ) -> bool:
        if columns is None or row is None or not 0 <= row < len(self):
            return False
        return self._contents(columns)[row] == wanted.contents

    def _among_twins(
        self, wanted: Fingerprint, columns: tuple[str, ...], given: str, new: str, row: int | None
    ) -> int | None:
        """Twins with one label are interchangeable, but only while all of them are there."""
        twins = self._twins(wanted, columns)
        if len(twins) == wanted.twins == 1:
            return twins[0]
        label = _hash_of_label(given) if wanted.twins == 1 else wanted.label
        alike = self._twins_by_label(columns, wanted.contents).get(label, [])
        if len(alike) == wanted.alike:
            return alike[wanted.rank]
        is_in_place = len(twins) == wanted.twins and self._is_twin(row, wanted, columns)
        if is_in_place and row is not None and self.labels[row] == new:
            return row  # This is the table that `clean` wrote.
        if not alike and len(twins) < wanted.twins:
            return None
        raise Unplaced(
            f"of the rows with just its contents and label, there were {wanted.alike} and are "
            f"now {len(alike)}"
        )

    def _has_label(self, row: int, wanted: Fingerprint) -> bool:
        return _hash_of_label(self.labels[row]) == wanted.label

    def _content_columns(self, id_column: str | None) -> list[str]:
        return [name for name in self.columns if name != id_column and not _INDEX.fullmatch(name)]

    def _find_id_column(self, wanted: str) -> str | None:
        names = filter(None, (self.id_column, *self.columns))
        return next((name for name in names if _hash_of_columns([name]) == wanted), None)

    def _find_columns(self, wanted: str, id_column: str | None) -> tuple[str, ...] | None:
        """The columns with this hash. A few may have been added since, such as one for notes."""
        names = self._content_columns(id_column)
        additions = itertools.chain(
            [(), [self.id_column], set(names) - set(self._earlier_columns)],
            *(
                itertools.combinations(names, count)
                for count in (1, 2, 3)
                if math.comb(len(names), count) <= _MOST_GUESSES
            ),
        )
        guesses = (tuple(name for name in names if name not in added) for added in additions)
        return next((guess for guess in guesses if _hash_of_columns(guess) == wanted), None)

    def _read_ids(self, column: str) -> list[str]:
        if isinstance(self.examples, Table):
            return as_texts(self.examples.columns[column]).tolist()
        assert isinstance(self.examples, Pictures)
        return list(self.examples.ids[1])

    def _may_be_reused(self, column: str) -> bool:
        """Whether an id may have passed to another row, as file names and row numbers do."""
        if isinstance(self.examples, Pictures):
            return True
        if self._declared and column == self.id_column:
            return False
        ids = list(map(tidy, self._ids(column)))
        if not all(map(str.isdecimal, ids)):
            return False
        numbers = list(map(int, ids))
        return max(numbers) - min(numbers) == len(numbers) - 1

    def _group_by_id(self, column: str) -> dict[str, list[int]]:
        ids = map(tidy, self._ids(column))
        return _grouped([_hash_of_id(text) if text else "" for text in ids])

    def _group_by_number(self, column: str) -> dict[str, list[int]]:
        return _grouped([unpadded(tidy(text)) for text in self._ids(column)])

    def _hash_contents(self, columns: tuple[str, ...]) -> list[str]:
        return _hash_of_contents(self.examples, columns)

    def _group_by_contents(self, columns: tuple[str, ...]) -> dict[str, list[int]]:
        return _grouped(self._contents(columns))

    def _group_by_label(self, columns: tuple[str, ...], contents: str) -> dict[str, list[int]]:
        """The rows with these contents, by the hash of their label."""
        rows: dict[str, list[int]] = {}
        for row in self._rows_by_contents(columns).get(contents, ()):
            rows.setdefault(_hash_of_label(self.labels[row]), []).append(row)
        return rows


def _grouped(hashes: list[str]) -> dict[str, list[int]]:
    rows: dict[str, list[int]] = {}
    for row, key in enumerate(hashes):
        if key:
            rows.setdefault(key, []).append(row)
    return rows


def _previews(table: Table, names: list[str]) -> list[str]:
    """The start of each row, with any column of long texts first."""

    def is_short(name: str) -> bool:
        return float(np.mean([len(cell_text(cell)) for cell in table.columns[name][:100]])) < 25

    shown = sorted(names, key=is_short)[:_ITEM_COLUMNS]
    columns = [as_texts(table.columns[name]).str.slice(0, _ITEM_LENGTH) for name in shown]
    previews = []
    for cells in zip(*columns, strict=True):
        pairs = "; ".join(f"{name}: {cell}" for name, cell in zip(shown, cells, strict=True))
        text = " ".join(pairs.split())
        previews.append(text if len(text) <= _ITEM_LENGTH else text[: _ITEM_LENGTH - 3] + "...")
    return previews or [""] * len(table)


def _hash_of_columns(names: Iterable[str]) -> str:
    """A short hash of some columns' names, in any order and case."""
    return _digest("\x1f".join(sorted(map(fold, names))).encode(), 4)


@functools.lru_cache(4096)
def _hash_of_label(name: str) -> str:
    return _digest(name.encode(), 4)


def _hash_of_id(text: str) -> str:
    return _digest(text.encode(errors="backslashreplace"), 12)


def _hash_of_contents(examples: Examples, columns: Sequence[str]) -> list[str]:
    """A hash for each row: of these columns of a table, of a picture's file, or of an array."""
    if isinstance(examples, Pictures):
        return [_digest(file.read_bytes()) for file in examples.files]
    count, width = examples.shape[0], math.prod(examples.shape[1:])
    step, hashes = max(1, _BLOCK_CELLS // max(1, width)), []
    for start in range(0, count, step):
        rows = np.arange(start, min(count, start + step))
        if isinstance(examples, Table):
            names = sorted(columns, key=lambda name: (fold(name), name))
            hashes += _hash_of_cells([examples.columns[name] for name in names], rows)
        else:
            hashes += [_digest(row.tobytes()) for row in _rounded(examples[rows])]
    return hashes


def _hash_of_cells(columns: list[pd.Series], rows: np.ndarray) -> list[str]:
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
