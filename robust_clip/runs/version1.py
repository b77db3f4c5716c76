# SHIM
from typing import Any

from robust_clip.runs.migrations import accept_pickles  # noqa: F401


def pickled_model(ensemble: Any) -> Any:
    preprocessing = vars(ensemble.preprocessing) | {"scaling": vars(ensemble.preprocessing.scaling)}
    stored = vars(ensemble) | {"config": vars(ensemble.config), "preprocessing": preprocessing}
    return stored, ensemble.members
