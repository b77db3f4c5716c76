"""The one training step, built on the public clips. Everything here is a pure function."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

import robust_clip as rc
from robust_clip._numerics import divide_or_zero, total
from robust_clip.models.augmentation import crop_and_flip
from robust_clip.training import objectives
from robust_clip.training.program import Numbers, Program

State = dict[str, Any]
MODEL = ("params", "batch_stats")
TALLIES = ("examples", "loss", "clipped", "correct", "corrupted", "corrupted_correct")


class Batch(NamedTuple):
    """One device's part of one step.

    Attributes:
      x: Features: raw if they are bytes, and otherwise already scaled.
      labels: The given classes.
      mask: False for padding.
      corrupted: Whether noise changed the label. It is tallied, and never learnt from.
      places: Each example's place in the whole batch, from which its random key derives.
      step: The number of steps before this one.
      learning_rate: The schedule's value at this step.
      tau: The clip's threshold at this step, unless it sets its own.
    """

    x: Any
    labels: Any
    mask: Any
    corrupted: Any
    places: Any
    step: Any
    learning_rate: Any
    tau: Any


def initial_state(program: Program, numbers: Numbers) -> State:
    x = jnp.zeros((1, *program.example_shape), jnp.float32)
    variables = program.model.init(jax.random.key(numbers.seed), x)
    model = {name: variables.get(name, {}) for name in MODEL}
    state = model | {"optimizer": _optimizer(program, numbers, 0.0, 1.0).init(model["params"])}
    return state | ({"ema": jax.tree.map(jnp.zeros_like, model)} if program.ema else {})


def tau_in_force(state: State) -> jax.Array:
    """That of the last step, under --tau=auto."""
    return dict(state["optimizer"])["clip"].tau


def logits(program: Program, numbers: Numbers, state: State, x: jax.Array) -> jax.Array:
    """The model's outputs in evaluation mode."""
    variables = {name: state[name] for name in MODEL}
    return jnp.asarray(program.model.apply(variables, _inputs(program, numbers, x)))


def train_step(
    program: Program, numbers: Numbers, state: State, batch: Batch
) -> tuple[State, jax.Array]:
    """Returns the next state, and this device's sums of the quantities named in TALLIES."""
    chex.assert_equal_shape([batch.labels, batch.mask, batch.corrupted, batch.places])
    chex.assert_shape(batch.x, (len(batch.labels), *program.example_shape))
    axis = program.axis_name
    # Folding in 1 first keeps these keys apart from those of initialisation.
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(numbers.seed), 1), batch.step)
    keys = jax.vmap(lambda place: jax.random.split(jax.random.fold_in(key, place)))(batch.places)
    x = crop_and_flip(batch.x, keys[:, 0]) if program.augment else batch.x
    inputs = _inputs(program, numbers, x), batch.labels, keys[:, 1]
    weights = objectives.weights(
        program.objective, batch.labels, batch.mask, program.num_classes, axis
    )

    def margins(params: Any, x: Any, labels: Any, keys: Any) -> tuple[jax.Array, Any]:
        variables = {"params": params, "batch_stats": state["batch_stats"]}
        outputs, changed = program.model.apply(variables, x, keys, mutable=["batch_stats"])
        aux = outputs, changed.get("batch_stats", {})
        return program.margins(outputs, labels), aux

    def example_loss(params: Any, *example: jax.Array) -> tuple[jax.Array, jax.Array]:
        margin, (outputs, _) = margins(params, *(part[None] for part in example))
        return program.loss(margin)[0], outputs[0]

    if program.clip == "per_example":
        grad_fn = jax.vmap(jax.value_and_grad(example_loss, has_aux=True), (None, 0, 0, 0))
        (values, outputs), grads = grad_fn(state["params"], *inputs)
        sums = jnp.where(batch.mask, weights * values, 0).sum(), weights.sum(dtype=jnp.float32)
        loss, batch_stats = divide_or_zero(*total(sums, axis)), state["batch_stats"]
    else:
        grad_fn = rc.value_and_factored_grad(
            margins, program.loss, weights=weights, has_aux=True, axis_name=axis
        )
        (loss, (outputs, batch_stats)), grads = grad_fn(state["params"], *inputs)

    updates, optimizer = _optimizer(program, numbers, batch.learning_rate, batch.tau).update(
        grads, state["optimizer"], state["params"], weights=weights
    )
    model = {"params": optax.apply_updates(state["params"], updates), "batch_stats": batch_stats}
    following = model | {"optimizer": optimizer}
    if program.ema:
        # The weights of the steps so far sum to 1, so the start leaves no bias.
        share = (1 - numbers.ema) / -jnp.expm1((batch.step + 1) * jnp.log(numbers.ema))
        following["ema"] = optax.incremental_update(model, state["ema"], share)

    correct = objectives.predictions(outputs) == batch.labels
    clipped = dict(optimizer)["clip"].clipped  # type: ignore[arg-type]
    columns = (1, loss, clipped, correct, batch.corrupted, batch.corrupted & correct)
    tallies = jnp.stack([jnp.where(batch.mask, c, 0).sum(dtype=jnp.float32) for c in columns])
    return following, tallies


def _inputs(program: Program, numbers: Numbers, x: jax.Array) -> jax.Array:
    if x.dtype == jnp.uint8:
        x = (x - numbers.mean) * (1 / numbers.scale)
    return x.astype(program.dtype)


def _optimizer(
    program: Program, numbers: Numbers, learning_rate: Any, tau: Any
) -> optax.GradientTransformationExtraArgs:
    """The stages have names because checkpoints store their state under those."""
    clip = {
        "none": lambda _: rc.l_clip(jnp.inf),  # It only multiplies the factors.
        "global": rc.global_clip,
        "per_example": lambda tau: rc.per_example_clip(tau, axis_name=program.axis_name),
        "l": rc.l_clip,
        "cl": rc.cl_clip,
        "auto": lambda _: rc.auto_cl_clip(program.num_classes),
    }[program.clip](tau)
    second = rc.global_clip(numbers.global_tau) if program.then_global_clip else optax.identity()
    moments = {
        "adam": optax.scale_by_adam(),
        "amsgrad": optax.scale_by_amsgrad(),
        "sgd": optax.trace(numbers.momentum, nesterov=True),
    }[program.optimizer]
    return optax.named_chain(
        ("clip", clip),
        ("global_clip", second),
        ("weight_decay", optax.add_decayed_weights(numbers.weight_decay)),
        ("l1_penalty", _lasso(numbers.l1_penalty) if program.l1_penalty else optax.identity()),
        (
            "input_penalty",
            _group_lasso(numbers.input_penalty) if program.penalize_inputs else optax.identity(),
        ),
        ("moments", moments),
        ("learning_rate", optax.scale(-learning_rate)),
    )


def _lasso(strength: Any) -> optax.GradientTransformation:
    return optax.stateless_with_tree_map(lambda grad, param: grad + strength * jnp.sign(param))


def _group_lasso(strength: Any) -> optax.GradientTransformation:
    """Penalises the norm of each input's weights in an MLP, which switches idle inputs off."""

    def add_penalty(grads: Any, params: Any) -> Any:
        kernel, first = params["hidden0"]["kernel"], grads["hidden0"]
        pull = strength * kernel * jax.lax.rsqrt(jnp.square(kernel).sum(1, keepdims=True) + 1e-6)
        return grads | {"hidden0": first | {"kernel": first["kernel"] + pull}}

    return optax.stateless(add_penalty)
