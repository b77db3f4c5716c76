"""The values of --clip: the public clips, with what the step must know to feed each."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Literal

import chex
import jax
import jax.numpy as jnp
import optax

from robust_clip._src.auto import auto_cl_clip, slope_bounds
from robust_clip._src.clipping import (
    ClipState,
    base_slope_bounds,
    cl_clip,
    exceeds,
    global_clip,
    l_clip,
    per_example_clip,
)
from robust_clip._src.fields import Choice, Flag, Must, one_of
from robust_clip._src.tau_rule import TauRule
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


def _norm_exceeds(grads: Tree, tau: chex.Numeric, state: ClipState) -> jax.Array:
    return jax.vmap(optax.tree.norm)(grads) > tau


NONE = Clip(lambda *_: l_clip(jnp.inf))  # It only multiplies the factors.
GLOBAL = Clip(lambda tau, *_: global_clip(tau))
PER_EXAMPLE = Clip(
    lambda tau, _, axis: per_example_clip(tau, axis_name=axis), _norm_exceeds, needs="examples"
)
L = Clip(lambda tau, *_: l_clip(tau), lambda grads, tau, _: exceeds(grads, tau), needs="margin")
CL = Clip(
    lambda tau, *_: cl_clip(tau),
    lambda grads, tau, _: exceeds(grads, base_slope_bounds(grads, tau)),
    needs="link",
)


def _automatic(rule: TauRule) -> Clip:
    return Clip(
        lambda _, num_classes, __: auto_cl_clip(num_classes, rule=rule),
        lambda grads, _, state: exceeds(grads, slope_bounds(grads, state)),
        needs="link",
        automatic=True,
        counts_disputes=rule.counts_disputes,
    )


DEFAULT_RULE = "budget"
RULES = {DEFAULT_RULE: _automatic(TauRule()), "plain": _automatic(TauRule.plain())}

Tau = Annotated[
    float | Literal["auto"],
    Must("a number above 0, or auto", lambda tau: tau == "auto" or tau > 0),
    Flag("The clip's threshold; auto sets itself."),
]
_RuleName = Annotated[
    str,
    dataclasses.replace(
        one_of(*RULES),
        be="budget or plain. If you gave by_class, pooled or version2, leave the flag out: a "
        "finished run keeps its results, and an unfinished one goes on under budget",
    ),
    Flag(
        "How --tau=auto sets itself. budget mutes only as many labels as seem wrong, and plain is "
        "the paper's bounded loss with a tau for each class."
    ),
]


def _cl(tau: Tau = "auto", tau_rule: _RuleName = DEFAULT_RULE) -> Clip:
    return RULES[tau_rule] if tau == "auto" else CL


CLIPS: dict[str, Choice] = {
    "none": Choice(lambda: NONE, enables={"global_tau": None}),
    "global": Choice(lambda: GLOBAL, enables={"tau": 0.1}),  # The paper's choice.
    "per_example": Choice(lambda: PER_EXAMPLE, enables={"tau": 1.0, "global_tau": None}),
    "l": Choice(lambda: L, enables={"tau": 0.5, "global_tau": None}),
    "cl": Choice(_cl, enables={"global_tau": None}),
}
