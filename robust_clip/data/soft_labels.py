"""Labels that give each class a share, such as [0.1, 0.9]. The classes are numbered from 0.

Shares are an array [rows, classes]. A row of zeros has no label.
"""

import contextlib
import re
from collections.abc import Callable, Sequence

import numpy as np

from robust_clip._src.errors import InputError
from robust_clip.data.names import MISSING, fold

# Describes where some rows are.
Place = Callable[[np.ndarray], str]

# Rounding to two decimals moves each share by up to the first. A sum may be off by the second.
_ROUNDING, _MOST_OFF = 0.005, 0.05
_RULE = "Soft labels need a share for each class, of 0 or more, and each row's must sum to 1."


def checked(
    shares: np.ndarray, source: str, place: Place, blank: np.ndarray | bool = False
) -> np.ndarray:
    """The shares, scaled to sum to exactly 1. The `blank` rows have no label."""
    blank = np.broadcast_to(blank, len(shares))
    shares = np.where(blank[:, None], 0, shares).astype(np.float64)
    sums, leeway = shares.sum(1), min(_ROUNDING * (shares.shape[1] + 1), _MOST_OFF)
    problems = {
        "has a share that is missing or not finite": ~np.isfinite(sums),
        "has a negative share": (shares < 0).any(1),
        "sums to {:.4g}": ~blank & (np.abs(sums - 1) > leeway),
    }
    for problem, is_bad in problems.items():
        if (first := np.flatnonzero(is_bad)[:1]).size:
            raise InputError(f"{source}: {place(first)} {problem.format(*sums[first])}. {_RULE}")
    return _normalised(shares)


def parse(texts: Sequence[str], source: str, place: Place) -> np.ndarray | None:
    """The shares, if the labels are lists of numbers that are not all whole; otherwise None.

    A list of whole numbers, such as [2, 5], may name several classes.
    """
    distinct = set(texts)
    lists = {text: found for text in distinct if (found := numbers(text))}
    if not any(0 < number % 1 < 1 for found in lists.values() for number in found):
        return None
    blanks = {text for text in distinct - lists.keys() if fold(text) in MISSING | {"[]"}}
    widths = np.array([0 if text in blanks else len(lists.get(text, [0])) for text in texts])
    width = int(np.bincount(widths[widths > 0]).argmax())
    if width == 1:  # Most are not lists.
        return None
    if (odd := np.flatnonzero((widths > 0) & (widths != width))[:1]).size:
        raise InputError(
            f"{source}: {place(odd)} has {texts[odd[0]][:60]!r}, where the others have a list of "
            f"{width} numbers. {_RULE}"
        )
    shares = np.array([lists.get(text, [0.0] * width) for text in texts])
    return checked(shares, source, place, blank=widths == 0)


def numbers(text: str) -> list[float]:
    """Those of a list, as Python, JSON or NumPy writes one. Empty if the text is anything else."""
    if (text := text.strip()).startswith("[") and text.endswith("]"):
        # Semicolons separate the items where the comma marks decimals.
        items = text[1:-1].replace(",", ".") if ";" in text else text[1:-1]
        with contextlib.suppress(ValueError):
            return [float(item) for item in re.findall(r"[^\s,;]+", items)]
    return []


def likeliest(shares: np.ndarray) -> list[str]:
    """Each row's hard label as text: the class with the largest share, or a blank."""
    return np.where(shares.any(1), shares.argmax(1).astype(str), "").tolist()


def names(shares: np.ndarray | None) -> list[str]:
    """The class of each column."""
    return [] if shares is None else list(map(str, range(shares.shape[1])))


def note(source: str) -> str:
    return f"{source} holds soft labels. A row's class is its likeliest, numbered from 0."


def regrouped(shares: np.ndarray, codes: Sequence[int] | np.ndarray, count: int) -> np.ndarray:
    """Shares of `count` other classes. Column k goes to class `codes[k]`, or with -1 to none."""
    return _normalised(shares @ (np.asarray(codes)[:, None] == np.arange(count)))


def _normalised(shares: np.ndarray) -> np.ndarray:
    sums = shares.sum(1, keepdims=True)
    return (shares / np.where(sums > 0, sums, 1)).astype(np.float32)
