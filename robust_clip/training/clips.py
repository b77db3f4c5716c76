"""The values of --clip: the public clips, with what the step must know to feed each."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import chex
import jax
import jax.numpy as jnp
import optax

import robust_clip as rc
from robust_clip._src.auto import slope_bounds
from robust_clip._src.clipping import base_slope_bounds, exceeds
from robust_clip._src.settings import Choice, Kind, Setting, number, one_of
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
      counts_disputes: Whether it estimates the disputed share of the labels.
    """

    build: Callable[[chex.Numeric, int, str | None], optax.GradientTransformation]
    changed: Callable[[Tree, chex.Numeric, Tree], jax.Array] = lambda _, __, state: state.clipped
    needs: Literal["margin", "link", "examples"] | None = None
    automatic: bool = False
    counts_disputes: bool = False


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


def _automatic(rule: rc.TauRule) -> Clip:
    return Clip(
        lambda _, num_classes, __: rc.auto_cl_clip(num_classes, rule=rule),
        lambda grads, _, state: exceeds(grads, slope_bounds(grads, state)),
        needs="link",
        automatic=True,
        counts_disputes=rule.counts_disputes,
    )


DEFAULT_RULE = "budget"
RULES = {DEFAULT_RULE: _automatic(rc.TauRule()), "plain": _automatic(rc.TauRule.plain())}
# Finished runs keep these names.
EARLIER_RULES = ("by_class", "pooled", "version2")

_TAU = Setting(
    Kind(
        lambda text: text if text == "auto" else float(text),
        lambda x: x == "auto" or x > 0,
        "a number above 0, or auto",
    ),
    "The clip's threshold; auto sets itself.",
)
_RULE = Setting(
    dataclasses.replace(
        one_of(*RULES),
        description="budget or plain. If you gave by_class, pooled or version2, leave the flag "
        "out: a finished run keeps its results, and an unfinished one goes on under budget",
    ),
    "How --tau=auto sets itself. budget mutes only as many labels as seem wrong, and plain is the "
    "paper's bounded loss with a tau for each class.",
    DEFAULT_RULE,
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
