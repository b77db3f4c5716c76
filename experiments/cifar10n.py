"""CIFAR-10N's worst human labels, 40% of them wrong, on all 50,000 images.

Every run has fastnet's own recipe, and nothing is tuned. The judge is DINOv2-small, at the 224
pixels that it reads by default and at a cheaper 98. The checked rows are drawn at random, anew for
each seed, and are given CIFAR-10's own labels.
"""

import dataclasses
from typing import Annotated, Any

import numpy as np
from fastnet_runs import HUMAN, JUDGE, JudgedFlags, start, with_noise
from long_runs import LongRuns
from matplotlib.figure import Figure
from script import Experiment

from robust_clip._src.fields import Count, Flag
from robust_clip.cli import runtime
from robust_clip.experiment import task
from robust_clip.experiment.settings import Settings
from robust_clip.reports import pages

CHECKS = 200
CLEAN = "CE, clean labels"
JUDGES: dict[str, dict[str, Any]] = {
    "Judge at 98 pixels": JUDGE,
    "Judge at 224 pixels": {"judge": JUDGE["judge"]},
}
MEASURES = ("test_accuracy", "train_accuracy_corrupted", "judge_accuracy", "judge_target_accuracy")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(JudgedFlags):
    seeds: Annotated[Count, Flag("How many. One of every row comes first.")] = 3


def main(arguments: list[str]) -> None:
    experiment = Experiment(__file__, __doc__, Flags, arguments)
    flags, base = experiment.flags, start(experiment)
    if not experiment.quick:
        base = base.replace(first_rows=None, eval_every=5)
    judges = {"Judge": {"judge": flags.features}} if flags.features else JUDGES
    by_seed = [methods(base.replace(seed=seed), judges) for seed in range(flags.seeds)]
    runs = LongRuns(experiment, "cifar10n", MEASURES)
    runs.finish([config for of_seed in by_seed for config in of_seed.values()])

    rows = []
    for method in by_seed[0]:
        cell = [of_seed[method] for of_seed in by_seed]
        others = {
            "wrong_labels_fitted": "train_accuracy_corrupted",
            "judge_accuracy": "judge_accuracy",
            "judge_target_accuracy": "judge_target_accuracy",
        }
        rows.append(
            {"method": method}
            | runs.percent(cell, "test_accuracy")
            | {column: runs.mean(cell, measure) for column, measure in others.items()}
        )
    experiment.save_table("cifar10n", rows)
    with pages.style():
        experiment.save_figure("cifar10n", draw(rows, experiment.published("cifar10n")))


def methods(clean: Settings, judges: dict[str, dict[str, Any]]) -> dict[str, Settings]:
    """Ours give up some rows for calibration, as they do by default."""
    noisy = with_noise(clean, HUMAN)
    default = noisy.replace(calibrate=None)
    rows = {
        "CE": noisy,
        "auto": default.replace(clip="cl", tau="auto"),
        "adaptive": default.replace(method="adaptive"),
    }
    checks = random_checks(clean)
    for name, judge in judges.items():
        rows[name] = default.replace(**judge)
        rows[f"{name}, {CHECKS} checks"] = default.replace(**judge, checked=checks)
    return rows | {CLEAN: clean}


def random_checks(clean: Settings) -> dict[int, str]:
    """Some training rows by number, with the name of each one's true class."""
    ready = task.prepare(clean)
    split, classes = ready.train, ready.dataset.classes
    chosen = np.random.default_rng(clean.seed).permutation(len(split))[:CHECKS]
    return {int(split.rows[place]): classes[split.labels[place]] for place in chosen}


def draw(rows: list[dict[str, Any]], published: list[dict[str, str]]) -> Figure:
    figure = Figure(figsize=(8, 5.2))
    figure.suptitle("CIFAR-10N, worst labels: 50,000 images, 40% of them labelled wrongly")
    ours, theirs = figure.subplots(2, sharex=True, height_ratios=(len(rows), len(published)))
    ours.set_title("Ours: fastnet, 25 epochs. The dashed line marks clean labels")
    theirs.set_title("Published: ResNets, 100 epochs or more")
    scores = {row["method"]: row["ours"] for row in rows}
    ours.axvline(scores[CLEAN], color="#888888", linestyle="--")
    panels = (ours, scores), (theirs, {row["method"]: float(row["accuracy"]) for row in published})
    for (axes, shown), colour in zip(panels, pages.COLOURS, strict=False):
        axes.plot(list(shown.values()), range(len(shown)), "o", color=colour)
        for place, score in enumerate(shown.values()):
            axes.annotate(
                f"{score:.1f}", (score, place), (-7, 0), "data", "offset points", **_LEFT_OF_A_DOT
            )
        axes.set_yticks(range(len(shown)), list(shown))
        axes.set_ylim(len(shown) - 0.5, -0.5)
    theirs.set(xlabel="Test accuracy (%)", xlim=(74, 98))
    return figure


_LEFT_OF_A_DOT = {"ha": "right", "va": "center"}

if __name__ == "__main__":
    runtime.run(main)
