"""Reads the states of clips and methods that earlier releases left in users' own files."""

import sys
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from robust_clip._src import (
    auto_losses,
    clipping,
    composite,
    errors,
    huberize,
    loss_choices,
    margins,
    risks,
)
from robust_clip._src import tau_rule as today
from robust_clip.methods import _beliefs
from robust_clip.methods.adaptive import AdaptiveState
from robust_clip.methods.consistent import ConsistentState


class _OldClipState(NamedTuple):
    """The automatic tau of format versions 1 to 3. With one tau for all, it had seven fields."""

    step: jax.Array
    clipped: jax.Array
    tau: jax.Array
    descent: jax.Array
    recent: jax.Array
    earlier: jax.Array
    recent_square: jax.Array
    ease: jax.Array | None = None
    class_sum: jax.Array | None = None
    class_square: jax.Array | None = None


class _OldRule(today.TauRule):
    """A pickled rule. The plain one stays plain, and any other becomes today's default."""

    def __setstate__(self, fields: dict[str, Any]) -> None:
        is_plain = fields["steepness"] is None and not fields["tether"]
        vars(self).update(vars(self.plain(fields["window"]) if is_plain else today.DEFAULT_RULE))


def upgrade_state(tree: Any, num_classes: int | None = None) -> Any:
    """Turns the states of the automatic tau (eq. 9) and of our methods into this release's.

    The tree may have been unpickled, or restored without a template, so that its states are
    dictionaries. Each comes back as today's own type, and the rest of the tree is as it was. The
    step and each class's confidence carry over, and the disputed share is measured afresh.

    Args:
      tree: Any pytree, such as an optimiser's state.
      num_classes: For a clip that had one tau for all classes, whose state does not say how many
        there are. Without it the first update finds out, which `lax.scan` does not allow.

    >>> stored = {"params": 0.5, "clip": rc.auto_cross_entropy(3).init()._asdict()}
    >>> rc.upgrade_state(stored)["clip"].class_sum.shape
    (3,)
    """

    def upgrade(node: object) -> object:
        fields = _fields(node)
        if _is_clip(fields):
            return _clip(fields, num_classes)
        if _is_method(fields):
            return _adaptive(fields) if "probe" in fields else _consistent(fields)
        return node

    return jax.tree.map(
        upgrade, tree, is_leaf=lambda node: _is_clip(_fields(node)) or _is_method(_fields(node))
    )


def _fields(node: object) -> Mapping[str, Any]:
    if isinstance(node, tuple) and hasattr(node, "_asdict"):
        return node._asdict()
    return node if isinstance(node, Mapping) else {}


def _is_clip(fields: Mapping[str, Any]) -> bool:
    return any(
        set(kind._fields[:7]) <= set(fields) <= set(kind._fields)
        for kind in (_OldClipState, today.ClassClipState)
    )


def _is_method(fields: Mapping[str, Any]) -> bool:
    """Whether it is ours. A user's own state may hold a clip too."""
    return any(
        set(kind._fields[:6]) <= set(fields) <= {*kind._fields, "noise_rate"}
        for kind in (AdaptiveState, ConsistentState)
    ) and _is_clip(_fields(fields["clip"]))


def _clip(fields: Mapping[str, Any], num_classes: int | None) -> today.ClassClipState:
    if "descent" not in fields:
        return today.ClassClipState(**fields)
    sums = fields.get("class_sum")
    fresh = today.start((num_classes or 1) if sums is None else np.shape(sums)[-1])
    # A state that was stored for each device keeps that axis.
    devices = np.shape(fields["step"])
    fresh = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, devices + leaf.shape), fresh)
    kept = {name: fields[name] for name in fresh._fields if fields.get(name) is not None}
    return fresh._replace(**kept, mean_p=fields["recent"])


def _adaptive(fields: Mapping[str, Any]) -> AdaptiveState:
    kept: dict[str, Any] = {name: fields.get(name) for name in AdaptiveState._fields}
    clip = _clip(_fields(fields["clip"]), None)
    if "descent" in _fields(fields["clip"]):
        kept["rejected"] = clip.clipped
        if kept["believed"] is None:  # Format version 2 kept a belief in every class.
            kept["beliefs"], kept["believed"] = _beliefs.in_slots(fields["beliefs"])
    kept["clip"] = clip
    return AdaptiveState(**kept)


def _consistent(fields: Mapping[str, Any]) -> ConsistentState:
    beliefs = _fields(fields["beliefs"])
    parts = {
        "clip": _clip(_fields(fields["clip"]), None),
        "beliefs": _beliefs.Beliefs(beliefs["shares"], beliefs.get("classes")),
    }
    return ConsistentState(**{**fields, **parts})


def accept_pickles() -> None:
    """A pickle names the module of each class in it, so earlier modules must still resolve."""
    moved = auto_losses, clipping, composite, errors, huberize, loss_choices, margins, risks
    for module in moved:
        sys.modules[module.__name__.replace("._src.", "._")] = module
    for name in ("_auto", "_descent", "_by_class", "_src.tau_descent", "_src.tau_by_class"):
        _stand_in(name, AutoClipState=_OldClipState, ClassClipState=_OldClipState, TauRule=_OldRule)
    _stand_in("methods._version2", AdaptiveState=AdaptiveState)


def _stand_in(name: str, **classes: type) -> None:
    module = sys.modules[f"robust_clip.{name}"] = types.ModuleType(f"robust_clip.{name}")
    vars(module).update(classes)
