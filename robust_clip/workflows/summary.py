"""Reads run directories, and nothing else, into rows of mean and standard error over seeds."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from robust_clip._errors import InputError
from robust_clip.runs import storage
from robust_clip.runs.run_directory import Record, RunDirectory
from robust_clip.workflows.config import KINDS, as_text

_MEASURES = {"accuracy": "Accuracy", "balanced_accuracy": "Balanced accuracy", "auc": "AUC"}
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
class Run:
    """One run: its resolved settings, the flags that asked for it, and what it has written."""

    name: str
    config: Record
    given: Record
    directory: RunDirectory

    @functools.cached_property
    def outcome(self) -> tuple[str, Record, str]:
        """The status (finished, failed, unfinished or not started), result and any reason."""
        try:
            if result := self.directory.result():
                return "finished", result, ""
            if reason := self.directory.failure():
                return "failed", {}, reason
            return "unfinished" if self.directory.description() else "not started", {}, ""
        except InputError as error:
            return "failed", {}, str(error)

    @functools.cached_property
    def history(self) -> list[Record]:
        try:
            return self.directory.history()
        except InputError:
            return []

    @property
    def status(self) -> str:
        return self.outcome[0]

    @property
    def result(self) -> Record:
        return self.outcome[1]


@dataclasses.dataclass(frozen=True)
class Group:
    """The runs that differ only in their seed."""

    settings: Record
    runs: list[Run]

    def values(self, metric: str) -> list[float]:
        return [run.result[metric] for run in self.runs if run.result.get(metric) is not None]

    def cell(self, metric: str) -> str:
        return as_percent(*mean_and_error(self.values(metric)))

    def count(self) -> str:
        statuses = [run.status for run in self.runs]
        others = sorted(set(statuses) - {"finished"})
        notes = ", ".join(f"{statuses.count(status)} {status}" for status in others)
        return f"{statuses.count('finished')}" + (f" ({notes})" if notes else "")


def read_runs(folder: storage.Folder) -> list[Run]:
    """The run in a folder, those of a sweep, or those of any runs and sweeps just below it."""
    directory = RunDirectory(folder)
    stored = directory.description()
    if stored is None:
        below = sorted(folder.iterdir()) if folder.is_dir() else []
        return [
            dataclasses.replace(run, name=path.name + f"/{run.name}" * (run.directory.path != path))
            for path in below
            if (path / "config.json").exists()
            for run in read_runs(path)
        ]
    if stored.get("command") == "train":
        return [Run(folder.name, stored["config"], stored["config"], directory)]
    return [
        Run(name, entry["config"], entry["given"], RunDirectory(folder / name))
        for name, entry in stored.get("runs", {}).items()
    ]


def axes(runs: Sequence[Run]) -> list[str]:
    """The flags that tell these runs apart, the seed aside."""

    def varies(records: Iterable[Record], name: str) -> bool:
        return len({str(record.get(name)) for record in records}) > 1

    # Settings that merely follow from another, as a recipe follows from a model, are left out.
    return [
        name
        for name in KINDS
        if name not in ("seed", "data_dir")
        and varies((run.config for run in runs), name)
        and (name == "tau" or varies((run.given for run in runs), name))
    ]


def groups(runs: Sequence[Run]) -> list[Group]:
    names = axes(runs) or ["dataset", "loss", "clip"]
    found: dict[str, Group] = {}
    for run in runs:
        settings = {name: run.config.get(name) for name in names}
        found.setdefault(str(settings), Group(settings, [])).runs.append(run)
    # Column by column, in the order in which each value was first asked for.
    orders = {
        name: list(dict.fromkeys(str(run.config.get(name)) for run in runs)) for name in names
    }
    return sorted(
        found.values(), key=lambda g: [orders[k].index(str(v)) for k, v in g.settings.items()]
    )


def metrics_shown(runs: Sequence[Run]) -> list[str]:
    """Balanced accuracy is shown where it was optimised or there are two classes."""
    present = {name for run in runs for name in run.result}
    balanced = "test_auc" in present or any(run.config["objective"] == "ber" for run in runs)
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


def table(runs: Sequence[Run]) -> list[list[str]]:
    """A header, then a row for each group."""
    rows, shown = groups(runs), metrics_shown(runs)
    header = [*rows[0].settings, *(f"{METRICS[name]} (%)" for name in shown), "Runs"]
    return [header] + [
        [*map(setting_text, row.settings.values()), *map(row.cell, shown), row.count()]
        for row in rows
    ]


def as_columns(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
