"""How a file holds a reviewer's decisions."""

import pathlib
from collections.abc import Iterable

import numpy as np

from robust_clip._src.errors import InputError
from robust_clip.data.hints import Hints
from robust_clip.data.names import fold
from robust_clip.data.tables import table_files
from robust_clip.data.tables.table import as_texts
from robust_clip.fit.decisions import COLUMNS, SUSPECTS, Decision
from robust_clip.fit.fingerprints import Fingerprint
from robust_clip.reports import exports

# The label of a line that nobody has decided yet, since a blank one would drop its row.
FILL_IN = "<fill in>"


def as_csv(decisions: Iterable[Decision]) -> str:
    return exports.as_csv([COLUMNS, *(decision.to_json().values() for decision in decisions)])


def read(file: str, id_column: str | None, encoding: str | None) -> list[Decision]:
    """The lines of a file, not yet placed. `id_column` is that of the data."""
    path = pathlib.Path(file).expanduser()
    # The page writes UTF-8 with a mark, whatever the encoding of the data.
    encoding = None if path.read_bytes().startswith(b"\xef\xbb\xbf") else encoding
    if _is_only_a_header(path, encoding):
        return []
    table = table_files.open_table(path, ["row", "label"], Hints(encoding, header=True))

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
    lines = zip(column("label"), column("given_label"), column("list"), strict=True)
    for entry, (label, given, list_name) in enumerate(lines):
        if label.strip().lower() == FILL_IN:
            continue
        line = f"line {table.lines[entry]}" if table.lines is not None else f"entry {entry + 1}"
        source, fingerprint = f"{file}, {line}", prints[entry].strip()
        if fingerprint and not Fingerprint.parse(fingerprint):
            raise InputError(f"{source}: {fingerprint!r} is not a fingerprint from suspects.csv.")
        row = int(numbers[entry]) if numbers[entry] % 1 == 0 else None
        item = items[entry] if fingerprint or id_column else ""
        list_name = list_name.strip() or SUSPECTS
        found.append(Decision(row, label.strip(), given, item, fingerprint, list_name, source))
    return found


def _is_only_a_header(path: pathlib.Path, encoding: str | None) -> bool:
    if table_files.kind_of(path) == "parquet":
        return False
    try:
        rows = table_files.open_cells(path, 1, encoding)
    except InputError:  # It has more rows, or a fault that reading it as a table will name.
        return False
    return bool(rows) and "label" in map(fold, rows[0][1])
