"""What `fit` does to features before any network sees them. It never looks at labels."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from robust_clip.data.dataset import Split, check_decoded_size
from robust_clip.data.features.scaling import Scaling

_EDGES = np.linspace(0, 1, 5)
# More, as for embeddings, would cost several times the training and add little.
_MOST_QUARTILES = 400
_Array = TypeVar("_Array", np.ndarray, jax.Array)
_KNOTS = 64
_SAMPLE_ROWS = 20_000
_HEAVY_KURTOSIS = 10.0


class Quartile(NamedTuple):
    """An extra input: one feature, held within one of its quartiles and then standardised.

    These let a small network bend where a tree would split.
    """

    feature: int
    low: float
    high: float
    mean: float
    scale: float


def find_quartiles(sample: np.ndarray) -> list[Quartile]:
    """The quartiles of every feature that has more than ten values."""
    found = []
    for feature, column in enumerate(sample.T.astype(np.float64)):
        knots = np.unique(np.quantile(column, _EDGES).astype(np.float32)).tolist()
        if len(knots) > 2 and len(np.unique(column)) > 10:
            for low, high in itertools.pairwise(knots):
                held = column.clip(low, high)
                found.append(Quartile(feature, low, high, float(held.mean()), float(held.std())))
        if len(found) > _MOST_QUARTILES:
            return []
    return found


def with_quartiles(x: _Array, quartiles: Sequence[Quartile] | np.ndarray | jax.Array) -> _Array:
    """NumPy or JAX features, then an input for each `Quartile`, or each row of an array of them."""
    xp = x.__array_namespace__()
    features, low, high, mean, scale = xp.asarray(quartiles, dtype=xp.float32).T
    return xp.concat([x, (x[..., features.astype(int)].clip(low, high) - mean) / scale], axis=-1)


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """Replaces each heavy-tailed feature by its rank, then standardises.

    Standardising alone leaves a count or a price almost constant but for a few huge values.

    Attributes:
      ranks: By feature, increasing values and the share of training rows below each.
      scaling: Applied after the ranks.
      quartiles: Further inputs made from the scaled ones, for the networks that take them.
    """

    ranks: dict[int, tuple[list[float], list[float]]]
    scaling: Scaling
    quartiles: list[Quartile]

    @staticmethod
    def fit(split: Split) -> "Preprocessing":
        if len(split.example_shape) > 1 or not split.example_shape[0]:
            return Preprocessing({}, Scaling.fit(split), [])
        sample, ranks = split.spread(_SAMPLE_ROWS).features(slice(None)), {}
        for index, column in enumerate(sample.T):
            values = np.sort(column[~np.isnan(column)].astype(np.float64))
            if len(np.unique(values)) > 10:
                standard = (values - values.mean()) / (values[-1] - values[0])
                if np.mean(standard**4) > _HEAVY_KURTOSIS * np.mean(standard**2) ** 2:
                    knots = np.unique(values[np.linspace(0, len(values) - 1, _KNOTS).astype(int)])
                    below = values.searchsorted(knots) + values.searchsorted(knots, "right")
                    ranks[index] = knots.tolist(), (below / (2 * len(values))).tolist()
        ranked = Split.whole(_to_ranks(split.features(slice(None)), ranks), split.labels)
        scaling = Scaling.fit(ranked)
        quartiles = find_quartiles(
            scaling.on_host(ranked.spread(_SAMPLE_ROWS).features(slice(None)))
        )
        return Preprocessing(ranks, scaling, quartiles)

    def apply(self, split: Split) -> tuple[Split, Scaling]:
        """The split with features in memory, and the scaling that is still to be done."""
        check_decoded_size("The data", len(split) * split.example_bytes)
        if len(split.example_shape) > 1 or not split.example_shape[0]:
            return split, self.scaling
        x = np.concatenate([self.standardised(block) for block in split.blocks()])
        return Split.whole(x, split.labels), Scaling.identity(x.shape[1])

    def standardised(self, vectors: np.ndarray) -> np.ndarray:
        return self.scaling.on_host(_to_ranks(vectors, self.ranks))

    def to_json(self) -> dict[str, object]:
        return {"ranks": self.ranks, "scaling": self.scaling.to_json(), "pieces": self.quartiles}

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Preprocessing":
        ranks = {int(index): (xs, ys) for index, (xs, ys) in stored["ranks"].items()}
        quartiles = [Quartile(*each) for each in stored["pieces"]]
        return Preprocessing(ranks, Scaling.from_json(stored["scaling"]), quartiles)


def _to_ranks(x: np.ndarray, ranks: dict[int, tuple[list[float], list[float]]]) -> np.ndarray:
    x = x.astype(np.result_type(x.dtype, np.float32))
    for index, (knots, shares) in ranks.items():
        x[:, index] = np.interp(x[:, index], knots, shares)
    return x
