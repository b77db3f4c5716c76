# SHIM
from robust_clip.training.dry_run import check  # noqa: F401
