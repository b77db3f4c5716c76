"""SHIM."""

from robust_clip.data.features.preprocessing import Quartile as Piece
from robust_clip.data.features.preprocessing import find_quartiles as find
from robust_clip.data.features.preprocessing import with_quartiles as append

__all__ = ["Piece", "append", "find"]
