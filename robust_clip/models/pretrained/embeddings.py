"""The first layer of a transformer: token ids or pixels in, a state for each token out."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from robust_clip.models.pretrained.block import dense, normalize
from robust_clip.models.pretrained.dropout import dropout

# The id that fills a text up to its batch's length. No vocabulary has it.
PADDING = -1
# Added to the ids of a pair's second segment, so that one array is all that a model takes. It is
# above any vocabulary, and the sums are exact even in float32.
SECOND_SEGMENT = 2**22
_ZEROS = nn.initializers.zeros


class Tokens(nn.Module):
    """The sum of each token's vector, its position's and its segment's.

    Attributes:
      segments: How many kinds of segment the model knows, or 0. A token is of the first kind
        unless its id has `SECOND_SEGMENT` added.
      skipped_id: RoBERTa numbers positions from after its own padding id, and skips that id.
    """

    vocabulary: int
    positions: int
    segments: int
    width: int
    epsilon: float
    dropout: float
    skipped_id: int | None = None

    @property
    def longest(self) -> int:
        """The most tokens that a text may have."""
        return self.positions if self.skipped_id is None else self.positions - self.skipped_id - 1

    @nn.compact
    def __call__(self, ids: jax.Array, seeds: jax.Array | None) -> jax.Array:
        is_second = ids >= SECOND_SEGMENT
        ids = jnp.where(is_second, ids - SECOND_SEGMENT, ids)
        places = jnp.arange(ids.shape[1])[None]
        if self.skipped_id is not None:
            counted = (ids != self.skipped_id) & (ids != PADDING)
            places = self.skipped_id + jnp.where(counted, counted.cumsum(1), 0)
        x = self.param("words", _ZEROS, (self.vocabulary, self.width))[jnp.maximum(ids, 0)]
        x += self.param("positions", _ZEROS, (self.positions, self.width))[places]
        if self.segments:
            kinds = self.param("segments", _ZEROS, (self.segments, self.width))
            x += jnp.where(is_second[..., None], kinds[min(1, self.segments - 1)], kinds[0])
        return dropout(normalize(x, self.epsilon, "norm"), self.dropout, seeds, 0)


class Patches(nn.Module):
    """A class token, then a token for each square patch (Dosovitskiy et al. 2021, eq. 1).

    Attributes:
      patch: The side of a patch, in pixels.
      grid: How many patches made a side in pretraining. Positions are resized for other sizes.
    """

    patch: int
    grid: int
    width: int
    dropout: float

    @nn.compact
    def __call__(self, images: jax.Array, seeds: jax.Array | None) -> jax.Array:
        count, side = len(images), self.patch
        rows, columns = images.shape[1] // side, images.shape[2] // side
        x = images[:, : rows * side, : columns * side].reshape(count, rows, side, columns, side, 3)
        x = x.transpose(0, 1, 3, 5, 2, 4).reshape(count, rows * columns, -1)
        x = dense(x, self.width, "projection")
        first = self.param("class_token", _ZEROS, (1, 1, self.width))
        x = jnp.concatenate([jnp.broadcast_to(first, (count, 1, self.width)), x], 1)
        positions = self.param("positions", _ZEROS, (1, 1 + self.grid**2, self.width))
        return dropout(x + resize_positions(positions, rows, columns), self.dropout, seeds, 0)


def resize_positions(positions: jax.Array, rows: int, columns: int) -> jax.Array:
    """The [1, tokens, width] vectors of a class token and a square grid, for another grid."""
    side, width = round((positions.shape[1] - 1) ** 0.5), positions.shape[2]
    if (rows, columns) == (side, side):
        return positions
    grid = positions[0, 1:].reshape(side, side, width)
    grid = jnp.einsum("ri,ijd,cj->rcd", _bicubic(side, rows), grid, _bicubic(side, columns))
    return jnp.concatenate([positions[:, :1], grid.reshape(1, -1, width)], 1)


def _bicubic(old: int, new: int) -> np.ndarray:
    """The [new, old] matrix of Keys' cubic convolution with a = -3/4, which PyTorch uses.

    `jax.image.resize` has a = -1/2, and treats the edges differently.
    """
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    far = np.abs(taps - centres[:, None])
    weights = np.where(
        far <= 1, (1.25 * far - 2.25) * far**2 + 1, -0.75 * (far - 1) * (far - 2) ** 2
    )
    picks = np.eye(old)[taps.clip(0, old - 1).astype(int)]
    return np.einsum("nt,nto->no", weights, picks).astype(np.float32)
