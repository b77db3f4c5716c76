"""Gathers runs into rows of mean and standard error over seeds."""

import contextlib
import dataclasses
import functools
import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from robust_clip._src.errors import InputError
from robust_clip._src.settings import as_text
from robust_clip.models.pretrained.fine_tuned import PREFIX
from robust_clip.runs import storage
from robust_clip.runs.run_directory import Record, RunDirectory
from robust_clip.training.clips import EARLIER_RULES

# These make the problem. Every other setting is a part of the method that is tried on it.
DATA_FLAGS = (
    *("dataset", "data", "positive", "negative", "imbalance", "first_rows"),
    *("train_size", "test_size", "validation_fraction", "group", "objective"),
)
NOISE_FLAGS = (
    *("label", "clean_label", "noise", "noise_rate", "noisy_labels", "labels"),
    *("pi", "pi_prime"),
)
# Stands for the value of a flag that each seed chose for itself.
TUNED = "tuned"

# These follow from the method, so they get a column only where they alone tell runs apart.
_SHOWN_IF_NEEDED = ("calibrate",)

_MEASURES = {"accuracy": "Accuracy", "balanced_accuracy": "Balanced accuracy", "auc": "AUC"}
# With the files, these fix a run's fingerprint.
_DRAWN_BY = (
    "seed",
    "noise_rate",
    "pi",
    "pi_prime",
    "positive",
    "negative",
    "first_rows",
    "train_size",
    "imbalance",
    "group",
    "init_from",
    "transition",
)
_WEIGHTS = {
    "": "",
    "ema_": ", EMA",
    "selected_": ", validation-selected",
    "selected_ema_": ", EMA, validation-selected",
}
METRICS = {
    f"{prefix}test_{measure}": heading + remark
    for prefix, remark in _WEIGHTS.items()
    for measure, heading in _MEASURES.items()
}


@dataclasses.dataclass(frozen=True)
class Entry:
    """One run: its resolved settings, the flags that asked for it, and what it has come to.

    Attributes:
      data: Its `fingerprint`, and unless format version 1 stored it, its `source`.
      directory: Where it is stored. A run held in memory has `run` or a `reason` for failing.
      tune: The flags among whose values a report is to choose.
      last_epochs: Over how many final epochs `result` averages the test metrics.
    """

    name: str
    config: Record
    given: Record
    data: Record
    directory: RunDirectory | None
    run: Any = None
    reason: str | None = None
    tune: tuple[str, ...] = ()
    last_epochs: int = 1

    @staticmethod
    def of(name: str, record: Record, sweep: RunDirectory | None) -> "Entry":
        directory = sweep and RunDirectory(sweep.path / name)
        tune, config = tuple(record.get("tune", ())), record["config"]
        if directory and config.get("tau_rule") in EARLIER_RULES:
            with contextlib.suppress(InputError):  # `outcome` reports a damaged run.
                # The run itself knows whether it has gone on under today's rule.
                own = directory.description() or record
                config = config | {"tau_rule": own["config"]["tau_rule"]}
        return Entry(name, config, record["given"], record["data"], directory, tune=tune)

    @functools.cached_property
    def outcome(self) -> tuple[str, Record, str]:
        """The status (finished, failed, unfinished or not started), result and any reason."""
        stored = self.directory
        try:
            if result := self.run.result if self.run else stored and stored.result():
                return "finished", result, ""
            if reason := self.reason or (stored and stored.failure()):
                return "failed", {}, reason
            return "unfinished" if stored and stored.description() else "not started", {}, ""
        except InputError as error:
            return "failed", {}, str(error)

    @functools.cached_property
    def history(self) -> list[Record]:
        try:
            return (
                self.run.history if self.run else self.directory.history() if self.directory else []
            )
        except InputError:
            return []

    @property
    def status(self) -> str:
        return self.outcome[0]

    @functools.cached_property
    def result(self) -> Record:
        result = self.outcome[1]
        if self.last_epochs == 1:
            return result
        # The validation-selected metrics are those of one epoch, and stay so.
        averaged: Record = {}
        for name in METRICS:
            if name in result and not name.startswith("selected_"):
                values = [r[name] for r in self.last_evaluations() if r.get(name) is not None]
                averaged[name] = float(np.mean(values)) if values else None
        return result | averaged

    def last_evaluations(self) -> list[Record]:
        """Those of the final `last_epochs` epochs at which the test set was scored."""
        return [record for record in self.history[-self.last_epochs :] if "test_accuracy" in record]


@dataclasses.dataclass(frozen=True)
class Group:
    """Runs that differ only in their seed, on the same data."""

    settings: Record
    entries: list[Entry]

    def by_seed(self, metric: str) -> dict[int, float]:
        found = ((entry.config["seed"], entry.result.get(metric)) for entry in self.entries)
        return {seed: value for seed, value in found if value is not None}

    def values(self, metric: str) -> list[float]:
        return [e.result[metric] for e in self.entries if e.result.get(metric) is not None]

    def cell(self, metric: str) -> str:
        return as_percent(*mean_and_error(self.values(metric)))

    def statistics(self, metrics: Iterable[str]) -> dict[str, float]:
        return {
            f"{metric}_{name}": value
            for metric in metrics
            for name, value in zip(
                ("mean", "stderr"), mean_and_error(self.values(metric)), strict=True
            )
        }

    def count(self) -> str:
        statuses = [entry.status for entry in self.entries]
        others = sorted(set(statuses) - {"finished"})
        notes = ", ".join(f"{statuses.count(status)} {status}" for status in others)
        return f"{statuses.count('finished')}" + (f" ({notes})" if notes else "")


def read(folder: storage.Folder) -> list[Entry]:
    """The run in a folder, those of a sweep, or those of any runs and sweeps just below it."""
    directory = RunDirectory(folder)
    stored = directory.description()
    if stored is None:
        return [
            dataclasses.replace(
                e, name=path.name if e.directory == RunDirectory(path) else f"{path.name}/{e.name}"
            )
            for path in folders_below(folder)
            for e in read(path)
        ]
    if stored.get("command") == "train":
        return [Entry(folder.name, stored["config"], stored["config"], stored["data"], directory)]
    return [Entry.of(name, record, directory) for name, record in stored.get("runs", {}).items()]


def folders_below(folder: storage.Folder) -> list[storage.Folder]:
    return (
        [p for p in sorted(folder.iterdir()) if (p / "config.json").exists()]
        if folder.is_dir()
        else []
    )


def varied(entries: Sequence[Entry]) -> list[str]:
    """Every setting that differs between these runs, the seed aside."""
    configs = [entry.config for entry in entries]
    flags = dict.fromkeys(name for config in configs for name in config)
    return [n for n in flags if n not in ("seed", "data_dir") and _distinct(configs, n) > 1]


def axes(entries: Sequence[Entry]) -> list[str]:
    """Enough flags to tell these runs apart, the seed aside."""
    configs, differing = [entry.config for entry in entries], varied(entries)
    # Settings that merely follow from another, as a recipe follows from a model, are left out.
    shown = [n for n in differing if n == "tau" or _distinct((e.given for e in entries), n) > 1]
    shown = [name for name in shown if name not in _SHOWN_IF_NEEDED]
    for name in differing:
        if _distinct(configs, *shown, name) > _distinct(configs, *shown):
            shown.append(name)
    return [name for name in differing if name in shown]


def columns(entries: Sequence[Entry]) -> list[str]:
    """The axes, any flag that was given but reached only some runs, and any that was tuned."""
    given = {name for entry in entries for name, value in entry.given.items() if value is not None}
    shown = {*axes(entries), *given.intersection(varied(entries)).difference(_SHOWN_IF_NEEDED)}
    shown |= {name for entry in entries for name in entry.tune if entry.config[name] == TUNED}
    flags = dict.fromkeys(name for entry in entries for name in entry.config)
    return [name for name in flags if name in shown] or ["dataset", "loss", "clip"]


def _distinct(records: Iterable[Record], *names: str) -> int:
    return len({str([record.get(name) for name in names]) for record in records})


def groups(entries: Sequence[Entry]) -> list[Group]:
    """Each seed counts once in a group. Of two runs that share one, the first to be finished."""
    names = columns(entries)
    rows = [{name: entry.config.get(name) for name in names} for entry in entries]
    for column, versions in _versions(entries).items():
        rows = [row | {column: version} for row, version in zip(rows, versions, strict=True)]
    found: dict[str, dict[int, Entry]] = {}
    for row, entry in zip(rows, entries, strict=True):
        seeds = found.setdefault(str(row), {})
        if entry.config["seed"] not in seeds or seeds[entry.config["seed"]].status != "finished":
            seeds[entry.config["seed"]] = entry
    # Column by column, in the order in which each value was first asked for.
    orders = {name: list(dict.fromkeys(str(row[name]) for row in rows)) for name in rows[0]}
    distinct = sorted(
        {str(row): row for row in rows}.values(),
        key=lambda row: [orders[name].index(str(value)) for name, value in row.items()],
    )
    return [Group(row, list(found[str(row)].values())) for row in distinct]


def _versions(entries: Sequence[Entry]) -> dict[str, list[str]]:
    """Columns `data` and `labels`, if files of one name had different contents."""
    draws = ("dataset", "label", "clean_label", "noisy_labels", "noise")
    known = {e.data["fingerprint"]: e.data["source"] for e in entries if "source" in e.data}

    def source(entry: Entry) -> Record:
        if found := entry.data.get("source") or known.get(entry.data["fingerprint"]):
            return found
        # Format version 1 hashed the data only together with a seed's labels. So its runs are
        # pooled within a sweep, and across folders unless they show that their data differs.
        origin = entry.name.partition("/")[0] if conflict else ""
        return {"examples": hashlib.sha256(origin.encode()).hexdigest(), "noisy_labels": ""}

    seen: dict[str, set[str]] = {}
    for entry in entries:
        key = str([entry.config.get(name) for name in (*draws, *_DRAWN_BY)])
        seen.setdefault(key, set()).add(entry.data["fingerprint"])
    conflict, added = any(len(found) > 1 for found in seen.values()), {}
    sources = [source(entry) for entry in entries]
    for column, part, flags in (("data", "examples", draws[:3]), ("labels", "noisy_labels", draws)):
        named = [str([*map(entry.config.get, flags), _reading(entry)]) for entry in entries]
        hashes = [found[part][:8] for found in sources]
        if len(set(zip(named, hashes, strict=True))) > len(set(named)):
            added[column] = hashes
    return added


def _reading(entry: Entry) -> list[object]:
    """The settings under which one file becomes other features, and so has another hash."""
    model = entry.config["model"] if is_fine_tuned(entry) else None
    flags = ("encoder", "prefix", "max_length", "image_size", "group")
    return [model, *map(entry.config.get, flags)]


def is_fine_tuned(entry: Entry) -> bool:
    return str(entry.config.get("model")).startswith(PREFIX)


def metrics_shown(entries: Sequence[Entry]) -> list[str]:
    """Balanced accuracy is shown where it was optimised or there are two classes."""
    present = {name for entry in entries for name in entry.result}
    balanced = "test_auc" in present or any(e.config["objective"] == "ber" for e in entries)
    shown = [name for name in METRICS if name in present and (balanced or "balanced" not in name)]
    return shown or ["test_accuracy"]


def mean_and_error(values: Sequence[float]) -> tuple[float, float]:
    """The mean and its standard error; NaN where there are too few values to say."""
    mean = float(np.mean(values)) if len(values) else math.nan
    if len(values) < 2:
        return mean, math.nan
    return mean, float(np.std(values, ddof=1) / math.sqrt(len(values)))


def as_percent(mean: float, error: float) -> str:
    if math.isnan(mean):
        return "-"
    return f"{100 * mean:.2f}" + ("" if math.isnan(error) else f" ± {100 * error:.2f}")


def setting_text(value: Any) -> str:
    return "-" if value is None else as_text(value)


def table(entries: Sequence[Entry]) -> list[list[str]]:
    """A header, then a row for each group."""
    rows, shown = groups(entries), metrics_shown(entries)
    header = [*rows[0].settings, *(f"{METRICS[name]} (%)" for name in shown), "Runs"]
    return [header] + [
        [*map(setting_text, row.settings.values()), *map(row.cell, shown), row.count()]
        for row in rows
    ]


def other_differences(rows: Sequence[Group]) -> list[Record]:
    """For each row, the settings that differ between rows only as their defaults do."""
    firsts = [row.entries[0] for row in rows]
    names = [name for name in varied(firsts) if name not in rows[0].settings]
    return [{name: entry.config.get(name) for name in names} for entry in firsts]


def as_columns(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
