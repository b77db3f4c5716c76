"""Sorts out the columns of a table that are no features: those declared, and those found."""

import dataclasses
from collections.abc import Iterable

import numpy as np
import pandas as pd

from robust_clip._src.errors import InputError, listing
from robust_clip._src.notes import Caution
from robust_clip.data.dataset import Dataset
from robust_clip.data.features import dates, leaks
from robust_clip.data.features.column_kinds import LeftOut, is_named_as_id
from robust_clip.data.reading import ColumnNames, Reading
from robust_clip.data.tables.table import Table, as_texts


@dataclasses.dataclass
class Roles:
    """What the columns are for.

    Attributes:
      left_out: By column, the reason.
      groups: The columns whose equal values tie rows together.
      ignored: Those of --ignore, whose values are never shown.
      text: Those of --text, in its order.
    """

    left_out: dict[str, str]
    categorical: list[str]
    groups: list[str]
    weight: str | None
    ignored: list[str]
    text: list[str]

    @property
    def ids(self) -> list[str]:
        """The column of --id, if there is one."""
        return [name for name, why in self.left_out.items() if why == LeftOut.DECLARED_ID]

    def id_column(self, unread: Iterable[str]) -> str | None:
        """That of --id, or else the first of the `unread` columns that is named like an id."""
        ids = [name for name in self.ids if name not in self.ignored]
        ids += [name for name in unread if name not in self.left_out and is_named_as_id(name)]
        return next(iter(ids), None)


def declared(table: Table, reading: Reading) -> Roles:
    flags = ("categorical", "ignore", "weight", "group", "id", "text")
    named = {flag: find_all(table, getattr(reading, flag), flag) for flag in flags}
    for flag in ("weight", "id"):
        if len(named[flag]) > 1:
            raise InputError(f"--{flag} takes one column, not {listing(map(repr, named[flag]))}.")
    if len(set(named["text"])) < len(named["text"]):
        raise InputError("--text names a column twice.")
    for flag in ("categorical", "ignore", "weight"):
        if both := [name for name in named["text"] if name in named[flag]]:
            raise InputError(f"Column {both[0]!r} is in both --text and --{flag}. Choose one.")
    reasons = {
        "ignore": "asked",
        "weight": "the weights",
        "group": "groups",
        "id": LeftOut.DECLARED_ID,
    }
    left_out = {name: why for flag, why in reasons.items() for name in named[flag]}
    # A question that several rows share is both a text and a group.
    left_out = {name: why for name, why in left_out.items() if name not in named["text"]}
    weight = next(iter(named["weight"]), None)
    return Roles(
        left_out, named["categorical"], named["group"], weight, named["ignore"], named["text"]
    )


def separated(table: Table, names: ColumnNames) -> tuple[str, ...]:
    """Colons separate names, unless the whole is one."""
    if isinstance(names, str):
        return (names,) if names in table.columns else tuple(names.split(":"))
    return names


def find_all(table: Table, names: ColumnNames, flag: str) -> list[str]:
    found = []
    for name in separated(table, names):
        parts = [header for header in table.columns if header.startswith(f"{name}[")]
        if not (header := table.find(name)) and not parts:
            raise table.lacks(name, f"--{flag} takes columns other than the label.")
        found += [header] if header else parts
    return found


def find_leaks(roles: Roles, table: Table, labels: np.ndarray) -> dict[str, str]:
    """How each column that gives the labels away does so. `table` has only labelled rows."""
    found = {}
    for name in _features(roles, table):
        values, ordered = _values(table, name, _is_category(roles, table, name))
        if leak := leaks.examine(values, labels, ordered):
            found[name] = leak
    return found


def leave_out_leaks(roles: Roles, table: Table, labels: np.ndarray, found: dict[str, str]) -> None:
    """Leaves out the `found` leaks that new rows will not have, and any id of the class."""
    for name in _features(roles, table):
        if found.get(name) in (leaks.RECODING, leaks.ORDER) and not _is_alone(roles, table, name):
            why = found[name]
        elif _ties_rows(roles, table, name, labels) and _is_class_id(table, name, labels):
            why = leaks.CLASS_ID
        else:
            continue
        roles.left_out[name] = why
        table.notes.append(Caution(f"Column {name!r} is {why}, so it is left out."))


def add_groups(roles: Roles, table: Table, labels: np.ndarray, set_aside: bool = True) -> None:
    """Adds the columns that are groups. With `set_aside`, an ignored one or the id may be too."""
    for name in _features(roles, table) + (roles.ignored + roles.ids if set_aside else []):
        if name in roles.groups or not _ties_rows(roles, table, name, labels):
            continue
        if not _is_class_id(table, name, labels):
            roles.left_out.setdefault(name, "groups")
            roles.groups.append(name)
            table.notes.append(
                f"Rows with the same {name!r} are taken as a group, and share a fold. To use it as "
                "a feature, name it in --categorical."
            )


def _features(roles: Roles, table: Table) -> list[str]:
    """The columns whose role is still open."""
    return [name for name in table.columns if name not in roles.left_out and name not in roles.text]


def _ties_rows(roles: Roles, table: Table, name: str, labels: np.ndarray) -> bool:
    if _is_category(roles, table, name) or _is_alone(roles, table, name):
        return False
    return leaks.may_be_group(name) and leaks.is_group(name, codes_of(table.columns[name]), labels)


def _is_class_id(table: Table, name: str, labels: np.ndarray) -> bool:
    return leaks.is_class_id(codes_of(table.columns[name]), labels)


def _is_category(roles: Roles, table: Table, name: str) -> bool:
    return name in roles.categorical or name in table.categories


def _is_alone(roles: Roles, table: Table, name: str) -> bool:
    """Whether it is the only column left to learn from."""
    return name not in roles.left_out and len(table.columns) - len(roles.left_out) == 1


def codes_of(cells: pd.Series) -> np.ndarray:
    """A number for each distinct value, and -1 for a blank."""
    if cells.dtype.kind == "f":
        return pd.factorize(cells)[0]
    texts = cells.str.strip()
    return np.where(texts == "", -1, pd.factorize(texts)[0])


def weights(table: Table, name: str) -> np.ndarray:
    values = _numbers(table, name)
    if (bad := np.flatnonzero(~(values >= 0) | np.isinf(values))).size or not values.any():
        where = (
            f", but {table.place(bad)} has {as_texts(table.columns[name])[bad[0]]!r}"
            if bad.size
            else ""
        )
        raise InputError(f"--weight={name}: weights must be 0 or more, and not all 0{where}.")
    return values


def row_weights(dataset: Dataset, reading: Reading) -> np.ndarray:
    """--weight, for every row of a table. One with no label may have none, and gets the mean."""
    table, rows = dataclasses.replace(dataset.train.store_as(Table), notes=[]), dataset.train.rows
    name = str(declared(table, reading).weight)
    of_labelled, found = weights(table.take(rows), name), _numbers(table, name)
    found = np.where(np.isfinite(found) & (found >= 0), found, of_labelled.mean())
    found[rows] = of_labelled
    return found


def _numbers(table: Table, name: str) -> np.ndarray:
    return table.numerals(name).read("," if table.delimiter == ";" else ".")


def _values(table: Table, name: str, category: bool) -> tuple[np.ndarray, bool]:
    cells, numbers = table.columns[name], table.numerals(name).read(".")
    if not category and np.isfinite(numbers).mean() > 0.9:
        return numbers, True
    if not category and cells.dtype.kind != "f" and dates.look_like(cells[:1000].unique().tolist()):
        return (dates.read(cells, None)[0] - pd.Timestamp(0)).dt.total_seconds().to_numpy(), True
    return codes_of(cells).astype(float), False
