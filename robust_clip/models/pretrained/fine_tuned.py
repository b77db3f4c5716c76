"""A pretrained model as the trainer sees it, and the recipe of --model=hf:NAME."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Annotated, cast

import jax
import jax.numpy as jnp

from robust_clip._src.errors import Incompatible
from robust_clip._src.fields import Flag, Must, Values
from robust_clip.models import augmentation
from robust_clip.models.model import (
    Architecture,
    Inputs,
    Model,
    Problem,
    Randomness,
    Tree,
    Weights,
    fold_each,
)
from robust_clip.models.pretrained import resnet
from robust_clip.models.pretrained.checkpoint import Checkpoint, Params
from robust_clip.models.pretrained.embeddings import PADDING
from robust_clip.models.pretrained.hub import Snapshot
from robust_clip.models.pretrained.transformer import HEAD, Transformer

PREFIX = "hf:"


@dataclasses.dataclass(frozen=True, kw_only=True)
class FineTuned(Model):
    """A transformer whose weights are those of the parts that learn. The others are constants.

    Attributes:
      module: The parts that run. If it starts after the first, it takes their outputs.
      checkpoint: Where the constants and the starting weights come from.
      first_learning: The index of the first part that learns.
      bound: The constants, within a compiled program.
    """

    module: Transformer
    checkpoint: Checkpoint
    first_learning: int = 0
    bound: Params | None = dataclasses.field(default=None, compare=False, repr=False)

    @property
    def snapshot(self) -> Snapshot:
        return self.checkpoint.snapshot

    @property
    def frozen(self) -> Transformer:
        """The parts that run and do not learn. They have no dropout."""
        return self.module.clone(stop=self.first_learning, dtype=self.dtype)

    @property
    def learning(self) -> Transformer:
        return self.module.clone(start=self.first_learning, dtype=self.dtype)

    def after_frozen(self) -> "FineTuned":
        """The same model, for inputs that have been through the frozen parts already."""
        module = self.module.clone(start=self.first_learning)
        per_call = Model.examples_per_call if module.parts == [HEAD] else self.examples_per_call
        return dataclasses.replace(self, module=module, examples_per_call=per_call)

    def pretrained(self) -> Params:
        """What the checkpoint has for the parts that learn."""
        return self.checkpoint.params(self.learning)

    def constants(self) -> Params | None:
        return _params(self.checkpoint, self.frozen) if self.frozen.parts else None

    def given(self, constants: Params | None) -> "FineTuned":
        return dataclasses.replace(self, bound=constants)

    def init(self, key: jax.Array, x: Inputs) -> Weights:
        states = self._states(x[:, : self.module.window])
        return {"params": self.learning.init(key, states)["params"], "batch_stats": {}}

    def apply(
        self, weights: Weights, x: Inputs, random: Randomness | None = None
    ) -> tuple[jax.Array, Tree]:
        def run(x: jax.Array, keys: jax.Array | None) -> jax.Array:
            params = {"params": weights["params"]}
            return cast(jax.Array, self.learning.apply(params, self._states(x), keys))

        keys, window = random.examples if random else None, self.module.window
        if window and x.shape[1] > window:
            return _by_windows(run, x, keys, window), {}
        return run(x, keys), {}

    def strong_view(self, x: Inputs, keys: jax.Array, weak_mirrors: bool) -> Inputs:
        """A text loses some tokens, which become padding. The first stays: the head reads it."""
        is_pooled = x.ndim == 2 and self.module.start
        if not self.module.reads_text or is_pooled:
            return super().strong_view(x, keys, weak_mirrors)
        kept = augmentation.mask(jnp.ones(x.shape[:2], bool), keys).at[:, 0].set(True)
        return jnp.where(kept[..., None], x, 0) if x.ndim == 3 else jnp.where(kept, x, PADDING)

    def _states(self, x: Inputs) -> jax.Array:
        if not self.frozen.parts:
            return x
        params = jax.tree.map(jnp.asarray, self.bound or self.constants())
        return cast(jax.Array, self.frozen.apply({"params": params}, x))


def _by_windows(
    run: Callable[[jax.Array, jax.Array | None], jax.Array],
    x: jax.Array,
    keys: jax.Array | None,
    window: int,
) -> jax.Array:
    """Runs one window after another, and again for the gradient, so memory is that of one."""
    length, filling = x.shape[1], PADDING if x.ndim == 2 else 0
    count = math.ceil(length / window)
    room = [(0, 0), (0, count * window - length), (0, 0)][: x.ndim]
    x = jnp.pad(x, room, constant_values=filling).reshape(len(x), count, window, *x.shape[2:])

    @jax.checkpoint
    def of_window(index: jax.Array) -> jax.Array:
        return run(x[:, index], None if keys is None else fold_each(keys, index))

    outputs = jax.lax.map(of_window, jnp.arange(count)).swapaxes(0, 1)
    return outputs.reshape(len(x), count * window, -1)[:, :length]


@functools.lru_cache(1)  # A run asks many times, and so do the runs of a sweep.
def _params(checkpoint: Checkpoint, network: Transformer) -> Params:
    return checkpoint.params(network)


def _snapshot(problem: Problem) -> Snapshot:
    assert problem.pretrained
    return problem.pretrained


def _build(
    problem: Problem,
    train_layers: Annotated[
        int | None,
        Must("a whole number of 0 or more", lambda count: count >= 0),
        Flag("Only the top N layers and the head learn; by default everything does."),
    ] = None,
) -> Model:
    if resnet.describes(snapshot := _snapshot(problem)):
        if train_layers is not None:
            raise Incompatible(
                f"--train_layers is for transformers, and {snapshot.name} is a ResNet. Use "
                "--freeze to keep some of its layers as they are."
            )
        classes = problem.target.width
        return resnet.PretrainedResNet.of(snapshot, classes, problem.axis_name, problem.native)
    checkpoint, width = Checkpoint(snapshot), problem.target.width
    network = (
        checkpoint.tagger(width, problem.window) if problem.window else checkpoint.network(width)
    )
    if train_layers is not None and train_layers > network.depth:
        raise Incompatible(
            f"--train_layers={train_layers}: {checkpoint.snapshot.name} has {network.depth} layers."
        )
    if train_layers is None:
        first = "embeddings"
    else:
        first = f"layer{network.depth - train_layers}" if train_layers else HEAD
    return FineTuned(
        module=network,
        checkpoint=checkpoint,
        first_learning=network.parts.index(first),
        examples_per_call=1,  # One batch, so that each call has a length of its own.
        input_type=problem.input_type,
    )


def learning_rate(
    network: Transformer,
    train_layers: int | None,
    of_text: float = 0.04,
    of_pictures: float = 0.01,
    of_head_alone: float = 1e-3,
) -> float:
    """Adam's rate for the body, to two digits.

    Adam moves each weight by about the rate, so a layer's output moves in step with its width,
    and the moves of several layers add up as a random walk does.

    Args:
      network: The whole model.
      train_layers: How many layers learn, or None for all.
      of_text: The rate times the width. It gives BERT-base 5e-5, the largest that its paper tries.
      of_pictures: Likewise. Features that were learnt without labels are more easily spoilt.
      of_head_alone: The rate where there is no body to spoil.
    """
    if train_layers == 0:
        return of_head_alone
    rate = (of_text if network.reads_text else of_pictures) / network.design.width
    return float(f"{rate * math.sqrt(network.depth / (train_layers or network.depth)):.2g}")


def _recipe(problem: Problem) -> Values:
    if resnet.describes(snapshot := _snapshot(problem)):
        return {"learning_rates": resnet.LEARNING_RATES}
    network = Checkpoint(snapshot).network(problem.target.width)

    def rate(settings: Values) -> float:
        return learning_rate(network, settings.get("train_layers"))

    def ten_times(settings: Values) -> float:
        """SGD's steps are not normalised, and `muon` gives all but convolutions a slower Adam."""
        return float(f"{10 * rate(settings):.2g}")

    rates = dict.fromkeys(("adamw", "adam", "amsgrad"), rate)
    return {"learning_rates": rates | dict.fromkeys(("sgd", "heavy_ball", "muon"), ten_times)}


PRETRAINED = Architecture(
    _build,
    {"optimizer": "adamw", "schedule": "linear", "epochs": 5, "batch_size": 32},
    enables={"head_rate": 10.0, "warmup_share": 0.1},
    recipe_for=_recipe,
    shift=augmentation.Shift(8, "reflect"),
    decays_vectors=False,
)
