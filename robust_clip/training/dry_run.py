"""Learns what it can about a job from shapes alone, before anything is computed."""

import contextlib
import os
import pathlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import psutil

from robust_clip._src.errors import Incompatible
from robust_clip.methods._protocol import ModelMethod
from robust_clip.models.model import Inputs, Tree
from robust_clip.training import classifier, devices, feed, step
from robust_clip.training.job import Job


class ObjectiveTrace(NamedTuple):
    """The shapes of what a method's `objective` returned, and whether it read `net.average`."""

    result: Tree
    used_average: bool


def trace_objective(job: Job, method: ModelMethod) -> ObjectiveTrace:
    """Traces the `objective` of a method that calls the model itself, on a blank batch."""
    program, size = job.program, job.plan.batch_size
    found = []

    def call(sample: Inputs, method_state: Tree) -> None:
        state = step.initial_state(program, sample)._replace(method=method_state)
        places = jnp.arange(size)
        batch = step.DeviceBatch(
            x=jax.tree.map(lambda array: array[jnp.zeros_like(places)], sample),
            labels=jnp.zeros((size, *job.data.train.labels.shape[1:]), jnp.int32),
            rows=places,
            mask=jnp.ones(size, bool),
            taught=jnp.ones(size, bool),
            corrupted=jnp.zeros(size, bool),
            places=places,
            step=jnp.int32(0),
            learning_rate=jnp.float32(0),
            tau=jnp.float32(1),
        )
        result, net = step.call_objective(program, method, state, batch)
        found.append(ObjectiveTrace(jax.tree.map(_shape_of, result), net.used_average))

    # The model and the net name the device axis, so one of size 1 stands in for it.
    on_one_device = jax.vmap(call, in_axes=None, axis_size=1, axis_name=devices.AXIS)
    jax.eval_shape(on_one_device, feed.sample(job), job.method_shapes)
    return found[0]


def _shape_of(value: jax.typing.ArrayLike) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(jnp.shape(value), jnp.result_type(value))


def check_memory(job: Job) -> None:
    """Refuses a job whose arrays alone are more than its devices can hold.

    It counts what is certain: the method's state, the weights and their gradient.
    """
    weights = classifier.shapes(job.model, job.data.train.example_shape)
    of_method, of_model = _bytes(job.method_shapes), _bytes(weights) + _bytes(weights["params"])
    # A CPU's devices all draw on the one memory.
    copies = 1 if devices.is_accelerator() else jax.local_device_count()
    needed, limit = copies * (of_method + of_model), _available_memory()
    if needed <= limit:
        return
    cause, advice = f"the model and its gradient take {_gb(of_model)}", "Choose a smaller model."
    if of_method > of_model:
        rows, classes = job.setup.num_examples, job.setup.num_classes
        cause = f"the method keeps {_gb(of_method)} for {rows:,} examples and {classes:,} classes"
        advice = "Use fewer with --train_size, or a method that keeps less, as --clip=cl does."
    if copies > 1:
        cause += f", on each of {copies} CPU devices"
        advice += " JAX_NUM_CPU_DEVICES=1 keeps one copy."
    place = "each device" if devices.is_accelerator() else "this machine"
    raise Incompatible(
        f"This run needs at least {_gb(needed)} of memory, and {place} has {_gb(limit)}: "
        f"{cause}. {advice}"
    )


def _available_memory() -> int:
    """The bytes of one accelerator, or those that this process may take of the machine's."""
    if devices.is_accelerator():
        return devices.accelerator_memory()
    return min([psutil.virtual_memory().total, *_group_limits()])


def _group_limits(root: pathlib.Path = pathlib.Path("/")) -> list[int]:
    """What a container or Slurm allows, through Linux's control groups of either version."""
    limits, groups = [], root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        own = pathlib.PurePath(os.path.relpath(group, "/"))
        for level in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # No limit is written as "max".
                limits.append(
                    int((root / "sys/fs/cgroup" / controllers / level / name).read_text())
                )
    return limits


def _bytes(shapes: Tree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


def _gb(size: int) -> str:
    return f"{size / 1e9:,.1f} GB"
