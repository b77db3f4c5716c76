"""Sparse over-parameterisation (Liu et al., 2022)."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from robust_clip._src import blocks
from robust_clip._src.fields import Flag, Positive
from robust_clip._src.numerics import widen
from robust_clip._src.randomness import stream
from robust_clip.methods._protocol import Batch, Setup
from robust_clip.methods._rows import at_labels, read_rows

_START, _FLOOR = 1e-8, 1e-4
State = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class SOP:
    """Lets each example's own variables, u and v, absorb the error in its label.

    With y the one-hot label, U = u^2 y and V = v^2 (1 - y), both cut at 1, and q = p + U - V,
    normalised, the loss is -log q_label + |onehot(argmax p) + U - V - y|^2. V learns from the
    second term alone. Both take plain steps on the batch's mean loss, at the authors' rates.

    >>> method = rc.methods.SOP()
    >>> batch = rc.methods.Batch(labels=jnp.array([0]), rows=jnp.array([0]), step=0)
    >>> state = method.init(rc.methods.Setup(1, 2, steps_per_epoch=1, steps=1))
    >>> losses, state = method.apply(jnp.zeros((1, 2)), batch, state)
    >>> print(f"{losses[0]:.4f}")  # At the start it is cross-entropy.
    0.6931
    """

    u_rate: Annotated[Positive, Flag("The learning rate of each example's u.", "sop_u_rate")] = 1.0
    v_rate: Annotated[Positive, Flag("The learning rate of each example's v.", "sop_v_rate")] = 10.0
    init_is_fresh: ClassVar[bool] = True

    def init(self, setup: Setup) -> State:
        random = stream(setup.seed, "sop")

        def draw(rows: int, columns: int) -> np.ndarray:
            return (_START * random.randn(rows, columns)).astype(np.float32)

        u = jnp.asarray(draw(setup.num_examples, 1))
        return {"u": u, "v": _drawn(draw, setup.num_examples, setup.num_classes)}

    def apply(self, logits: jax.Array, batch: Batch, state: State) -> tuple[jax.Array, State]:
        p = jax.nn.softmax(widen(logits))
        y, predicted = (jax.nn.one_hot(c, p.shape[-1]) for c in (batch.labels, p.argmax(-1)))
        mask = jnp.broadcast_to(batch.mask, batch.labels.shape)

        def losses(own: State, p: jax.Array) -> jax.Array:
            up = jnp.minimum(own["u"] ** 2 * y, 1)
            down = jnp.minimum(own["v"] ** 2 * (1 - y), 1)
            q = jnp.maximum(p + up - jax.lax.stop_gradient(down), _FLOOR)
            q = jnp.maximum(q / q.sum(-1, keepdims=True), _FLOOR)
            return jnp.square(predicted + up - down - y).sum(-1) - at_labels(
                jnp.log(q), batch.labels
            )

        def mean(own: State) -> jax.Array:
            values = losses(own, jax.lax.stop_gradient(p))
            return jnp.where(mask, values, 0).sum() / jnp.maximum(mask.sum(), 1)

        own = {name: read_rows(array, batch) for name, array in state.items()}
        grads, rates = jax.grad(mean)(own), {"u": self.u_rate, "v": self.v_rate}
        # A step that is not finite, as from an infinite logit, would spoil its row for good.
        is_sound = jnp.isfinite(grads["u"] + grads["v"]).all(1, keepdims=True)
        steps = {name: jnp.where(is_sound, -rates[name] * grads[name], 0) for name in own}
        return losses(own, p), {name: state[name].at[batch.rows].add(steps[name]) for name in own}


def _drawn(draw: Callable[[int, int], np.ndarray], rows: int, columns: int) -> jax.Array:
    """`draw(rows, columns)`. A large array is filled in place, and not at all by `eval_shape`."""
    if 4 * rows * columns < blocks.LARGE_BYTES:
        return jnp.asarray(draw(rows, columns))
    size = blocks.rows_per_block(4 * columns)
    shape = jax.ShapeDtypeStruct((size, columns), jnp.float32)

    def fill(index: jax.Array, whole: jax.Array) -> jax.Array:
        block = io_callback(functools.partial(draw, size, columns), shape, ordered=True)
        return whole.at[index * size + jnp.arange(size)].set(block, mode="drop")

    def make() -> jax.Array:
        return jax.lax.fori_loop(0, -(-rows // size), fill, jnp.zeros((rows, columns), jnp.float32))

    return jax.jit(make)()
