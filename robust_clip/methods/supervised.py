"""Training on the given labels as they are."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp

from robust_clip._src.fields import Flag, Part
from robust_clip._src.loss_choices import CROSS_ENTROPY, MarginLoss
from robust_clip._src.margins import binary_margin, class_margins, margin
from robust_clip._src.numerics import Elementwise
from robust_clip.methods._protocol import Batch, Setup, State


@dataclasses.dataclass(frozen=True)
class Supervised:
    """Each example's loss on its label: the risk of Menon et al., section 2. It keeps no state.

    Attributes:
      loss: (logits, labels) to one loss per example; by default, cross-entropy.
      label_smoothing: The share of each label that is spread evenly over all classes. The loss is
        then the expected one, sum_k t_k loss(logits, k).

    >>> batch = rc.methods.Batch(labels=jnp.array([0]), rows=jnp.array([0]), step=0)
    >>> print(f"{rc.methods.Supervised().apply(jnp.zeros((1, 2)), batch, ())[0][0]:.4f}")
    0.6931
    """

    loss: Callable[[jax.Array, jax.Array], jax.Array] = CROSS_ENTROPY
    label_smoothing: Annotated[
        Part, Flag("Share of each label spread evenly over all classes.")
    ] = 0.0
    gives_margins: ClassVar[bool] = True

    def init(self, setup: Setup) -> State:
        return ()

    def apply(self, logits: jax.Array, batch: Batch, state: State) -> tuple[jax.Array, State]:
        if not self.label_smoothing:
            return self.loss(logits, batch.labels), state
        targets = jax.nn.one_hot(batch.labels, logits.shape[-1])
        targets += self.label_smoothing * (1 / logits.shape[-1] - targets)
        return (targets * self.slope_loss(self.terms(logits, None))).sum(-1), state

    def terms(self, logits: jax.Array, labels: jax.Array | None) -> jax.Array:
        """What `slope_loss` takes, for these labels or else for every class.

        They are margins, unless the loss is one of the logits. Then they are its values.
        """
        if not isinstance(self.loss, MarginLoss):
            if labels is not None:
                return self.loss(logits, labels)
            every = jnp.broadcast_to(jnp.arange(logits.shape[-1]), logits.shape)
            return jax.vmap(self.loss, (None, -1), -1)(logits, every)
        if labels is None:
            return class_margins(logits)
        if logits.shape[-1] == 2:  # The same value, without an exponential.
            return binary_margin(logits[..., 1] - logits[..., 0], labels)
        return margin(logits, labels)

    @property
    def slope_loss(self) -> Elementwise:
        """The elementwise loss whose slope a clip sees. Terms that are losses pass through."""
        return self.loss.of_margin if isinstance(self.loss, MarginLoss) else lambda losses: losses
