"""A sweep's own files: which subfolder holds which run, and the summary of them all."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable

from robust_clip._src.errors import InputError
from robust_clip._src.settings import as_text
from robust_clip.experiment import earlier_rules
from robust_clip.experiment.config import Config
from robust_clip.experiment.task import READING, Task
from robust_clip.reports import summary, tuning
from robust_clip.runs import storage
from robust_clip.runs.run_directory import Record, RunDirectory, identity, sources
from robust_clip.training.clips import EARLIER_RULES


def plan(
    directory: RunDirectory | None,
    records: list[Record],
    skipped: list[str],
    prepare: Callable[[Config], Task],
) -> list[tuple[str, Record]]:
    """Gives each run a name: the one it has from an earlier command, or a new one."""
    if directory is None:
        return _name(records, {})
    with storage.locked(directory.path, ".plan.lock", wait=600):
        earlier = directory.existing("sweep") or {}
        stored: dict[str, Record] = earlier.get("runs", {})
        names = {identity(record): name for name, record in stored.items()}
        named = _name([_as_begun(record, stored, names, directory) for record in records], stored)
        for record in stored.values():
            _find_source(record, prepare)
        skipped = list(dict.fromkeys(earlier.get("skipped", []) + skipped))
        directory.describe({"command": "sweep", "runs": stored, "skipped": skipped})
        directory.restrict("sweep")
    return named


def begun(directory: RunDirectory | None) -> list[Record]:
    """For each way in which the sweep has read a file, the description of a run that did so."""
    found: dict[str, Record] = {}
    for name, record in ((directory and directory.description()) or {}).get("runs", {}).items():
        key = str([record["config"].get(flag) for flag in ("dataset", "group", *READING)])
        with contextlib.suppress(InputError):  # A damaged run is named when its turn comes.
            if (
                directory
                and key not in found
                and (stored := RunDirectory(directory.path / name).description())
            ):
                found[key] = stored
    return list(found.values())


def of_an_earlier_release(stored: Record) -> list[str]:
    """The planned runs whose commands implied other flags than today's do."""
    return [apart_from_its_rule(run) for run in stored.get("runs", {}).values() if "implied" in run]


def apart_from_its_rule(record: Record) -> str:
    """A run's identity, whichever rule for tau it goes on with."""
    return identity(record | {"config": record["config"] | {"tau_rule": None}})


def summarize(directory: RunDirectory) -> None:
    with storage.locked(directory.path, ".plan.lock", wait=600):
        entries = summary.read(directory.path)
        directory.write_history([{"run": e.name, "status": e.status, **e.result} for e in entries])
        shown = summary.metrics_shown(entries)
        rows = [
            {"settings": group.settings, "runs": [entry.name for entry in group.entries]}
            | group.statistics(shown)
            for group in summary.groups(entries)
        ]
        finished = sum(entry.status == "finished" for entry in entries)
        result: Record = {"runs": len(entries), "finished": finished, "groups": rows}
        if any(entry.tune for entry in entries):
            selection = tuning.select(entries)
            result["tuned"] = [e.name for e in selection.entries if e.status == "finished"]
            result["warnings"] = selection.warnings
        directory.finish(result)


def _as_begun(
    record: Record, stored: dict[str, Record], names: dict[str, str], directory: RunDirectory
) -> Record:
    """A run that began under an earlier rule for tau stands, unless today's is asked for by name.

    `names` has the name of each stored run, by its identity.
    """
    if identity(record) in names:
        return record
    for rule in EARLIER_RULES:
        as_then = record | {"config": record["config"] | {"tau_rule": rule}}
        name = names.get(identity(as_then))
        if name is None or not earlier_rules.replaces(record["config"], as_then["config"]):
            continue
        if not (directory.path / name / "config.json").exists():  # It was only planned.
            stored[name] |= record
            del names[identity(as_then)]
            return record
        if "tau_rule" not in record["given"]:
            return as_then
    return record


def _name(records: list[Record], stored: dict[str, Record]) -> list[tuple[str, Record]]:
    """Adds the new runs to `stored`."""
    known = {identity(record): name for name, record in stored.items()}
    by_settings = {_settings(record): name for name, record in stored.items()}
    varied = summary.axes([summary.Entry.of("", r, None) for r in (*stored.values(), *records)])
    named = []
    for record in records:
        if name := known.get(identity(record)):
            stored[name] |= {key: record[key] for key in ("data", "tune") if key in record}
        elif name := by_settings.get(_settings(record)):
            raise InputError(
                f"The contents of {sources(record['config'])} have changed since {name} was "
                "planned. Use another --workdir."
            )
        else:
            name = _folder_name(record["config"], [*varied, "seed"], stored)
            stored[name] = record
        named.append((name, record))
    return named


def _settings(record: Record) -> str:
    return str(sorted((k, v) for k, v in record["config"].items() if v is not None))


def _find_source(record: Record, prepare: Callable[[Config], Task]) -> None:
    """Format version 1 did not say which runs share their data. If it is unchanged, this does."""
    if "source" not in record["data"]:
        with contextlib.suppress(InputError):
            ready = prepare(Config(**record["given"]))
            if ready.fingerprint == record["data"]["fingerprint"]:
                record["data"]["source"] = ready.source


def _folder_name(settings: Record, names: list[str], taken: dict[str, Record]) -> str:
    parts = [
        f"{name}=" + re.sub(r"[^\w.+-]", "_", os.path.basename(as_text(settings[name])), flags=re.A)
        for name in names
        if settings[name] is not None
    ]
    stem, used = ",".join(parts)[:200], {name.lower() for name in taken}
    candidates = (stem if n == 1 else f"{stem}~{n}" for n in itertools.count(1))
    return next(name for name in candidates if name.lower() not in used)
