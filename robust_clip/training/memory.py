# SHIM
from robust_clip.training.dry_run import check_memory as check  # noqa: F401
