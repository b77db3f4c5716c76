"""A gradient whose factors, the loss's slopes and the model's vjp, are not yet multiplied.

A batch gradient has lost each example's slope, so no optax transformation could clip those.
`value_and_factored_grad` hands optax the factors of eq. 3 instead.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from robust_clip._src.numerics import (
    AxisName,
    Elementwise,
    divide_or_zero,
    total,
    value_and_slope,
    widen,
)

_REMEDY = (
    "Pass it straight to an optax chain whose first stage is rc.cl_clip, rc.l_clip or "
    "rc.global_clip, inside the function that computed it. MultiSteps and apply_if_finite go "
    "after the clip. Across devices, give value_and_factored_grad an axis_name instead of calling "
    "pmean. With nnx.Optimizer, call the clip's update first and pass on its result."
)


class _NamesTheRemedy(type):
    def __repr__(cls) -> str:
        # Some of JAX's errors quote only the type of a value that it cannot take.
        return f"<class 'robust_clip.FactoredGrad', which is not an array or a pytree. {_REMEDY}>"


if TYPE_CHECKING:
    from optax import Params, Updates


class FactoredGrad(metaclass=_NamesTheRemedy):
    """The factors of Menon et al., eq. 3, on their way to a clip. Its attributes are private.

    It is deliberately not a pytree: if it were, a habitual `lax.pmean(grads)` would average the
    saved activations and give a wrong gradient without a word.

    >>> _, grads = rc.value_and_factored_grad(lambda w: w, rc.losses.hinge())(jnp.zeros(2))
    >>> isinstance(grads, rc.FactoredGrad)
    True
    """

    def __init__(
        self,
        loss: Elementwise,
        margins: jax.Array,
        slopes: jax.Array,
        mean: Callable[[jax.Array], jax.Array],
        pullback: Callable[[jax.Array], "Updates"],
        shares: jax.Array,
        classes: jax.Array | None,
        axis_name: AxisName,
    ) -> None:
        self._loss = loss
        self._margins = margins
        self._slopes = slopes
        self._mean = mean
        self._pullback = pullback
        self._shares = shares
        self._classes = classes
        self._axis_name = axis_name

    def __contains__(self, key: object) -> bool:
        return False  # flax's TrainState looks for a special key in the gradients.

    def __repr__(self) -> str:
        return f"<an instance of {type(self)!r}>"

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(f"A FactoredGrad is not an ordinary gradient yet. {_REMEDY}")

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"A FactoredGrad has no {name!r}: it is not an array. {_REMEDY}")

    __array__ = __getitem__ = __iter__ = __neg__ = __abs__ = __pow__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = _refuse
    __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse


def value_and_factored_grad(
    margin_fn: Callable[..., Any],
    loss: Elementwise,
    *,
    weights: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    has_aux: bool = False,
    axis_name: AxisName = None,
) -> Callable[..., tuple[Any, FactoredGrad]]:
    """Like `jax.value_and_grad` of mean(loss(margin_fn(params))), stopping short at eq. 3.

    Args:
      margin_fn: Parameters, then any other arguments, to margins of any shape.
      loss: An elementwise margin loss.
      weights: Non-negative, one per margin; the mean becomes a weighted one. A margin of weight
        0 is left out, even if it is NaN. If all weights are 0, so are the loss and gradient.
      labels: The class of each margin, with which `auto_cl_clip` works by class. Other clips
        pass over them.
      has_aux: Whether `margin_fn` returns (margins, aux).
      axis_name: The pmap, vmap or shard_map axis that splits the batch, with the parameters the
        same on every device. Loss and gradient then cover the whole batch: do not pmean them.

    Returns:
      A function giving (loss, grads), or ((loss, aux), grads). The loss is the unclipped one.
      `grads` is for an optax chain that starts with `cl_clip`, `l_clip` or `global_clip`.

    >>> x, y, w = jnp.array([[1.0], [-9.0]]), jnp.array([1, 1]), jnp.ones(1)
    >>> grad_fn = rc.value_and_factored_grad(
    ...     lambda w: rc.binary_margin(x @ w, y), rc.losses.cross_entropy())
    >>> value, grads = grad_fn(w)
    >>> clip = rc.cl_clip(2.0)
    >>> print(f"{clip.update(grads, clip.init(w))[0][0]:.3f}")  # The outlier barely counts.
    -0.133
    """

    def evaluate(params: "Params", *args: object, **kwargs: object) -> tuple[Any, FactoredGrad]:
        def forward(p: "Params") -> tuple[jax.Array, object]:
            output = margin_fn(p, *args, **kwargs)
            if has_aux != isinstance(output, tuple):
                raise TypeError(
                    "margin_fn must return margins, or (margins, aux) with has_aux=True."
                )
            margins, aux = output if has_aux else (output, None)
            return widen(margins), aux

        margins, model_pullback, aux = jax.vjp(forward, params, has_aux=True)
        value, grads = factor(
            loss, margins, model_pullback, weights=weights, labels=labels, axis_name=axis_name
        )
        return ((value, aux) if has_aux else value), grads

    return evaluate


def factor(
    loss: Elementwise,
    margins: jax.Array,
    model_pullback: Callable[[jax.Array], tuple["Updates"]],
    *,
    weights: ArrayLike | None,
    labels: ArrayLike | None,
    axis_name: AxisName,
) -> tuple[jax.Array, FactoredGrad]:
    """The mean loss of these margins and its factored gradient, given the model's backward pass."""
    shares = _shares(weights, margins, axis_name)
    counted = shares != 0
    margins = jnp.where(counted, margins, 0)
    values, slopes = value_and_slope(loss, margins)

    def mean(x: jax.Array) -> jax.Array:
        return total(jnp.where(counted, shares * x, 0).sum(), axis_name)

    def pullback(clipped_slopes: jax.Array) -> "Updates":
        # Through the psum and then a pmean: this is right whether or not the transformation
        # in force already sums the gradients of replicated parameters, as shard_map does.
        per_margin = jax.grad(mean)(margins)
        (grads,) = model_pullback(jnp.where(counted, per_margin * clipped_slopes, 0))
        return grads if axis_name is None else _pmean(grads, axis_name)

    value = mean(values)
    classes = None if labels is None else _classes(labels, margins)
    return value, FactoredGrad(loss, margins, slopes, mean, pullback, shares, classes, axis_name)


def _shares(weights: ArrayLike | None, margins: jax.Array, axis_name: AxisName) -> jax.Array:
    """Each margin's share of the mean, over all devices."""
    if weights is None:
        return jnp.full_like(margins, 1 / max(total(margins.size, axis_name), 1))
    weights = jnp.asarray(weights, margins.dtype)
    if weights.shape != margins.shape:
        raise ValueError(
            f"weights must have the margins' shape {margins.shape}, got {weights.shape}."
        )
    return divide_or_zero(weights, total(weights.sum(), axis_name))


def _classes(labels: ArrayLike, margins: jax.Array) -> jax.Array:
    labels = jnp.asarray(labels)
    if labels.shape != margins.shape:
        raise ValueError(
            f"labels must have the margins' shape {margins.shape}, got {labels.shape}. For soft "
            "labels, use rc.auto_cross_entropy."
        )
    classes = labels.astype(jnp.int32)
    return jnp.where(classes == labels, classes, -2)  # A fraction is of no class.


def _pmean(grads: "Updates", axis_name: AxisName) -> "Updates":
    if jax.default_backend() != "cpu":
        return jax.lax.pmean(grads, axis_name)
    # CPU devices meet once per array, which costs a small model a tenth of its step.
    flat, unravel = ravel_pytree(grads)
    return unravel(jax.lax.pmean(flat, axis_name))
