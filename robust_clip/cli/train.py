"""Trains one model. Settings left out follow the recipe for the data set and model.

Running the same command again resumes from the last checkpoint.
"""

from robust_clip.cli import runtime
from robust_clip.cli.flags import Flags
from robust_clip.experiment import train
from robust_clip.reports import summary
from robust_clip.training import cluster

_MOST_RECALLS = 30
_ALSO_SHOWN = (
    *("test_log_loss", "test_calibration_error", "disputed_fraction", "realized_noise_rate"),
    *("judge_accuracy", "judge_estimated_accuracy"),
)


def main(arguments: list[str]) -> None:
    flags = Flags("robust-clip train --dataset=NAME --workdir=FOLDER [flags]", __doc__)
    flags.define_settings()
    runtime.define_flags(flags)
    flags.parse(arguments)
    config = flags.config()
    flags.require("workdir")
    runtime.start(flags, [config])
    result = train.run(
        config, flags["workdir"], flags["checkpoint_seconds"], flags["export_labels"]
    ).result
    if cluster.is_writer():
        for name in (*summary.METRICS, *_ALSO_SHOWN):
            if result.get(name) is not None:
                print(f"{name}: {result[name]:.4f}")
        if recall := {k: v for k, v in result.get("test_recall", {}).items() if v is not None}:
            many = len(recall) > _MOST_RECALLS
            shown = sorted(recall, key=lambda name: recall[name])[:10] if many else recall
            heading = "Lowest recall by class" if many else "Recall by class"
            print(f"{heading}: " + ", ".join(f"{name} {recall[name]:.0%}" for name in shown))
        print(f"Results are in {flags['workdir']}")
