"""The figures of a report on runs."""

import collections
import math
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple, TypedDict

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator

from robust_clip._src.fields import as_text
from robust_clip.reports import naming, summary
from robust_clip.reports.naming import Names
from robust_clip.reports.summary import Group, Tuned

_MOST_LINES = 24
_MOST_PANELS = 16
# Eight colours in each of these make the most lines.
_DASHES: tuple[Literal["-", "--", ":"], ...] = ("-", "--", ":")


class Plot(NamedTuple):
    heading: str
    caption: str
    figure: Figure


class _Curve(NamedTuple):
    """How one metric is shown over the epochs."""

    heading: str
    caption: str
    label: str


class _Look(TypedDict):
    color: str
    linestyle: Literal["-", "--", ":"]


# Draws one method's line in a panel, and returns what the legend shows for it.
_Line = Callable[[Axes, list[Group], str, _Look], Artist]

_CURVES = {
    "train_accuracy_corrupted": _Curve(
        "Memorisation of corrupted labels",
        "The share of corrupted training examples for which the model repeats the wrong label. "
        "Lower is better.",
        "Wrong labels learnt (%)",
    ),
    "clipped_fraction": _Curve(
        "Share clipped",
        "The share of examples clipped in each epoch; for global clipping, the share of steps.",
        "Clipped (%)",
    ),
    "tau": _Curve(
        "The tau in force",
        "What --tau=auto had chosen at the end of each epoch. At 1 it is the most robust, and far "
        "above the number of classes it clips nothing.",
        "tau",
    ),
    "train_loss": _Curve(
        "Training loss",
        "The loss before clipping. It rises when a model confidently rejects wrong labels.",
        "Loss",
    ),
}


def plots(groups: Sequence[Group], names: Names) -> Iterator[Plot]:
    """Each plot that has something to show."""
    runs = [run for group in groups for run in group.entries]
    measures = {run.metric for run in runs}
    metric = "test_" + (measures.pop() if len(measures) == 1 else "accuracy")
    name = summary.METRICS[metric]
    methods = list(dict.fromkeys(naming.method(group, names) for group in groups))
    if "noise_rate" in groups[0].settings and any(group.values(metric) for group in groups):
        panels = _panels(groups, names, naming.noise_at_any_rate)
        figure, note = _draw(panels, methods, _against_noise, metric, f"{name} (%)")
        yield Plot(f"{name} against noise rate", f"Bars are ± one standard error.{note}", figure)
    learning = _Curve("Learning curves", f"{name} on the test set after each epoch.", f"{name} (%)")
    averaged = learning._replace(heading="Learning curves of the averaged weights")
    for key, curve in {metric: learning, f"ema_{metric}": averaged, **_CURVES}.items():
        if any(line.get(key) for run in runs for line in run.history):
            drawn = [group for group in groups if _has_curve(group, key)]
            panels = _panels(drawn, names, lambda group: naming.noise(group, names))
            figure, note = _draw(panels, methods, _over_epochs, key, curve.label)
            caption = f"{curve.caption} Bands are ± one standard error over seeds.{note}"
            yield Plot(curve.heading, caption, figure)


def _has_curve(group: Group, key: str) -> bool:
    return any(line.get(key) is not None for run in group.entries for line in run.history)


def _panels(
    groups: Sequence[Group], names: Names, noise: Callable[[Group], str]
) -> dict[str, dict[str, list[Group]]]:
    """The groups by the title of their panel, and then by their method."""
    panels: dict[str, dict[str, list[Group]]] = collections.defaultdict(dict)
    for group in groups:
        # Each model has panels of its own, unless the seeds chose theirs.
        model = group.settings.get("model")
        own_model = "" if model is None or isinstance(model, Tuned) else as_text(model)
        title = "; ".join(filter(None, (naming.data(group), own_model, noise(group))))
        panels[title].setdefault(naming.method(group, names), []).append(group)
    return panels


def _draw(
    panels: dict[str, dict[str, list[Group]]], methods: list[str], line: _Line, key: str, label: str
) -> tuple[Figure, str]:
    """The figure, and a note if not everything fits in it.

    `methods` has those with nothing to draw too, so that colours agree between figures.
    """
    is_cut = len(panels) > _MOST_PANELS or len(methods) > _MOST_LINES
    titles, methods = list(panels)[:_MOST_PANELS], methods[:_MOST_LINES]
    columns = 2 if len(titles) > 1 else 1
    rows = math.ceil(len(titles) / columns)
    abreast = 2 if max(map(len, methods)) < 55 else 1
    figure = Figure(figsize=(9.5, 2.9 * rows + 0.6 + 0.22 * len(methods) / abreast))
    handles = {}
    for place, title in enumerate(titles, 1):
        wrapped = textwrap.fill(title, 90 // columns)
        axes = figure.add_subplot(rows, columns, place, title=wrapped, ylabel=label)
        for index, method in enumerate(methods):
            if method in panels[title]:
                look = _Look(color=f"C{index % 8}", linestyle=_DASHES[index // 8])
                handles[method] = line(axes, panels[title][method], key, look)
    if handles:
        figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=abreast)
    note = f" Only the first {_MOST_PANELS} panels and {_MOST_LINES} lines are drawn."
    return figure, note if is_cut else ""


def _against_noise(axes: Axes, groups: list[Group], metric: str, look: _Look) -> Artist:
    groups = sorted(groups, key=naming.noise_rate)
    mean, error = 100 * np.array([summary.mean_and_error(g.values(metric)) for g in groups]).T
    axes.set_xlabel("Noise rate (%)")
    rates = [100 * naming.noise_rate(group) for group in groups]
    return axes.errorbar(rates, mean, np.nan_to_num(error), marker="o", capsize=3, **look).lines[0]


def _over_epochs(axes: Axes, groups: list[Group], key: str, look: _Look) -> Artist:
    (group,), values = groups, collections.defaultdict(list)
    scales: dict[str, Callable[[float], float]] = {"train_loss": float, "tau": math.log}
    scale = scales.get(key, lambda share: 100 * share)
    # A part-run seed would put a kink in the mean, so such runs are drawn only if they are all.
    for run in [run for run in group.entries if run.status == "finished"] or group.entries:
        for line in run.history:
            epoch, value = line["epoch"], line.get(key)
            if epoch is not None and value is not None:
                values[epoch].append(scale(value))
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
