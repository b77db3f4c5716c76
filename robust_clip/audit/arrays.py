"""Two operations on arrays that have a column for each class."""

import numpy as np
from scipy import sparse


def one_hot(labels: np.ndarray, count: int) -> sparse.csr_array:
    rows = np.arange(len(labels))
    return sparse.csr_array((np.ones(len(labels)), (rows, labels)), (len(labels), count))


def rows_to_one(weights: np.ndarray) -> np.ndarray:
    return weights / weights.sum(1, keepdims=True)
