"""--target=preference: the columns chosen, rejected and perhaps prompt, or arrays [rows, 2, ...].

The label of a pair is the place of its better item, which is 0 unless a column says otherwise.
"""

import dataclasses
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from robust_clip._src.errors import InputError, listing
from robust_clip._src.notes import Caution, Note
from robust_clip.data import records
from robust_clip.data.dataset import Dataset, Layout, Pairs, Split
from robust_clip.data.datasets import Request, arrays, listed
from robust_clip.data.labels import UNLABELLED
from robust_clip.data.names import fold, tidy
from robust_clip.data.tables import list_cells
from robust_clip.data.tables.table import Table, as_texts, cell_text, text_series

SIDES, PROMPT = ("chosen", "rejected"), "prompt"
_VERDICTS = {"chosen": 0, "rejected": 1, "tie": UNLABELLED, "": 0}
_AS_IT_IS = "the chosen or first item of each pair is taken to be the better"
# As TRL writes a conversation: who spoke, and what they said.
_Messages: TypeAlias = list[tuple[str, str]]


def load(source: object, request: Request) -> Dataset:
    if (table := listed.open_table(source, request, [*SIDES, PROMPT])) is None:
        return _of_arrays(source, request)
    table = _as_texts(table)
    if not request.labelled:
        return Dataset.without_labels(dataclasses.replace(table, notes=[]), table.notes)
    header = _label_column(table, request)
    labels = _verdicts(table, header) if header else np.zeros(len(table), np.int32)
    labels[_ties(table)] = UNLABELLED
    if (ties := np.flatnonzero(labels < 0)).size:
        table.notes.append(
            f"Pairs that are tied, and left out: {len(ties):,}, {table.place(ties)}."
        )
    if len(ties) == len(table):
        raise InputError(f"Every pair of {table.source} is tied, so there is nothing to learn.")
    blank = np.any([as_texts(table.columns[side]).str.strip() == "" for side in SIDES], 0)
    if (halves := np.flatnonzero(blank & (labels >= 0))).size:
        labels[halves] = UNLABELLED
        where = f"{len(halves):,}, {table.place(halves)}"
        table.notes.append(
            Caution(f"Pairs that lack one of their texts, and are left out: {where}.")
        )
    if labels.max() < 0:
        raise InputError(f"No pair of {table.source} has both a chosen and a rejected text.")
    layout = Layout("table", label=header, target=request.layout.target)
    dataset = Dataset.of(dataclasses.replace(table, notes=[]), labels, SIDES, table.notes, layout)
    if not (name := request.clean_label):
        return dataset
    if not (header := table.find(name)):
        raise table.lacks(name, "--clean_label names a column that says chosen or rejected.")
    return dataset.with_truth(_verdicts(table, header), f"Column {header!r} of {table.source}")


def _label_column(table: Table, request: Request) -> str | None:
    """A column `label` counts unasked only if it speaks of the two sides."""
    for name in listed.label_names(request, ["label"]):
        if (header := table.find(name)) is None:
            if name == request.label:
                raise table.lacks(name, "--label names a column that says chosen, rejected or tie.")
        elif name != "label" or request.label or _speaks_of_sides(_cells(table, header)):
            table.notes.append(f"Column {header!r} says which side of each pair is better.")
            return header
        else:
            table.notes.append(Caution(f"Column {header!r} does not name a side, so {_AS_IT_IS}."))
    if request.split and request.layout.label:
        table.notes.append(Caution(f"It has no column {request.layout.label!r}, so {_AS_IT_IS}."))
    return None


def _speaks_of_sides(cells: list[str]) -> bool:
    said = set(map(fold, cells))
    return said <= {*_VERDICTS} or bool(said & {*SIDES})


def _verdicts(table: Table, header: str) -> np.ndarray:
    cells = _cells(table, header)
    if bad := [row for row, cell in enumerate(cells) if fold(cell) not in _VERDICTS]:
        raise InputError(
            f"Column {header!r} of {table.source} must say chosen, rejected or tie, and has "
            f"{cells[bad[0]][:40]!r} in {table.place(bad[:1])}."
        )
    return np.array([_VERDICTS[fold(cell)] for cell in cells], np.int32)


def _ties(table: Table) -> np.ndarray:
    """Pairs of one text twice, and those to which TRL's columns of scores give the same score."""
    tied = np.zeros(len(table), bool)
    for first, second in (SIDES, [f"score_{side}" for side in SIDES]):
        if first in table.columns and second in table.columns:
            both = zip(_cells(table, first), _cells(table, second), strict=True)
            tied |= [tidy(a) == tidy(b) and (first in SIDES or bool(a)) for a, b in both]
    return tied


def _cells(table: Table, header: str) -> list[str]:
    return as_texts(table.columns[header]).tolist()


def _as_texts(table: Table) -> Table:
    """With plain text under the three usual names. What two conversations share is their prompt."""
    headers = {name: table.find(name) for name in (PROMPT, *SIDES)}
    if lacking := [side for side in SIDES if not headers[side]]:
        raise table.lacks(lacking[0], "Pairs need the columns chosen and rejected.")
    prompts, chosen, rejected = (
        _cells(table, header) if header else [""] * len(table) for header in headers.values()
    )
    for row in range(len(table)):
        asked, first, second = map(_messages, (prompts[row], chosen[row], rejected[row]))
        if first and second:
            shared = 0
            while shared < min(len(first), len(second)) - 1 and first[shared] == second[shared]:
                shared += 1
            if shared:  # The conversations may repeat the prompt, or only go on from it.
                asked = asked or ([("user", prompts[row])] if prompts[row].strip() else [])
                said = [content for _, content in first[:shared]]
                asked = [m for m in asked if m[1] not in said] + first[:shared]
            first, second = first[shared:], second[shared:]
        for texts, messages in ((prompts, asked), (chosen, first), (rejected, second)):
            texts[row] = _spoken(messages) if messages else texts[row]
    columns = {PROMPT: prompts} if headers[PROMPT] or any(prompts) else {}
    columns |= dict(zip(SIDES, (chosen, rejected), strict=True))
    others = {name: cells for name, cells in table.columns.items() if name not in headers.values()}
    return table.with_columns({k: text_series(texts) for k, texts in columns.items()} | others)


def _messages(cell: str) -> _Messages:
    """Empty if the cell is plain text. ShareGPT's files say `from` and `value`."""
    found = list_cells.records(cell)
    for role, content in (("role", "content"), ("from", "value")):
        if all(role in message and content in message for message in found):
            return [(cell_text(m[role]), _content(m[content])) for m in found]
    return []


def _content(value: object) -> str:
    """A message is a text, or a list of parts that each have one."""
    if isinstance(value, list) and all(isinstance(p, dict) and "text" in p for p in value):
        return "".join(cell_text(part["text"]) for part in value)
    return cell_text(value)


def _spoken(messages: _Messages) -> str:
    if len(messages) == 1:
        return messages[0][1]
    return "\n".join(f"{role}: {content}" for role, content in messages)


def _of_arrays(source: object, request: Request) -> Dataset:
    """x alone will do. A y may give the place, 0 or 1, of each pair's better item."""
    if request.labelled and not isinstance(source, arrays.Arrays | Mapping | tuple):
        source = {"x": source}
    held = listed.open_arrays(source, request)
    keeps_shape, notes = request.layout.as_given, list[Note]()
    held.layout = dataclasses.replace(held.layout, as_given=True)

    def split(x_name: str, y_name: str | None) -> Split:
        pairs = _pairs(held, x_name, keeps_shape, notes)
        labels = _places(held, y_name, pairs.shape[0])
        if (tied := _same_items(pairs)).any():
            notes.append(f"Pairs of {x_name} that are tied, and left out: {tied.sum():,}.")
        if tied.all():
            raise InputError(f"Every pair of {x_name} is tied, so there is nothing to learn.")
        return Split.labelled(pairs, np.where(tied, UNLABELLED, labels))

    if not request.labelled:
        pairs = _pairs(held, held.require("x_test", "x", "x_train"), keeps_shape, notes)
        return Dataset.without_labels(pairs, notes)
    test = None
    if request.split:
        x_name, y_name = arrays.names_of_split(held, request)
        train = split(x_name, held.find(y_name))
    else:
        label = held.require(request.label) if request.label else held.find("y_train", "y")
        train = split(held.require("x_train", "x"), label)
        test = split(x_name, held.find("y_test")) if (x_name := held.find("x_test") or "") else None
        if label and test and not held.find("y_test"):
            notes.append(Caution(f"There is no y_test, so in x_test {_AS_IT_IS}."))
        usual = (held.find(name) for name in ("x_train", "x", "x_test", "y_test"))
        notes += held.note_unused([*usual, label, request.clean_label])
    layout = dataclasses.replace(held.layout, as_given=keeps_shape, target=request.layout.target)
    dataset = Dataset(train, test, SIDES, (*held.notes, *notes), layout)
    if not (name := request.clean_label):
        return dataset
    return dataset.with_truth(_places(held, held.require(name), train.store.shape[0]), name)


def _pairs(held: arrays.Arrays, name: str, keeps_shape: bool, notes: list[Note]) -> Pairs:
    stored, source = held.features(name), f"{name} in {held.source}"
    if isinstance(stored, Table):
        raise InputError(f"{source} is a table. Give it alone, with columns chosen and rejected.")
    x = stored[np.arange(stored.shape[0])]  # type: ignore[index]
    fields = {field: x[field] for field in x.dtype.names} if x.dtype.names else {"": x}
    for array in fields.values():
        if array.ndim < 2 or array.shape[1] != 2:
            raise InputError(
                f"{source} has shape {array.shape}. Pairs must be [rows, 2, ...], the chosen first."
            )
    fields = {field: array.reshape(-1, *array.shape[2:]) for field, array in fields.items()}
    items = records.from_dict(fields, source) if x.dtype.names else fields[""]
    if not keeps_shape and not x.dtype.names:
        held.layout = dataclasses.replace(held.layout, channel_added=items.ndim == 3)
        items = arrays.check_values(arrays.as_examples(items, source, notes), source, notes)
    return Pairs(np.ascontiguousarray(items), np.arange(len(items)).reshape(-1, 2))


def _places(held: arrays.Arrays, name: str | None, count: int) -> np.ndarray:
    if name is None:
        return np.zeros(count, np.int32)
    cells, known = (
        list(map(fold, map(tidy, held.labels(name, count)))),
        _VERDICTS | {"0": 0, "1": 1},
    )
    if bad := sorted(set(cells) - set(known)):
        raise InputError(
            f"{name} in {held.source} must give the place of each pair's better item, 0 or 1, and "
            f"has {listing(bad)}."
        )
    if set(cells) == {"1"}:
        raise InputError(
            f"{name} in {held.source} is all 1, which says that the second item always wins. If "
            "the first does, leave it out."
        )
    return np.array([known[cell] for cell in cells], np.int32)


def _same_items(pairs: Pairs) -> np.ndarray:
    first, second = (pairs.items[side] for side in pairs.index.T)
    return (first == second).reshape(len(first), -1).all(1)
