"""Runs the step on every device. pmap is used here and nowhere else."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from robust_clip._numerics import total
from robust_clip.training import step
from robust_clip.training.program import Numbers, Program

_AXIS = "devices"


def axis_name() -> str | None:
    """None on one device, where a collective would cost time and do nothing."""
    return _AXIS if jax.device_count() > 1 else None


def local_share(array: np.ndarray) -> np.ndarray:
    """Splits [steps, batch] into this process's [local devices, steps, batch per device]."""
    local = jax.local_device_count()
    shares = array.reshape(len(array), jax.device_count(), -1).swapaxes(0, 1)
    return shares[jax.process_index() * local :][:local]


def replicate(tree: Any) -> Any:
    """A copy for each local device, placed as pmap places its outputs."""
    count = jax.local_device_count()
    return _place(jax.tree.map(lambda x: np.broadcast_to(x, (count, *np.shape(x))), tree))


def fetch(tree: Any) -> Any:
    """One replica, as a NumPy copy that outlives donated buffers. `x[0]` would be slow."""
    return jax.tree.map(lambda x: np.array(x.addressable_shards[0].data).reshape(x.shape[1:]), tree)


_place = jax.pmap(lambda tree: tree)


@functools.cache
def initializer(program: Program) -> Callable[[Numbers], step.State]:
    return jax.pmap(functools.partial(step.initial_state, program), _AXIS)


@functools.cache
def trainer(program: Program) -> Callable[..., tuple[step.State, jax.Array, jax.Array]]:
    """Takes the first `count` steps of a stack of batches in one call, reusing the state's memory.

    Every process passes its own `signal` and gets back the largest, so all stop at one step.
    """

    def run(
        state: step.State, numbers: Numbers, batches: step.Batch, count: Any, signal: Any
    ) -> tuple[step.State, jax.Array, jax.Array]:
        def body(index: jax.Array, carry: tuple[step.State, jax.Array]) -> Any:
            batch = jax.tree.map(lambda stack: stack[index], batches)
            state, tallies = step.train_step(program, numbers, carry[0], batch)
            return state, carry[1] + tallies

        start = state, jnp.zeros(len(step.TALLIES), jnp.float32)
        state, tallies = jax.lax.fori_loop(0, count, body, start)
        return state, total(tallies, program.axis_name), jax.lax.pmax(signal, _AXIS)

    return jax.pmap(run, _AXIS, donate_argnums=0)


def controls(count: int, signal: int = 0) -> list[np.ndarray]:
    """The last two arguments of a `trainer`."""
    return [np.full(jax.local_device_count(), value, np.int32) for value in (count, signal)]


@functools.cache
def evaluator(program: Program) -> Callable[..., jax.Array]:
    """Gives every device the logits of a stack of batches, as [steps, batch, outputs]."""

    def run(state: step.State, numbers: Numbers, stack: jax.Array) -> jax.Array:
        outputs = jax.lax.map(functools.partial(step.logits, program, numbers, state), stack)
        return jax.lax.all_gather(outputs, _AXIS, axis=1, tiled=True)

    return jax.pmap(run, _AXIS)


def cpu_cores() -> int:
    """The cores that this process may use, which a scheduler may have limited."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
