"""Checks the arrays that the public functions take."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from robust_clip._src.errors import InputError, listing
from robust_clip.audit import blend
from robust_clip.audit.arrays import TINY, TOLERANCE

NO_LABEL = -1
# Rounding probabilities to two decimals may move their sum this far from 1.
_ROUNDING = 0.05
# Names a row in a message.
Place = Callable[[int], str]
_ROW: Place = "Row {}".format


def as_numbers(probabilities: ArrayLike) -> np.ndarray:
    try:
        p = np.asarray(probabilities)
        if p.dtype in (np.float32, np.float64):
            return p
        return p.astype(np.float64 if p.dtype.hasobject else np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"probabilities must all be numbers: {error}") from error


def as_chances(probabilities: ArrayLike, ndim: int, shape: str) -> np.ndarray:
    """Probabilities that each stand alone, as a sigmoid's do. `shape` describes their axes."""
    p = as_numbers(probabilities)
    if p.ndim != ndim or not p.size:
        raise InputError(f"probabilities must have the shape {shape}, not {p.shape}.")
    if (bad := ~((p >= 0) & (p <= 1))).any():
        raise InputError(
            f"Row {np.argwhere(bad)[0, 0]} of probabilities has {p[bad][0]:g}. Each must be a "
            "number from 0 to 1; if these are logits, take their sigmoid."
        )
    return p


def as_probabilities(
    probabilities: ArrayLike, classes: ArrayLike | None = None, place: Place = _ROW
) -> np.ndarray:
    """A matrix whose rows sum to 1. One column is the chance of the second of two classes."""
    p = as_numbers(probabilities)
    if p.ndim not in (1, 2) or not p.size:
        raise InputError(f"probabilities must have the shape [rows, classes], not {p.shape}.")
    if p.size == len(p):
        p = np.stack([1 - p.ravel(), p.ravel()], 1)
    else:
        p = aligned(p, probabilities, classes)
    # A row's sum is NaN if any of it is.
    bad = ~(np.abs(p.sum(1) - 1) <= _ROUNDING) | (p.min(1) < -np.finfo(np.float32).eps)
    if bad.any():
        row = int(bad.argmax())
        raise InputError(
            f"{place(row)} of probabilities sums to {p[row].sum():g}. Each must be "
            "of numbers from 0 to 1 that sum to 1; if these are logits, take their softmax."
        )
    return p


def floor_of(p: np.ndarray) -> float:
    """An exact 0, as from a forest's votes, is taken as half the least that the model does give."""
    part = p[blend.sample(*p.shape)]
    return float(np.clip(part[part > 0].min() / 2, TINY, TOLERANCE))


def log_of(p: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(p, floor_of(p)))


def aligned(
    p: np.ndarray, frame: object, classes: ArrayLike | None, name: str = "probabilities"
) -> np.ndarray:
    """If p came from a frame whose headings are the classes, they say which column is which."""
    headings = list(getattr(frame, "columns", ()))
    if headings == list(range(len(headings))):  # A frame that was given no headings has these.
        return p
    wanted = range(len(headings)) if classes is None else as_values(classes)
    found, names = list(map(str, headings)), list(map(str, wanted))
    if sorted(found) == sorted(names):
        return p[:, [found.index(heading) for heading in names]]
    pairs = zip(found, names, strict=False)
    if classes is not None and (moved := [a for a, b in pairs if a != b and a in names]):
        raise InputError(
            f"The headings of {name} contradict classes= at {listing(map(repr, moved))}."
        )
    return p


def as_values(values: ArrayLike) -> list[object]:
    """Python's own values, with None for whatever means missing: None, NaN, NaT or pandas' NA."""
    items = np.asarray(values, object).ravel().tolist()
    items = [item.item() if isinstance(item, np.generic) else item for item in items]
    return [item if (item == item) is True else None for item in items]


def as_indices(
    labels: ArrayLike,
    classes: ArrayLike | None,
    count: int,
    name: str = "labels",
    place: Place = _ROW,
) -> np.ndarray:
    """Each label's column. With no `classes`, labels are those columns, and -1 is no label."""
    values = np.asarray(labels)
    if values.ndim == 0 or values.shape[1:] not in ((), (1,)):
        raise InputError(f"{name} must have one label for each row, not the shape {values.shape}.")
    if classes is None and values.dtype.kind in "biuf":
        found = np.nan_to_num(values.ravel().astype(np.float64), nan=NO_LABEL)
    else:
        known = range(count) if classes is None else as_values(classes)
        index = {label: column for column, label in enumerate(known)}
        if len(index) != count:
            raise InputError(f"classes must name the {count} columns of probabilities, once each.")
        index = {None: NO_LABEL, NO_LABEL: NO_LABEL} | index
        items = as_values(labels)
        if classes is None and any(isinstance(item, str) for item in items):
            raise InputError(f"{name} are not numbers, so give classes=, the label of each column.")
        found = np.array([index.get(item, count) for item in items])
    if (bad := (found % 1 != 0) | (found < NO_LABEL) | (found >= count)).any():
        columns = f"a column of probabilities, from 0 to {count - 1}"
        raise InputError(
            f"{place(int(bad.argmax()))} of {name} is {as_values(labels)[bad.argmax()]!r}, not "
            f"{columns if classes is None else 'one of classes'}."
        )
    return found.astype(np.intp)


def as_groups(groups: ArrayLike) -> np.ndarray:
    """A number for each group. A row whose group is missing is in one of its own."""
    codes: dict[object, int] = {}
    keys = (object() if group is None else group for group in as_values(groups))
    return np.array([codes.setdefault(key, len(codes)) for key in keys], np.intp)


def groups_of(groups: ArrayLike | None, size: int) -> np.ndarray:
    """`as_groups` for this many rows. With no groups, each row is in one of its own."""
    return np.arange(size) if groups is None else of_size(as_groups(groups), size, "groups")


def of_size(values: np.ndarray, size: int, name: str) -> np.ndarray:
    if len(values) != size:
        raise InputError(
            f"probabilities has {size:,} rows, so {name} needs as many, not {len(values):,}."
        )
    return values


def as_lists(rows: Any, size: int, name: str, of: str) -> list[list[object] | None]:
    """A list of values for each of `size` rows, or None for a row that is missing."""
    if hasattr(rows, "shape"):
        rows = np.asarray(rows)
    found = np.fromiter(rows if np.iterable(rows) else [rows], object)
    lists: list[list[object] | None] = []
    for number, row in enumerate(of_size(found, size, name)):
        values = np.asarray(list(row) if isinstance(row, set | frozenset) else row, object)
        items = values.ndim == 1 and not {list, tuple, dict, np.ndarray} & set(map(type, values))
        if not items and (values.ndim or as_values(values) not in ([None], [NO_LABEL])):
            raise InputError(f"Row {number} of {name} must be a list of {of}, not {row!r:.60}.")
        lists.append(as_values(values) if items else None)
    return lists
