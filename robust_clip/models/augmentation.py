"""Augmentation on the device."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Shift(NamedTuple):
    """How far an image is moved at most, and the mode of `np.pad` that fills in behind it."""

    pixels: int = 4
    fill: Literal["constant", "reflect"] = "constant"


def crop_and_flip(images: jax.Array, keys: jax.Array, how: Shift) -> jax.Array:
    """Pads each image, crops it at random and mirrors half of them."""
    shift = how.pixels
    rows, columns = (np.pad(np.arange(1, size + 1), shift, how.fill) for size in images.shape[1:3])

    def augment(image: jax.Array, key: jax.Array) -> jax.Array:
        top, left, flip = jax.random.randint(key, (3,), 0, jnp.array([2 * shift + 1] * 2 + [2]))
        down = jax.lax.dynamic_slice_in_dim(rows, top, image.shape[0])
        across = jax.lax.dynamic_slice_in_dim(columns, left, image.shape[1])
        # Pixels are numbered from 1, so that 0 is the constant fill.
        return jnp.pad(image, [(1, 0), (1, 0), (0, 0)])[down][
            :, jnp.where(flip, across[::-1], across)
        ]

    return jax.vmap(augment)(images, keys)
