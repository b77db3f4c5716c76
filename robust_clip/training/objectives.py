"""Losses by name, and each objective as a weighted mean over margins."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from robust_clip import baselines, binary_margin, losses, margin
from robust_clip._numerics import Elementwise
from robust_clip._risks import balanced_weights, gather

LOSSES: dict[str, Callable[..., Elementwise]] = {
    "ce": losses.cross_entropy,
    "gce": losses.generalized_cross_entropy,
    **{name: getattr(losses, name) for name in losses.__all__},
    "logistic": losses.cross_entropy,
}
# These need all the logits, where the others need only the margin.
BASELINES: dict[str, Callable[..., jax.Array]] = {
    name: getattr(baselines, name) for name in baselines.__all__
}
ALIASES = {"cross_entropy": "ce", "logistic": "ce", "generalized_cross_entropy": "gce"}


def output_count(num_classes: int) -> int:
    """Two classes share one score, as in both papers."""
    return 1 if num_classes == 2 else num_classes


def predictions(logits: Any, threshold: float = 0.0) -> Any:
    """The class of each row of NumPy or JAX logits."""
    return (logits[..., 0] > threshold).astype(int) if logits.shape[-1] == 1 else logits.argmax(-1)


def margins(objective: str, logits: jax.Array, labels: jax.Array, axis_name: Any) -> jax.Array:
    """One margin per example, or for AUC one per pair of this device's and any device's."""
    if objective == "auc":
        return logits - gather(logits[:, 0], axis_name)
    return (
        binary_margin(logits[..., 0], labels) if logits.shape[-1] == 1 else margin(logits, labels)
    )


def baseline(name: str, arguments: tuple[float, ...], logits: jax.Array, labels: jax.Array) -> Any:
    if logits.shape[-1] == 1:
        logits = jnp.concatenate([-logits, logits], -1) / 2
    return BASELINES[name](logits, labels, *arguments)


def weights(
    objective: str, labels: jax.Array, mask: jax.Array, num_classes: int, axis_name: Any
) -> jax.Array:
    """The weights under which the mean loss of `margins` is `ber_risk` or `auc_risk`."""
    if objective == "auc":
        return jnp.outer(mask & (labels == 1), gather(mask & (labels == 0), axis_name))
    return balanced_weights(labels, mask, num_classes, axis_name) if objective == "ber" else mask
