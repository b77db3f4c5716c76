"""Everything that the loop is given: objects, with no flag or file among them."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from robust_clip._src.blocks import LARGE_BYTES
from robust_clip._src.errors import Incompatible
from robust_clip.data import splits
from robust_clip.data.dataset import Rows, Split
from robust_clip.data.features.scaling import Scaling
from robust_clip.data.pictures.damage import Damage
from robust_clip.methods._protocol import AnyMethod, Setup
from robust_clip.models.augmentation import Shift
from robust_clip.models.model import Model, Tree, Weights
from robust_clip.targets import Target
from robust_clip.training import devices
from robust_clip.training.classifier import Network, examples_per_call
from robust_clip.training.mixup import Mixup
from robust_clip.training.optimizers import Optimizer
from robust_clip.training.perturbation import Perturbation
from robust_clip.training.schedules import Plan, Schedule
from robust_clip.training.step import Program

# Calibration fits one number, so a few rows are enough, and the rest are better learnt from.
_MOST_HELD_SHARE, _MOST_HELD_ROWS = 0.05, 500


@dataclasses.dataclass(frozen=True)
class Data:
    """The examples, and how they are varied in training.

    Attributes:
      train: With the given labels, as is `validation`. A row whose one label is -1 has none.
      corrupted: Which training labels are known to be wrong. They are tallied apart.
      intact_only: Whether those are masked, so that the run has as many steps as any other.
      shift: If given, images are moved so, and mirrored.
      strong: Whether methods that would train on the weak view get the strong one.
      mixup: If given, each example is blended with another.
      perturbation: Changes the features of each training batch, and may add to them.
      soft_labels: If given, they are learnt in place of the labels of `train`. See `Labels.soft`.
      weights: If given, how much each row of `train` counts in the mean loss of its batch.
      damage: If the training pictures are streamed, which could not be read. They are masked.
      calibrate: Whether probabilities are fitted, to `validation` or else to `held_out`.
      held_out: Places in `train`. They go through the model and the method, so that their labels
        are judged like any other, but are not learnt from.
      calibrating: Those of them that probabilities are fitted to, if not all.
    """

    train: Split
    scaling: Scaling
    corrupted: np.ndarray | None = None
    validation: Split | None = None
    test: Split | None = None
    intact_only: bool = False
    shift: Shift | None = None
    strong: bool = False
    mixup: Mixup | None = None
    perturbation: Perturbation | None = None
    soft_labels: Rows | None = None
    weights: np.ndarray | None = None
    damage: Damage | None = None
    calibrate: bool = False
    held_out: tuple[int, ...] = ()
    calibrating: tuple[int, ...] = ()

    @functools.cached_property
    def labelled(self) -> np.ndarray | None:
        """Which rows of `train` have a label; None if all do."""
        labels = self.train.labels
        return labels >= 0 if labels.ndim == 1 and labels.min() < 0 else None

    @functools.cached_property
    def calibration(self) -> Split | None:
        """The rows that probabilities are fitted to, if any."""
        if self.held_out:
            return self.train.take(np.array(self.calibrating or self.held_out))
        return self.validation if self.calibrate else None


def most_held_out(size: int) -> int:
    """How many of so many rows calibration may take."""
    return min(int(_MOST_HELD_SHARE * size), _MOST_HELD_ROWS)


def rows_to_hold_out(
    strata: np.ndarray, random: np.random.RandomState, groups: np.ndarray | None
) -> np.ndarray:
    """For `Data.held_out`: a few rows, in whole groups, with a fair share of each stratum."""
    wanted = most_held_out(len(strata))
    group = np.arange(len(strata)) if groups is None else np.unique(groups, return_inverse=True)[1]
    order = splits.stratified_order(splits.class_of_each_group(strata, group), random)
    sizes = np.bincount(group)[order]
    # A large group would take the whole share, and tell no more than one row.
    order, sizes = order[2 * sizes <= wanted], sizes[2 * sizes <= wanted]
    held = np.isin(group, order[sizes.cumsum() <= wanted])
    lost = np.setdiff1d(strata, strata[~held])
    return np.flatnonzero(held & ~np.isin(group, group[np.isin(strata, lost)]))


@dataclasses.dataclass(frozen=True)
class Job:
    """One run.

    Attributes:
      target: What a label is.
      start_from: Takes the model's fresh weights, and gives those that training starts from.
      example_history: Whether to sum each example's margin, and count how often it is clipped.
      average_decay: If given, the run keeps a moving average of the weights, with this decay.
      evaluate_average: Whether that average is scored, beside the weights themselves.
    """

    model: Model
    method: AnyMethod
    optimizer: Optimizer
    data: Data
    schedule: Schedule
    target: Target
    seed: int = 0
    start_from: Callable[[Weights], Weights] | None = None
    example_history: bool = False
    average_decay: float | None = None
    evaluate_average: bool = False

    @functools.cached_property
    def plan(self) -> Plan:
        schedule, size, count = self.schedule, len(self.data.train), jax.device_count()
        batch_size = min(schedule.batch_size, size)
        # A set that is smaller than one batch is evened out with some of its rows again.
        if self.model.batch_norm and batch_size % count and schedule.batch_size % count:
            raise Incompatible(
                f"BatchNorm needs equal shares, and a batch of {batch_size} does not divide among "
                f"{count} devices. Choose a --batch_size that does."
            )
        per_epoch = math.ceil(size / batch_size)
        steps = per_epoch * schedule.epochs
        per_call = examples_per_call(self.model, self.data.train) // batch_size
        per_call = max(1, min(per_call, per_epoch))
        if devices.is_accelerator():
            per_call = _dividing(per_epoch, per_call)
        return Plan(batch_size, per_epoch, min(steps, schedule.max_steps or steps), per_call)

    @functools.cached_property
    def setup(self) -> Setup:
        """To a method, each of an example's labels is an example, and they follow one another."""
        labels, target, plan = self.data.train.labels, self.target, self.plan
        places = math.prod(labels.shape[1:])
        held = places * np.array(self.data.held_out, int)[:, None] + np.arange(places)
        return Setup(
            labels.size,
            target.num_values,
            plan.steps_per_epoch,
            plan.steps,
            self.seed,
            tuple(held.ravel().tolist()),
            None if target.num_classes == target.num_values else target.num_classes,
        )

    @functools.cached_property
    def method_shapes(self) -> Tree:
        """The shape and type of each array of the method's state."""
        init = functools.partial(self.method.init, self.setup)
        if 4 * self.setup.num_examples * self.setup.num_classes >= LARGE_BYTES:
            # It may not fit, so it is not made, unless `init` needs the values of its own arrays.
            with contextlib.suppress(jax.errors.JAXTypeError):
                return jax.eval_shape(init)
        return jax.eval_shape(lambda state: state, jax.tree.map(jnp.asarray, init()))

    @property
    def program(self) -> Program:
        optimizer, decay = jax.tree.map(np.float32, (self.optimizer, self.average_decay))
        return Program(
            network=Network.of(self.model, self.data.scaling),
            optimizer=optimizer,
            seed=np.uint32(self.seed),
            perturbation=self.data.perturbation,
            average_decay=decay,
            method=self.method,
            target=self.target,
            batch_size=self.plan.batch_size,
            shift=self.data.shift,
            strong=self.data.strong,
            axis_name=devices.axis_name(),
        )


def _dividing(per_epoch: int, most: int) -> int:
    """A length of call that divides an epoch, if one is over half of `most`; otherwise `most`.

    An accelerator compiles the step anew for each length, so a short last call doubles that time.
    """
    return next((n for n in range(most, most // 2, -1) if per_epoch % n == 0), most)
