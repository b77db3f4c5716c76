"""What the trainer needs of a network, and what --model needs to know of one."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from robust_clip._src.errors import InputError
from robust_clip._src.fields import Choice, Count, Flag, Part, Values
from robust_clip.models.augmentation import Shift, strong
from robust_clip.models.pretrained.hub import Snapshot
from robust_clip.targets import Target

# Nested containers of arrays. Python's types cannot say which containers, so these are names only.
Tree: TypeAlias = Any
# An array with a leading axis of examples, or a dict of such arrays.
Inputs: TypeAlias = Any
Weights = dict[str, Tree]
FLOAT32 = np.dtype(np.float32)
COLLECTIONS = ("params", "batch_stats")
Dropout = Annotated[Part, Flag("Dropout rate after each hidden dense layer.")]
Width = Annotated[Count, Flag("Channels in the first stage.")]


def fold_each(keys: jax.Array, number: int | jax.Array) -> jax.Array:
    """For each example's key, another that is independent of it."""
    return jax.vmap(jax.random.fold_in, (0, None))(keys, number)


class Randomness(NamedTuple):
    """The keys of one training step. Neither depends on how devices share the batch."""

    step: jax.Array
    examples: jax.Array

    def fold_in(self, number: int) -> "Randomness":
        """Independent keys, for another network or another pass through the same one."""
        return Randomness(jax.random.fold_in(self.step, number), fold_each(self.examples, number))


def count_rows(x: Inputs) -> int:
    return len(jax.tree.leaves(x)[0])


def blank_inputs(rows: int, example_shape: tuple[int, ...], dtype: np.dtype) -> Inputs:
    """The shapes of some inputs. A type with named fields stands for a dict of arrays."""
    if dtype.names is None:
        return jax.ShapeDtypeStruct((rows, *example_shape), jax.dtypes.canonicalize_dtype(dtype))
    return {
        name: blank_inputs(rows, (*example_shape, *dtype[name].shape), dtype[name].base)
        for name in dtype.names
    }


@dataclasses.dataclass(frozen=True)
class Model:
    """A Flax module, called as `module(x, keys)`. `keys` is one per example, or None to evaluate.

    Attributes:
      module: Gives a logit for each class, or for two classes perhaps one score.
      batch_norm: Whether the examples of a batch affect each other.
      examples_per_call: About a second's work for a CPU. A run can stop only between calls.
      sample_size: How many real examples the module needs to see in order to start.
      dtype: What it computes in.
      input_type: That of its inputs, which only under --scale=none is not float32.
    """

    module: nn.Module
    batch_norm: bool = False
    examples_per_call: int = 16384
    sample_size: int = 1
    dtype: str = "float32"
    input_type: np.dtype = FLOAT32

    def init(self, key: jax.Array, x: Inputs) -> Weights:
        variables = self.module.init(key, x.astype(jnp.float32))
        return {name: variables.get(name, {}) for name in COLLECTIONS}

    def apply(
        self, weights: Weights, x: Inputs, random: Randomness | None = None
    ) -> tuple[jax.Array, Tree]:
        """The outputs and the next batch statistics. Without `random`, in evaluation mode."""
        keys = random and random.examples
        outputs, changed = self.module.apply(
            weights, x.astype(self.dtype), keys, mutable=["batch_stats"]
        )
        return outputs, changed.get("batch_stats", {})

    def features(
        self, weights: Weights, x: Inputs, random: Randomness | None = None
    ) -> tuple[jax.Array, Tree]:
        """Like `apply`, but gives the input of the last `nn.Dense` that the module calls."""
        seen = []

        def note(
            call: Callable[..., Tree],
            args: Tree,
            kwargs: Tree,
            context: nn.module.InterceptorContext,
        ) -> Tree:
            if isinstance(context.module, nn.Dense) and context.method_name == "__call__":
                seen.append(args[0] if args else kwargs["inputs"])
            return call(*args, **kwargs)

        with nn.intercept_methods(note):
            batch_stats = self.apply(weights, x, random)[1]
        if not seen or len(seen[-1]) % count_rows(x):
            raise InputError(
                "The method asks for features, which are the input of the model's last nn.Dense. "
                "This model has no such layer with a row for each example."
            )
        # A model that averages over mirror images has a block of rows for each of them.
        blocks = seen[-1].astype(jnp.float32).reshape(-1, count_rows(x), *seen[-1].shape[1:])
        return blocks.mean(0), batch_stats

    def combine(self, outputs: jax.Array) -> jax.Array:
        """What the model predicts, as [examples, outputs]."""
        return outputs

    def strong_view(self, x: Inputs, keys: jax.Array, weak_mirrors: bool) -> Inputs:
        return strong(x, keys, weak_mirrors)

    def constants(self) -> Tree:
        """Arrays that the model reads and never changes, which no checkpoint need hold."""
        return None

    def given(self, constants: Tree) -> "Model":
        """The model with its `constants` as a program's arguments, and not a part of its code."""
        return self


@dataclasses.dataclass(frozen=True, kw_only=True)
class Committee(Model):
    """Copies of a model, started apart. It predicts the mean of [examples, copies, outputs]."""

    member: Model
    size: int

    # Not by `module`, as a dataclass would: a user's need not be hashable.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Committee) and (self.member, self.size) == (
            other.member,
            other.size,
        )

    def __hash__(self) -> int:
        return hash((self.member, self.size))

    @staticmethod
    def of(member: Model, size: int) -> Model:
        shared = {field.name: getattr(member, field.name) for field in dataclasses.fields(Model)}
        return member if size == 1 else Committee(**shared, member=member, size=size)

    def init(self, key: jax.Array, x: Inputs) -> Weights:
        each = [self.member.init(own, x) for own in jax.random.split(key, self.size)]
        return {name: [weights[name] for weights in each] for name in COLLECTIONS}

    def apply(
        self, weights: Weights, x: Inputs, random: Randomness | None = None
    ) -> tuple[jax.Array, Tree]:
        return self._of_each(self.member.apply, weights, x, random)

    def features(
        self, weights: Weights, x: Inputs, random: Randomness | None = None
    ) -> tuple[jax.Array, Tree]:
        return self._of_each(self.member.features, weights, x, random)

    def _of_each(
        self,
        apply: Callable[..., tuple[jax.Array, Tree]],
        weights: Weights,
        x: Inputs,
        random: Randomness | None,
    ) -> tuple[jax.Array, Tree]:
        def run(index: int) -> tuple[jax.Array, Tree]:
            own = {name: weights[name][index] for name in COLLECTIONS}
            return apply(own, x, random and random.fold_in(index))

        outputs, statistics = zip(*map(run, range(self.size)), strict=True)
        return jnp.stack(outputs, 1), list(statistics)

    def combine(self, outputs: jax.Array) -> jax.Array:
        return outputs.mean(1)

    def strong_view(self, x: Inputs, keys: jax.Array, weak_mirrors: bool) -> Inputs:
        return self.member.strong_view(x, keys, weak_mirrors)

    def constants(self) -> Tree:
        return self.member.constants()

    def given(self, constants: Tree) -> Model:
        return dataclasses.replace(self, member=self.member.given(constants))


@dataclasses.dataclass(frozen=True)
class Problem:
    """What a network and its recipe may depend on.

    Attributes:
      example_shape: [features], or [height, width, channels]. Of a pair, that of one item.
      target: What a label is, and so how many outputs there are.
      axis_name: The device axis that splits each batch, if any.
      channel_added: Whether the data had no channel axis of its own.
      input_type: That of the inputs, as they will reach the network.
      pretrained: For --model=hf:NAME, the model that the data was prepared for.
      window: If that model is to give an output for each token, the most that it reads at once.
    """

    example_shape: tuple[int, ...]
    target: Target
    axis_name: str | None = None
    channel_added: bool = False
    input_type: np.dtype = FLOAT32
    pretrained: Snapshot | None = None
    window: int | None = None

    @property
    def colour(self) -> bool:
        return len(self.example_shape) == 3 and self.example_shape[-1] == 3

    @property
    def native(self) -> bool:
        """Whether to use XLA's convolution, which is slow on a CPU."""
        return jax.default_backend() != "cpu"


@dataclasses.dataclass(frozen=True)
class Architecture(Choice):
    """One value of --model. `build` takes a Problem, and gives a Model.

    Attributes:
      recipe_for: The defaults that depend on the problem. `learning_rates` is by optimiser: a
        number, or a function of the settings. `decay_shares` puts the steps of a schedule at
        shares of the run.
      smallest_image: The fewest pixels a side that it takes, or None if it takes vectors too.
      shift: How --augment moves an image.
      narrow: Whether its products are too small for XLA to share among a CPU's cores.
      decays_vectors: Whether weight decay reaches biases and the scales of norms.
    """

    recipe_for: Callable[[Problem], Values] = lambda _: {}
    smallest_image: int | None = None
    shift: Shift = dataclasses.field(default_factory=Shift)
    narrow: bool = False
    decays_vectors: bool = True
