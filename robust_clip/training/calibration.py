# SHIM
from robust_clip.targets.calibration import rows_to_hold_out  # noqa: F401
