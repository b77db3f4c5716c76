"""Cuts the training set into stacks of batches, as a function of the seed and step alone.

The host gathers each stack while the devices work on the one before. So a compiled program does
not depend on the size of the data, each process reads only its share, and memory stays flat.
"""

import concurrent.futures
import dataclasses
import math
from collections.abc import Iterator
from typing import TypeVar

import jax
import numpy as np

from robust_clip._errors import InputError
from robust_clip._random import stream
from robust_clip.data.dataset import Split
from robust_clip.features.scaling import Scaling
from robust_clip.training import devices
from robust_clip.training.step import Batch
from robust_clip.workflows.config import Config
from robust_clip.workflows.task import Task

_T = TypeVar("_T")
_STACK_BYTES = 2**24
# About a second's work for a CPU, or less: the loop can stop or save only between calls.
_EXAMPLES_PER_CALL = {"lenet": 4096, "cnn": 2048, "resnet18": 128, "resnet50": 32}


@dataclasses.dataclass(frozen=True)
class Plan:
    """The sizes of a run."""

    batch_size: int
    steps_per_epoch: int
    steps: int
    steps_per_call: int

    @staticmethod
    def of(task: Task) -> "Plan":
        config, size, count = task.config, len(task.train), jax.device_count()
        batch_size = min(config.batch_size or size, size)
        if config.width and batch_size % count:
            raise InputError(
                f"BatchNorm needs equal shares, and a batch of {batch_size} does not divide among "
                f"{count} devices. Choose a --batch_size that does."
            )
        per_epoch = math.ceil(size / batch_size)
        steps = per_epoch * (config.epochs or 1)
        per_call = max(1, min(examples_per_call(config, task.train) // batch_size, per_epoch))
        return Plan(batch_size, per_epoch, min(steps, config.max_steps or steps), per_call)


def examples_per_call(config: Config, split: Split) -> int:
    by_time = _EXAMPLES_PER_CALL.get(str(config.model), 16384)
    if jax.default_backend() != "cpu":
        by_time *= 16 * jax.device_count()
    return max(1, min(by_time, _STACK_BYTES * jax.process_count() // split.example_bytes))


def learning_rates(config: Config, plan: Plan, steps: np.ndarray) -> np.ndarray:
    """The schedule, evaluated on the host so that it is no part of the compiled program."""
    factor = np.ones(steps.shape)
    if config.schedule == "cosine":
        factor = (1 + np.cos(np.pi * steps / plan.steps)) / 2
    elif config.decay_factor and config.decay_steps:
        factor = config.decay_factor ** (steps / config.decay_steps)
    elif config.decay_factor and config.decay_epochs:
        epochs = steps[..., None] // plan.steps_per_epoch
        factor = config.decay_factor ** (epochs >= np.array(config.decay_epochs)).sum(-1)
    factor = factor * np.minimum((steps + 1) / (config.warmup_steps or 1), 1)
    return ((config.learning_rate or 0) * factor).astype(np.float32)


def features(split: Split, scaling: Scaling, rows: np.ndarray) -> np.ndarray:
    """The model's input for an array of rows of any shape."""
    return scaling.on_host(split.features(rows.ravel())).reshape(*rows.shape, *split.example_shape)


def stacks(task: Task, plan: Plan, step: int) -> Iterator[tuple[Batch, int]]:
    """From `step` on, this process's stacks and how many steps of each count.

    A stack never crosses the end of an epoch. The last batch of an epoch is filled with examples
    from its start, which are masked but keep BatchNorm's statistics those of real data.
    """
    size, count = len(task.train), jax.device_count()
    places = np.arange(math.ceil(plan.batch_size / count) * count, dtype=np.int32)
    order, ordered_epoch = np.arange(0), -1
    tau = task.config.tau if isinstance(task.config.tau, float) else np.inf
    while step < plan.steps:
        epoch, first = divmod(step, plan.steps_per_epoch)
        if epoch != ordered_epoch:
            order, ordered_epoch = stream(task.config.seed, "order", epoch).permutation(size), epoch
        taken = min(plan.steps_per_call, plan.steps_per_epoch - first, plan.steps - step)
        offsets = np.arange(plan.steps_per_call)
        positions = (first + offsets[:, None]) * plan.batch_size + places
        rows = devices.local_share(order[positions % size])
        steps = np.broadcast_to(step + offsets, rows.shape[:2])
        batches = Batch(
            x=features(task.train, task.scaling, rows),
            labels=task.train.labels[rows],
            mask=devices.local_share((positions < size) & (places < plan.batch_size)),
            corrupted=task.corrupted[rows],
            places=devices.local_share(np.broadcast_to(places, positions.shape)),
            step=steps.astype(np.int32),
            learning_rate=learning_rates(task.config, plan, steps),
            tau=np.full(steps.shape, tau, np.float32),
        )
        yield batches, taken
        step += taken


def prefetch(items: Iterator[_T]) -> Iterator[_T]:
    """Makes each item in another thread, while the one before is in use."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pending = pool.submit(next, items, None)
        while (item := pending.result()) is not None:
            pending = pool.submit(next, items, None)
            yield item
