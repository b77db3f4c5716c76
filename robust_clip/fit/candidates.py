"""The candidates, or ways of training a network, that `fit` compares.

Each is a 128-128 MLP, or LeNet for small images, on standardised features of which the heavy-tailed
ones are replaced by their ranks. `CrossValidation.run` takes them in these rounds.

1. One loose network, with plain cross-entropy, and one that is tightly regularised and clipped.
2. The `learners` that suit the data. With 4,000 rows or more, one that adds nothing on the first
   fold goes no further, and nor do the networks if they get under a tenth of the blend.
3. One more loose network, and one more tight.
4. If the loose pair explains the held-out labels clearly better, two loose networks that train
   twice as long, and otherwise three regularised ones. With over 256 features there is only one,
   and all train for fewer epochs.

A candidate's name lists its fields.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import TypedDict

import chex
import jax.numpy as jnp
import numpy as np
import optax

from robust_clip._src.auto import auto_cl_clip
from robust_clip._src.errors import DivergenceError
from robust_clip._src.randomness import stream
from robust_clip._src.tau_rule import DEFAULT_RULE, TauRule
from robust_clip.data.dataset import Split
from robust_clip.data.features.preprocessing import Quartile
from robust_clip.data.features.scaling import Scaling
from robust_clip.methods import Supervised
from robust_clip.models import MODELS, mlp
from robust_clip.models.model import Model, Problem
from robust_clip.targets import OBJECTIVES, Target
from robust_clip.training import calls, clips, loop, optimizers, schedules
from robust_clip.training.job import Data, Job
from robust_clip.training.named_arrays import Arrays, flatten
from robust_clip.training.perturbation import Perturbation

# A smaller set is repeated up to this size, so that every call to the device is a full one.
_ROWS_PER_PASS = 16384


@dataclasses.dataclass(frozen=True)
class Candidate:
    """One way of training a network.

    Attributes:
      clip: Whether it has CL-clipping, with the automatic tau.
      symmetric: Whether tau falls to 1 instead, where the loss is the symmetric sigmoid loss. With
        K classes it falls from 2K - 4, over the first 30% of the steps.
      input_noise: Deviation of the Gaussian noise added to the standardised inputs.
      swaps: The chance that each input is replaced by that of another row.
      lasso: Strength of a group lasso on the inputs. It shrinks with the number of examples.
      decay: Strength of L2 on all weights, which shrinks likewise.
      quartiles: Whether the network also sees each feature cut at its quartiles, if that makes at
        most 400 more features.
      long: Whether it trains for twice the steps.
    """

    clip: bool = False
    symmetric: bool = False
    input_noise: float = 0.0
    swaps: float = 0.0
    lasso: float = 0.0
    decay: float = 0.0
    quartiles: bool = False
    long: bool = False

    @property
    def name(self) -> str:
        clipping = "CL-clipping to tau 1" if self.symmetric else "automatic CL-clipping"
        parts = [clipping if self.clip else "cross-entropy"]
        for field in ("input_noise", "swaps", "lasso", "decay"):
            if value := getattr(self, field):
                parts.append(f"{field.replace('_', ' ')} {value:g}")
        parts += [name for name, on in (("quartiles", self.quartiles), ("long", self.long)) if on]
        return "plain cross-entropy" if self == Candidate() else ", ".join(parts)

    def suited_to(self, balanced: bool, pictures: bool, has_quartiles: bool) -> "Candidate":
        """The candidate as it can be run, so that its name tells the truth."""
        return dataclasses.replace(
            self,
            symmetric=self.clip and balanced,  # BER and AUC need that.
            lasso=0.0 if pictures else self.lasso,
            quartiles=self.quartiles and has_quartiles,
        )

    @property
    def key(self) -> str:
        """Seeds its training and names its file, so that rewording `name` changes no result."""
        return "_".join(f"{value:g}" for value in dataclasses.astuple(self))


# Two rounds set loose candidates against tight ones, to learn whether the danger is
# underfitting or overfitting. The last round spends the rest of the time on that side.
LOOSE = (Candidate(), Candidate(clip=True, input_noise=0.2))
TIGHT = (
    Candidate(clip=True, input_noise=0.3, lasso=3),
    Candidate(input_noise=0.8, lasso=3, decay=3),
)
# One of each goes first, to learn whether networks suit the data at all.
FIRST, SECOND = zip(LOOSE, TIGHT, strict=True)
MORE_LOOSE: tuple[Candidate, ...] = (
    Candidate(clip=True, input_noise=0.3, lasso=0.5, quartiles=True, long=True),
    Candidate(input_noise=0.1, lasso=0.3, long=True),
)
MORE_TIGHT: tuple[Candidate, ...] = (
    Candidate(clip=True, input_noise=0.5, swaps=0.15, lasso=3, quartiles=True),
    Candidate(clip=True, swaps=0.3, lasso=3),
    Candidate(swaps=0.15, lasso=0.3),
)


def _auto_or_none(tau: chex.Numeric, num_classes: int, _: object) -> optax.GradientTransformation:
    """The automatic tau, which an infinite `tau` turns off without another compilation."""
    steepness = jnp.where(jnp.isinf(tau), 0, jnp.asarray(DEFAULT_RULE.steepness))
    return auto_cl_clip(num_classes, rule=TauRule(steepness=steepness))


_AUTO_OR_NONE = clips.Clip(_auto_or_none, needs="link")


class NetworkShape(TypedDict):
    """The values of --model and --hidden that all the networks of one fit have."""

    model: str
    hidden: list[int] | None


@dataclasses.dataclass(frozen=True)
class Budget:
    """What all candidates share. They differ only in numbers, so one program serves them all."""

    pictures: bool
    objective: str
    batch_size: int
    steps: int
    seed: int

    @staticmethod
    def of(split: Split, objective: str, seed: int, epochs: int | None) -> "Budget":
        shape, size = split.example_shape, len(split)
        pictures = len(shape) == 3 and min(shape[:2]) >= 16
        batch_size = 64 if pictures or size < 2000 else 128 if size < 100_000 else 512
        if epochs:
            steps = math.ceil(epochs * size / batch_size)
        elif pictures:
            steps = int(np.clip(10 * size // batch_size, 200, 20_000))
        else:
            passes = 8 if is_wide(split) and size > 2000 else 25
            steps = int(np.clip(passes * size // batch_size, 200, 10_000))
        return Budget(pictures, objective, batch_size, steps, seed)

    @property
    def architecture(self) -> NetworkShape:
        return (
            {"model": "lenet", "hidden": None}
            if self.pictures
            else {"model": "mlp", "hidden": [128, 128]}
        )


def is_wide(split: Split) -> bool:
    """Whether these are like embeddings, which are costly to multiply and quick to learn."""
    return len(split.example_shape) == 1 and split.example_shape[0] > 256


def network(architecture: NetworkShape, target: Target) -> Model:
    settings = {"hidden": tuple(architecture["hidden"] or ()), "dropout": 0.0}
    return MODELS[architecture["model"]].make(settings, Problem((), target))


def train(jobs: Sequence[Job], name: str) -> list[Arrays]:
    """The parameters of each job's network, by name. Several jobs train side by side."""
    try:
        states = calls.together(jobs) if len(jobs) > 1 else [loop.train(jobs[0]).state]
        members = [flatten(state.params) for state in states]
        if not all(np.isfinite(array).all() for member in members for array in member.values()):
            raise DivergenceError
    except DivergenceError as error:
        raise DivergenceError(f"Training with {name} diverged.") from error
    return members


def job(
    candidate: Candidate,
    budget: Budget,
    split: Split,
    scaling: Scaling,
    quartiles: list[Quartile],
    num_classes: int,
    weights: np.ndarray | None = None,
) -> Job:
    steps, size = budget.steps * (2 if candidate.long else 1), len(split)
    optimizer = optimizers.Optimizer(
        optimizers.adam,
        clips.CL if OBJECTIVES[budget.objective].balanced else _AUTO_OR_NONE,
        penalty=None if budget.pictures else mlp.group_lasso,
        penalty_strength=candidate.lasso * 0.1 / math.sqrt(size),
        weight_decay=candidate.decay * 3 / size,
    )
    schedule = schedules.Schedule(
        budget.batch_size,
        epochs=steps,  # More than enough: max_steps ends the run.
        max_steps=steps,
        learning_rate=2e-3 if budget.pictures else 6e-3,
        decay=schedules.cosine(),
        tau=_tau(candidate, num_classes),
    )
    copies = math.ceil(_ROWS_PER_PASS / size)
    rows = np.tile(np.arange(size), copies)
    if weights is not None:  # Each row is repeated in proportion to its weight.
        marks = (np.arange(4 * len(rows)) + 0.5) / (4 * len(rows))
        rows = (np.cumsum(weights) / weights.sum()).searchsorted(marks).clip(max=size - 1)
    repeated = split.take(rows)
    perturbation = Perturbation.draw(
        stream(budget.seed, "input noise"),
        split.example_shape,
        candidate.swaps,
        quartiles if candidate.quartiles else [],
        candidate.input_noise,
    )
    data = Data(repeated, scaling=scaling, perturbation=perturbation)
    target = OBJECTIVES[budget.objective](num_classes)
    model = network(budget.architecture, target)
    return Job(model, Supervised(), optimizer, data, schedule, target, budget.seed)


def _tau(candidate: Candidate, num_classes: int) -> schedules.Curve:
    if not candidate.symmetric:
        return schedules.constant(0.0 if candidate.clip else np.inf)
    # At about 2K a label at chance is not clipped. It falls to 1 over the first 30% of the steps.
    first = max(1.0, 2.0 * num_classes - 4)
    return lambda steps, plan: first ** np.maximum(1 - steps / plan.steps / 0.3, 0)
