"""Hands stacks of steps to the devices: of one job, or of several side by side.

On an accelerator, a call takes many steps in a loop whose length is compiled in, and overwrites the
state that it is given, so the device holds one copy. Each length is compiled anew, so a run picks
one that divides its epoch where it can. Calls are queued in bursts, which a signal ends.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from robust_clip._src.numerics import total
from robust_clip.models.model import Inputs, Tree
from robust_clip.training import devices, feed, step
from robust_clip.training.job import Job
from robust_clip.training.step import DeviceBatch, Program, TrainState

# How many calls an accelerator is given in a row. Between two such bursts it waits for the host,
# and only there can a run be saved, since each call overwrites the state that it is given.
CALLS_IN_A_BURST = 16


class Burst(NamedTuple):
    """Calls that were made one straight after another. The devices may still be at work on them.

    Attributes:
      state: After their steps. It is valid until the next burst is asked for.
      tallies: The sums of each call, over all devices.
      signal: The largest that any process had, so that all stop at one step.
      steps: How many steps they take together.
      learning_rate: That of the last step.
    """

    state: TrainState
    tallies: list[jax.Array]
    signal: jax.Array
    steps: int
    learning_rate: float


def take_steps(
    state: TrainState,
    program: Program,
    batches: DeviceBatch,
    count: chex.Array | None,
    signal: chex.Array,
    resident: Inputs | None,
) -> tuple[TrainState, jax.Array, jax.Array]:
    """Takes the first `count` steps of a stack, or with None all of them.

    A traced count lets stacks of every length share one program, which suits a CPU. On a GPU it
    would make the device wait for the host after every step.
    """

    def body(index: jax.Array, carry: tuple[TrainState, jax.Array]) -> tuple[TrainState, jax.Array]:
        state, tallies = step.train_step(program, carry[0], _batch(batches, index, resident))
        return state, carry[1] + tallies

    steps = len(batches.step) if count is None else count
    state, tallies = jax.lax.fori_loop(0, steps, body, (state, jnp.zeros(len(step.TALLIES))))
    return state, total(tallies, program.axis_name), jax.lax.pmax(signal, devices.AXIS)


def take_or_skip_steps(
    state: TrainState,
    program: Program,
    batches: DeviceBatch,
    count: chex.Array,
    resident: Inputs | None,
) -> TrainState:
    """Goes through the whole stack and keeps the first `count` steps, so no device has to wait."""

    def body(index: jax.Array, state: TrainState) -> TrainState:
        following = step.train_step(program, state, _batch(batches, index, resident))[0]
        return jax.tree.map(lambda new, old: jnp.where(index < count, new, old), following, state)

    return jax.lax.fori_loop(0, len(batches.step), body, state)


def _batch(batches: DeviceBatch, index: jax.Array, resident: Inputs | None) -> DeviceBatch:
    """One step of a stack. With `resident`, the stack's features are numbers of its rows."""
    batch = jax.tree.map(lambda stack: stack[index], batches)
    if resident is None:
        return batch

    def look_up(rows: jax.Array) -> Inputs:
        return jax.tree.map(lambda features: features[rows], resident)

    if batch.partner:
        batch = batch._replace(partner=batch.partner._replace(x=look_up(batch.partner.x)))
    return batch._replace(x=look_up(batch.x))


_in_place = devices.on_each(take_steps, donate_argnums=(0,))
_together = devices.on_each(jax.vmap(take_or_skip_steps, (0, 0, 0, 0, None)), donate_argnums=(0,))
_initialize_together = devices.on_each(jax.vmap(step.initial_state))


def of_job(
    job: Job,
    program: Program,
    state: TrainState,
    first: int,
    stop_signal: Callable[[], int],
    end_epoch: Callable[[TrainState, int], TrainState],
) -> Iterator[Burst]:
    """The run from step `first` on. A burst never passes the end of an epoch."""
    is_accelerator, resident = devices.is_accelerator(), feed.Resident.of([job.data])
    features, plan = resident.x if resident else None, job.plan
    steps_done, tallies, signals = first, [], []
    for batches, count in feed.prefetch(feed.stacks(job, first, resident)):
        stack = _with_length(batches, count) if is_accelerator else batches
        traced_count = None if is_accelerator else _on_all(count)
        own_signal = _on_all(stop_signal())
        state, sums, signal = _in_place(state, program, stack, traced_count, own_signal, features)
        steps_done += count
        tallies.append(sums)
        signals.append(signal)
        ends_epoch = steps_done % plan.steps_per_epoch == 0
        if ends_epoch:
            state = end_epoch(state, steps_done // plan.steps_per_epoch)
        is_full = len(tallies) == (CALLS_IN_A_BURST if is_accelerator else 1)
        if ends_epoch or is_full or steps_done == plan.steps or _was_signalled(signals):
            rate = float(batches.learning_rate[0, count - 1])
            yield Burst(state, tallies, signal, steps_done - first, rate)
            first, tallies, signals = steps_done, [], []


def _was_signalled(signals: list[jax.Array]) -> bool:
    """Waits for the call before the newest, so the devices always have one in hand."""
    return len(signals) > 1 and bool(devices.fetch(signals[-2]))


def together(jobs: Sequence[Job]) -> list[TrainState]:
    """The last states of jobs that one program takes side by side, each as it would be alone.

    They may differ in their rows of one store, their lengths and their traced numbers. Their method
    keeps no state, and nothing is evaluated or saved on the way.
    """
    program = devices.replicate(_stack([job.program for job in jobs], 0))
    samples = devices.replicate(_stack([feed.sample(job) for job in jobs], 0))
    state = _initialize_together(program, samples)
    resident = feed.Resident.of([job.data for job in jobs])
    longest = max(job.plan.steps_per_call for job in jobs)
    latest: dict[int, DeviceBatch] = {}
    for turn in itertools.zip_longest(*(feed.stacks(job, 0, resident) for job in jobs)):
        # A job that has ended is given its last stack again, with no step to take.
        latest |= {index: stack[0] for index, stack in enumerate(turn) if stack}
        counts = _on_all([stack[1] if stack else 0 for stack in turn])
        batches = _stack([_with_length(stack, longest) for stack in latest.values()], 1)
        state = _together(state, program, batches, counts, resident.x if resident else None)
    state = devices.fetch(state)
    return [jax.tree.map(lambda leaf, i=index: leaf[i], state) for index in range(len(jobs))]


def _with_length(batches: DeviceBatch, steps: int) -> DeviceBatch:
    """The stack cut short, or lengthened with its last step."""
    if batches.step.shape[1] == steps:
        return batches
    return jax.tree.map(lambda stack: stack.take(np.arange(steps), 1, mode="clip"), batches)


def _stack(trees: Sequence[Tree], axis: int) -> Tree:
    return jax.tree.map(lambda *leaves: np.stack(leaves, axis), *trees)


def _on_all(value: int | list[int]) -> np.ndarray:
    return np.array([value] * jax.local_device_count(), np.int32)
