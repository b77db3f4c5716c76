"""Early-learning regularisation (Liu et al., 2020)."""

import dataclasses
from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp

from robust_clip._src.fields import Flag, NonNegative, Part
from robust_clip._src.numerics import widen
from robust_clip.methods._protocol import Batch, Setup
from robust_clip.methods._rows import at_labels, follow

# Its authors keep p this far from 0 and 1, so that the regulariser stays finite.
FLOOR = 1e-4
Strength = Annotated[NonNegative, Flag("Lambda, the regulariser's weight.", "elr_strength")]
Momentum = Annotated[Part, Flag("Beta, the targets' decay per epoch.", "elr_momentum")]


@dataclasses.dataclass(frozen=True)
class ELR:
    """CE + strength log(1 - t.p), where t is a moving average of the example's own softmax p.

    The second term holds the model to what it predicted early, before it began to memorise. The
    defaults are the authors' for CIFAR-10. The state is t, which starts at 0.

    >>> method = rc.methods.ELR()
    >>> batch = rc.methods.Batch(labels=jnp.array([0]), rows=jnp.array([0]), step=0)
    >>> state = method.init(rc.methods.Setup(1, 2, steps_per_epoch=1, steps=1))
    >>> losses, state = method.apply(jnp.zeros((1, 2)), batch, state)
    >>> print(f"{losses[0]:.4f}")  # log 2 + 3 log(1 - 0.15)
    0.2056
    """

    strength: Strength = 3.0
    momentum: Momentum = 0.7
    init_is_fresh: ClassVar[bool] = True

    def init(self, setup: Setup) -> jax.Array:
        return jnp.zeros((setup.num_examples, setup.num_classes), "float32")

    def apply(
        self, logits: jax.Array, batch: Batch, state: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        log_softmax = jax.nn.log_softmax(widen(logits))
        p = jnp.clip(jnp.exp(log_softmax), FLOOR, 1 - FLOOR)
        targets, state = follow(state, batch, p / p.sum(-1, keepdims=True), self.momentum)
        agreement = jnp.log1p(-(targets * p).sum(-1))
        return self.strength * agreement - at_labels(log_softmax, batch.labels), state
