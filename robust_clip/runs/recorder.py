"""Saves a run from outside the loop, without holding up training."""

import concurrent.futures
import contextlib
import copy
import math
import time
from typing import Any, Self

import jax

from robust_clip._src import blocks
from robust_clip.runs import checkpoints, storage, tensorboard
from robust_clip.runs.run_directory import EVENTS, RunDirectory
from robust_clip.training import devices, signals
from robust_clip.training.program import TrainState
from robust_clip.training.progress import Arrays, Observer, Progress, flatten

CHECKPOINT_SECONDS = 600.0
# An epoch of a small data set is far shorter than a save, so not every one ends in a checkpoint.
_SHORTEST_GAP_SECONDS = 2.0
# Saves are further apart where they would otherwise pass these shares of the time, or this rate.
_MOST_TIME_SAVING, _MOST_BYTES_A_SECOND = 0.1, 2**19


class Recorder(Observer):
    """Writes to a run directory, and while entered, defers signals until it has saved.

    With None for the directory, as on all processes but one, it only listens for signals.
    """

    def __init__(
        self,
        directory: RunDirectory | None,
        checkpoint_seconds: float,
        start: Progress,
        then: Observer,
    ) -> None:
        self._directory, self._checkpoint_seconds, self._then = directory, checkpoint_seconds, then
        self._logged, self._step, self._saved_at = len(start.history), start.step, time.monotonic()
        self._pending: concurrent.futures.Future[float] | None = None
        self._cost = 0.0

    def __enter__(self) -> Self:
        self._stack = contextlib.ExitStack()
        self._request = self._stack.enter_context(signals.deferred())
        self._pool = self._stack.enter_context(concurrent.futures.ThreadPoolExecutor(1))
        return self

    def __exit__(self, error: object, *_: object) -> None:
        with self._stack:
            self._wait()
        # One that came during the last save must still end a sweep.
        if error is None and self.signal() and jax.process_count() == 1:
            raise signals.saved_and_stopped(self._step, self.signal())

    def signal(self) -> int:
        return self._request.number

    def stepped(self, progress: Progress, state: TrainState, selected: Arrays, final: bool) -> None:
        gap, self._step = self._checkpoint_seconds, progress.step
        if len(progress.history) > self._logged:
            gap, self._logged = min(gap, self._gap(state)), len(progress.history)
            # A bucket cannot append, and allows one write a second, so it gets them with each save.
            if self._directory and not storage.is_remote(self._directory.path):
                self._directory.append(progress.history)
        if final or time.monotonic() - self._saved_at >= gap:
            self.save(progress, state, selected)
        self._then.stepped(progress, state, selected, final)

    def save(self, progress: Progress, state: TrainState, selected: Arrays) -> None:
        """Starts a checkpoint. If it fails, the next one raises, or the end of the run."""
        if self._directory:
            self._wait()
            snapshot = {name: copy.copy(value) for name, value in vars(progress).items()}
            if any(blocks.is_large(leaf) for leaf in jax.tree.leaves(state.method)):
                # Training waits, because to go on meanwhile would take a second copy.
                arrays = flatten(devices.view(state)) | selected
                self._cost = _write(self._directory, arrays, snapshot)
            else:
                arrays = flatten(devices.fetch(state)) | selected
                self._pending = self._pool.submit(_write, self._directory, arrays, snapshot)
        self._saved_at = time.monotonic()

    def _gap(self, state: TrainState) -> float:
        if self._pending and self._pending.done():
            self._wait()
        size = sum(leaf.nbytes // len(leaf) for leaf in jax.tree.leaves(state))
        spacings = self._cost / _MOST_TIME_SAVING, size / _MOST_BYTES_A_SECOND
        return math.inf if self._pending else max(_SHORTEST_GAP_SECONDS, *spacings)

    def _wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            self._cost = pending.result()


def _write(directory: RunDirectory, arrays: Arrays, progress: dict[str, Any]) -> float:
    """Saves, and returns the seconds that it took."""
    started, folder = time.monotonic(), directory.path
    checkpoints.save(folder / "checkpoints", progress["step"], arrays, progress, directory.access)
    directory.write(EVENTS, tensorboard.events(progress["history"], time.time()))
    if storage.is_remote(folder):
        directory.write_history(progress["history"])
    return time.monotonic() - started
