"""The balanced-error and AUC risks of Charoenphakdee et al., at fixed shapes."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from robust_clip._src.margins import binary_margin, is_class, margin
from robust_clip._src.numerics import AxisName, Elementwise, divide_or_zero, total, widen

_PAIRS_PER_BLOCK = 2**21
_Arrays = TypeVar("_Arrays")


def ber_risk(
    loss: Elementwise,
    scores: ArrayLike,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> jax.Array:
    """The balanced-error risk, (E_pos[l(g)] + E_neg[l(-g)]) / 2.

    With more classes it is the mean over classes of each class's mean loss. Classes that the
    batch lacks are left out of that mean, and an empty batch gives 0.

    Args:
      loss: An elementwise margin loss. A symmetric one is not misled by corrupted labels.
      scores: Shape [N] with labels in {0, 1} or {-1, +1}, or logits [N, K] with class indices.
      labels: Shape [N]. An invalid one that is not masked makes the risk NaN.
      mask: Shape [N], false for examples to leave out.
      axis_name: The device axis that splits the batch, if any. The risk then covers all of it;
        differentiate it and pmean the gradient.

    >>> scores, labels = jnp.array([1.0, 1.0, 1.0, 1.0]), jnp.array([1, 1, 1, 0])
    >>> float(rc.ber_risk(rc.losses.ramp(), scores, labels))
    0.5
    """
    scores, labels = widen(scores), jnp.asarray(labels)
    mask = _as_mask(mask, labels)
    if scores.ndim == labels.ndim + 1:
        margins = margin(jnp.where(mask[..., None], scores, 0), labels)
        classes, num_classes = labels.astype(int), scores.shape[-1]
    else:
        margins = binary_margin(scores, labels)
        classes, num_classes = (labels == 1).astype(int), 2
    weights = balanced_weights(classes, mask, num_classes, axis_name).astype(scores.dtype)
    values = jnp.where(mask, weights * loss(jnp.where(mask, margins, 0)), 0)
    return divide_or_zero(*total((values.sum(), weights.sum()), axis_name))


def auc_risk(
    loss: Elementwise,
    scores: ArrayLike,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> jax.Array:
    """The AUC risk, E_pos E_neg[l(g(x+) - g(x-))], exactly, over every pair.

    Time grows with N squared, but memory only with N: pairs are visited in blocks, and visited
    again for the gradient. A batch that lacks a class has no pairs and gives 0.

    Args:
      loss: An elementwise margin loss. A symmetric one is not misled by corrupted labels.
      scores: Shape [N]; higher means the positive class.
      labels: Shape [N], in {0, 1} or {-1, +1}. Any other that is not masked makes the risk NaN.
      mask: Shape [N], false for examples to leave out.
      axis_name: The device axis that splits the batch, if any. Pairs then cross devices;
        differentiate the risk and pmean the gradient.

    >>> scores, labels = jnp.array([3.0, -3.0, 0.0]), jnp.array([1, 1, 0])
    >>> float(rc.auc_risk(rc.losses.ramp(), scores, labels))
    0.5
    """
    scores, labels = widen(scores), jnp.asarray(labels)
    if scores.shape != labels.shape:
        raise ValueError(
            f"auc_risk ranks two classes by one score per example, but got scores {scores.shape} "
            f"for labels {labels.shape}. For two logits pass their difference; for more classes "
            "use ber_risk."
        )
    mask = _as_mask(mask, labels).ravel()
    signs = binary_margin(jnp.ones_like(scores), labels).ravel()
    scores = jnp.where(mask, scores.ravel(), 0)
    positive = mask & (signs > 0)
    rivals, negative = gather((scores, mask & (signs < 0)), axis_name)

    @jax.checkpoint
    def against_negatives(row: tuple[jax.Array, jax.Array]) -> jax.Array:
        score, is_positive = row
        paired = is_positive & negative
        return jnp.where(paired, loss(jnp.where(paired, score - rivals, 0)), 0).sum()

    rows = max(1, min(scores.size, _PAIRS_PER_BLOCK // max(rivals.size, 1)))
    sums = jax.lax.map(against_negatives, (scores, positive), batch_size=rows)
    invalid = jnp.where(mask, signs * 0, 0).sum()
    pairs = positive.sum(dtype=scores.dtype) * negative.sum(dtype=scores.dtype)
    return divide_or_zero(*total((sums.sum() + invalid, pairs), axis_name))


def balanced_weights(
    classes: jax.Array, mask: jax.Array, num_classes: int, axis_name: AxisName
) -> jax.Array:
    """Weights under which every class present, on any device, counts the same."""
    counted = mask & is_class(classes, num_classes)
    classes = jnp.where(counted, classes, 0)
    counts = total(jnp.zeros(num_classes, float).at[classes].add(counted.astype(float)), axis_name)
    return divide_or_zero(counted.astype(float), counts[classes])


def gather(arrays: _Arrays, axis_name: AxisName) -> _Arrays:
    """Joins every device's part of the batch along the leading axis."""
    return arrays if axis_name is None else jax.lax.all_gather(arrays, axis_name, tiled=True)


def _as_mask(mask: ArrayLike | None, labels: jax.Array) -> jax.Array:
    mask = jnp.ones(labels.shape, bool) if mask is None else jnp.asarray(mask, bool)
    if mask.shape != labels.shape:
        raise ValueError(f"mask must have the labels' shape {labels.shape}, got {mask.shape}.")
    return mask
