"""Chooses fastnet's width, epochs and learning rate for CIFAR-100, on clean training images.

Each run learns from 45,000 of them with cross-entropy, and is scored on the other 5,000. No label
is wrong, and no test score is kept. The shapes cost about the same: 7 to 15 minutes of one
core. The best shape is then tried at other learning rates.
"""

from typing import Any

from fastnet_runs import FastnetFlags, start
from long_runs import LongRuns
from script import Experiment

from robust_clip.cli import runtime
from robust_clip.experiment.settings import Settings

# Widths, each with its epochs.
SHAPES = {48: 40, 72: 22, 96: 14, 128: 8}
# The first is fastnet's own.
RATES = (0.12, 0.06, 0.24)
MEASURE = "validation_accuracy"


def main(arguments: list[str]) -> None:
    experiment = Experiment(__file__, __doc__, FastnetFlags, arguments)
    base = start(experiment).replace(
        dataset=experiment.flags.dataset or "cifar100", validation_fraction=0.1, eval_every=100
    )
    if not experiment.quick:
        base = base.replace(first_rows=None, test_size=100)
    runs = LongRuns(experiment, "cifar100_recipe", [MEASURE, "train_accuracy"])

    def row(config: Settings) -> dict[str, Any]:
        recipe = {flag: config.given[flag] for flag in ("width", "epochs", "learning_rate")}
        return recipe | {MEASURE: runs.mean([config], MEASURE)}

    shapes = {3: 1} if experiment.quick else SHAPES
    tried = [base.replace(width=w, epochs=e, learning_rate=RATES[0]) for w, e in shapes.items()]
    runs.finish(tried)
    if len(runs.scores(tried)) == len(tried):  # Other shards may still be at work.
        best = max(tried, key=lambda config: row(config)[MEASURE])
        tried += [best.replace(learning_rate=rate) for rate in RATES[1:]]
        runs.finish(tried)
    experiment.save_table("cifar100_recipe", [row(config) for config in tried])


if __name__ == "__main__":
    runtime.run(main)
