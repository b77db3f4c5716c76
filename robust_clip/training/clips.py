"""The values of --clip: the public clips, with what the step must know to feed each."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import chex
import jax
import jax.numpy as jnp
import optax

import robust_clip as rc
from robust_clip._src.auto import bounds_by_class
from robust_clip._src.clipping import base_slope_bounds, exceeds
from robust_clip._src.settings import Choice, Kind, Setting, number, one_of
from robust_clip._src.tau_rule import Rule
from robust_clip.methods import _version2
from robust_clip.models.model import Tree


@dataclasses.dataclass(frozen=True)
class Clip:
    """The first stage of the optimiser.

    Attributes:
      build: (tau, number of classes, device axis) to a gradient transformation.
      changed: (gradient, tau, the clip's next state) to which examples that step clipped. By
        default it is all or none.
      needs: What it needs of the loss: "margin", "link", "examples" (a gradient for each) or None.
      automatic: Whether it sets its own tau.
      by_class: Whether it is told each margin's class.
    """

    build: Callable[[chex.Numeric, int, str | None], optax.GradientTransformation]
    changed: Callable[[Tree, chex.Numeric, Tree], jax.Array] = lambda _, __, state: state.clipped
    needs: Literal["margin", "link", "examples"] | None = None
    automatic: bool = False
    by_class: bool = False


def _norm_exceeds(grads: Tree, tau: chex.Numeric, state: rc.ClipState) -> jax.Array:
    return jax.vmap(optax.tree.norm)(grads) > tau


NONE = Clip(lambda *_: rc.l_clip(jnp.inf))  # It only multiplies the factors.
GLOBAL = Clip(lambda tau, *_: rc.global_clip(tau))
PER_EXAMPLE = Clip(
    lambda tau, _, axis: rc.per_example_clip(tau, axis_name=axis), _norm_exceeds, needs="examples"
)
L = Clip(lambda tau, *_: rc.l_clip(tau), lambda grads, tau, _: exceeds(grads, tau), needs="margin")
CL = Clip(
    lambda tau, *_: rc.cl_clip(tau),
    lambda grads, tau, _: exceeds(grads, base_slope_bounds(grads, tau)),
    needs="link",
)


def _by_class(rule: Rule) -> Clip:
    return Clip(
        lambda _, num_classes, __: rc.auto_cl_clip(num_classes, by_class=True, rule=rule),
        lambda grads, _, state: exceeds(grads, bounds_by_class(grads, state, rule)),
        needs="link",
        automatic=True,
        by_class=True,
    )


RULES = {
    "by_class": _by_class(rc.TauRule()),
    "plain": _by_class(rc.TauRule.plain()),
    "pooled": Clip(
        lambda _, num_classes, __: rc.auto_cl_clip(num_classes),
        lambda grads, _, state: exceeds(grads, base_slope_bounds(grads, state.tau)),
        needs="link",
        automatic=True,
    ),
    "version2": _by_class(_version2.TauRule()),
}

_TAU = Setting(
    Kind(
        lambda text: text if text == "auto" else float(text),
        lambda x: x == "auto" or x > 0,
        "a number above 0, or auto",
    ),
    "The clip's threshold; auto sets itself.",
)
_RULE = Setting(
    one_of(*RULES),
    "How --tau=auto sets itself. by_class, the default, and plain give each class its own tau, and "
    "pooled gives all classes one. Runs stored in format version 2 finish under version2.",
    lambda settings: "pooled" if settings["objective"] == "auc" else "by_class",  # Pairs have none.
)
_THEN = Setting(number(lambda x: x > 0, "above 0"), "Adds global clipping after another clip.")

CLIPS: dict[str, Choice] = {
    "none": Choice(lambda **_: NONE, {"global_tau": _THEN}),
    "global": Choice(lambda **_: GLOBAL, {"tau": _TAU.at(0.1)}),  # The paper's choice.
    "per_example": Choice(lambda **_: PER_EXAMPLE, {"tau": _TAU.at(1.0), "global_tau": _THEN}),
    "l": Choice(lambda **_: L, {"tau": _TAU.at(0.5), "global_tau": _THEN}),
    "cl": Choice(
        lambda tau, tau_rule, **_: RULES[tau_rule] if tau == "auto" else CL,
        {"tau": _TAU.at("auto"), "tau_rule": _RULE, "global_tau": _THEN},
    ),
}
