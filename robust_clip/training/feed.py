"""Cuts the training set into stacks of batches, as a function of the seed and step alone.

The host gathers each stack while the devices work on the one before. So a compiled program does
not depend on the size of the data, each process reads only its share, and memory stays flat.
"""

import concurrent.futures
import math
from collections.abc import Iterator
from typing import TypeVar

import jax
import numpy as np

from robust_clip._random import stream
from robust_clip.training import devices
from robust_clip.training.classifier import features
from robust_clip.training.job import Job
from robust_clip.training.step import Partner, Portion

_T = TypeVar("_T")


def stacks(job: Job, step: int) -> Iterator[tuple[Portion, int]]:
    """From `step` on, this process's stacks and how many steps of each count.

    A stack never crosses the end of an epoch. The last batch of an epoch is filled with examples
    from its start, which are masked but keep BatchNorm's statistics those of real data.
    """
    data, plan, size, count = job.data, job.plan, len(job.data.train), jax.device_count()
    places = np.arange(math.ceil(plan.batch_size / count) * count, dtype=np.int32)
    corrupted = np.zeros(size, bool) if data.corrupted is None else data.corrupted
    order, ordered_epoch = np.arange(0), -1
    while step < plan.steps:
        epoch, first = divmod(step, plan.steps_per_epoch)
        if epoch != ordered_epoch:
            order, ordered_epoch = stream(job.seed, "order", epoch).permutation(size), epoch
        taken = min(plan.steps_per_call, plan.steps_per_epoch - first, plan.steps - step)
        offsets = np.arange(plan.steps_per_call)
        starts = (first + offsets[:, None]) * plan.batch_size
        rows = devices.local_share(order[(starts + places) % size])
        mask = devices.local_share((starts + places < size) & (places < plan.batch_size))
        if data.intact_only:
            mask = mask & ~corrupted[rows]
        steps = np.broadcast_to(step + offsets, rows.shape[:2])
        x, partner = features(data.train, data.scaling, rows), None
        if data.mixup:  # The rows are shuffled, so the next in the batch is a random one.
            others = devices.local_share(order[(starts + (places + 1) % plan.batch_size) % size])
            draws = stream(job.seed, "mixup", epoch).beta(
                data.mixup, data.mixup, first + len(offsets)
            )
            # The smaller share goes to the partner, so that each row is mostly itself.
            shares = np.broadcast_to(np.minimum(draws, 1 - draws)[first:], steps.shape)
            theirs = features(data.train, data.scaling, others), data.train.labels[others]
            partner = Partner(*theirs, shares.astype(np.float32))
        portions = Portion(
            x=data.perturb(x) if data.perturb else x,
            labels=data.train.labels[rows],
            rows=np.where(mask, rows, size).astype(np.int32),
            mask=mask,
            corrupted=corrupted[rows],
            places=devices.local_share(np.broadcast_to(places, (len(offsets), len(places)))),
            step=steps.astype(np.int32),
            learning_rate=job.schedule.learning_rates(steps, plan),
            tau=job.schedule.taus(steps, plan),
            partner=partner,
        )
        yield portions, taken
        step += taken


def sample(job: Job) -> np.ndarray:
    """Some examples as the model will get them, for it to start from."""
    data = job.data
    rows = np.linspace(0, len(data.train) - 1, job.model.sample_size).astype(int)
    x = features(data.train, data.scaling, rows)
    return data.perturb(x[None, None])[0, 0] if data.perturb else x


def prefetch(items: Iterator[_T]) -> Iterator[_T]:
    """Makes each item in another thread, while the one before is in use."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pending = pool.submit(next, items, None)
        while (item := pending.result()) is not None:
            pending = pool.submit(next, items, None)
            yield item
