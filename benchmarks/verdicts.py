"""How near the model's guess comes to the share of wrong labels, and how often a sample's holds it.

The part `human` reads the probabilities that benchmarks/fit.py left in the same --workdir.
"""

import dataclasses
import pathlib
from collections.abc import Iterator
from typing import Annotated

import numpy as np
import pandas as pd
from scipy import special
from scripting import Experiment, ScriptFlags
from verdict_problems import corrupt, generate

import robust_clip as rc
from robust_clip._src.fields import Count, Flag, Text
from robust_clip.cli import runtime

Row = dict[str, object]
# The auditor's constants were chosen on problems with lower seeds.
FIRST_SEED = 10_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(ScriptFlags):
    problems: Annotated[Count, Flag("How many to generate, for the verdicts with no sample.")] = 350
    draws: Annotated[Count, Flag("How many samples to draw from each data set.")] = 1000
    parts: Annotated[Text, Flag("What to run.")] = "generated,simulated,human"


def without_a_sample(problems: int) -> Iterator[Row]:
    rows = []
    for problem in map(generate, range(FIRST_SEED, FIRST_SEED + problems)):
        found = rc.audit.find_label_errors(problem.labels, problem.probabilities)
        wrong, guess = problem.labels != problem.truth, found.noise_rate
        counts = found.flagged.sum(), (found.flagged & wrong).sum()
        rows.append((problem.noise, found.verdict == "ok", wrong.mean(), guess, *counts))
    table = pd.DataFrame(rows, columns=["noise", "ok", "rate", "guess", "flagged", "found"])
    for noise, part in (*table.groupby("noise"), ("all", table)):
        ok = part[part.ok]
        shares = {
            "ok": part.ok.mean(),
            "true_rate": ok.rate.mean(),
            "guess": ok.guess.mean(),
            "flag_precision": ok.found.sum() / max(1, ok.flagged.sum()),
        }
        figures = {name: round(100 * share, 1) for name, share in shares.items()}
        yield {"noise": noise, "problems": len(part), **figures}


def with_a_sample(labels: np.ndarray, truth: np.ndarray, p: np.ndarray, draws: int) -> Row:
    found, rate = rc.audit.find_label_errors(labels, p), np.mean(labels != truth)
    accuracy, outcomes = np.mean(p.argmax(1) == truth), []
    for seed in range(draws):
        sample = rc.audit.draw_sample(labels, p, 200, seed, found=found)
        measured = rc.audit.measure(sample, truth[sample.rows])
        (low, high), (least, most) = measured.noise_rate_interval, measured.model_accuracy_interval
        outcomes.append((low <= rate <= high, high - low, least <= accuracy <= most))
    held, width, accuracy_held = (100 * np.mean(outcomes, 0)).round(1)
    figures = {"held": held, "width": width, "accuracy_held": accuracy_held}
    return {"true_rate": round(100 * rate, 1), "draws": draws, **figures}


def simulated(draws: int) -> Iterator[Row]:
    """The adversarial model is surest of the wrong labels, and doubts the right ones."""
    random, truth = np.random.default_rng(0), np.arange(2000) % 4
    x = 3 * np.eye(4)[truth] + random.normal(size=(2000, 4))
    noises = [("none", 0), ("slips", 0.02), ("slips", 0.2), ("slips", 0.5)]
    for noise, rate in (*noises, ("pairs", 0.3), ("hard rows", 0.2)):
        labels = corrupt(noise, rate, x, truth, 0)
        misled = x + 9 * np.eye(4)[labels] * (labels != truth)[:, None]
        models = {"good": x, "useless": random.normal(size=x.shape), "adversarial": misled}
        for model, logits in models.items():
            figures = with_a_sample(labels, truth, special.softmax(logits, 1), draws)
            yield {"data": noise, "probabilities": model} | figures


def human(folder: pathlib.Path, draws: int) -> Iterator[Row]:
    for path in sorted(folder.glob("fit_benchmark/**/*.npz")):
        if not path.stem.split()[1][0].isdigit() and "case" not in path.stem:
            stored = np.load(path)
            figures = with_a_sample(stored["labels"], stored["truth"], stored["p"], draws)
            yield {"data": path.stem.rsplit(" ", 1)[0], "probabilities": "fit"} | figures


def main(arguments: list[str]) -> None:
    experiment = Experiment(__file__, __doc__, Flags, arguments)
    flags = experiment.flags
    problems, draws = (7, 3) if experiment.quick else (flags.problems, flags.draws)
    parts = {
        "generated": without_a_sample(problems),
        "simulated": simulated(draws),
        "human": human(pathlib.Path(experiment.workdir), draws),
    }
    for name, rows in parts.items():
        if name in flags.parts.split(",") and (table := list(rows)):
            experiment.save_table(f"verdicts_{name}", table)


if __name__ == "__main__":
    runtime.run(main)
