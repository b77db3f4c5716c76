"""Table 2 of Menon et al. on all 50,000 images of CIFAR-10 or CIFAR-100, with fastnet.

It adds the automatic tau and the adaptive method. Every row has the same recipe: fastnet's own for
CIFAR-10, and for CIFAR-100 the one that cifar100_recipe.py chooses on clean training images.
"""

import dataclasses
from typing import Annotated, Any

from cifar_table import METHODS, paper_figures
from fastnet_runs import FastnetFlags, start
from long_runs import LongRuns
from matplotlib.figure import Figure
from script import Experiment

from robust_clip._src.fields import Count, Flag, one_of
from robust_clip.cli import runtime
from robust_clip.reports import pages

_SHARED = {method: flags for method, flags in METHODS.items() if method != "ELR"}
ROWS: dict[str, dict[str, dict[str, Any]]] = {
    "cifar10": _SHARED,
    # With 100 classes the paper's tau is 10. Mizrahi et al. find 50 far better.
    "cifar100": _SHARED
    | {"PHuber-CE": {"clip": "cl", "tau": 10}, "PHuber-CE, tau 50": {"clip": "cl", "tau": 50}},
}
RECIPES: dict[str, dict[str, Any]] = {"cifar10": {}, "cifar100": {"width": 96, "epochs": 14}}
# Those that say most come first.
RATES = ("0.4", "0", "0.6")
MEASURES = ("test_accuracy", "train_accuracy_corrupted", "disputed_fraction")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(FastnetFlags):
    images: Annotated[str, one_of(*ROWS), Flag("Which half of the table.")] = "cifar10"
    seeds: Annotated[Count, Flag("How many. One of every cell comes first.")] = 1


def main(arguments: list[str]) -> None:
    experiment = Experiment(__file__, __doc__, Flags, arguments)
    flags, name = experiment.flags, f"full_{experiment.flags.images}"
    base = start(experiment).replace(dataset=flags.dataset or flags.images)
    methods = ROWS[flags.images]
    rates = RATES[:1] if experiment.quick else RATES
    if experiment.quick:
        methods = {method: methods[method] for method in ("PHuber-CE", "auto")}
    else:
        base = base.replace(first_rows=None, eval_every=5, **RECIPES[flags.images])
    cells = {
        (method, rate): [
            base.replace(**changes, noise_rate=rate, seed=seed) for seed in range(flags.seeds)
        ]
        for rate in rates
        for method, changes in methods.items()
    }
    runs = LongRuns(experiment, name, MEASURES)
    runs.finish([cell[seed] for seed in range(flags.seeds) for cell in cells.values()])

    paper = paper_figures(experiment, flags.images)
    rows = [
        {"method": method, "noise": rate}
        | runs.percent(cell, "test_accuracy")
        | {
            "wrong_labels_fitted": runs.mean(cell, "train_accuracy_corrupted"),
            "disputed": runs.mean(cell, "disputed_fraction"),
            "paper": paper.get((method, rate)),
        }
        for (method, rate), cell in cells.items()
    ]
    experiment.save_table(name, rows)
    with pages.style():
        experiment.save_figure(name, draw(rows, flags.images.replace("cifar", "CIFAR-")))


def draw(rows: list[dict[str, Any]], images: str) -> Figure:
    """A panel for each rate of noise, with a line for each method."""
    rates = sorted({row["noise"] for row in rows})
    figure = Figure(figsize=(10, 4))
    figure.suptitle(f"Table 2 on all 50,000 images of {images}")
    panels = figure.subplots(1, len(rates), sharex=True, sharey=True, squeeze=False)[0]
    for axes, rate in zip(panels, rates, strict=True):
        column = [row for row in rows if row["noise"] == rate]
        places = range(len(column))
        axes.plot([row["ours"] for row in column], places, "o", label="Ours: fastnet")
        axes.plot([row["paper"] for row in column], places, "x", label="The paper: ResNet-50")
        axes.set_yticks(places, [row["method"] for row in column])
        axes.set(title=f"{float(rate):.0%} wrong labels", xlabel="Test accuracy (%)")
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


if __name__ == "__main__":
    runtime.run(main)
