"""The rows of the label-noise benchmark, and how a rival's settings are chosen."""

import dataclasses
from collections.abc import Callable, Sequence

from noise_runs import Keywords


@dataclasses.dataclass(frozen=True)
class Ladder:
    """The values that one setting may take, in order, and the one at which a search starts.

    Attributes:
      limits: Any ends beyond which the method has no values, so that it may rightly choose them.
    """

    values: Sequence[object]
    start: object
    limits: Sequence[object] = ()


@dataclasses.dataclass(frozen=True)
class Method:
    """One row. `score` is the accuracy that it reports."""

    settings: Keywords
    ladders: dict[str, Ladder] = dataclasses.field(default_factory=dict)
    score: str = "test"

    def climb(self, score: Callable[[Keywords], float]) -> Keywords:
        """Moves one setting a step at a time, until no step helps.

        So each chosen value lies between two that were tried and were no better, or ends a ladder.
        """
        best = {name: ladder.start for name, ladder in self.ladders.items()}
        while self.ladders:
            better = max([best, *self._neighbours(best)], key=score)
            if better == best:
                break
            best = better
        return best

    def at_an_end(self, chosen: Keywords) -> bool:
        """Whether a longer ladder might have done better."""
        return any(
            chosen[name] in (ladder.values[0], ladder.values[-1])
            and chosen[name] not in ladder.limits
            for name, ladder in self.ladders.items()
        )

    def _neighbours(self, chosen: Keywords) -> list[Keywords]:
        found = []
        for name, ladder in self.ladders.items():
            place = ladder.values.index(chosen[name])
            steps = [step for step in (place - 1, place + 1) if 0 <= step < len(ladder.values)]
            found += [chosen | {name: ladder.values[step]} for step in steps]
        return found


def _powers(start: float, factor: float = 10, steps: int = 5) -> Ladder:
    return Ladder([float(f"{start * factor**n:.2g}") for n in range(-steps, steps + 1)], start)


def _weights(first: float, second: float, factor: float) -> Ladder:
    """Adam ignores the scale of a loss, so of its two weights only the first need move."""
    return Ladder([(a, second) for a in _powers(first, factor).values], (first, second))


INTACT, EQUAL = "Intact labels only", "Equal information"
YARDSTICKS = (EQUAL, INTACT)
# Most searches start from the authors' setting for CIFAR-10. Their code has log 0 = -9.21 in RCE
# where ours has -4, hence the factor 2.3. SOP starts ten times faster, as our runs are shorter.
METHODS: dict[str, Method] = {
    "CE": Method({}),
    "CE, stopped early": Method({"validation_fraction": 0.1, "eval_every": 1}, {}, "selected_test"),
    "Logistic regression": Method({"way": "logistic"}, {"C": _powers(0.01, 10**0.5, 10)}),
    "Global clipping": Method({"clip": "global"}, {"tau": _powers(0.1)}),
    "GCE, 0.7": Method({"loss": "gce", "alpha": 0.7}),
    "GCE": Method({"loss": "gce"}, {"alpha": Ladder((0, 0.3, 0.5, 0.7, 0.9, 1), 0.7, (0, 1))}),
    "CL, fixed tau": Method(
        {"clip": "cl"}, {"tau": Ladder((1, 2, 4, 10, 30, 100, 1000, "inf"), 4, (1, "inf"))}
    ),
    "CL, tau 2": Method({"clip": "cl", "tau": 2}),
    "SCE": Method({"loss": "sce"}, {"loss_weights": _weights(0.1, 2.3, 4)}),
    "NCE+RCE": Method({"loss": "nce_rce"}, {"loss_weights": _weights(1, 2.3, 10)}),
    "NCE+AGCE": Method({"loss": "nce_agce"}, {"loss_weights": _weights(1, 4, 10)}),
    "ANL": Method(
        {"loss": "anl"}, {"loss_weights": _weights(5, 5, 10), "l1_penalty": _powers(5e-5)}
    ),
    "LogitClip": Method({"loss": "logit_clip"}, {"logit_tau": _powers(0.5, 2)}),
    "Forward": Method({"way": "forward"}, {"first_epochs": Ladder((1, 3, 10, 30, 90), 3, (1,))}),
    "ELR": Method(
        {"method": "elr"},
        {
            "elr_strength": _powers(7, 2.6),
            "elr_momentum": Ladder((0, 0.4, 0.7, 0.9, 0.97, 0.99), 0.7, (0,)),
        },
    ),
    "SOP": Method({"method": "sop"}, {"sop_u_rate": _powers(10), "sop_v_rate": _powers(100)}),
    # It is told each cell's noise rate, and leaves out a multiple of that.
    "Co-teaching": Method(
        {"method": "coteaching"},
        {"forget_factor": Ladder((0, 0.5, 0.75, 1, 1.25, 1.5, 2, 3, 5), 1, (0,))},
    ),
    "plain": Method({"clip": "cl", "tau_rule": "plain"}),
    # Only these two give up rows for calibration, as they do by default. Rivals keep every row.
    "auto": Method({"clip": "cl", "calibrate": True}),
    "adaptive": Method({"method": "adaptive", "calibrate": True}),
    EQUAL: Method({"way": "equal information"}),
    INTACT: Method({"intact_only": True}),
}
