# SHIM
from typing import Any

from robust_clip.experiment.settings import SETTINGS, Settings  # noqa: F401

Config: Any = Settings.of
