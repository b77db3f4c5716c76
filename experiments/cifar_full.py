"""Table 2 of Menon et al. on all 50,000 images of CIFAR-10 or CIFAR-100, with a wide fastnet.

The recipe is fastnet's own, and nothing is tuned. A run takes seconds on a GPU, and hours on a CPU.
"""

import dataclasses
from typing import Annotated, Any

from cifar_table import METHODS, paper_figures, table_row
from fastnet_runs import HUMAN, FastnetFlags, start, with_noise
from script import Experiment

from robust_clip._src.fields import Flag, one_of
from robust_clip.cli import runtime

ROWS: dict[str, dict[str, dict[str, Any]]] = {
    "cifar10": METHODS,
    # With 100 classes the paper's tau is 10.
    "cifar100": METHODS
    | {"PHuber-CE": {"clip": "cl", "tau": 10}, "PHuber-CE, tau 50": {"clip": "cl", "tau": 50}},
}
# Those that say most come first.
NOISES = {"cifar10": (HUMAN, "0.4", "0", "0.6"), "cifar100": ("0.4", "0", "0.6")}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(FastnetFlags):
    images: Annotated[str, one_of(*ROWS), Flag("Which half of the table.")] = "cifar10"


def main(arguments: list[str]) -> None:
    experiment = Experiment(__file__, __doc__, Flags, arguments)
    base, images = start(experiment), experiment.flags.images
    base = base.replace(dataset=experiment.flags.dataset or images)
    cells = [(method, noise) for noise in NOISES[images] for method in ROWS[images]]
    if experiment.quick:
        cells = cells[1:3]
    else:
        base = base.replace(first_rows=None, width=128, dtype="bfloat16")
    configs = [with_noise(base.replace(**ROWS[images][method]), noise) for method, noise in cells]
    runs, paper = experiment.sweep(f"full_{images}", configs), paper_figures(experiment, images)
    rows = [
        table_row(method, noise, [run], paper)
        for (method, noise), run in zip(cells, runs, strict=True)
    ]
    experiment.save_table(f"full_{images}", rows)


if __name__ == "__main__":
    runtime.run(main)
