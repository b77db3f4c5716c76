"""What a label is. To add a kind of label, write a `Target` in a new file and list it here."""

from robust_clip.targets.auc import Auc
from robust_clip.targets.classes import BalancedError, Classes
from robust_clip.targets.target import Combination, Labels, Target, Terms

__all__ = [
    "TARGETS",
    "Auc",
    "BalancedError",
    "Classes",
    "Combination",
    "Labels",
    "Target",
    "Terms",
]

# By the value of --objective. Each is built from the number of names that the data's labels have.
TARGETS: dict[str, type[Target]] = {"accuracy": Classes, "ber": BalancedError, "auc": Auc}
