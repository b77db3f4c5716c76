"""How long a run is, and the values of --schedule. These run on the host, uncompiled."""

import dataclasses
import math
from collections.abc import Callable
from typing import Annotated, NamedTuple

import numpy as np

from robust_clip._src.fields import Choice, Count, Flag, Must, Positive, Values, convert


class Plan(NamedTuple):
    """The sizes of a run."""

    batch_size: int
    steps_per_epoch: int
    steps: int
    steps_per_call: int


Curve = Callable[[np.ndarray, Plan], np.ndarray | float]
_Factor = Annotated[Positive, Flag("The factor by which the learning rate falls.")]
_Epochs = Annotated[
    tuple[float, ...],
    Must(
        "numbers above 0, separated by colons",
        lambda epochs: epochs and all(0 < x < math.inf for x in epochs),
        # A whole number stays one, so that 60 and 60.0 name the same run.
        lambda given: tuple(int(x) if x % 1 == 0 else x for x in convert(tuple[float, ...], given)),
    ),
]


def constant(value: float = 1.0) -> Curve:
    return lambda steps, plan: value


def exponential(
    decay_factor: _Factor = 0.1, decay_steps: Annotated[Count, Flag("Steps per factor.")] = 10_000
) -> Curve:
    return lambda steps, plan: decay_factor ** (steps / decay_steps)


def _milestones(settings: Values) -> tuple[int, ...]:
    shares = settings.get("decay_shares", (0.5, 0.75))
    return tuple(max(1, round(share * settings["epochs"])) for share in shares)


def stepwise(
    decay_factor: _Factor = 0.1,
    decay_epochs: Annotated[
        _Epochs,
        Flag(
            "The epochs after which it falls, as in 60:120 or 1.5; by default, the recipe's "
            "shares of --epochs.",
            default_from=_milestones,
        ),
    ] = (),
) -> Curve:
    def factor(steps: np.ndarray, plan: Plan) -> np.ndarray:
        epochs = steps[..., None] / plan.steps_per_epoch
        return decay_factor ** (epochs >= np.array(decay_epochs)).sum(-1)

    return factor


def cosine() -> Curve:
    return lambda steps, plan: (1 + np.cos(np.pi * steps / plan.steps)) / 2


def linear() -> Curve:
    return lambda steps, plan: 1 - steps / plan.steps


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A run ends after `epochs` or `max_steps`, whichever is sooner.

    The learning rate rises over `warmup_steps` or `warmup_share` of the run, whichever is longer.
    """

    batch_size: int
    epochs: int
    learning_rate: float
    decay: Curve = dataclasses.field(default_factory=constant)
    warmup_steps: int = 1
    tau: Curve = dataclasses.field(default_factory=lambda: constant(np.inf))
    max_steps: int | None = None
    eval_every: int = 1
    warmup_share: float = 0.0

    def learning_rates(self, steps: np.ndarray, plan: Plan) -> np.ndarray:
        warmup = max(self.warmup_steps, self.warmup_share * plan.steps)
        factor = self.decay(steps, plan) * np.minimum((steps + 1) / warmup, 1)
        return (self.learning_rate * factor).astype(np.float32)

    def taus(self, steps: np.ndarray, plan: Plan) -> np.ndarray:
        return np.broadcast_to(self.tau(steps, plan), steps.shape).astype(np.float32)


SCHEDULES: dict[str, Choice] = {
    "constant": Choice(constant),
    "exponential": Choice(exponential),
    "step": Choice(stepwise),
    "cosine": Choice(cosine),
    "linear": Choice(linear),
}
