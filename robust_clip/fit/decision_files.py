"""How a file holds a reviewer's decisions."""

import dataclasses
import pathlib
from collections.abc import Iterable, Sequence

import numpy as np

from robust_clip._src.errors import InputError
from robust_clip._src.notes import Note
from robust_clip.data.names import fold
from robust_clip.data.reading import Reading
from robust_clip.data.tables import table_files
from robust_clip.data.tables.table import Table, as_texts
from robust_clip.fit import decisions
from robust_clip.fit.decisions import COLUMNS, DROP, DROPPED, SUSPECTS, Decision
from robust_clip.fit.identity import Fingerprint
from robust_clip.reports import exports
from robust_clip.runs import migrations

# Stands where a label is to be written. Like a blank, it decides nothing.
FILL_IN = "<fill in>"


def as_csv(lines: Iterable[Decision]) -> str:
    rows = (line.to_json() | {"label": written(line.label)} for line in lines)
    return exports.as_csv([COLUMNS, *(row.values() for row in rows)])


def written(label: str) -> str:
    """A decision's label as a file has it."""
    return DROP if label == DROPPED else label


def read(
    file: str, id_column: str | None, classes: Sequence[str], encoding: str | None
) -> tuple[list[Decision], list[Note]]:
    """The lines that decide something, not yet placed; and notes. `id_column` is the data's."""
    path = pathlib.Path(file).expanduser()
    # The page writes UTF-8 with a mark, whatever the encoding of the data.
    encoding = None if path.read_bytes().startswith(b"\xef\xbb\xbf") else encoding
    if _is_only_a_header(path, encoding):
        return [], []
    table = table_files.open_table(path, ["row", "label"], Reading(encoding, header=True))
    lines = _lines(table, file, id_column)
    labels, notes = migrations.decided_labels(file, list(table.columns), [d.label for d in lines])
    lines = [
        dataclasses.replace(line, label=label)
        for line, label in zip(lines, labels, strict=True)
        if fold(label) != FILL_IN
    ]
    if blanks := sum(not line.label for line in lines):
        lines = [line for line in lines if line.label]
        notes.append(
            f"Lines of {file} with a blank label, which decide nothing: {blanks:,}. To drop a row, "
            f"give it the label {DROP}."
        )
    _refuse_copied_lines(lines)
    return [decisions.spelt(line, classes) for line in lines], notes


def _lines(table: Table, file: str, id_column: str | None) -> list[Decision]:
    def column(name: str | None) -> list[str]:
        header = name and table.find(name)
        return as_texts(table.columns[header]).tolist() if header else [""] * len(table)

    needs = (
        f"Decisions need the column label, and fingerprint{', item' if id_column else ''} or row."
    )
    if not table.find("label"):
        raise table.lacks("label", needs)
    own_id = id_column and id_column not in COLUMNS and table.find(id_column)
    items, prints = column(own_id or "item"), column("fingerprint")
    numbers = np.full(len(table), np.nan)
    if header := table.find("row"):
        numbers = table.numerals(header).read("," if table.delimiter == ";" else ".")
    elif not any(prints) and not (id_column and any(items)):
        raise table.lacks("row", needs)
    found = []
    cells = zip(*map(column, ("label", "given_label", "list", "stamp")), strict=True)
    for entry, (label, given, list_name, stamp) in enumerate(cells):
        line = f"line {table.lines[entry]}" if table.lines is not None else f"entry {entry + 1}"
        source, fingerprint = f"{file}, {line}", prints[entry].strip()
        if fingerprint and not Fingerprint.parse(fingerprint):
            raise InputError(f"{source}: {fingerprint!r} is not a fingerprint from suspects.csv.")
        decision = Decision(
            row=int(numbers[entry]) if numbers[entry] % 1 == 0 else None,
            label=label.strip(),
            given_label=given,
            item=items[entry] if fingerprint or id_column else "",
            fingerprint=fingerprint,
            list=list_name.strip() or SUSPECTS,
            stamp=stamp.strip(),
            source=source,
        )
        found.append(decision)
    return found


def _refuse_copied_lines(lines: Sequence[Decision]) -> None:
    """A line that was copied and given another `row` or id would still mean the first row."""
    first_with: dict[str, Decision] = {}
    for line in lines:
        if decisions.is_by_position(line):
            continue
        first = first_with.setdefault(line.fingerprint or line.item, line)
        other_row = None not in (first.row, line.row) and first.row != line.row
        if other_row or (first.item and line.item and first.item != line.item):
            name = "fingerprint" if line.fingerprint else "id"
            raise InputError(
                f"{line.source} names {f'row {line.row}' if other_row else repr(line.item)}, but "
                f"has the {name} of {f'row {first.row}' if other_row else repr(first.item)} "
                f"({first.source}), and the {name} is what finds a row. Copy that row's own line "
                "from suspects.csv."
            )


def _is_only_a_header(path: pathlib.Path, encoding: str | None) -> bool:
    if table_files.kind_of(path) == "parquet":
        return False
    try:
        rows = table_files.open_cells(path, 1, encoding)
    except InputError:  # It has more rows, or a fault that reading it as a table will name.
        return False
    return bool(rows) and "label" in map(fold, rows[0][1])
