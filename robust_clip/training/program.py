"""What a training step takes: the program, the state and one device's part of a batch."""

import dataclasses
from typing import NamedTuple

import chex
import jax
import optax

from robust_clip.methods._protocol import AnyMethod
from robust_clip.models.augmentation import Shift
from robust_clip.models.model import Inputs, Tree, Weights
from robust_clip.training.classifier import Network
from robust_clip.training.mixup import Partner
from robust_clip.training.objectives import Objective
from robust_clip.training.optimizers import Optimizer, static
from robust_clip.training.perturbation import Perturbation


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Program:
    """What is constant over a run. Runs that differ only in its numbers share one compilation.

    Attributes:
      average_decay: That of the moving average of the weights, or None if the run keeps none.
      shift: How the weak view moves an image, or None if it leaves the inputs as they are.
      strong: Whether the strong view takes the place of the weak one.
      axis_name: The device axis that splits each batch, or None on one device.
    """

    network: Network
    optimizer: Optimizer
    seed: chex.Numeric
    perturbation: Perturbation | None
    average_decay: chex.Numeric | None
    method: AnyMethod = static()
    objective: Objective = static()
    num_classes: int = static()
    batch_size: int = static()
    shift: Shift | None = static()
    strong: bool = static()
    axis_name: str | None = static()

    def chain(
        self, learning_rate: chex.Numeric, tau: chex.Numeric
    ) -> optax.GradientTransformationExtraArgs:
        return self.optimizer.chain(learning_rate, tau, self.num_classes, self.axis_name)


class TrainState(NamedTuple):
    """All the arrays that a step changes. Checkpoints store them under these names.

    Attributes:
      params: The model's parameters.
      batch_stats: What the model keeps and does not learn, such as BatchNorm's statistics.
      optimizer: The state of each stage of the optimiser, by name. The first is "clip".
      method: The method's own state.
      ema: The moving average of the weights, if --ema or the method asks for one.
      examples: With --example_history, each row's visits, summed margin and times clipped.
    """

    params: Tree
    batch_stats: Tree
    optimizer: Tree
    method: Tree = ()
    ema: Weights | None = None
    examples: chex.Array | None = None

    @property
    def weights(self) -> Weights:
        return {"params": self.params, "batch_stats": self.batch_stats}


class DeviceBatch(NamedTuple):
    """One device's part of one step. On the host, each field has axes of devices and steps too.

    Attributes:
      x: Features: raw if they are bytes, and otherwise already scaled.
      labels: The given classes.
      rows: Each example's number in the training set, or for padding that set's size.
      mask: False for padding.
      taught: False for padding, and for the rows that are held out for calibration.
      corrupted: Whether noise changed the label. It is tallied, and never learnt from.
      places: Each example's place in the whole batch, from which its random key derives.
      step: The number of steps before this one.
      learning_rate: The schedule's value at this step.
      tau: The clip's threshold at this step, unless it sets its own.
      partner: With --mixup, the example that is blended into each.
      targets: With --judge, each class's share of each example, in place of its label.
    """

    x: Inputs
    labels: chex.Array
    rows: chex.Array
    mask: chex.Array
    taught: chex.Array
    corrupted: chex.Array
    places: chex.Array
    step: chex.Array
    learning_rate: chex.Array
    tau: chex.Array
    partner: Partner | None = None
    targets: chex.Array | None = None
