"""The figures of a report on runs."""

import collections
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator

from robust_clip._src.fields import as_text
from robust_clip.reports import naming, summary
from robust_clip.reports.summary import DATA_FLAGS, NOISE_FLAGS, TUNED, Entry, Group
from robust_clip.targets import TARGETS

_MOST_LINES = 24
_MOST_PANELS = 16
_CURVES = {
    "train_accuracy_corrupted": (
        "Memorisation of corrupted labels",
        "The share of corrupted training examples for which the model repeats the wrong label. "
        "Lower is better.",
        "Wrong labels learnt (%)",
    ),
    "clipped_fraction": (
        "Share clipped",
        "The share of examples clipped in each epoch; for global clipping, the share of steps.",
        "Clipped (%)",
    ),
    "tau": (
        "The tau in force",
        "What --tau=auto had chosen at the end of each epoch. At 1 it is the most robust, and far "
        "above the number of classes it clips nothing.",
        "tau",
    ),
    "train_loss": (
        "Training loss",
        "The loss before clipping. It rises when a model confidently rejects wrong labels.",
        "Loss",
    ),
}


def figures(runs: Sequence[Entry], names: Mapping[str, str]) -> Iterator[tuple[str, str, Figure]]:
    """A heading, a caption and a figure for each plot that has something to show."""
    groups = summary.groups(runs)
    objectives = {run.config["objective"] for run in runs}
    metric = "test_" + TARGETS[objectives.pop() if len(objectives) == 1 else "accuracy"].metric
    name = summary.METRICS[metric]
    if "noise_rate" in groups[0].settings and any(group.values(metric) for group in groups):
        figure, note = _draw(groups, names, _against_noise, metric, f"{name} (%)", "noise_rate")
        yield f"{name} against noise rate", f"Bars are one standard error.{note}", figure
    learning = "Learning curves", f"{name} on the test set after each epoch.", f"{name} (%)"
    averaged = "Learning curves of the averaged weights", *learning[1:]
    curves = {metric: learning, f"ema_{metric}": averaged, **_CURVES}
    for key, (heading, caption, label) in curves.items():
        if any(record.get(key) for run in runs for record in run.history):
            figure, note = _draw(groups, names, _over_epochs, key, label)
            yield heading, f"{caption} Bands are one standard error over seeds.{note}", figure


def _has_curve(group: Group, key: str) -> bool:
    return any(record.get(key) is not None for run in group.entries for record in run.history)


def _draw(
    groups: list[Group],
    names: Mapping[str, str],
    line: Callable[[Axes, list[Group], str, dict[str, Any]], Any],
    key: str,
    label: str,
    along: str | None = None,
) -> tuple[Figure, str]:
    """A panel for each problem, and in it a line for each method."""
    cells: dict[str, dict[str, list[Group]]] = collections.defaultdict(dict)
    methods: list[str] = []
    for group in groups:
        # Each model has panels of its own, unless the seeds chose theirs.
        own_panel = () if group.settings.get("model") == TUNED else ("model",)
        panel = ", ".join(
            f"{flag}={as_text(value)[-24:]}"
            for flag, value in group.settings.items()
            if flag in (*DATA_FLAGS, *NOISE_FLAGS, *own_panel) and flag != along
            if value is not None
        )
        method = names.get(naming.method(group), naming.method(group, leave_out=own_panel))
        # A method with nothing to draw keeps its place, so that colours agree between figures.
        if method not in methods:
            methods.append(method)
        if along or _has_curve(group, key):
            cells[panel].setdefault(method, []).append(group)
    cut = len(cells) > _MOST_PANELS or len(methods) > _MOST_LINES
    panels, methods = list(cells)[:_MOST_PANELS], methods[:_MOST_LINES]
    columns = 2 if len(panels) > 1 else 1
    rows = math.ceil(len(panels) / columns)
    abreast = 2 if max(map(len, methods)) < 55 else 1
    figure = Figure(figsize=(9.5, 2.9 * rows + 0.6 + 0.22 * len(methods) / abreast))
    handles = {}
    for place, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, place, title=panel, ylabel=label)
        for index, method in enumerate(methods):
            if method in cells[panel]:
                look = {"color": f"C{index % 8}", "linestyle": ("-", "--", ":")[index // 8]}
                handles[method] = line(axes, cells[panel][method], key, look)
    if any(handles):
        figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=abreast)
    note = f" Only the first {_MOST_PANELS} panels and {_MOST_LINES} lines are drawn."
    return figure, note if cut else ""


def _against_noise(axes: Axes, groups: list[Group], metric: str, look: dict[str, Any]) -> Any:
    groups = sorted(groups, key=lambda group: group.settings["noise_rate"])
    mean, error = 100 * np.array([summary.mean_and_error(g.values(metric)) for g in groups]).T
    axes.set_xlabel("Noise rate")
    rates = [group.settings["noise_rate"] for group in groups]
    return axes.errorbar(rates, mean, np.nan_to_num(error), marker="o", capsize=3, **look)


def _over_epochs(axes: Axes, groups: list[Group], key: str, look: dict[str, Any]) -> Any:
    (group,), values = groups, collections.defaultdict(list)
    scales: dict[str, Any] = {"train_loss": float, "tau": math.log}
    scale = scales.get(key, lambda share: 100 * share)
    # A part-run seed would put a kink in the mean, so such runs are drawn only if they are all.
    for run in [run for run in group.entries if run.status == "finished"] or group.entries:
        for record in run.history:
            if record.get(key) is not None:
                values[record["epoch"]].append(scale(record[key]))
    epochs = sorted(values)
    mean, error = np.array([summary.mean_and_error(values[e]) for e in epochs]).reshape(-1, 2).T
    low, high = mean - error, mean + error
    if key == "tau":  # It spans decades, so seeds are averaged in its logarithm.
        low, mean, high = np.exp([low, mean, high])
        axes.set_yscale("log")
        # The default labels are written as maths, which the pages' style does not parse.
        axes.yaxis.set(major_formatter=LogFormatter(), minor_formatter=LogFormatter())
    axes.fill_between(epochs, low, high, color=look["color"], alpha=0.2, lw=0)
    axes.set_xlabel("Epoch")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return axes.plot(epochs, mean, marker="o" if len(epochs) < 4 else None, **look)[0]
