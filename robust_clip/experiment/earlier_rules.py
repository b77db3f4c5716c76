"""Stored runs that began under a rule for tau which is gone.

A finished one keeps that rule's name. An unfinished one goes on under today's, and says so.
"""

import logging

import numpy as np
from flax import traverse_util

import robust_clip as rc
from robust_clip.runs.run_directory import Record, RunDirectory
from robust_clip.training.clips import DEFAULT_RULE, EARLIER_RULES
from robust_clip.training.progress import Arrays, flatten

_log = logging.getLogger(__name__)


def replaces(settings: Record, stored: Record) -> bool:
    """Whether the stored settings have an earlier rule where these have today's default."""
    has_default = settings.get("tau_rule") in (DEFAULT_RULE, None)
    return has_default and stored.get("tau_rule") in EARLIER_RULES


def as_stored(description: Record, stored: Record | None) -> Record:
    """A run's description, with what its workdir remembers of an earlier release."""
    if not stored or stored.get("command") != "train":
        return description
    description |= {name: stored[name] for name in ("implied", "earlier_rule") if name in stored}
    if replaces(description["config"], stored["config"]):
        rule = {"tau_rule": stored["config"]["tau_rule"]}
        return description | {"config": description["config"] | rule}
    return description


def go_on(
    description: Record, settings: Record, step: int, directory: RunDirectory | None
) -> Record:
    """Records, before any step is taken, that today's rule takes over."""
    if not replaces(settings, description["config"]):
        return description
    change = {"earlier_rule": {"name": description["config"]["tau_rule"], "steps": step}}
    if directory and (stored := directory.description()):
        rule = {"tau_rule": settings["tau_rule"]}
        # It has been converted to today's format, so its versions are written afresh.
        stored = {name: value for name, value in stored.items() if not name.endswith("_version")}
        directory.describe(stored | change | {"config": stored["config"] | rule})
        for warning in warnings(change):
            _log.warning("Warning: %s", warning)
    return description | change | {"config": settings}


def warnings(description: Record) -> list[str]:
    earlier = description.get("earlier_rule")
    if not earlier or not earlier["steps"]:
        return []
    return [
        f"This run took its first {earlier['steps']:,} steps under the rule {earlier['name']}, "
        f"which is gone, and goes on under {DEFAULT_RULE}. To publish it, train it afresh."
    ]


def upgrade_arrays(saved: Arrays, num_classes: int) -> Arrays:
    """A checkpoint's arrays, with today's state for every automatic tau in it."""
    for part in ("optimizer.", "method."):
        own = {name: array for name, array in saved.items() if name.startswith(part)}
        if any(name.endswith(".descent") for name in own):
            tree = rc.upgrade_state(traverse_util.unflatten_dict(own, sep="."), num_classes)
            saved = saved | {name: np.asarray(array) for name, array in flatten(tree).items()}
    return saved
