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
from robust_clip.data.labels import UNLABELLED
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
    plan, stacker = job.plan, _Stacker(job, resident)
    while step < plan.steps:
        epoch = step // plan.steps_per_epoch
        order, end = _order(job, epoch), min((epoch + 1) * plan.steps_per_epoch, plan.steps)
        for first in range(step, end, plan.steps_per_call):
            yield stacker.stack(order, first), min(plan.steps_per_call, end - first)
        step = end


class _Stacker:
    """Makes this process's part of a stack, as arrays of [local devices, steps, examples, ...]."""

    def __init__(self, job: Job, resident: Resident | None) -> None:
        self._job, data = job, job.data
        size, count = len(data.train), jax.device_count()
        # The batch is padded until the devices have equal shares.
        self._places = np.arange(math.ceil(job.plan.batch_size / count) * count, dtype=np.int32)
        no_noise = np.zeros(data.train.labels.shape, bool)
        self._corrupted = no_noise if data.corrupted is None else data.corrupted
        self._held_out = np.isin(np.arange(size), data.held_out)
        self._resident_rows = None
        if resident:
            self._resident_rows = resident.rows.searchsorted(data.train.rows).astype(np.int32)

    def stack(self, order: np.ndarray, first: int) -> DeviceBatch:
        """The steps from `first` on, of an epoch that takes the rows in this order."""
        job, data, plan, places = self._job, self._job.data, self._job.plan, self._places
        epoch, first_in_epoch = divmod(first, plan.steps_per_epoch)
        offsets, size = np.arange(plan.steps_per_call), len(order)
        starts = (first_in_epoch + offsets[:, None]) * plan.batch_size
        all_rows = order[(starts + places) % size]
        train, rows = data.train.trimmed(all_rows), devices.local_share(all_rows)
        steps = np.broadcast_to(first + offsets, rows.shape[:2])

        partner, sources = None, [rows]  # The rows from which each example is made.
        if data.mixup:
            other_places = data.mixup.partner_places(places, plan.batch_size)
            others = devices.local_share(order[(starts + other_places) % size])
            partner = Partner(
                x=self._inputs(train, others),
                labels=data.train.labels[others],
                share=data.mixup.shares(job.seed, epoch, steps - epoch * plan.steps_per_epoch),
                soft_labels=self._soft_labels(others),
                weights=self._weights(others),
            )
            sources.append(others)
        x = self._inputs(train, rows)

        mask = devices.local_share((starts + places < size) & (places < plan.batch_size))
        labels = data.train.labels[rows]
        if data.intact_only and data.train.labels.ndim > 1:  # The example's other labels stay.
            labels = np.where(self._corrupted[rows], UNLABELLED, labels)
        elif data.intact_only:
            mask = mask & ~self._corrupted[rows]
        held_out = np.zeros_like(mask)
        for source in sources:
            held_out |= self._held_out[source]
            if data.damage:  # It is known only now that the pictures have been read.
                mask = mask & ~data.damage.among(source)
        return DeviceBatch(
            x=x,
            labels=labels,
            rows=np.where(mask, rows, size).astype(np.int32),
            mask=mask,
            taught=mask & ~held_out,
            corrupted=self._corrupted[rows],
            places=devices.local_share(np.broadcast_to(places, (len(offsets), len(places)))),
            step=steps.astype(np.int32),
            learning_rate=job.schedule.learning_rates(steps, plan),
            tau=job.schedule.taus(steps, plan),
            partner=partner,
            soft_labels=self._soft_labels(rows),
            weights=self._weights(rows),
            labelled=None if data.labelled is None else data.labelled[rows],
        )

    def _inputs(self, train: Split, rows: np.ndarray) -> Inputs:
        if self._resident_rows is None:
            return features(train, self._job.data.scaling, rows)
        return self._resident_rows[rows]

    def _weights(self, rows: np.ndarray) -> np.ndarray | None:
        weights = self._job.data.weights
        return None if weights is None else weights[rows].astype(np.float32)

    def _soft_labels(self, rows: np.ndarray) -> np.ndarray | None:
        soft = self._job.data.soft_labels
        return None if soft is None else soft[rows.ravel()].reshape(*rows.shape, *soft.shape[1:])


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
