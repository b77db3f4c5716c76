"""Finds the rows that belong together: copies, near-copies, and the members of one group."""

import dataclasses
import hashlib
import math
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from robust_clip._src.randomness import stream
from robust_clip.data.dataset import Split
from robust_clip.data.features.scaling import Scaling

# Near-copies are at most this share of the distance to the next row, and at most this many.
_JUMP, _MOST_COPIES = 0.4, 30
_DIMENSIONS, _BLOCK = 64, 2048
# The search ends after this many blocks if under this share of their rows has a near-copy.
_TRIAL_BLOCKS, _LEAST_SHARE = 4, 0.01


@dataclasses.dataclass(frozen=True)
class Groups:
    """For each row: its group, and its set of identical rows, each as a number.

    Attributes:
      repeats: How many rows are joined to an earlier one that is the same.
      near_copies: How many rows are nearly, but not quite, the same as another.
    """

    of_row: np.ndarray
    identical: np.ndarray
    repeats: int
    near_copies: int


def find(
    split: Split,
    terms: sparse.csr_matrix | None,
    declared: Sequence[np.ndarray],
    most_copies: float = math.inf,
) -> Groups:
    """Joins copies, near-copies, and rows that share a code.

    Args:
      split: The rows, standardised.
      terms: Any sparse features of theirs.
      declared: Codes for the rows, as `Dataset.groups` has them.
      most_copies: A set of identical rows that is larger than this is not joined.
    """
    identical = np.unique(digests(split, terms), return_inverse=True)[1]
    firsts = np.unique(identical, return_index=True)[1]
    points = sketch(split.take(firsts), None if terms is None else terms[firsts])
    near = firsts[_near_pairs(points)]
    is_common = np.bincount(identical)[identical] > most_copies
    same = _pairs_of(np.where(is_common, -1, identical))
    # Where features take few values, unrelated rows match by chance, and would chain the groups.
    for similar, equal in ((near, same), (near[:0], same), (near[:0], same[:0])):
        links = np.concatenate([similar, equal, *map(_pairs_of, declared)])
        groups = _components(links, len(split))
        if not declared or np.bincount(groups).max() < 0.3 * len(split):
            break
    return Groups(groups, identical, len(equal), len(np.unique(similar)))


def joined(declared: Sequence[np.ndarray], size: int) -> np.ndarray:
    """Each row's group, by these codes alone."""
    return _components(np.concatenate([np.zeros((0, 2), int), *map(_pairs_of, declared)]), size)


def digests(split: Split, terms: sparse.csr_matrix | None) -> np.ndarray:
    """A hash of each row's features."""
    # Adding 0 turns -0.0 into 0.0, whose bytes differ.
    rows: Iterator[bytes] = (
        row.tobytes() for block in split.blocks() for row in block.astype(np.float32) + 0
    )
    if terms is not None:
        spans = map(slice, terms.indptr, terms.indptr[1:])
        rows = (
            row + terms.indices[s].tobytes() + terms.data[s].tobytes()
            for row, s in zip(rows, spans, strict=True)
        )
    return np.array([hashlib.sha256(row).digest()[:16] for row in rows], "S16")


def sketch(
    split: Split, terms: sparse.csr_matrix | None, scaling: Scaling | None = None
) -> np.ndarray:
    """A random projection, which keeps distances well enough to tell copies from neighbours."""
    random, size = stream(0, "sketch"), int(np.prod(split.example_shape))

    def directions(count: int) -> np.ndarray:
        return (random.standard_normal((count, _DIMENSIONS)) / _DIMENSIONS**0.5).astype(np.float32)

    matrix = (
        directions(size)
        if size > _DIMENSIONS or terms is not None
        else np.eye(size, dtype=np.float32)
    )
    blocks = map(scaling.on_host, split.blocks()) if scaling else split.blocks()
    x = np.concatenate([block.reshape(len(block), size) @ matrix for block in blocks])
    if terms is not None:
        x = x / max(size, 1) ** 0.5 + terms @ directions(terms.shape[1])
    return x - x.mean(0)


def _near_pairs(x: np.ndarray) -> np.ndarray:
    """Pairs of rows that are near-copies, if there are more than chance gives."""
    found, random = [np.zeros((0, 2), int)], stream(0, "shuffled")
    by_chance = 0
    for number, rows in enumerate(_blocks(x), 1):
        found.append(rows[_inside_a_jump(x[rows])])
        if number <= _TRIAL_BLOCKS:
            # Shuffling each column apart leaves no copies, but as many chance neighbours.
            shuffled = np.take_along_axis(
                x[rows], random.random_sample(x[rows].shape).argsort(0), 0
            )
            by_chance += len(_inside_a_jump(shuffled))
        if number == _TRIAL_BLOCKS and sum(map(len, found)) < _LEAST_SHARE * number * len(rows):
            return found[0]
    if sum(map(len, found[: _TRIAL_BLOCKS + 1])) <= 3 * by_chance:
        return found[0]
    pairs = np.concatenate(found)
    # A chain of neighbours that takes in much of the data is its shape, and no set of copies.
    component = _components(pairs, len(x))
    return pairs[np.bincount(component)[component[pairs[:, 0]]] <= 2 * _MOST_COPIES]


def _inside_a_jump(x: np.ndarray) -> np.ndarray:
    """Pairs of a row and a neighbour, beyond which the distance to its neighbours jumps."""
    if not (most := min(_MOST_COPIES, len(x) // 8)):
        return np.zeros((0, 2), int)
    x = x.astype(np.float64)
    squares = np.square(x).sum(1)
    distances = squares[:, None] + squares - 2 * x @ x.T
    np.fill_diagonal(distances, np.inf)
    nearest = np.argpartition(distances, most, axis=1)[:, : most + 1]
    nearest = np.take_along_axis(nearest, np.take_along_axis(distances, nearest, 1).argsort(1), 1)
    ranked = np.take_along_axis(distances, nearest, 1)
    # An outlier's neighbours are all far, and so none of them is its copy.
    jumps = ranked[:, :-1] < _JUMP**2 * np.minimum(ranked[:, 1:], np.median(ranked[:, -1]))
    row, rank = np.nonzero(np.logical_or.accumulate(jumps[:, ::-1], 1)[:, ::-1])
    return np.stack([row, nearest[row, rank]], 1)


def _blocks(x: np.ndarray) -> Iterator[np.ndarray]:
    """Sets of nearby rows, so that the cost is linear. A second pass mends what the first cut."""
    random = stream(0, "blocks")
    waiting = [np.arange(len(x))] * (1 if len(x) <= _BLOCK else 2)
    while waiting:
        rows = waiting.pop()
        if len(rows) <= _BLOCK:
            yield rows
        else:
            order = np.argsort(x[rows] @ random.standard_normal(x.shape[1]))
            waiting += np.array_split(rows[order], 2)


def _pairs_of(codes: np.ndarray) -> np.ndarray:
    order = np.argsort(codes, kind="stable")
    same = (np.diff(codes[order]) == 0) & (codes[order[1:]] >= 0)
    return np.stack([order[:-1][same], order[1:][same]], 1)


def _components(pairs: np.ndarray, size: int) -> np.ndarray:
    graph = sparse.coo_matrix((np.ones(len(pairs)), tuple(pairs.T)), (size, size))
    return csgraph.connected_components(graph, directed=False)[1]
