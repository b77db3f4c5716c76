"""Random changes to the features of each batch, made on the device."""

import math
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from robust_clip.data.features.preprocessing import Quartile, with_quartiles


class Perturbation(NamedTuple):
    """Each example takes one row of each table, since fresh draws would take longer than the step.

    Attributes:
      swapped: Which features are replaced by those of another example.
      quartiles: Inputs to append after that, as rows of `Quartile`.
      noise: Added last, to the quartiles too.
    """

    swapped: chex.Array
    quartiles: chex.Array
    noise: chex.Array

    @staticmethod
    def draw(
        random: np.random.RandomState,
        shape: tuple[int, ...],
        swaps: float,
        quartiles: list[Quartile],
        deviation: float,
    ) -> "Perturbation":
        wide = (shape[0] + len(quartiles),) if quartiles else shape
        rows = int(np.clip(2**18 // math.prod(wide), 64, 4096))
        return Perturbation(
            random.random_sample((rows, *shape)) < swaps,
            np.array(quartiles, np.float32).reshape(-1, len(Quartile._fields)),
            (deviation * random.standard_normal((rows, *wide))).astype(np.float32),
        )

    def apply(self, x: jax.Array, step: chex.Array, places: chex.Array) -> jax.Array:
        # The tables are random, so a plain hash can choose among their rows. JAX's generator would
        # double the time to compile.
        bits = (step.astype(jnp.uint32) * 65_599 + places.astype(jnp.uint32)) * np.uint32(
            2654435761
        )
        bits = (bits ^ (bits >> 15)) * np.uint32(2246822519)
        first, second = (bits >> 20) % len(self.noise), (bits >> 8) % len(self.noise)
        # The rows are shuffled, so a neighbour in the batch is a random one.
        x = jnp.where(self.swapped[first], jnp.roll(x, 1, 0), x)
        return self.widen(x) + self.noise[second]

    def widen(self, x: jax.Array) -> jax.Array:
        return with_quartiles(x, self.quartiles) if len(self.quartiles) else x
