# SHIM
from robust_clip.training.dry_run import of_objective  # noqa: F401
