"""--tau=auto beside fixed clips and later robust losses, under several kinds of label noise.

Every method trains the same MLP with the trainer's default recipe. A method that has settings is
tried with three on each data set, and keeps the best on noisy validation labels. `auto` has none.
"""

import pathlib
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from robust_clip._settings import TEXT, as_text, one_of
from robust_clip.cli import runtime
from robust_clip.cli.experiment import Experiment, matching, percent
from robust_clip.workflows import pages
from robust_clip.workflows.config import Config
from robust_clip.workflows.summary import Entry

Settings = dict[str, Any]


def _options(loss: str, names: str, *values: tuple[Any, ...]) -> list[Settings]:
    return [{"loss": loss} | dict(zip(names.split(), row, strict=True)) for row in values]


# The four two-term losses try the settings in their authors' code for MNIST, CIFAR-10 and
# CIFAR-100. That code has log 0 = -9.21 in RCE where ours has -4, hence the factor 2.3.
METHODS: dict[str, list[Settings]] = {
    "CE": [{"loss": "ce", "clip": "none"}],
    "Global clipping": [{"clip": "global", "tau": tau} for tau in (0.01, 0.1, 1.0)],
    "GCE": _options("gce", "alpha", (0.5,), (0.7,), (0.9,)),
    "CL, tau 2": [{"clip": "cl", "tau": 2.0}],
    "CL, tau 10": [{"clip": "cl", "tau": 10.0}],
    "SCE": _options("sce", "loss_weights", ([0.01, 2.3],), ([0.1, 2.3],), ([6, 0.23],)),
    "NCE+RCE": _options("nce_rce", "loss_weights", ([1, 23],), ([1, 2.3],), ([10, 0.23],)),
    "NCE+AGCE": _options(
        "nce_agce",
        "loss_weights agce_a agce_q",
        *(([0, 1], 4, 0.2), ([1, 4], 6, 1.5), ([10, 0.1], 1.8, 3)),
    ),
    "ANL": _options(
        "anl", "loss_weights l1_penalty", ([1, 1], 1e-6), ([5, 5], 5e-5), ([10, 1], 5e-7)
    ),
    "LogitClip": _options("logit_clip", "logit_tau", (0.25,), (0.5,), (1.5,)),
    "CL, auto": [{"clip": "cl", "tau": "auto"}],
}
FIXED = ("CL, tau 2", "CL, tau 10", "CE")
DRAWN: dict[str, Settings] = {
    "none": {"noise": "symmetric", "noise_rate": 0.0},
    **{f"symmetric {r}": {"noise": "symmetric", "noise_rate": r} for r in (0.2, 0.4, 0.6, 0.8)},
    "pair 0.4": {"noise": "pair", "noise_rate": 0.4},
    "instance 0.4": {"noise": "instance", "noise_rate": 0.4},
}
HUMAN: dict[str, Settings] = {
    "none": {"label": "y_train_clean"},
    "human 0.09": {"label": "y_train_aggregate", "clean_label": "y_train_clean"},
    "human 0.41": {"label": "y_train", "clean_label": "y_train_clean"},
}
TUNED_ON = ("symmetric 0.2", "symmetric 0.6", "human 0.09", "human 0.41")
SEEDS, TUNING_SEED = (0, 1, 2), 3


def problems(folder: pathlib.Path) -> dict[str, tuple[Settings, dict[str, Settings]]]:
    fashion = {"dataset": "fashion_mnist", "data_dir": str(folder), "train_size": 10_000}
    return {
        "digits": ({"dataset": "digits"}, DRAWN),
        "letter": ({"dataset": str(folder / "tables" / "letter.csv")}, DRAWN),
        "fashion_mnist": (fashion, DRAWN),
        "cifar10n": ({"dataset": str(folder / "cifar10n_embeddings.npz")}, HUMAN),
    }


def choose(experiment: Experiment, name: str, data: Settings, noises: list[Settings]) -> Settings:
    """Each method's best settings, by last-step accuracy on a noisy fifth of the training set."""
    tuned = {method: options for method, options in METHODS.items() if len(options) > 1}
    configs = [
        Config(**data | noise | option, validation_fraction=0.2, seed=TUNING_SEED)
        for options in tuned.values()
        for option in options
        for noise in noises
    ]
    runs = experiment.sweep(f"noise_benchmark/{name}_tuning", configs)

    def score(option: Settings) -> float:
        return percent(matching(runs, **option), "validation_accuracy")["ours"]

    if any(run.status not in ("finished", "failed") for run in runs):
        return {}  # Another shard is still at work.
    return {
        m: max(options, key=score) if m in tuned else options[0] for m, options in METHODS.items()
    }


def measure(experiment: Experiment, name: str, data: Settings, noises: Settings) -> list[Settings]:
    tuning = [noise for key, noise in noises.items() if key in TUNED_ON]
    if not (chosen := choose(experiment, name, data, tuning)):
        return []
    configs = [
        Config(**data | noise | option, seed=seed)
        for seed in SEEDS[: 1 if experiment.quick else None]
        for noise in noises.values()
        for option in chosen.values()
    ]
    runs: list[Entry] = experiment.sweep(f"noise_benchmark/{name}", configs)
    return [
        {"dataset": name, "noise": key, "method": method}
        | {"settings": " ".join(f"{k}={as_text(v)}" for k, v in option.items())}
        | percent(matching(runs, **noise | option), "test_accuracy")
        for key, noise in noises.items()
        for method, option in chosen.items()
    ]


def by_cell(rows: list[Settings]) -> dict[tuple[str, str], dict[str, float]]:
    cells: dict[tuple[str, str], dict[str, float]] = {}
    for row in rows:
        cells.setdefault((row["dataset"], row["noise"]), {})[row["method"]] = row["ours"]
    return cells


def summarize(rows: list[Settings]) -> list[Settings]:
    """Each method against the best fixed tau of each cell, and against CE on clean labels."""
    cells, summary = by_cell(rows), []
    for method in METHODS:
        gaps = [cell[method] - max(cell[m] for m in FIXED) for cell in cells.values()]
        clean = [cell[method] - cell["CE"] for key, cell in cells.items() if key[1] == "none"]
        figures = {
            "mean": np.mean([cell[method] for cell in cells.values()]),
            "mean_over_best_fixed": np.mean(gaps),
            "worst_over_best_fixed": np.min(gaps),
            "clean_mean_over_ce": np.mean(clean),
            "clean_worst_over_ce": np.min(clean),
        }
        summary.append({"method": method} | {k: round(float(v), 2) for k, v in figures.items()})
    return summary


def draw(rows: list[Settings]) -> Figure:
    cells = by_cell(rows)
    accuracy = np.array([[cell[method] for cell in cells.values()] for method in METHODS])
    behind = accuracy.max(0) - accuracy
    figure = Figure(figsize=(max(6.0, 2.2 + 0.42 * len(cells)), 5.4))
    axes = figure.subplots()
    image = axes.imshow(behind, cmap="Oranges", vmin=0, vmax=20, aspect="auto")
    for (row, column), value in np.ndenumerate(accuracy):
        look = {"color": "white" if behind[row, column] > 13 else "black", "fontsize": 7.5}
        weight = "bold" if behind[row, column] == 0 else "normal"
        axes.text(column, row, f"{value:.1f}", look, ha="center", va="center", weight=weight)
    axes.set_xticks(range(len(cells)), map(", ".join, cells), rotation=55, ha="right", fontsize=8)
    axes.set_yticks(range(len(METHODS)), METHODS)
    axes.set_title("Test accuracy (%) at the last step")
    axes.grid(False)
    figure.colorbar(image, label="Points behind the column's best", extend="max", pad=0.01)
    return figure


def main(arguments: list[str]) -> None:
    experiment = Experiment(__file__, __doc__)
    experiment.flags.define(
        "datasets", TEXT, "Which to run.", "digits,letter,fashion_mnist,cifar10n"
    )
    experiment.parse(arguments)
    known, rows = problems(pathlib.Path(experiment.flags["data_dir"] or "data")), []
    names = experiment.flags["datasets"].split(",")
    for name in ["digits"] if experiment.quick else names:
        data, noises = known[one_of(*known).read("datasets", name)]
        data = data | {"model": "mlp", "epochs": 30, "eval_every": 30}
        if experiment.quick:
            data |= {"hidden": (4,), "max_steps": 2}
            noises = {key: noises[key] for key in ("none", "symmetric 0.2")}
        rows += measure(experiment, name, data, noises)
    if not rows:
        print("The choice of settings has not finished. Run the command again once it has.")
        return
    experiment.save_table("noise", rows)
    experiment.save_table("noise_summary", summarize(rows))
    with pages.style():
        experiment.save_figure("noise", draw(rows))


if __name__ == "__main__":
    runtime.run(main)
