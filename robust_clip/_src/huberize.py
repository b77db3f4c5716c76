"""The losses whose ordinary gradients equal L- and CL-clipped gradients (Lemmas 2 and 5).

Built-in losses know where their slope reaches tau. For any other it is found by bisection, among
margins up to a million in size, or probabilities down to e^-80 (e^-700 in float64).
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from robust_clip import losses
from robust_clip._src import knee_search
from robust_clip._src.composite import Composite, KnownKnees, require_link
from robust_clip._src.margins import check_logits, is_class, log_probability
from robust_clip._src.numerics import Elementwise, as_tau, check_tau, expm1, slope, widen

_Knees = Callable[[jax.Array], tuple[ArrayLike, ArrayLike | None]]


def huberize(loss: Elementwise, tau: ArrayLike) -> Elementwise:
    """The Huberised loss of Menon et al., eq. 8: its gradient is the one `l_clip` gives.

    The slope is capped at tau on both sides. The result equals `loss` wherever that is not
    clipped, and at margin 0 if it is clipped everywhere. It is still convex, so it does not
    resist label noise (Proposition 4); `partially_huberize` does.

    Args:
      loss: A convex margin loss, built in or your own.
      tau: The largest slope; may be traced. Cross-entropy's slope is below 1 to begin with.

    >>> huber = rc.huberize(rc.losses.cross_entropy(), 0.25)
    >>> print(f"{huber(-10.0):.4f} {jax.grad(huber)(-10.0):.2f}")
    3.0623 -0.25
    """
    check_tau(tau)
    knees = _margin_knees(loss)

    def huberized(margins: ArrayLike) -> jax.Array:
        m = widen(margins)
        cap = as_tau(tau, m.dtype)
        # Slopes decide, as they do in l_clip, so that the two agree at a kink too.
        slopes = jax.lax.stop_gradient(slope(loss, m))
        value = loss(jnp.where(jnp.abs(slopes) > cap, 0, m))
        for sign, knee in zip((-1, 1), knees(cap), strict=True):
            if knee is not None:
                anchor = _finite(knee, m.dtype)
                line = loss(anchor) + sign * jnp.where(cap == jnp.inf, 0, cap) * (m - anchor)
                value = jnp.where(sign * slopes > cap, line, value)
        return value * jnp.where(jnp.isnan(cap), jnp.nan, 1)

    return huberized


def partially_huberize(loss: Elementwise, tau: ArrayLike) -> Composite:
    """The partially Huberised loss of Menon et al., eq. 10: its gradient is `cl_clip`'s.

    The base loss becomes a straight line in p where its slope would exceed tau, so the result
    is bounded. The knee stops at p = 1: cross-entropy with tau <= 1 is tau (1 - p).

    Args:
      loss: A `Composite` whose base loss is convex in p, built in or your own.
      tau: The largest slope in p; may be traced. Smaller is more robust and slower to learn.

    >>> phuber_gce = rc.partially_huberize(rc.losses.generalized_cross_entropy(), 2.0)
    >>> print(f"{phuber_gce(-10.0):.4f}")
    1.3434
    """
    check_tau(tau)
    composite = require_link(loss, "partially_huberize", "huberize or l_clip")
    base, knees = composite.base, _base_knees(composite.base)

    def capped(log_p: jax.Array) -> jax.Array:
        cap = as_tau(tau, log_p.dtype)
        finite_cap = jnp.where(cap == jnp.inf, 0, cap)
        low, high = knees(cap)
        below = (log_p <= low) & ~jnp.isneginf(low)
        anchor = jnp.minimum(_finite(low, log_p.dtype), 0)
        # tau (p at the knee - p), in a form that keeps its digits near the knee.
        rise = -finite_cap * jnp.exp(anchor) * expm1(jnp.where(below, log_p - anchor, 0))
        value = base(jnp.where(below, anchor, log_p)) + rise
        if high is not None:
            anchor = _finite(high, log_p.dtype)
            line = base(anchor) + finite_cap * (jnp.exp(log_p) - jnp.exp(anchor))
            value = jnp.where(log_p > high, line, value)
        return value

    return Composite(capped, composite.link)


def phuber_cross_entropy(
    logits: ArrayLike, labels: ArrayLike, tau: ArrayLike, *, ignore_label: int | None = None
) -> jax.Array:
    """Partially Huberised softmax cross-entropy (Menon et al., eq. 12), per example.

    It takes the place of `optax.softmax_cross_entropy_with_integer_labels`. The loss is -log p
    where p > 1 / tau, and log tau + 1 - tau p below that.

    Args:
      logits: Shape [..., K]. A class may be ruled out with -inf.
      labels: Class indices of shape [...]. One outside 0 to K - 1 gives NaN.
      tau: May be traced. Infinity is plain cross-entropy, and 1 is the linear loss.
      ignore_label: Examples with this label get loss 0 and no gradient.

    Returns:
      Losses of shape [...], in float32 or wider.

    >>> print(f"{rc.phuber_cross_entropy(jnp.array([0.0, 200.0]), 0, tau=10.0):.4f}")
    3.3026
    """
    logits, labels = check_logits(logits, labels)
    base = partially_huberize(losses.cross_entropy(), tau).base
    valid = is_class(labels, logits.shape[-1])
    if ignore_label is not None:
        ignored = labels.astype(int) == ignore_label
        # Padding may hold NaN or be all -inf, which must not reach the gradient.
        logits = jnp.where(ignored[..., None], 0, logits)
    value = jnp.where(valid, base(log_probability(logits, labels)), jnp.nan)
    return value if ignore_label is None else jnp.where(ignored, 0, value)


def _finite(knee: ArrayLike, dtype: jnp.dtype) -> jax.Array:
    # The loss is stationary in its knee, so the gradient in tau is exact without this path.
    knee = jax.lax.stop_gradient(jnp.asarray(knee, dtype))
    return jnp.where(jnp.isfinite(knee), knee, 0)


def _margin_knees(loss: Elementwise) -> _Knees:
    if isinstance(loss, KnownKnees):
        return loss.knees
    if loss == losses.cross_entropy():
        return lambda tau: (jnp.log1p(-tau) - jnp.log(tau), None)
    slope_at, grid = functools.partial(slope, loss), knee_search.margin_grid()
    if not knee_search.is_convex(slope_at, grid):
        raise ValueError(
            "huberize takes convex losses (Menon et al., Lemma 2), and this one is not convex. "
            "l_clip caps the slope of any loss."
        )
    return functools.partial(knee_search.search_knees, slope_at, grid)


def _base_knees(base: Elementwise) -> _Knees:
    if isinstance(base, KnownKnees):
        return base.knees
    slope_at = functools.partial(knee_search.slope_in_probability, base)
    if not knee_search.is_convex(slope_at, knee_search.log_probability_grid(jnp.float32)[:-1]):
        raise ValueError(
            "partially_huberize takes a base loss that is convex in p (Menon et al., Lemma 5), "
            "and this one is not. cl_clip caps the slope of any base loss."
        )
    return lambda tau: knee_search.search_knees(
        slope_at, knee_search.log_probability_grid(tau.dtype), tau
    )
