# SHIM
from robust_clip.training.loop import best_epoch_metrics as select  # noqa: F401
