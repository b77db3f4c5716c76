"""Margin losses. Each factory returns an elementwise callable, margins to losses.

"Menon" is Menon et al. (2020), and "Charoenphakdee" is Charoenphakdee et al. (2019). A loss is
symmetric if l(m) + l(-m) is constant. Results are float32 or wider, and a NaN margin, which
marks an invalid label, stays NaN.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from robust_clip import links
from robust_clip._src.composite import Composite, KnownKnees
from robust_clip._src.numerics import Elementwise, expm1, widen

__all__ = [
    "barrier_hinge",
    "cdpo",
    "cross_entropy",
    "exponential",
    "generalized_cross_entropy",
    "hinge",
    "linear",
    "ramp",
    "rdpo",
    "savage",
    "sigmoid",
    "squared",
    "unhinged",
]

_LOG_LOSS = KnownKnees(lambda log_p: 0.0 - log_p, lambda tau: (-jnp.log(tau), None))


def cross_entropy() -> Composite:
    """-log p with the logistic link: the logistic loss, or softmax cross-entropy (Menon, sec. 2).

    >>> print(f"{rc.losses.cross_entropy()(0.0):.4f}")
    0.6931
    """
    return Composite(_LOG_LOSS)


def generalized_cross_entropy(alpha: float = 0.7) -> Composite:
    """(1 - p^alpha) / alpha (Menon, sec. 4.3): cross-entropy at alpha = 0, and 1 - p at 1.

    >>> print(f"{rc.losses.generalized_cross_entropy(0.7)(-1.0):.4f}")
    0.8589
    """
    if not isinstance(alpha, jax.core.Tracer):
        if not 0 <= alpha <= 1:
            raise ValueError(f"alpha must lie between 0 and 1, got {alpha}.")
        if alpha == 0:
            return cross_entropy()

    def base(log_p: jax.Array) -> jax.Array:
        power = jnp.where(alpha == 0, 1, alpha)
        return jnp.where(alpha == 0, -log_p, (0.0 - expm1(power * log_p)) / power)

    def knees(tau: jax.Array) -> tuple[jax.Array, None]:
        # At alpha = 1 the slope is -1 for every p, so tau clips everything or nothing.
        all_or_nothing = jnp.where(tau < 1, 0.0, -jnp.inf)
        return jnp.where(alpha == 1, all_or_nothing, jnp.log(tau) / (alpha - 1)), None

    return Composite(KnownKnees(base, knees))


def sigmoid() -> Composite:
    """sigmoid(-m), Charoenphakdee's sigmoid loss. Symmetric and bounded.

    >>> print(f"{rc.losses.sigmoid()(0.0):.2f}")
    0.50
    """
    return generalized_cross_entropy(1.0)


def linear() -> Composite:
    """1 - p, the linear loss of Menon, sec. 5. It is the same function as `sigmoid`.

    >>> print(f"{rc.losses.linear()(jnp.log(3.0)):.2f}")
    0.25
    """
    return sigmoid()


def savage() -> Composite:
    """sigmoid(-2m)^2 (Menon, sec. 4.3): the base loss (1 - p)^2 with the link sigmoid(2m).

    >>> print(f"{rc.losses.savage()(0.0):.2f}")
    0.25
    """
    base = KnownKnees(
        lambda log_p: expm1(log_p) ** 2, lambda tau: (jnp.log1p(-jnp.minimum(tau / 2, 1)), None)
    )
    return Composite(base, lambda margins: links.logistic(2 * margins))


def exponential() -> Elementwise:
    """exp(-m) (Menon, appendix B). Convex, with an unbounded slope.

    >>> print(f"{rc.losses.exponential()(-1.0):.4f}")
    2.7183
    """
    return KnownKnees(_exponential, lambda tau: (-jnp.log(tau), None))


def hinge() -> Elementwise:
    """max(0, 1 - m) (Menon, sec. 2).

    >>> rc.losses.hinge()(jnp.array([-1.0, 3.0]))
    Array([2., 0.], dtype=float32)
    """
    return KnownKnees(lambda m: jnp.where(m >= 1, 0, 1 - m), lambda _: (1.0, None))


def squared() -> Elementwise:
    """(1 - m)^2. Huberising it gives the Huber loss (Menon, eq. 5).

    >>> rc.losses.squared()(jnp.array([-1.0, 3.0]))
    Array([4., 4.], dtype=float32)
    """
    return KnownKnees(lambda m: (1 - m) ** 2, lambda tau: (1 - tau / 2, 1 + tau / 2))


def ramp() -> Elementwise:
    """clip((1 - m) / 2, 0, 1), Charoenphakdee's ramp loss. Symmetric and bounded.

    >>> rc.losses.ramp()(jnp.array([-3.0, 0.0, 3.0]))
    Array([1. , 0.5, 0. ], dtype=float32)
    """

    def loss(margins: ArrayLike) -> jax.Array:
        return jnp.clip((1 - widen(margins)) / 2, 0, 1)

    return loss


def unhinged() -> Elementwise:
    """1 - m, Charoenphakdee's unhinged loss. Symmetric and convex, but unbounded below.

    >>> rc.losses.unhinged()(jnp.array([3.0, -3.0]))
    Array([-2.,  4.], dtype=float32)
    """
    return KnownKnees(lambda m: 1 - m, lambda _: (jnp.inf, None))


def barrier_hinge(slope: float = 200.0, width: float = 50.0) -> Elementwise:
    """max(-s (w + m) + w, s (m - w), w - m), Charoenphakdee's barrier hinge loss.

    It is convex, never negative, and symmetric on [-w, w], where l(m) + l(-m) = 2w.

    Args:
      slope: s > 1, the steepness of the two barriers.
      width: w > 0, half the length of the symmetric region.

    >>> rc.losses.barrier_hinge()(jnp.array([-10.0, 10.0, 51.0]))
    Array([ 60.,  40., 200.], dtype=float32)
    """
    if not isinstance(slope, jax.core.Tracer) and not 1 < slope < float("inf"):
        raise ValueError(f"slope must be finite and above 1, got {slope}.")
    if not isinstance(width, jax.core.Tracer) and not 0 < width < float("inf"):
        raise ValueError(f"width must be finite and positive, got {width}.")
    left = -slope * width / (slope - 1)

    def loss(m: jax.Array) -> jax.Array:
        inner = jnp.where(m > width, slope * (m - width), width - m)
        return jnp.where(m < left, width - slope * (width + m), inner)

    return KnownKnees(loss, lambda tau: (jnp.where(tau < 1, width, left), width))


def cdpo(flip_rate: float = 0.1) -> Elementwise:
    """-(1 - e) log sigmoid(m) - e log sigmoid(-m): conservative DPO (Mitchell, 2023).

    This is cross-entropy with a smoothed label. It is least at m = log((1 - e) / e), so it pulls
    back a pair that is ordered more surely than that.

    Args:
      flip_rate: e, the share of pairs that are taken to be in the wrong order. Below 0.5.

    >>> print(f"{rc.losses.cdpo(0.1)(jnp.log(9.0)):.4f}")  # -0.9 log 0.9 - 0.1 log 0.1
    0.3251
    """
    _check_flip_rate(flip_rate)

    def loss(margins: ArrayLike) -> jax.Array:
        m = widen(margins)
        return (1 - flip_rate) * jax.nn.softplus(-m) + flip_rate * jax.nn.softplus(m)

    return loss


def rdpo(flip_rate: float = 0.1) -> Elementwise:
    """(-(1 - e) log sigmoid(m) + e log sigmoid(-m)) / (1 - 2e): robust DPO (Chowdhury et al. 2024).

    If pairs are flipped at random with chance e, its mean is cross-entropy on the true order. It
    is unbounded below.

    Args:
      flip_rate: e, the share of pairs that are taken to be in the wrong order. Below 0.5.

    >>> print(f"{rc.losses.rdpo(0.1)(jnp.log(9.0)):.4f}")  # (-0.9 log 0.9 + 0.1 log 0.1) / 0.8
    -0.1693
    """
    _check_flip_rate(flip_rate)

    def loss(margins: ArrayLike) -> jax.Array:
        m = widen(margins)
        difference = (1 - flip_rate) * jax.nn.softplus(-m) - flip_rate * jax.nn.softplus(m)
        return difference / (1 - 2 * flip_rate)

    return loss


def _check_flip_rate(flip_rate: float) -> None:
    if not isinstance(flip_rate, jax.core.Tracer) and not 0 <= flip_rate < 0.5:
        raise ValueError(f"flip_rate must be from 0 to below 0.5, got {flip_rate}.")


@jax.custom_jvp
def _exponential(m: jax.Array) -> jax.Array:
    return jnp.exp(-m)


# An infinite slope would meet a zero in the model's backward pass and become NaN.
_exponential.defjvps(lambda t, value, m: -t * jnp.minimum(value, jnp.finfo(m.dtype).max))
