"""A classifier as a row of parts, of which any stretch can be run alone."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from robust_clip.models.pretrained.block import ACTIVATIONS, Block, Design, normalize
from robust_clip.models.pretrained.dropout import dropout, fold_in, seeds_of
from robust_clip.models.pretrained.embeddings import PADDING, Patches, Tokens

# The contents of a config.json.
Config = Mapping[str, Any]
HEAD = "head"
_FRESH = nn.initializers.normal(0.02)  # As transformers starts a head.


class Head(nn.Module):
    """One logit for each class, from a pooled vector.

    Attributes:
      activation: That of a hidden layer as wide as the input, or None for no such layer.
      input_dropout: The dropout rate before the hidden layer.
      dropout: The rate before the output layer.
    """

    classes: int
    activation: str | None = None
    input_dropout: float = 0.0
    dropout: float = 0.0

    @nn.compact
    def __call__(self, x: jax.Array, seeds: jax.Array | None) -> jax.Array:
        if self.activation:
            x = dropout(x, self.input_dropout, seeds, 0)
            x = nn.Dense(x.shape[-1], kernel_init=_FRESH, dtype=x.dtype, name="hidden")(x)
            x = ACTIVATIONS[self.activation](x)
        x = dropout(x, self.dropout, seeds, 1)
        return nn.Dense(self.classes, kernel_init=_FRESH, dtype=jnp.float32, name="output")(x)


class Transformer(nn.Module):
    """The parts `embeddings`, `layer0` and on, `pooling` and `head`, in that order.

    It takes token ids filled up with `PADDING`, or standardised images. Between two parts, an
    example is one array of its tokens' states, in which padding is a row of zeros.

    Attributes:
      design: That of every layer.
      depth: How many layers there are.
      pools_mean: Whether the head reads the mean of the other tokens beside the first token.
      window: If given, the head reads every token and nothing is pooled. A longer input is then
        windows of this length, end to end, which the caller must run one by one.
      start: The index of the first part to run. Only the parts that run need parameters.
      stop: The index after the last, as in a slice.
      dtype: What it computes in.
    """

    embeddings: Tokens | Patches
    design: Design
    depth: int
    head: Head
    pools_mean: bool = False
    window: int | None = None
    start: int = 0
    stop: int | None = None
    dtype: str = "float32"

    @property
    def reads_text(self) -> bool:
        return isinstance(self.embeddings, Tokens)

    @property
    def parts(self) -> list[str]:
        layers = [f"layer{index}" for index in range(self.depth)]
        return ["embeddings", *layers, "pooling", HEAD][self.start : self.stop]

    @nn.compact
    def __call__(self, x: jax.Array, keys: jax.Array | None = None) -> jax.Array:
        present, parts, seeds = self._present(x), self.parts, seeds_of(keys)
        for index, part in enumerate(parts, self.start):
            own = fold_in(seeds, index)
            if part == "embeddings":
                x = self.embeddings(x if self.reads_text else x.astype(self.dtype), own)
                present = present if self.reads_text else self._present(x)
            elif part == "pooling":
                x = x if self.window else Pooling(self.design, self.pools_mean, name=part)(x)
            elif part == HEAD:
                x = self.head(x.astype(self.dtype), own)
            else:
                reads_all = self.pools_mean or self.window
                first_only = index == self.depth and "pooling" in parts and not reads_all
                block = Block(self.design, first_only, name=part)
                x = block(x.astype(self.dtype), present, own)
        return jnp.where(present[..., None], x, 0) if x.ndim == 3 else x

    def _present(self, x: jax.Array) -> jax.Array:
        """Which tokens are not padding."""
        if not self.reads_text:
            return jnp.ones(x.shape[:2], bool)
        return x != PADDING if self.start == 0 else (x != 0).any(-1)


class Pooling(nn.Module):
    """One vector for each example: its first token's state, and perhaps the mean of the rest."""

    design: Design
    with_mean: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        if self.design.norm_first:
            x = normalize(x, self.design.epsilon, "norm")
        return jnp.concatenate([x[:, 0], x[:, 1:].mean(1)], -1) if self.with_mean else x[:, 0]


@dataclasses.dataclass(frozen=True)
class Family:
    """How transformers stores one architecture.

    Attributes:
      build: A config.json and a number of classes, to the classifier. It raises ValueError for a
        variant that it does not compute.
      classifier: The name of transformers' class for that classifier.
      body: What a classifier's file puts before the names of the weights below its head.
      layers: The name of the list of layers, within the body.
      layer_names: Their name for each of our modules or parameters within a layer.
      names: The same for the others, in full.
      resizes_positions: Whether transformers takes pictures of any size without being asked.
      word_dropout: The keys of config.json that may give the dropout rate before a head that reads
        every token. The first that has a value does.
    """

    build: Callable[[Config, int], Transformer]
    classifier: str
    body: str
    layers: str
    layer_names: Mapping[str, str]
    names: Mapping[str, str]
    resizes_positions: bool = False
    word_dropout: tuple[str, ...] = ("classifier_dropout", "hidden_dropout_prob")

    def of_words(self) -> "Family":
        """How transformers stores the same body under a head that reads every token."""
        classifier = self.classifier.replace("Sequence", "Token")
        names = {**self.names, "head.output": "classifier"}
        return dataclasses.replace(self, classifier=classifier, names=names)

    def name_of(self, path: tuple[str, ...]) -> str:
        """What a classifier's file calls the parameter that we keep at this path."""
        names, before = self.names, ""
        if path[0].startswith("layer"):
            names, before = self.layer_names, f"{self.body}.{self.layers}.{path[0][5:]}."
            path = path[1:]
        if (whole := ".".join(path)) in names:
            return before + names[whole]
        return f"{before}{names['.'.join(path[:-1])]}.{'bias' if path[-1] == 'bias' else 'weight'}"
