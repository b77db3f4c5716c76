"""Methods that use the unlabelled inputs, with fastnet on 10,000 CIFAR-10 images.

All get the same strong views, and about the same compute. ELR+ trains two networks, so it has half
the epochs. The same network without strong views is in cifar_table.py.
"""

from fastnet_runs import HUMAN, FastnetFlags, start, with_noise
from script import Experiment, percent

from robust_clip.cli import runtime

METHODS: dict[str, dict[str, object]] = {
    "consistent": {"method": "consistent", "epochs": 80, "calibrate": True},
    "GCE": {"loss": "gce", "strong_augment": True, "epochs": 80},
    "ELR+": {"method": "elr_plus", "strong_augment": True, "epochs": 40},
}


def main(arguments: list[str]) -> None:
    experiment = Experiment(__file__, __doc__, FastnetFlags, arguments)
    base, noises = start(experiment), ("0.4", HUMAN, "0.6")
    # Those that say most come first.
    cells = [("consistent", noise) for noise in noises]
    cells += [(method, noise) for noise in noises for method in ("GCE", "ELR+")]
    cells = cells[2:5] if experiment.quick else cells
    configs = [with_noise(base.replace(**METHODS[method]), noise) for method, noise in cells]
    rows = [
        {"method": method, "noise": noise} | percent([run], "test_accuracy")
        for (method, noise), run in zip(cells, experiment.sweep("views", configs), strict=True)
    ]
    experiment.save_table("views_table", rows)


if __name__ == "__main__":
    runtime.run(main)
