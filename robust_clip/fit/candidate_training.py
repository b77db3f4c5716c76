"""Makes a candidate into a job for the one training loop."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import chex
import jax.numpy as jnp
import numpy as np
import optax

from robust_clip._src.auto import auto_cl_clip
from robust_clip._src.errors import DivergenceError
from robust_clip._src.randomness import stream
from robust_clip._src.tau_rule import DEFAULT_RULE, TauRule
from robust_clip.data.dataset import Split
from robust_clip.data.features.pieces import Piece
from robust_clip.data.features.scaling import Scaling
from robust_clip.fit.candidates import Candidate
from robust_clip.methods import Supervised
from robust_clip.models import MODELS, mlp
from robust_clip.models.model import Model, Problem
from robust_clip.training import calls, clips, loop, optimizers, schedules
from robust_clip.training.job import Data, Job
from robust_clip.training.objectives import OBJECTIVES
from robust_clip.training.perturbation import Perturbation
from robust_clip.training.progress import Arrays, flatten

# A smaller set is repeated up to this size, so that every call to the device is a full one.
_ROWS_PER_PASS = 16384


def _auto_or_none(tau: chex.Numeric, num_classes: int, _: object) -> optax.GradientTransformation:
    """The automatic tau, which an infinite `tau` turns off without another compilation."""
    steepness = jnp.where(jnp.isinf(tau), 0, jnp.asarray(DEFAULT_RULE.steepness))
    return auto_cl_clip(num_classes, rule=TauRule(steepness=steepness))


_AUTO_OR_NONE = clips.Clip(_auto_or_none, needs="link")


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
    def architecture(self) -> dict[str, Any]:
        return (
            {"model": "lenet", "hidden": None}
            if self.pictures
            else {"model": "mlp", "hidden": [128, 128]}
        )


def is_wide(split: Split) -> bool:
    """Whether these are like embeddings, which are costly to multiply and quick to learn."""
    return len(split.example_shape) == 1 and split.example_shape[0] > 256


def network(architecture: dict[str, Any], num_classes: int) -> Model:
    settings = {"hidden": tuple(architecture["hidden"] or ()), "dropout": 0.0}
    return MODELS[architecture["model"]].make(settings, Problem((), num_classes))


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
    pieces: list[Piece],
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
        pieces if candidate.pieces else [],
        candidate.input_noise,
    )
    data = Data(repeated, num_classes, scaling, perturbation=perturbation)
    model, objective = network(budget.architecture, num_classes), OBJECTIVES[budget.objective]
    return Job(model, Supervised(), optimizer, data, schedule, objective, budget.seed)


def _tau(candidate: Candidate, num_classes: int) -> schedules.Curve:
    if not candidate.symmetric:
        return schedules.constant(0.0 if candidate.clip else np.inf)
    # At about 2K a label at chance is not clipped. It falls to 1 over the first 30% of the steps.
    first = max(1.0, 2.0 * num_classes - 4)
    return lambda steps, plan: first ** np.maximum(1 - steps / plan.steps / 0.3, 0)
