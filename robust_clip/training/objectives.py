# SHIM
from typing import Any

from robust_clip.targets import TARGETS, Auc

OBJECTIVES: dict[str, Any] = dict(TARGETS)
for _target in OBJECTIVES.values():
    _target.pairs = _target is Auc
