"""Standardises features with statistics of the training rows alone."""

import dataclasses
from typing import Any

import numpy as np

from robust_clip.data.dataset import Split
from robust_clip.data.pictures.crops import Crop

_SAMPLE_VALUES = 2**22


@dataclasses.dataclass(frozen=True)
class Scaling:
    """(x - mean) / scale, with one entry per feature of a vector or channel of an image.

    If `untouched`, as under --scale=none, values keep their type and nothing is done to them.
    """

    mean: np.ndarray
    scale: np.ndarray
    untouched: bool = False

    @staticmethod
    def none() -> "Scaling":
        return Scaling(np.zeros(0), np.ones(0), untouched=True)

    @staticmethod
    def identity(size: int) -> "Scaling":
        return Scaling(np.zeros(size), np.ones(size))

    @staticmethod
    def of_crop(crop: Crop) -> "Scaling":
        return Scaling(np.array(crop.mean), np.array(crop.deviation))

    @staticmethod
    def fit(split: Split) -> "Scaling":
        """Measures every row of vectors that are in memory, and otherwise an even sample."""
        split, sparse = split.items().parts()
        if sparse is not None:  # Standardising would make a rare term a huge input.
            dense, size = Scaling.fit(split), sparse.shape[1]
            return Scaling(
                np.append(dense.mean, np.zeros(size)), np.append(dense.scale, np.ones(size))
            )
        shape = split.example_shape
        if not shape[-1]:
            return Scaling.identity(0)
        if len(shape) > 1 or not isinstance(split.store, np.ndarray):
            split = split.spread(max(2048, _SAMPLE_VALUES // int(np.prod(shape))))
        count, mean, squares = (np.zeros(shape[-1]) for _ in range(3))
        binary = np.ones(shape[-1], bool)
        for block in split.blocks():
            # Chan's update: summing raw squares would cancel on a column such as a timestamp.
            x = block.reshape(-1, shape[-1]).astype(np.float64)
            known = ~np.isnan(x)
            binary &= ((x == 0) | (x == 1) | ~known).all(0)
            added = known.sum(0)
            x = np.where(known, x - mean, 0)
            shift = x.sum(0) / np.maximum(added, 1)
            share = added / np.maximum(count + added, 1)
            squares += (np.where(known, x - shift, 0) ** 2).sum(0) + shift**2 * count * share
            mean, count = mean + shift * share, count + added
        deviation = np.sqrt(squares / np.maximum(count, 1))
        # Dividing an indicator by its deviation would make a rare category a huge input.
        unscaled = binary | (deviation <= 1e-13 * np.abs(mean))
        return Scaling(mean, np.where(unscaled, 1.0, deviation))

    def on_host(self, x: np.ndarray) -> np.ndarray:
        """Scales before narrowing to float32, and puts a missing value at the mean.

        Bytes are left for the device to scale, so that a quarter as much travels there.
        """
        if self.untouched or x.dtype == np.uint8:
            return x
        if self.is_identity and x.dtype == np.float32:
            return np.where(np.isnan(x), np.float32(0), x)
        # The limit keeps a wild value in new data from overflowing inside a model.
        scaled = np.clip((x - self.mean) / self.scale, -1e6, 1e6).astype(np.float32)
        return np.where(np.isnan(scaled), np.float32(0), scaled)

    @property
    def is_identity(self) -> bool:
        return not self.mean.any() and bool((self.scale == 1).all())

    def to_json(self) -> dict[str, object]:
        if self.untouched:
            return {"untouched": True}
        return {"mean": self.mean.tolist(), "scale": self.scale.tolist()}

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Scaling":
        if stored.get("untouched"):
            return Scaling.none()
        return Scaling(np.array(stored["mean"]), np.array(stored["scale"]))
