"""The recipes that `fit` compares, and how one is trained on one fold."""

import dataclasses
import math
from typing import Any

import numpy as np

from robust_clip._errors import DivergenceError
from robust_clip._random import stream
from robust_clip.data.dataset import Dataset, Split
from robust_clip.data.scaling import Scaling
from robust_clip.training import devices, feed
from robust_clip.training.config import Config
from robust_clip.training.program import Numbers, Program
from robust_clip.training.task import Task

# A smaller set is repeated up to this size, so that every call to the device is a full one.
_ROWS_PER_PASS = 16384


@dataclasses.dataclass(frozen=True)
class Candidate:
    """One recipe.

    Attributes:
      clipped: Whether to CL-clip cross-entropy, with a tau that falls during training.
      input_noise: Deviation of the Gaussian noise added to the standardised inputs.
      penalty: Strength of a group lasso on the inputs together with L2 on all weights. Both
        shrink with the number of examples.
    """

    clipped: bool = False
    input_noise: float = 0.0
    penalty: float = 0.0

    @property
    def name(self) -> str:
        parts = ["CL-clipping" if self.clipped else "cross-entropy"]
        parts += [f"input noise {self.input_noise:g}"] * bool(self.input_noise)
        parts += [f"penalty {self.penalty:g}"] * bool(self.penalty)
        return "plain cross-entropy" if self == Candidate() else ", ".join(parts)


CANDIDATES = (
    Candidate(),
    Candidate(False, 0.2, 0.0),
    Candidate(False, 0.3, 1.0),
    Candidate(False, 0.8, 3.0),
    Candidate(True, 0.2, 0.0),
    Candidate(True, 0.5, 0.0),
    Candidate(True, 0.3, 1.0),
    Candidate(True, 0.8, 3.0),
)


def base_config(split: Split, objective: str, seed: int, epochs: int | None) -> Config:
    """What all candidates share. They differ only in numbers, so one program serves them all."""
    shape, size = split.example_shape, len(split)
    pictures = len(shape) == 3 and min(shape[:2]) >= 16
    batch_size = 64 if pictures or size < 2000 else 128
    if epochs:
        steps = math.ceil(epochs * size / batch_size)
    elif pictures:
        steps = int(np.clip(10 * size // batch_size, 200, 20_000))
    else:
        steps = int(np.clip(25 * size // batch_size, 200, 50_000))
    return Config(
        model="lenet" if pictures else "mlp",
        hidden=None if pictures else (128, 128),
        objective=objective,
        clip="cl",
        optimizer="adam",
        learning_rate=2e-3 if pictures else 6e-3,
        schedule="cosine",
        epochs=steps,  # More than enough: max_steps ends the run.
        max_steps=steps,
        batch_size=batch_size,
        seed=seed,
    )


def program_of(config: Config, example_shape: tuple[int, ...], num_classes: int) -> Program:
    program = Program.of(config, example_shape, num_classes, devices.axis_name())
    return dataclasses.replace(program, penalize_inputs=config.model == "mlp")


def train(
    candidate: Candidate, config: Config, split: Split, scaling: Scaling, num_classes: int
) -> dict[str, Any]:
    """The parameters after training on `split`, through the same feed and step as every run."""
    program = program_of(config, split.example_shape, num_classes)
    numbers = Numbers.of(config, scaling)._replace(
        weight_decay=np.float32(candidate.penalty * 3 / len(split)),
        input_penalty=np.float32(candidate.penalty * 0.1 / math.sqrt(len(split))),
    )
    numbers = devices.replicate(numbers)
    repeated = split.take(np.tile(np.arange(len(split)), math.ceil(_ROWS_PER_PASS / len(split))))
    dataset, unknown = Dataset(repeated, None, ()), np.zeros(len(repeated), bool)
    task = Task(config, dataset, "", repeated, unknown, None, repeated, (), scaling)
    plan, random = feed.Plan.of(task), stream(config.seed, "input noise")
    # Rows of a fixed table stand in for fresh draws, which would take longer than the step.
    rows = int(np.clip(2**19 // math.prod(split.example_shape), 64, 4096))
    table = candidate.input_noise * random.standard_normal((rows, *split.example_shape))
    table = table.astype(np.float32)

    state, run = devices.initializer(program)(numbers), devices.trainer(program)
    for batches, count in feed.stacks(task, plan, 0):
        x = (
            scaling.on_host(batches.x.astype(np.float32))
            if batches.x.dtype == np.uint8
            else batches.x
        )
        if candidate.input_noise:
            x += table[random.randint(rows, size=batches.mask.shape)]
        if candidate.clipped:
            tau = _falling_tau(batches.step / plan.steps, num_classes, config.objective)
            batches = batches._replace(tau=tau)
        state, tallies, _ = run(state, numbers, batches._replace(x=x), *devices.controls(count))
        if not np.isfinite(devices.fetch(tallies)).all():
            raise DivergenceError(f"Training with {candidate.name} diverged.")
    return devices.fetch(state["params"])


def _falling_tau(progress: np.ndarray, num_classes: int, objective: str) -> np.ndarray:
    """From 2K, where nothing is clipped at first, down over the first 30% of the steps.

    For BER and AUC it ends at 1, where the clipped loss is the symmetric sigmoid loss.
    """
    first, last = 2.0 * num_classes, 2.0 if objective == "accuracy" else 1.0
    return (first * (last / first) ** np.minimum(progress / 0.3, 1)).astype(np.float32)
