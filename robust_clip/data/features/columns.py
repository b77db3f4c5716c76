"""Turns a table's numbers, categories and dates into a matrix, by rules that JSON can hold.

skrub's and scikit-learn's column encoders can be stored only as pickles, and know nothing of
decimal commas or of categories that were saved again in another case.
"""

import collections
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from robust_clip._src.errors import InputError, listing
from robust_clip._src.notes import Caution
from robust_clip.data.dataset import check_decoded_size
from robust_clip.data.features import dates
from robust_clip.data.features.column_kinds import LeftOut, categories, decide, is_named_as_id
from robust_clip.data.features.featuriser import Column
from robust_clip.data.names import MISSING, fold, unpadded
from robust_clip.data.tables.numerals import TIME, Numerals
from robust_clip.data.tables.table import Table, as_texts

_LEAST_GAPS = 0.05


def learn(
    table: Table,
    left_out: Mapping[str, str],
    categorical: Collection[str] = (),
    use_text: bool = False,
    pictures: Sequence[Column] = (),
    texts: Sequence[str] = (),
) -> tuple[list[Column], str, str | None]:
    """The columns that are features, the usual decimal mark, and the column that names the rows.

    `left_out` has the reason for any that is known to be no feature. If any `texts` are named,
    they alone are free text.
    """
    shown = [column.name for column in pictures]
    taken = {*left_out, *shown, *texts}
    names = [name for name in table.columns if name not in taken]
    numerals = {name: table.numerals(name) for name in names}
    mark = _decimal_mark(table, numerals, "," if table.delimiter == ";" else ".")
    kept: list[Column] = []
    reasons = dict(left_out)
    for name, cells in numerals.items():
        entry = decide(table, name, cells, mark, name in {*categorical, *table.categories})
        if entry == LeftOut.TEXT and texts:
            reasons[name] = "text that --text does not name"
        elif entry == LeftOut.TEXT and use_text:
            kept.append(Column(name, "text"))
        elif not isinstance(entry, str):
            kept.append(entry)
        elif entry != LeftOut.CONSTANT and _LEAST_GAPS <= cells.blank.mean() < 1:
            kept.append(Column(name, "filled"))
        else:
            reasons[name] = entry
    kept += [*(Column(name, "text") for name in texts), *pictures]
    by_reason = collections.defaultdict(list)
    for name, why in reasons.items():
        by_reason[why].append(name)
    said = [f"Left out as {why}: {listing(map(repr, group))}." for why, group in by_reason.items()]
    if LeftOut.TEXT in by_reason:
        said.append("--encoder=auto would use the text.")
    if not kept:
        raise InputError(" ".join([f"{table.source} has no column to learn from.", *said]))
    table.notes += [f"Read {len(table):,} rows.", *_summary(kept), *said]
    ids = [
        name
        for why in (LeftOut.DECLARED_ID, LeftOut.IDS, LeftOut.FILE_NAMES, LeftOut.ROW_NUMBERS)
        for name in by_reason[why]
    ]
    ids.sort(key=lambda name: reasons[name] != LeftOut.DECLARED_ID and not is_named_as_id(name))
    return kept, mark, next(iter(ids + shown), None)


def select(table: Table, columns: Sequence[Column]) -> Table:
    """A new table's columns under these names, from any order and among others."""
    names = [column.name for column in columns]
    headers: dict[str, str] = {}
    for name in names:
        header = table.find(name, reserved=[*names, *headers.values()])
        if header is None:
            raise table.lacks(name, "The model was trained with it.")
        headers[name] = header
    if extra := [header for header in table.columns if header not in headers.values()]:
        table.notes.append(f"Columns that the model does not use: {listing(map(repr, extra))}.")
    return table.with_columns({name: table.columns[header] for name, header in headers.items()})


def apply(table: Table, columns: Sequence[Column], mark: str, new_rows: bool) -> np.ndarray:
    """The features of every column but the free text.

    `new_rows` may use another decimal mark, and a numeric column that is mostly text is refused.
    """
    widths = list(map(_width, columns))
    check_decoded_size(table.source, 8 * len(table) * sum(widths))
    numerals = {
        column.name: table.numerals(column.name, column.unit)
        for column in columns
        if column.type == "number"
    }
    if new_rows:
        mark = _decimal_mark(
            table, numerals, {",": ".", ";": ","}.get(table.delimiter or ",") or mark
        )
    features, gaps = np.zeros((len(table), sum(widths))), []
    for column, end, width in zip(columns, np.cumsum(widths), widths, strict=True):
        name, kind, own = column.name, column.type, features[:, end - width : end]
        cells = table.columns[name]
        if kind == "category":
            codes, unseen = _codes(categories(cells), column.values)
            own[np.flatnonzero(codes >= 0), codes[codes >= 0]] = 1
            if unseen and new_rows:
                table.notes.append(
                    Caution(
                        f"Column {name!r} has categories that the model has not learnt, and "
                        f"ignores: {listing(map(repr, unseen))}."
                    )
                )
        elif kind == "filled":
            own[:, 0] = ~table.numerals(name).blank
        elif kind == "date":
            own[:] = dates.features(dates.read(as_texts(cells), column.day_first)[0])
            _unread(
                table, name, "dates", np.isnan(own[:, 0]) & ~table.numerals(name).blank, new_rows
            )
        elif kind == "number":
            numbers, blank = numerals[name].read(mark), numerals[name].blank
            what = f"numbers in {column.unit}" if column.unit else "numbers"
            _unread(table, name, what, np.isnan(numbers) & ~blank, new_rows)
            own[:] = np.stack([numbers, np.isnan(numbers)], 1)[:, :width]
            gaps += [f"{name!r} ({blank.sum():,})"] if blank.any() else []
    if gaps:
        table.notes.append(
            f"Missing numbers (blank, NA and the like) take the column's mean: {listing(gaps, 6)}."
        )
    return features


def _width(column: Column) -> int:
    if column.type == "category":
        return len(column.values)
    if column.type == "number":
        return 1 + column.gaps
    return {"date": dates.WIDTH, "filled": 1}.get(column.type, 0)


def _unread(table: Table, name: str, what: str, unread: np.ndarray, new_rows: bool) -> None:
    if (rows := np.flatnonzero(unread)).size:
        problem = f"{str(table.columns[name].iloc[rows[0]])[:40]!r} in {table.place(rows)}"
        if new_rows and 2 * rows.size > len(table):
            raise InputError(f"{table.source}: column {name!r} must hold {what}, not {problem}.")
        table.notes.append(Caution(f"Column {name!r} holds {what}; read as missing: {problem}."))


def _summary(columns: list[Column]) -> list[str]:
    """A line for each way in which columns were taken. The parts of a vector are named once."""
    titles = {
        "number": "Numbers",
        "category": "Categories",
        "date": "Dates",
        "text": "Free text",
        "picture": "Pictures",
    }
    named: dict[str, dict[str, None]] = collections.defaultdict(dict)
    for column in columns:
        name, bracket, _ = column.name.rpartition("[")
        name = f"{name}[...]" if bracket and column.name.endswith("]") else column.name
        detail = column.unit.replace(TIME, "times, as seconds") or len(column.values)
        title = titles.get(column.type, "Only whether it is filled")
        named[title][f"{name!r} ({detail})" if detail else repr(name)] = None
    return [f"{title}: {listing(names, 20)}." for title, names in named.items()]


def _decimal_mark(table: Table, numerals: dict[str, Numerals], default: str) -> str:
    """The mark for columns that do not show their own: that of the others, or the default."""
    shown = {cells.evidence() for cells in numerals.values()} - {None}
    mark = str(next(iter(shown))) if len(shown) == 1 else default
    if "," in shown:
        commas = [repr(name) for name, cells in numerals.items() if cells.evidence() == ","]
        table.notes.append(f"Numbers are read with a decimal comma in {listing(commas, 4)}.")
    # In a file of commas or tabs, 1.234 is a decimal unless some column says otherwise.
    for name, cells in numerals.items() if len(shown) != 1 else ():
        rows = cells.ambiguous_rows()[:1]
        if rows.size and (mark == "," or shown or "," in table.columns[name].iloc[rows[0]]):
            value, other = (cells.values[m][rows[0]] for m in (mark, ".,".replace(mark, "")))
            table.notes.append(
                Caution(
                    f"Column {name!r} is ambiguous: {table.place(rows)} is read as {value:g}, "
                    f"but could be {other:g}. Save it without thousands separators to be sure."
                )
            )
    return mark


def _codes(texts: list[str], values: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """Each text's place in `values` or -1, and those with none. An exact match wins."""

    def key(text: str) -> str:
        return "" if fold(text) in MISSING else unpadded(fold(text))

    folded = collections.Counter(map(key, values))
    near = {key(value): i for i, value in enumerate(values) if folded[key(value)] == 1}
    exact = {value: i for i, value in enumerate(values)}
    code = {text: exact.get(text, near.get(key(text), -1)) for text in dict.fromkeys(texts)}
    return np.array([code[text] for text in texts]), [text for text, i in code.items() if i < 0]
