"""Layers, and the one seam between native convolutions and matrix products.

Both paths have the parameters of `flax.linen.Conv`, so a checkpoint moves between backends.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from robust_clip._src.numerics import widen
from robust_clip.models import _products

# The recipes were tuned under PyTorch's default, which has a third of LeCun's variance.
uniform = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


def dense(features: int, dtype: DTypeLike, name: str) -> nn.Dense:
    return nn.Dense(features, dtype=dtype, kernel_init=uniform, name=name)


def in_working_type(x: jax.Array, native: bool) -> jax.Array:
    """The products are always in float32, and the layers after them follow.

    On a CPU their backward pass is slower in bfloat16, and Winograd's transforms lose too many of
    its digits.
    """
    return x if native else widen(x)


class Conv(nn.Module):
    """A square convolution with no bias, padded by half its size, and perhaps a 2x2 max pool."""

    features: int
    size: int
    stride: int = 1
    native: bool = True
    kernel_init: nn.initializers.Initializer = uniform
    pool: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = in_working_type(x, self.native)
        shape = (self.size, self.size, x.shape[-1], self.features)
        kernel = self.param("kernel", self.kernel_init, shape).astype(x.dtype)
        if not self.native:
            return _products.convolve(x, kernel, self.stride, self.size // 2, self.pool)
        x = _convolve_natively(x, kernel, self.stride, self.size // 2)
        return nn.max_pool(x, (2, 2), (2, 2)) if self.pool else x


class ConvPool(nn.Module):
    """A 5x5 convolution, ReLU and a 2x2 pool."""

    features: int
    padding: int = 0
    use_max: bool = False
    native: bool = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = in_working_type(x, self.native)
        kernel = self.param("kernel", uniform, (5, 5, x.shape[-1], self.features)).astype(x.dtype)
        bias = self.param("bias", nn.initializers.zeros, (self.features,)).astype(x.dtype)
        if not self.native:
            return _products.convolve_and_pool(x, kernel, bias, self.padding, self.use_max)
        x = nn.relu(_convolve_natively(x, kernel, 1, self.padding) + bias)
        pool: Any = nn.max_pool if self.use_max else nn.avg_pool
        return pool(x, (2, 2), (2, 2))


def overlapping_max_pool(x: jax.Array) -> jax.Array:
    """The 3x3 pool with a stride of 2 that ends the stem of an ImageNet ResNet."""
    return nn.max_pool(x, (3, 3), (2, 2), [(1, 1), (1, 1)])


def global_max_pool(x: jax.Array) -> jax.Array:
    """Each channel's largest value in each image.

    The gradient of `jnp.max` divides by the number of values that equal the maximum. XLA may
    compute them again with other rounding, and then none does. So the winner is kept by its place.
    """
    pixels = x.reshape(len(x), -1, x.shape[-1])
    is_winner = jnp.arange(pixels.shape[1])[:, None] == pixels.argmax(1, keepdims=True)
    return jnp.where(is_winner, pixels, 0).sum(1)


def dropout(x: jax.Array, rate: float, keys: jax.Array | None, layer: int) -> jax.Array:
    """Dropout with a key per example, so that the device count does not change the masks."""
    if keys is None or rate == 0:
        return x

    def draw(key: jax.Array) -> jax.Array:
        return jax.random.bernoulli(jax.random.fold_in(key, layer), 1 - rate, x.shape[1:])

    return jnp.where(jax.vmap(draw)(keys), x / (1 - rate), 0)


def _convolve_natively(x: jax.Array, kernel: jax.Array, stride: int, padding: int) -> jax.Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), [(padding, padding)] * 2, dimension_numbers=layout
    )


def normalize(layer: nn.BatchNorm, x: jax.Array, native: bool) -> jax.Array:
    if native:
        return layer(x)
    # The products leave pixels in HWN order, and XLA sums a matrix's columns fastest.
    x = x.transpose(1, 2, 0, 3)
    return layer(x.reshape(-1, x.shape[-1])).reshape(x.shape).transpose(2, 0, 1, 3)
