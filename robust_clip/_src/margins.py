"""Reduces each example to one number, its margin. Every loss here is a function of that."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from robust_clip._src.numerics import widen


def check_logits(logits: ArrayLike, labels: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Returns widened logits and signed integer labels, or says what is wrong with them."""
    logits, labels = widen(logits), jnp.asarray(labels)
    if logits.ndim == 0 or logits.shape[-1] < 2:
        raise ValueError(
            f"logits need a last axis of two or more classes, got shape {logits.shape}. "
            "For one score per example, use binary_margin."
        )
    if labels.shape != logits.shape[:-1]:
        raise ValueError(
            f"labels must have shape {logits.shape[:-1]} to match logits of shape "
            f"{logits.shape}, got {labels.shape}. For one-hot labels, pass labels.argmax(-1); "
            "for soft ones, use rc.auto_cross_entropy."
        )
    if jnp.issubdtype(labels.dtype, jnp.inexact):
        raise TypeError(f"labels must be class indices, got {labels.dtype}. Use astype(int).")
    # In uint8, a class count of 256 or an ignore_label of -1 would wrap around.
    return logits, labels.astype(jnp.int32) if labels.dtype.itemsize < 4 else labels


def is_class(labels: jax.Array, num_classes: int) -> jax.Array:
    return (labels >= 0) & (labels < num_classes)


def margin(logits: ArrayLike, labels: ArrayLike) -> jax.Array:
    """The multiclass margin, m = z_y - logsumexp(z_k, k != y).

    sigmoid(m) is the softmax probability of the label, so the binary equations of Menon et al.
    (eq. 3 onwards) hold for any number of classes.

    Args:
      logits: Shape [..., K]. A class may be ruled out with -inf.
      labels: Class indices of shape [...]. One outside 0 to K - 1 gives NaN.

    Returns:
      Margins of shape [...], in float32 or wider.

    >>> rc.margin(jnp.array([[3.0, 1.0], [3.0, 1.0]]), jnp.array([0, 1]))
    Array([ 2., -2.], dtype=float32)
    """
    logits, labels = check_logits(logits, labels)
    is_label = (
        jax.lax.broadcasted_iota(labels.dtype, logits.shape, labels.ndim) == labels[..., None]
    )
    own = jnp.where(is_label, logits, 0).sum(-1)
    rivals = jnp.where(is_label, -jnp.inf, logits)
    # Written out because the library logsumexp has a NaN gradient when every rival is -inf.
    peak = jax.lax.stop_gradient(rivals.max(-1))
    mass = jnp.exp(rivals - jnp.where(jnp.isfinite(peak), peak, 0)[..., None]).sum(-1)
    margins = own - peak - jnp.log(jnp.where(mass == 0, 1, mass))
    return jnp.where(is_class(labels, logits.shape[-1]), margins, jnp.nan)


def log_probability(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """log sigmoid(margin), in one pass less over the logits. Labels are taken to be classes."""
    if jax.typeof(logits).sharding.spec[-1] is None:
        own = jnp.take_along_axis(logits, labels[..., None], -1, mode="clip")[..., 0]
    else:  # An axis that is split among devices cannot be indexed.
        own = jnp.where(jnp.arange(logits.shape[-1]) == labels[..., None], logits, 0).sum(-1)
    peak = jax.lax.stop_gradient(logits).max(-1, keepdims=True)
    return own - peak[..., 0] - jnp.log(jnp.exp(logits - peak).sum(-1))


def binary_margin(scores: ArrayLike, labels: ArrayLike) -> jax.Array:
    """The binary margin m = y s of Menon et al., section 3.1.

    Args:
      scores: One score per example; higher means the positive class.
      labels: The same shape, in {0, 1} or {-1, +1}. Any other value gives NaN.

    >>> rc.binary_margin(jnp.array([2.0, 2.0]), jnp.array([1, 0]))
    Array([ 2., -2.], dtype=float32)
    """
    scores, labels = widen(scores), widen(labels)
    if scores.shape != labels.shape:
        raise ValueError(
            f"scores and labels must have one shape, got {scores.shape} and {labels.shape}. "
            "Squeeze a trailing axis of 1, or use margin for one logit per class."
        )
    negative = (labels == 0) | (labels == -1)
    return jnp.where(labels == 1, scores, jnp.where(negative, -scores, jnp.nan))


def class_margins(logits: ArrayLike) -> jax.Array:
    """The margin that each class would have as the label, in the shape of the logits."""
    logits = widen(logits)
    top = logits.argmax(-1)
    is_top = jnp.arange(logits.shape[-1]) == top[..., None]
    # Every class but the likeliest has p <= 1/2, so log(1 - p) loses no digits.
    log_p = jnp.where(is_top, -1.0, jax.nn.log_softmax(logits))
    return jnp.where(is_top, margin(logits, top)[..., None], log_p - jnp.log1p(-jnp.exp(log_p)))


def per_class(outputs: Any) -> Any:
    """NumPy or JAX logits with a column for each class: a lone score s becomes -s/2 and s/2."""
    return outputs * np.array([-0.5, 0.5], np.float32) if outputs.shape[-1] == 1 else outputs
