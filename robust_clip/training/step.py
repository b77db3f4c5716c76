"""One training step, from a batch to the next state. Everything here is a pure function.

`train_step` does these things, in the order of this file:

1. It takes the batch's labels. The target weighs each example, and the labels may be made soft.
2. It scales and augments the inputs, and runs the model on them.
3. It finds the gradient, in the form that the clip needs. Most clips take it factored: the loss's
   slope at each margin and the model's backward pass, not yet multiplied.
4. It runs the optax chain. The first stage is the clip, which caps the slopes, runs the backward
   pass, and hands an ordinary gradient to Adam or SGD.
5. It updates the moving average of the weights, each example's history and the tallies.

Every random key derives from the seed, the step and an example's place in the whole batch, so a
run is the same on any number of devices.
"""

import dataclasses
import functools
from typing import NamedTuple, cast

import chex
import jax
import jax.numpy as jnp
import optax

from robust_clip._src.factored import FactoredGrad, factor, value_and_factored_grad
from robust_clip._src.margins import margin
from robust_clip._src.numerics import divide_or_zero, total, widen
from robust_clip._src.risks import gather
from robust_clip.methods._protocol import (
    AnyMethod,
    Batch,
    MarginMethod,
    Method,
    ModelMethod,
    calls_model,
    gives_margins,
    takes_unlabelled,
)
from robust_clip.models import augmentation
from robust_clip.models.model import Inputs, Randomness, Tree, Weights, fold_each
from robust_clip.targets import Labels, Target, Terms
from robust_clip.training.classifier import Network
from robust_clip.training.mixup import Partner
from robust_clip.training.net import StepNet
from robust_clip.training.optimizers import Optimizer, static
from robust_clip.training.perturbation import Perturbation

# What each step sums over the examples that it learns from, and that have a label.
TALLIES = ("examples", "loss", "clipped", "correct", "corrupted", "corrupted_correct")
_VIEWS = ("plain", "weak", "strong")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Program:
    """What is constant over a run.

    The static fields are compiled in. The others are traced, so runs that differ only in those
    share one compilation.

    Attributes:
      average_decay: That of the moving average of the weights, or None if the run keeps none.
      batch_size: That of the whole batch, over all devices.
      shift: How the weak view moves an image, or None if it leaves the inputs as they are.
      strong: Whether the strong view takes the place of the weak one.
      axis_name: The device axis that splits each batch, or None on one device.
    """

    network: Network
    optimizer: Optimizer
    seed: chex.Numeric
    perturbation: Perturbation | None
    average_decay: chex.Numeric | None
    method: AnyMethod = static()
    target: Target = static()
    batch_size: int = static()
    shift: augmentation.Shift | None = static()
    strong: bool = static()
    axis_name: str | None = static()

    def chain(
        self, learning_rate: chex.Numeric, tau: chex.Numeric
    ) -> optax.GradientTransformationExtraArgs:
        return self.optimizer.chain(learning_rate, tau, self.target.num_classes, self.axis_name)


class TrainState(NamedTuple):
    """All the arrays that a step changes. Checkpoints store them under these names.

    Attributes:
      params: The model's parameters.
      batch_stats: What the model keeps and does not learn, such as BatchNorm's statistics.
      optimizer: The state of each stage of the optimiser, by name. The first is "clip".
      method: The method's own state.
      ema: The moving average of the weights, if the run keeps one.
      examples: Each row's visits, summed margin and times clipped, if the run records them.
    """

    params: Tree
    batch_stats: Tree
    optimizer: Tree
    method: Tree = ()
    ema: Weights | None = None
    examples: chex.Array | None = None

    @property
    def weights(self) -> Weights:
        return {"params": self.params, "batch_stats": self.batch_stats}


class DeviceBatch(NamedTuple):
    """One device's part of one step. On the host, each field has axes of devices and steps too.

    Attributes:
      x: Features: raw if they are bytes, and otherwise already scaled.
      labels: The given labels, [examples, ...].
      rows: Each example's number in the training set, or for padding that set's size.
      mask: False for padding.
      taught: False for padding, and for the rows that are held out for calibration.
      corrupted: Whether noise changed each label. It is tallied, and never learnt from.
      places: Each example's place in the whole batch, from which its random key derives.
      step: The number of steps before this one.
      learning_rate: The schedule's value at this step.
      tau: The clip's threshold at this step, unless it sets its own.
      partner: Under mixup, the example that is blended into each.
      soft_labels: If the data has them, they are learnt in place of `labels`.
      weights: If the data has them, how much each example counts.
      labelled: If some rows have no label, false for those. Their label is -1.
    """

    x: Inputs
    labels: chex.Array
    rows: chex.Array
    mask: chex.Array
    taught: chex.Array
    corrupted: chex.Array
    places: chex.Array
    step: chex.Array
    learning_rate: chex.Array
    tau: chex.Array
    partner: Partner | None = None
    soft_labels: chex.Array | None = None
    weights: chex.Array | None = None
    labelled: chex.Array | None = None


class Gradient(NamedTuple):
    """What the forward pass gives.

    Attributes:
      loss: The whole batch's weighted mean, before any clipping.
      grads: In the form that the clip needs: factored, or else one gradient for each example.
      logits: This device's.
      batch_stats: The model's next statistics.
      method: The method's next state.
    """

    loss: jax.Array
    grads: FactoredGrad | Tree
    logits: jax.Array
    batch_stats: Tree
    method: Tree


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
    chex.assert_equal_shape_prefix([batch.labels, batch.rows, batch.mask, batch.places], 1)
    labels, method = _labels(program, batch), program.method
    if not gives_margins(method):
        gradient = _gradient_of_losses(program, state, batch, labels)
    elif program.optimizer.clip.needs == "examples":
        gradient = _gradient_of_each_example(program, method, state, batch, labels)
    else:
        gradient = _gradient_of_margins(program, method, state, batch, labels)

    chain = program.chain(batch.learning_rate, batch.tau)
    updates, optimizer = chain.update(
        gradient.grads,
        state.optimizer,
        state.params,
        weights=labels.weights,
        logits=gradient.logits,
    )
    state = state._replace(
        params=program.optimizer.apply_updates(state.params, updates),
        batch_stats=gradient.batch_stats,
        optimizer=optimizer,
        method=gradient.method,
    )
    state = state._replace(
        ema=_moving_average(program, state, batch),
        examples=_example_history(program, state, batch, labels, gradient),
    )
    return state, _tallies(program, state, batch, labels, gradient)


# 1. The labels.


def _labels(program: Program, batch: DeviceBatch) -> Labels:
    """They are soft if the data's are, or under mixup or label smoothing."""
    target, method, given = program.target, program.method, _classes(batch)
    weights = _weights(program, batch)
    smoothing = method.label_smoothing if gives_margins(method) else 0.0
    if batch.soft_labels is None and batch.partner is None and not smoothing:
        return Labels(given, weights)

    def as_soft(examples: DeviceBatch | Partner) -> jax.Array:
        if examples.soft_labels is None:
            return target.one_hot(jnp.asarray(examples.labels))
        return jnp.asarray(examples.soft_labels)

    soft = as_soft(batch)
    if partner := batch.partner:
        if batch.weights is not None:  # Each of the two labels keeps its own example's weight.
            share = divide_or_zero(
                partner.share * jnp.asarray(partner.weights), _blended_weights(batch)
            )
            partner = partner._replace(share=share.reshape(-1, *[1] * (soft.ndim - 1)))
        soft = partner.blend(soft, as_soft(partner))
    return Labels(given, weights, optax.smooth_labels(soft, smoothing))


def _weights(program: Program, batch: DeviceBatch) -> jax.Array:
    """How much each example counts: what the target makes of any weights that the data has."""
    taught = jnp.asarray(batch.taught)
    if batch.weights is not None:
        taught = taught * _blended_weights(batch)
    if batch.labelled is None:
        return program.target.weights(_classes(batch), taught, program.axis_name)
    weights = program.target.weights(_classes(batch), taught * batch.labelled, program.axis_name)
    if batch.soft_labels is None and not takes_unlabelled(program.method):
        return weights
    # A target may weigh by class. A row that has none counts as the others do on average.
    weighed, plain = total((weights.sum(), (taught * batch.labelled).sum()), program.axis_name)
    mean = jnp.where(plain > 0, divide_or_zero(weighed, plain), 1)
    return jnp.where(batch.labelled, weights, mean * taught)


def _classes(batch: DeviceBatch) -> jax.Array:
    """The given labels. Class 0 stands in where there is none, so that every loss is finite."""
    labels = jnp.asarray(batch.labels)
    return labels if batch.labelled is None else labels.clip(0)


def _blended_weights(batch: DeviceBatch) -> jax.Array:
    own, partner = jnp.asarray(batch.weights), batch.partner
    return partner.blend(own, jnp.asarray(partner.weights)) if partner else own


# 2. The inputs, their random keys, and the model.


def _view(program: Program, batch: DeviceBatch, kind: str, draw: int = 0) -> Inputs:
    """This device's inputs. Each `draw` of a kind is augmented independently of the others."""
    if kind not in _VIEWS:
        raise ValueError(f"batch.view takes one of {', '.join(_VIEWS)}, not {kind!r}.")
    if kind == "plain":
        return program.network.inputs(batch.x)

    def strong(x: Inputs, keys: jax.Array) -> Inputs:
        x = program.network.inputs(x)
        return program.network.model.strong_view(x, keys, weak_mirrors=program.shift is not None)

    def weak(x: Inputs, keys: jax.Array) -> Inputs:
        if program.shift:
            x = augmentation.crop_and_flip(x, keys, program.shift)
        x = program.network.inputs(x)
        if program.perturbation:
            x = program.perturbation.apply(x, batch.step, batch.places)
        return x

    # Further weak draws fold in even numbers, a partner 1, and strong draws odd ones from 3.
    keys = _example_keys(program, batch, batch.places)[:, 0]
    if kind == "strong":
        return strong(batch.x, fold_each(keys, 2 * draw + 3))
    if draw:
        keys = fold_each(keys, 2 * draw)
    augment = strong if program.strong else weak
    x = augment(batch.x, keys)
    if batch.partner:
        x = batch.partner.blend(x, augment(batch.partner.x, fold_each(keys, 1)))
    return x


def _step_key(program: Program, batch: DeviceBatch) -> jax.Array:
    # Folding in 1 first keeps these keys apart from those of initialisation.
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(program.seed), 1), batch.step)


def _method_key(program: Program, batch: DeviceBatch) -> jax.Array:
    # Folding in 2 keeps it apart from the keys of the examples and the model.
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(program.seed), 2), batch.step)


def _example_keys(program: Program, batch: DeviceBatch, places: chex.Array) -> jax.Array:
    """Two for each example: one to augment it, and one for the model."""
    key = _step_key(program, batch)
    return jax.vmap(lambda place: jax.random.split(jax.random.fold_in(key, place)))(places)


def _model_keys(program: Program, batch: DeviceBatch, places: chex.Array) -> Randomness:
    """What the model draws from, as for dropout, for the examples at these places."""
    shared = jax.random.fold_in(_step_key(program, batch), program.batch_size)
    return Randomness(shared, _example_keys(program, batch, places)[:, 1])


def _forward(
    program: Program, params: Tree, batch_stats: Tree, x: Inputs, keys: Randomness, labels: Labels
) -> tuple[jax.Array, Tree]:
    """The logits in training mode, and the model's next statistics."""
    weights = {"params": program.optimizer.hold_frozen(params), "batch_stats": batch_stats}
    outputs, batch_stats = program.network.model.apply(weights, x, keys)
    logits = program.target.logits(outputs)
    if labels.given.ndim == 2:  # A batch of short sentences has fewer places than its labels.
        logits = jnp.pad(logits, [(0, 0), (0, labels.given.shape[1] - logits.shape[1]), (0, 0)])
    return logits, batch_stats


# 3. The gradient, in one of three ways.


def _gradient_of_margins(
    program: Program, method: MarginMethod, state: TrainState, batch: DeviceBatch, labels: Labels
) -> Gradient:
    """The usual way: a factored gradient with a slope for each of the target's terms."""
    x, keys = _view(program, batch, "weak"), _model_keys(program, batch, batch.places)

    def margins_of(params: Tree) -> tuple[jax.Array, tuple[Terms, jax.Array, Tree]]:
        logits, batch_stats = _forward(program, params, state.batch_stats, x, keys, labels)
        terms = program.target.terms(logits, labels, method.terms, program.axis_name)
        return widen(terms.margins), (terms, logits, batch_stats)

    margins, backward, seen = jax.vjp(margins_of, state.params, has_aux=True)
    terms, logits, batch_stats = seen
    loss, grads = factor(
        method.slope_loss,
        margins,
        backward,
        weights=terms.weights,
        labels=terms.classes,
        axis_name=program.axis_name,
    )
    return Gradient(loss, grads, logits, batch_stats, state.method)


def _gradient_of_each_example(
    program: Program, method: MarginMethod, state: TrainState, batch: DeviceBatch, labels: Labels
) -> Gradient:
    """For a clip that bounds each example's whole gradient, and only then weighs the examples."""
    x, keys = _view(program, batch, "weak"), _model_keys(program, batch, batch.places)

    def loss_of(
        params: Tree, example: tuple[Inputs, Labels, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        x, labels, key = jax.tree.map(lambda part: part[None], example)  # A batch of one.
        own_keys = Randomness(keys.step, key)
        logits, _ = _forward(program, params, state.batch_stats, x, own_keys, labels)
        terms = program.target.terms(logits, labels, method.terms, None)
        return (method.slope_loss(terms.margins) * terms.weights).sum(), logits[0]

    unweighted = labels._replace(weights=jnp.ones_like(labels.weights))
    of_each = jax.vmap(jax.value_and_grad(loss_of, has_aux=True), (None, 0))
    (losses, logits), grads = of_each(state.params, (x, unweighted, keys.examples))
    summed_loss = jnp.where(batch.taught, labels.weights * losses, 0).sum()
    summed_weight = labels.weights.sum(dtype=jnp.float32)
    loss = divide_or_zero(*total((summed_loss, summed_weight), program.axis_name))
    return Gradient(loss, grads, logits, state.batch_stats, state.method)


def _gradient_of_losses(
    program: Program, state: TrainState, batch: DeviceBatch, labels: Labels
) -> Gradient:
    """For a method that gives each example's loss itself.

    Every device runs the method on the whole batch, so that all keep the same state, and then
    takes its own part of the losses.
    """
    method, model = program.method, program.network.model

    def own_part(whole: jax.Array) -> jax.Array:
        return whole.at[batch.places].get(mode="fill", fill_value=0)

    def losses_of(params: Tree) -> tuple[jax.Array, tuple[jax.Array, Tree, Tree]]:
        if calls_model(method):
            held = state._replace(params=program.optimizer.hold_frozen(params))
            (losses, next_state), net = call_objective(program, method, held, batch)
            logits, batch_stats = own_part(net.batch_logits()), net.batch_stats
        else:
            x, keys = _view(program, batch, "weak"), _model_keys(program, batch, batch.places)
            logits, batch_stats = _forward(program, params, state.batch_stats, x, keys, labels)
            losses, next_state = _apply(program, _whole_batch(program, logits), batch, state)
        next_state = jax.tree.map(
            lambda new, old: jnp.asarray(new, old.dtype), next_state, state.method
        )
        return own_part(losses), (model.combine(logits), batch_stats, next_state)

    weights = labels.weights
    if labels.given.ndim == 2:
        weights = weights[:, None] * (labels.given >= 0)
    (loss, (logits, batch_stats, next_state)), grads = value_and_factored_grad(
        losses_of,
        lambda losses: losses,
        weights=weights,
        has_aux=True,
        axis_name=program.axis_name,
    )(state.params)
    return Gradient(loss, grads, logits, batch_stats, next_state)


def _apply(
    program: Program, logits: jax.Array, batch: DeviceBatch, state: TrainState
) -> tuple[jax.Array, Tree]:
    """Calls the method on the whole batch. Of an example's several labels, each is a row to it."""
    method, seen = cast(Method, program.method), _method_batch(program, batch)
    labels = seen.labels
    if labels.ndim == 1:
        judged = dataclasses.replace(seen, judged_as=program.target.judged_as(labels))
        return method.apply(logits, judged, state.method)
    places, given = labels.shape[1], labels.clip(0)
    flat = dataclasses.replace(
        seen,
        labels=given.ravel(),
        rows=(places * seen.rows[:, None] + jnp.arange(places)).ravel(),
        mask=(jnp.asarray(seen.mask)[:, None] & (labels >= 0)).ravel(),
        judged_as=jax.tree.map(jnp.ravel, program.target.judged_as(given)),
    )
    losses, next_state = method.apply(logits.reshape(labels.size, -1), flat, state.method)
    return losses.reshape(labels.shape), next_state


def call_objective(
    program: Program, method: ModelMethod, state: TrainState, batch: DeviceBatch
) -> tuple[tuple[jax.Array, Tree], StepNet]:
    """What a method that calls the model itself returns, and the net that noted those calls."""
    net = StepNet(
        program.network.model,
        program.target,
        state.weights,
        state.ema,
        view=lambda kind, draw: _whole_batch(program, _view(program, batch, kind, draw)),
        keys=functools.partial(_model_keys, program, batch),
        axis_name=program.axis_name,
    )
    with_views = dataclasses.replace(_method_batch(program, batch), view=net.view)
    return method.objective(net, with_views, state.method), net


def _method_batch(program: Program, batch: DeviceBatch) -> Batch:
    own = batch.labels, batch.rows, batch.mask
    if batch.labelled is not None and not takes_unlabelled(program.method):
        own = _classes(batch), batch.rows, batch.mask & batch.labelled
    labels, rows, mask = _whole_batch(program, own)
    return Batch(labels, rows, batch.step, mask, _method_key(program, batch))


def _whole_batch(program: Program, own: Tree) -> Tree:
    """Joins the devices' parts. What evens them out is cut off, so no shape depends on them."""
    return jax.tree.map(lambda part: part[: program.batch_size], gather(own, program.axis_name))


# 5. What is recorded, once the optax chain (4, in optimizers.py) has given the next state.


def _moving_average(program: Program, state: TrainState, batch: DeviceBatch) -> Weights | None:
    decay = program.average_decay
    if decay is None:
        return None
    # The shares of the steps so far sum to 1, so the starting weights leave no trace.
    share = (1 - decay) / -jnp.expm1((batch.step + 1) * jnp.log(decay))

    def move(old: jax.Array, new: jax.Array) -> jax.Array:
        is_counter = not jnp.issubdtype(new.dtype, jnp.inexact)
        return new if is_counter else (old + share * (new - old)).astype(old.dtype)

    return jax.tree.map(move, state.ema, state.weights)


def _example_history(
    program: Program, state: TrainState, batch: DeviceBatch, labels: Labels, gradient: Gradient
) -> jax.Array | None:
    """Adds to each example's row 1, its margin, and whether it was clipped."""
    if state.examples is None:
        return None
    target, hard = program.target, labels._replace(soft=None)
    margins = target.example_means(margin(gradient.logits, labels.given), hard)
    clipped = program.optimizer.clip.changed(gradient.grads, batch.tau, state.optimizer["clip"])
    if clipped.ndim > 1:  # A clip of slopes answers for each term.
        clipped = target.example_means(clipped, labels)
    visits = jnp.stack(jnp.broadcast_arrays(1.0, margins, clipped * batch.taught), 1)
    rows, visits = gather((batch.rows, visits), program.axis_name)
    return jnp.asarray(state.examples).at[rows].add(visits)


def _tallies(
    program: Program, state: TrainState, batch: DeviceBatch, labels: Labels, gradient: Gradient
) -> jax.Array:
    target, hard = program.target, labels._replace(soft=None)
    correct, corrupted = (
        target.predict(gradient.logits) == labels.given,
        jnp.asarray(batch.corrupted),
    )
    shares = (target.example_means(x, hard) for x in (correct, corrupted, corrupted & correct))
    columns: tuple[chex.Numeric, ...] = (1, gradient.loss, state.optimizer["clip"].clipped, *shares)
    counted = batch.taught if batch.labelled is None else batch.taught & batch.labelled
    return jnp.stack([jnp.where(counted, c, 0).sum(dtype=jnp.float32) for c in columns])
