"""The values of --loss, each with its settings, and the two kinds of loss that they build."""

import dataclasses
import math
from collections.abc import Callable
from typing import Annotated

import jax

from robust_clip import baselines, losses
from robust_clip._src.composite import Composite
from robust_clip._src.fields import Choice, Flag, Must, NonNegative, Part, Positive, Share
from robust_clip._src.margins import margin
from robust_clip._src.numerics import Elementwise


@dataclasses.dataclass(frozen=True)
class LogitLoss:
    """A loss of (logits, labels). Equal ones share a compilation, which closures would not."""

    function: Callable[..., jax.Array]
    arguments: tuple[float, ...] = ()

    def __call__(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        return self.function(logits, labels, *self.arguments)


@dataclasses.dataclass(frozen=True)
class MarginLoss:
    """A loss that needs only the margin, so that a clip can cap its slope."""

    factory: Callable[..., Elementwise]
    arguments: tuple[float, ...] = ()

    @property
    def of_margin(self) -> Elementwise:
        return self.factory(*self.arguments)

    @property
    def has_link(self) -> bool:
        return isinstance(self.of_margin, Composite)

    def __call__(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        return self.of_margin(margin(logits, labels))


Loss = LogitLoss | MarginLoss
CROSS_ENTROPY = MarginLoss(losses.cross_entropy)


_Weights = Annotated[
    tuple[float, ...],
    Must(
        "two numbers of 0 or more, as in 1:0.1",
        lambda pair: len(pair) == 2 and all(0 <= x < math.inf for x in pair) and any(pair),
    ),
    Flag("alpha:beta, the weights of the loss's two terms."),
]
_FlipRate = Annotated[
    float,
    Must("a number from 0 to below 0.5", lambda x: 0 <= x < 0.5),
    Flag("The share of pairs that the loss takes to be in the wrong order."),
]


def _gce(alpha: Annotated[Share, Flag("The exponent.")] = 0.7) -> Loss:
    return MarginLoss(losses.generalized_cross_entropy, (alpha,))


def _barrier_hinge(
    barrier_slope: Annotated[
        float, Must("a number above 1", lambda x: 1 < x < math.inf), Flag("The slope.")
    ] = 200.0,
    barrier_width: Annotated[Positive, Flag("Half the length of the symmetric region.")] = 50.0,
) -> Loss:
    return MarginLoss(losses.barrier_hinge, (barrier_slope, barrier_width))


# The defaults of these later losses are their authors' for CIFAR-10.
def _sce(loss_weights: _Weights = (0.1, 1.0)) -> Loss:
    return LogitLoss(baselines.sce, loss_weights)


def _nce_rce(loss_weights: _Weights = (1.0, 1.0)) -> Loss:
    return LogitLoss(baselines.nce_rce, loss_weights)


def _nce_agce(
    loss_weights: _Weights = (1.0, 4.0),
    agce_a: Annotated[Positive, Flag("The offset of the asymmetric term.")] = 6.0,
    agce_q: Annotated[Positive, Flag("The exponent of the asymmetric term.")] = 1.5,
) -> Loss:
    return LogitLoss(baselines.nce_agce, (*loss_weights, agce_a, agce_q))


def _anl(loss_weights: _Weights = (5.0, 5.0)) -> Loss:
    return LogitLoss(baselines.anl, loss_weights)


def _logit_clip(
    logit_delta: Annotated[
        Positive,
        Flag(
            "The norm that rescaled logits get; by default 1 / logit_tau.",
            default_from=lambda settings: 1 / settings["logit_tau"],
        ),
    ],
    logit_tau: Annotated[Positive, Flag("The norm above which logits are rescaled.")] = 1.5,
) -> Loss:
    return LogitLoss(baselines.logit_clip, (logit_tau, logit_delta))


def _cdpo(flip_rate: _FlipRate = 0.1) -> Loss:
    return MarginLoss(losses.cdpo, (flip_rate,))


def _rdpo(flip_rate: _FlipRate = 0.1) -> Loss:
    return MarginLoss(losses.rdpo, (flip_rate,))


def _asl(
    asl_power: Annotated[NonNegative, Flag("The focusing power of tags that are not given.")] = 4.0,
    asl_shift: Annotated[Part, Flag("What is taken off the probability of those tags.")] = 0.05,
) -> Loss:
    return LogitLoss(_asl_of_two_logits, (asl_power, asl_shift))


def _asl_of_two_logits(
    logits: jax.Array, labels: jax.Array, power: float, shift: float
) -> jax.Array:
    """The trainer gives each tag two logits, for absent and present."""
    return baselines.asl(logits[..., 1] - logits[..., 0], labels, power, shift)


LOSSES: dict[str, Choice] = {
    "ce": Choice(lambda: CROSS_ENTROPY),
    "gce": Choice(_gce),
    "barrier_hinge": Choice(_barrier_hinge),
    "exponential": Choice(lambda: MarginLoss(losses.exponential)),
    "hinge": Choice(lambda: MarginLoss(losses.hinge)),
    "linear": Choice(lambda: MarginLoss(losses.linear)),
    "ramp": Choice(lambda: MarginLoss(losses.ramp)),
    "savage": Choice(lambda: MarginLoss(losses.savage)),
    "sigmoid": Choice(lambda: MarginLoss(losses.sigmoid)),
    "squared": Choice(lambda: MarginLoss(losses.squared)),
    "unhinged": Choice(lambda: MarginLoss(losses.unhinged)),
    "sce": Choice(_sce),
    "nce_rce": Choice(_nce_rce),
    "nce_agce": Choice(_nce_agce),
    "anl": Choice(_anl, recipe={"l1_penalty": 5e-5}),
    "logit_clip": Choice(_logit_clip),
    "cdpo": Choice(_cdpo),
    "rdpo": Choice(_rdpo),
    "asl": Choice(_asl),
}
ALIASES = {"cross_entropy": "ce", "logistic": "ce", "generalized_cross_entropy": "gce"}
