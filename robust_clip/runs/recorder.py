"""Saves a run from outside the loop, without holding up training."""

import concurrent.futures
import contextlib
import copy
import dataclasses
import math
import pathlib
import tempfile
import time
from typing import Self

import jax

from robust_clip._src import blocks
from robust_clip.runs import storage
from robust_clip.runs.checkpoints import Checkpoint
from robust_clip.runs.run_directory import EVENTS, RunDirectory
from robust_clip.training import devices, signals
from robust_clip.training.loop import Metrics, Observer, Progress
from robust_clip.training.named_arrays import Arrays, flatten
from robust_clip.training.step import TrainState

CHECKPOINT_SECONDS = 600.0


@dataclasses.dataclass(frozen=True)
class Spacing:
    """How far apart checkpoints are.

    Attributes:
      longest: The most seconds between two.
      shortest: The fewest seconds after which an epoch ends in one. An epoch of a small data set
        is far shorter than a save.
      share_of_time: Epochs end in one less often if saving would take more than this.
      bytes_a_second: They also do if it would write more than this, on average.
    """

    longest: float = CHECKPOINT_SECONDS
    shortest: float = 2.0
    share_of_time: float = 0.1
    bytes_a_second: float = 2**19


class Recorder(Observer):
    """Writes to a run directory, and while entered, defers signals until it has saved.

    With None for the directory, as on all processes but one, it only listens for signals.
    """

    def __init__(
        self,
        directory: RunDirectory | None,
        spacing: Spacing,
        start: Progress,
        then: Observer,
    ) -> None:
        self._directory, self._spacing, self._then = directory, spacing, then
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
        gap, self._step = self._spacing.longest, progress.step
        if len(progress.history) > self._logged:
            gap, self._logged = min(gap, self._gap(state)), len(progress.history)
            # A bucket cannot append, and allows one write a second, so it gets them with each save.
            if self._directory and not storage.is_remote(self._directory.path):
                self._directory.append(progress.history[-1])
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
                self._cost = _write(self._directory, Checkpoint(arrays, snapshot))
            else:
                arrays = flatten(devices.fetch(state)) | selected
                self._pending = self._pool.submit(
                    _write, self._directory, Checkpoint(arrays, snapshot)
                )
        self._saved_at = time.monotonic()

    def _gap(self, state: TrainState) -> float:
        """The seconds since the last checkpoint after which an epoch ends in another."""
        if self._pending and self._pending.done():
            self._wait()
        if self._pending:
            return math.inf
        size = sum(leaf.nbytes // len(leaf) for leaf in jax.tree.leaves(state))
        spacing = self._spacing
        return max(
            spacing.shortest, self._cost / spacing.share_of_time, size / spacing.bytes_a_second
        )

    def _wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            self._cost = pending.result()


def _write(directory: RunDirectory, checkpoint: Checkpoint) -> float:
    """Saves, and returns the seconds that it took."""
    started, history = time.monotonic(), checkpoint.progress["history"]
    directory.save(checkpoint)
    directory.write(EVENTS, _events(history, time.time()))
    if storage.is_remote(directory.path):
        directory.write_history(history)
    return time.monotonic() - started


def _events(history: list[Metrics], wall_time: float) -> bytes:
    """The whole TensorBoard file. If it were appended to, a resumed run would double points."""
    # Imported here because protobuf is slow to load and the first step need not wait for it.
    from tensorboardX import RecordWriter, summary  # noqa: PLC0415
    from tensorboardX.proto.event_pb2 import Event  # noqa: PLC0415

    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "events")
        with contextlib.closing(RecordWriter(str(path))) as writer:
            writer.write(
                Event(wall_time=wall_time, file_version="brain.Event:2").SerializeToString()
            )
            for record in history:
                event = Event(wall_time=wall_time, step=record["step"])
                for name, value in record.items():
                    if value is not None and name != "step":
                        event.summary.MergeFrom(summary.scalar(name, value))
                writer.write(event.SerializeToString())
        return path.read_bytes()
