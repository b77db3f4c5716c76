"""Ridge regression from features to labels, which scores each row without its own label.

Leaving row i out of a fit f with leverage h gives (f_i - h_i y_i) / (1 - h_i). So one decomposition
of a [width, width] matrix serves every row and every penalty, and rows can be read in chunks.
"""

import dataclasses
from collections.abc import Iterator
from typing import Protocol

import numpy as np
from scipy import linalg

from robust_clip.audit.arrays import one_hot

_CHUNK_VALUES = 2**21


class Features(Protocol):
    """[rows, width] numbers, indexed by an array of row numbers. They need not be in memory."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray: ...


def chunks(count: int, width: int, values: int = _CHUNK_VALUES) -> Iterator[np.ndarray]:
    """The numbers of `count` rows, a few megabytes of rows at a time."""
    size = max(1, values // width)
    return (np.arange(start, min(start + size, count)) for start in range(0, count, size))


@dataclasses.dataclass(frozen=True)
class HeldOutRidge:
    """The fit to features that are centred and then scaled to unit length.

    Attributes:
      shares: Each class's share of the labels.
      centre: The mean of the features.
      offset: Their mean once they have unit length.
      axes: The principal axes of those, as columns.
      spreads: The sum of squares along each axis.
      products: For each axis and class, the sum of that class's coordinates.
    """

    features: Features
    labels: np.ndarray
    shares: np.ndarray
    centre: np.ndarray
    offset: np.ndarray
    axes: np.ndarray
    spreads: np.ndarray
    products: np.ndarray

    @staticmethod
    def fit(
        features: Features, labels: np.ndarray, chunk_values: int = _CHUNK_VALUES
    ) -> "HeldOutRidge":
        (size, width), counts = features.shape, np.bincount(labels)
        parts = list(chunks(size, width, chunk_values))
        centre = sum(features[rows].sum(0, np.float64) for rows in parts) / size
        gram, by_class = np.zeros((width, width)), np.zeros((len(counts), width))
        for rows in parts:
            x = _unit(features[rows] - centre)
            gram += x.T @ x
            by_class += one_hot(labels[rows], len(counts)).T @ x
        offset = by_class.sum(0) / size
        spreads, axes = linalg.eigh(gram - size * np.outer(offset, offset))
        products = axes.T @ (by_class - np.outer(counts, offset)).T
        shares, centre = counts / size, np.asarray(centre)
        return HeldOutRidge(features, labels, shares, centre, offset, axes, spreads, products)

    def scores(self, rows: np.ndarray, penalty: float) -> np.ndarray:
        """What a fit to all the other rows gives each class, less that class's share of them."""
        x, size = (_unit(self.features[rows] - self.centre) - self.offset) @ self.axes, len(self)
        shrunk, y = x / (self.spreads + penalty), self._centred_labels(rows)
        leverage = np.einsum("ij,ij->i", shrunk, x)[:, None] + 1 / size  # With the intercept.
        # The others' mean is a little lower in this row's class, which would give its label away.
        return (shrunk @ self.products - leverage * y) / (1 - leverage) + y / (size - 1)

    def error(self, rows: np.ndarray, penalty: float) -> float:
        """The sum of the squared errors of those fits."""
        y = self._centred_labels(rows)
        return float(np.square(self.scores(rows, penalty) - y / (len(self) - 1) - y).sum())

    def __len__(self) -> int:
        return len(self.labels)

    def _centred_labels(self, rows: np.ndarray) -> np.ndarray:
        return (self.labels[rows, None] == np.arange(len(self.shares))) - self.shares


def _unit(x: np.ndarray) -> np.ndarray:
    return x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), np.finfo(float).tiny)
