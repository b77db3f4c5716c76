"""CL-clipping that sets its own tau, as an optax transformation."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from robust_clip._src import tau_rule
from robust_clip._src.clipping import clip_slopes, link_of
from robust_clip._src.factored import FactoredGrad
from robust_clip._src.margins import is_class
from robust_clip._src.numerics import value_and_slope
from robust_clip._src.tau_rule import DEFAULT_RULE, ClassClipState, Observed, TauRule

if TYPE_CHECKING:
    import optax


def auto_cl_clip(
    num_classes: int, *, rule: TauRule = DEFAULT_RULE
) -> optax.GradientTransformationExtraArgs:
    """`cl_clip` (eq. 9) that sets its own tau, with no noise rate, clean labels or run length.

    It must be the first stage of a chain, fed by `value_and_factored_grad` with a `Composite`
    loss. Give that function `labels=`, and each class gets a tau of its own. Without them all
    share one, which suits pairs, but can lose rare classes. Given an `axis_name`, every device
    keeps one state. With more than two classes, `update` needs `logits=`, those from which the
    margins came, to see how sure the model is.

    Args:
      num_classes: How many classes the labels range over; 2 for `binary_margin` and for pairs.
      rule: A `TauRule`, which holds the constants.

    >>> tx = optax.chain(rc.auto_cl_clip(num_classes=3), optax.adam(1e-3))
    >>> z, y, ce = jnp.zeros((4, 3)), jnp.array([0, 1, 2, 1]), rc.losses.cross_entropy()
    >>> grad_fn = rc.value_and_factored_grad(lambda z: rc.margin(z, y), ce, labels=y)
    >>> updates, state = tx.update(grad_fn(z)[1], tx.init(z), logits=z)
    >>> print(f"{state[0].tau:.1f}")
    3.0
    """
    import optax  # noqa: PLC0415 - it brings in absl's flags, which `import robust_clip` must not.

    num_classes = tau_rule.check_count(num_classes, "num_classes", 2)

    def update(
        updates: FactoredGrad, state: ClassClipState, params: object = None, **extra: ArrayLike
    ) -> tuple[optax.Updates, ClassClipState]:
        link, classes = link_of(updates, "auto_cl_clip"), _classes(updates, num_classes)
        logits = None
        if num_classes > 2 and rule.counts_disputes:
            logits = _checked(extra.get("logits"), updates._margins.shape, num_classes)
        observed = Observed(
            updates._margins, link(updates._margins), classes, updates._shares, logits
        )
        # A state from `upgrade_state` may not have known how many classes there are.
        state = state._replace(
            class_sum=jnp.broadcast_to(state.class_sum, num_classes),
            class_square=jnp.broadcast_to(state.class_square, num_classes),
        )
        state = rule.weigh(state, observed, updates._axis_name)[1]
        grads, clipped = clip_slopes(updates, slope_bounds(updates, state))
        # A bad label's margin is NaN, but its gradient would be 0 and go unnoticed.
        spoilt = updates._mean(jnp.isnan(observed.log_p) | ~is_class(classes, num_classes)) > 0
        grads = jax.tree.map(lambda leaf: jnp.where(spoilt, jnp.nan, leaf), grads)
        return grads, state._replace(clipped=clipped.astype(jnp.float32))

    return optax.GradientTransformationExtraArgs(lambda params: tau_rule.start(num_classes), update)


def slope_bounds(grads: FactoredGrad, state: ClassClipState) -> jax.Array:
    """The cap on each margin's slope, once `state` has taken in this batch."""
    log_p, log_slope = value_and_slope(link_of(grads, "auto_cl_clip"), grads._margins)
    return tau_rule.caps(state, log_p, _classes(grads, len(state.class_sum))) * log_slope


def _classes(grads: FactoredGrad, num_classes: int) -> jax.Array:
    if grads._classes is None:
        return jnp.zeros(grads._margins.shape, jnp.int32)
    # `binary_margin` takes -1 for 0.
    return jnp.where((grads._classes == -1) & (num_classes == 2), 0, grads._classes)


def _checked(logits: ArrayLike | None, shape: tuple[int, ...], num_classes: int) -> jax.Array:
    if logits is None:
        raise ValueError(
            "With more than two classes, auto_cl_clip must see how sure the model is: "
            "clip.update(factored, state, params, logits=logits). A chain passes logits= on. To "
            "get them, return (margins, logits) and give value_and_factored_grad has_aux=True."
        )
    logits = jnp.asarray(logits)
    # Several yes-or-no labels for each example have two classes each, and logits [..., labels, 2].
    fits = logits.shape[-1:] == (num_classes,) or logits.shape[-2:] == (num_classes / 2, 2)
    if not fits or shape not in (logits.shape, logits.shape[:-1]):
        raise ValueError(
            f"logits must have shape {(*shape, num_classes)} to match the margins, got "
            f"{logits.shape}."
        )
    return logits
