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
class UnitRows:
    """Features that are centred, and then scaled to unit length."""

    raw: Features
    centre: np.ndarray

    @staticmethod
    def of(features: Features, chunk_values: int = _CHUNK_VALUES) -> "UnitRows":
        size, width = features.shape
        sums = (features[rows].sum(0, np.float64) for rows in chunks(size, width, chunk_values))
        return UnitRows(features, np.asarray(sum(sums) / size))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.raw.shape

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray:
        x = self.raw[rows] - self.centre
        return x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), np.finfo(float).tiny)


@dataclasses.dataclass(frozen=True)
class HeldOutRidge:
    """The fit to the rows that have a label. The others have a negative one, and are only scored.

    Attributes:
      size: How many rows have a label.
      shares: Each class's share of the labels.
      offset: The mean of those rows' features.
      axes: Their principal axes, as columns.
      spreads: The sum of squares along each axis.
      products: For each axis and class, the sum of that class's coordinates.
    """

    features: UnitRows
    labels: np.ndarray
    size: int
    shares: np.ndarray
    offset: np.ndarray
    axes: np.ndarray
    spreads: np.ndarray
    products: np.ndarray

    @staticmethod
    def fit(
        raw: Features, labels: np.ndarray, num_classes: int, chunk_values: int = _CHUNK_VALUES
    ) -> "HeldOutRidge":
        features, labelled = UnitRows.of(raw, chunk_values), np.flatnonzero(labels >= 0)
        size, width = len(labelled), raw.shape[1]
        counts = np.bincount(labels[labelled], minlength=num_classes)
        gram, by_class = np.zeros((width, width)), np.zeros((num_classes, width))
        for rows in (labelled[part] for part in chunks(size, width, chunk_values)):
            x = features[rows]
            gram += x.T @ x
            by_class += one_hot(labels[rows], num_classes).T @ x
        offset = by_class.sum(0) / size
        spreads, axes = linalg.eigh(gram - size * np.outer(offset, offset))
        products = axes.T @ (by_class - np.outer(counts, offset)).T
        return HeldOutRidge(features, labels, size, counts / size, offset, axes, spreads, products)

    def scores(self, rows: np.ndarray, penalty: float) -> np.ndarray:
        """What a fit to all the other rows gives each class, less that class's share of them."""
        x, size = (self.features[rows] - self.offset) @ self.axes, self.size
        shrunk, y = x / (self.spreads + penalty), self._centred_labels(rows)
        leverage = np.einsum("ij,ij->i", shrunk, x)[:, None] + 1 / size  # With the intercept.
        leverage[self.labels[rows] < 0] = 0
        # The others' mean is a little lower in this row's class, which would give its label away.
        return (shrunk @ self.products - leverage * y) / (1 - leverage) + y / (size - 1)

    def error(self, rows: np.ndarray, penalty: float) -> float:
        """The sum of the squared errors of those fits."""
        y = self._centred_labels(rows)
        return float(np.square(self.scores(rows, penalty) - y / (self.size - 1) - y).sum())

    def _centred_labels(self, rows: np.ndarray) -> np.ndarray:
        labels = self.labels[rows, None]
        return ((labels == np.arange(len(self.shares))) - self.shares) * (labels >= 0)
