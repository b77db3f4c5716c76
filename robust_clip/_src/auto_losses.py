"""The automatic tau as losses, for loops that use plain `jax.grad`."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from robust_clip._src import tau_rule
from robust_clip._src.margins import check_logits, class_margins, is_class, log_probability, margin
from robust_clip._src.numerics import AxisName, widen
from robust_clip._src.tau_rule import DEFAULT_RULE, ClassClipState, Observed, TauRule


@dataclasses.dataclass(frozen=True)
class _Softmax:
    num_classes: int
    rule: TauRule = DEFAULT_RULE

    def init(self) -> ClassClipState:
        return tau_rule.start(self.num_classes)

    def apply(
        self,
        logits: ArrayLike,
        labels: ArrayLike,
        state: ClassClipState,
        *,
        weights: ArrayLike | None = None,
        ignore_label: int | None = None,
        axis_name: AxisName = None,
    ) -> tuple[jax.Array, ClassClipState]:
        logits, labels = widen(logits), jnp.asarray(labels)
        if logits.shape[-1:] != (self.num_classes,):
            raise ValueError(
                f"logits need a last axis of {self.num_classes} classes, got shape {logits.shape}. "
                "For sigmoid heads, or one score per example, use auto_sigmoid_cross_entropy."
            )
        weights = _weights(weights, logits.shape[:-1])
        if labels.shape == logits.shape:
            targets = _shares(labels, weights[..., None])
            margins = class_margins(jnp.where(weights[..., None] != 0, logits, 0))
            classes = jnp.broadcast_to(jnp.arange(self.num_classes), logits.shape)
            observed = _observed(margins, classes, targets, logits)
            losses, state = _clipped(self.rule, state, observed, axis_name)
            return _loud(losses.sum(-1), logits), state
        logits, labels = check_logits(logits, labels)
        if ignore_label is not None:
            weights = jnp.where(labels == ignore_label, 0, weights)
        # Padding may hold NaN or be all -inf, which must not reach the gradient.
        logits = jnp.where(weights[..., None] != 0, logits, 0)
        own = log_probability(logits, labels)
        log_p = jnp.where(is_class(labels, self.num_classes), own, jnp.nan)
        # Of many classes, the rule needs a margin only to tell whether its label is the top one.
        rough = log_p - jnp.log(-jnp.expm1(log_p))
        margins = margin(logits, labels) if self.num_classes == 2 else rough
        observed = Observed(margins, jnp.where(weights != 0, log_p, 0), labels, weights, logits)
        losses, state = _clipped(self.rule, state, observed, axis_name)
        return _loud(losses, own[..., None]), state


@dataclasses.dataclass(frozen=True)
class _Sigmoid:
    num_heads: int
    rule: TauRule = DEFAULT_RULE

    def init(self) -> ClassClipState:
        return tau_rule.start(2 * self.num_heads)

    def apply(
        self,
        logits: ArrayLike,
        labels: ArrayLike,
        state: ClassClipState,
        *,
        weights: ArrayLike | None = None,
        ignore_label: int | None = None,
        axis_name: AxisName = None,
    ) -> tuple[jax.Array, ClassClipState]:
        logits, labels, several = widen(logits), widen(labels), self.num_heads > 1
        if labels.shape != logits.shape or (several and logits.shape[-1:] != (self.num_heads,)):
            raise ValueError(
                f"logits and labels need one shape, with a last axis of {self.num_heads} heads; "
                f"got {logits.shape} and {labels.shape}."
            )
        weights = _weights(weights, logits.shape)
        if ignore_label is not None:
            weights = jnp.where(labels == ignore_label, 0, weights)
        targets = _shares(jnp.stack([1 - labels, labels], -1), weights[..., None])
        margins = jnp.where(weights != 0, logits, 0)[..., None] * jnp.array([-1, 1])
        classes = jnp.arange(2 * self.num_heads).reshape((-1, 2) if several else 2)
        classes = jnp.broadcast_to(classes, margins.shape)
        observed = _observed(margins, classes, targets, None)
        losses, state = _clipped(self.rule, state, observed, axis_name)
        return _loud(losses.sum(-1), logits[..., None]), state


def auto_cross_entropy(num_classes: int, *, rule: TauRule = DEFAULT_RULE) -> _Softmax:
    """Softmax cross-entropy under CL-clipping (Menon et al., eq. 9), with a tau for each class.

    The `rule` sets each tau from the run itself, and mutes only as many labels as seem wrong.
    `init()` gives the state, and `apply(logits, labels, state)` gives one loss per example and the
    next state. A loss has the value of plain cross-entropy, and the gradient of `auto_cl_clip`.

    `apply` takes logits [..., K], and class indices [...] or soft labels [..., K]. Its keywords:
      weights: They multiply the losses. An example of weight 0 is left out, even if it is NaN.
      ignore_label: Examples with this label get weight 0. Any other label that is not a class
        gives a NaN loss, and a NaN gradient unless you mask that loss.
      axis_name: The device axis that splits the batch, so that all devices keep one state.

    >>> auto = rc.auto_cross_entropy(num_classes=3)
    >>> def loss_fn(logits, state):
    ...     losses, state = auto.apply(logits, jnp.array([0, 2]), state)
    ...     return losses.mean(), state
    >>> grad_fn = jax.value_and_grad(loss_fn, has_aux=True)
    >>> (loss, state), grads = grad_fn(jnp.zeros((2, 3)), auto.init())
    >>> print(f"{loss:.4f} {state.tau:.1f}")
    1.0986 3.0
    """
    return _Softmax(tau_rule.check_count(num_classes, "num_classes", 2), rule)


def auto_sigmoid_cross_entropy(num_heads: int = 1, *, rule: TauRule = DEFAULT_RULE) -> _Sigmoid:
    """`auto_cross_entropy` (eq. 9) for sigmoid heads. Each head's 0s and its 1s are two classes.

    `apply` takes logits and labels from 0 to 1, both [..., num_heads], and gives losses of that
    shape. With one head, any shape will do. Its keywords are those of `auto_cross_entropy`.

    >>> auto = rc.auto_sigmoid_cross_entropy(num_heads=3)
    >>> losses, state = auto.apply(jnp.zeros((1, 3)), jnp.array([[1, 0, 1]]), auto.init())
    >>> print(f"{losses.mean():.4f}")
    0.6931
    """
    return _Sigmoid(tau_rule.check_count(num_heads, "num_heads", 1), rule)


def _weights(weights: ArrayLike | None, shape: tuple[int, ...]) -> jax.Array:
    return jnp.broadcast_to(jnp.asarray(1.0 if weights is None else weights, "float32"), shape)


def _shares(labels: jax.Array, weights: jax.Array) -> jax.Array:
    """Soft labels times weights. A label with a negative share is a bad one, and becomes NaN."""
    valid = (labels >= 0).all(-1, keepdims=True)
    return jnp.where(weights == 0, 0, weights * jnp.where(valid, labels, jnp.nan))


def _observed(
    margins: jax.Array, classes: jax.Array, shares: jax.Array, logits: jax.Array | None
) -> Observed:
    margins = jnp.where(shares != 0, margins, 0)
    return Observed(margins, jax.nn.log_sigmoid(margins), classes, shares, logits)


def _clipped(
    rule: TauRule, state: ClassClipState, observed: Observed, axis_name: AxisName
) -> tuple[jax.Array, ClassClipState]:
    is_bad = jnp.isnan(observed.weights)
    weights = jnp.where(is_bad, 0, observed.weights)
    caps, state = rule.weigh(state, observed._replace(weights=weights), axis_name)
    losses = -weights * _scale_gradient(observed.log_p, jnp.minimum(caps, 1))
    # Added, since a NaN factor would spoil the gradient even where the caller masks the loss.
    return losses + jnp.where(is_bad, jnp.nan, 0), state


@jax.custom_jvp
def _scale_gradient(x: jax.Array, scale: jax.Array) -> jax.Array:
    return x


_scale_gradient.defjvps(lambda tangent, _, x, scale: (tangent * scale).astype(x.dtype), None)


@jax.custom_vjp
def _loud(losses: jax.Array, logits: jax.Array) -> jax.Array:
    """The losses. One that is NaN and is used gives its logits a NaN gradient, not a zero one."""
    return losses


def _loud_backward(
    saved: tuple[jax.Array, jax.Array], cotangent: jax.Array
) -> tuple[jax.Array, jax.Array]:
    losses, logits = saved
    spoilt = jnp.isnan(losses) & (cotangent != 0)
    return cotangent, jnp.where(spoilt[..., None], jnp.nan, jnp.zeros_like(logits))


_loud.defvjp(lambda losses, logits: (losses, (losses, logits)), _loud_backward)
