"""Each training row's running average of its predicted probabilities, in a fixed size.

With few classes a row keeps them all. With more than `SLOTS` it keeps those that the model has
favoured, since a float for each of 1,000 classes would not fit beside millions of rows.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from robust_clip._src.numerics import Number
from robust_clip.methods._protocol import Batch, Setup
from robust_clip.methods._rows import read_rows, write_rows

# With its class, a slot takes 8 bytes: 0.3 GB at WebVision's 2.4 million rows.
SLOTS = 16


class Beliefs(NamedTuple):
    """For some rows, or all of them.

    Attributes:
      shares: [rows, slots], the averaged probabilities.
      classes: The class in each slot; or None if slot k is class k. Slot 0 is then the label's,
        or class 0's in a row that has no label.
    """

    shares: jax.Array
    classes: jax.Array | None

    def of_slots(self, values: jax.Array) -> jax.Array:
        """From [rows, classes], the values of the classes that these rows keep."""
        return values if self.classes is None else jnp.take_along_axis(values, self.classes, 1)

    def sharpened(self, prior: jax.Array | None = None) -> jax.Array:
        """The shares, times any weight for each class, squared and normalised."""
        shares = self.shares
        if prior is not None:
            shares *= prior if self.classes is None else prior[self.classes]
        squares = jnp.square(shares)
        return squares / jnp.maximum(squares.sum(1, keepdims=True), jnp.finfo(jnp.float32).tiny)

    def cross_entropy(self, targets: jax.Array, log_softmax: jax.Array) -> jax.Array:
        """For targets with a share for each slot. A class that is masked out adds nothing."""
        kept = self.of_slots(log_softmax)
        return -(targets * jnp.where(jnp.isneginf(kept), 0, kept)).sum(1)


def start(setup: Setup) -> Beliefs:
    shape = setup.num_examples, min(setup.num_classes, SLOTS)
    classes = jnp.zeros(shape, jnp.int32) if setup.num_classes > SLOTS else None
    return Beliefs(jnp.zeros(shape, jnp.float32), classes)


def in_slots(shares: np.ndarray) -> Beliefs:
    """From a share for every class. The label's slot starts empty."""
    if shares.shape[-1] <= SLOTS:
        return Beliefs(jnp.asarray(shares), None)
    largest, classes = jax.lax.top_k(shares, SLOTS - 1)
    room = [(0, 0)] * (shares.ndim - 1) + [(1, 0)]
    return Beliefs(jnp.pad(largest, room), jnp.pad(classes, room))


def read(stored: Beliefs, batch: Batch) -> Beliefs:
    classes = None if stored.classes is None else jnp.asarray(stored.classes)[batch.rows]
    return Beliefs(read_rows(stored.shares, batch), classes)


def moved(own: Beliefs, batch: Batch, log_softmax: jax.Array, rate: Number) -> Beliefs:
    """A batch's beliefs, moved by the share `rate` towards these predictions."""
    log_softmax = jax.lax.stop_gradient(log_softmax)
    is_used: jax.Array | bool = True
    if own.classes is not None:
        own, is_used = _with_room(own, batch.labels.clip(0), log_softmax.argmax(1))
    p = jnp.where(is_used, jnp.exp(own.of_slots(log_softmax)), 0)
    # A row that has overflowed would stay NaN, so it is left as it was.
    is_finite = jnp.isfinite(p).all(1, keepdims=True)
    return own._replace(shares=own.shares + rate * jnp.where(is_finite, p - own.shares, 0))


def write(stored: Beliefs, batch: Batch, own: Beliefs) -> Beliefs:
    return jax.tree.map(lambda whole, part: write_rows(whole, batch, part), stored, own)


def suspects(stored: Beliefs, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the share of its belief that is not in its label, and its likeliest class."""
    shares, labels = np.asarray(stored.shares), np.asarray(labels)
    classes = np.arange(shares.shape[1]) if stored.classes is None else np.asarray(stored.classes)
    classes = np.broadcast_to(classes, shares.shape)
    mass = shares.sum(1, dtype=np.float64)
    elsewhere = shares.sum(1, dtype=np.float64, where=classes != labels[:, None])
    likeliest = classes[np.arange(len(labels)), shares.argmax(1)]
    return elsewhere / np.maximum(mass, 1e-30), np.where(mass > 0, likeliest, labels)


def _with_room(own: Beliefs, labels: jax.Array, favourite: jax.Array) -> tuple[Beliefs, jax.Array]:
    """Gives the favourite class the weakest slot, if it has none. Also says which are in use."""
    assert own.classes is not None
    slots = jnp.arange(SLOTS)
    classes = jnp.where(slots == 0, labels[:, None], own.classes).astype(jnp.int32)
    is_used = (slots == 0) | (own.shares > 0)
    is_new = ~(is_used & (classes == favourite[:, None])).any(1)
    taken = is_new[:, None] & (slots == 1 + own.shares[:, 1:].argmin(1)[:, None])
    classes = jnp.where(taken, favourite[:, None], classes).astype(jnp.int32)
    return Beliefs(jnp.where(taken, 0, own.shares), classes), is_used | taken
