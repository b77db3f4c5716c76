"""What each constant of the automatic tau and of the adaptive method adds."""

import dataclasses
import pathlib

import jax
from label_noise import asked_for, chosen_problems, measure, start
from noise_cells import problems
from noise_methods import Method
from noise_runs import Runs

import robust_clip as rc
from robust_clip.cli import runtime
from robust_clip.methods import Adaptive, Batch, Setup

CELLS = {
    "digits": ("symmetric 0.8", "pair 0.4"),
    "dna": ("symmetric 0.4",),
    "vowel": ("none", "symmetric 0.3"),
    "next letter": ("none",),
}


@dataclasses.dataclass(frozen=True)
class Auto:
    """`auto_cross_entropy` under any rule, as a method."""

    rule: rc.TauRule

    def init(self, setup: Setup) -> rc.ClassClipState:
        return rc.auto_cross_entropy(setup.num_classes).init()

    def apply(
        self, logits: jax.Array, batch: Batch, state: rc.ClassClipState
    ) -> tuple[jax.Array, rc.ClassClipState]:
        auto = rc.auto_cross_entropy(logits.shape[-1], rule=self.rule)
        return auto.apply(logits, batch.labels, state, weights=batch.mask)


ROWS = {
    "auto": Auto(rc.TauRule()),
    "auto, window=1": Auto(rc.TauRule(window=1)),
    "auto, budget=1": Auto(rc.TauRule(budget=1)),
    "auto, budget=None": Auto(rc.TauRule(budget=None)),
    "auto, steepness=None": Auto(rc.TauRule(steepness=None)),
    "auto, gain=0.2": Auto(rc.TauRule(gain=0.2)),
    "auto, floor=0": Auto(rc.TauRule(floor=0)),
    "adaptive": Adaptive(),
    "adaptive, probe_share=0": Adaptive(probe_share=0),
    "adaptive, probe_until=1": Adaptive(probe_until=1),
    "adaptive, full_gap=0.01": Adaptive(full_gap=0.01),
    "adaptive, self_training=0": Adaptive(self_training=0),
}


def main(arguments: list[str]) -> None:
    experiment, folder = start(__file__, __doc__, arguments)
    every = problems(folder, pathlib.Path(experiment.workdir))
    known = {name: dataclasses.replace(every[name], noises=CELLS[name]) for name in CELLS}
    names = asked_for(experiment, "methods", list(ROWS))
    methods = {name: Method({"method": ROWS[name]}) for name in names}
    table: dict[str, dict[str, object]] = {name: {"method": name} for name in names}
    for row in measure(Runs(experiment), chosen_problems(experiment, known, folder), methods):
        table[row["method"]][f"{row['dataset']}, {row['noise']}"] = row["accuracy"]
    experiment.save_table("ablations", list(table.values()))


if __name__ == "__main__":
    runtime.run(main)
