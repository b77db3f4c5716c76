"""CL-clipping that sets its own tau, as an optax transformation."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from robust_clip._src import tau_descent, tau_rule
from robust_clip._src.clipping import base_slope_bounds, clip_slopes, link_of
from robust_clip._src.factored import FactoredGrad
from robust_clip._src.margins import is_class
from robust_clip._src.numerics import value_and_slope
from robust_clip._src.tau_descent import AutoClipState
from robust_clip._src.tau_rule import DEFAULT_RULE, ClassClipState, Rule

if TYPE_CHECKING:
    import optax

__all__ = ["AutoClipState", "auto_cl_clip"]


def auto_cl_clip(
    num_classes: int, *, by_class: bool = False, rule: Rule = DEFAULT_RULE
) -> optax.GradientTransformationExtraArgs:
    """`cl_clip` (eq. 9) that sets its own tau, with no noise rate, clean labels or run length.

    It must be the first stage of a chain, fed by `value_and_factored_grad` with a `Composite`
    loss. Give that function `labels=`, and each class gets a tau of its own, by the `rule`. Without
    them all share one, which can lose rare classes: it starts high, and falls when the model's
    belief in the labels stops growing quickly. Given an `axis_name`, every device keeps one state.

    Args:
      num_classes: How many classes the labels range over; 2 for `binary_margin`.
      by_class: Whether the state is a `ClassClipState` from the start. Otherwise it becomes one
        at the first update that has labels, which `lax.scan` and a checkpoint's template forbid.
      rule: A `TauRule`, which holds the constants of the rule by class.

    >>> tx = optax.chain(rc.auto_cl_clip(num_classes=3, by_class=True), optax.adam(1e-3))
    >>> z, y, ce = jnp.zeros((4, 3)), jnp.array([0, 1, 2, 1]), rc.losses.cross_entropy()
    >>> grad_fn = rc.value_and_factored_grad(lambda z: rc.margin(z, y), ce, labels=y)
    >>> updates, state = tx.update(grad_fn(z)[1], tx.init(z))
    >>> print(f"{state[0].tau:.1f}")
    3.0
    """
    import optax  # noqa: PLC0415 - it brings in absl's flags, which `import robust_clip` must not.

    num_classes = tau_descent.check_count(num_classes, "num_classes", 2)

    def init(params: Any) -> Any:
        return tau_rule.start(num_classes) if by_class else tau_descent.start(num_classes)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        link, grown = link_of(updates, "auto_cl_clip"), isinstance(state, ClassClipState)
        if updates._labels is not None:
            state = state if grown else tau_rule.start(num_classes, state)
            return _update_by_class(updates, state, rule)
        if grown:
            raise ValueError(
                "This auto_cl_clip works by class: give value_and_factored_grad labels=."
            )
        p = jnp.exp(link(updates._margins))
        means = jax.vmap(updates._mean)(jnp.stack([jnp.ones_like(p), p, p * p]))
        weight, mean, square = jax.lax.stop_gradient(means).astype(jnp.float32)
        state = tau_descent.advance(state, weight, mean, square, num_classes)
        updates, clipped = clip_slopes(updates, base_slope_bounds(updates, state.tau))
        return updates, state._replace(clipped=clipped.astype(jnp.float32))

    return optax.GradientTransformationExtraArgs(init, update)


def _update_by_class(
    grads: FactoredGrad, state: ClassClipState, rule: Rule
) -> tuple[Any, ClassClipState]:
    _, shares, axis_name = grads._labels
    classes, log_p = _classes(grads, state), link_of(grads, "auto_cl_clip")(grads._margins)
    state = rule.observe(state, log_p, classes, shares, axis_name)
    updates, clipped = clip_slopes(grads, bounds_by_class(grads, state, rule))
    # A bad label's margin is NaN, but its gradient would be 0 and go unnoticed.
    spoilt = grads._mean(jnp.isnan(log_p) | ~is_class(classes, len(state.class_sum))) > 0
    updates = jax.tree.map(lambda leaf: jnp.where(spoilt, jnp.nan, leaf), updates)
    return updates, state._replace(clipped=clipped.astype(jnp.float32))


def bounds_by_class(grads: FactoredGrad, state: ClassClipState, rule: Rule) -> jax.Array:
    """The cap on each margin's slope, once `state` has taken in this batch."""
    log_p, log_slope = value_and_slope(link_of(grads, "auto_cl_clip"), grads._margins)
    return rule.caps(state, log_p, _classes(grads, state)) * log_slope


def _classes(grads: FactoredGrad, state: ClassClipState) -> jax.Array:
    classes = grads._labels[0]
    # `binary_margin` takes -1 for 0.
    return jnp.where(classes == -1, 0, classes) if len(state.class_sum) == 2 else classes
