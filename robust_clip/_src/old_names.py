"""Lets pickles that name an earlier home of one of the library's classes load."""

import importlib
import sys

# An optimiser's state is often pickled, and a pickle names the module of each class in it.
_HOMES = {
    "_auto_losses": "auto_losses",
    "_by_class": "tau_rule",
    "_src.tau_by_class": "tau_rule",
    "_clipping": "clipping",
    "_composite": "composite",
    "_descent": "tau_descent",
    "_errors": "errors",
    "_huberize": "huberize",
    "_loss_choices": "loss_choices",
    "_margins": "margins",
    "_risks": "risks",
}


def accept_pickles() -> None:
    for old, new in _HOMES.items():
        sys.modules[f"robust_clip.{old}"] = importlib.import_module(f"robust_clip._src.{new}")
