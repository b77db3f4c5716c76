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
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from robust_clip._src.errors import DivergenceError, Incompatible, InputError, suggestion
from robust_clip._src.settings import Kind, Setting, as_text
from robust_clip.experiment import config, example_tables, sweep_folder, task, train
from robust_clip.experiment.config import Config
from robust_clip.experiment.own import Own
from robust_clip.experiment.trained import Run
from robust_clip.reports import comparison, summary, tuning
from robust_clip.runs import storage, version3
from robust_clip.runs.access import ANYONE, Access
from robust_clip.runs.recorder import CHECKPOINT_SECONDS
from robust_clip.runs.run_directory import Record, RunDirectory, identity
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
    """Every run that was asked for, why any combination was skipped, and who may read the data."""

    entries: list[summary.Entry]
    configs: list[Config]
    skipped: list[str]
    access: Access


def cross(given: Mapping[str, Any]) -> list[Config]:
    r"""Every combination of lists, or of comma-separated text. `\,` is a comma within a value.

    The seed changes slowest, so that a sweep cut short has one run of every setting.
    """
    names = sorted(given, key=lambda name: name != "seed")
    choices = [_values(name, given[name]) for name in names]
    if not 0 < (count := math.prod(map(len, choices))) <= MAX_RUNS:
        raise InputError(f"These flags cross into {count:,} runs; the limit is {MAX_RUNS:,}.")
    return [Config(**dict(zip(names, row, strict=True))) for row in itertools.product(*choices)]


def sweep(
    configs: Sequence[Config],
    workdir: str | os.PathLike[str] | None,
    shard: tuple[int, int] = (0, 1),
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    export_labels: bool = False,
    only_plan: bool = False,
    tune: str | Sequence[str] | None = None,
) -> Outcome:
    """Checks every configuration, and trains those that are possible and unfinished.

    Args:
      configs: Those that resolve to the same run are run once.
      workdir: It may hold earlier sweeps; their runs are kept, and reused where they match.
      shard: (i, n) trains every n-th run from the i-th, so that n commands can share the work.
      checkpoint_seconds: The longest time between checkpoints.
      export_labels: Whether each run's folder also gets labels.csv.
      only_plan: If true, nothing is trained.
      tune: Flags among whose values reports are to choose. The workdir remembers them for these
        runs until another sweep names others, or "none".
    """
    marks = {} if tune is None else {"tune": tunable(tune, configs)}
    directory = None if workdir is None else RunDirectory(storage.as_folder(workdir))
    writes, loader = directory if cluster.is_writer() else None, functools.lru_cache(4)(task.read)
    begun = cluster.share(sweep_folder.begun(writes))
    stored = (writes and writes.description()) or {}
    earlier = set(cluster.share(sweep_folder.of_an_earlier_release(stored)))
    if earlier:
        _log.info(version3.KEEPS_ITS_SPLIT)

    def prepare_as_given(given: Config) -> task.Task:
        # All the runs on one file keep the encoding with which the first of them began.
        same = (s for s in begun if _is_same_file(s["config"]["dataset"], given.dataset))
        return task.prepare(
            given, loader, next(filter(None, (task.as_begun(given, s) for s in same)), None)
        )

    def prepare(given: Config) -> task.Task:
        """A run that an earlier release planned keeps the split that it had then."""
        if earlier:
            ready = prepare_as_given(Config(**version3.IMPLIED | dict(given)))
            if sweep_folder.apart_from_its_rule(_record(given, ready)) in earlier:
                return ready
        return prepare_as_given(given)

    possible, records, skipped, access = _check(configs, prepare)
    writes = writes and RunDirectory(writes.path, access)
    records = [record | marks for record in records]
    with contextlib.ExitStack() as stack:
        if writes and not only_plan and shard[1] == 1:  # Shards lock only their own runs.
            stack.enter_context(storage.locked(writes.path))
        planned = cluster.share(sweep_folder.plan(writes, records, skipped, prepare))
        entries = [summary.Entry.of(name, record, directory) for name, record in planned]
        mine = [] if only_plan else list(zip(entries, possible, strict=True))[shard[0] :: shard[1]]
        held: dict[str, Run] = {}
        failed = {}
        for number, (entry, given) in enumerate(mine, 1):
            title, path = (
                f"[{number}/{len(mine)}] {entry.name}",
                entry.directory.path if entry.directory else None,
            )
            if not cluster.share(cluster.is_writer() and entry.status == "finished"):
                try:
                    run = train.train(prepare(given), path, checkpoint_seconds, title)
                    held |= {} if path else {entry.name: run}
                except Exception as error:
                    # Other processes would wait for ever at a step that this one has left.
                    if jax.process_count() > 1 and not isinstance(error, DivergenceError):
                        raise
                    _log.warning("%s failed: %s", title, error)
                    failed[entry.name] = str(error)
            elif writes and entry.directory:
                entry.directory.check_code(given.code)
                if damage := entry.directory.damage():
                    advice = "Delete its result.json to have that made again"
                    _log.warning("Warning: %s has its result, but %s. %s.", title, damage, advice)
            if export_labels and writes and path:
                example_tables.export_labels(prepare(given), path)
        if writes:
            sweep_folder.summarize(writes)
    # Made again, so that they read their status afresh.
    entries = [summary.Entry.of(name, record, directory) for name, record in planned]
    entries = [
        dataclasses.replace(e, run=held.get(e.name), reason=failed.get(e.name)) for e in entries
    ]
    if cluster.is_writer() and shard[1] == 1 and not only_plan:
        for warning in (*tuning.select(entries).warnings, *comparison.unequal_help(entries)):
            _log.warning("Warning: %s", warning)
    return Outcome(entries, possible, skipped, access)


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


def _is_same_file(stored: str, given: str) -> bool:
    return os.path.abspath(stored) == os.path.abspath(given) and not isinstance(given, Own)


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


def _record(given: Config, ready: task.Task) -> Record:
    """What a sweep stores of one run."""
    return {
        "given": given.to_json(),
        "config": ready.settings.to_json(),
        "data": {"source": ready.source, "fingerprint": ready.fingerprint},
    }


def _check(
    configs: Sequence[Config], prepare: Callable[[Config], task.Task]
) -> tuple[list[Config], list[Record], list[str], Access]:
    """The distinct runs that are possible, their records, why others are not, and who may read."""
    found: dict[str, tuple[Config, Record]] = {}
    skipped: dict[str, None] = {}
    kept_together: dict[str, None] = {}
    access = ANYONE
    for given in configs:
        try:
            ready = prepare(given)
        except Incompatible as error:
            skipped[str(error)] = None
            continue
        record, access = _record(given, ready), access | ready.access
        found.setdefault(identity(record), (given, record))
        if ready.related:
            kept_together[ready.related.note] = None
    if not found:
        raise Incompatible(" ".join(skipped))
    for note in dict.fromkeys(ready.notes) | kept_together:
        _log.info(note)
    for reason in skipped if cluster.is_writer() else ():
        _log.warning("Skipped: %s", reason)
    possible, records = zip(*found.values(), strict=True)
    return list(possible), list(records), list(skipped), access
