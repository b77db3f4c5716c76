"""Makes a recipe into a job for the one training loop."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import optax

from robust_clip._auto import auto_cl_clip, update_by_class
from robust_clip._descent import starting_tau
from robust_clip._errors import DivergenceError
from robust_clip._random import stream
from robust_clip.data.dataset import Split
from robust_clip.features.pieces import Piece, append
from robust_clip.features.scaling import Scaling
from robust_clip.fitting.candidates import Candidate
from robust_clip.methods import Supervised
from robust_clip.models import MODELS, mlp
from robust_clip.models.model import Model, Problem
from robust_clip.training import clips, loop, optimizers, schedules
from robust_clip.training.job import Data, Job
from robust_clip.training.objectives import OBJECTIVES
from robust_clip.training.progress import Arrays, flatten

# A smaller set is repeated up to this size, so that every call to the device is a full one.
_ROWS_PER_PASS = 16384


def _auto_or_none(tau: Any, num_classes: int, _: Any) -> optax.GradientTransformation:
    """The automatic tau by class, which an infinite `tau` turns off without another compilation."""
    return optax.GradientTransformation(
        auto_cl_clip(num_classes, by_class=True).init,
        lambda grads, state, params=None: update_by_class(grads, state, tau),
    )


_AUTO_OR_NONE = clips.Clip(_auto_or_none, "link", by_class=True)


@dataclasses.dataclass(frozen=True)
class Basis:
    """What all candidates share. They differ only in numbers, so one program serves them all."""

    pictures: bool
    objective: str
    batch_size: int
    steps: int
    seed: int

    @staticmethod
    def of(split: Split, objective: str, seed: int, epochs: int | None) -> "Basis":
        shape, size = split.example_shape, len(split)
        pictures = len(shape) == 3 and min(shape[:2]) >= 16
        batch_size = 64 if pictures or size < 2000 else 128
        if epochs:
            steps = math.ceil(epochs * size / batch_size)
        elif pictures:
            steps = int(np.clip(10 * size // batch_size, 200, 20_000))
        else:
            steps = int(np.clip(25 * size // batch_size, 200, 50_000))
        return Basis(pictures, objective, batch_size, steps, seed)

    @property
    def architecture(self) -> dict[str, Any]:
        return (
            {"model": "lenet", "hidden": None}
            if self.pictures
            else {"model": "mlp", "hidden": [128, 128]}
        )


def network(architecture: dict[str, Any], num_classes: int) -> Model:
    settings = {"hidden": tuple(architecture["hidden"] or ()), "dropout": 0.0}
    return MODELS[architecture["model"]].make(settings, Problem((), num_classes))


def train(
    candidate: Candidate,
    basis: Basis,
    split: Split,
    scaling: Scaling,
    pieces: list[Piece],
    num_classes: int,
) -> Arrays:
    """The parameters after training on `split`, by name."""
    steps, size = basis.steps * (2 if candidate.long else 1), len(split)
    optimizer = optimizers.Optimizer(
        optimizers.adam,
        clips.CL if OBJECTIVES[basis.objective].balanced else _AUTO_OR_NONE,
        penalty=None if basis.pictures else mlp.group_lasso,
        penalty_strength=candidate.lasso * 0.1 / math.sqrt(size),
        weight_decay=candidate.decay * 3 / size,
    )
    schedule = schedules.Schedule(
        basis.batch_size,
        epochs=steps,  # More than enough: max_steps ends the run.
        max_steps=steps,
        learning_rate=2e-3 if basis.pictures else 6e-3,
        decay=schedules.cosine(),
        tau=_tau(candidate, num_classes),
    )
    repeated = split.take(np.tile(np.arange(size), math.ceil(_ROWS_PER_PASS / size)))
    perturb = _perturbation(candidate, basis.seed, split.example_shape, scaling, pieces)
    data = Data(repeated, num_classes, scaling, perturb=perturb)
    model, objective = network(basis.architecture, num_classes), OBJECTIVES[basis.objective]
    try:
        trained = loop.train(
            Job(model, Supervised(), optimizer, data, schedule, objective, basis.seed)
        )
    except DivergenceError as error:
        raise DivergenceError(f"Training with {candidate.name} diverged.") from error
    return flatten(trained.classifier.weights["params"])


def _perturbation(
    candidate: Candidate, seed: int, shape: tuple[int, ...], scaling: Scaling, pieces: list[Piece]
) -> Callable[[np.ndarray], np.ndarray]:
    random = stream(seed, "input noise")
    wide = (shape[0] + len(pieces),) if candidate.pieces else shape
    # Rows of fixed tables stand in for fresh draws, which would take longer than the step.
    rows = int(np.clip(2**18 // math.prod(wide), 64, 4096))
    noise = (candidate.input_noise * random.standard_normal((rows, *wide))).astype(np.float32)
    swapped = random.random_sample((rows, *shape)) < candidate.swaps

    def perturb(x: np.ndarray) -> np.ndarray:
        stack = x.shape[:3]
        x = scaling.on_host(x.astype(np.float32)) if x.dtype == np.uint8 else x
        if candidate.swaps:  # The rows are shuffled, so a neighbour in the batch is a random one.
            x = np.where(swapped[random.randint(rows, size=stack)], np.roll(x, 1, axis=2), x)
        if candidate.pieces:
            x = append(x, pieces)
        if candidate.input_noise:
            x += noise[random.randint(rows, size=stack)]
        return x

    return perturb


def _tau(candidate: Candidate, num_classes: int) -> schedules.Curve:
    if not candidate.symmetric:
        return schedules.constant(0.0 if candidate.clip else np.inf)
    # From where the automatic tau starts, down to 1 over the first 30% of the steps.
    first = starting_tau(num_classes)
    return lambda steps, plan: first ** np.maximum(1 - steps / plan.steps / 0.3, 0)
