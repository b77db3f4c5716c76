"""The figure of checked_rows.py: accuracy against the number of checks, for each data set."""

import math

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from robust_clip.reports import pages

OURS, REPLACED = "Learning from the checks", "Replacing the labels"
WITHOUT, TRUE = "Best without checks", "True labels"
_TITLES = {
    "agnews": "AG News",
    "music": "Music",
    "yoruba": "Yoruba",
    "cifar10n worst": "CIFAR-10N worst",
}


def draw_figure(table: pd.DataFrame) -> Figure:
    names = list(dict.fromkeys(table.dataset))
    figure = Figure(figsize=(9, 3.3 * math.ceil(len(names) / 2) + 0.7), layout="constrained")
    for place, name in enumerate(names):
        axes = figure.add_subplot(math.ceil(len(names) / 2), 2, place + 1)
        own = table[(table.dataset == name) & (table.way == "random")].sort_values(
            "checks", kind="stable"
        )
        low, high = (own[own.method == method].accuracy.item() for method in (WITHOUT, TRUE))
        axes.axhline(high, color="black", linestyle="--", linewidth=1, label=TRUE)
        axes.axhline(low, color="black", linestyle=":", linewidth=1, label=WITHOUT)
        curves = own[own.checks > 0].groupby("method", sort=False)
        for (method, curve), colour, marker in zip(curves, pages.COLOURS, "os^vDx", strict=False):
            axes.errorbar(
                curve.checks,
                curve.accuracy,
                curve.error,
                color=colour,
                marker=marker,
                markersize=4,
                label=method,
                linewidth=2.5 if method == OURS else 1.2,
                zorder=3 if method == OURS else 2,
            )
        counts = sorted(set(own.checks) - {0})
        # A rival that is far behind leaves the frame, so that the others can be told apart.
        axes.set(
            title=_TITLES.get(name, name),
            xscale="log",
            xlabel="Checked rows",
            ylabel="Test accuracy (%)",
        )
        axes.set_ylim(low - abs(high - low) * 0.6 - 0.5, high + abs(high - low) * 0.15 + 0.1)
        axes.set_xticks(counts, [f"{count:,}" for count in counts])
        axes.xaxis.set_minor_locator(NullLocator())
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
    )
    return figure
