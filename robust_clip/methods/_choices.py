"""The values of --method. A method's settings are its fields that have a `Flag`."""

import dataclasses

from robust_clip._src.fields import Choice
from robust_clip.methods.adaptive import Adaptive
from robust_clip.methods.consistent import Consistent
from robust_clip.methods.coteaching import CoTeaching
from robust_clip.methods.elr import ELR
from robust_clip.methods.elr_plus import ELRPlus
from robust_clip.methods.forward import Forward
from robust_clip.methods.sop import SOP
from robust_clip.methods.supervised import Supervised


@dataclasses.dataclass(frozen=True)
class MethodChoice(Choice):
    """One value of --method.

    Attributes:
      takes_loss: Whether `build` gets the --loss. If not, the method has its own.
    """

    takes_loss: bool = False


METHODS: dict[str, MethodChoice] = {
    "supervised": MethodChoice(
        Supervised, enables={"mixup": None, "strong_augment": None}, takes_loss=True
    ),
    "adaptive": MethodChoice(Adaptive),
    "consistent": MethodChoice(Consistent),
    "forward": MethodChoice(Forward, enables={"transition": None}),
    "elr": MethodChoice(ELR),
    "elr_plus": MethodChoice(ELRPlus),
    "sop": MethodChoice(SOP),
    "coteaching": MethodChoice(CoTeaching, takes_loss=True),
}
