"""Co-teaching (Han et al., 2018)."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp

from robust_clip._src.fields import Flag, Part
from robust_clip._src.loss_choices import CROSS_ENTROPY
from robust_clip.methods._protocol import Batch, Setup

_RISE_EPOCHS = 10


@dataclasses.dataclass(frozen=True)
class CoTeaching:
    """Each of two networks trains on the share 1 - r of the batch that the other finds easiest.

    r rises from 0 to `forget_rate`, the noise rate that is assumed, over ten epochs. `apply` takes
    logits of shape [examples, 2, classes], and the mean of its losses is the sum of both networks'.

    >>> method = rc.methods.CoTeaching(forget_rate=0.5)
    >>> logits = jnp.array([[[2.0, 0.0]] * 2, [[0.0, 2.0]] * 2])
    >>> batch = rc.methods.Batch(labels=jnp.array([0, 0]), rows=jnp.arange(2), step=10)
    >>> losses, _ = method.apply(logits, batch, method.init(rc.methods.Setup(2, 2, 1, 20)))
    >>> (losses > 0).tolist()
    [True, False]
    """

    forget_rate: Annotated[
        Part,
        Flag(
            "The share of each batch left out; by default --noise_rate, or 0.2 if that is 0.",
            default_from=lambda settings: min(settings["noise_rate"], 0.9) or 0.2,
        ),
    ]
    loss: Callable[[jax.Array, jax.Array], jax.Array] = CROSS_ENTROPY
    networks: ClassVar[int] = 2

    def init(self, setup: Setup) -> jax.Array:
        return jnp.int32(setup.steps_per_epoch)

    def apply(
        self, logits: jax.Array, batch: Batch, state: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        mask = jnp.broadcast_to(batch.mask, batch.labels.shape)
        losses = jnp.stack([self.loss(logits[:, i], batch.labels) for i in range(2)], 1)
        forgotten = self.forget_rate * jnp.minimum(batch.step // state / _RISE_EPOCHS, 1)
        kept = jnp.maximum(jnp.floor((1 - forgotten) * mask.sum() + 1e-3), 1)
        ranks = (
            jnp.where(mask[:, None], jax.lax.stop_gradient(losses), jnp.inf).argsort(0).argsort(0)
        )
        return jnp.where(ranks[:, ::-1] < kept, losses, 0).sum(1) * mask.sum() / kept, state
