"""All that training, evaluation and prediction ask about a kind of label.

An example has one label or several, so labels are integers of shape [examples, ...]. Each label
takes one of a few values, and the logits, [examples, ..., values], have a column for each value.
A class has no axis in place of the dots, and tags and words have one. A negative label is padding.
The shapes after the axis of examples are the same for every batch of a run.
"""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, Self, TypeVar

import jax
import numpy as np

from robust_clip._src.errors import listing
from robust_clip._src.margins import per_class
from robust_clip.targets import calibration

# For what runs both in the step and on the host.
Array = TypeVar("Array", jax.Array, np.ndarray)
# (logits, labels) to each label's margin. With None for labels, to the margin of every value.
Margin = Callable[[jax.Array, jax.Array | None], jax.Array]


class Labels(NamedTuple):
    """The labels of one device's part of a batch.

    Attributes:
      given: The labels as the data has them, [examples, ...].
      weights: How much each example counts, from `Target.weights`.
      soft: If not None, it is learnt in place of `given`: the share that each value has of each
        label, [examples, ..., values].
    """

    given: jax.Array
    weights: jax.Array
    soft: jax.Array | None = None


class Terms(NamedTuple):
    """A batch's risk is the weighted mean of a loss of these margins. The three have one shape.

    Attributes:
      margins: One number for each thing that can be right or wrong, [examples, ...].
      classes: The class of each, since the automatic clip judges it among those of its class. With
        None, all are judged together.
      weights: How much each counts. Padding has 0, and any finite margin.
    """

    margins: jax.Array
    classes: jax.Array | None
    weights: jax.Array


class ByClass(NamedTuple):
    """Each class's recall, or None if it has no example, and a warning if any class is lost."""

    recall: dict[str, float | None]
    warnings: list[str]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Combination:
    """What else a run uses, which a target may refuse. A text is the flag that a message quotes.

    Attributes:
      batch_size: The examples in each step.
      method_without_margins: The method, if it gives losses of its own in place of margins.
      loss_of_logits: The loss, if it is not a function of the margin.
      blending: What blends the labels of different classes, such as mixup or a judge.
      per_example_clip: Whether the clip needs the gradient of each example alone.
      label_smoothing: Whether a share of each label is spread over all values.
      example_history: Whether each example's margin is recorded.
    """

    batch_size: int
    method_without_margins: str | None = None
    loss_of_logits: str | None = None
    blending: str | None = None
    per_example_clip: bool = False
    label_smoothing: bool = False
    example_history: bool = False


@dataclasses.dataclass(frozen=True)
class Target(abc.ABC):
    """A kind of label. A subclass writes the abstract methods, and overrides others as it needs.

    It is compiled into the step, so it holds no arrays, and equal targets share one program.

    Attributes:
      num_names: How many names the data's labels have, such as those of its classes.
      metric: The name of the one of its `metrics` by which models are compared.
      heading: What reports call that metric.
      balanced: Whether every class counts the same, however rare it is.
      takes_soft_labels: Whether it can learn from the soft labels that some data has.
      noises: The values of --noise that `corrupt` draws. Those of classes need more than labels,
        so the experiment draws them.
      own_losses: The values of --loss that serve no other target.
    """

    num_names: int
    metric: ClassVar[str] = "accuracy"
    heading: ClassVar[str] = "Accuracy"
    balanced: ClassVar[bool] = False
    takes_soft_labels: ClassVar[bool] = True
    noises: ClassVar[tuple[str, ...]] = ()
    own_losses: ClassVar[tuple[str, ...]] = ()

    # Before a run.

    @classmethod
    def of(cls, names: Sequence[str]) -> Self:
        """The target for data whose labels have these names."""
        return cls(len(names))

    @property
    def num_values(self) -> int:
        """How many values one label can take."""
        return self.num_names

    @property
    def num_classes(self) -> int:
        """How many classes `Terms.classes` ranges over."""
        return self.num_names

    @property
    def outputs(self) -> int:
        """The width of the model's last layer. Two classes share one score, as in both papers."""
        return 1 if self.num_classes == 2 else self.num_classes

    @property
    def width(self) -> int:
        """That of a pretrained model's last layer, or a user's: a column for each name."""
        return self.num_names

    def check_classes(self, names: Sequence[str]) -> None:  # noqa: B027 - by default, any will do.
        """Raises `Incompatible` if it cannot serve data that has these classes."""

    def check(self, run: Combination) -> None:  # noqa: B027
        """Raises `Incompatible` if the run uses something that makes no sense for it."""

    @abc.abstractmethod
    def strata(self, labels: np.ndarray) -> np.ndarray:
        """One class for each example. A split gives each of its parts a fair share of each."""

    def corrupt(self, labels: np.ndarray, kind: str, rate: float, seed: int) -> np.ndarray:
        """The labels after simulated noise of one of its `noises`."""
        raise NotImplementedError

    # In the step, on each device's part of a batch. `axis_name` reaches the other devices' parts.

    def logits(self, outputs: Array) -> Array:
        """The model's outputs, with a last axis that has a column for each value of a label."""
        return per_class(outputs)

    def weights(self, labels: jax.Array, taught: jax.Array, axis_name: str | None) -> jax.Array:
        """How much each example counts.

        `taught` is false or 0 for one that must not count. For the others it is true, or the weight
        that the data gives them.
        """
        return taught

    def one_hot(self, labels: jax.Array) -> jax.Array:
        """Hard labels in the form of soft ones, so that they can be blended or smoothed."""
        return jax.nn.one_hot(labels, self.num_values)

    def judged_as(self, labels: jax.Array) -> jax.Array | None:
        """Each label's class for the automatic clip, or None if that is the label itself."""
        return None

    @abc.abstractmethod
    def terms(
        self, logits: jax.Array, labels: Labels, margin: Margin, axis_name: str | None
    ) -> Terms:
        """What the loss and the clip act on.

        Use `margin` in place of `rc.margin`, and a loss of the logits will work too: it then gives
        that loss's values, which the step passes through.
        """

    def example_means(self, values: jax.Array, labels: Labels) -> jax.Array:
        """From a number for each of these labels' terms to one for each example, for the logs."""
        return values if labels.soft is None else (labels.soft * values).sum(1)

    def predict(self, logits: Array) -> Array:
        """The likeliest value of each label."""
        return logits.argmax(-1)

    # On the host, for a whole split.

    def examples_of_logits(self, labels: np.ndarray) -> np.ndarray:
        """The example to which each row of the split's logits belongs."""
        return np.arange(len(labels))

    def threshold(self, outputs: Callable[[], np.ndarray], labels: np.ndarray) -> float | None:
        """Where the outputs change their verdict, if training does not put that at 0.

        The labels are those of the training set. Calling `outputs` runs the model on all of it.
        """
        return None

    def decision_logits(self, outputs: np.ndarray, threshold: float) -> np.ndarray:
        """The logits that everything below takes: in double precision, with the threshold at 0."""
        return self.logits(outputs.astype(np.float64) - threshold)

    @abc.abstractmethod
    def metrics(self, logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        """How good the predictions are; higher is better. It must give accuracy and `metric`."""

    def logit_scale(self, logits: np.ndarray, labels: np.ndarray) -> float:
        """The factor on the logits that best calibrates them to these held-out labels."""
        counted = labels >= 0
        return calibration.logit_scale(logits[counted], labels[counted], self.balanced)

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """That of each value of each label, from logits that have been scaled."""
        from scipy import special  # noqa: PLC0415 - the first training step need not wait for it.

        return special.softmax(logits, axis=-1)

    def probability_metrics(self, logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        """How good those probabilities are."""
        counted = labels >= 0
        return calibration.scores(logits[counted], labels[counted])

    def by_class(self, predicted: np.ndarray, labels: np.ndarray, names: Sequence[str]) -> ByClass:
        """How each class fares on the test set."""
        predicted, labels = predicted[labels >= 0], labels[labels >= 0]
        present = np.bincount(labels, minlength=len(names)).tolist()
        right = np.bincount(labels, predicted == labels, len(names)).tolist()
        recall = {
            name: right[index] / present[index] if present[index] else None
            for index, name in enumerate(names)
        }
        lost = [repr(names[index]) for index in np.setdiff1d(labels, predicted)]
        warning = (
            f"{len(lost)} of the {len(names)} classes {'is' if len(lost) == 1 else 'are'} never "
            f"predicted on the test set: {listing(lost)}."
        )
        return ByClass(recall, [warning] if lost else [])
