"""The one training step, built on the public clips. Everything here is a pure function."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

import robust_clip as rc
from robust_clip._src.numerics import divide_or_zero, total
from robust_clip._src.risks import gather
from robust_clip.methods._protocol import MarginMethod, gives_margins
from robust_clip.models.model import Inputs, Tree, Weights
from robust_clip.training import forward, views
from robust_clip.training.program import DeviceBatch, Program, TrainState

TALLIES = ("examples", "loss", "clipped", "correct", "corrupted", "corrupted_correct")


class Gradient(NamedTuple):
    """The batch's mean loss, its gradient in the form that the clip needs, and what else was seen.

    `targets` is each class's share of each label, or None if the labels are hard.
    """

    loss: jax.Array
    grads: rc.FactoredGrad | Tree
    seen: forward.Seen
    targets: jax.Array | None = None


def initial_state(program: Program, sample: Inputs) -> TrainState:
    """Fresh weights and a fresh optimiser. The loop adds what is kept for each row."""
    x = program.network.inputs(sample)
    if program.perturbation:
        x = program.perturbation.widen(x)
    weights = program.network.model.init(jax.random.key(program.seed), x)
    return TrainState(
        **weights,
        optimizer=program.chain(0.0, 1.0).init(weights["params"]),
        ema=None if program.average_decay is None else weights,
    )


def train_step(
    program: Program, state: TrainState, batch: DeviceBatch
) -> tuple[TrainState, jax.Array]:
    """Returns the next state, and this device's sums of the quantities named in TALLIES."""
    chex.assert_equal_shape([batch.labels, batch.rows, batch.mask, batch.places])
    weights = program.objective.weights(
        batch.labels, batch.taught, program.num_classes, program.axis_name
    )
    if gives_margins(program.method):
        gradient = _of_margins(program, program.method, state, batch, weights)
    else:
        gradient = _of_losses(program, state, batch, weights)

    updates, optimizer = program.chain(batch.learning_rate, batch.tau).update(
        gradient.grads, state.optimizer, state.params, weights=weights, logits=gradient.seen.logits
    )
    params = program.optimizer.apply_updates(state.params, updates)
    state = state._replace(
        params=params,
        batch_stats=gradient.seen.batch_stats,
        optimizer=optimizer,
        method=gradient.seen.method,
    )
    if state.ema is not None:
        state = state._replace(ema=_averaged(program, state.ema, state.weights, batch.step))
    if state.examples is not None:
        rows, visits = gather(
            (batch.rows, _visits(program, state, batch, gradient)), program.axis_name
        )
        state = state._replace(examples=jnp.asarray(state.examples).at[rows].add(visits))
    return state, _tallies(state, batch, gradient)


def _of_losses(
    program: Program, state: TrainState, batch: DeviceBatch, weights: jax.Array
) -> Gradient:
    def losses(params: Tree) -> tuple[jax.Array, forward.Seen]:
        own = state._replace(params=program.optimizer.hold_frozen(params))
        return forward.losses(program, own, batch)

    (loss, seen), grads = rc.value_and_factored_grad(
        losses, lambda values: values, weights=weights, has_aux=True, axis_name=program.axis_name
    )(state.params)
    return Gradient(loss, grads, seen)


def _of_margins(
    program: Program,
    method: MarginMethod,
    state: TrainState,
    batch: DeviceBatch,
    weights: jax.Array,
) -> Gradient:
    """A factored gradient, whose slopes a clip can cap; or if it asks, one for each example."""
    clip, axis = program.optimizer.clip, program.axis_name
    x, keys = views.view(program, batch, "weak"), views.model_keys(program, batch, batch.places)
    targets = _soft_targets(method, batch, program.num_classes)

    def terms(
        params: Tree, x: Inputs, labels: jax.Array, example_keys: jax.Array
    ) -> tuple[jax.Array, forward.Seen]:
        own = state._replace(params=program.optimizer.hold_frozen(params))
        hard_labels = labels if targets is None else None
        own_keys = keys._replace(examples=example_keys)
        return forward.margins(program, method, own, x, hard_labels, own_keys)

    def example_loss(params: Tree, target: Tree, example: Tree) -> tuple[jax.Array, jax.Array]:
        values, seen = terms(params, *jax.tree.map(lambda part: part[None], example))
        values = method.slope_loss(values)
        return (values if target is None else values * target).sum(), seen.logits[0]

    examples = x, batch.labels, keys.examples
    if clip.needs == "examples":
        of_each = jax.vmap(jax.value_and_grad(example_loss, has_aux=True), (None, 0, 0))
        (values, logits), grads = of_each(state.params, targets, examples)
        sums = jnp.where(batch.taught, weights * values, 0).sum(), weights.sum(dtype=jnp.float32)
        seen = forward.Seen(logits, state.batch_stats, state.method)
        return Gradient(divide_or_zero(*total(sums, axis)), grads, seen)

    classes = batch.labels
    if targets is not None:
        weights, classes = weights[:, None] * targets, jnp.indices(targets.shape)[1]
    (loss, seen), grads = rc.value_and_factored_grad(
        terms,
        method.slope_loss,
        weights=weights,
        labels=None if program.objective.pairs else classes,
        has_aux=True,
        axis_name=axis,
    )(state.params, *examples)
    return Gradient(loss, grads, seen, targets)


def _soft_targets(method: MarginMethod, batch: DeviceBatch, num_classes: int) -> jax.Array | None:
    if batch.targets is None and batch.partner is None and not method.label_smoothing:
        return None
    targets = jax.nn.one_hot(batch.labels, num_classes) if batch.targets is None else batch.targets
    if batch.partner is not None:
        targets = batch.partner.blend_targets(targets)
    return optax.smooth_labels(targets, method.label_smoothing)


def _averaged(program: Program, average: Weights, weights: Weights, step: chex.Array) -> Weights:
    decay = program.average_decay
    assert decay is not None
    # The shares of the steps so far sum to 1, so the starting weights leave no trace.
    share = (1 - decay) / -jnp.expm1((step + 1) * jnp.log(decay))

    def move(old: jax.Array, new: jax.Array) -> jax.Array:
        is_counter = not jnp.issubdtype(new.dtype, jnp.inexact)
        return new if is_counter else (old + share * (new - old)).astype(old.dtype)

    return jax.tree.map(move, average, weights)


def _visits(
    program: Program, state: TrainState, batch: DeviceBatch, gradient: Gradient
) -> jax.Array:
    """What this step adds to each example's history: 1, its margin, and whether it was clipped."""
    clipped = program.optimizer.clip.changed(gradient.grads, batch.tau, state.optimizer["clip"])
    if gradient.targets is not None and clipped.ndim == 2:
        clipped = (gradient.targets * clipped).sum(1)
    margins = rc.margin(gradient.seen.logits, batch.labels)
    return jnp.stack(jnp.broadcast_arrays(1.0, margins, clipped * batch.taught), 1)


def _tallies(state: TrainState, batch: DeviceBatch, gradient: Gradient) -> jax.Array:
    correct = gradient.seen.logits.argmax(-1) == batch.labels
    clipped = state.optimizer["clip"].clipped
    columns = (1, gradient.loss, clipped, correct, batch.corrupted, batch.corrupted & correct)
    return jnp.stack([jnp.where(batch.taught, c, 0).sum(dtype=jnp.float32) for c in columns])
