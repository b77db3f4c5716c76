"""The CNN experiments of Charoenphakdee et al.: even against odd, and airplane against horse.

By default it runs one trial of every loss, objective and (pi, pi') at full size. The poster shows
these results only as plots, so there are no published numbers to set beside ours.
"""

import dataclasses
import itertools
from typing import Annotated, Any

from matplotlib.figure import Figure
from script import Experiment, SweepFlags, matching, percent

from robust_clip._src.fields import Count, Flag, Text
from robust_clip.cli import runtime
from robust_clip.reports import pages, summary
from robust_clip.targets import OBJECTIVES

LOSSES = ("barrier_hinge", "unhinged", "sigmoid", "ce", "hinge", "squared", "savage")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(SweepFlags):
    priors: Annotated[Text, Flag("Pairs of pi:pi'.")] = "1:0,0.8:0.3,0.7:0.4,0.65:0.45"
    objective: Annotated[Text, Flag("Objectives to cross.")] = "ber,auc"
    seed: Annotated[Text, Flag("Seeds to cross.")] = "0"
    train_size: Annotated[
        Count | None, Flag("Shortens the runs: examples in the two sets together.")
    ] = None
    airplane_horse: Annotated[
        Text | None, Flag("An npz of just those two classes, in place of CIFAR-10.")
    ] = None


def main(arguments: list[str]) -> None:
    experiment = Experiment(__file__, __doc__, Flags, arguments)
    flags = experiment.flags
    cifar = {"dataset": "cifar10", "positive": "airplane", "negative": "horse"}
    tasks = {
        "even against odd": {"dataset": "mnist", "positive": "even", "train_size": "30000"},
        "airplane against horse": {"train_size": "9080"}
        | ({"dataset": flags.airplane_horse} if flags.airplane_horse else cifar),
    }
    common = {"model": "cnn", "loss": ",".join(LOSSES), "eval_every": "5"}
    common |= {"objective": flags.objective, "seed": flags.seed}
    common |= {"train_size": str(flags.train_size)} if flags.train_size else {}
    if experiment.quick:
        common |= {"loss": "sigmoid", "epochs": "1", "train_size": "16", "test_size": "8"}
    priors = [pair.partition(":")[::2] for pair in flags.priors.split(",")]
    configs = [
        config
        for task, (pi, pi_prime) in itertools.product(tasks.values(), priors)
        for config in experiment.configs(**task | common, pi=pi, pi_prime=pi_prime)
    ]
    runs, rows, panels = experiment.sweep("poster_cnn", configs), [], {}
    for (name, task), (pi, pi_prime), objective in itertools.product(
        tasks.items(), priors, flags.objective.split(",")
    ):
        problem = {"pi": float(pi), "pi_prime": float(pi_prime), "objective": objective}
        mine, metric = (
            matching(runs, dataset=task["dataset"], **problem),
            f"test_{OBJECTIVES[objective].metric}",
        )
        panels[f"{name}, ({pi}, {pi_prime})", metric] = mine
        for loss in common["loss"].split(","):
            sizes = {key: mine[0].config[key] for key in ("train_size", "epochs")}
            cell = percent(matching(mine, loss=loss), metric)
            rows.append({"task": name, **problem, **sizes, "loss": loss, **cell})
    experiment.save_table("poster_cnn", rows)
    with pages.style():
        experiment.save_figure("poster_cnn", draw(panels))


def draw(panels: dict[tuple[str, str], list[summary.Entry]]) -> Figure:
    figure = Figure(figsize=(10, 0.7 + 1.7 * len(panels)))
    lines: dict[str, Any] = {}
    grid = figure.subplots(len(panels) // 2, 2, squeeze=False).T.flat
    for axes, ((title, metric), runs) in zip(grid, panels.items(), strict=True):
        for index, loss in enumerate(LOSSES):
            finished = [run for run in matching(runs, loss=loss) if run.status == "finished"]
            curves = [[record for record in run.history if metric in record] for run in finished]
            if curves:
                means = [
                    sum(r[metric] for r in at) * 100 / len(at) for at in zip(*curves, strict=True)
                ]
                epochs, look = (
                    [record["epoch"] for record in curves[0]],
                    ".-" if index < 3 else ".--",
                )
                label = "logistic" if loss == "ce" else loss
                (lines[label],) = axes.plot(epochs, means, look, color=f"C{index}")
        axes.set(title=title, xlabel="Epoch", ylabel=f"{summary.METRICS[metric]} (%)")
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=7)
    return figure


if __name__ == "__main__":
    runtime.run(main)
