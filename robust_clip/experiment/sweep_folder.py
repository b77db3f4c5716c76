"""A sweep's own files: which subfolder holds which run, and the summary of them all."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from robust_clip._src.errors import InputError
from robust_clip._src.fields import as_text
from robust_clip._src.notes import log_notes
from robust_clip.experiment.loading import READING
from robust_clip.reports import summary, tuning
from robust_clip.runs import locks, migrations
from robust_clip.runs.formats import Flags, Hashes, PlannedRun, Result, TrainDescription, Value
from robust_clip.runs.run_directory import RunDirectory, identity, sources

# Shards take turns at the sweep's own files, and each turn is short.
_WAIT_SECONDS = 600
_LONGEST_NAME = 200


class Precedents(NamedTuple):
    """What new runs must know of those that a workdir already has.

    Attributes:
      readings: For each way in which a file has been read, the description of a run that did so.
      implied: Flags that were the defaults when some runs were planned, and those runs' identities.
    """

    readings: list[TrainDescription]
    implied: list[tuple[Flags, list[str]]]


def precedents(directory: RunDirectory | None) -> Precedents:
    stored = directory.existing("sweep") if directory else None
    if directory is None or stored is None:
        return Precedents([], [])
    log_notes(stored["remarks"])
    readings: dict[str, TrainDescription] = {}
    implied: dict[str, tuple[Flags, list[str]]] = {}
    for name, run in stored["runs"].items():
        reading = str([run["config"].get(flag) for flag in ("dataset", "group", *READING)])
        if reading not in readings:
            with contextlib.suppress(InputError):  # A damaged run is named when its turn comes.
                if description := directory.below(name).existing("train"):
                    readings[reading] = description
        if run["implied"]:
            _, identities = implied.setdefault(str(run["implied"]), (run["implied"], []))
            identities.append(_identity_today(run))
    return Precedents(list(readings.values()), list(implied.values()))


def plan(
    directory: RunDirectory | None,
    runs: Sequence[PlannedRun],
    skipped: Sequence[str],
    tune: Sequence[str] | None,
    hashes_now: Callable[[Flags], Hashes],
) -> dict[str, PlannedRun]:
    """The runs by name. One that the workdir has already keeps its name, and its record.

    If `tune` is None, each run stays tuned by the flags that it was. `hashes_now` reads the data
    that some flags name.
    """
    if directory is None:
        return _add(runs, {}, tune)
    with directory.locked(locks.PLAN_LOCK, _WAIT_SECONDS) as held:
        stored = held.existing("sweep")
        every_run, reasons = (stored["runs"], stored["skipped"]) if stored else ({}, [])
        named = _add(runs, every_run, tune)
        migrations.find_sources(every_run.values(), hashes_now)
        reasons = list(dict.fromkeys([*reasons, *skipped]))
        held.describe({"command": "sweep", "runs": every_run, "skipped": reasons})
        held.restrict("sweep")
    return named


def summarize(directory: RunDirectory) -> dict[str, PlannedRun]:
    """Writes the sweep's metrics.jsonl and result.json, and returns its runs as they now stand."""
    with directory.locked(locks.PLAN_LOCK, _WAIT_SECONDS) as held:
        entries = summary.read(held.path)
        held.write_history({"run": e.name, "status": e.status, **e.result} for e in entries)
        held.finish(_result(entries))
        stored = held.existing("sweep")
    return stored["runs"] if stored else {}


def identity_of(run: PlannedRun) -> str:
    return identity(run["config"], run["data"]["fingerprint"])


def _identity_today(run: PlannedRun) -> str:
    """That of what today's command asks for in place of this run."""
    return identity(run["config"] | run["successors"], run["data"]["fingerprint"])


def _add(
    runs: Sequence[PlannedRun], stored: dict[str, PlannedRun], tune: Sequence[str] | None
) -> dict[str, PlannedRun]:
    """Adds to `stored` the runs that are new, and returns the record of each run by its name."""
    same = {identity_of(run): name for name, run in stored.items()}
    succeeded = {_identity_today(run): name for name, run in stored.items() if run["successors"]}
    by_settings = {_settings(run): name for name, run in stored.items()}
    axes = summary.axes([summary.Entry.of("", run, None) for run in (*stored.values(), *runs)])
    rivals = {flag: _values(runs, flag) for flag in tune or ()}
    named = {}
    for run in runs:
        name = same.get(identity_of(run)) or _standing_in(run, succeeded, stored)
        if name is None:
            if other := by_settings.get(_settings(run)):
                raise InputError(
                    f"The contents of {sources(run['config'])} have changed since {other} was "
                    "planned. Use another --workdir."
                )
            name = _folder_name(run["config"], [*axes, "seed"], stored)
        record = named[name] = stored.setdefault(name, run)
        record["data"] = run["data"]
        if tune is not None:
            record["tune"], record["rivals"] = list(tune), rivals
    return named


def _standing_in(
    run: PlannedRun, succeeded: Mapping[str, str], stored: Mapping[str, PlannedRun]
) -> str | None:
    """A run under a retired setting serves, unless today's value is asked for by name."""
    name = succeeded.get(identity_of(run))
    if name is None or any(flag in run["given"] for flag in stored[name]["successors"]):
        return None
    return name


def _values(runs: Sequence[PlannedRun], flag: str) -> list[Value]:
    found = (run["config"].get(flag) for run in runs)
    return list({str(value): value for value in found}.values())


def _settings(run: PlannedRun) -> str:
    return str(sorted((k, v) for k, v in run["config"].items() if v is not None))


def _folder_name(config: Flags, flags: Sequence[str], taken: Collection[str]) -> str:
    """As in `clip=cl,seed=0`. It is new even on a disk that ignores case."""
    values = {flag: as_text(config[flag]) for flag in flags if config.get(flag) is not None}
    parts = [
        f"{flag}=" + re.sub(r"[^\w.+-]", "_", os.path.basename(value), flags=re.ASCII)
        for flag, value in values.items()
    ]
    stem, used = ",".join(parts)[:_LONGEST_NAME], {name.lower() for name in taken}
    candidates = (stem if n == 1 else f"{stem}~{n}" for n in itertools.count(1))
    return next(name for name in candidates if name.lower() not in used)


def _result(entries: Sequence[summary.Entry]) -> Result:
    shown = summary.metrics_shown(entries)
    groups = [
        {
            "settings": group.settings,
            "runs": [entry.name for entry in group.entries],
            **group.statistics(shown),
        }
        for group in summary.groups(entries)
    ]
    finished = sum(entry.status == "finished" for entry in entries)
    result: Result = {"runs": len(entries), "finished": finished, "groups": groups}
    if any(entry.tune for entry in entries):
        selection = tuning.select(entries)
        result["tuned"] = [entry.name for entry in selection.entries if entry.status == "finished"]
        result["warnings"] = selection.warnings
    return result
