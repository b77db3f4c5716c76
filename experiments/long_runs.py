"""Runs that take many minutes each, and the file of their scores from which a script resumes.

NAME_runs.jsonl lies beside a script's tables, with a line for each finished run. It is small enough
to commit, so the work can go on where there is no workdir, as on another machine.
"""

import hashlib
import json
import logging
from collections.abc import Sequence
from typing import Any, TypedDict

import jax
from script import Experiment, SweepFlags, as_percentages

from robust_clip._src.errors import DivergenceError, InputError
from robust_clip._src.fields import as_text
from robust_clip.cli import runtime
from robust_clip.experiment import train
from robust_clip.experiment.settings import Settings
from robust_clip.runs import storage
from robust_clip.runs.recorder import CHECKPOINT_SECONDS

_log = logging.getLogger("robust_clip")


class Scores(TypedDict):
    """One line of the file. A run that diverged has no scores.

    Attributes:
      flags: What the run was asked for with. They identify it.
      last: The measures at its end.
      curves: Those of the measures that each evaluated epoch has, and the numbers of those epochs.
      machine: The kind of device, and the version of JAX.
    """

    flags: dict[str, object]
    last: dict[str, float]
    curves: dict[str, list[float]]
    machine: str


class LongRuns:
    """The runs of one script. Of each it keeps the `measures`, named as in a run's own files."""

    def __init__(
        self, experiment: Experiment[SweepFlags], name: str, measures: Sequence[str]
    ) -> None:
        self._flags, self._measures = experiment.flags, measures
        self._workdir = experiment.workdir / name
        self._path = experiment.output / f"{name}_runs.jsonl"

    def finish(self, configs: Sequence[Settings]) -> None:
        """Trains this shard's runs in order, but not those that the file has."""
        if not self._flags.train:
            return
        runtime.use_cpu_cores(configs)
        index, count = self._flags.shard
        mine = configs[index::count]
        for number, config in enumerate(mine, 1):
            if not self.scores([config]):
                asked = (f"{flag}={as_text(value)}" for flag, value in _flags(config).items())
                _log.info("[%d/%d] %s", number, len(mine), " ".join(asked))
                self._add(self._train(config))

    def scores(self, configs: Sequence[Settings]) -> list[Scores]:
        """Of those of these runs that have finished."""
        wanted = [_flags(config) for config in configs]
        return [run for run in self._read() if run["flags"] in wanted]

    def percent(self, configs: Sequence[Settings], measure: str) -> dict[str, float]:
        """The columns that say how the finished runs of one cell did."""
        ends = (run["last"] for run in self.scores(configs))
        return as_percentages([last[measure] for last in ends if measure in last])

    def mean(self, configs: Sequence[Settings], measure: str) -> float:
        """In percent, or NaN if no finished run of the cell has that measure."""
        return self.percent(configs, measure)["ours"]

    def _train(self, config: Settings) -> Scores:
        flags = _flags(config)
        machine = f"{jax.devices()[0].device_kind}, JAX {jax.__version__}"
        name = hashlib.sha256(json.dumps(flags, sort_keys=True).encode()).hexdigest()[:12]
        try:
            run = train.run(config, str(self._workdir / name), CHECKPOINT_SECONDS, False)
        except DivergenceError as error:
            _log.warning("%s", error)
            return Scores(flags=flags, last={}, curves={}, machine=machine)
        history: list[dict[str, Any]] = list(run.history)
        end = history[-1] | run.result
        last = {name: round(end[name], 4) for name in self._measures if end.get(name) is not None}
        epochs = [record for record in history if "test_accuracy" in record]
        curves = {
            name: [round(record[name], 4) for record in epochs]
            for name in ("epoch", *last)
            if all(record.get(name) is not None for record in epochs)
        }
        return Scores(flags=flags, last=last, curves=curves, machine=machine)

    def _read(self) -> list[Scores]:
        lines = self._path.read_text().splitlines() if self._path.exists() else []
        try:
            return [Scores(**json.loads(line)) for line in lines]  # type: ignore[typeddict-item]
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{self._path} cannot be read ({error}). Mend it or move it."
            ) from error

    def _add(self, run: Scores) -> None:
        # If two shards write at once, one line is lost. The next command finds that run finished
        # in the workdir, and adds it again.
        lines = {json.dumps(scores) + "\n" for scores in (*self._read(), run)}
        storage.write(self._path, "".join(sorted(lines)))


def _flags(config: Settings) -> dict[str, object]:
    """Where the data lies differs between machines, and makes no other run."""
    return {flag: value for flag, value in config.given_to_json().items() if flag != "data_dir"}
