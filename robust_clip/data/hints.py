"""SHIM."""

from robust_clip.data.reading import DEFAULT_READING as NO_HINTS
from robust_clip.data.reading import Codec, Names
from robust_clip.data.reading import Reading as Hints

__all__ = ["NO_HINTS", "Codec", "Hints", "Names"]
