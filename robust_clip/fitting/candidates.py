"""The recipes that `fit` compares, and how one is trained on one fold."""

import dataclasses
import math
from typing import Any

import numpy as np

from robust_clip._auto import starting_tau
from robust_clip._errors import DivergenceError
from robust_clip._random import stream
from robust_clip.data.dataset import Dataset, Split
from robust_clip.features.pieces import Piece, append
from robust_clip.features.scaling import Scaling
from robust_clip.training import devices, feed
from robust_clip.training.program import Numbers, Program
from robust_clip.workflows.config import Config
from robust_clip.workflows.task import Task

# A smaller set is repeated up to this size, so that every call to the device is a full one.
_ROWS_PER_PASS = 16384


@dataclasses.dataclass(frozen=True)
class Candidate:
    """One recipe.

    Attributes:
      tau: Where CL-clipping's falling tau ends, or None for no clipping.
      input_noise: Deviation of the Gaussian noise added to the standardised inputs.
      swaps: The chance that each input is replaced by that of another row.
      lasso: Strength of a group lasso on the inputs. It shrinks with the number of examples.
      decay: Strength of L2 on all weights, which shrinks likewise.
      pieces: Whether the network also sees each feature cut at its quartiles.
      long: Whether it trains for twice the steps.
    """

    tau: float | None = None
    input_noise: float = 0.0
    swaps: float = 0.0
    lasso: float = 0.0
    decay: float = 0.0
    pieces: bool = False
    long: bool = False

    @property
    def name(self) -> str:
        parts = [f"CL-clipping to tau {self.tau:g}" if self.tau else "cross-entropy"]
        for field in ("input_noise", "swaps", "lasso", "decay"):
            if value := getattr(self, field):
                parts.append(f"{field.replace('_', ' ')} {value:g}")
        parts += ["quartiles"] * self.pieces + ["long"] * self.long
        return "plain cross-entropy" if self == Candidate() else ", ".join(parts)

    def suited_to(self, config: Config, pieces: list[Piece]) -> "Candidate":
        """The recipe as it can be run, so that its name tells the truth."""
        return dataclasses.replace(
            self,
            # BER and AUC need a symmetric loss, and at tau 1 the clipped loss is the sigmoid loss.
            tau=1.0 if self.tau and config.objective != "accuracy" else self.tau,
            lasso=self.lasso if config.model == "mlp" else 0.0,
            pieces=self.pieces and bool(pieces),
        )


# The first round sets loose recipes against tight ones, to learn whether the danger is
# underfitting or overfitting. The second round spends the rest of the time on that side.
LOOSE = (Candidate(), Candidate(2, input_noise=0.2))
TIGHT = (Candidate(1, input_noise=0.3, lasso=3), Candidate(input_noise=0.8, lasso=3, decay=3))
MORE_LOOSE = (
    Candidate(2, input_noise=0.3, lasso=0.5, pieces=True, long=True),
    Candidate(input_noise=0.1, lasso=0.3, long=True),
)
MORE_TIGHT = (
    Candidate(1, input_noise=0.5, swaps=0.15, lasso=3, pieces=True),
    Candidate(1, swaps=0.3, lasso=3),
    Candidate(swaps=0.15, lasso=0.3),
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
    candidate: Candidate,
    config: Config,
    split: Split,
    scaling: Scaling,
    pieces: list[Piece],
    num_classes: int,
) -> dict[str, Any]:
    """The parameters after training on `split`, through the same feed and step as every run."""
    if candidate.long:
        steps = 2 * (config.max_steps or 0)
        config = dataclasses.replace(config, epochs=steps, max_steps=steps)
    shape = (split.example_shape[0] + len(pieces),) if candidate.pieces else split.example_shape
    program = program_of(config, shape, num_classes)
    numbers = Numbers.of(config, scaling)._replace(
        weight_decay=np.float32(candidate.decay * 3 / len(split)),
        input_penalty=np.float32(candidate.lasso * 0.1 / math.sqrt(len(split))),
    )
    numbers = devices.replicate(numbers)
    repeated = split.take(np.tile(np.arange(len(split)), math.ceil(_ROWS_PER_PASS / len(split))))
    dataset, unknown = Dataset(repeated, None, ()), np.zeros(len(repeated), bool)
    task = Task(config, dataset, "", repeated, unknown, None, repeated, (), scaling)
    plan, random = feed.Plan.of(task), stream(config.seed, "input noise")
    # Rows of fixed tables stand in for fresh draws, which would take longer than the step.
    rows = int(np.clip(2**18 // math.prod(shape), 64, 4096))
    noise = (candidate.input_noise * random.standard_normal((rows, *shape))).astype(np.float32)
    swapped = random.random_sample((rows, *split.example_shape)) < candidate.swaps

    state, run = devices.initializer(program)(numbers), devices.trainer(program)
    for batches, count in feed.stacks(task, plan, 0):
        x = batches.x
        x = scaling.on_host(x.astype(np.float32)) if x.dtype == np.uint8 else x
        if candidate.swaps:  # The rows are shuffled, so a neighbour in the batch is a random one.
            where = swapped[random.randint(rows, size=batches.mask.shape)]
            x = np.where(where, np.roll(x, 1, axis=batches.mask.ndim - 1), x)
        if candidate.pieces:
            x = append(x, pieces)
        if candidate.input_noise:
            x += noise[random.randint(rows, size=batches.mask.shape)]
        tau = _falling_tau(batches.step / plan.steps, num_classes, candidate.tau)
        batches = batches._replace(x=x, tau=tau)
        state, tallies, _ = run(state, numbers, batches, *devices.controls(count))
        if not np.isfinite(devices.fetch(tallies)).all():
            raise DivergenceError(f"Training with {candidate.name} diverged.")
    return devices.fetch(state["params"])


def _falling_tau(progress: np.ndarray, num_classes: int, last: float | None) -> np.ndarray:
    """From where `auto_cl_clip` starts, down to `last` over the first 30% of the steps.

    That rule itself did no better here, where the length is known, and costs a compilation.
    """
    if last is None:
        return np.full(progress.shape, np.inf, np.float32)
    first = max(last, starting_tau(num_classes))
    return (first * (last / first) ** np.minimum(progress / 0.3, 1)).astype(np.float32)
