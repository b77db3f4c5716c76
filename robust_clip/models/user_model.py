"""Runs a user's Flax module, called as `module(x, train=...)`, alike on any number of devices.

Its author need not know of devices. Each `nn.BatchNorm` is given the device axis, and each
`nn.Dropout` draws a mask for each example from that example's own key.
"""

import dataclasses
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

from robust_clip._src.numerics import widen
from robust_clip.models.model import COLLECTIONS, Inputs, Model, Randomness, Tree, Weights


@dataclasses.dataclass(frozen=True, kw_only=True)
class UserModel(Model):
    """A module of the user's.

    Attributes:
      axis_name: The device axis that splits each batch, if any.
      squeeze: Whether to take away a channel axis that a reader added.
    """

    axis_name: str | None = None
    squeeze: bool = False

    # Code may be edited between two calls in a notebook, so no two of these share a compilation.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def variables(self, key: jax.Array, x: Inputs) -> Tree:
        with nn.intercept_methods(_explain_float_ids):
            return self._variables(key, x)

    def _variables(self, key: jax.Array, x: Inputs) -> Tree:
        keys = {"params": key, "dropout": jax.random.fold_in(key, 2)}
        # A layer that only training uses must get its parameters too.
        shapes = jax.eval_shape(lambda: self.module.init(keys, self._input(x), train=True))
        variables = self.module.init(keys, self._input(x), train=False)
        if len(jax.tree.leaves(variables)) == len(jax.tree.leaves(shapes)):
            return variables
        return self.module.init(keys, self._input(x), train=True)

    def init(self, key: jax.Array, x: Inputs) -> Weights:
        variables = self.variables(key, x)
        return {name: variables.get(name, {}) for name in COLLECTIONS}

    def outputs(self, weights: Weights, x: Inputs, random: Randomness | None) -> Tree:
        def intercept(
            call: Callable[..., Tree],
            arguments: Tree,
            keywords: Tree,
            context: nn.module.InterceptorContext,
        ) -> Tree:
            layer = context.module
            if random and context.method_name == "__call__":
                if isinstance(layer, nn.BatchNorm):
                    object.__setattr__(layer, "axis_name", self.axis_name)
                elif isinstance(layer, nn.Dropout):
                    return _drop_by_example(layer, call, random.examples, *arguments, **keywords)
            return call(*arguments, **keywords)

        with nn.intercept_methods(intercept):
            return self.module.apply(
                weights,
                self._input(x),
                train=random is not None,
                rngs={"dropout": random.step} if random else {},
                mutable=["batch_stats"],
            )

    def apply(
        self, weights: Weights, x: Inputs, random: Randomness | None = None
    ) -> tuple[jax.Array, Tree]:
        outputs, changed = self.outputs(weights, x, random)
        statistics = changed.get("batch_stats", {})
        if random and self.axis_name:  # Layers of the user's own may keep statistics too.
            statistics = jax.tree.map(self._agree, statistics)
        return widen(outputs[:, None] if outputs.ndim == 1 else outputs), statistics

    def _agree(self, leaf: jax.Array) -> jax.Array:
        inexact = jnp.issubdtype(leaf.dtype, jnp.inexact)
        return jax.lax.pmean(leaf, self.axis_name) if inexact else leaf

    def _input(self, x: Inputs) -> Inputs:
        def cast(array: jax.Array) -> jax.Array:
            return array.astype(self.dtype) if jnp.issubdtype(array.dtype, jnp.floating) else array

        return jax.tree.map(cast, x[..., 0] if self.squeeze else x)


def _explain_float_ids(
    call: Callable[..., Tree],
    arguments: Tree,
    keywords: Tree,
    context: nn.module.InterceptorContext,
) -> Tree:
    embeds = isinstance(context.module, nn.Embed) and context.method_name == "__call__"
    if embeds and arguments and jnp.issubdtype(jnp.result_type(arguments[0]), jnp.floating):
        raise ValueError("nn.Embed got floats. To pass integer ids as they are, use --scale=none.")
    return call(*arguments, **keywords)


def _drop_by_example(
    layer: nn.Dropout,
    call: Callable[..., jax.Array],
    keys: jax.Array,
    inputs: jax.Array,
    deterministic: bool | None = None,
    rng: jax.Array | None = None,
) -> jax.Array:
    if rng is not None or 0 in layer.broadcast_dims or inputs.shape[:1] != keys.shape:
        return call(inputs, deterministic, rng)
    salt = jax.random.bits(layer.make_rng(layer.rng_collection))

    def drop(x: jax.Array, key: jax.Array) -> jax.Array:
        return call(x[None], deterministic, jax.random.fold_in(key, salt))[0]

    return jax.vmap(drop)(inputs, keys)
