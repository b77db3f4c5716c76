# SHIM
from robust_clip.training.loop import select  # noqa: F401
