"""SHIM."""

from robust_clip.data.pictures.pixels import *  # noqa: F403
