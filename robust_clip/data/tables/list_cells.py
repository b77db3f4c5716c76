"""Reads a column whose cells are lists, however the file writes them."""

import ast
import contextlib
import json
import re
from typing import TypeAlias

from robust_clip._src.errors import InputError, listing
from robust_clip._src.notes import Caution
from robust_clip.data.tables.table import Table, as_texts, cell_text

# The items of a cell as texts, or None for a cell that says nothing.
Cell: TypeAlias = list[str] | None

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_SEPARATORS = ",;|"
_CUT_OFF = re.compile(r"""\[\s*["']""")


def words(table: Table, header: str) -> list[Cell]:
    """A cell with no brackets is divided at its spaces."""
    texts = as_texts(table.columns[header]).tolist()
    return [
        found if (found := _listed(text)) is not None else text.split() or None for text in texts
    ]


def are_spaced(table: Table, header: str) -> bool:
    """Whether spaces separate the tags: no mark does, and a part of a cell also stands alone."""
    cells = {text.strip() for text in as_texts(table.columns[header]).unique()}
    cells = {cell for cell in cells if _listed(cell) is None}
    if any(mark in cell for cell in cells for mark in _SEPARATORS):
        return False
    return any(cells & set(cell.split()) for cell in cells if " " in cell)


def names(table: Table, header: str, spaced: bool) -> list[Cell]:
    """Cells with no brackets are divided at the column's mark, or else if `spaced` at spaces."""
    texts = [text.strip() for text in as_texts(table.columns[header]).tolist()]
    listed = list(map(_listed, texts))
    bare = {text for text, found in zip(texts, listed, strict=True) if found is None and text}
    if cut := [row for row, text in enumerate(texts) if text in bare and _CUT_OFF.match(text)]:
        raise InputError(
            f"Column {header!r} of {table.source} has a list that does not end, in "
            f"{table.place(cut)}."
        )
    separator = _mark(table, header, bare) or (" " if spaced else None)
    has_brackets = any(found is not None for found in listed)
    if not has_brackets and "" in texts:  # Such a column has no other way to say so.
        note = f"A blank in {header!r} is read as no tags. If it means no label, delete its row."
        table.notes.append(Caution(note))

    def divided(text: str) -> Cell:
        if not text and has_brackets:
            return None
        return [part for part in (text.split(separator) if separator else [text]) if part.strip()]

    return [divided(t) if found is None else found for t, found in zip(texts, listed, strict=True)]


def records(text: str) -> list[dict[str, object]]:
    """A list of mappings, as JSON, Python or NumPy prints it. Empty for any other text."""
    if not re.match(r"""\s*\[\s*\{\s*["']""", text):
        return []
    printed = re.sub(r"\}\r?\n \{", "}, {", text.strip())  # NumPy puts no commas between them.
    for parse, source in ((json.loads, text), (ast.literal_eval, printed)):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            found = parse(source)
            return found if all(isinstance(item, dict) for item in found) else []
    return []


def _mark(table: Table, header: str, cells: set[str]) -> str | None:
    used = [mark for mark in _SEPARATORS if any(mark in cell for cell in cells)]
    if len(used) > 1:
        raise InputError(
            f"Column {header!r} of {table.source} has {listing(map(repr, used))}, so it is unclear "
            'which of them separates the tags. Use one, or write lists such as ["a", "b, c"].'
        )
    if used:
        table.notes.append(f"The tags in {header!r} are separated by {used[0]!r}.")
    return used[0] if used else None


def _listed(text: str) -> Cell:
    """The items of a list, tuple or set as JSON, Python or NumPy prints it; else None."""
    text = text.strip()
    if text in ("()", "set()"):
        return []
    if (brackets := text[:1] + text[-1:]) not in ("[]", "()", "{}"):
        return None
    with contextlib.suppress(ValueError, RecursionError):
        if brackets == "[]":
            return list(map(cell_text, json.loads(text)))
    inner = text[1:-1].strip()
    if re.fullmatch(rf"(?:(?:{_QUOTED})[\s,]*)+", inner):
        with contextlib.suppress(ValueError, SyntaxError):
            return [ast.literal_eval(item) for item in re.findall(_QUOTED, inner)]
    if brackets != "[]" and not re.fullmatch(r"[\d\s-]+(,[\d\s-]*)+|\d+", inner):
        return None  # A remark in brackets.
    return [item.strip() for item in inner.split("," if "," in inner else None) if item.strip()]
