"""The one training step, built on the public clips. Everything here is a pure function."""

import dataclasses
import functools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

import robust_clip as rc
from robust_clip._src.margins import per_class
from robust_clip._src.numerics import divide_or_zero, total
from robust_clip._src.risks import gather
from robust_clip.methods._protocol import (
    AnyMethod,
    Batch,
    MarginMethod,
    ModelMethod,
    calls_model,
    gives_margins,
)
from robust_clip.models import augmentation
from robust_clip.models.augmentation import Shift
from robust_clip.models.model import Inputs, Randomness, Tree, Weights, fold_each
from robust_clip.training import objectives
from robust_clip.training.classifier import Network
from robust_clip.training.mixup import Partner
from robust_clip.training.net import StepNet
from robust_clip.training.objectives import Objective
from robust_clip.training.optimizers import Optimizer, static
from robust_clip.training.perturbation import Perturbation


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Program:
    """What is constant over a run. Runs that differ only in its numbers share one compilation.

    Attributes:
      average_decay: That of the moving average of the weights, or None if the run keeps none.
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
    objective: Objective = static()
    num_classes: int = static()
    batch_size: int = static()
    shift: Shift | None = static()
    strong: bool = static()
    axis_name: str | None = static()

    def chain(
        self, learning_rate: chex.Numeric, tau: chex.Numeric
    ) -> optax.GradientTransformationExtraArgs:
        return self.optimizer.chain(learning_rate, tau, self.num_classes, self.axis_name)


class TrainState(NamedTuple):
    """All the arrays that a step changes. Checkpoints store them under these names.

    Attributes:
      params: The model's parameters.
      batch_stats: What the model keeps and does not learn, such as BatchNorm's statistics.
      optimizer: The state of each stage of the optimiser, by name. The first is "clip".
      method: The method's own state.
      ema: The moving average of the weights, if --ema or the method asks for one.
      examples: With --example_history, each row's visits, summed margin and times clipped.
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
      labels: The given classes.
      rows: Each example's number in the training set, or for padding that set's size.
      mask: False for padding.
      taught: False for padding, and for the rows that are held out for calibration.
      corrupted: Whether noise changed the label. It is tallied, and never learnt from.
      places: Each example's place in the whole batch, from which its random key derives.
      step: The number of steps before this one.
      learning_rate: The schedule's value at this step.
      tau: The clip's threshold at this step, unless it sets its own.
      partner: With --mixup, the example that is blended into each.
      targets: With --judge, each class's share of each example, in place of its label.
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
    targets: chex.Array | None = None


TALLIES = ("examples", "loss", "clipped", "correct", "corrupted", "corrupted_correct")


class Seen(NamedTuple):
    """What a forward pass leaves besides its terms: this device's logits, and the next states."""

    logits: jax.Array
    batch_stats: Tree
    method: Tree


class Gradient(NamedTuple):
    """The batch's mean loss, its gradient in the form that the clip needs, and what else was seen.

    `targets` is each class's share of each label, or None if the labels are hard.
    """

    loss: jax.Array
    grads: rc.FactoredGrad | Tree
    seen: Seen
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
    def of_params(params: Tree) -> tuple[jax.Array, Seen]:
        own = state._replace(params=program.optimizer.hold_frozen(params))
        return losses(program, own, batch)

    (loss, seen), grads = rc.value_and_factored_grad(
        of_params, lambda values: values, weights=weights, has_aux=True, axis_name=program.axis_name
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
    x, keys = view(program, batch, "weak"), model_keys(program, batch, batch.places)
    targets = _soft_targets(method, batch, program.num_classes)

    def terms(
        params: Tree, x: Inputs, labels: jax.Array, example_keys: jax.Array
    ) -> tuple[jax.Array, Seen]:
        own = state._replace(params=program.optimizer.hold_frozen(params))
        hard_labels = labels if targets is None else None
        own_keys = keys._replace(examples=example_keys)
        return margins(program, method, own, x, hard_labels, own_keys)

    def example_loss(params: Tree, target: Tree, example: Tree) -> tuple[jax.Array, jax.Array]:
        values, seen = terms(params, *jax.tree.map(lambda part: part[None], example))
        values = method.slope_loss(values)
        return (values if target is None else values * target).sum(), seen.logits[0]

    examples = x, batch.labels, keys.examples
    if clip.needs == "examples":
        of_each = jax.vmap(jax.value_and_grad(example_loss, has_aux=True), (None, 0, 0))
        (values, logits), grads = of_each(state.params, targets, examples)
        sums = jnp.where(batch.taught, weights * values, 0).sum(), weights.sum(dtype=jnp.float32)
        seen = Seen(logits, state.batch_stats, state.method)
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


def margins(
    program: Program,
    method: MarginMethod,
    state: TrainState,
    x: Inputs,
    labels: jax.Array | None,
    keys: Randomness,
) -> tuple[jax.Array, Seen]:
    """For a method that gives margins. With no `labels`, there is one for every class."""
    outputs, batch_stats = program.network.model.apply(state.weights, x, keys)
    logits = per_class(outputs)
    if program.objective.pairs:
        terms = objectives.pair_margins(logits, program.axis_name)
    else:
        terms = method.terms(logits, labels)
    return terms, Seen(logits, batch_stats, state.method)


def losses(program: Program, state: TrainState, batch: DeviceBatch) -> tuple[jax.Array, Seen]:
    """For any other. Every device runs it on the whole batch, so all keep the same state."""
    method, model = program.method, program.network.model
    if calls_model(method):
        net = step_net(program, state, batch)
        values, following = call_objective(program, method, net, batch, state.method)
        logits, batch_stats = _own_part(net.batch_logits(), batch), net.batch_stats
    else:
        x, keys = view(program, batch, "weak"), model_keys(program, batch, batch.places)
        outputs, batch_stats = model.apply(state.weights, x, keys)
        logits = per_class(outputs)
        everything = whole_batch(program, logits), _method_batch(program, batch), state.method
        values, following = method.apply(*everything)  # type: ignore[union-attr]
    following = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), following, state.method)
    return _own_part(values, batch), Seen(model.combine(logits), batch_stats, following)


def step_net(program: Program, state: TrainState, batch: DeviceBatch) -> StepNet:
    def whole_view(kind: str, draw: int) -> Inputs:
        return whole_batch(program, view(program, batch, kind, draw))

    keys = functools.partial(model_keys, program, batch)
    model = program.network.model
    return StepNet(model, state.weights, state.ema, whole_view, keys, program.axis_name)


def whole_batch(program: Program, own: Tree) -> Tree:
    """Joins the devices' parts. What evens them out is cut off, so no shape depends on them."""
    return jax.tree.map(lambda part: part[: program.batch_size], gather(own, program.axis_name))


def call_objective(
    program: Program, method: ModelMethod, net: StepNet, batch: DeviceBatch, state: Tree
) -> tuple[jax.Array, Tree]:
    with_views = dataclasses.replace(_method_batch(program, batch), view=net.view)
    return method.objective(net, with_views, state)


def _method_batch(program: Program, batch: DeviceBatch) -> Batch:
    labels, rows, mask = whole_batch(program, (batch.labels, batch.rows, batch.mask))
    return Batch(labels, rows, batch.step, mask, method_key(program, batch))


def _own_part(whole: jax.Array, batch: DeviceBatch) -> jax.Array:
    return whole.at[batch.places].get(mode="fill", fill_value=0)


KINDS = ("plain", "weak", "strong")


def view(program: Program, batch: DeviceBatch, kind: str, draw: int = 0) -> Inputs:
    """This device's inputs. Each `draw` of a kind is augmented independently of the others."""
    if kind not in KINDS:
        raise ValueError(f"batch.view takes one of {', '.join(KINDS)}, not {kind!r}.")
    if kind == "plain":
        return program.network.inputs(batch.x)
    keys = _example_keys(program, batch, batch.places)[:, 0]

    def strong(x: Inputs, keys: jax.Array) -> Inputs:
        x = program.network.inputs(x)
        return program.network.model.strong_view(x, keys, weak_mirrors=program.shift is not None)

    if kind == "strong":
        return strong(batch.x, fold_each(keys, 2 * draw + 3))
    if draw:
        keys = fold_each(keys, 2 * draw)

    def weak(x: Inputs, keys: jax.Array) -> Inputs:
        if program.shift:
            x = augmentation.crop_and_flip(x, keys, program.shift)
        x = program.network.inputs(x)
        if program.perturbation:
            x = program.perturbation.apply(x, batch.step, batch.places)
        return x

    augment = strong if program.strong else weak
    x = augment(batch.x, keys)
    return batch.partner.blend_inputs(x, keys, augment) if batch.partner else x


def model_keys(program: Program, batch: DeviceBatch, places: chex.Array) -> Randomness:
    """What the model draws from, as for dropout, for the examples at these places."""
    shared = jax.random.fold_in(_step_key(program, batch), program.batch_size)
    return Randomness(shared, _example_keys(program, batch, places)[:, 1])


def method_key(program: Program, batch: DeviceBatch) -> jax.Array:
    """`Batch.key`. Folding in 2 keeps it apart from the keys of the examples and the model."""
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(program.seed), 2), batch.step)


def _step_key(program: Program, batch: DeviceBatch) -> jax.Array:
    # Folding in 1 first keeps these keys apart from those of initialisation.
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(program.seed), 1), batch.step)


def _example_keys(program: Program, batch: DeviceBatch, places: chex.Array) -> jax.Array:
    """Two for each example: one to augment it, and one for the model."""
    key = _step_key(program, batch)
    return jax.vmap(lambda place: jax.random.split(jax.random.fold_in(key, place)))(places)
