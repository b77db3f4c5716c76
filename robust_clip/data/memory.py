"""SHIM."""

from robust_clip.data.datasets.memory import *  # noqa: F403
