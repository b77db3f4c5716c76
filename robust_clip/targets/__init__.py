"""What a label is. To add a kind of label, write a `Target` in a new file and list it here."""

from collections.abc import Mapping

from robust_clip.targets.auc import Auc
from robust_clip.targets.classes import BalancedError, Classes
from robust_clip.targets.preference import Preference
from robust_clip.targets.tags import Tags
from robust_clip.targets.target import Combination, Labels, Target, Terms
from robust_clip.targets.tokens import Tokens

__all__ = [
    "OBJECTIVES",
    "TARGETS",
    "Auc",
    "BalancedError",
    "Classes",
    "Combination",
    "Labels",
    "Preference",
    "Tags",
    "Target",
    "Terms",
    "Tokens",
    "of_settings",
]

# By the value of --target.
TARGETS: dict[str, type[Target]] = {
    "class": Classes,
    "tags": Tags,
    "tokens": Tokens,
    "preference": Preference,
}
# By the value of --objective, where each example has one class.
OBJECTIVES: dict[str, type[Target]] = {"accuracy": Classes, "ber": BalancedError, "auc": Auc}


def of_settings(values: Mapping[str, object]) -> type[Target]:
    """The kind that a run's --target and --objective name."""
    name = str(values.get("target") or "class")
    return OBJECTIVES[str(values["objective"])] if name == "class" else TARGETS[name]
