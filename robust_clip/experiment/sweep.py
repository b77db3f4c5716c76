"""Runs many configurations, each once, in memory or in subfolders of one workdir."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import logging
import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from robust_clip._src.errors import DivergenceError, Incompatible, InputError, suggestion
from robust_clip._src.notes import Note, log_notes
from robust_clip._src.settings import Kind, Setting, as_text
from robust_clip.experiment import config, example_tables, sweep_folder, task, train
from robust_clip.experiment.config import Config
from robust_clip.experiment.own import Own
from robust_clip.experiment.sweep_folder import Begun
from robust_clip.experiment.trained import Run
from robust_clip.reports import summary, tuning
from robust_clip.reports.summary import Entry
from robust_clip.runs import storage
from robust_clip.runs.access import ANYONE, Access
from robust_clip.runs.formats import PlannedRun
from robust_clip.runs.recorder import CHECKPOINT_SECONDS
from robust_clip.runs.run_directory import RunDirectory
from robust_clip.training import cluster

MAX_RUNS = 10_000
TUNE = Setting(
    Kind(lambda text: tuple(text.split(":")), all, "names of flags separated by colons, or none"),
    "Flags to choose among on the held-out noisy labels, as in tau:elr_strength. The report keeps "
    "the best run of each method, noise and seed. It needs --validation_fraction.",
)
_PATHS = ("dataset", "noise", "noisy_labels", "init_from", "transition", "judge")
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What a sweep came to.

    Attributes:
      entries: Every run that was asked for and is possible.
      configs: The flags of each.
      held: The finished runs by name, if there is no workdir to hold them.
      skipped: Why any combinations are not possible.
      access: Who may read the data.
      report: The page, if one was written.
    """

    entries: list[Entry]
    configs: list[Config]
    held: dict[str, Run]
    skipped: list[str]
    access: Access
    report: storage.Folder | None


def sweep(
    configs: Sequence[Config],
    workdir: str | os.PathLike[str] | None,
    shard: tuple[int, int] = (0, 1),
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    export_labels: bool = False,
    only_plan: bool = False,
    tune: str | Sequence[str] | None = None,
) -> Outcome:
    """Checks every configuration, trains those that are possible and unfinished, and reports.

    Args:
      configs: Those that resolve to the same run are run once.
      workdir: It may hold earlier sweeps; their runs are kept, and reused where they match.
      shard: (i, n) trains every n-th run from the i-th, so that n commands can share the work.
        A shard writes no report.
      checkpoint_seconds: The longest time between checkpoints.
      export_labels: Whether each run's folder also gets labels.csv.
      only_plan: If true, nothing is trained.
      tune: Flags among whose values reports are to choose. The workdir remembers them for these
        runs until another sweep names others, or "none".
    """
    tuned = None if tune is None else tunable(tune, configs)
    folder = None if workdir is None else storage.as_folder(workdir)
    directory = train.writers_directory(folder)
    preparer = _Preparer(Begun(*cluster.share(sweep_folder.begun(directory))))
    checked = _check(configs, preparer)
    is_whole = shard[1] == 1 and not only_plan

    with contextlib.ExitStack() as stack:
        if directory:
            directory = directory.for_data(checked.access)
            if is_whole:  # Shards lock only their own runs.
                directory = stack.enter_context(directory.locked())
        planned = cluster.share(sweep_folder.plan(directory, checked.runs, checked.skipped, tuned))
        named = list(zip(planned, checked.configs, strict=True))
        mine = [] if only_plan else named[shard[0] :: shard[1]]
        trainer = _Trainer(preparer, folder, checkpoint_seconds, export_labels)
        for number, (name, given) in enumerate(mine, 1):
            trainer.finish(name, given, f"[{number}/{len(mine)}] {name}")

        if directory:
            stored = sweep_folder.summarize(directory)
            planned = {name: stored[name] for name in planned}
        entries = [trainer.entry(name, run) for name, run in cluster.share(planned).items()]
        page = None
        if is_whole and directory:
            page = _report(directory.path)
        if is_whole and page is None and cluster.is_writer():  # A report has said these.
            log_notes(tuning.select(entries).cautions())
    return Outcome(entries, checked.configs, trainer.held, checked.skipped, checked.access, page)


class _Preparer:
    """Makes each run's task, in the way that any earlier runs of the workdir were made."""

    def __init__(self, begun: Begun) -> None:
        self._begun = begun
        self._read = functools.lru_cache(4)(task.read)

    def __call__(self, given: Config) -> task.Task:
        # A run that was planned under other defaults keeps them.
        for implied, identities in self._begun.implied:
            ready = self._with_its_encoding(Config(**implied | dict(given)))
            if sweep_folder.identity_of(_planned(given, ready)) in identities:
                return ready
        return self._with_its_encoding(given)

    def _with_its_encoding(self, given: Config) -> task.Task:
        """All the runs on one file keep the encoding with which the first of them began."""
        for stored in self._begun.readings:
            is_same_file = _is_same_file(str(stored["config"]["dataset"]), given.dataset)
            if is_same_file and (begun := task.as_begun(given, stored)):
                return task.prepare(given, self._read, begun)
        return task.prepare(given, self._read)


def _is_same_file(stored: str, given: str) -> bool:
    return os.path.abspath(stored) == os.path.abspath(given) and not isinstance(given, Own)


def _planned(given: Config, ready: task.Task) -> PlannedRun:
    source = ready.source
    return PlannedRun(
        given=given.to_json(),
        config=ready.settings.to_json(),
        data={
            "source": {"examples": source["examples"], "noisy_labels": source["noisy_labels"]},
            "fingerprint": ready.fingerprint,
        },
        tune=[],
        rivals={},
        implied={},
        successors={},
    )


@dataclasses.dataclass(frozen=True)
class _Checked:
    """The distinct runs that are possible, why others are not, and who may read their data."""

    configs: list[Config]
    runs: list[PlannedRun]
    skipped: list[str]
    access: Access


def _check(configs: Sequence[Config], prepare: _Preparer) -> _Checked:
    possible: dict[str, tuple[Config, PlannedRun]] = {}
    reasons: list[str] = []
    on_related_rows: list[Note] = []
    access = ANYONE
    for given in configs:
        try:
            ready = prepare(given)
        except Incompatible as error:
            reasons.append(str(error))
            continue
        run = _planned(given, ready)
        possible.setdefault(sweep_folder.identity_of(run), (given, run))
        access |= ready.access
        if ready.related:
            on_related_rows.append(ready.related.note)
    skipped = list(dict.fromkeys(reasons))
    if not possible:
        raise Incompatible(" ".join(skipped))
    log_notes(dict.fromkeys([*ready.notes, *on_related_rows]))
    if cluster.is_writer():
        for reason in skipped:
            _log.warning("Skipped: %s", reason)
    kept, runs = zip(*possible.values(), strict=True)
    return _Checked(list(kept), list(runs), skipped, access)


@dataclasses.dataclass
class _Trainer:
    """Trains a sweep's runs one by one, and remembers what no workdir does."""

    prepare: _Preparer
    folder: storage.Folder | None
    checkpoint_seconds: float
    export_labels: bool
    held: dict[str, Run] = dataclasses.field(default_factory=dict)
    failures: dict[str, str] = dataclasses.field(default_factory=dict)

    def finish(self, name: str, given: Config, title: str) -> None:
        """Trains the run unless it is finished. If it fails, the sweep goes on."""
        path = self.folder / name if self.folder else None
        directory = train.writers_directory(path)
        if not cluster.share(directory is not None and _is_finished(directory, given, title)):
            try:
                run = train.train(self.prepare(given), path, self.checkpoint_seconds, title)
            except Exception as error:
                # Other processes would wait for ever at a step that this one has left.
                if jax.process_count() > 1 and not isinstance(error, DivergenceError):
                    raise
                _log.warning("%s failed: %s", title, error)
                self.failures[name] = str(error)
            else:
                if path is None:
                    self.held[name] = run
        if self.export_labels and directory:
            example_tables.export_labels(self.prepare(given), directory.path)

    def entry(self, name: str, run: PlannedRun) -> Entry:
        entry = Entry.of(name, run, self.folder / name if self.folder else None)
        return dataclasses.replace(entry, run=self.held.get(name), reason=self.failures.get(name))


def _is_finished(directory: RunDirectory, given: Config, title: str) -> bool:
    """Whether the run has its result. If so, this warns of anything else that is amiss."""
    try:
        result = directory.result()
    except InputError:  # Training it again reports the damage as its failure.
        return False
    if result is None:
        return False
    directory.check_code(given.code)
    if lost := directory.damage(result["steps"]):
        advice = "Delete its result.json to have that made again"
        _log.warning("Warning: %s has its result, but %s. %s.", title, lost, advice)
    return True


def _report(folder: storage.Folder) -> storage.Folder | None:
    """The page on every run in the workdir, or None if it cannot be written."""
    try:
        from robust_clip.reports import report  # noqa: PLC0415 - slow to import.

        return report.report(folder)[0]
    except Exception as error:  # Whatever it is, hours of training must still give their table.
        _log.warning(
            "Warning: the runs are saved, but their report was not written. %s\nTo write it, run "
            "`robust-clip report` on this workdir.",
            error,
        )
        return None


def cross(given: Mapping[str, Any]) -> list[Config]:
    r"""Every combination of lists, or of comma-separated text. `\,` is a comma within a value.

    The seed changes slowest, so that a sweep cut short has one run of every setting.
    """
    names = sorted(given, key=lambda name: name != "seed")
    choices = [_values(name, given[name]) for name in names]
    if not 0 < (count := math.prod(map(len, choices))) <= MAX_RUNS:
        raise InputError(f"These flags cross into {count:,} runs; the limit is {MAX_RUNS:,}.")
    return [Config(**dict(zip(names, row, strict=True))) for row in itertools.product(*choices)]


def tunable(tune: str | Sequence[str], configs: Sequence[Config]) -> list[str]:
    """The flags that --tune names, if the held-out rows of these runs can choose among them."""
    flags = list(TUNE.kind.read("tune", as_text(tune))) if tune else []
    if flags in ([], ["none"]):
        return []
    for flag in flags:
        if flag not in config.SETTINGS:
            hint = suggestion(flag, config.SETTINGS) or " Separate flags by colons."
            raise InputError(f"--tune: there is no flag {flag}.{hint}")
        if flag in (*summary.DATA_FLAGS, *summary.NOISE_FLAGS, "seed", "data_dir"):
            raise InputError(
                f"--tune: --{flag} changes the held-out labels or how they are scored, so they "
                "cannot choose it."
            )
    if not all(given.validation_fraction for given in configs):
        raise InputError(
            "--tune chooses on held-out noisy labels, never on the test set. Add "
            "--validation_fraction=0.1."
        )
    return flags


def _is_same(first: Any, second: Any) -> bool:
    """A bound method is a new object each time that it is named."""
    return first is second or (inspect.ismethod(first) and first == second)


def _values(name: str, value: Any) -> list[Any]:
    if isinstance(value, str):
        whole = name == "data_dir" or (name in _PATHS and os.path.exists(value))
        parts = [value] if whole else re.split(r"(?<!\\),", value)
        value = [part.replace("\\,", ",") for part in parts]
    elif not isinstance(value, list | range | np.ndarray) or getattr(value, "ndim", 1) > 1:
        value = [value]
    values = [None if part is None else config.read(name, part) for part in value]
    for index, own in enumerate(values):
        # Two lambdas, or two arrays, have one name and must not be taken for one run.
        if isinstance(own, Own) and any(
            o == own and not _is_same(o.value, own.value) for o in values[:index]
        ):
            values[index] = Own(name, f"{own} #{index + 1}", own.value)
    return values
