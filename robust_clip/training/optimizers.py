"""The values of --optimizer, and the chain of which each is a part."""

import dataclasses
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax

from robust_clip._src.clipping import global_clip
from robust_clip._src.fields import Choice
from robust_clip.models.model import Tree
from robust_clip.training import clips, muon

Stages = list[tuple[str, optax.GradientTransformation]]


def static(default: Any = dataclasses.MISSING) -> Any:
    """A field that is compiled into a program. The others are traced, and never recompile it."""
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Optimizer:
    """From a factored gradient to an update. A number left at None has no stage.

    Attributes:
      rule: (this optimiser, learning rate) to the stages that follow the clips.
      clip: The first stage.
      penalty: (gradients, parameters, `penalty_strength`) to gradients with a penalty added.
      global_tau: The threshold of a second, global clip.
      momentum: For the rules that have one.
      weight_decay: Added after any clipping.
      l1_penalty: Likewise.
      frozen: The top-level names of the parameters that never change.
      faster: By top-level name, a factor on the learning rate.
      decays_vectors: Whether weight decay reaches biases and the scales of norms.
    """

    rule: Callable[["Optimizer", chex.Numeric], Stages] = static()
    clip: clips.Clip = static(clips.NONE)
    penalty: Callable[[Tree, Tree, chex.Numeric], Tree] | None = static(None)
    penalty_strength: chex.Numeric = 0.0
    global_tau: chex.Numeric | None = None
    momentum: chex.Numeric = 0.0
    weight_decay: chex.Numeric = 0.0
    l1_penalty: chex.Numeric | None = None
    frozen: tuple[str, ...] = static(())
    faster: dict[str, chex.Numeric] | None = None
    decays_vectors: bool = static(True)

    def chain(
        self,
        learning_rate: chex.Numeric,
        tau: chex.Numeric,
        num_classes: int,
        axis_name: str | None,
    ) -> optax.GradientTransformationExtraArgs:
        """The stages have names because checkpoints store their state under those."""
        stages = [("clip", self.clip.build(tau, num_classes, axis_name))]
        if self.global_tau is not None:
            stages.append(("global_clip", global_clip(self.global_tau)))
        stages += self.rule(self, learning_rate)
        if factors := self.faster:
            stages.append(("faster", optax.stateless(lambda step, _: _scaled(step, factors))))
        return optax.named_chain(*stages)

    def hold_frozen(self, params: Tree) -> Tree:
        """No gradient reaches a frozen parameter, so it costs nothing and counts in no norm."""
        return self._with_frozen(params, jax.lax.stop_gradient(params))

    def apply_updates(self, params: Tree, updates: Tree) -> Tree:
        return self._with_frozen(optax.apply_updates(params, updates), params)

    def _with_frozen(self, params: Tree, source: Tree) -> Tree:
        def choose(path: jax.tree_util.KeyPath, own: jax.Array, other: jax.Array) -> jax.Array:
            return other if top_level_name(path) in self.frozen else own

        return jax.tree.map_with_path(choose, params, source)


def top_level_name(path: jax.tree_util.KeyPath) -> str:
    """The first name on a parameter's path. Several networks are a list, whose places have none."""
    return next(str(key.key) for key in path if isinstance(key, jax.tree_util.DictKey))


def _scaled(updates: Tree, factors: dict[str, chex.Numeric]) -> Tree:
    return jax.tree.map_with_path(lambda at, x: x * factors.get(top_level_name(at), 1), updates)


def _decay(optimizer: Optimizer) -> optax.GradientTransformation:
    def matrices(params: Tree) -> Tree:
        return jax.tree.map(lambda leaf: leaf.ndim > 1, params)

    mask = None if optimizer.decays_vectors else matrices
    return optax.add_decayed_weights(optimizer.weight_decay, mask)


def _penalties(optimizer: Optimizer, decay: bool = True) -> Stages:
    stages = []
    if decay:
        stages.append(("weight_decay", _decay(optimizer)))
    if (l1 := optimizer.l1_penalty) is not None:
        stages.append(("l1", optax.stateless_with_tree_map(lambda g, p: g + l1 * jnp.sign(p))))
    if add := optimizer.penalty:
        strength = optimizer.penalty_strength
        stages.append(("penalty", optax.stateless(lambda g, p: add(g, p, strength))))
    return stages


def _coupled(
    optimizer: Optimizer, moments: optax.GradientTransformation, rate: chex.Numeric
) -> Stages:
    return [*_penalties(optimizer), ("moments", moments), ("rate", optax.scale(-rate))]


def adam(optimizer: Optimizer, rate: chex.Numeric) -> Stages:
    return _coupled(optimizer, optax.scale_by_adam(), rate)


def amsgrad(optimizer: Optimizer, rate: chex.Numeric) -> Stages:
    return _coupled(optimizer, optax.scale_by_amsgrad(), rate)


def sgd(optimizer: Optimizer, rate: chex.Numeric) -> Stages:
    return _coupled(optimizer, optax.trace(optimizer.momentum, nesterov=True), rate)


def heavy_ball(optimizer: Optimizer, rate: chex.Numeric) -> Stages:
    """SGD with plain momentum, which is what PyTorch's SGD has unless it is told otherwise."""
    return _coupled(optimizer, optax.trace(optimizer.momentum), rate)


def adamw(optimizer: Optimizer, rate: chex.Numeric) -> Stages:
    return [
        *_penalties(optimizer, decay=False),
        ("moments", optax.scale_by_adam()),
        ("weight_decay", _decay(optimizer)),
        ("rate", optax.scale(-rate)),
    ]


def muon_and_adam(optimizer: Optimizer, rate: chex.Numeric) -> Stages:
    return [*_penalties(optimizer), *muon.stages(optimizer.momentum, rate)]


def of_your_own(
    make: Callable[[chex.Numeric], optax.GradientTransformation],
) -> Callable[..., Stages]:
    """The rule for a user's optimiser, which `make` gives at each learning rate."""
    return lambda optimizer, rate: [*_penalties(optimizer), ("own", make(rate))]


OPTIMIZERS: dict[str, Choice] = {
    "adam": Choice(lambda: adam, recipe={"learning_rate": 1e-3}),
    # A model's recipe has an L2 penalty, which is on another scale than decoupled decay.
    "adamw": Choice(lambda: adamw, recipe={"learning_rate": 1e-3, "weight_decay": 0.01}),
    "amsgrad": Choice(lambda: amsgrad, recipe={"learning_rate": 1e-3}),
    "sgd": Choice(lambda: sgd, {"learning_rate": 0.01}, enables={"momentum": 0.9}),
    "heavy_ball": Choice(lambda: heavy_ball, {"learning_rate": 0.01}, enables={"momentum": 0.9}),
    "muon": Choice(lambda: muon_and_adam, {"learning_rate": 0.12}, enables={"momentum": 0.6}),
}
