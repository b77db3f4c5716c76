# SHIM
from robust_clip.training.step import TrainState  # noqa: F401
