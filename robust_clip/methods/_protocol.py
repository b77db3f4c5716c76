"""What a method is."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias, TypeGuard

import jax
import numpy as np

# Any pytree of arrays; each method has a type of its own for it.
State: TypeAlias = Any
# An array with a leading axis of examples, or a dict of such arrays.
View: TypeAlias = Any


@dataclasses.dataclass(frozen=True)
class Setup:
    """The sizes of a run, which a method is told before it starts.

    Attributes:
      num_examples: How many training examples there are; `Batch.rows` counts up to this.
      num_classes: How many classes there are.
      steps_per_epoch: How many batches make one pass over the examples.
      steps: How many batches the whole run has.
      seed: For anything that the method draws at random.
      held_out: The rows that the trainer keeps for calibration. They are in the batches, so that
        their labels can be judged, but their losses are ignored.
      num_judged: How many classes `Batch.judged_as` ranges over, if not `num_classes`.

    >>> rc.methods.Setup(num_examples=1000, num_classes=10, steps_per_epoch=8, steps=240).seed
    0
    """

    num_examples: int
    num_classes: int
    steps_per_epoch: int
    steps: int
    seed: int = 0
    held_out: tuple[int, ...] = ()
    num_judged: int | None = None


def _no_views(kind: str, draw: int = 0) -> View:
    raise TypeError("This batch has no inputs. The trainer gives them to `objective`, not `apply`.")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """What a method knows of one step's examples.

    Attributes:
      labels: The given class of each example, which may be wrong. A method that declares
        `takes_unlabelled = True` also gets the rows that have no label, with -1.
      rows: Each example's number, the same in every epoch. Padding has `num_examples`, which is
        out of range, so that `state.at[rows].set(...)` passes over it.
      step: How many steps came before this one.
      mask: False for the padding that fills an epoch's last batch. Its loss is ignored.
      key: A random key for this step, the same on every device.
      view: In `objective`, `view(kind)` is the model's input: "plain" is not augmented, "weak" is
        augmented as --augment says, and "strong" heavily. `view(kind, 1)` is a second draw.
      judged_as: The class among whose labels each is to be judged, if that is not the label itself.
        Tag h with the value y has 2h + y, and all preferences have 0.

    >>> rc.methods.Batch(labels=jnp.array([2, 0]), rows=jnp.array([17, 4]), step=0).mask
    True
    """

    labels: jax.Array
    rows: jax.Array
    step: jax.Array | int
    mask: jax.Array | bool = True
    key: jax.Array | None = None
    view: Callable[..., View] = dataclasses.field(
        default=_no_views, repr=False, metadata={"static": True}
    )
    judged_as: jax.Array | None = None


class Net(Protocol):
    """The model, as `objective` gets it. Its input may be a view, or anything made from views.

    >>> def agreement(net: rc.methods.Net, batch):
    ...     target = jax.nn.softmax(net.average(batch.view("weak")))
    ...     return optax.softmax_cross_entropy(net(batch.view("strong")), target)
    """

    def __call__(self, x: View, /) -> jax.Array:
        """Logits in training mode, with gradients. It may be called more than once."""

    def average(self, x: View, /) -> jax.Array:
        """Logits of a moving average of the weights, in evaluation mode, with no gradient."""

    def features(self, x: View, /) -> jax.Array:
        """The input of the model's last dense layer, in training mode, with gradients."""


class Predict(Protocol):
    """What `end_epoch` gets: all training rows' logits or features, in the order of their rows."""

    def __call__(self, features: bool = False) -> np.ndarray: ...


class Method(Protocol):
    """A way of turning logits into losses, which may keep state from step to step.

    The state is any pytree of arrays. The trainer checkpoints it, and shows `apply` the whole
    batch however many devices share it. docs/extending.md lists the optional members.

    >>> class Counting:
    ...     def init(self, setup):
    ...         return jnp.zeros(setup.num_examples)
    ...     def apply(self, logits, batch, visits):
    ...         losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels)
    ...         return losses, visits.at[batch.rows].add(1)
    """

    def init(self, setup: Setup, /) -> State:
        """The state before the first step."""

    def apply(self, logits: jax.Array, batch: Batch, state: State, /) -> tuple[jax.Array, State]:
        """One loss for each row of `logits`, and the next state."""


class ModelMethod(Protocol):
    """A method that calls the model itself, on whichever views of the batch it likes.

    >>> class StrongViews:
    ...     def init(self, setup):
    ...         return ()
    ...     def objective(self, net, batch, state):
    ...         return rc.phuber_cross_entropy(net(batch.view("strong")), batch.labels, 2.0), state
    """

    def init(self, setup: Setup, /) -> State:
        """The state before the first step."""

    def objective(self, net: Net, batch: Batch, state: State, /) -> tuple[jax.Array, State]:
        """One loss for each example of the batch, and the next state."""


class MarginMethod(Method, Protocol):
    """A method whose loss is elementwise in its terms, which the slope clips and AUC need.

    It declares so with `gives_margins = True`. The trainer then uses these in place of `apply`.
    """

    @property
    def loss(self) -> Callable[[jax.Array, jax.Array], jax.Array]: ...

    @property
    def label_smoothing(self) -> float: ...

    def terms(self, logits: jax.Array, labels: jax.Array | None, /) -> jax.Array:
        """The margins of these labels, or else of every class."""

    @property
    def slope_loss(self) -> Callable[[jax.Array], jax.Array]:
        """The elementwise loss of the terms, whose slope a clip sees."""


AnyMethod: TypeAlias = Method | ModelMethod


def gives_margins(method: object) -> TypeGuard[MarginMethod]:
    return getattr(method, "gives_margins", False)


def takes_unlabelled(method: object) -> bool:
    """Whether it has a loss for a row with no label, whose label is -1."""
    return getattr(method, "takes_unlabelled", False)


def takes_any_label(method: object) -> bool:
    """Whether it needs only one network's logits, so a tag, word or pair can be its example."""
    needs_more = calls_model(method) or hasattr(method, "end_epoch")
    needs_more = needs_more or getattr(method, "needs_classes", False)
    return not needs_more and getattr(method, "networks", 1) == 1


def calls_model(method: object) -> TypeGuard[ModelMethod]:
    return not hasattr(method, "apply")
