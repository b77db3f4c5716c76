"""From the parameters to one term for each example, for each of the three kinds of method."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from robust_clip._src.margins import per_class
from robust_clip._src.risks import gather
from robust_clip.methods._protocol import Batch, MarginMethod, ModelMethod, calls_model
from robust_clip.models.model import Inputs, Randomness, Tree
from robust_clip.training import objectives, views
from robust_clip.training.net import StepNet
from robust_clip.training.program import DeviceBatch, Program, TrainState


class Seen(NamedTuple):
    """What a forward pass leaves besides its terms: this device's logits, and the next states."""

    logits: jax.Array
    batch_stats: Tree
    method: Tree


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
        x, keys = views.view(program, batch, "weak"), views.model_keys(program, batch, batch.places)
        outputs, batch_stats = model.apply(state.weights, x, keys)
        logits = per_class(outputs)
        everything = whole_batch(program, logits), _method_batch(program, batch), state.method
        values, following = method.apply(*everything)  # type: ignore[union-attr]
    following = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), following, state.method)
    return _own_part(values, batch), Seen(model.combine(logits), batch_stats, following)


def step_net(program: Program, state: TrainState, batch: DeviceBatch) -> StepNet:
    def whole_view(kind: str, draw: int) -> Inputs:
        return whole_batch(program, views.view(program, batch, kind, draw))

    keys = functools.partial(views.model_keys, program, batch)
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
    return Batch(labels, rows, batch.step, mask, views.method_key(program, batch))


def _own_part(whole: jax.Array, batch: DeviceBatch) -> jax.Array:
    return whole.at[batch.places].get(mode="fill", fill_value=0)
