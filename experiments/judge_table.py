"""fastnet on 10,000 CIFAR-10 images, with DINOv2-small's features as the judge of its labels.

The same network without a judge is in cifar_table.py. Random features are the control.
"""

import io

import numpy as np
from fastnet_runs import HUMAN, JUDGE, JudgedFlags, start, with_noise
from script import Experiment, percent

from robust_clip.cli import runtime
from robust_clip.experiment.settings import Settings
from robust_clip.reports import summary
from robust_clip.runs import storage

OF_THE_JUDGE = ("judge_accuracy", "judge_target_accuracy", "judge_noise_rate")


def main(arguments: list[str]) -> None:
    experiment = Experiment(__file__, __doc__, JudgedFlags, arguments)
    flags = experiment.flags
    base = start(experiment)
    judged = base.replace(**({"judge": flags.features} if flags.features else JUDGE))
    control = base.replace(judge=random_features(experiment.workdir, base))
    judges = {"DINOv2-small": judged, "Random features": control}
    cells = [("DINOv2-small", noise) for noise in ("0.6", HUMAN, "0")]
    cells.append(("Random features", "0.6"))
    runs = experiment.sweep("judge_table", [with_noise(judges[j], noise) for j, noise in cells])
    rows = [
        {"judge": judge, "noise": noise} | percent([run], "test_accuracy") | of_the_judge(run)
        for (judge, noise), run in zip(cells, runs, strict=True)
    ]
    experiment.save_table("judge_table", rows)


def random_features(workdir: storage.Folder, base: Settings) -> str:
    path, buffer = workdir / "random_features.npy", io.BytesIO()
    if not path.exists():
        assert base.first_rows
        np.save(buffer, np.random.RandomState(0).randn(base.first_rows[0], 384).astype(np.float32))
        storage.write(path, buffer.getvalue())
    return str(path)


def of_the_judge(run: summary.Entry) -> dict[str, float | None]:
    found = {name: run.result.get(name) for name in OF_THE_JUDGE}
    return {name: None if share is None else round(100 * share, 1) for name, share in found.items()}


if __name__ == "__main__":
    runtime.run(main)
