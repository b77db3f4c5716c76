"""Traces a method's `objective` before training, without computing anything."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from robust_clip.methods._protocol import ModelMethod
from robust_clip.models.model import Inputs, Tree
from robust_clip.training import devices, feed, forward, step
from robust_clip.training.job import Job
from robust_clip.training.program import DeviceBatch


class Trial(NamedTuple):
    """The shapes of what the objective returned, and whether it read the averaged weights."""

    result: Tree
    used_average: bool


def of_objective(job: Job, method: ModelMethod) -> Trial:
    program, size = job.program, job.plan.batch_size
    found = []

    def call(sample: Inputs, method_state: Tree) -> None:
        state, places = step.initial_state(program, sample), jnp.arange(size)
        batch = DeviceBatch(
            x=jax.tree.map(lambda array: array[jnp.zeros_like(places)], sample),
            labels=jnp.zeros_like(places),
            rows=places,
            mask=jnp.ones(size, bool),
            taught=jnp.ones(size, bool),
            corrupted=jnp.zeros(size, bool),
            places=places,
            step=jnp.int32(0),
            learning_rate=jnp.float32(0),
            tau=jnp.float32(1),
        )
        net = forward.step_net(program, state, batch)
        result = forward.call_objective(program, method, net, batch, method_state)
        found.append(Trial(jax.tree.map(_shape_of, result), net.used_average))

    # The model and the net name the device axis, so one of size 1 stands in for it.
    on_one_device = jax.vmap(call, in_axes=None, axis_size=1, axis_name=devices.AXIS)
    jax.eval_shape(on_one_device, feed.sample(job), job.method_shapes)
    return found[0]


def _shape_of(value: jax.typing.ArrayLike) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(jnp.shape(value), jnp.result_type(value))
