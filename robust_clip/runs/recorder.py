"""Keeps a run's progress, and writes it down without holding up training."""

import concurrent.futures
import copy
import dataclasses
import time
from typing import Any

from robust_clip.runs import checkpoints
from robust_clip.training import devices
from robust_clip.runs import storage
from robust_clip.runs import tensorboard
from robust_clip.runs.run_directory import EVENTS, Record, RunDirectory
from robust_clip.training.step import TALLIES, State

# An epoch of a small data set is far shorter than a save, so not every one ends in a checkpoint.
_SHORTEST_GAP_SECONDS = 2.0


@dataclasses.dataclass
class Progress:
    """All that a run needs to go on, besides the arrays of its state."""

    step: int = 0
    seconds: float = 0.0
    tallies: dict[str, float] = dataclasses.field(default_factory=lambda: dict.fromkeys(TALLIES, 0))
    history: list[Record] = dataclasses.field(default_factory=list)


class Recorder:
    """Writes to a run directory. With None for that, as on all processes but one, it is idle."""

    def __init__(self, directory: RunDirectory | None, checkpoint_seconds: float) -> None:
        self._directory = directory
        self._checkpoint_seconds = checkpoint_seconds
        self._saved_at = time.monotonic()
        self._pool = concurrent.futures.ThreadPoolExecutor(1)
        self.selected: checkpoints.Arrays = {}  # Saved with every checkpoint.
        self._pending: concurrent.futures.Future[None] | None = None

    def log(self, progress: Progress, record: Record) -> None:
        progress.history.append(record)
        if self._directory:
            self._directory.append(progress.history)

    def is_due(self, end_of_epoch: bool) -> bool:
        gap = self._checkpoint_seconds
        if end_of_epoch:
            gap = min(gap, _SHORTEST_GAP_SECONDS)
        return time.monotonic() - self._saved_at >= gap

    def save(self, progress: Progress, state: State) -> None:
        """Starts a checkpoint. If it fails, the next call here or to `wait` raises."""
        if self._directory:
            self.wait()
            arrays = checkpoints.flatten(devices.fetch(state)) | self.selected
            snapshot = vars(progress) | {"history": copy.copy(progress.history)}
            snapshot["tallies"] = dict(progress.tallies)
            self._pending = self._pool.submit(_write, self._directory.path, arrays, snapshot)
        self._saved_at = time.monotonic()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def close(self) -> None:
        self._pool.shutdown()


def _write(folder: storage.Folder, arrays: checkpoints.Arrays, progress: dict[str, Any]) -> None:
    checkpoints.save(folder / "checkpoints", progress["step"], arrays, progress)
    events = tensorboard.events(progress["history"], time.time())
    storage.write(folder / EVENTS, events)
