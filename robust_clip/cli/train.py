"""Trains one model. Settings left out follow the recipe for the data set and model.

Running the same command again resumes from the last checkpoint.
"""

from robust_clip.cli import command_line, runtime
from robust_clip.experiment import train
from robust_clip.experiment.options import TrainOptions
from robust_clip.experiment.settings import Settings
from robust_clip.reports import summary
from robust_clip.training import cluster

_USAGE = "robust-clip train --dataset=NAME --workdir=FOLDER [flags]"
_MOST_RECALLS = 30
_ALSO_SHOWN = (
    *(
        "test_macro_f1",
        "test_log_loss",
        "test_calibration_error",
        "disputed_fraction",
        "realized_noise_rate",
    ),
    *("judge_accuracy", "judge_estimated_accuracy"),
)


def main(arguments: list[str]) -> None:
    options, given = command_line.read_run(TrainOptions, arguments, _USAGE, __doc__)
    settings = Settings.of(**given)
    runtime.start(options, [settings])
    run = train.run(settings, options.workdir, options.checkpoint_seconds, options.export_labels)
    if not cluster.is_writer():
        return
    for name in (*summary.METRICS, *_ALSO_SHOWN):
        if run.result.get(name) is not None:
            print(f"{name}: {run.result[name]:.4f}")
    if recall := {k: v for k, v in run.result["test_recall"].items() if v is not None}:
        many = len(recall) > _MOST_RECALLS
        shown = sorted(recall, key=lambda name: recall[name])[:10] if many else recall
        heading = "Lowest recall by class" if many else "Recall by class"
        print(f"{heading}: " + ", ".join(f"{name} {recall[name]:.0%}" for name in shown))
    print(f"Results are in {options.workdir}")
