"""Gathers runs into rows of mean and standard error over seeds."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol, Self

import numpy as np

from robust_clip import targets
from robust_clip._src.errors import InputError
from robust_clip._src.fields import as_text
from robust_clip.models.pretrained.fine_tuned import PREFIX
from robust_clip.runs import migrations, storage
from robust_clip.runs.formats import Flags, Hashes, PlannedRun, Result, Value
from robust_clip.runs.run_directory import RunDirectory
from robust_clip.training.loop import Metrics

# These make the problem. Every other setting is a part of the method that is tried on it.
DATA_FLAGS = (
    *("dataset", "data", "test_data", "validation_data", "positive", "negative", "imbalance"),
    *("first_rows", "train_size", "test_size", "validation_fraction", "group", "objective"),
    "target",
)
NOISE_FLAGS = (
    *("label", "votes", "clean_label", "noise", "noise_rate", "noisy_labels", "labels"),
    *("pi", "pi_prime"),
)
# These follow from the method, so they get a column only where they alone tell runs apart.
_SHOWN_IF_NEEDED = ("calibrate", "unlabelled")

_WEIGHTS = {
    "": "",
    "ema_": ", EMA",
    "selected_": ", validation-selected",
    "selected_ema_": ", EMA, validation-selected",
}
METRICS = {
    f"{prefix}test_{target.metric}": target.heading + remark
    for prefix, remark in _WEIGHTS.items()
    for target in (*targets.OBJECTIVES.values(), *targets.TARGETS.values())
}


class Tuned(str):
    """Stands for the value of a flag that each seed chose for itself.

    Attributes:
      among: The names from which it chose, if other runs chose from others. Otherwise empty.
    """

    among: tuple[str, ...]

    def __new__(cls, among: Sequence[str] = ()) -> Self:
        mark = super().__new__(cls, f"best of {', '.join(among)}" if among else "tuned")
        mark.among = tuple(among)
        return mark


Status = Literal["finished", "failed", "unfinished", "not started"]


class State(NamedTuple):
    """What a run has come to. It has a result if it finished, and a reason if it failed."""

    status: Status
    result: Result
    reason: str = ""


class HeldRun(Protocol):
    """A finished run that is in memory."""

    @property
    def result(self) -> Result: ...
    @property
    def history(self) -> Sequence[Metrics]: ...


@dataclasses.dataclass(frozen=True)
class Entry:
    """One run: its resolved settings, the flags that asked for it, and what it has come to.

    Attributes:
      directory: Where it is stored. A run held in memory has `run` or a `reason` for failing.
      tune: The flags among whose values a report is to choose.
      rivals: For each of those, the values that were asked for together with this run's.
      retired: The flags for which it has a value that is no longer offered.
      last_epochs: Over how many final epochs `result` averages the test metrics.
    """

    name: str
    config: Flags
    given: Flags
    data: Hashes
    directory: RunDirectory | None
    run: HeldRun | None = None
    reason: str | None = None
    tune: Sequence[str] = ()
    rivals: Mapping[str, Sequence[Value]] = dataclasses.field(default_factory=dict)
    retired: Sequence[str] = ()
    last_epochs: int = 1

    @staticmethod
    def of(name: str, run: PlannedRun, folder: storage.Folder | None) -> "Entry":
        return Entry(
            name,
            run["config"],
            run["given"],
            run["data"],
            RunDirectory(folder) if folder else None,
            tune=run["tune"],
            rivals=run["rivals"],
            retired=list(run["successors"]),
        )

    @property
    def seed(self) -> int:
        return int(str(self.config["seed"]))

    @property
    def metric(self) -> str:
        """The measure that it was trained for, such as "accuracy"."""
        return targets.of_settings(self.config).metric

    @functools.cached_property
    def outcome(self) -> State:
        if self.run:
            return State("finished", self.run.result)
        try:
            if self.directory and (result := self.directory.result()):
                return State("finished", result)
            if self.reason:
                return State("failed", {}, self.reason)
            if self.directory is None or self.directory.description() is None:
                return State("not started", {})
            reason = self.directory.failure()
            return State("failed", {}, reason) if reason else State("unfinished", {})
        except InputError as error:
            return State("failed", {}, str(error))

    @functools.cached_property
    def history(self) -> Sequence[Metrics]:
        if self.run:
            return self.run.history
        try:
            return self.directory.history() if self.directory else []
        except InputError:
            return []

    @property
    def status(self) -> Status:
        return self.outcome.status

    @functools.cached_property
    def result(self) -> Result:
        result = self.outcome.result
        if self.last_epochs == 1:
            return result
        # The validation-selected metrics are those of one epoch, and stay so.
        averaged: Metrics = {}
        for name in METRICS:
            if name in result and not name.startswith("selected_"):
                found = (line.get(name) for line in self.last_evaluations())
                values = [value for value in found if value is not None]
                averaged[name] = float(np.mean(values)) if values else None
        return result | averaged

    def last_evaluations(self) -> list[Metrics]:
        """Those of the final `last_epochs` epochs at which the test set was scored."""
        return [record for record in self.history[-self.last_epochs :] if "test_accuracy" in record]


@dataclasses.dataclass(frozen=True)
class Group:
    """Runs that differ only in their seed, on the same data."""

    settings: Flags
    entries: list[Entry]

    def by_seed(self, metric: str) -> dict[int, float]:
        found = ((entry.seed, entry.result.get(metric)) for entry in self.entries)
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
    runs = migrations.with_sources(_runs(folder))
    return [Entry.of(path or folder.name, run, folder / path) for path, run in runs.items()]


def _runs(folder: storage.Folder) -> dict[str, PlannedRun]:
    """Each run by its path from this folder, which is empty for the folder's own."""
    stored = RunDirectory(folder).description()
    if stored is None:
        return {
            f"{below.name}/{path}".rstrip("/"): run
            for below in folders_below(folder)
            for path, run in _runs(below).items()
        }
    if stored["command"] == "sweep":
        return stored["runs"]
    if stored["command"] != "train":
        return {}
    run = PlannedRun(
        given=stored["config"],
        config=stored["config"],
        data=stored["data"],
        tune=[],
        rivals={},
        implied=stored["implied"],
        successors=stored["successors"],
    )
    return {"": run}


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
    shown |= {name for e in entries for name in e.tune if isinstance(e.config.get(name), Tuned)}
    flags = dict.fromkeys(name for entry in entries for name in entry.config)
    return [name for name in flags if name in shown] or ["dataset", "loss", "clip"]


def _distinct(records: Iterable[Flags], *names: str) -> int:
    return len({str([record.get(name) for name in names]) for record in records})


def groups(entries: Sequence[Entry]) -> list[Group]:
    """Each seed counts once in a group. Of two runs that share one, the first to be finished."""
    names = columns(entries)
    rows = [{name: entry.config.get(name) for name in names} for entry in entries]
    for column, hashes in _contents(entries).items():
        rows = [row | {column: found} for row, found in zip(rows, hashes, strict=True)]
    found: dict[str, dict[int, Entry]] = {}
    for row, entry in zip(rows, entries, strict=True):
        seeds = found.setdefault(str(row), {})
        if entry.seed not in seeds or seeds[entry.seed].status != "finished":
            seeds[entry.seed] = entry
    # Column by column, in the order in which each value was first asked for.
    orders = {name: list(dict.fromkeys(str(row[name]) for row in rows)) for name in rows[0]}
    distinct = sorted(
        {str(row): row for row in rows}.values(),
        key=lambda row: [orders[name].index(str(value)) for name, value in row.items()],
    )
    return [Group(row, list(found[str(row)].values())) for row in distinct]


def _contents(entries: Sequence[Entry]) -> dict[str, list[str]]:
    """Columns `data` and `labels` of hashes, where files of one name had different contents."""
    of_data = ("dataset", "test_data", "validation_data", "label", "votes", "clean_label")
    candidates = {
        "data": (of_data, [entry.data["source"]["examples"][:8] for entry in entries]),
        "labels": (
            (*of_data, "noisy_labels", "noise", "checked"),
            [entry.data["source"]["noisy_labels"][:8] for entry in entries],
        ),
    }
    added = {}
    for column, (flags, hashes) in candidates.items():
        named = [str([*map(entry.config.get, flags), _reading(entry)]) for entry in entries]
        if len(set(zip(named, hashes, strict=True))) > len(set(named)):
            added[column] = hashes
    return added


def _reading(entry: Entry) -> list[object]:
    """The settings under which one file becomes other features, and so has another hash."""
    model = entry.config["model"] if is_fine_tuned(entry) else None
    flags = ("encoder", "prefix", "max_length", "image_size", "group", "weight", "text")
    return [model, *map(entry.config.get, flags)]


def is_fine_tuned(entry: Entry) -> bool:
    return str(entry.config.get("model")).startswith(PREFIX)


def metrics_shown(entries: Sequence[Entry]) -> list[str]:
    """Balanced accuracy is shown where it was optimised or there are two classes."""
    present = {name for entry in entries for name in entry.result}
    balanced = "test_auc" in present or any(e.metric == "balanced_accuracy" for e in entries)
    shown = [name for name in METRICS if name in present and (balanced or "balanced" not in name)]
    return shown or ["test_accuracy"]


def mean_and_error(values: Sequence[float]) -> tuple[float, float]:
    """The mean and its standard error; NaN where there are too few values to say."""
    mean = float(np.mean(values)) if len(values) else math.nan
    if len(values) < 2:
        return mean, math.nan
    return mean, float(np.std(values, ddof=1) / math.sqrt(len(values)))


def as_percent(mean: float, error: float) -> str:
    """As in "80.36 ± 6.10". In every table, what follows ± is one standard error."""
    if math.isnan(mean):
        return "-"
    return f"{100 * mean:.2f}" + ("" if math.isnan(error) else f" ± {100 * error:.2f}")


def setting_text(value: object) -> str:
    return "-" if value is None else as_text(value)


def other_differences(rows: Sequence[Group]) -> list[Flags]:
    """For each row, the settings that differ between rows only as their defaults do."""
    firsts = [row.entries[0] for row in rows]
    names = [name for name in varied(firsts) if name not in rows[0].settings]
    return [{name: entry.config.get(name) for name in names} for entry in firsts]


def as_columns(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
