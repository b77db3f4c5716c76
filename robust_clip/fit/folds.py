"""Divides rows into folds, so that no row is predicted from its own copy or its own group."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_matrix

from robust_clip._src.errors import InputError
from robust_clip._src.randomness import stream
from robust_clip.data.dataset import Split
from robust_clip.data.features import grouping

FOLDS = 5


@dataclasses.dataclass(frozen=True)
class Folds:
    """For each row: its fold, its group, and its set of identical rows, each as a number.

    Attributes:
      near_copies: How many rows are nearly, but not quite, the same as another.
    """

    of_row: np.ndarray
    groups: np.ndarray
    identical: np.ndarray
    near_copies: int

    @property
    def count(self) -> int:
        return int(self.of_row.max()) + 1


def divide(
    split: Split, terms: csr_matrix | None, declared: Sequence[np.ndarray], seed: int
) -> Folds:
    """`split` is standardised, `terms` are any sparse features, and `declared` are group codes."""
    found = grouping.find(split, terms, declared)
    if not found.identical.any():
        raise InputError("Every example has the same features, so nothing can be learnt.")
    groups = found.of_row
    _, firsts, sizes = np.unique(groups, return_index=True, return_counts=True)
    if len(firsts) < 2:
        raise InputError("The groups join all the rows into one, so none can be held out.")
    # Dealing out the groups class by class, largest first, gives every fold its share of each.
    order = stream(seed, "folds").permutation(len(firsts))
    order = order[np.lexsort((-sizes[order], split.labels[firsts][order]))]
    of_row = (np.argsort(order) % FOLDS)[groups]
    return Folds(of_row, groups, found.identical, found.near_copies)
