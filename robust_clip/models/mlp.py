"""The linear model and the multilayer perceptron."""

from typing import Annotated

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from robust_clip._src.fields import Counts, Flag, Values
from robust_clip.models.layers import dense, dropout
from robust_clip.models.model import Architecture, Dropout, Model, Problem, Tree


class MLP(nn.Module):
    """ReLU layers of the given widths. With none, it is the linear model."""

    outputs: int
    hidden: tuple[int, ...] = ()
    dropout_rate: float = 0.0

    @nn.compact
    def __call__(self, x: jax.Array, keys: jax.Array | None = None) -> jax.Array:
        x = x.reshape(len(x), -1)
        for i, width in enumerate(self.hidden):
            x = nn.relu(dense(width, x.dtype, f"hidden{i}")(x))
            x = dropout(x, self.dropout_rate, keys, i)
        return dense(self.outputs, jnp.float32, "output")(x)


def group_lasso(grads: Tree, params: Tree, strength: ArrayLike) -> Tree:
    """Adds the gradient of the norm of each input's weights, which switches idle inputs off."""
    kernel, first = params["hidden0"]["kernel"], grads["hidden0"]
    pull = strength * kernel * jax.lax.rsqrt(jnp.square(kernel).sum(1, keepdims=True) + 1e-6)
    return grads | {"hidden0": first | {"kernel": first["kernel"] + pull}}


def _linear(problem: Problem) -> Model:
    return Model(MLP(problem.target.outputs))


def _perceptron(
    problem: Problem,
    hidden: Annotated[Counts, Flag("Layer widths, as in 256:256.")] = (256, 256),
    dropout: Dropout = 0.0,
) -> Model:
    return Model(MLP(problem.target.outputs, hidden, dropout))


def _recipe(problem: Problem) -> Values:
    """For balanced error and AUC, the set-up of the tables of Charoenphakdee et al."""
    tables = {"hidden": (500,), "optimizer": "amsgrad", "epochs": 100, "batch_size": 1000}
    return tables if problem.target.balanced else {}


LINEAR = Architecture(_linear, recipe_for=_recipe)
PERCEPTRON = Architecture(_perceptron, recipe_for=_recipe)
