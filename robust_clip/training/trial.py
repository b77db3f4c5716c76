# SHIM
from robust_clip.training.dry_run import trace_objective as of_objective  # noqa: F401
