"""Trains many runs, each once, in memory or in subfolders of one workdir."""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Sequence

import jax

from robust_clip._src.errors import DivergenceError, Incompatible, InputError
from robust_clip._src.notes import Note, log_notes
from robust_clip.experiment import crossing, example_tables, loading, sweep_folder, task, train
from robust_clip.experiment.settings import Settings
from robust_clip.experiment.sweep_folder import Precedents
from robust_clip.experiment.trained import Run, load
from robust_clip.experiment.user_code import Supplied
from robust_clip.reports import tuning
from robust_clip.reports.summary import Entry
from robust_clip.runs import formats, ownership, storage
from robust_clip.runs.access import ANYONE, Access
from robust_clip.runs.formats import Flags, Hashes, PlannedRun
from robust_clip.runs.recorder import CHECKPOINT_SECONDS
from robust_clip.runs.run_directory import RunDirectory
from robust_clip.training import cluster

# The checksums of the report that a sweep last wrote.
_LAST_REPORT = ".robust_clip_report.json"
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What a sweep came to.

    Attributes:
      entries: Every run that was asked for and is possible.
      settings: What each was asked for with, by its name.
      held: The finished runs by name, if there is no workdir to hold them.
      skipped: Why any combinations are not possible.
      access: Who may read the data.
      report: The page, if one was written.
    """

    entries: list[Entry]
    settings: dict[str, Settings]
    held: dict[str, Run]
    skipped: list[str]
    access: Access
    report: storage.Folder | None

    def runs(self) -> dict[str, Run]:
        """The finished runs by name, from memory or from the workdir."""
        stored = {
            entry.name: load(entry.directory.path, self.settings[entry.name].user_model)
            for entry in self.entries
            if entry.directory and entry.status == "finished"
        }
        return self.held | stored


def sweep(
    runs: Sequence[Settings],
    workdir: str | os.PathLike[str] | None,
    shard: tuple[int, int] = (0, 1),
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    export_labels: bool = False,
    only_plan: bool = False,
    tune: Sequence[str] | None = None,
) -> Outcome:
    """Checks every run, trains those that are possible and unfinished, and reports.

    Args:
      runs: Those that resolve to the same run are run once.
      workdir: It may hold earlier sweeps; their runs are kept, and reused where they match.
      shard: (i, n) trains every n-th run from the i-th, so that n commands can share the work.
        A shard writes no report.
      checkpoint_seconds: The longest time between checkpoints.
      export_labels: Whether each run's folder also gets labels.csv.
      only_plan: If true, nothing is trained.
      tune: Flags among whose values reports are to choose. The workdir remembers them for these
        runs until another sweep names others, or "none".
    """
    tuned = None if tune is None else crossing.tunable(tune, runs)
    folder = None if workdir is None else storage.as_folder(workdir)
    directory = train.writers_directory(folder)
    preparer = _Preparer(Precedents(*cluster.share(sweep_folder.precedents(directory))))
    checked = _check(runs, preparer)
    is_whole = shard[1] == 1 and not only_plan

    with contextlib.ExitStack() as stack:
        if directory:
            directory = directory.for_data(checked.access)
            if is_whole:  # Shards lock only their own runs.
                directory = stack.enter_context(directory.locked())
        planned = cluster.share(
            sweep_folder.plan(directory, checked.planned, checked.skipped, tuned, preparer.hashes)
        )
        named = dict(zip(planned, checked.settings, strict=True))
        mine = [] if only_plan else list(named.items())[shard[0] :: shard[1]]
        trainer = _Trainer(preparer, folder, checkpoint_seconds, export_labels)
        for number, (name, asked) in enumerate(mine, 1):
            trainer.finish(name, asked, f"[{number}/{len(mine)}] {name}")

        if directory:
            stored = sweep_folder.summarize(directory)
            planned = {name: stored[name] for name in planned}
        entries = [trainer.entry(name, run) for name, run in cluster.share(planned).items()]
        page = None
        if is_whole and directory:
            page = _report(directory)
        if is_whole and page is None and cluster.is_writer():  # A report has said these.
            log_notes(tuning.select(entries).cautions())
    return Outcome(entries, named, trainer.held, checked.skipped, checked.access, page)


class _Preparer:
    """Makes each run's task, in the way that any earlier runs of the workdir were made."""

    def __init__(self, precedents: Precedents) -> None:
        self._precedents = precedents
        self._read = functools.lru_cache(4)(loading.read)

    def __call__(self, asked: Settings) -> task.Task:
        # A run that was planned under other defaults keeps them.
        for implied, identities in self._precedents.implied:
            ready = self._with_its_featuriser(asked.over(implied))
            if sweep_folder.identity_of(_planned(asked, ready)) in identities:
                return ready
        return self._with_its_featuriser(asked)

    def hashes(self, flags: Flags) -> Hashes:
        return self._with_its_featuriser(Settings.of(**flags)).hashes

    def _with_its_featuriser(self, asked: Settings) -> task.Task:
        """All the runs on one file keep the featuriser with which the first of them began."""
        for stored in self._precedents.readings:
            is_same_file = _is_same_file(str(stored["config"]["dataset"]), asked.dataset)
            if is_same_file and (begun := loading.as_begun(asked, stored)):
                return task.prepare(asked, self._read, begun)
        return task.prepare(asked, self._read)


def _is_same_file(stored: str, asked: str) -> bool:
    return os.path.abspath(stored) == os.path.abspath(asked) and not isinstance(asked, Supplied)


def _planned(asked: Settings, ready: task.Task) -> PlannedRun:
    return PlannedRun(
        given=asked.given_to_json(),
        config=ready.settings.to_json(),
        data=ready.hashes,
        tune=[],
        rivals={},
        implied={},
        successors={},
    )


@dataclasses.dataclass(frozen=True)
class _Checked:
    """The distinct runs that are possible, why others are not, and who may read their data."""

    settings: list[Settings]
    planned: list[PlannedRun]
    skipped: list[str]
    access: Access


def _check(runs: Sequence[Settings], prepare: _Preparer) -> _Checked:
    possible: dict[str, tuple[Settings, PlannedRun]] = {}
    reasons: list[str] = []
    on_related_rows: list[Note] = []
    access = ANYONE
    for asked in runs:
        try:
            ready = prepare(asked)
        except Incompatible as error:
            reasons.append(str(error))
            continue
        run = _planned(asked, ready)
        possible.setdefault(sweep_folder.identity_of(run), (asked, run))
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
    settings, planned = zip(*possible.values(), strict=True)
    return _Checked(list(settings), list(planned), skipped, access)


@dataclasses.dataclass
class _Trainer:
    """Trains a sweep's runs one by one, and remembers what no workdir does."""

    prepare: _Preparer
    folder: storage.Folder | None
    checkpoint_seconds: float
    export_labels: bool
    held: dict[str, Run] = dataclasses.field(default_factory=dict)
    failures: dict[str, str] = dataclasses.field(default_factory=dict)

    def finish(self, name: str, asked: Settings, title: str) -> None:
        """Trains the run unless it is finished. If it fails, the sweep goes on."""
        path = self.folder / name if self.folder else None
        directory = train.writers_directory(path)
        if not cluster.share(directory is not None and _is_finished(directory, asked, title)):
            try:
                run = train.train(self.prepare(asked), path, self.checkpoint_seconds, title)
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
            example_tables.export_labels(self.prepare(asked), directory.path)

    def entry(self, name: str, run: PlannedRun) -> Entry:
        entry = Entry.of(name, run, self.folder / name if self.folder else None)
        return dataclasses.replace(entry, run=self.held.get(name), reason=self.failures.get(name))


def _is_finished(directory: RunDirectory, asked: Settings, title: str) -> bool:
    """Whether the run has its result. If so, this warns of anything else that is amiss."""
    try:
        result = directory.result()
    except InputError:  # Training it again reports the damage as its failure.
        return False
    if result is None:
        return False
    directory.check_code(asked.code)
    if lost := directory.damage(result["steps"]):
        advice = "Delete its result.json to have that made again"
        _log.warning("Warning: %s has its result, but %s. %s.", title, lost, advice)
    return True


def _report(directory: RunDirectory) -> storage.Folder | None:
    """The page on every run in the workdir, or None if it cannot be written.

    It replaces only what a sweep wrote. Any other report may have a user's names, or edits.
    """
    try:
        from robust_clip.reports import report  # noqa: PLC0415 - slow to import.

        last = directory.read(_LAST_REPORT) or {}
        for name, checksum in ownership.checksums(directory.path, report.FILES).items():
            if last.get(name) != checksum:
                raise InputError(f"{name} is not a sweep's own, so it is left as it is.")
        page = report.report(directory.path)[0]
        written = ownership.checksums(directory.path, report.FILES)
        directory.write(_LAST_REPORT, formats.versioned(written))
        return page
    except Exception as error:  # Whatever it is, hours of training must still give their table.
        _log.warning(
            "Warning: the runs are saved, but their report was not written. %s\nTo write it, run "
            "`robust-clip report` on this workdir.",
            error,
        )
        return None
