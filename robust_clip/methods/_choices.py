"""The values of --method."""

from robust_clip.methods import adaptive, coteaching, elr, forward, sop, supervised
from robust_clip.methods._protocol import MethodChoice

METHODS: dict[str, MethodChoice] = {
    "supervised": supervised.CHOICE,
    "adaptive": adaptive.CHOICE,
    "forward": forward.CHOICE,
    "elr": elr.CHOICE,
    "sop": sop.CHOICE,
    "coteaching": coteaching.CHOICE,
}
