"""Splits text into rows and fields."""

import codecs
import collections
import contextlib
import csv
import dataclasses
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence

from robust_clip._src.errors import InputError
from robust_clip._src.notes import Caution, Note
from robust_clip.data.tables import table_rows
from robust_clip.data.tables.table import MAX_TEXT_BYTES, Row

_DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", " ": "spaces"}
_PROFILED_LINES = 500
# Text has none of these, and the start of almost any other file has.
_CONTROL, _START_BYTES = re.compile("[\x00-\x08\x0e-\x19]"), 2**16


@dataclasses.dataclass(frozen=True)
class Text:
    """A decoded file, with any byte order mark removed."""

    source: str
    content: str
    codec: str
    notes: list[Note]


def decode(source: str, data: bytes, encoding: str | None, quotes: bool = True) -> Text:
    """In `encoding`, or else in the form of Unicode that the first bytes show, or else in cp1252.

    Nothing is guessed from the words: statistical detectors take cp1252 for other code pages.
    `quotes` says whether a warning may show some of those words.
    """
    codec = encoding or json.detect_encoding(data)
    start = data[:_START_BYTES].decode(codec, "replace")
    if control := _CONTROL.search(start):
        raise _not_text(source, start, control.start())
    try:
        content = data.decode(codec)
    except UnicodeDecodeError as error:
        if codec in ("utf-8", "utf-8-sig") and not encoding:
            text = decode(source, data.removeprefix(codecs.BOM_UTF8), "cp1252")
            return dataclasses.replace(text, notes=[_not_unicode(text, quotes)])
        line = error.object[: error.start].decode(codec, "replace").count("\n") + 1
        raise InputError(
            f"{source}, line {line}: it is not {codec} text. Name the file's encoding, as in "
            "--encoding=shift_jis, or save it as UTF-8."
        ) from error
    if (place := content.find("\0")) >= 0:
        raise _not_text(source, content, place)
    return Text(source, content.lstrip("\ufeff"), codec, [])


def _not_text(source: str, content: str, place: int) -> InputError:
    line, code = content.count("\n", 0, place) + 1, ord(content[place])
    what = f"the control character {code:#04x}" if code else "a NUL byte"
    return InputError(
        f"{source}, line {line}: it has {what}, so it is not a text table, JSON Lines, Parquet, "
        "xlsx or npz file. If it is meant to be text, remove such bytes; or if it is UTF-16, say "
        "so with --encoding=utf-16-le."
    )


def _not_unicode(text: Text, quotes: bool) -> Caution:
    words = re.finditer(r"\w{,20}[^\x00-\x7f][^\s,;|\"]{,20}", text.content[: 2**22])
    shown = list(dict.fromkeys(word[0] for word in itertools.islice(words, 1000)))
    # A sound word hides a garbled one, so the least likely are shown first.
    shown.sort(key=str.isalpha)
    gives = f", which gives {', '.join(map(repr, shown[:4]))}" if quotes else ""
    return Caution(
        f"{text.source} is not Unicode, so it is read as {text.codec}{gives}. If any of that is "
        "garbled, name the file's encoding, as in --encoding=cp1251, or save it as UTF-8."
    )


def split(text: Text, expected: Sequence[str]) -> tuple[Iterator[Row], str]:
    """The numbered rows, and the delimiter. Choices go to the text's notes."""
    lines, first = io.StringIO(text.content.rstrip("\x1a"), newline=""), 1
    top = list(itertools.islice(lines, _PROFILED_LINES))
    if hint := top and re.fullmatch(r'"?sep=(.)"?[,;\t]*\s*', top[0]):  # Excel's own convention.
        top, first, delimiter = top[1:], 2, hint[1]
    else:
        delimiter = max(_DELIMITERS, key=lambda d: _fit(top, d, expected))
    if delimiter != ",":
        text.notes.append(f"Fields are separated by {_DELIMITERS.get(delimiter, repr(delimiter))}.")
    is_row = _row_test(top, delimiter)
    return _rows(text, itertools.chain(top, lines), delimiter, first, is_row), delimiter


def _fit(
    lines: list[str], delimiter: str, expected: Sequence[str]
) -> tuple[bool, bool, float, int]:
    """How well a delimiter explains the first rows; larger is better.

    CleverCSV splits some tables of text at their spaces, and DuckDB others at their commas.
    """
    rows: list[Row] = []
    with contextlib.suppress(InputError):  # The rows before the fault still count.
        found = _rows(Text("", "", "", []), iter(lines), delimiter, 1, _row_test(lines, delimiter))
        rows.extend(itertools.islice(table_rows.filled(found), table_rows.HEADER_SEARCH_ROWS))
    if not rows:
        return False, False, 0.0, 0
    start, named = table_rows.find_header(rows, expected)
    width = len(rows[start][1])
    agreeing = sum(len(cells) - width in (0, 1) for _, cells in rows[start:]) / len(rows[start:])
    if delimiter == " ":  # A word within a heading is no evidence, unless the rows split alike.
        usual, count = collections.Counter(len(cells) for _, cells in rows).most_common(1)[0]
        return named and agreeing > 0.5, usual > 1 and 2 * count > len(rows), round(agreeing, 1), 0
    # With no header to tell them apart, commas that fit no better than semicolons are decimal.
    decimal = delimiter == "," and not named
    return named, width > 1, round(agreeing, 1), 1 if decimal else width


def _rows(
    text: Text,
    lines: Iterator[str],
    delimiter: str,
    line: int,
    is_row: Callable[[list[str]], bool],
) -> Iterator[Row]:
    """A quote that would swallow whole rows, or never close, is only a character in its cell."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_BYTES))
    padded = re.compile(rf'(?<=[^"{re.escape(delimiter)}\s]") +(?={re.escape(delimiter)}|\s*$)')
    again: collections.deque[str] = collections.deque()
    taken: list[str] = []

    def feed() -> Iterator[str]:
        while raw := again.popleft() if again else next(lines, ""):
            taken.append(raw)
            if len(taken) > 2 and all(is_row(_literal(one, delimiter)) for one in taken[:3]):
                return
            # Strict parsing refuses a space after a closing quote.
            yield raw.strip() if delimiter == " " else padded.sub("", raw) if '" ' in raw else raw

    strays, reader = 0, None
    while True:
        reader = reader or csv.reader(
            feed(), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        taken.clear()
        try:
            cells = next(reader)
            stray = len(taken) > 1 and all(is_row(_literal(one, delimiter)) for one in taken)
        except StopIteration:
            return
        except csv.Error as error:
            stray = is_row(_literal(taken[0], delimiter))
            if not stray:
                raise InputError(
                    f"{text.source}, line {line}: its quotes do not pair up ({error}, on line "
                    f"{line + len(taken) - 1})."
                ) from error
        if stray:
            if not strays:
                text.notes.append(
                    Caution(
                        f"Line {line} is a whole row, but has a quote that does not close "
                        "there. Such quotes are read as ordinary characters."
                    )
                )
            again.extendleft(reversed(taken[1:]))
            cells, strays, reader = _literal(taken[0], delimiter), strays + 1, None
        yield line, cells
        line += 1 if stray else len(taken)


def _literal(line: str, delimiter: str) -> list[str]:
    return line.rstrip("\r\n").split(delimiter)


def _row_test(lines: list[str], delimiter: str) -> Callable[[list[str]], bool]:
    """Tells whether some cells are like these lines': as many, and of the same kinds."""
    unquoted = (_literal(line, delimiter) for line in lines if '"' not in line)
    plain = [cells for _, cells in table_rows.filled(enumerate(unquoted))]
    widths = collections.Counter(map(len, plain))
    width = max(widths, key=widths.__getitem__, default=0)
    columns = zip(*[cells for cells in plain if len(cells) == width][1:], strict=True)
    # A wide table's first columns are evidence enough.
    kinds = [set(map(_shape, column)) for column in itertools.islice(columns, 50)]
    # Only a column of few kinds of cell is evidence: numbers, or categories.
    telling = {i: seen for i, seen in enumerate(kinds) if len(seen) <= widths[width] / 3}

    def test(cells: list[str]) -> bool:
        if len(cells) != width or widths[width] < 6:
            return False
        judged = [_shape(cells[i]) in seen for i, seen in telling.items() if '"' not in cells[i]]
        return bool(judged) and sum(judged) >= 0.8 * len(judged)

    return test


def _shape(cell: str) -> str:
    return re.sub(r"[-+]?\d[\d.,e+-]*", "0", cell.strip())
