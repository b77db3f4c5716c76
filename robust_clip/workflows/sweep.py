"""Runs many configurations, each once, in subfolders of one workdir."""

import contextlib
import dataclasses
import functools
import itertools
import json
import logging
import math
import os
import re
from collections.abc import Sequence

import jax

from robust_clip._errors import DivergenceError, InputError
from robust_clip.runs import storage
from robust_clip.runs.run_directory import Record, RunDirectory, identity, sources
from robust_clip.training import cluster, feed, loop
from robust_clip.workflows import label_export as labels
from robust_clip.workflows import summary, task
from robust_clip.workflows.config import KINDS, Config, as_text

MAX_RUNS = 10_000
_PATHS = ("dataset", "noise", "noisy_labels")
_log = logging.getLogger(__name__)


def cross(flags: dict[str, str]) -> list[Config]:
    r"""Every combination of comma-separated values. `\,` is a comma within a value.

    The seed changes slowest, so that a sweep cut short has one run of every setting.
    """
    names = sorted(flags, key=lambda name: name != "seed")
    choices = []
    for name in names:
        whole = name == "data_dir" or (name in _PATHS and os.path.exists(flags[name]))
        parts = [flags[name]] if whole else re.split(r"(?<!\\),", flags[name])
        choices.append([KINDS[name].read(name, part.replace("\\,", ",")) for part in parts])
    if (count := math.prod(map(len, choices))) > MAX_RUNS:
        raise InputError(f"These flags cross into {count:,} runs; the limit is {MAX_RUNS:,}.")
    return [Config(**dict(zip(names, row, strict=True))) for row in itertools.product(*choices)]


def sweep(
    configs: Sequence[Config],
    workdir: str | os.PathLike[str],
    shard: tuple[int, int] = (0, 1),
    checkpoint_seconds: float = loop.CHECKPOINT_SECONDS,
    train: bool = True,
    export_labels: bool = False,
) -> list[summary.Run]:
    """Checks every configuration, trains those unfinished, and returns them all.

    Args:
      configs: Those that resolve to the same run are run once.
      workdir: It may hold earlier sweeps; their runs are kept, and reused where they match.
      shard: (i, n) trains every n-th run from the i-th, so that n commands can share the work.
      checkpoint_seconds: The longest time between checkpoints.
      train: If false, only plans and reads.
      export_labels: Whether each run's folder also gets labels.csv.
    """
    directory = RunDirectory(storage.as_folder(workdir))
    prepare = functools.partial(task.prepare, loader=functools.lru_cache(4)(task.read))
    entries: dict[str, tuple[Config, Record]] = {}
    for config in configs:
        ready = prepare(config)
        feed.Plan.of(ready)
        entry = {
            "given": {k: v for k, v in config.to_json().items() if v is not None},
            "config": ready.config.to_json(),
            "data": {"fingerprint": ready.fingerprint},
        }
        entries.setdefault(identity(entry), (config, entry))
    for note in ready.notes:
        _log.info(note)

    with contextlib.ExitStack() as stack:
        names = []
        if cluster.is_writer():
            if train and shard[1] == 1:  # Shards work side by side, and lock only their runs.
                stack.enter_context(storage.locked(directory.path))
            names = _plan(directory, [entry for _, entry in entries.values()])
        planned = list(zip(cluster.share(names), entries.values(), strict=True))
        runs = [
            summary.Run(name, entry["config"], entry["given"], RunDirectory(directory.path / name))
            for name, (_, entry) in planned
        ]
        mine = list(zip(runs, entries.values(), strict=True))[shard[0] :: shard[1]] if train else []
        for number, (run, (config, _)) in enumerate(mine, 1):
            if not cluster.share(cluster.is_writer() and run.status == "finished"):
                title = f"[{number}/{len(mine)}] {run.name}"
                _train(prepare(config), run.directory, checkpoint_seconds, title)
            if export_labels and cluster.is_writer():
                labels.export(prepare(config), run.directory.path)
        if cluster.is_writer():
            _write_summary(directory)
    return [dataclasses.replace(run) for run in runs]  # Copies, which read their status afresh.


def _train(
    ready: task.Task, directory: RunDirectory, checkpoint_seconds: float, title: str
) -> None:
    try:
        loop.train(ready, directory.path, checkpoint_seconds, title)
    except Exception as error:
        # Other processes would wait for ever at a step that this one has left.
        if jax.process_count() > 1 and not isinstance(error, DivergenceError):
            raise
        _log.warning("%s failed: %s", title, error)


def _plan(directory: RunDirectory, entries: list[Record]) -> list[str]:
    """Gives each run a folder: the one it has from an earlier command, or a new one."""
    with storage.locked(directory.path, ".plan.lock", wait=600):
        stored: dict[str, Record] = (directory.existing("sweep") or {}).get("runs", {})
        known = {identity(entry): name for name, entry in stored.items()}
        by_settings = {json.dumps(entry["config"]): name for name, entry in stored.items()}
        everything = [*stored.values(), *entries]
        varied = summary.axes(
            [summary.Run("", entry["config"], entry["given"], directory) for entry in everything]
        )
        for entry in entries:
            if identity(entry) in known:
                continue
            if name := by_settings.get(json.dumps(entry["config"])):
                raise InputError(
                    f"The contents of {sources(entry['config'])} have changed since "
                    f"{directory.path / name} was planned. Use another --workdir."
                )
            name = _folder_name(entry["config"], [*varied, "seed"], stored)
            stored[name], known[identity(entry)] = entry, name
        directory.describe("sweep", runs=stored)
    return [known[identity(entry)] for entry in entries]


def _folder_name(config: Record, names: list[str], taken: dict[str, Record]) -> str:
    parts = [
        f"{name}=" + re.sub(r"[^\w.+-]", "_", os.path.basename(as_text(config[name])), flags=re.A)
        for name in names
        if config[name] is not None
    ]
    stem, used = ",".join(parts)[:200], {name.lower() for name in taken}
    candidates = (stem if n == 1 else f"{stem}~{n}" for n in itertools.count(1))
    return next(name for name in candidates if name.lower() not in used)


def _write_summary(directory: RunDirectory) -> None:
    with storage.locked(directory.path, ".plan.lock", wait=600):
        runs = summary.read_runs(directory.path)
        directory.write_history(
            [{"run": run.name, "status": run.status, **run.result} for run in runs]
        )
        shown = summary.metrics_shown(runs)
        rows = [
            {"settings": group.settings, "runs": [run.name for run in group.runs]}
            | {
                f"{metric}_{name}": value
                for metric in shown
                for name, value in zip(
                    ("mean", "stderr"), summary.mean_and_error(group.values(metric)), strict=True
                )
            }
            for group in summary.groups(runs)
        ]
        finished = sum(run.status == "finished" for run in runs)
        directory.finish({"runs": len(runs), "finished": finished, "groups": rows})
