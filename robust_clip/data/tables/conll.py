"""Reads a CoNLL file: a line for each word and its labels, and a blank line between sentences."""

import collections
import json
import pathlib
import re

import numpy as np

from robust_clip._src import entities
from robust_clip._src.errors import InputError
from robust_clip.data.reading import Reading
from robust_clip.data.tables import delimited, packed, table_files
from robust_clip.data.tables.table import Row, Table, text_series

# What a table may call its column of words. A CoNLL file's table uses the first.
WORDS = ("tokens", "words")
# CoNLL-U gives a contraction, or a word that is left unsaid, a line that is no word's.
_CONLL_U_FIELDS, _NO_WORD = 10, re.compile(r"\d+[-.]\d+")


def open_file(path: pathlib.Path, reading: Reading) -> Table | None:
    """A row for each sentence, and a column of lists for each field. None for another format.

    The words are in `tokens`, and the others in `column2` and so on. The last is also `label`,
    unless the lines are numbered: such formats end with something else.
    """
    if table_files.kind_of(path) != "text":
        return None
    text = delimited.decode(str(path), packed.read(path), reading.encoding)
    sentences = _sentences(text.content)
    if _is_table(text.content, sentences):
        return None
    sentences = _without_header(_checked(str(path), sentences))
    fields = [list(zip(*(cells for _, cells in lines), strict=True)) for lines in sentences]
    is_numbered = len(fields[0]) > 2 and all(
        own[0] == tuple(str(1 + place) for place in range(len(own[0]))) for own in fields
    )
    places = {WORDS[0]: int(is_numbered)}
    places |= {f"column{1 + place}": place for place in range(1 + is_numbered, len(fields[0]))}
    if len(places) > 1 and not is_numbered:
        places["label"] = len(fields[0]) - 1
    columns = {
        name: text_series([json.dumps(own[place], ensure_ascii=False) for own in fields])
        for name, place in places.items()
    }
    note = f"{path} is read as CoNLL: {len(fields):,} sentences of {len(fields[0])} columns."
    lines = np.array([lines[0][0] for lines in sentences])
    return Table(str(path), columns, lines, [*text.notes, note], unnamed=True)


def _sentences(content: str) -> list[list[Row]]:
    found: list[list[Row]] = [[]]
    has_tabs = "\t" in content
    for number, line in enumerate(re.split(r"\r\n?|\n", content), 1):
        # A word may be a space of another kind, or with tabs between the fields, hold a space.
        line = line.strip(" \t")
        cells = [cell.strip(" ") for cell in re.split(r"\t+" if "\t" in line else " +", line)]
        if not line or cells[0] == "-DOCSTART-":
            found.append([])
        elif has_tabs and "\t" not in line and line.startswith("# ") and not found[-1]:
            continue  # A comment, which may happen to have as many words as a line has fields.
        elif not (len(cells) == _CONLL_U_FIELDS and _NO_WORD.fullmatch(cells[0])):
            found[-1].append((number, cells))
    return list(filter(None, found))


def _is_table(content: str, sentences: list[list[Row]]) -> bool:
    """Whether it is JSON, or has a header. With tabs, blank lines show that it is CoNLL."""
    if not sentences or table_files.is_json(content):
        return True
    first = content.lstrip().partition("\n")[0]
    names_words = {cell.strip('"\r ').lower() for cell in re.split("[,;|\t]", first)} & {*WORDS}
    return bool(names_words) and (len(sentences) == 1 or "\t" not in first)


def _without_header(sentences: list[list[Row]]) -> list[list[Row]]:
    """A header calls its first field a word, and has a last one that is no label."""
    (_, first), *rest = sentences[0]
    others = list(filter(None, [rest, *sentences[1:]]))
    if first[0].lower().removesuffix("s") not in ("word", "token") or not others:
        return sentences
    is_label = bool(entities.parts(first[-1])) or any(
        cells[-1] == first[-1] for lines in others for _, cells in lines
    )
    return sentences if is_label or len(first) == 1 else others


def _checked(source: str, sentences: list[list[Row]]) -> list[list[Row]]:
    """Without their comments. Every other line must have the usual number of fields."""
    widths = collections.Counter(
        len(cells) for lines in sentences for _, cells in lines if not cells[0].startswith("#")
    )
    width, kept = max(widths, key=lambda n: widths[n], default=0), []
    for lines in sentences:
        # The word may be # itself, so a comment is told by its place and its form.
        while lines and lines[0][1][0].startswith("#") and _is_comment(lines[0][1], width):
            lines = lines[1:]
        for number, cells in lines:
            if len(cells) != width:
                raise InputError(
                    f"{source}, line {number}: {' '.join(cells)[:60]!r} has {len(cells)} "
                    f"field{'s' * (len(cells) > 1)}, and the other lines have {width}. A CoNLL "
                    "file has a word and its labels on each line, and a blank line between "
                    "sentences."
                )
        kept += [lines] if lines else []
    if not kept:
        raise InputError(f"{source} has no sentences.")
    return kept


def _is_comment(cells: list[str], width: int) -> bool:
    return len(cells) != width or bool({"=", "newdoc", "newpar"} & set(cells[1:]))
