"""Table 2 of Charoenphakdee et al.: BER and AUC from corrupted labels, on four tables.

--data_dir may hold spambase.csv, waveform.csv, twonorm.csv and mushroom.csv, each with a column
`label`. Any that is missing is downloaded.
"""

import pathlib
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import stats
from script import Experiment, SweepFlags, matching, percent

from robust_clip._src.errors import InputError
from robust_clip.cli import runtime
from robust_clip.data.datasets.download import Remote, cache_folder, download, local_folder
from robust_clip.reports import pages
from robust_clip.reports.summary import Group
from robust_clip.runs import storage
from robust_clip.targets import OBJECTIVES


class Source(NamedTuple):
    url: str
    shape: tuple[int, int]
    label_column: int
    positive: str
    size: int | None = None
    sha256: str | None = None


UCI = "https://archive.ics.uci.edu/ml/machine-learning-databases"
PMLB = "https://github.com/EpistasisLab/pmlb/raw/master/datasets"
SOURCES = {
    "spambase": Source(f"{UCI}/spambase/spambase.data", (4601, 58), -1, "1"),
    # The poster does not say how it made three classes into two.
    "waveform": Source(
        f"{PMLB}/waveform_21/waveform_21.tsv.gz",
        (5000, 22),
        -1,
        "0",
        180_509,
        "7c2cc6b218c3c4868ccc2edcf6a637c796f4e6bf4ad9f0994e95a260bfe3aabc",
    ),
    "twonorm": Source(
        f"{PMLB}/twonorm/twonorm.tsv.gz",
        (7400, 21),
        -1,
        "1",
        416_280,
        "00e254e3cc6879b3c08cfc5a96ad882a6b1b0a232afcff4934bc1555e05f7168",
    ),
    "mushroom": Source(f"{UCI}/mushroom/agaricus-lepiota.data", (8124, 23), 0, "p"),
}
QUICK = {"seed": "0,1", "epochs": "2", "train_size": "40", "test_size": "10"}


def main(arguments: list[str]) -> None:
    experiment = Experiment(__file__, __doc__, SweepFlags, arguments)
    folder = local_folder(experiment.flags.data_dir or cache_folder() / "tables")
    names = ["spambase"] if experiment.quick else list(SOURCES)
    changes = QUICK | {"loss": "barrier_hinge,ce"} if experiment.quick else {}
    files = {name: str(table_file(name, folder)) for name in names}
    configs = [
        config
        for name, file in files.items()
        for config in experiment.configs(
            "poster_table.flags", dataset=file, positive=SOURCES[name].positive, **changes
        )
    ]
    runs, rows = experiment.sweep("poster_table", configs), []
    for name, file in files.items():
        for objective in ("ber", "auc"):
            metric, trials, line = f"test_{OBJECTIVES[objective].metric}", [], []
            for theirs in experiment.published("poster_table"):
                cell = matching(runs, dataset=file, objective=objective, loss=theirs["loss"])
                if cell and (theirs["dataset"], theirs["objective"]) == (name, objective):
                    trials.append(Group({}, cell).values(metric))
                    line.append(theirs | percent(cell, metric))
            rows += [row | {"bold": bold} for row, bold in zip(line, leaders(trials), strict=True)]
    experiment.save_table("poster_table", rows)
    with pages.style():
        experiment.save_figure("poster_table", draw(rows))


def leaders(trials: list[list[float]]) -> list[bool]:
    """The best mean, and each that a one-sided Welch t-test at 5% does not put below it."""
    if min(map(len, trials)) < 2:
        return [False] * len(trials)
    best = max(trials, key=lambda values: float(np.mean(values)))
    tests = (
        stats.ttest_ind(best, other, equal_var=False, alternative="greater") for other in trials
    )
    return [not test.pvalue < 0.05 for test in tests]


def table_file(name: str, folder: pathlib.Path) -> pathlib.Path:
    """The table as a CSV file. UCI publishes no checksums, so its shape is checked too."""
    path, source = folder / f"{name}.csv", SOURCES[name]
    if path.exists():
        return path
    remote, tabbed = Remote(source.url, source.size, source.sha256), ".tsv" in source.url
    raw = folder / remote.name
    if not raw.exists():
        download([remote], folder)
    try:
        options: dict[str, Any] = {"sep": "\t"} if tabbed else {"header": None}
        frame = pd.read_csv(raw, dtype=str, keep_default_na=False, **options)
        if frame.shape != source.shape:
            raise ValueError(f"its shape is {frame.shape}, not {source.shape}")
    except (ValueError, OSError, EOFError) as error:
        raise InputError(f"{raw} is not the {name} table ({error}). Replace it.") from error
    frame = frame.rename(columns={frame.columns[source.label_column]: "label"})
    storage.write(path, frame.to_csv(index=False))
    return path


def draw(rows: list[dict[str, Any]]) -> Figure:
    names = list(dict.fromkeys(row["dataset"] for row in rows))
    figure = Figure(figsize=(max(6, 2.8 * len(names)), 5.6))
    grid = figure.subplots(2, len(names), sharey=True, sharex=True, squeeze=False)
    for line, objective in zip(grid, ("ber", "auc"), strict=True):
        for axes, name in zip(line, names, strict=True):
            cells = [r for r in rows if (r["dataset"], r["objective"]) == (name, objective)]
            places = -np.arange(len(cells))
            for source, look, shift in (("ours", "o", 0.12), ("poster", "s", -0.12)):
                mean, error = ([float(c[k]) for c in cells] for k in (source, f"{source}_stderr"))
                axes.errorbar(mean, places + shift, xerr=np.nan_to_num(error), fmt=look, ms=5)
            axes.set_yticks(places, [{"ce": "logistic"}.get(c["loss"], c["loss"]) for c in cells])
            axes.set(
                title=name, xlabel="AUC (%)" if objective == "auc" else "Balanced accuracy (%)"
            )
    figure.legend(
        axes.containers, ["robust_clip", "The poster"], loc="outside lower center", ncols=2
    )
    return figure


if __name__ == "__main__":
    runtime.run(main)
