"""Decides what each column of a table is, and turns tables into feature matrices."""

import collections
import re
from typing import Any

import numpy as np
import pandas as pd

from robust_clip._errors import InputError, listing
from robust_clip.data.dataset import check_decoded_size
from robust_clip.data.names import MISSING, fold, strays, tidy
from robust_clip.data.numerals import Numerals
from robust_clip.data.table import Table, as_texts

MAX_CATEGORIES = 200
Encoding = dict[str, Any]

_ID_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|guid|key|index|idx|file|filename|path)$|^id[\W_])|[a-z](Id|ID)$"
)
_INDEX_NAME = re.compile(r"Unnamed: \d+(\.\d+)?|__index_level_\d+__")
_DATE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d){1,2}|\d\d?[- ][a-z]{3,9}\.?[- ]\d{2,4}"
    r"|[a-z]{3,9}\.? \d\d?, \d{4})([ t].*)?"
)


def learn(table: Table) -> tuple[np.ndarray, Encoding]:
    """The features of a table, and the encoding that makes the same ones of new rows."""
    numerals = {name: Numerals(column) for name, column in table.columns.items()}
    mark = _decimal_mark(table, numerals, "," if table.delimiter == ";" else ".")
    kept: list[Encoding] = []
    left_out = collections.defaultdict(list)
    for name, cells in numerals.items():
        numbers = cells.read(mark)
        numeric = _is_numeric(table.columns[name], numbers, cells.blank)
        counts = collections.Counter(() if numeric else _categories(table.columns[name]))
        if reason := _reason_to_leave_out(name, numbers if numeric else None, counts):
            left_out[reason].append(name)
        elif numeric:
            kept.append({"name": name, "type": "number", "gaps": bool(np.isnan(numbers).any())})
        else:
            kept.append({"name": name, "type": "category", "values": _values(table, name, counts)})
            if 2 * np.isfinite(numbers).sum() > len(numbers):
                row = np.flatnonzero(np.isnan(numbers) & ~cells.blank)[:1]
                table.notes.append(
                    f"Column {name!r} mixes numbers with text such as "
                    f"{table.columns[name].iloc[row[0]]!r} in {table.place(row)}, so it is read "
                    "as categories."
                )
    reasons = [
        f"Left out as {why}: {listing(map(repr, names))}." for why, names in left_out.items()
    ]
    if not kept:
        raise InputError(" ".join([f"{table.source} has no column to learn from.", *reasons]))
    kinds = collections.Counter(column["type"] for column in kept)
    table.notes += [
        f"Read {len(table):,} rows: {kinds['number']} numeric and {kinds['category']} categorical "
        "feature columns.",
        *reasons,
    ]
    ids = [name for why in ("ids", "row numbers") for name in left_out.get(why, ())]
    ids.sort(key=lambda name: not _ID_NAME.search(name.strip()))
    encoding = {"kind": "table", "decimal_mark": mark, "columns": kept, "id": next(iter(ids), None)}
    return _encode(table, encoding, {c["name"]: c["name"] for c in kept}, numerals, mark), encoding


def apply(table: Table, encoding: Encoding, strict: bool = True) -> np.ndarray:
    """The features of new rows. Columns are found by name, in any order, among any others.

    If `strict`, a numeric column that is mostly text is refused.
    """
    names = [column["name"] for column in encoding["columns"]]
    headers: dict[str, str] = {}
    for name in names:
        header = table.find(name, reserved=[*names, *headers.values()])
        if header is None:
            raise table.lacks(name, "The model was trained with it.")
        headers[name] = header
    if extra := [header for header in table.columns if header not in headers.values()]:
        table.notes.append(f"Columns that the model does not use: {listing(map(repr, extra))}.")
    numerals = {
        column["name"]: Numerals(table.columns[headers[column["name"]]])
        for column in encoding["columns"]
        if column["type"] == "number"
    }
    usual = {",": ".", ";": ","}.get(table.delimiter or ",") or encoding["decimal_mark"]
    mark = _decimal_mark(table, numerals, usual)
    return _encode(table, encoding, headers, numerals, mark, new_rows=strict)


def _encode(
    table: Table,
    encoding: Encoding,
    headers: dict[str, str],
    numerals: dict[str, Numerals],
    mark: str,
    new_rows: bool = False,
) -> np.ndarray:
    widths = [len(c["values"]) if "values" in c else 1 + c["gaps"] for c in encoding["columns"]]
    check_decoded_size(table.source, 8 * len(table) * sum(widths))
    features, gaps = np.zeros((len(table), sum(widths))), []
    for column, start in zip(encoding["columns"], np.cumsum([0, *widths]), strict=False):
        name, cells = column["name"], table.columns[headers[column["name"]]]
        if column["type"] == "category":
            codes, unseen = _codes(_categories(cells), column["values"])
            features[np.flatnonzero(codes >= 0), start + codes[codes >= 0]] = 1
            if unseen and new_rows:
                table.notes.append(
                    f"Column {name!r} has categories that the model has not learnt, and ignores: "
                    f"{listing(map(repr, unseen))}."
                )
            continue
        numbers, blank = numerals[name].read(mark), numerals[name].blank
        if (rows := np.flatnonzero(np.isnan(numbers) & ~blank)).size:
            problem = f"{str(cells.iloc[rows[0]])[:40]!r} in {table.place(rows)}"
            if new_rows and 2 * rows.size > len(table):
                raise InputError(
                    f"{table.source}: column {name!r} must hold numbers, not {problem}."
                )
            table.notes.append(f"Column {name!r} is numeric; read as missing: {problem}.")
        features[:, start] = numbers
        if column["gaps"]:
            features[:, start + 1] = np.isnan(numbers)
        if blank.any():
            gaps.append(f"{name!r} ({blank.sum():,})")
    if gaps:
        table.notes.append(
            f"Missing numbers (blank, NA, ? and the like) take the column's mean: {listing(gaps)}."
        )
    return features


def _decimal_mark(table: Table, numerals: dict[str, Numerals], default: str) -> str:
    """The mark for columns that do not show their own: that of the others, or the default."""
    shown = {cells.evidence() for cells in numerals.values()} - {None}
    mark = str(next(iter(shown))) if len(shown) == 1 else default
    if "," in shown:
        table.notes.append("Numbers are read with a decimal comma.")
    # In a file of commas or tabs, 1.234 is a decimal unless some column says otherwise.
    for name, cells in numerals.items() if len(shown) != 1 else ():
        rows = cells.ambiguous_rows()[:1]
        if rows.size and (mark == "," or shown or "," in table.columns[name].iloc[rows[0]]):
            value, other = (cells.values[m][rows[0]] for m in (mark, ".,".replace(mark, "")))
            table.notes.append(
                f"Column {name!r} is ambiguous: {table.place(rows)} is read as {value:g}, but "
                f"could be {other:g}. Save it without thousands separators to be sure."
            )
    return mark


def _is_numeric(column: pd.Series, numbers: np.ndarray, blank: np.ndarray) -> bool:
    """Numbers with a few slips, or with a few kinds of placeholder, are still numbers."""
    text = np.isnan(numbers) & ~blank
    if column.dtype.kind == "f" or text.sum() <= 0.05 * (~blank).sum():
        return True
    return len(np.unique(numbers[~np.isnan(numbers)])) > max(10, 4 * column[text].nunique())


def _reason_to_leave_out(
    name: str, numbers: np.ndarray | None, counts: collections.Counter[str]
) -> str | None:
    if numbers is not None:
        known = numbers[~np.isnan(numbers)]
        distinct, rows, whole = len(np.unique(known)), len(known), not (known % 1).any()
        if distinct + (rows < len(numbers)) < 2:
            return "constant or empty"
        if whole and distinct == rows and _INDEX_NAME.fullmatch(name):
            return "an index"
        if fold(name) == "id" or (
            whole and distinct > 0.9 * rows and _ID_NAME.search(name.strip())
        ):
            return "ids"
        return "row numbers" if rows >= 20 and whole and (np.diff(known) == 1).all() else None
    if len(counts) < 2:
        return "constant or empty"
    texts = [text for text in counts if text]
    rows = sum(counts[text] for text in texts)
    if all(_DATE.fullmatch(fold(text)) or fold(text) in MISSING for text in texts[:1000]):
        return "dates"
    if fold(name) == "id" or len(texts) > max(20, rows / 2) or len(texts) == rows >= 8:
        wordy = sum(" " in text for text in texts) > len(texts) / 2
        return "free text" if wordy and not _ID_NAME.search(name.strip()) else "ids"
    return None


def _categories(column: pd.Series) -> list[str]:
    codes, uniques = pd.factorize(as_texts(column))
    return np.array([tidy(text) for text in uniques], object)[codes].tolist()


def _values(table: Table, name: str, counts: collections.Counter[str]) -> list[str]:
    merged = strays(counts)
    if merged:
        pairs = listing(f"{stray!r} as {main!r}" for stray, main in merged.items())
        table.notes.append(f"In column {name!r}, rare spellings are merged: {pairs}.")
    values = sorted(set(counts) - set(merged), key=lambda text: (-counts[text], fold(text), text))
    if len(values) > MAX_CATEGORIES:
        table.notes.append(
            f"Column {name!r} has {len(values):,} categories; the commonest {MAX_CATEGORIES} count."
        )
    return values[:MAX_CATEGORIES]


def _codes(texts: list[str], values: list[str]) -> tuple[np.ndarray, list[str]]:
    """Each text's place in `values` or -1, and those with none. An exact match wins."""

    def key(text: str) -> str:
        return "" if fold(text) in MISSING else fold(text)

    folded = collections.Counter(map(key, values))
    near = {key(value): i for i, value in enumerate(values) if folded[key(value)] == 1}
    exact = {value: i for i, value in enumerate(values)}
    code = {text: exact.get(text, near.get(key(text), -1)) for text in dict.fromkeys(texts)}
    return np.array([code[text] for text in texts]), [text for text, i in code.items() if i < 0]
