"""Mixup (Zhang et al., 2018): each example and its label are blended with another's."""

import dataclasses
from typing import NamedTuple

import chex
import jax
import numpy as np

from robust_clip._src.randomness import stream
from robust_clip.models.model import Inputs


class Partner(NamedTuple):
    """The example that is blended into each of a batch, and the share that it gets."""

    x: Inputs
    labels: chex.Array
    share: chex.Array
    soft_labels: chex.Array | None = None
    weights: chex.Array | None = None

    def blend(self, own: jax.Array, partners: jax.Array) -> jax.Array:
        """The examples' inputs or soft labels, moved towards their partners' by `share`."""
        return own + self.share * (partners - own)


@dataclasses.dataclass(frozen=True)
class Mixup:
    """The host's part: who the partners are, and their shares, from Beta(alpha, alpha)."""

    alpha: float

    def partner_places(self, places: np.ndarray, batch_size: int) -> np.ndarray:
        """The rows are shuffled, so the next in the batch is a random one."""
        return (places + 1) % batch_size

    def shares(self, seed: int, epoch: int, steps: np.ndarray) -> np.ndarray:
        """For these steps of an epoch. The partner gets the smaller share."""
        draws = stream(seed, "mixup", epoch).beta(self.alpha, self.alpha, steps.max() + 1)[steps]
        return np.minimum(draws, 1 - draws).astype(np.float32)
