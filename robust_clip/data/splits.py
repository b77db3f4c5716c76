"""Seeded ways to divide a data set, and to make it binary."""

import dataclasses
from typing import TypeVar

import numpy as np

from robust_clip._src.errors import InputError, listing
from robust_clip.data.dataset import Dataset, Split

_Dataset = TypeVar("_Dataset", bound=Dataset)


def stratified_order(labels: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """A random order of which every prefix has about the class shares of the whole."""
    order = random.permutation(len(labels))
    place = (_rank_in_class(labels[order]) + 0.5) / np.bincount(labels)[labels[order]]
    return order[np.argsort(place, kind="stable")]


def class_of_each_group(labels: np.ndarray, group: np.ndarray) -> np.ndarray:
    """The rarest class in it, which is the one that most needs its share. Groups count from 0."""
    sizes, by_rarity = np.bincount(group), np.lexsort((np.bincount(labels)[labels], group))
    return labels[by_rarity[sizes.cumsum() - sizes]]


def hold_out(
    labels: np.ndarray,
    fraction: float,
    random: np.random.RandomState,
    groups: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The rows kept and the rows held out, stratified. Each class keeps at least one.

    Rows with the same number in `groups` go together, so the share may be a little off.
    """
    group = np.arange(len(labels)) if groups is None else np.unique(groups, return_inverse=True)[1]
    sizes, wanted = np.bincount(group), max(1, round(fraction * len(labels)))
    classes = class_of_each_group(labels, group)
    order = stratified_order(classes, random)
    spare = order[_rank_in_class(classes[order]) < np.bincount(classes)[classes[order]] - 1]
    if groups is None and not spare.size:
        raise InputError("Every class has a single example, so none can be held out.")
    spare = spare[sizes[spare] <= max(1, len(labels) / 2)]
    chosen = spare[: 1 + np.abs(sizes[spare].cumsum() - wanted).argmin()] if spare.size else spare
    if groups is not None and len(set(labels[np.isin(group, chosen)])) == 1:
        # A few large groups may fill the share with one class, on which little can be measured.
        chosen = np.append(chosen, spare[classes[spare] != classes[chosen[0]]][:1])
    held = np.isin(group, chosen)
    if groups is not None and held.sum() < wanted / 4:
        raise InputError(
            f"Only {held.sum():,} of {len(labels):,} rows can be held out without dividing a "
            f"group, or taking the only one of a class. The largest has {sizes.max():,} rows. Name "
            "a column of smaller groups with --group, or split row by row with --group=none."
        )
    return np.flatnonzero(~held), np.flatnonzero(held)


def first_rows(dataset: _Dataset, train: int, test: int | None = None) -> _Dataset:
    """The start of each split, as a file that held only that much would give it."""
    for split, size in ((dataset.train, train), (dataset.test, test or 0)):
        if size > len(split or ()):
            raise InputError(f"--first_rows asks for {size:,} of a split of {len(split or ()):,}.")
    return dataclasses.replace(
        dataset,
        train=dataset.train.take(slice(train)),
        test=dataset.test and dataset.test.take(slice(test)),
    )


def balanced_sample(split: Split, size: int, random: np.random.RandomState) -> Split:
    """`size` rows, shared equally among the classes present."""
    counts = np.unique(split.labels, return_counts=True)[1]
    if size > counts.min() * len(counts):
        raise InputError(
            f"--test_size={size} is too large: with {counts.min():,} test examples in the "
            f"smallest class, a balanced sample holds at most {counts.min() * len(counts):,}."
        )
    order = random.permutation(len(split))
    chosen = order[np.argsort(_rank_in_class(split.labels[order]), kind="stable")[:size]]
    return split.take(np.sort(chosen))


def long_tail(split: Split, ratio: float, random: np.random.RandomState) -> Split:
    """As many rows as allow class sizes to fall geometrically, by `ratio` from first to last.

    The largest class comes first, and of equals the first by name. Each keeps at least one row.
    """
    counts = np.bincount(split.labels)
    ranked = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    shares, kept = ratio ** -np.linspace(0, 1, len(ranked)), np.zeros(len(counts))
    kept[ranked] = np.maximum(1, np.round(shares * (counts[ranked] / shares).min()))
    order = random.permutation(len(split))
    labels = split.labels[order]
    return split.take(np.sort(order[_rank_in_class(labels) < kept[labels]]))


def make_binary(
    dataset: _Dataset, positive: tuple[str, ...], negative: tuple[str, ...]
) -> _Dataset:
    """Groups classes into two, leaving out those in neither. The default negative is the rest."""
    ones = _find_classes(dataset.classes, positive, "positive")
    rest = [i for i in range(len(dataset.classes)) if i not in ones]
    zeros = _find_classes(dataset.classes, negative, "negative") if negative else rest
    if not zeros or set(zeros) & set(ones):
        raise InputError("--positive and --negative must name separate, non-empty sets of classes.")

    def regroup(split: Split) -> Split:
        split = split.take(np.isin(split.labels, ones + zeros))
        if not len(split):
            raise InputError("A split has no example of the classes in --positive and --negative.")
        return split.relabel(np.isin(split.labels, ones))

    noisy = dataset.noisy_labels
    if noisy is not None:
        # An example whose given label is in neither group could not have been picked.
        train = dataset.train.take(np.isin(noisy[dataset.train.rows], ones + zeros))
        noisy = np.isin(noisy, ones).astype(np.int32)
        dataset = dataclasses.replace(dataset, train=train)
    names = tuple("+".join(dataset.classes[i] for i in group) for group in (zeros, ones))
    codes = [1 if i in ones else 0 if i in zeros else -1 for i in range(len(dataset.classes))]
    train, shares = regroup(dataset.train), dataset.shares_under(codes, 2)
    # Several classes together may outweigh the one that was likeliest.
    if shares is not None and noisy is not None:
        noisy = shares.argmax(1).astype(np.int32)
    elif shares is not None:
        train = train.relabel(shares[train.rows].argmax(1))
    return dataclasses.replace(
        dataset,
        train=train,
        noisy_labels=noisy,
        soft_labels=shares,
        test=regroup(dataset.test) if dataset.test else None,
        validation=regroup(dataset.validation) if dataset.validation else None,
        classes=names,
        unseen_classes=0,
    )


def _find_classes(classes: tuple[str, ...], wanted: tuple[str, ...], flag: str) -> list[int]:
    found: list[int] = []
    for name in wanted:
        if name in classes:
            found.append(classes.index(name))
        elif name in ("even", "odd") and all(c.lstrip("-").isdecimal() for c in classes):
            found += [i for i, c in enumerate(classes) if int(c) % 2 == (name == "odd")]
        else:
            raise InputError(f"--{flag}: there is no class {name!r} among {listing(classes)}.")
    if not found:
        raise InputError(f"--{flag} matches none of the classes {listing(classes)}.")
    return sorted(set(found))


def _rank_in_class(labels: np.ndarray) -> np.ndarray:
    """For each row, how many earlier rows have its class."""
    order = np.argsort(labels, kind="stable")
    rank = np.empty(len(labels), int)
    rank[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return rank
