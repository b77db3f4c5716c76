"""Cuts the training set into stacks of batches, as a function of the seed and step alone.

An accelerator keeps data that fits, and gathers each batch itself from row numbers. Otherwise the
host gathers each stack while the devices work on the one before, so that a compiled program does
not depend on the size of the data, each process reads only its share, and memory stays flat.
Either way the host draws the order, which keeps a run the same on every kind of device.
"""

import concurrent.futures
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

import jax
import numpy as np

from robust_clip._src.randomness import stream
from robust_clip.data.dataset import Split
from robust_clip.data.records import as_inputs
from robust_clip.data.sequences import group_by_length
from robust_clip.models.model import Inputs
from robust_clip.training import devices
from robust_clip.training.classifier import features
from robust_clip.training.job import Data, Job
from robust_clip.training.mixup import Partner
from robust_clip.training.step import DeviceBatch

_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True)
class Resident:
    """Some rows of a store, in order, and a copy of their features on each device."""

    rows: np.ndarray
    x: Inputs

    @staticmethod
    def of(datas: Sequence[Data]) -> "Resident | None":
        """For training sets that share one store and scaling; None if they stay on the host."""
        rows, first = np.unique(np.concatenate([data.train.rows for data in datas])), datas[0]
        split = Split(first.train.store, rows, np.zeros(len(rows), np.int32))
        if split.lengths is not None or not devices.can_keep(len(split) * split.example_bytes):
            return None
        x = np.concatenate([first.scaling.on_host(block) for block in split.blocks()])
        return Resident(rows, devices.replicate(as_inputs(x)))


def stacks(
    job: Job, step: int, resident: Resident | None = None
) -> Iterator[tuple[DeviceBatch, int]]:
    """From `step` on, this process's stacks and how many steps of each count.

    A stack never crosses the end of an epoch. The last batch of an epoch is filled with examples
    from its start, which are masked but keep BatchNorm's statistics those of real data.
    """
    data, plan, size, count = job.data, job.plan, len(job.data.train), jax.device_count()
    places = np.arange(math.ceil(plan.batch_size / count) * count, dtype=np.int32)
    corrupted = np.zeros(size, bool) if data.corrupted is None else data.corrupted
    is_kept = ~np.isin(np.arange(size), data.held_out)
    held = resident.rows.searchsorted(data.train.rows).astype(np.int32) if resident else None

    def inputs(split: Split, rows: np.ndarray) -> Inputs:
        return features(split, data.scaling, rows) if held is None else held[rows]

    def soft_labels(rows: np.ndarray) -> np.ndarray | None:
        if data.soft_labels is None:
            return None
        return data.soft_labels[rows.ravel()].reshape(*rows.shape, *data.soft_labels.shape[1:])

    order, ordered_epoch = np.arange(0), -1
    while step < plan.steps:
        epoch, first = divmod(step, plan.steps_per_epoch)
        if epoch != ordered_epoch:
            order, ordered_epoch = _order(job, epoch), epoch
        taken = min(plan.steps_per_call, plan.steps_per_epoch - first, plan.steps - step)
        offsets = np.arange(plan.steps_per_call)
        starts = (first + offsets[:, None]) * plan.batch_size
        whole = order[(starts + places) % size]
        train, rows = data.train.trimmed(whole), devices.local_share(whole)
        mask = devices.local_share((starts + places < size) & (places < plan.batch_size))
        if data.intact_only:
            mask = mask & ~corrupted[rows]
        steps, partner = np.broadcast_to(step + offsets, rows.shape[:2]), None
        if data.mixup:
            other_places = data.mixup.partner_places(places, plan.batch_size)
            others = devices.local_share(order[(starts + other_places) % size])
            shares = data.mixup.shares(job.seed, epoch, steps - epoch * plan.steps_per_epoch)
            partner = Partner(
                inputs(train, others), data.train.labels[others], shares, soft_labels(others)
            )
        x = inputs(train, rows)
        if data.damage:  # It is known only now that they have been read.
            mask = mask & ~data.damage.among(rows)
            mask = mask & ~data.damage.among(others) if data.mixup else mask
        batches = DeviceBatch(
            x=x,
            labels=data.train.labels[rows],
            rows=np.where(mask, rows, size).astype(np.int32),
            mask=mask,
            taught=mask & is_kept[rows] & (is_kept[others] if data.mixup else True),
            corrupted=corrupted[rows],
            places=devices.local_share(np.broadcast_to(places, (len(offsets), len(places)))),
            step=steps.astype(np.int32),
            learning_rate=job.schedule.learning_rates(steps, plan),
            tau=job.schedule.taus(steps, plan),
            partner=partner,
            soft_labels=soft_labels(rows),
        )
        yield batches, taken
        step += taken


def _order(job: Job, epoch: int) -> np.ndarray:
    random, lengths = stream(job.seed, "order", epoch), job.data.train.lengths
    order = random.permutation(len(job.data.train))
    if lengths is None:
        return order
    return group_by_length(order, lengths, job.plan.batch_size, random)


def sample(job: Job) -> Inputs:
    """Some examples as the model will get them, for it to start from."""
    rows = np.linspace(0, len(job.data.train) - 1, job.model.sample_size).astype(int)
    return features(job.data.train, job.data.scaling, rows)


def prefetch(items: Iterator[_T]) -> Iterator[_T]:
    """Makes each item in another thread, while the one before is in use."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pending = pool.submit(next, items, None)
        while (item := pending.result()) is not None:
            pending = pool.submit(next, items, None)
            yield item
