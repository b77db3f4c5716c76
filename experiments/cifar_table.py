"""Table 2 of Menon et al. on CIFAR-10, with a network that trains in minutes on a CPU.

It adds the automatic tau, the adaptive method, ELR, and CIFAR-10N's worst human labels. One seed
of every cell comes first, and then further seeds at 40% noise.
"""

import dataclasses
from typing import Annotated, Any

import numpy as np
from fastnet_runs import HUMAN, FastnetFlags, start, with_noise
from matplotlib.figure import Figure
from script import Experiment, ScriptFlags, percent

from robust_clip._src.fields import Count, Flag
from robust_clip.cli import runtime
from robust_clip.experiment.settings import Settings
from robust_clip.reports import pages, summary

INTACT = "Intact labels only"
# Our two rows give up 500 images for calibration, as they do by default.
METHODS: dict[str, dict[str, Any]] = {
    "CE": {},
    "PHuber-CE": {"clip": "cl", "tau": 2},
    "auto": {"clip": "cl", "tau": "auto", "calibrate": True},
    "adaptive": {"method": "adaptive", "calibrate": True},
    "ELR": {"method": "elr"},
    "CE + clipping": {"clip": "global", "tau": 0.1},
    "Linear": {"loss": "linear"},
    "GCE": {"loss": "gce"},
    "PHuber-GCE": {"loss": "gce", "clip": "cl", "tau": 10},
}
RATES = ("0", "0.2", "0.4", "0.6")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(FastnetFlags):
    seeds: Annotated[Count, Flag("Seeds at 40% noise.")] = 3


def main(arguments: list[str]) -> None:
    experiment = Experiment(__file__, __doc__, Flags, arguments)
    cells = plan(start(experiment), experiment.flags.seeds)
    if experiment.quick:
        cells = [cell for cell in cells if cell[0] == "CE" and not cell[2].seed]
    runs = experiment.sweep("cifar_table", [config for *_, config in cells])
    found: dict[tuple[str, str], list[summary.Entry]] = {}
    for (method, noise, _), run in zip(cells, runs, strict=True):
        found.setdefault((method, noise), []).append(run)
    paper = paper_figures(experiment, "cifar10")
    rows = [
        table_row(method, noise, found[method, noise], paper)
        for method in (*METHODS, INTACT)
        for noise in (*RATES, HUMAN)
        if (method, noise) in found
    ]
    experiment.save_table("cifar_table", rows)
    with pages.style():
        experiment.save_figure("cifar_table", draw(rows))


def plan(base: Settings, seeds: int) -> list[tuple[str, str, Settings]]:
    """Each run with its row and column, those that say most first."""
    cells = [
        (method, noise, with_noise(base.replace(**settings), noise))
        for noise in dict.fromkeys(("0.4", *RATES, HUMAN))
        for method, settings in METHODS.items()
    ]
    cells.insert(len(METHODS), (INTACT, "0.4", base.replace(noise_rate=0.4, intact_only=True)))
    return cells + [
        (method, noise, config.replace(seed=seed))
        for method, noise, config in cells[: len(METHODS)]
        for seed in range(1, seeds)
    ]


def paper_figures(
    experiment: Experiment[ScriptFlags], dataset: str
) -> dict[tuple[str, str], float]:
    """The published accuracies, by method and rate of noise."""
    rows = (row for row in experiment.published("menon_table2") if row["dataset"] == dataset)
    return {(row["method"], row["noise_rate"]): float(row["paper"]) for row in rows}


def table_row(
    method: str, noise: str, runs: list[summary.Entry], paper: dict[tuple[str, str], float]
) -> dict[str, Any]:
    return (
        {"method": method, "noise": noise}
        | percent(runs, "test_accuracy")
        | {"wrong_labels_fitted": memorised(runs), "paper": paper.get((method, noise))}
    )


def memorised(runs: list[summary.Entry]) -> float | None:
    """The percentage of the wrong training labels that the model gave in its last epoch."""
    last = (r.history[-1]["train_accuracy_corrupted"] for r in runs if r.status == "finished")
    shares = [share for share in last if share is not None]
    return round(100 * float(np.mean(shares)), 1) if shares and None not in shares else None


def draw(rows: list[dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(10, 4.4))
    figure.suptitle("Test accuracy (%) of fastnet, trained on 10,000 CIFAR-10 images")
    lines, bars = figure.subplots(1, 2, width_ratios=(3, 2))
    score = {(row["method"], row["noise"]): row["ours"] for row in rows}
    colours = dict(zip(METHODS, ("#000000", *pages.COLOURS[:4], *["#999999"] * 4), strict=True))
    looks = dict(zip(METHODS, ("o-",) * 5 + ("x:", "v:", "s:", "d:"), strict=True))
    shown = [method for method in METHODS if np.isfinite(score.get((method, RATES[0]), np.nan))]
    for rank, method in enumerate(shown):
        values = [score.get((method, rate), np.nan) for rate in RATES]
        style = {"color": colours[method], "label": method, "zorder": 20 - rank}
        lines.plot([100 * float(rate) for rate in RATES], values, looks[method], **style)
    lines.set(title="Random wrong labels", xlabel="Wrong labels (%)", xticks=(0, 20, 40, 60))
    lines.legend(loc="lower left", ncols=2)
    human = [score.get((method, HUMAN), np.nan) for method in shown]
    drawn = bars.barh(shown, human, color=[colours[method] for method in shown])
    bars.bar_label(drawn, fmt="%.1f", padding=3)
    bars.set(title="Human labels, 40% wrong (CIFAR-10N)", xlim=(0, 85))
    bars.invert_yaxis()
    bars.grid(False)
    return figure


if __name__ == "__main__":
    runtime.run(main)
