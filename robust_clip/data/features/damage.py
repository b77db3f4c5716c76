"""SHIM."""

from robust_clip.data.pictures.damage import *  # noqa: F403
