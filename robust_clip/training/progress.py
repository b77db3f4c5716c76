# SHIM
from robust_clip.training.loop import Observer, Progress, StepBar  # noqa: F401
from robust_clip.training.named_arrays import Arrays, flatten, unflatten  # noqa: F401
