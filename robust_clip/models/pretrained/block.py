"""The transformer block that every family shares (Vaswani et al. 2017, section 3)."""

import dataclasses
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

from robust_clip.models.pretrained.dropout import dropout, fold_in

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": lambda x: x * (1 + jax.lax.erf(x * 0.5**0.5)) / 2,  # nn.gelu's erfc is slower.
    "gelu_new": nn.gelu,
    "gelu_pytorch_tanh": nn.gelu,
    "relu": nn.relu,
    "silu": nn.silu,
    "swish": nn.silu,
    "tanh": jnp.tanh,
}


@dataclasses.dataclass(frozen=True)
class Design:
    """The sizes of a block, and the ways in which the families' blocks differ.

    Attributes:
      width: The length of each token's state.
      heads: How many attention heads share that width.
      hidden: The width inside the feed-forward network.
      activation: That network's nonlinearity, from `ACTIVATIONS`.
      epsilon: Added to the variance in each layer norm.
      attention_dropout: The dropout rate of the attention weights.
      attended_dropout: That of the attention's output.
      dropout: That of the feed-forward network's output.
      norm_first: Whether a branch's input is normalised, as in ViT, or the sum, as in BERT.
      layer_scale: Whether a learnt vector multiplies each branch's output.
      gated: Whether half of the hidden units gate the other half.
      attention_bias: Whether queries, keys and values have a bias.
      path_dropout: The chance that an example skips a whole branch (Huang et al. 2016).
    """

    width: int
    heads: int
    hidden: int
    activation: str
    epsilon: float
    attention_dropout: float
    attended_dropout: float
    dropout: float
    norm_first: bool = False
    layer_scale: bool = False
    gated: bool = False
    attention_bias: bool = True
    path_dropout: float = 0.0

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"its activation is {self.activation}")
        if self.width % self.heads:
            raise ValueError(f"{self.heads} heads cannot share a width of {self.width}")


def dense(x: jax.Array, width: int, name: str, bias: bool = True) -> jax.Array:
    """A linear layer on each token."""
    # Pretrained weights replace these, so drawing random ones would be wasted work.
    layer = nn.Dense(width, bias, x.dtype, kernel_init=nn.initializers.zeros, name=name)
    # With the tokens in one matrix, XLA need not transpose them for the kernel's gradient.
    return layer(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], width)


def normalize(x: jax.Array, epsilon: float, name: str) -> jax.Array:
    # The one-pass variance cancels badly on the few huge features that these models have.
    return nn.LayerNorm(epsilon, dtype=x.dtype, use_fast_variance=False, name=name)(x)


class Block(nn.Module):
    """Self-attention, then a feed-forward network, each added to its input.

    Attributes:
      first_only: Whether to compute only the first token's output, which is all that most heads
        read. It saves five sixths of the last block's work.
    """

    design: Design
    first_only: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, present: jax.Array, seeds: jax.Array | None) -> jax.Array:
        """`x` is [examples, tokens, width], and `present` is False for padding."""
        x = self._add("attention", x, lambda x: self._attend(x, present, seeds), fold_in(seeds, 3))
        return self._add("mlp", x, lambda x: self._feed_forward(x, seeds), fold_in(seeds, 4))

    def _add(
        self,
        name: str,
        x: jax.Array,
        branch: Callable[[jax.Array], jax.Array],
        seeds: jax.Array | None,
    ) -> jax.Array:
        design = self.design
        change = branch(normalize(x, design.epsilon, f"{name}_norm") if design.norm_first else x)
        if design.layer_scale:
            scale = self.param(f"{name}_scale", nn.initializers.ones, (design.width,))
            change *= scale.astype(x.dtype)
        if design.path_dropout:
            change *= dropout(jnp.ones((len(x), 1, 1), x.dtype), design.path_dropout, seeds, 0)
        x = x[:, : change.shape[1]] + change
        return x if design.norm_first else normalize(x, design.epsilon, f"{name}_norm")

    def _attend(self, x: jax.Array, present: jax.Array, seeds: jax.Array | None) -> jax.Array:
        design = self.design

        def project(name: str, x: jax.Array) -> jax.Array:
            x = dense(x, design.width, name, design.attention_bias)
            return x.reshape(*x.shape[:2], design.heads, -1)

        query = project("query", x[:, :1] if self.first_only else x)
        scores = jnp.einsum("bqhd,bkhd->bhqk", query * query.shape[-1] ** -0.5, project("key", x))
        scores = jnp.where(present[:, None, None], scores.astype(jnp.float32), -1e30)
        shares = dropout(nn.softmax(scores).astype(x.dtype), design.attention_dropout, seeds, 0)
        mixed = jnp.einsum("bhqk,bkhd->bqhd", shares, project("value", x))
        mixed = mixed.reshape(*mixed.shape[:2], design.width)
        attended = dense(mixed, design.width, "attended")
        return dropout(attended, design.attended_dropout, seeds, 1)

    def _feed_forward(self, x: jax.Array, seeds: jax.Array | None) -> jax.Array:
        design, activation = self.design, ACTIVATIONS[self.design.activation]
        if design.gated:
            gate, x = jnp.split(dense(x, 2 * design.hidden, "expand"), 2, -1)
            x = activation(gate) * x
        else:
            x = activation(dense(x, design.hidden, "expand"))
        x = dense(x, design.width, "contract")
        return dropout(x, design.dropout, seeds, 2)
