# SHIM
from typing import Any

from robust_clip.targets import calibration


def rows_to_hold_out(*arguments: Any) -> Any:
    return calibration.rows_to_hold_out(*arguments)
