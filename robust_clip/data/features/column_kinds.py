"""Decides what one column of a table is."""

import collections
import enum
import re

import numpy as np
import pandas as pd

from robust_clip._src.errors import listing
from robust_clip._src.notes import Caution
from robust_clip.data.features import dates
from robust_clip.data.features.featuriser import Column
from robust_clip.data.names import MISSING, fold, strays, tidy
from robust_clip.data.pictures.files import IMAGE_NAME
from robust_clip.data.tables.numerals import Numerals
from robust_clip.data.tables.table import Table, as_texts

MAX_CATEGORIES = 200

_ID_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|guid|key|index|idx|file|filename|path)$|^id[\W_])|[a-z](Id|ID)$"
)
_INDEX_NAME = re.compile(r"Unnamed: \d+(\.\d+)?|__index_level_\d+__")


class LeftOut(enum.StrEnum):
    """The reasons for leaving a column out that later steps act on, as a message words them."""

    CONSTANT = "constant or empty"
    FILE_NAMES = "file names"
    TEXT = "free text"
    IDS = "ids"
    INDEX = "an index"
    ROW_NUMBERS = "row numbers"
    DECLARED_ID = "the id"


def decide(table: Table, name: str, cells: Numerals, mark: str, declared: bool) -> Column | str:
    """How it becomes features, or why it is left out. If `declared`, it is categories."""
    column, numbers = table.columns[name], cells.read(mark)
    numeric = not declared and _is_numeric(column, numbers, cells.blank)
    if numeric and not _is_code(table, name, numbers):
        if len(set(cells.units) & set("$€£¥")) > 1:
            table.notes.append(
                Caution(f"Column {name!r} mixes currencies, which are not converted.")
            )
        entry = Column(name, "number", gaps=bool(np.isnan(numbers).any()), unit=cells.unit)
        return _idle_numbers(name, numbers) or entry
    counts = collections.Counter(categories(column))
    texts = [text for text in counts if text]
    rows = sum(counts[text] for text in texts)
    if len(counts) < 2:
        return LeftOut.CONSTANT
    if not declared:
        if dates.look_like(texts) and (dated := _dates(table, name)):
            return dated
        if len(cells.units) > 1 and cells.units.total() > 0.9 * rows and len(texts) > 20:
            return f"numbers in mixed units ({listing(cells.units, 4)})"
        distinct = len(texts) > max(20, rows / 2) or len(texts) == rows >= 8
        if distinct and all(map(IMAGE_NAME.fullmatch, texts[:1000])):
            return LeftOut.FILE_NAMES
        named = fold(name) == "id" or is_named_as_id(name)
        if not named and (distinct or len(texts) > MAX_CATEGORIES) and _is_prose(texts, distinct):
            return LeftOut.TEXT
        if fold(name) == "id" or distinct:
            return LeftOut.IDS
        if not numeric and 2 * np.isfinite(numbers).sum() > len(numbers):
            row = np.flatnonzero(np.isnan(numbers) & ~cells.blank)[:1]
            table.notes.append(
                f"Column {name!r} mixes numbers with text such as {column.iloc[row[0]]!r} in "
                f"{table.place(row)}, so it is read as categories."
            )
    return Column(name, "category", values=_values(table, name, counts))


def is_named_as_id(name: str) -> bool:
    return bool(_ID_NAME.search(name.strip()))


def categories(column: pd.Series) -> list[str]:
    codes, uniques = pd.factorize(as_texts(column))
    return np.array([tidy(text) for text in uniques.tolist()], object)[codes].tolist()


def _is_numeric(column: pd.Series, numbers: np.ndarray, blank: np.ndarray) -> bool:
    """Numbers with a few slips, or with a few kinds of placeholder, are still numbers."""
    text = np.isnan(numbers) & ~blank
    if column.dtype.kind == "f" or text.sum() <= 0.05 * (~blank).sum():
        return True
    return len(np.unique(numbers[~np.isnan(numbers)])) > max(10, 4 * column[text].nunique())


def _is_code(table: Table, name: str, numbers: np.ndarray) -> bool:
    """A few whole numbers, which the file declares to be text or pads with zeros, are codes."""
    column, known = table.columns[name], numbers[~np.isnan(numbers)]
    if column.dtype.kind == "f" or (known % 1).any():
        return False
    if not 2 < len(np.unique(known)) <= min(MAX_CATEGORIES, len(known) / 4):
        return False
    texts = [text for text in column.unique().tolist() if fold(text) not in MISSING]
    padded = any(re.fullmatch(r"0\d\d+", text) for text in texts)
    return all(map(str.isdecimal, texts)) and (padded or name in table.texts)


def _idle_numbers(name: str, numbers: np.ndarray) -> str | None:
    known = numbers[~np.isnan(numbers)]
    distinct, rows, whole = len(np.unique(known)), len(known), not (known % 1).any()
    if distinct + (rows < len(numbers)) < 2:
        return LeftOut.CONSTANT
    if whole and distinct == rows and _INDEX_NAME.fullmatch(name):
        return LeftOut.INDEX
    if fold(name) == "id" or (whole and distinct > 0.9 * rows and is_named_as_id(name)):
        return LeftOut.IDS
    return LeftOut.ROW_NUMBERS if rows >= 20 and whole and (np.diff(known) == 1).all() else None


def _is_prose(texts: list[str], distinct: bool) -> bool:
    """Words have spaces between them, except in scripts such as Chinese and Thai."""
    sample = texts[:1000]
    unspaced = (
        len(re.findall("[\u0e00-\u0eff\u1780-\u17ff\u3040-\u9fff]", t)) // 2 for t in sample
    )
    words = [text.count(" ") + 1 + more for text, more in zip(sample, unspaced, strict=True)]
    return bool(np.median(words) >= (2 if distinct else 4))


def _dates(table: Table, name: str) -> Column | None:
    column = table.columns[name]
    found, day_first, doubt = dates.read(column, True if table.delimiter == ";" else None)
    if found.nunique() < 2:
        return None
    if doubt is not None:
        table.notes.append(
            Caution(
                f"Column {name!r} does not show whether the day or the month comes first: "
                f"{column.iloc[doubt]!r} in {table.place([doubt])} is read as "
                f"{found[doubt]:%d %B %Y}. Save dates as year-month-day to be sure."
            )
        )
    return Column(name, "date", day_first=day_first)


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
