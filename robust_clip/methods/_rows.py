"""What the methods share: reading a batch's labels, and state that has a row for each example."""

import jax
import jax.numpy as jnp
import numpy as np

from robust_clip._src.margins import is_class, margin
from robust_clip._src.tau_rule import ClassClipState, Observed, TauRule
from robust_clip.methods._protocol import Batch


def at_labels(values: jax.Array, labels: jax.Array) -> jax.Array:
    """Each row's value for its label, or NaN if that is not a class."""
    own = jnp.take_along_axis(values, labels[:, None], 1, mode="clip")[:, 0]
    return jnp.where(is_class(labels, values.shape[1]), own, jnp.nan)


def clip_weights(
    rule: TauRule, state: ClassClipState, logits: jax.Array, batch: Batch, counted: jax.Array
) -> tuple[jax.Array, ClassClipState]:
    """Each label's weight under the automatic tau, and the state after the `counted` rows."""
    margins = margin(logits, batch.labels)
    classes = batch.labels if batch.judged_as is None else batch.judged_as
    observed = Observed(margins, jax.nn.log_sigmoid(margins), classes, counted, logits)
    caps, state = rule.weigh(state, observed)
    return caps.clip(max=1), state


def read_rows(stored: jax.Array, batch: Batch) -> jax.Array:
    """The batch's rows of an array that has one for each example.

    A row number that is out of range, and is not padding, is refused. Under `jax.jit` it cannot
    be, so it reads as NaN, and the example's loss shows it.
    """
    size, known = len(stored), jax.tree.leaves((batch.rows, batch.mask))
    if not any(isinstance(value, jax.core.Tracer) for value in known):
        rows = np.asarray(batch.rows)
        if (stray := rows[np.asarray(batch.mask) & ((rows < 0) | (rows >= size))]).size:
            raise ValueError(
                f"Batch.rows has {stray[0]}, but the state was made for num_examples={size}. "
                f"Number the examples from 0 to {size - 1}, and give padding mask=False."
            )
    is_stray = batch.mask & ((batch.rows < 0) | (batch.rows >= size))
    values = jnp.asarray(stored)[batch.rows]
    return jnp.where(is_stray.reshape(-1, *[1] * (values.ndim - 1)), jnp.nan, values)


def write_rows(stored: jax.Array, batch: Batch, values: jax.Array) -> jax.Array:
    """Sets the batch's rows, but for padding and any that is not finite, which would stay so."""
    is_finite = jnp.isfinite(values).reshape(len(values), -1).all(1)
    rows = jnp.where(batch.mask & is_finite, batch.rows, len(stored))
    return jnp.asarray(stored).at[rows].set(values.astype(stored.dtype), mode="drop")


def follow(
    stored: jax.Array, batch: Batch, values: jax.Array, momentum: float
) -> tuple[jax.Array, jax.Array]:
    """Moves the batch's rows of a moving average, with no gradient. Gives them, and the whole."""
    moved = momentum * read_rows(stored, batch) + (1 - momentum) * jax.lax.stop_gradient(values)
    return moved, write_rows(stored, batch, moved)
