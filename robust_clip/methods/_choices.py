"""The values of --method."""

from robust_clip.methods import supervised
from robust_clip.methods._protocol import MethodChoice

METHODS: dict[str, MethodChoice] = {
    "supervised": supervised.CHOICE,
}
