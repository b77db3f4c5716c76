"""Floating-point rules that the losses and clips share."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

Elementwise = Callable[[jax.Array], jax.Array]
# The device axis, or axes, that split a batch.
AxisName = Hashable | None
Summed = TypeVar("Summed")
# One that may be traced. chex has such a type, but importing chex defines flags.
Number = float | jax.Array


def widen(x: ArrayLike) -> jax.Array:
    """Casts to float32 or wider: half precision cannot hold a loss's tails."""
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return x.astype(float)
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else x


def value_and_slope(function: Elementwise, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """An elementwise function and its derivative at each entry of `x`."""
    # Reverse mode, so that a user's custom_vjp works too.
    value, pullback = jax.vjp(function, x)
    if jnp.shape(value) != x.shape:
        raise ValueError(
            f"A loss must be elementwise, but margins of shape {x.shape} gave shape "
            f"{jnp.shape(value)}. Remove the mean or sum from the loss."
        )
    return value, pullback(jnp.ones_like(value))[0]


def slope(function: Elementwise, x: jax.Array) -> jax.Array:
    return value_and_slope(function, x)[1]


@jax.custom_jvp
def expm1(x: jax.Array) -> jax.Array:
    """exp(x) - 1. JAX's own derivative, expm1(x) + 1, rounds to 0 below -17."""
    return jnp.expm1(x)


expm1.defjvps(lambda tangent, _, x: tangent * jnp.exp(x))


def lowest_log_probability(dtype: DTypeLike) -> float:
    """The log of a probability whose reciprocal still fits `dtype` with room to spare."""
    return -700.0 if jnp.finfo(dtype).bits == 64 else -80.0


def total(x: Summed, axis_name: AxisName) -> Summed:
    """Sums over devices, if there is a device axis."""
    return x if axis_name is None else jax.lax.psum(x, axis_name)


def replicated(x: ArrayLike) -> jax.Array:
    """Under an explicit mesh, the whole array on every device, as a gather or scatter needs."""
    x = jnp.asarray(x)
    if any(jax.typeof(x).sharding.spec):
        return jax.sharding.reshard(x, jax.sharding.PartitionSpec())
    return x


def divide_or_zero(numerator: ArrayLike, denominator: jax.Array) -> jax.Array:
    """A mean's last step, for sums that are 0 wherever their count is."""
    return jnp.divide(numerator, jnp.where(denominator == 0, 1, denominator))


def check_tau(tau: ArrayLike) -> None:
    """Refuses a threshold that is known to be wrong. A traced one cannot be seen."""
    if isinstance(tau, jax.core.Tracer):
        return
    value = np.asarray(tau)
    if value.ndim != 0 or value.dtype.kind not in "iufV":
        raise TypeError(f"tau must be one number, got {tau!r}.")
    # A schedule under inject_hyperparams arrives as an array, and may have reached 0.
    if not (value > 0 or (value == 0 and isinstance(tau, jax.Array))):
        raise ValueError(f"tau must be positive, got {tau}. Use float('inf') for no clipping.")


def as_tau(tau: ArrayLike, dtype: DTypeLike) -> jax.Array:
    """The threshold as an array; a negative traced one becomes NaN, so that it is noticed."""
    tau = jnp.asarray(tau, dtype)
    return jnp.where(tau >= 0, tau, jnp.nan)


def double_precision() -> AbstractContextManager[None]:
    """A context in which JAX has 64-bit floats. Before JAX 0.8 it had another name."""
    owner: Any = jax if hasattr(jax, "enable_x64") else jax.experimental
    return owner.enable_x64(True)
