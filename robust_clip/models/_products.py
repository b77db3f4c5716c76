"""Convolutions as matrix products, for CPUs.

XLA's CPU convolution is slow in the backward pass, and several times slower again inside a loop.
Its matrix products are fast, so each function here copies windows of the image into a matrix and
multiplies. All take and return NHWC images and HWIO kernels; XLA cancels the transposes between
consecutive layers.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

# A batch's tiles are made a chunk at a time, of about this size, so that they stay in the cache.
CHUNK_BYTES = 2**21
# Along a side this short, one product with a banded matrix beats copying the windows out first.
_SHORT_SIDE = 16
# Names which corner won each pool, the one thing that a chunk keeps for its backward pass.
_WINNER = "winner"


def convolve(
    x: jax.Array, kernel: jax.Array, stride: int, padding: int, pool: bool = False
) -> jax.Array:
    """As `lax.conv_general_dilated` with a square kernel, and then perhaps a 2x2 max pool."""
    size, _, channels, features = kernel.shape
    # Winograd's transforms do not pay on a few channels.
    if (size, stride, padding) == (3, 1, 1) and channels >= 16:
        return _winograd_in_chunks(x, kernel, pool)
    x = x.transpose(1, 2, 0, 3)  # Rows and columns first, so that windows copy long runs.
    x = jnp.pad(x, [(padding, padding)] * 2 + [(0, 0)] * 2)
    windows = _windows(_windows(x, size, stride, 1, 3), size, stride, 0, 3)
    y = windows.reshape(-1, size * size * channels) @ kernel.reshape(-1, features)
    y = y.reshape(*windows.shape[:3], features)
    if pool:
        y = y[: len(y) // 2 * 2, : y.shape[1] // 2 * 2]
        corners = jnp.stack([y[i::2, j::2] for i in (0, 1) for j in (0, 1)])
        y = _max_of_corners(corners.reshape(4, -1)).reshape(corners.shape[1:])
    return y.transpose(2, 0, 1, 3)


def convolve_and_pool(
    x: jax.Array, kernel: jax.Array, bias: jax.Array, padding: int, use_max: bool
) -> jax.Array:
    """A convolution, ReLU and 2x2 pool, for layers with few channels.

    One window, a pixel wider than the kernel, serves all four outputs under a pool. That copies
    a third as much, and gives the product four times the rows. The batch goes last, as the only
    axis long enough to fill a vector register.
    """
    size, features = kernel.shape[0], kernel.shape[-1]
    x = jnp.pad(x.transpose(3, 1, 2, 0), [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    windows = _windows(_windows(x, size + 1, 2, 2, 1), size + 1, 2, 2, 1)
    kernel = kernel.transpose(3, 2, 0, 1)
    shifted = jnp.stack(
        [jnp.pad(kernel, [(0, 0), (0, 0), (i, 1 - i), (j, 1 - j)]) for i in (0, 1) for j in (0, 1)]
    ).reshape(4 * features, -1)
    pooled = _multiply_and_pool(shifted, windows.reshape(shifted.shape[1], -1), bias, use_max)
    return pooled.reshape(features, *windows.shape[3:]).transpose(3, 1, 2, 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _multiply_and_pool(
    kernel: jax.Array, windows: jax.Array, bias: jax.Array, use_max: bool
) -> jax.Array:
    return _pool_forward(kernel, windows, bias, use_max)[0]


def _pool_forward(
    kernel: jax.Array, windows: jax.Array, bias: jax.Array, use_max: bool
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    corners = (kernel @ windows).reshape(4, len(bias), -1)
    a, b, c, d = (jax.nn.relu(corner + bias[:, None]) for corner in corners)
    pooled = jnp.maximum(jnp.maximum(a, b), jnp.maximum(c, d)) if use_max else (a + b + c + d) / 4
    return pooled, (kernel, windows, bias, corners)


def _pool_backward(
    use_max: bool, saved: tuple[jax.Array, ...], cotangent: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    kernel, windows, bias, corners = saved
    if use_max:
        pooled, winner = _largest(*corners)
        cotangent = jnp.where(pooled + bias[:, None] > 0, cotangent, 0)
        grads = jnp.where(winner == jnp.arange(4)[:, None, None], cotangent, 0)
    else:
        grads = jnp.where(corners + bias[:, None] > 0, cotangent / 4, 0)
    matrix = grads.reshape(len(kernel), -1)
    # XLA repacks a product's right operand, so the smaller goes there.
    return (windows @ matrix.T).T, kernel.T @ matrix, grads.sum(2).sum(0)


_multiply_and_pool.defvjp(_pool_forward, _pool_backward)


@jax.custom_vjp
def _max_of_corners(corners: jax.Array) -> jax.Array:
    """The largest of [4, outputs]. Its backward pass reads one byte for each output."""
    return _largest(*corners)[0]


def _max_forward(corners: jax.Array) -> tuple[jax.Array, jax.Array]:
    pooled, winner = _largest(*corners)
    return pooled, checkpoint_name(winner.astype(jnp.int8), _WINNER)


def _max_backward(winner: jax.Array, cotangent: jax.Array) -> tuple[jax.Array]:
    return (jnp.where(winner == jnp.arange(4, dtype=jnp.int8)[:, None], cotangent, 0),)


_max_of_corners.defvjp(_max_forward, _max_backward)


def _largest(*corners: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The largest of four arrays, and which it is. The first of equals wins, as in XLA's pool."""
    a, b, c, d = corners
    top, bottom = jnp.maximum(a, b), jnp.maximum(c, d)
    winner = jnp.where(top >= bottom, jnp.where(a >= b, 0, 1), jnp.where(c >= d, 2, 3))
    return jnp.maximum(top, bottom), winner


def _windows(x: jax.Array, size: int, stride: int, axis: int, new_axis: int) -> jax.Array:
    """Sliding windows along `axis`, with the place within a window on `new_axis`."""
    length = x.shape[axis]
    count = (length - size) // stride + 1

    @jax.custom_vjp
    def copy_out(x: jax.Array) -> jax.Array:
        span = stride * (count - 1) + 1
        places = [jax.lax.slice_in_dim(x, i, i + span, stride, axis) for i in range(size)]
        return jnp.stack(places, new_axis)

    def add_back(_: None, cotangent: jax.Array) -> tuple[jax.Array]:
        # Autodiff would pad between elements, which XLA does one element at a time.
        places = jnp.unstack(cotangent, axis=new_axis)
        blocks = -(-length // stride)
        phases = [_shift(jnp.zeros_like(places[0]), 0, blocks, axis)] * stride
        for i, place in enumerate(places):
            phases[i % stride] += _shift(place, i // stride, blocks, axis)
        woven = jnp.stack(phases, axis + 1)
        woven = woven.reshape(*woven.shape[:axis], -1, *woven.shape[axis + 2 :])
        return (jax.lax.slice_in_dim(woven, 0, length, axis=axis),)

    copy_out.defvjp(lambda x: (copy_out(x), None), add_back)
    return copy_out(x)


def _shift(x: jax.Array, offset: int, length: int, axis: int) -> jax.Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = (offset, length - offset - x.shape[axis])
    return jnp.pad(x, widths)


def _toom_cook(points: list[float]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Input, kernel and output transforms for a correlation of size 3 (Lavin and Gray, 2016).

    Polynomials are multiplied by evaluating them at `points` and at infinity, and interpolating.
    """

    def evaluate(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    window = len(points) + 1
    return np.linalg.inv(evaluate(window)).T, evaluate(3), evaluate(window - 2).T


# A tile of 4x4 outputs is made from a window of 6x6 inputs.
_TILE, _WINDOW = 4, 6
_INPUT, _KERNEL_SIDE, _OUTPUT_SIDE = _toom_cook([0, 2 / 3, -2 / 3, 1.5, -1.5])
_KERNEL, _OUTPUT = np.kron(_KERNEL_SIDE, _KERNEL_SIDE), np.kron(_OUTPUT_SIDE, _OUTPUT_SIDE)
# The same outputs, ordered by their corner of a 2x2 pool, so that pooling needs no transpose.
_OUTPUT_BY_CORNER = _OUTPUT.reshape(2, 2, 2, 2, -1).transpose(1, 3, 0, 2, 4).reshape(_OUTPUT.shape)


def _winograd_in_chunks(x: jax.Array, kernel: jax.Array, pool: bool) -> jax.Array:
    batch, height, width, _ = x.shape
    transformed = jnp.asarray(_KERNEL, x.dtype) @ kernel.reshape(9, -1)
    transformed = transformed.reshape(-1, *kernel.shape[2:])

    def of_chunk(chunk: jax.Array) -> jax.Array:
        return _winograd(chunk.transpose(1, 2, 0, 3), transformed, pool).transpose(2, 0, 1, 3)

    values = batch * height * width * max(kernel.shape[2:]) * len(transformed) / _TILE**2
    # Every chunk reads the whole kernel, so none should be smaller than that.
    least = round(values / max(CHUNK_BYTES / x.dtype.itemsize, transformed.size))
    if min(least, batch) < 2:
        return of_chunk(x)
    count = min(range(min(least, batch), 2 * least), key=lambda count: -batch % count)
    x = jnp.pad(x, [(0, -batch % count), (0, 0), (0, 0), (0, 0)])
    # Making a chunk's tiles again is quicker than keeping them, which sends them out of the cache.
    policy = jax.checkpoint_policies.save_only_these_names(_WINNER)
    forgetful = jax.checkpoint(of_chunk, prevent_cse=False, policy=policy)
    y = jax.lax.map(forgetful, x.reshape(count, -1, *x.shape[1:]))
    return y.reshape(-1, *y.shape[2:])[:batch]


def _winograd(x: jax.Array, kernel: jax.Array, pool: bool) -> jax.Array:
    """A padded 3x3 convolution of HWNC images, with 36 products per 4x4 tile in place of 144.

    The kernel has been transformed.
    """
    height, width, batch, channels = x.shape
    rows, columns, features = -(-height // _TILE), -(-width // _TILE), kernel.shape[-1]
    tiles = _transform_side(x.reshape(1, height, -1))
    tiles = tiles.reshape(_WINDOW, rows, width, -1).swapaxes(1, 2)
    tiles = _transform_side(tiles.reshape(_WINDOW, width, -1))
    y = tiles.reshape(_WINDOW**2, -1, channels) @ kernel
    y = jnp.asarray(_OUTPUT_BY_CORNER if pool else _OUTPUT, x.dtype) @ y.reshape(_WINDOW**2, -1)
    y, side = (_max_of_corners(y.reshape(4, -1)), _TILE // 2) if pool else (y, _TILE)
    y = y.reshape(side, side, columns, rows, batch, features).transpose(3, 0, 2, 1, 4, 5)
    y = y.reshape(rows * side, columns * side, batch, features)
    return y[: height * side // _TILE, : width * side // _TILE]


def _transform_side(x: jax.Array) -> jax.Array:
    """The input transform along the middle axis: [a, side, b] to [a, window, tiles * b]."""
    length = x.shape[1]
    if length <= _SHORT_SIDE:
        matrix = _banded_transform(length)
    else:
        x = jnp.pad(x, [(0, 0), (1, 1 + -length % _TILE), (0, 0)])
        matrix, x = _INPUT, _windows(x, _WINDOW, _TILE, 1, 1).reshape(len(x), _WINDOW, -1)
    # With a matrix for each of `a`, XLA has no need to transpose x.
    matrices = jnp.broadcast_to(jnp.asarray(matrix, x.dtype), (len(x), *matrix.shape))
    return (matrices @ x).reshape(len(x), _WINDOW, -1)


def _banded_transform(length: int) -> np.ndarray:
    """One matrix that pads a side, cuts it into windows and transforms each of those."""
    tiles = -(-length // _TILE)
    matrix = np.zeros((_WINDOW, tiles, tiles * _TILE + 2))
    for tile in range(tiles):
        matrix[:, tile, tile * _TILE : tile * _TILE + _WINDOW] = _INPUT
    return matrix[:, :, 1 : length + 1].reshape(-1, length)
