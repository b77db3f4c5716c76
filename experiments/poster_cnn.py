"""The CNN experiments of Charoenphakdee et al.: even against odd, and airplane against horse.

By default it runs one trial of every loss, objective and (pi, pi') at full size. The poster shows
these results only as plots, so there are no published numbers to set beside ours.
"""

import dataclasses
import itertools
from typing import Annotated, Any, NamedTuple

import numpy as np
from long_runs import LongRuns, Scores
from matplotlib.figure import Figure
from script import Experiment, SweepFlags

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


class Problem(NamedTuple):
    """One row of the table. Of the images labelled positive, the share `pi` really are."""

    task: str
    pi: str
    pi_prime: str
    objective: str

    @property
    def metric(self) -> str:
        return f"test_{OBJECTIVES[self.objective].metric}"


def main(arguments: list[str]) -> None:
    experiment = Experiment(__file__, __doc__, Flags, arguments)
    flags = experiment.flags
    cifar = {"dataset": "cifar10", "positive": "airplane", "negative": "horse"}
    tasks = {
        "even against odd": {"dataset": "mnist", "positive": "even", "train_size": "30000"},
        "airplane against horse": {"train_size": "9080"}
        | ({"dataset": flags.airplane_horse} if flags.airplane_horse else cifar),
    }
    common = {"model": "cnn", "eval_every": "5", "seed": flags.seed}
    common |= {"train_size": str(flags.train_size)} if flags.train_size else {}
    losses = ("sigmoid",) if experiment.quick else LOSSES
    if experiment.quick:
        common |= {"epochs": "1", "train_size": "16", "test_size": "8"}
    priors = [pair.partition(":")[::2] for pair in flags.priors.split(",")]
    problems = [
        Problem(task, pi, pi_prime, objective)
        for (pi, pi_prime), objective in itertools.product(priors, flags.objective.split(","))
        for task in tasks
    ]
    cells = {}
    for problem, loss in itertools.product(problems, losses):
        settings = problem._asdict() | common
        task = tasks[settings.pop("task")]
        cells[problem, loss] = experiment.configs(**task | settings, loss=loss)
    runs = LongRuns(experiment, "poster_cnn", ["test_balanced_accuracy", "test_auc"])
    runs.finish(sorted(itertools.chain(*cells.values()), key=lambda config: config.seed))

    rows = [
        problem._asdict()
        | {"train_size": configs[0].train_size, "loss": loss}
        | runs.percent(configs, problem.metric)
        for (problem, loss), configs in cells.items()
    ]
    experiment.save_table("poster_cnn", rows)
    panels = {p: {loss: runs.scores(cells[p, loss]) for loss in losses} for p in problems}
    with pages.style():
        experiment.save_figure("poster_cnn", draw(panels))


def draw(panels: dict[Problem, dict[str, list[Scores]]]) -> Figure:
    """Each task has a column. The symmetric losses have solid lines."""
    figure = Figure(figsize=(10, 0.7 + 1.6 * len(panels)))
    lines: dict[str, Any] = {}
    grid = figure.subplots(len(panels) // 2, 2, squeeze=False).flat
    for axes, (problem, by_loss) in zip(grid, panels.items(), strict=True):
        for loss, runs in by_loss.items():
            if curves := [run["curves"] for run in runs if run["curves"]]:
                means = 100 * np.mean([curve[problem.metric] for curve in curves], 0)
                look = ".-" if loss in LOSSES[:3] else ".--"
                (lines["logistic" if loss == "ce" else loss.replace("_", " ")],) = axes.plot(
                    curves[0]["epoch"], means, look, color=f"C{LOSSES.index(loss)}"
                )
        title = f"{problem.task}, ({problem.pi}, {problem.pi_prime})"
        axes.set(title=title, xlabel="Epoch", ylabel=f"{summary.METRICS[problem.metric]} (%)")
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=7)
    return figure


if __name__ == "__main__":
    runtime.run(main)
