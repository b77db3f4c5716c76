"""SHIM."""

from robust_clip.data.pictures.crops import *  # noqa: F403
