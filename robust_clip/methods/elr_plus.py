"""ELR+ (Liu et al., 2020): early-learning regularisation with two networks, averaging and mixup."""

import dataclasses
from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp

from robust_clip._src.errors import Incompatible
from robust_clip._src.fields import Flag, Positive
from robust_clip._src.numerics import widen
from robust_clip.methods import elr
from robust_clip.methods._protocol import Batch, Net, Setup
from robust_clip.methods._rows import follow

StrongAugment = Annotated[
    bool, Flag("Train on the strong view, as --method=consistent does.", "strong_augment")
]


@dataclasses.dataclass(frozen=True)
class ELRPlus:
    """CE + strength log(1 - t.p) for each of two networks, on examples that are blended in pairs.

    A network's target t is a moving average of what the other network's averaged weights predict.
    Inputs, labels and targets are blended alike. The defaults are the authors' for CIFAR-10. Their
    networks each shuffle the data, where here both see the same batches.

    Attributes:
      strength: Lambda, the regulariser's weight.
      momentum: Beta, the targets' decay for each epoch.
      mixup: Alpha: the shares of a pair are drawn from Beta(alpha, alpha).
      average_decay: Gamma, the averaged weights' decay for each step.
      strong: Whether it trains on strong views and takes targets from plain ones, as `Consistent`
        does. Its authors use the weak view for both.

    >>> rc.methods.ELRPlus().init(rc.methods.Setup(100, 10, steps_per_epoch=1, steps=1)).shape
    (100, 2, 10)
    """

    strength: elr.Strength = 3.0
    momentum: elr.Momentum = 0.7
    mixup: Annotated[Positive, Flag("Pairs blend in Beta(alpha, alpha) shares.", "elr_mixup")] = 1.0
    average_decay: float = 0.997
    strong: StrongAugment = False
    networks: ClassVar[int] = 2
    init_is_fresh: ClassVar[bool] = True

    def init(self, setup: Setup) -> jax.Array:
        return jnp.zeros((setup.num_examples, self.networks, setup.num_classes), "float32")

    def objective(self, net: Net, batch: Batch, state: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = batch.view("strong" if self.strong else "weak")
        if not all(jnp.issubdtype(leaf.dtype, jnp.inexact) for leaf in jax.tree.leaves(x)):
            raise Incompatible(
                "--method=elr_plus blends its inputs, and whole numbers such as token ids cannot "
                "be blended. Use --method=elr or --method=consistent."
            )
        others = net.average(batch.view("plain") if self.strong else x)[:, ::-1]
        targets, state = follow(state, batch, jax.nn.softmax(widen(others)), self.momentum)
        assert batch.key is not None
        draw = jax.random.beta(batch.key, self.mixup, self.mixup)

        def blend(values: jax.Array) -> jax.Array:
            """The rows are shuffled, so the next in the batch is a random one."""
            share = jnp.minimum(draw, 1 - draw).astype(values.dtype)
            return values + share * (jnp.roll(values, -1, 0) - values)

        log_softmax = jax.nn.log_softmax(widen(net(jax.tree.map(blend, x))))
        labels = blend(jax.nn.one_hot(batch.labels, log_softmax.shape[-1]))[:, None]
        p = jnp.clip(jnp.exp(log_softmax), elr.FLOOR, 1 - elr.FLOOR)
        agreement = jnp.log1p(-(blend(targets) * p).sum(-1))
        return (self.strength * agreement - (labels * log_softmax).sum(-1)).sum(1), state
