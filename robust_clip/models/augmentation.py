"""Augmentation on the device."""

import jax
import jax.numpy as jnp


def crop_and_flip(images: jax.Array, keys: jax.Array, shift: int = 4) -> jax.Array:
    """Pads each image with `shift` zeros a side, crops it at random and mirrors half of them."""

    def augment(image: jax.Array, key: jax.Array) -> jax.Array:
        top, left, flip = jax.random.randint(key, (3,), 0, jnp.array([2 * shift + 1] * 2 + [2]))
        padded = jnp.pad(image, [(shift, shift), (shift, shift), (0, 0)])
        crop = jax.lax.dynamic_slice(padded, (top, left, jnp.zeros_like(top)), image.shape)
        return jnp.where(flip, crop[:, ::-1], crop)

    return jax.vmap(augment)(images, keys)
