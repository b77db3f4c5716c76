"""CL-clipping that sets its own tau, from the probabilities that the model gives to the labels."""

from __future__ import annotations

import math
import numbers
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from robust_clip._clipping import clip_base_slopes, link_of

if TYPE_CHECKING:
    import optax

# An average with rate k / step has the same shape on any time scale, and lags 1 / k in log step.
# So the rule needs no horizon, and a slower optimiser is given longer.
_RECENT, _EARLIER = 10, 3
# Unchecked, tau falls all the way while the step count grows by exp(1 / _SPEED).
_SPEED, _FIRST_STEPS = 3.0, 20
# Rising is slower than falling, because memorising looks like progress too.
_MOST_RISE = 1 / 3
# Below this mean doubt in the labels, they are taken to be nearly clean and tau is let go.
_CLEAN_DOUBT = 0.22


class AutoClipState(NamedTuple):
    """The state of `auto_cl_clip`. Below, p is the probability that the model gives to a label.

    Attributes:
      step: How many updates have been made.
      clipped: The weighted share of examples that the last update clipped.
      tau: The threshold that the last update used in eq. 9.
      descent: How far tau has been lowered, from 0 to 1.
      recent: The mean of p over about the last tenth of the steps.
      earlier: The same over about the last third.
      recent_square: The recent mean of p squared.

    >>> float(rc.auto_cl_clip(num_classes=10).init(None).tau)
    16.0
    """

    step: jax.Array
    clipped: jax.Array
    tau: jax.Array
    descent: jax.Array
    recent: jax.Array
    earlier: jax.Array
    recent_square: jax.Array


def auto_cl_clip(num_classes: int) -> optax.GradientTransformationExtraArgs:
    """`cl_clip` (eq. 9) with nothing to tune: no tau, noise rate, clean labels or run length.

    Tau starts high enough to clip almost nothing. It falls towards 1 when the model's belief in
    the labels stops growing quickly, which under noise is before it starts to memorise them. If
    the model comes to believe nearly all of them, tau is released. docs/auto.md has the rule.

    It must be the first stage of a chain, fed by `value_and_factored_grad` with a `Composite`
    loss. Given an `axis_name` there, every device keeps the same state.

    Args:
      num_classes: How many classes the labels range over; 2 for `binary_margin`.

    >>> tx = optax.chain(rc.auto_cl_clip(num_classes=3), optax.adam(1e-3))
    >>> z, y = jnp.zeros((4, 3)), jnp.array([0, 1, 2, 1])
    >>> grad_fn = rc.value_and_factored_grad(lambda z: rc.margin(z, y), rc.losses.cross_entropy())
    >>> updates, state = tx.update(grad_fn(z)[1], tx.init(z))
    >>> print(f"{state[0].tau:.1f}")
    2.1
    """
    import optax  # noqa: PLC0415 - it brings in absl's flags, which `import robust_clip` must not.

    if not isinstance(num_classes, numbers.Integral) or num_classes < 2:
        raise ValueError(
            f"num_classes must be a whole number of 2 or more, got {num_classes!r}. Under "
            "optax.inject_hyperparams, name it in static_args."
        )
    chance, highest = 1 / int(num_classes), starting_tau(int(num_classes))

    def init(params: Any) -> AutoClipState:
        start = (0, highest, 0, chance, chance, chance**2)
        return AutoClipState(jnp.zeros((), jnp.int32), *(jnp.array(x, jnp.float32) for x in start))

    def update(
        updates: Any, state: Any, params: Any = None, **extra: Any
    ) -> tuple[Any, AutoClipState]:
        p = jnp.exp(link_of(updates, "auto_cl_clip")(updates._margins))
        means = jax.vmap(updates._mean)(jnp.stack([jnp.ones_like(p), p, p * p]))
        weight, mean, square = jax.lax.stop_gradient(means).astype(jnp.float32)
        observed = _observe(state, mean, square, chance, highest)
        # One batch that is all padding, or NaN, must not spoil the rest of the run.
        usable = (weight > 0) & jnp.isfinite(square)
        state = jax.tree.map(lambda new, old: jnp.where(usable, new, old), observed, state)
        updates, clipped = clip_base_slopes(updates, state.tau)
        step = optax.safe_increment(state.step)
        return updates, state._replace(step=step, clipped=clipped.astype(jnp.float32))

    return optax.GradientTransformationExtraArgs(init, update)


def starting_tau(num_classes: int) -> float:
    """About 2K, where a label at chance is not clipped. Few classes do not stall, so it is less."""
    return max(1.0, 2.0 * num_classes - 4)


def _observe(
    state: AutoClipState, mean: jax.Array, square: jax.Array, chance: float, highest: float
) -> AutoClipState:
    step = state.step.astype(jnp.float32)

    def average(old: jax.Array, new: jax.Array, rate: int) -> jax.Array:
        return old + (new - old) * rate / (step + rate)

    def log_odds(belief: jax.Array) -> jax.Array:
        # The offsets keep this finite, and still, at chance and at certainty.
        return jnp.log(jnp.maximum(belief - chance, 0) + 0.02 * chance) - jnp.log(doubt(belief))

    def doubt(belief: jax.Array) -> jax.Array:
        return jnp.maximum(1 - belief, 1e-6)

    recent, earlier = average(state.recent, mean, _RECENT), average(state.earlier, mean, _EARLIER)
    recent_square = average(state.recent_square, square, _RECENT)
    pace = (log_odds(recent) - log_odds(earlier)) / (1 / _EARLIER - 1 / _RECENT)
    # On clean labels the odds grow about as the step does at first, and more slowly later.
    shortfall = jnp.clip(1 - pace / (1 - recent / 3), -_MOST_RISE, 1)
    descent = jnp.clip(state.descent + _SPEED * shortfall / (step + _FIRST_STEPS), 0, 1)

    lowered = jnp.exp((1 - descent) * math.log(highest))
    # Under a small tau, an unsure model stalls, and one that believes few labels loses classes.
    confidence = recent_square / jnp.maximum(recent, 1e-30)
    unstalled = 0.7 / jnp.minimum(jnp.maximum(confidence, chance), 2 * jnp.maximum(recent, chance))
    released = jnp.minimum((_CLEAN_DOUBT / doubt(recent)) ** 3, 1e6)
    tau = jnp.maximum(jnp.maximum(lowered, unstalled), released)
    return AutoClipState(state.step, state.clipped, tau, descent, recent, earlier, recent_square)
