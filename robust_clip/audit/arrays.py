"""The arithmetic that the auditor's models share, on arrays with a column for each class."""

import numpy as np
from scipy import sparse

# Rows are taken a block of about this many values at a time, which bounds the memory.
BLOCK_VALUES = 2**19
# A slope or a step under this counts as none.
TOLERANCE = 1e-3
# Keeps a weight or a divisor positive. TINY does so for a probability.
EPSILON = 1e-6
TINY = float(np.finfo(np.float32).tiny)


def one_hot(labels: np.ndarray, count: int) -> sparse.csr_array:
    rows = np.arange(len(labels))
    return sparse.csr_array((np.ones(len(labels)), (rows, labels)), (len(labels), count))


def rows_to_one(weights: np.ndarray) -> np.ndarray:
    return weights / weights.sum(1, keepdims=True)
