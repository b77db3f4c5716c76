"""Later noise-robust losses, to compare clipping with.

All but `asl`, which is for tags, are called like `optax.softmax_cross_entropy_with_integer_labels`:
logits [..., K] and class indices [...] give losses [...], in float32 or wider. A label outside the
classes gives NaN, a class may be ruled out with -inf, and every setting may be traced. The defaults
are those that the authors use on CIFAR-10. Below, p is the softmax probability of the label.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from robust_clip._src.margins import binary_margin, check_logits, margin
from robust_clip._src.numerics import divide_or_zero, expm1

__all__ = ["anl", "asl", "logit_clip", "nce_agce", "nce_rce", "sce"]

# Reverse cross-entropy needs a value for log 0. Wang et al. take -4.
_LOG_ZERO = -4.0
_LOG_FLOOR = math.log(1e-7)


def sce(
    logits: ArrayLike,
    labels: ArrayLike,
    alpha: ArrayLike = 0.1,
    beta: ArrayLike = 1.0,
    *,
    log_zero: ArrayLike = _LOG_ZERO,
) -> jax.Array:
    """Symmetric cross-entropy, alpha CE + beta RCE (Wang et al., 2019).

    RCE = -log_zero (1 - p). Code that clamps one-hot labels at 1e-4 has log_zero = -9.21.

    >>> print(f"{rc.baselines.sce(jnp.zeros(2), 0):.4f}")  # 0.1 log 2 + 4 / 2
    2.0693
    """
    _check(alpha=alpha, beta=beta)
    m = margin(logits, labels)
    cross_entropy = jnp.where(jnp.equal(alpha, 0), 0, jax.nn.softplus(-m))
    return alpha * cross_entropy - beta * log_zero * jax.nn.sigmoid(-m)


def nce_rce(
    logits: ArrayLike,
    labels: ArrayLike,
    alpha: ArrayLike = 1.0,
    beta: ArrayLike = 1.0,
    *,
    log_zero: ArrayLike = _LOG_ZERO,
) -> jax.Array:
    """The active passive loss alpha NCE + beta RCE (Ma et al., 2020).

    NCE = log p / sum_k log p_k, and RCE = -log_zero (1 - p).

    >>> print(f"{rc.baselines.nce_rce(jnp.zeros(4), 0):.2f}")  # 1 / 4 + 4 (3 / 4)
    3.25
    """
    _check(alpha=alpha, beta=beta)
    doubt = jax.nn.sigmoid(-margin(logits, labels))
    return alpha * _normalized_cross_entropy(_softmax(logits, labels)) - beta * log_zero * doubt


def nce_agce(
    logits: ArrayLike,
    labels: ArrayLike,
    alpha: ArrayLike = 1.0,
    beta: ArrayLike = 4.0,
    a: ArrayLike = 6.0,
    q: ArrayLike = 1.5,
) -> jax.Array:
    """alpha NCE + beta AGCE, with AGCE = ((a + 1)^q - (a + p)^q) / q (Zhou et al., 2021).

    >>> print(f"{rc.baselines.nce_agce(jnp.zeros(2), 0, a=1.0, q=2.0):.2f}")
    4.00
    """
    _check(alpha=alpha, beta=beta)
    _check(positive=True, a=a, q=q)
    doubt = jax.nn.sigmoid(-margin(logits, labels))
    # The difference of powers, in a form that does not cancel as p nears 1 or q nears 0.
    asymmetric = -((a + 1.0) ** q) * expm1(q * jnp.log1p(-doubt / (a + 1.0))) / q
    return alpha * _normalized_cross_entropy(_softmax(logits, labels)) + beta * asymmetric


def anl(
    logits: ArrayLike, labels: ArrayLike, alpha: ArrayLike = 5.0, beta: ArrayLike = 5.0
) -> jax.Array:
    """The active negative loss alpha NCE + beta (1 - u_y / sum_k u_k) (Ye et al., 2023).

    Here u_k = log max(p_k, 1e-7) - log 1e-7. The method also adds 5e-5 times the L1 norm of the
    model's parameters, which a function of logits cannot: add that yourself.

    >>> print(f"{rc.baselines.anl(jnp.zeros(4), 0):.2f}")  # 5 (1 / 4) + 5 (3 / 4)
    5.00
    """
    _check(alpha=alpha, beta=beta)
    softmax = _softmax(logits, labels)
    heights = jnp.where(softmax.possible, jnp.maximum(softmax.log_p - _LOG_FLOOR, 0), 0)
    negative = divide_or_zero(jnp.where(softmax.is_label, 0, heights).sum(-1), heights.sum(-1))
    return alpha * _normalized_cross_entropy(softmax) + beta * negative


def logit_clip(
    logits: ArrayLike, labels: ArrayLike, tau: ArrayLike = 1.5, delta: ArrayLike | None = None
) -> jax.Array:
    """Cross-entropy after LogitClip: where |z| > tau, z becomes delta z / |z| (Wei et al., 2023).

    By default delta is 1 / tau, as in the authors' code, and the loss then jumps at |z| = tau.
    With delta = tau it is continuous.

    >>> print(f"{rc.baselines.logit_clip(jnp.array([0.0, 900.0]), 0, tau=0.5):.4f}")  # As [0, 2].
    2.1269
    """
    _check(positive=True, tau=tau, delta=1.0 if delta is None else delta)
    logits, labels = check_logits(logits, labels)
    possible = ~jnp.isneginf(logits)
    z = jnp.where(possible, logits, 0)
    # In this unit the squares cannot overflow, and its reciprocal is still a normal number.
    largest = 0.25 / float(jnp.finfo(z.dtype).tiny)
    unit = jax.lax.stop_gradient(jnp.clip(jnp.abs(z).max(-1, keepdims=True), 1, largest))
    squares = jnp.square(z / unit).sum(-1, keepdims=True)
    clipped = jnp.sqrt(squares) * unit > tau
    direction = z / unit / jnp.sqrt(jnp.where(clipped, squares, 1))
    z = jnp.where(clipped, direction * (jnp.divide(1, tau) if delta is None else delta), z)
    return jax.nn.softplus(-margin(jnp.where(possible, z, -jnp.inf), labels))


def asl(
    logits: ArrayLike, labels: ArrayLike, power: ArrayLike = 4.0, shift: ArrayLike = 0.05
) -> jax.Array:
    """The asymmetric loss for tags (Ridnik et al., 2021), with their defaults.

    It is called like `optax.sigmoid_binary_cross_entropy`, with one logit and one label of 0 or 1
    for each tag. With p = sigmoid(logit), a tag that is given costs -(1 - p) log p. One that is not
    costs -q^power log(1 - q), with q = max(p - shift, 0). As in the authors' code, the weights
    1 - p and q^power carry no gradient.

    >>> rc.baselines.asl(jnp.zeros(2), jnp.array([1, 0])).round(4)  # log 2 / 2, -0.45^4 log 0.55
    Array([0.3466, 0.0245], dtype=float32)
    """
    _check(power=power, shift=shift)
    m = binary_margin(logits, labels)
    given = jnp.equal(labels, 1)
    # For a tag that is not given, sigmoid(m) is 1 - p, so 1 - q is sigmoid(m) + shift, up to 1.
    shifts = jnp.where(given, 0, shift)
    log_right = jnp.logaddexp(jax.nn.log_sigmoid(m), jnp.log(shifts))
    weights = jnp.maximum(jax.nn.sigmoid(-m) - shifts, 0) ** jnp.where(given, 1, power)
    return jax.lax.stop_gradient(weights) * jnp.where(log_right >= 0, 0, -log_right)


class _Softmax(NamedTuple):
    log_p: jax.Array  # 0 for a class that is ruled out.
    possible: jax.Array
    is_label: jax.Array


def _softmax(logits: ArrayLike, labels: ArrayLike) -> _Softmax:
    logits, labels = check_logits(logits, labels)
    classes = jax.lax.broadcasted_iota(labels.dtype, logits.shape, labels.ndim)
    possible = ~jnp.isneginf(logits)
    log_p = jnp.where(possible, jax.nn.log_softmax(logits), 0)
    return _Softmax(log_p, possible, classes == labels[..., None])


def _normalized_cross_entropy(softmax: _Softmax) -> jax.Array:
    """Over the classes not ruled out. If the label is ruled out it is 1, its limit."""
    # The ratio is the same in any unit, and in this one the sum cannot overflow.
    largest = 0.25 / float(jnp.finfo(softmax.log_p.dtype).tiny)
    unit = jax.lax.stop_gradient(jnp.clip(-softmax.log_p.min(-1, keepdims=True), 1, largest))
    losses = -softmax.log_p / unit
    ratio = divide_or_zero(jnp.where(softmax.is_label, losses, 0).sum(-1), losses.sum(-1))
    ruled_out = (softmax.is_label & ~softmax.possible).any(-1)
    return jnp.where(softmax.is_label.any(-1), jnp.where(ruled_out, 1, ratio), jnp.nan)


def _check(positive: bool = False, **settings: ArrayLike) -> None:
    for name, value in settings.items():
        if isinstance(value, jax.core.Tracer):
            continue
        number = float(value)  # type: ignore[arg-type]
        if not (number > 0 if positive else number >= 0):
            raise ValueError(
                f"{name} must be {'positive' if positive else '0 or more'}, got {value}."
            )
