"""Finds where a user's own convex loss has slope -tau and +tau. Built-in losses know theirs."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from robust_clip._src.numerics import Elementwise, lowest_log_probability, slope


def margin_grid() -> np.ndarray:
    """Increasing margins: fine near 0, and geometric out to a million."""
    positive = np.sinh(np.linspace(0, 14.5, 513))[1:]
    return np.concatenate([-positive[::-1], [0.0], positive])


def log_probability_grid(dtype: DTypeLike) -> np.ndarray:
    """Increasing values of log p. It stops where both sides of a slope test would be 0."""
    return np.append(-np.geomspace(-lowest_log_probability(dtype), 1e-5, 512), 0.0)


def slope_in_probability(base: Elementwise, log_p: jax.Array) -> jax.Array:
    return slope(base, log_p) * jnp.exp(-log_p)


def is_convex(slope_at: Elementwise, grid: np.ndarray) -> bool:
    """Whether the slope never falls along the grid. A loss with traced constants is trusted."""
    with jax.ensure_compile_time_eval():
        traced_or_known = slope_at(jnp.asarray(grid, float))
    if isinstance(traced_or_known, jax.core.Tracer):
        return True
    slopes = np.asarray(traced_or_known, np.float64)
    slopes = slopes[np.isfinite(slopes)]
    if slopes.size == 0:
        return False
    highest = np.maximum.accumulate(slopes)
    rounding = 1e-3 * np.abs(highest) + 1e-6 * min(1.0, np.abs(slopes).max())
    return bool(np.all(highest - slopes <= rounding))


def search_knees(
    slope_at: Elementwise, grid: np.ndarray, tau: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Where an increasing slope passes -tau and +tau; infinite if it does not on the grid."""
    points = jnp.asarray(grid, tau.dtype)
    tau = jax.lax.stop_gradient(tau)
    low = _end_of(lambda x: slope_at(x) < -tau, points)
    high = -_end_of(lambda x: slope_at(-x) > tau, -points[::-1])
    return low, high


def _end_of(holds: Callable[[jax.Array], jax.Array], points: jax.Array) -> jax.Array:
    """Bisects for the point where a condition that holds on the left stops holding."""
    # The last point that passes, since a carelessly written loss is NaN further left.
    last = jnp.max(jnp.where(holds(points), jnp.arange(points.size), -1))

    def halve(_: jax.Array, bracket: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        inside, outside = bracket
        middle = (inside + outside) / 2
        passed = holds(middle)
        return jnp.where(passed, middle, inside), jnp.where(passed, outside, middle)

    bracket = points[jnp.maximum(last, 0)], points[jnp.minimum(last + 1, points.size - 1)]
    _, end = jax.lax.fori_loop(0, jnp.finfo(points.dtype).nmant + 4, halve, bracket)
    return jnp.where(last < 0, -jnp.inf, jnp.where(last == points.size - 1, jnp.inf, end))
