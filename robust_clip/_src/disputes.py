"""Estimates the disputed share: the labels that differ from the model however sure it is.

Where classes overlap, labels differ from the model's top class less often as the model grows
surer. Wrong labels do not. Let q be the top probability of softmax(s z), for logits z and a scale
s. If a share d of the labels is wrong, a label agrees with the top one of K classes with chance

    (1 - d) q + d (1 - q) / (K - 1).

The log-likelihood of the agreements is kept on a grid of s and d, and the best d is the estimate.
The scale is there because a network may be far too sure, or far too unsure.
"""

import jax
import jax.numpy as jnp
import numpy as np

from robust_clip._src.numerics import replicated, widen

# Below 1, a small step in scale moves the odds among many classes far. If no scale fitted well, a
# disputed share would make up the difference.
SCALES = np.append(np.linspace(0.2, 1, 17), np.geomspace(1, 12, 9)[1:]).astype(np.float32)
SHARES = np.linspace(0, 0.8, 33, dtype=np.float32)
# Margins of two classes are counted in bins around these sizes, since a batch may have a million
# pairs or tags. Each is a fifth larger than the last.
_SIZES = np.geomspace(0.01, 100, 48, dtype=np.float32)
# A class whose logit is this far below the top has been masked, and is no rival at any scale.
_RULED_OUT = 1000
_STEP = 0.25
_LOG_ODDS = np.arange(-20, 12, _STEP)
# Of shares that explain the labels equally well, as all do at first, the smallest wins.
_LEANING = 1e-3


def likeliest_share(log_likelihood: jax.Array) -> jax.Array:
    return jnp.asarray(SHARES)[log_likelihood.max(0).argmax()]


def of_margins(margins: jax.Array, weights: jax.Array) -> jax.Array:
    """A batch's log-likelihood, [scales, shares], where each label is one of two."""
    margins, weights = (replicated(x).ravel() for x in (margins, weights))
    steps = jnp.log(jnp.abs(margins) / _SIZES[0]) / np.log(_SIZES[1] / _SIZES[0])
    bins = jnp.round(steps).clip(0, len(_SIZES) - 1).astype(int) + len(_SIZES) * (margins >= 0)
    counts = jax.ops.segment_sum(weights, bins, 2 * len(_SIZES))
    log_odds = jnp.asarray(-np.outer(SCALES, np.tile(_SIZES, 2)))
    return _log_likelihood(log_odds, jnp.arange(len(counts)) >= len(_SIZES), counts, 2)


def of_logits(logits: jax.Array, margins: jax.Array, weights: jax.Array) -> jax.Array:
    """The same for more classes. Soft labels have a margin and a weight for every class."""
    never, once, twice = _against_the_top(widen(logits))
    if margins.shape == logits.shape:
        on_top = _is_top(margins, once[..., None])
        weights = jnp.stack([jnp.where(part, weights, 0).sum(-1) for part in (on_top, ~on_top)])
        agrees = jnp.stack([jnp.ones_like(once, bool), jnp.zeros_like(once, bool)])
        never, once, twice = (jnp.stack([x, x]) for x in (never, once, twice))
    else:
        agrees = _is_top(margins, once)
    never, once, twice, agrees, weights = (
        replicated(x).ravel() for x in (never, once, twice, agrees, weights)
    )
    # A softmax for each scale would be too dear for a vocabulary. So the log odds, which are known
    # at the scales 0, 1 and 2, are joined by straight lines.
    scales = SCALES[:, None]
    twice = jnp.maximum(twice, 2 * once - never)  # Its least possible value, if it underflowed.
    log_odds = once + (scales - 1) * jnp.where(scales < 1, once - never, twice - once)
    return _log_likelihood(jnp.nan_to_num(log_odds), agrees, weights, logits.shape[-1])


def _against_the_top(logits: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The log odds against the top class under softmax(s z), at the scales 0, 1 and 2."""
    # The loss has these same exponentials, so they are computed once.
    peak = logits.max(-1, keepdims=True)
    relative = jnp.exp(logits - peak)
    possible = jnp.clip(logits - (peak - _RULED_OUT), 0, 1).sum(-1)
    rivals = jnp.where(relative < 1, relative, 0)
    ties = jnp.round(relative.sum(-1) - rivals.sum(-1)) - 1
    once = jnp.maximum(rivals.sum(-1) + ties, np.finfo(np.float32).tiny)
    never = jnp.maximum(possible - 1, once)
    return jnp.log(never), jnp.log(once), jnp.log((rivals * rivals).sum(-1) + ties)


def _is_top(margins: jax.Array, log_odds_against_top: jax.Array) -> jax.Array:
    """The top class's margin is minus those odds, but for rounding."""
    return (margins > 0) | (margins > -log_odds_against_top - 1e-4)


def _log_likelihood(
    log_odds: jax.Array, agrees: jax.Array, weights: jax.Array, num_classes: int
) -> jax.Array:
    """`log_odds` is [scales, rows]: log((1 - q) / q). Counting them in bins saves every log."""
    bins = jnp.round((log_odds - _LOG_ODDS[0]) / _STEP).clip(0, len(_LOG_ODDS) - 1).astype(int)
    size = 2 * len(_LOG_ODDS)
    bins += len(_LOG_ODDS) * agrees + size * np.arange(len(SCALES))[:, None]
    counted = jnp.broadcast_to(weights, bins.shape)
    counts = jax.ops.segment_sum(counted.ravel(), bins.ravel(), size * len(SCALES))
    return jnp.matmul(counts.reshape(-1, size), _log_chances(num_classes), precision="highest")


def _log_chances(num_classes: int) -> np.ndarray:
    """[2 bins, shares]: of a label that differs from the top class, then of one that agrees."""
    q = 1 / (1 + np.exp(_LOG_ODDS))[:, None]
    agrees = (1 - SHARES) * q + SHARES * (1 - q) / (num_classes - 1)
    return (np.log(np.vstack([1 - agrees, agrees])) - _LEANING * SHARES).astype(np.float32)
