"""Makes a user's model, loss, optimiser or method a choice like the built-in ones, and tries it."""

import dataclasses
import functools
import hashlib
import inspect
import re
from collections.abc import Callable, Mapping
from typing import TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from robust_clip._src.composite import Composite, KnownKnees
from robust_clip._src.errors import InputError
from robust_clip._src.fields import Choice
from robust_clip._src.loss_choices import LogitLoss, Loss, MarginLoss
from robust_clip.experiment.user_code import Supplied
from robust_clip.methods._choices import MethodChoice
from robust_clip.methods._protocol import Batch, Predict, State, calls_model
from robust_clip.models.model import (
    COLLECTIONS,
    Architecture,
    Problem,
    Randomness,
    Tree,
    blank_inputs,
)
from robust_clip.models.user_model import UserModel
from robust_clip.targets import Preference, Tokens
from robust_clip.training import dry_run, optimizers
from robust_clip.training.job import Job

T = TypeVar("T")
# A trial batch of a size that no layer is likely to have, so that a mixed-up axis shows.
_ROWS = 7
_MARGIN_NAMES = ("m", "margin", "margins")
_TRAINERS_METRICS = r"(epoch|steps?|learning_rate|threshold|warnings)$|(train|test|validation|ema)_"
# The members that decide how the trainer calls a method. Of several in one class, the first wins.
_WAYS = ("gives_margins", "apply", "objective")


def model(supplied: Supplied) -> Architecture:
    return Architecture(_once(supplied, _model))


def loss(supplied: Supplied) -> Choice:
    return Choice(_once(supplied, _loss))


def optimizer(supplied: Supplied) -> Choice:
    """No model's weight decay is added to it unasked."""
    return Choice(_once(supplied, _rule), recipe={"learning_rate": 1e-3, "weight_decay": 0.0})


def has_own_rate(optimizer: str) -> bool:
    """Whether this is a finished transformation, and not a function of the learning rate."""
    return isinstance(optimizer, Supplied) and isinstance(
        optimizer.value, optax.GradientTransformation
    )


def check_optimizer(supplied: Supplied, params: Tree) -> None:
    with supplied.blame("making an optax transformation of it, with a learning rate, failed"):
        transformation = (
            supplied.value if has_own_rate(supplied) else supplied.value(jnp.float32(1))
        )
    if not isinstance(transformation, optax.GradientTransformation):
        raise supplied.mistake(
            "it must be an optax transformation, or give one for a learning rate."
        )
    with supplied.blame("its init(params) failed"):
        state = jax.eval_shape(transformation.init, params)
    with supplied.blame(
        "it follows the --clip, so it gets an ordinary gradient. Its update failed"
    ):
        update = jax.make_jaxpr(transformation.update)(params, state, params)
    if has_own_rate(supplied):  # Its numbers, such as the learning rate, are in what it computes.
        text = re.sub(r" at 0x\w+", "", str(update))
        supplied.built["checksum"] = hashlib.sha256(text.encode()).hexdigest()[:16]


def check_loss(supplied: Supplied, built: Loss, num_classes: int) -> None:
    logits, labels = jnp.zeros((_ROWS, num_classes)), jnp.zeros(_ROWS, jnp.int32)
    with supplied.blame("calling it as loss(logits, labels) failed"):
        _check_losses(supplied, jax.eval_shape(built, logits, labels), logits.shape)
        jax.eval_shape(jax.grad(lambda z: built(z, labels).sum()), logits)


def _once(supplied: Supplied, build: Callable[..., T]) -> Callable[..., T]:
    return supplied.built.setdefault(
        "build", functools.lru_cache(None, typed=True)(functools.partial(build, supplied))
    )


def _model(supplied: Supplied, problem: Problem) -> UserModel:
    module = supplied.value
    if not isinstance(module, nn.Module):
        width = problem.target.width
        with supplied.blame(f"calling it with the number of outputs, {width}, failed"):
            module = module(width)
    if not isinstance(module, nn.Module):
        raise supplied.mistake(
            f"it must give a flax.linen.Module, and gave a {type(module).__name__}."
        )
    found = UserModel(module, input_type=problem.input_type, axis_name=problem.axis_name)
    if problem.channel_added:
        try:
            return _checked(supplied, dataclasses.replace(found, squeeze=True), problem)
        except InputError:
            pass  # A convolution needs the channel that the data lacks.
    return _checked(supplied, found, problem)


def _checked(supplied: Supplied, model: UserModel, problem: Problem) -> UserModel:
    x = blank_inputs(_ROWS, problem.example_shape, problem.input_type)
    alone, key = dataclasses.replace(model, axis_name=None), jax.random.key(0)
    given = x.shape[:-1] if model.squeeze else jax.tree.map(lambda array: array.shape, x)
    with supplied.blame(f"calling it as module(x, train=...) on x of shape {given} failed"):
        variables = jax.eval_shape(alone.variables, key, x)
        if other := sorted(set(variables) - set(COLLECTIONS)):
            raise supplied.mistake(
                f"it keeps `{other[0]}`, and only params and batch_stats are stored."
            )
        if "params" not in variables:
            raise supplied.mistake("it has no parameters to train.")
        for random in (None, Randomness(key, jax.random.split(key, _ROWS))):
            outputs = jax.eval_shape(alone.outputs, variables, x, random)[0]
            shape = getattr(outputs, "shape", f"a {type(outputs).__name__}")
            if shape not in (allowed := _output_shapes(problem)):
                raise supplied.mistake(
                    f"for x of shape {given} it must give logits of shape {allowed[0]}, and gave "
                    f"{shape}."
                )
    return dataclasses.replace(model, batch_norm="batch_stats" in variables, examples_per_call=2048)


def _output_shapes(problem: Problem) -> list[tuple[int, ...]]:
    """The usual one first. Where one score will do, an example's may have no axis of its own."""
    target, dtype = problem.target, problem.input_type
    if isinstance(target, Tokens):
        places = (dtype[0].shape if dtype.names else problem.example_shape)[0]
        return [(_ROWS, places, target.width), (_ROWS, places, target.outputs)]
    return [(_ROWS, target.width), *([(_ROWS,), (_ROWS, 1)] if target.outputs == 1 else [])]


def _loss(supplied: Supplied) -> Loss:
    function = supplied.value
    if not callable(function):
        raise supplied.mistake("it must be a function of (logits, labels), or an rc.Composite.")
    required = [name for name, p in _parameters(function).items() if p.default is p.empty]
    of_margin = len(required) == 1 and required[0] in _MARGIN_NAMES
    # Each lambda is new, so code that was edited in a notebook is compiled again.
    if of_margin or isinstance(function, Composite | KnownKnees):
        return MarginLoss(lambda: function)
    return LogitLoss(lambda logits, labels: function(logits, labels))


def _rule(supplied: Supplied) -> Callable[..., optimizers.Stages]:
    return optimizers.of_your_own(
        (lambda _: supplied.value) if has_own_rate(supplied) else supplied.value
    )


def _parameters(function: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):
        return {}


def _check_losses(supplied: Supplied, losses: object, logits_shape: tuple[int, ...]) -> None:
    shape = getattr(losses, "shape", f"a {type(losses).__name__}")
    if shape != logits_shape[:1]:
        hint = " Leave out the mean or sum." if shape == () else ""
        raise supplied.mistake(
            f"for logits of shape {logits_shape} it must give one loss per example, of shape "
            f"{logits_shape[:1]}, and gave {shape}.{hint}"
        )


def method(supplied: Supplied) -> MethodChoice:
    """A class or function with a parameter `loss` is given the --loss."""
    return MethodChoice(_once(supplied, _method), takes_loss="loss" in _method_parameters(supplied))


def arguments(method: str) -> list[str]:
    """The names that --method.NAME may give to this method."""
    return [
        name
        for name, parameter in _method_parameters(method).items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        and name != "loss"
    ]


def takes_argument(method: str, name: str) -> bool:
    takes_any = any(p.kind is p.VAR_KEYWORD for p in _method_parameters(method).values())
    return name in arguments(method) or (takes_any and name != "loss")


def _method_parameters(method: str) -> Mapping[str, inspect.Parameter]:
    """A built-in method has flags instead, and an instance has been given its arguments."""
    if not isinstance(method, Supplied) or _is_instance(method.value):
        return {}
    return _parameters(method.value)


def check_method(supplied: Supplied, job: Job) -> None:
    """Tries each of the method's members but `end_epoch`, which may need a trained model."""
    method: Tree = job.method
    failure = "init(setup) must give a pytree of arrays, but failed"
    with supplied.blame(failure):
        jax.tree.leaves(job.method_shapes)
    dry_run.check_memory(job)
    with supplied.blame(failure):
        state = jax.tree.map(jnp.asarray, method.init(job.setup))
    name = "objective" if calls_model(method) else "apply"
    first = "net" if calls_model(method) else "logits"
    with supplied.blame(f"calling {name}({first}, batch, state) failed"):
        if calls_model(method):
            result = dry_run.trace_objective(job, method).result
        else:
            result = _try_apply(job, state)
    if not (isinstance(result, tuple) and len(result) == 2):
        raise supplied.mistake(f"{name} must return (losses, state).")
    _check_losses(supplied, result[0], _logits_shape(job))
    before, after = (
        jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", each) for each in (state, result[1])
    )
    if before != after:
        raise supplied.mistake(
            f"init gives the state {before}, but {name} gives {after}. They must match."
        )
    with supplied.blame("metrics(state) must give a number for each name, but failed"):
        for metric, value in job.method.metrics(jax.device_get(state)).items():  # type: ignore[union-attr]
            if re.match(_TRAINERS_METRICS, metric):
                raise supplied.mistake(
                    f"the trainer logs a metric like {metric} itself. Rename yours."
                )
            float(value)
    with supplied.blame("columns(state) must give an array for each name, but failed"):
        for column, values in job.method.columns(jax.device_get(state)).items():  # type: ignore[union-attr]
            if np.shape(values) != (job.setup.num_examples,):
                raise supplied.mistake(f"its column {column} must have one value for each example.")


def _logits_shape(job: Job) -> tuple[int, ...]:
    networks = getattr(job.method, "networks", 1)
    copies = (networks,) if networks > 1 else ()
    return job.plan.batch_size, *copies, job.setup.num_classes


def _try_apply(job: Job, state: State) -> Tree:
    method: Tree = job.method
    logits, rows = jnp.zeros(_logits_shape(job)), jnp.zeros(job.plan.batch_size, jnp.int32)
    batch = Batch(rows, rows, jnp.int32(0), jnp.ones(len(rows), bool), jax.random.key(0))
    if job.data.train.labels.ndim > 1 or isinstance(job.target, Preference):
        batch = dataclasses.replace(batch, judged_as=rows)
    result = jax.eval_shape(method.apply, logits, batch, state)
    if isinstance(result, tuple) and hasattr(result[0], "shape"):
        jax.eval_shape(jax.grad(lambda z: method.apply(z, batch, state)[0].sum()), logits)
    return result


@dataclasses.dataclass(frozen=True, eq=False)
class _Wrapped:
    """A user's method with every optional member. It need not be hashable, as a program's must.

    Attributes:
      way: Which of `_WAYS` the trainer is to use. Those before it are hidden.
    """

    inner: object
    way: str
    supplied: Supplied

    def __getattr__(self, name: str) -> Tree:
        if name in _WAYS[: _WAYS.index(self.way)]:
            raise AttributeError(name)
        if name == "end_epoch" and hasattr(self.inner, name):
            return self._end_epoch
        defaults = {"networks": 1, "metrics": lambda _: {}, "columns": lambda _: {}}
        if name in defaults:
            return getattr(self.inner, name, defaults[name])
        return getattr(self.inner, name)

    def _end_epoch(self, predict: Predict, epoch: int, state: State) -> State:
        with self.supplied.blame(f"end_epoch(predict, epoch, state) failed after epoch {epoch}"):
            return self.inner.end_epoch(predict, epoch, state)  # type: ignore[attr-defined]


def _method(supplied: Supplied, /, **arguments: object) -> _Wrapped:
    found = supplied.value
    if not _is_instance(found):
        with supplied.blame("calling it to make a method failed"):
            found = found(**arguments)
    way = _way(found)
    if way is None or not callable(getattr(found, "init", None)):
        raise supplied.mistake(
            "a method needs init(setup) and apply(logits, batch, state), or in place of apply, "
            "objective(net, batch, state)."
        )
    return _Wrapped(found, way, supplied)


def _way(method: object) -> str | None:
    """A subclass's `apply` or `objective` takes the place of whatever way it inherits."""
    for owner in (method, *type(method).__mro__):
        for name in _WAYS:
            member = getattr(method, name) if name in getattr(owner, "__dict__", ()) else None
            if member is True if name == "gives_margins" else callable(member):
                return name
    return next((name for name in _WAYS[1:] if callable(getattr(method, name, None))), None)


def _is_instance(value: object) -> bool:
    return not inspect.isclass(value) and (_way(value) is not None or not callable(value))
