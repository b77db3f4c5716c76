# SHIM
from robust_clip.training.named_arrays import flatten  # noqa: F401
