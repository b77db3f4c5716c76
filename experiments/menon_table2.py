"""Table 2 of Menon et al.: six methods under symmetric label noise.

For MNIST and CIFAR it also repeats the paper's choice of tau, from 2 and 10, on a noisy
validation split at the highest noise rate. The cells use the tau that the paper reports, unless
--tau=validated.
"""

import dataclasses
import math
from typing import Annotated, Any

import numpy as np
from matplotlib.figure import Figure
from script import Experiment, SweepFlags, matching, percent

from robust_clip._src.errors import InputError
from robust_clip._src.fields import Flag, Text, one_of
from robust_clip.cli import runtime
from robust_clip.reports import pages
from robust_clip.reports.summary import Entry

METHODS = {
    "CE": {"loss": "ce", "clip": "none"},
    "CE + clipping": {"loss": "ce", "clip": "global"},
    "Linear": {"loss": "linear", "clip": "none"},
    "GCE": {"loss": "gce", "clip": "none"},
    "PHuber-CE": {"loss": "ce", "clip": "cl"},
    "PHuber-GCE": {"loss": "gce", "clip": "cl"},
}
METHOD_FILES = ("phuber_ce.flags", "phuber_gce.flags", "unclipped.flags", "global_clip.flags")
QUICK = {"max_steps": "2", "batch_size": "4", "train_size": "40", "test_size": "10", "seed": "0"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(SweepFlags):
    recipe: Annotated[
        str,
        one_of("mnist", "cifar10", "cifar100", "standin"),
        Flag("What to run. standin is too short to show anything; cifar_table.py replaces it."),
    ] = "mnist"
    dataset: Annotated[Text | None, Flag("A file to use in place of the recipe's data set.")] = None
    tau: Annotated[str, one_of("published", "validated"), Flag("The tau of PHuber rows.")] = (
        "published"
    )


def main(arguments: list[str]) -> None:
    experiment = Experiment(__file__, __doc__, Flags, arguments)
    flags = experiment.flags
    recipe, name = flags.recipe, f"table2_{flags.recipe}"
    changes = QUICK | {"noise_rate": "0.6"} if experiment.quick else {}
    changes |= {"dataset": flags.dataset} if flags.dataset else {}
    cells = [c for f in METHOD_FILES for c in experiment.configs(f"{recipe}.flags", f, **changes)]

    if recipe != "standin":
        trial = {"loss": "ce,gce", "clip": "cl", "tau": "2,10", "noise_rate": "0.6", "seed": "0"}
        trials = experiment.configs(
            f"{recipe}.flags", validation_fraction="0.1", group="none", **changes | trial
        )
        choices = choose_tau(experiment.sweep(name, trials))
        experiment.save_table(f"{name}_tau", choices)
        if flags.tau == "validated":
            chosen = {row["loss"]: row["tau"] for row in choices if row["chosen"]}
            if len(chosen) < 2:
                raise InputError("--tau=validated needs the four validation runs to have finished.")
            cells = [c.replace(tau=chosen[c.loss]) if c.clip == "cl" else c for c in cells]

    runs = experiment.sweep(name, cells)
    published = {
        (row["method"], float(row["noise_rate"])): row
        for row in experiment.published("menon_table2")
        if row["dataset"] == recipe.replace("standin", "cifar10")
    }
    rows = []
    for method, settings in METHODS.items():
        for rate in sorted({config.noise_rate for config in cells}):
            cell, theirs = matching(runs, noise_rate=rate, **settings), published[method, rate]
            rows.append(
                {"method": method, "tau": cell[0].config["tau"], "noise_rate": rate}
                | percent(cell, "test_accuracy")
                | {k: float(theirs[k] or "nan") for k in ("paper", "paper_stderr", "reproduction")}
            )
    experiment.save_table(name, rows)
    with pages.style():
        experiment.save_figure(name, draw(rows, recipe))


def choose_tau(runs: list[Entry]) -> list[dict[str, Any]]:
    rows = []
    for loss in ("ce", "gce"):
        pair = matching(runs, loss=loss)
        scores = [run.result.get("validation_accuracy", math.nan) for run in pair]
        for index, run in enumerate(pair):
            rows.append(
                {
                    "loss": loss,
                    "tau": run.config["tau"],
                    "noisy_validation_accuracy": round(100 * scores[index], 2),
                    "chosen": not np.isnan(scores).any() and index == int(np.argmax(scores)),
                    "test_accuracy": percent([run], "test_accuracy")["ours"],
                }
            )
    return rows


def draw(rows: list[dict[str, Any]], recipe: str) -> Figure:
    figure = Figure(figsize=(10, 5.6))
    figure.suptitle(f"Test accuracy (%) on {recipe.upper()} against the share of wrong labels")
    sources = {"ours": "o-", "paper": "s--", "reproduction": "^:"}
    for axes, method in zip(figure.subplots(2, 3, sharex=True).flat, METHODS, strict=True):
        cells = [row for row in rows if row["method"] == method]
        rates = [cell["noise_rate"] for cell in cells]
        for source, look in sources.items():
            errors = np.nan_to_num([cell.get(f"{source}_stderr", 0) for cell in cells])
            axes.errorbar(rates, [cell[source] for cell in cells], errors, fmt=look, capsize=3)
        tau = cells[0]["tau"]
        axes.set(title=method + (f", tau = {tau:g}" if tau else ""), xticks=rates)
        if recipe == "mnist":
            axes.set_ylim(min(94, axes.get_ylim()[0]), max(99.5, axes.get_ylim()[1]))
    names = ["robust_clip", "Menon et al. (2020)", "Mizrahi et al. (2021)"]
    figure.legend(axes.containers, names, loc="outside lower center", ncols=3)
    return figure


if __name__ == "__main__":
    runtime.run(main)
