"""Maps labels, as people write them, to classes."""

import collections
import difflib
import math
import re
from collections.abc import Callable, Sequence

import numpy as np

from robust_clip._src.errors import InputError, listing
from robust_clip._src.notes import Caution, Note
from robust_clip.data.names import MISSING, fold, is_rare_beside, strays, tidy

MAX_CLASSES = 2_000
UNLABELLED = -1
# How labelling tools join the several labels of one row.
_JOINERS = "#|;,"
_LIST = re.compile(r"""\[\s*["'].*["']\s*,\s*["'].*["']\s*\]""", re.S)
_JSON_OBJECT = re.compile(r"""\[*\s*\{\s*["'].*\}\s*\]*""", re.S)


def names_or_blank(classes: Sequence[str]) -> np.ndarray:
    """The names, to index by labels. The last is a blank, which UNLABELLED indexes."""
    return np.array([*classes, ""], object)


def any_of_row(marks: np.ndarray) -> np.ndarray:
    """From a mark for each label, whether each example has one. It may have several labels."""
    return np.asarray(marks.any(1)) if marks.ndim > 1 else marks


def encode(
    texts: Sequence[str], source: str, place: Callable[[np.ndarray], str]
) -> tuple[np.ndarray, tuple[str, ...], list[Note]]:
    """Each row's class, or UNLABELLED; the sorted class names; and notes on what was decided.

    Args:
      texts: One label per row.
      source: What to call these labels in a message.
      place: Describes where some rows are.
    """
    written = collections.Counter(texts)
    name_of = {text: tidy(text) for text in written}
    counts: collections.Counter[str] = collections.Counter()
    for text, count in written.items():
        counts[name_of[text]] += count
    notes: list[Note] = []
    if any(text != text.strip() and text.strip() for text in written):
        notes.append("Spaces around labels are ignored.")
    counts.pop("", None)
    unsure = [name for name in counts if fold(name) in MISSING]
    if unsure and len(unsure) < len(counts):
        if all(_number(name) is not None for name in counts if name not in unsure):
            notes.append(f"The other labels are numbers, so {_quoted(unsure)} is read as no label.")
            for name in unsure:
                del counts[name]
        else:
            notes.append(
                f"The label {_quoted(unsure)} is read as a class. If it means no label, leave "
                "those cells blank."
            )
    notes += _note_joined(counts, source)
    _check_classes(counts, source, lambda name: place(np.array([_first(texts, name_of, name)])))

    merged = strays(counts)
    for stray, main in merged.items():
        notes.append(f"The rare label {stray!r} ({counts[stray]:,} rows) is read as {main!r}.")
    classes = sorted(set(counts) - set(merged))
    if all(_number(name) is not None for name in classes):
        classes.sort(key=lambda name: _number(name) or 0.0)
    folded = collections.Counter(map(fold, classes))
    if alike := [name for name in classes if folded[fold(name)] > 1]:
        notes.append(
            f"The labels {_quoted(alike)} differ only in case or spacing. None is rare enough to "
            "be a stray, so they are separate classes."
        )
    notes += _note_misspelt({name: counts[name] for name in classes})
    if len(classes) < 2:
        found = f"only the class {classes[0]!r}" if classes else "no labels"
        raise InputError(f"{source} has {found}; at least two classes are needed.")

    index = {name: i for i, name in enumerate(classes)}
    code = {text: index.get(merged.get(name, name), UNLABELLED) for text, name in name_of.items()}
    labels = np.array([code[text] for text in texts], np.int32)
    if (blank := np.flatnonzero(labels == UNLABELLED)).size:
        notes.append(f"There is no label for {place(blank)}.")
    return labels, tuple(classes), notes


def encode_with_truth(
    texts: Sequence[str],
    truths: Sequence[str],
    source: str,
    place: Callable[[np.ndarray], str],
    known: Sequence[str] = (),
) -> tuple[np.ndarray, np.ndarray, tuple[str, ...], list[Note]]:
    """As `encode`, and also the classes of `truths`: the true labels of the first rows, or none.

    The `known` names are classes even if no row has them.
    """
    count = len(texts)
    rows = np.array([row for row, text in enumerate(truths) if text.strip()], int)
    places = np.concatenate([np.arange(count), rows])
    labels, classes, notes = encode(
        [*texts, *(truths[row] for row in rows), *known], source, lambda at: place(places[at])
    )
    labels = labels[: len(places)]
    truth = np.full(len(truths), UNLABELLED, np.int32)
    truth[rows] = labels[count:]
    if len(rows) and not np.isin(labels[count:], labels[: len(truths)]).any():
        raise InputError(f"{source} has no class in common with the clean labels.")
    return labels[:count], truth, classes, notes


def as_written(texts: Sequence[str]) -> tuple[np.ndarray, tuple[str, ...]]:
    """As `encode`, but nothing is merged or refused: the classes are settled by other data."""
    name_of = {text: tidy(text) for text in set(texts)}
    classes = tuple(sorted(set(name_of.values()) - {""}))
    index = {name: i for i, name in enumerate(classes)}
    return np.array([index.get(name_of[text], UNLABELLED) for text in texts], np.int32), classes


def class_of(text: str, classes: Sequence[str]) -> int:
    """An exact match, or else the only near one."""
    if (text := tidy(text)) in classes:
        return classes.index(text)
    text = text.removeprefix("'")  # Our own exports put that before what looks like a formula.
    near = [i for i, name in enumerate(classes) if fold(name) == fold(text)]
    return near[0] if len(near) == 1 else UNLABELLED


def _note_joined(counts: dict[str, int], source: str) -> list[Note]:
    """Labels that a tool has exported whole, and not as one class each."""
    if nested := next(filter(_JSON_OBJECT.fullmatch, counts), None):
        raise InputError(
            f"{source} holds nested JSON, such as {nested[:60]!r}, as a labelling tool exports it. "
            "Put each row's class into a column of its own, and name that with --label."
        )
    if listed := [name for name in counts if _LIST.fullmatch(name)]:
        return [several_classes(listed)]
    for joiner in _JOINERS:
        parts = {name: frozenset(map(str.strip, name.split(joiner))) for name in counts}
        repeats = collections.Counter(parts.values())
        joined = [
            name
            for name, own in parts.items()
            if len(own) > 1 and _number(name) is None and (repeats[own] > 1 or own <= counts.keys())
        ]
        if joined:
            return [several_classes(joined)]
    return []


def several_classes(labels: Sequence[str]) -> Caution:
    """The warning for labels that each name more than one class."""
    return Caution(
        f"Labels such as {_quoted(labels[:2])} join several classes, and each combination "
        "is read as a class of its own. To learn each by itself, give `train` --target=tags. For "
        "`fit`, keep one, or make a yes-or-no column for each."
    )


def _note_misspelt(counts: dict[str, int]) -> list[Note]:
    """Rare classes that are spelt almost as a common one is. They stay, as C++ would beside C."""

    def letters(name: str) -> str:
        return re.sub(r"[\W_]", "", fold(name))[:100]

    # Classes that differ in a digit, as class 1 and class 10 do, are meant to differ.
    by_digits = collections.defaultdict(list)
    for name in counts:
        if _number(name) is None and letters(name):
            by_digits[re.sub(r"\D", "", name)].append(name)
    pairs = []
    for names in by_digits.values():
        spelt = {name: letters(name) for name in names}
        for name in names:
            common = {spelt[n]: n for n in names if is_rare_beside(counts[name], counts[n])}
            if close := difflib.get_close_matches(spelt[name], common, n=1, cutoff=0.8):
                pairs.append(f"{name!r} ({counts[name]:,}) beside {common[close[0]]!r}")
    if not pairs:
        return []
    return [
        Caution(
            f"These rare labels are classes of their own, but may be misspelt: "
            f"{listing(pairs)}. If so, correct them in the file."
        )
    ]


def _check_classes(counts: dict[str, int], source: str, place_of: Callable[[str], str]) -> None:
    numbers = {name: _number(name) for name in counts}
    fractions = [name for name, number in numbers.items() if number is not None and number % 1]
    mostly_distinct = 2 * len(counts) > sum(counts.values())
    numeric = None not in numbers.values()
    if numeric and fractions and (len(counts) > 30 or mostly_distinct):
        raise InputError(
            f"{source} looks continuous: it has {len(counts):,} distinct numbers, such as "
            f"{fractions[0]} in {place_of(fractions[0])}. Labels must be classes; name another "
            "with --label, or bin the values."
        )
    if len(counts) > MAX_CLASSES:
        raise InputError(
            f"{source} has {len(counts):,} distinct values; the limit is {MAX_CLASSES:,} classes."
        )
    if mostly_distinct and len(counts) > 20:
        raise InputError(
            f"{source} has {len(counts):,} distinct values in {sum(counts.values()):,} rows, so it "
            "looks like an id or a continuous value, not classes. Name another with --label."
        )


def _first(texts: Sequence[str], name_of: dict[str, str], name: str) -> int:
    return next(row for row, text in enumerate(texts) if name_of[text] == name)


def _number(text: str) -> float | None:
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _quoted(names: Sequence[str]) -> str:
    return listing(map(repr, names))
