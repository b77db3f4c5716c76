"""The automatic tau by class: each label is judged against the others of its own class.

Clipping weighs an example by the probability p of its label. A rare or slow class has a small p
throughout, so under one tau all its examples are muted together and it never recovers.
"""

import dataclasses
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp

from robust_clip._src import tau_descent
from robust_clip._src.margins import is_class
from robust_clip._src.numerics import AxisName, Number, divide_or_zero, total


class ClassClipState(NamedTuple):
    """The state of the automatic tau by class. Below, p is the model's probability of a label.

    Attributes:
      step: How many updates have been made.
      clipped: The weighted share of examples that the last update clipped.
      tau: The threshold in eq. 9 of a class that the model is typically sure of.
      descent: Not used. It, `earlier` and `ease` are here so that stored states still load.
      recent: The recent mean of p.
      earlier: Not used.
      recent_square: The recent mean of p squared.
      ease: Not used.
      class_sum: For each class, a fading sum of p over the recent examples with that label.
      class_square: The same sum of p squared.

    >>> rc.auto_cross_entropy(num_classes=10).init().class_sum.shape
    (10,)
    """

    step: jax.Array
    clipped: jax.Array
    tau: jax.Array
    descent: jax.Array
    recent: jax.Array
    earlier: jax.Array
    recent_square: jax.Array
    ease: jax.Array
    class_sum: jax.Array
    class_square: jax.Array


class Rule(Protocol):
    """What a clip needs of a `TauRule`. Stored runs bring an older rule of their own."""

    def observe(
        self,
        state: ClassClipState,
        log_p: jax.Array,
        classes: jax.Array,
        weights: jax.Array,
        axis_name: AxisName = None,
    ) -> ClassClipState: ...

    def caps(self, state: ClassClipState, log_p: jax.Array, classes: jax.Array) -> jax.Array: ...


@dataclasses.dataclass(frozen=True)
class TauRule:
    """How the automatic tau weighs a label: eq. 9 of Menon et al., with a tau for each class.

    Class k has tau_k = E[p] / E[p^2] over the recent examples labelled k. That is the inverse of
    how sure the model is of the labels that it believes. With r = tau_k p, eq. 9 multiplies
    cross-entropy's gradient by min(1, r). `TauRule.plain()` is exactly that. The default is

        min(1, r^f + tether * depth / (depth + r)),  with f = steepness * (1 - b^2).

    The belief b is the recent mean of p, on a scale from 0 for guessing to 1 for certainty.

    Attributes:
      window: "Recent" is about the last 1 / window of the steps so far. Such an average has the
        same shape in a run of any length, so the rule needs no horizon.
      steepness: The power f on very noisy labels. Under eq. 9's power of 1, a network that
        memorises creeps up on the wrong ones, and much above 2 its first guesses are locked in. As
        clean labels are fitted, f falls to cross-entropy's 0. None keeps it at 1.
      tether: The weight with which a label pulls again when it is far below its knee. That cannot
        get it believed, but it stops the logits growing until hard examples are out of reach.
      depth: The r below which the tether holds. It must lie well under that of a rejected label.

    >>> plain = rc.auto_cross_entropy(num_classes=3, rule=rc.TauRule.plain())
    >>> losses, state = plain.apply(jnp.zeros((2, 3)), jnp.array([0, 2]), plain.init())
    >>> print(f"{state.tau:.1f}")
    3.0
    """

    window: float = 10.0
    steepness: Number | None = 2.0
    tether: float = 0.03
    depth: float = 1e-6

    @staticmethod
    def plain(window: float = 10.0) -> "TauRule":
        """Eq. 9 as it stands, so that every step follows one of the paper's bounded losses."""
        return TauRule(window, steepness=None, tether=0.0)

    def rate(self, count: Number) -> Number:
        """How far a recent mean moves towards a new value, after `count` earlier ones."""
        return self.window / (count + self.window)

    def observe(
        self,
        state: ClassClipState,
        log_p: jax.Array,
        classes: jax.Array,
        weights: jax.Array,
        axis_name: AxisName = None,
        counted: jax.Array | bool = True,
    ) -> ClassClipState:
        """Takes in one batch. An example that is NaN, or of no class, is left out.

        Only the examples that are `counted` add to the belief.
        """
        size = len(state.class_sum)
        p = jnp.exp(jax.lax.stop_gradient(log_p)).astype(jnp.float32)
        usable = is_class(classes, size) & ~jnp.isnan(p)
        p, weights = jnp.where(usable, p, 0), jnp.where(usable, weights, 0).astype(jnp.float32)
        powers = jnp.stack([weights, weights * p, weights * p * p], -1).reshape(-1, 3)
        overall = jnp.where((usable & counted).reshape(-1, 1), powers, 0).sum(0)
        by_class = jax.ops.segment_sum(powers, jnp.where(usable, classes, 0).ravel(), size)
        overall, by_class = total((overall, by_class), axis_name)

        rate = jnp.float32(self.rate(state.step.astype(jnp.float32)))
        before = jnp.stack([state.recent, state.recent_square])
        moved = before + rate * (divide_or_zero(overall[1:], overall[0]) - before)
        recent, recent_square = jnp.where(overall[0] > 0, moved, before)
        return state._replace(
            step=state.step + (state.step < jnp.iinfo(jnp.int32).max),
            tau=jnp.where(recent_square > 0, divide_or_zero(recent, recent_square), state.tau),
            recent=recent,
            recent_square=recent_square,
            # The batch at hand counts, so the only recent example of its class is never clipped.
            class_sum=(1 - rate) * state.class_sum + by_class[:, 1],
            class_square=(1 - rate) * state.class_square + by_class[:, 2],
        )

    def caps(
        self,
        state: ClassClipState,
        log_p: jax.Array,
        classes: jax.Array,
        scale: Number = 1.0,
    ) -> jax.Array:
        """The most that each example may pull, where cross-entropy's pull is 1.

        `scale` multiplies the power.
        """
        own_sum, own_square = (
            sums.at[classes].get(mode="fill", fill_value=0)
            for sums in (state.class_sum, state.class_square)
        )
        log_r = jax.lax.stop_gradient(log_p) + jnp.log(own_sum) - jnp.log(own_square)
        # A class too unlikely to measure is not clipped. The limits only keep the power finite.
        log_r = jnp.where(own_square > 0, log_r.clip(-1e30, 20), 20)
        chance = 1 / len(state.class_sum)
        belief = jnp.clip((state.recent - chance) / (1 - chance), 0, 1)
        power = 1 if self.steepness is None else self.steepness * (1 - belief**2)
        return jnp.exp(scale * power * log_r) + self.tether * jax.nn.sigmoid(
            jnp.log(self.depth) - log_r
        )


DEFAULT_RULE = TauRule()


def start(num_classes: int, pooled: tau_descent.AutoClipState | None = None) -> ClassClipState:
    """The state before the first step, or that which goes on from a pooled one."""
    shapes = (), num_classes, num_classes
    return ClassClipState(
        *(pooled or tau_descent.start(num_classes)),
        *(jnp.zeros(shape, "float32") for shape in shapes),
    )
