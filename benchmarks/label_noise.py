"""The automatic tau and the adaptive method beside other losses and methods, and a linear model.

Every method but the linear one trains the same network, with the trainer's default recipe. A rival
is tuned on held-out noisy labels, for each data set and kind of noise. Ours are not tuned.
"""

import contextlib
import dataclasses
import io
import pathlib
from collections.abc import Iterator, Sequence
from typing import Annotated

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from noise_cells import DESIGN, Problem, problems
from noise_methods import METHODS, YARDSTICKS, Method
from noise_runs import OTHER_MEASURES, Keywords, NotRunError, Runs
from scripting import Experiment, TrainingFlags

from robust_clip._src.errors import InputError
from robust_clip._src.fields import Count, Flag, Text, as_text
from robust_clip.cli import runtime
from robust_clip.reports import pages, summary

# A seed of its own, so that no rival is tuned on a draw of the noise that it is scored on.
TUNING = {"validation_fraction": 0.2, "seed": 3}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableFlags(TrainingFlags):
    datasets: Annotated[Text | None, Flag("Which to run, between semicolons; by default, all.")] = (
        None
    )
    methods: Annotated[Text | None, Flag("Which to run, between semicolons; by default, all.")] = (
        None
    )
    seeds: Annotated[Count, Flag("The most seeds for a cell.")] = 3


def cell(runs: Runs, problem: Problem, noise: str, method: Method) -> Keywords:
    """Tunes a method, and gives its chosen settings and its accuracy over the seeds."""

    def held_out(option: Keywords) -> float:
        tries = (problem.flags(n, method.settings | option) for n in problem.tuned_on(noise))
        return sum(runs.scores(flags | TUNING)["validation"] for flags in tries)

    chosen = method.climb(held_out)
    flags = problem.flags(noise, method.settings | chosen)
    scores = [runs.scores(flags | {"seed": seed}) for seed in range(problem.seeds)]
    mean, error = summary.mean_and_error([found[method.score] for found in scores])
    return {
        "settings": " ".join(f"{name}={as_text(value)}" for name, value in chosen.items()),
        "at_an_end": method.at_an_end(chosen),
        "accuracy": round(mean, 2),
        "stderr": round(error, 2),
        "runs": len(scores),
    } | {
        name: round(np.mean([found.get(name, np.nan) for found in scores]), 3)
        for name in OTHER_MEASURES
    }


def measure(runs: Runs, known: dict[str, Problem], methods: dict[str, Method]) -> list[Keywords]:
    rows = []
    for name, problem in known.items():
        for title, method in methods.items():
            for noise in problem.noises:
                place = {"part": problem.part, "dataset": name, "noise": noise, "method": title}
                with contextlib.suppress(NotRunError):
                    rows.append(place | cell(runs, problem, noise, method))
    return rows


def by_part(rows: list[Keywords]) -> Iterator[tuple[str, pd.DataFrame]]:
    """For each part of the benchmark, the accuracies with a row for each method."""
    for part, found in pd.DataFrame(rows).groupby("part", sort=False):
        cells = found.dataset + ", " + found.noise
        table = found.assign(cell=cells).pivot(index="method", columns="cell", values="accuracy")
        methods = [method for method in METHODS if method in table.index]
        methods += [method for method in found.method.unique() if method not in METHODS]
        yield str(part), table.loc[methods, cells.unique()]


def summarize(rows: list[Keywords]) -> list[Keywords]:
    """Each method's mean, and its worst clean and noisy cells against cross-entropy."""
    found = []
    for part, table in by_part(rows):
        is_clean = table.columns.str.endswith(", none")
        for method, own in table.dropna().iterrows():
            row = {"part": part, "method": method, "cells": len(own), "mean": round(own.mean(), 2)}
            lead = own - table.reindex(["CE"]).iloc[0]
            for name, leads in (("worst_clean", lead[is_clean]), ("worst_noisy", lead[~is_clean])):
                is_known = len(leads) and leads.notna().all()
                row[name] = round(leads.min(), 2) if is_known else None
                row[f"{name}_cell"] = leads.idxmin() if is_known else None
            found.append(row)
    return found


def draw(table: pd.DataFrame, title: str) -> Figure:
    rivals = table.drop(list(YARDSTICKS), errors="ignore")
    behind = (rivals.max() - rivals).reindex(table.index).to_numpy()
    figure = Figure(figsize=(4 + 0.42 * table.shape[1], 2.6 + 0.25 * len(table)))
    axes = figure.subplots()
    image = axes.imshow(behind, cmap="Oranges", vmin=0, vmax=20, aspect="auto")
    for (row, column), value in np.ndenumerate(table.to_numpy()):
        look = {"color": "white" if behind[row, column] > 13 else "black", "fontsize": 7.5}
        weight, text = "bold" if behind[row, column] == 0 else "normal", f"{value:.1f}"
        axes.text(
            column, row, text.replace("nan", ""), look, ha="center", va="center", weight=weight
        )
    axes.set_xticks(range(table.shape[1]), table.columns, rotation=55, ha="right", fontsize=8)
    axes.set_yticks(range(len(table)), table.index)
    axes.set_title(f"Test accuracy (%): {title}")
    axes.grid(False)
    figure.colorbar(image, label="Points behind the column's best", extend="max", pad=0.01)
    return figure


def with_earlier(
    experiment: Experiment[TableFlags], name: str, rows: list[Keywords]
) -> list[Keywords]:
    """These rows, and those of the table in --output that they do not replace."""
    path = experiment.output / f"{name}.csv"
    earlier = pd.read_csv(io.BytesIO(path.read_bytes())).to_dict("records") if path.exists() else []
    latest = {(row["dataset"], row["noise"], row["method"]): row for row in [*earlier, *rows]}
    return [{column: row.get(column) for column in rows[0]} for row in latest.values()]


def save(experiment: Experiment[TableFlags], name: str, rows: list[Keywords]) -> None:
    if not rows:
        print("No run has finished. Run the command again once one has.")
        return
    rows = with_earlier(experiment, name, rows)
    experiment.save_table(name, rows)
    experiment.save_table(f"{name}_summary", summarize(rows))
    with pages.style():
        for part, table in by_part(rows):
            experiment.save_figure(f"{name}_{part.replace(' ', '_')}", draw(table, part))


def asked_for(experiment: Experiment[TableFlags], flag: str, known: Sequence[str]) -> list[str]:
    given = getattr(experiment.flags, flag)
    names = [name.strip() for name in given.split(";")] if given else list(known)
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"--{flag}={unknown[0]}: it must be one of {', '.join(known)}.")
    return names


def start(
    script: str, text: str, arguments: list[str]
) -> tuple[Experiment[TableFlags], pathlib.Path]:
    """The command line of a benchmark with rows and columns, and the folder of its sources."""
    experiment = Experiment(script, text, TableFlags, arguments)
    return experiment, pathlib.Path(experiment.flags.data_dir or "data")


def chosen_problems(
    experiment: Experiment[TableFlags], known: dict[str, Problem], folder: pathlib.Path
) -> dict[str, Problem]:
    if experiment.quick:
        tiny = {"dataset": "digits", "hidden": (4,), "max_steps": 2, "train_size": 200}
        return {"digits": Problem(DESIGN, tiny, ("symmetric 0.2",), seeds=1)}
    chosen = {name: known[name] for name in asked_for(experiment, "datasets", list(known))}
    for problem in chosen.values() if experiment.flags.train else ():
        problem.ensure_built(folder)
    return {
        name: dataclasses.replace(problem, seeds=min(problem.seeds, experiment.flags.seeds))
        for name, problem in chosen.items()
    }


def main(arguments: list[str]) -> None:
    experiment, folder = start(__file__, __doc__, arguments)
    known = chosen_problems(experiment, problems(folder, pathlib.Path(experiment.workdir)), folder)
    methods = {name: METHODS[name] for name in asked_for(experiment, "methods", list(METHODS))}
    save(experiment, "noise", measure(Runs(experiment), known, methods))


if __name__ == "__main__":
    runtime.run(main)
