"""The four clips of Menon et al., Table 1, as optax gradient transformations."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from robust_clip._src.composite import require_link
from robust_clip._src.factored import FactoredGrad
from robust_clip._src.numerics import (
    AxisName,
    Elementwise,
    as_tau,
    check_tau,
    divide_or_zero,
    total,
    value_and_slope,
    widen,
)

if TYPE_CHECKING:
    import optax

Tau: TypeAlias = ArrayLike | Callable[[jax.Array], ArrayLike]


class ClipState(NamedTuple):
    """The state of a clip whose tau is given.

    Attributes:
      step: How many updates have been made; a schedule is evaluated here.
      clipped: The weighted share of examples that the last update clipped. For `global_clip`
        (eq. 2), which clips all or none, it is 0 or 1.

    >>> clip = rc.global_clip(1.0)
    >>> _, state = clip.update(jnp.array([3.0, 4.0]), clip.init(None))
    >>> float(state.clipped)
    1.0
    """

    step: jax.Array
    clipped: jax.Array


def global_clip(tau: Tau) -> optax.GradientTransformationExtraArgs:
    """Scales the batch gradient down to norm tau (eq. 2). It does not resist label noise.

    It takes an ordinary gradient or a factored one, so it can come first or follow another clip
    (section 4.4). The norm does not overflow, and each leaf keeps its dtype.

    Args:
      tau: A number, possibly traced, or an optax schedule.

    >>> clip = rc.global_clip(1.0)
    >>> print(*(f"{g:.1f}" for g in clip.update(jnp.array([3e20, 4e20]), clip.init(None))[0]))
    0.6 0.8
    """

    def clip(grads: optax.Updates, tau: ArrayLike, **_: object) -> tuple[optax.Updates, jax.Array]:
        if isinstance(grads, FactoredGrad):
            grads = grads._pullback(grads._slopes)
        return _clip_norm(grads, tau)

    return _transformation(clip, tau)


def per_example_clip(
    tau: Tau, *, axis_name: AxisName = None
) -> optax.GradientTransformationExtraArgs:
    """Clips each example's gradient to norm tau (eq. 6), and returns their mean.

    Its input is the output of `jax.vmap(jax.grad(...))`: every leaf has a leading example axis.
    That has no meaning for a model with BatchNorm, whose examples interact. `update` takes
    optional `weights=`, one per example; an example of weight 0 is left out.

    Args:
      tau: A number, possibly traced, or an optax schedule.
      axis_name: The device axis that splits the batch, if any. Under shard_map, first mark the
        parameters as varying over it (`jax.lax.pcast`), or JAX sums gradients across devices.

    >>> clip = rc.per_example_clip(1.0)
    >>> grads = jnp.array([[3.0, 4.0], [0.0, 0.0], [0.3, 0.4]])
    >>> print(*(f"{g:.1f}" for g in clip.update(grads, clip.init(None))[0]))
    0.3 0.4
    """

    def clip(
        grads: optax.Updates,
        tau: ArrayLike,
        params: optax.Params,
        weights: ArrayLike | None = None,
        **_: object,
    ) -> tuple[optax.Updates, jax.Array]:
        size = _count_examples(grads, params)
        weights = jnp.ones(size, jnp.float32) if weights is None else widen(weights)
        if weights.shape != (size,):
            raise ValueError(f"weights must have shape {(size,)}, got {weights.shape}.")
        shares = divide_or_zero(weights, total(weights.sum(), axis_name))

        def mean(leaf: jax.Array) -> jax.Array:
            share = shares.reshape((size,) + (1,) * (leaf.ndim - 1))
            return total(jnp.where(share == 0, 0, share * widen(leaf)).sum(0), axis_name)

        grads, clipped = jax.vmap(lambda example: _clip_norm(example, tau))(grads)
        return jax.tree.map(lambda leaf: mean(leaf).astype(leaf.dtype), grads), mean(clipped)

    return _transformation(clip, tau)


def l_clip(tau: Tau) -> optax.GradientTransformationExtraArgs:
    """Caps each example's slope in the margin at tau (L-clipping, eq. 7). Any loss will do.

    It must be the first stage of a chain, fed by `value_and_factored_grad`. For a convex loss
    the result is the gradient of `huberize(loss, tau)`.

    Args:
      tau: A number, possibly traced, or an optax schedule. Cross-entropy's slope is below 1, so
        only tau < 1 changes it.

    >>> _, grads = rc.value_and_factored_grad(lambda m: m, rc.losses.squared())(jnp.array(-9.0))
    >>> clip = rc.l_clip(0.5)
    >>> float(clip.update(grads, clip.init(None))[0])
    -0.5
    """

    def clip(grads: FactoredGrad, tau: ArrayLike, **_: object) -> tuple[optax.Updates, jax.Array]:
        _require_factored(grads, "l_clip", "huberize")
        return clip_slopes(grads, as_tau(tau, grads._slopes.dtype))

    return _transformation(clip, tau)


def cl_clip(tau: Tau) -> optax.GradientTransformationExtraArgs:
    """Caps the slope of each example's base loss at tau (CL-clipping, eq. 9).

    This is the clip that resists label noise. It must be the first stage of a chain, fed by
    `value_and_factored_grad` with a `Composite` loss. The result is the gradient of
    `partially_huberize(loss, tau)`.

    Args:
      tau: A number, possibly traced, or an optax schedule. With cross-entropy, an example is
        clipped when the model gives its label a probability below 1 / tau.

    >>> tx = optax.chain(rc.cl_clip(2.0), optax.sgd(1.0))
    >>> m = jnp.array(-1.0)
    >>> _, grads = rc.value_and_factored_grad(lambda m: m, rc.losses.cross_entropy())(m)
    >>> print(f"{tx.update(grads, tx.init(m))[0]:.4f}")
    0.3932
    """

    return _transformation(
        lambda grads, tau, **_: clip_slopes(grads, base_slope_bounds(grads, tau)), tau
    )


def link_of(grads: FactoredGrad, clip: str) -> Elementwise:
    """The link of a factored gradient's loss, or the reason why `clip` cannot take it."""
    _require_factored(grads, clip, "partially_huberize")
    return require_link(grads._loss, clip, "l_clip").link


def base_slope_bounds(grads: FactoredGrad, tau: ArrayLike) -> jax.Array:
    """The cap of eq. 9 moved to the margin, tau F'(m), so the base slope -1 / p is never formed."""
    log_p, log_slope = value_and_slope(link_of(grads, "cl_clip"), grads._margins)
    tau = as_tau(tau, log_p.dtype)
    return jnp.where(tau == jnp.inf, jnp.inf, tau * jnp.exp(log_p) * log_slope)


def _transformation(
    clip: Callable[..., tuple[optax.Updates, jax.Array]], tau: Tau
) -> optax.GradientTransformationExtraArgs:
    import optax  # noqa: PLC0415 - it brings in absl's flags, which `import robust_clip` must not.

    if isinstance(tau, str) and tau == "auto":
        raise TypeError("For an automatic tau, use rc.auto_cl_clip(num_classes).")
    if not callable(tau):
        check_tau(tau)

    def init(params: optax.Params) -> ClipState:
        return ClipState(jnp.zeros((), jnp.int32), jnp.zeros((), jnp.float32))

    def update(
        updates: optax.Updates,
        state: ClipState,
        params: optax.Params | None = None,
        **extra: object,
    ) -> tuple[optax.Updates, ClipState]:
        current = tau(state.step) if callable(tau) else tau
        updates, clipped = clip(updates, current, params=params, weights=extra.get("weights"))
        return updates, ClipState(optax.safe_increment(state.step), clipped.astype(jnp.float32))

    return optax.GradientTransformationExtraArgs(init, update)


def clip_slopes(grads: FactoredGrad, bounds: jax.Array) -> tuple[optax.Updates, jax.Array]:
    """The gradient with each slope capped at its bound, and the share of examples clipped."""
    slopes = grads._slopes
    capped = jnp.where(jnp.abs(slopes) <= bounds, slopes, jnp.sign(slopes) * bounds)
    return grads._pullback(capped), grads._mean(exceeds(grads, bounds))


def exceeds(grads: FactoredGrad, bounds: ArrayLike) -> jax.Array:
    """A slope that equals its bound but for rounding, as 1 - p does at tau = 1, is not clipped."""
    return jnp.abs(grads._slopes) > jnp.asarray(bounds) * (1 + 1e-5)


def _clip_norm(grads: optax.Updates, tau: ArrayLike) -> tuple[optax.Updates, jax.Array]:
    leaves = [jnp.abs(widen(leaf)) for leaf in jax.tree.leaves(grads)]
    if not leaves:
        return grads, jnp.zeros((), bool)
    peak = functools.reduce(jnp.maximum, [leaf.max(initial=0) for leaf in leaves])
    # Squares are summed in this unit so that they neither overflow nor vanish. Its limits keep
    # its reciprocal a normal number, because CPUs flush the others to zero.
    tiny = float(jnp.finfo(peak.dtype).tiny)
    unit = jax.lax.stop_gradient(jnp.clip(peak, 4 * tiny, 0.25 / tiny))
    squares = sum(jnp.square(leaf / unit).sum() for leaf in leaves)
    norm = jnp.sqrt(jnp.where(peak == 0, 1, squares))
    tau = as_tau(tau, peak.dtype)
    keep = (peak == 0) | (tau == jnp.inf) | (norm * unit <= tau)
    factor = jnp.where(keep, 0, tau) / norm

    def scale(leaf: jax.Array) -> jax.Array:
        leaf = jnp.asarray(leaf)
        return jnp.where(keep, leaf, (widen(leaf) / unit * factor).astype(leaf.dtype))

    return jax.tree.map(scale, grads), ~keep


def _require_factored(grads: object, clip: str, equivalent: str) -> None:
    if not isinstance(grads, FactoredGrad):
        raise TypeError(
            f"{clip} got an ordinary gradient, in which each example's slope is already lost. "
            "Compute it with rc.value_and_factored_grad and make this clip the first stage of "
            f"the chain, or keep jax.grad and train on rc.{equivalent}(loss, tau)."
        )


def _count_examples(grads: optax.Updates, params: optax.Params) -> int:
    shapes = [] if isinstance(grads, FactoredGrad) else [g.shape for g in jax.tree.leaves(grads)]
    stacked = len({shape[:1] for shape in shapes}) == 1 and all(shapes)
    if stacked and params is not None:
        stacked = [shape[1:] for shape in shapes] == [jnp.shape(p) for p in jax.tree.leaves(params)]
    if not stacked:
        raise ValueError(
            "per_example_clip needs one gradient per example, stacked on a leading axis of every "
            "leaf, as jax.vmap(jax.grad(loss_fn), in_axes=(None, 0, 0)) gives. To clip a batch "
            "gradient, use global_clip."
        )
    return shapes[0][0]
