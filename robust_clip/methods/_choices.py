"""The values of --method."""

from robust_clip.methods import (
    adaptive,
    consistent,
    coteaching,
    elr,
    elr_plus,
    forward,
    sop,
    supervised,
)
from robust_clip.methods._protocol import MethodChoice

METHODS: dict[str, MethodChoice] = {
    "supervised": supervised.CHOICE,
    "adaptive": MethodChoice(adaptive.Adaptive),
    "consistent": consistent.CHOICE,
    "forward": forward.CHOICE,
    "elr": elr.CHOICE,
    "elr_plus": elr_plus.CHOICE,
    "sop": sop.CHOICE,
    "coteaching": coteaching.CHOICE,
}
