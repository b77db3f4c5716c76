"""Fine-tunes MiniLM and DINOv2-small on noisy labels, beside a linear probe of the same model.

The top two layers learn for the default five epochs, unless a cell's name says otherwise. No method
is tuned, and the probe is logistic regression on the frozen model, tuned on held-out noisy labels.
"""

import dataclasses
import pathlib

import numpy as np
from label_noise import asked_for, chosen_problems, measure, save, start
from noise_cells import Arrays, Problem, read_splits
from noise_methods import INTACT, METHODS, Method
from noise_runs import TEXTS, Keywords, Runs

from robust_clip.cli import runtime
from robust_clip.data.features import encoders

PART, PROBE = "fine-tuning", "Linear probe"
ROWS = {
    **{name: METHODS[name] for name in ("CE", "GCE, 0.7")},
    "CL, tau 10": Method({"clip": "cl", "tau": 10}),
    **{name: METHODS[name] for name in ("auto", "adaptive", INTACT)},
    PROBE: METHODS["Logistic regression"],
}


@dataclasses.dataclass(frozen=True)
class FineTuning(Problem):
    """A problem whose model is pretrained."""

    def flags(self, noise: str, method: Keywords) -> Keywords:
        flags = super().flags(noise, method)
        if flags.get("way") == "logistic":
            frozen = {"model": "linear", "encoder": flags["model"].removeprefix("hf:")}
            flags |= frozen | {"epochs": None, "train_layers": None}
        return flags


def problems(folder: pathlib.Path, workdir: pathlib.Path) -> dict[str, Problem]:
    recipe: Keywords = {"train_layers": 2, "epochs": 5}

    def texts(name: str, noises: tuple[str, ...], seeds: int, **changes: object) -> Problem:
        def build(folder: pathlib.Path) -> Arrays:
            train, test = read_splits(folder / "text" / name, 3000, 2000)
            columns = {"x_train": train.text, "x_test": test.text, "y_test": test.label}
            columns["y_train"] = train.label
            columns["y_train_clean"] = train.get("clean_label", train.label)
            return {key: np.array(column.tolist()) for key, column in columns.items()}

        settings: Keywords = {
            "dataset": str(workdir / f"{name}{TEXTS}"),
            "human": {noises[-1]: "y_train"},
        }
        settings["model"] = f"hf:{encoders.ENGLISH}"
        return FineTuning(PART, settings | recipe | changes, noises, seeds, build)

    both, noisy = ("none", "symmetric 0.4"), ("symmetric 0.4",)
    photos = {"dataset": str(folder / "trashnet"), "model": f"hf:{encoders.PICTURES}"}
    return {
        "banking77": texts("banking77", both, seeds=3),
        "agnews": texts("agnews", ("human 0.2",), seeds=3, max_length=64),
        "trashnet": FineTuning(PART, photos | recipe | {"image_size": 98}, both, seeds=1),
        "banking77 with all layers": texts("banking77", noisy, seeds=1, train_layers=None),
        "banking77 for 3 epochs": texts("banking77", noisy, seeds=1, epochs=3),
        "banking77 for 10 epochs": texts("banking77", noisy, seeds=1, epochs=10),
    }


def main(arguments: list[str]) -> None:
    experiment, folder = start(__file__, __doc__, arguments)
    known = problems(folder, pathlib.Path(experiment.workdir))
    methods = {name: ROWS[name] for name in asked_for(experiment, "methods", list(ROWS))}
    chosen = chosen_problems(experiment, known, folder)
    save(experiment, "fine_tuning", measure(Runs(experiment), chosen, methods))


if __name__ == "__main__":
    runtime.run(main)
