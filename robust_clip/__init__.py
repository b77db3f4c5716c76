"""Training classifiers on wrong labels, in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from robust_clip import baselines, links, losses, methods, metrics, noise, theory
from robust_clip._old_states import accept_pickles as _accept_pickles
from robust_clip._old_states import upgrade_state
from robust_clip._src.auto import auto_cl_clip
from robust_clip._src.auto_losses import auto_cross_entropy, auto_sigmoid_cross_entropy
from robust_clip._src.clipping import ClipState, cl_clip, global_clip, l_clip, per_example_clip
from robust_clip._src.composite import Composite
from robust_clip._src.factored import FactoredGrad, value_and_factored_grad
from robust_clip._src.huberize import huberize, partially_huberize, phuber_cross_entropy
from robust_clip._src.margins import binary_margin, margin
from robust_clip._src.risks import auc_risk, ber_risk
from robust_clip._src.tau_rule import ClassClipState, TauRule
from robust_clip._src.version import __version__ as __version__

if TYPE_CHECKING:
    from robust_clip import audit
    from robust_clip.estimator import RobustClassifier
    from robust_clip.experiment.api import Run, Sweep, load, sweep, train

_accept_pickles()

__all__ = [
    "ClassClipState",
    "ClipState",
    "Composite",
    "FactoredGrad",
    "RobustClassifier",
    "Run",
    "Sweep",
    "TauRule",
    "auc_risk",
    "audit",
    "auto_cl_clip",
    "auto_cross_entropy",
    "auto_sigmoid_cross_entropy",
    "baselines",
    "ber_risk",
    "binary_margin",
    "cl_clip",
    "global_clip",
    "huberize",
    "l_clip",
    "links",
    "load",
    "losses",
    "margin",
    "methods",
    "metrics",
    "noise",
    "partially_huberize",
    "per_example_clip",
    "phuber_cross_entropy",
    "sweep",
    "theory",
    "train",
    "upgrade_state",
    "value_and_factored_grad",
]


def __getattr__(name: str) -> Any:
    """The trainer and the estimator need flax, absl's flags and more, so they load on first use."""
    if name not in __all__:
        raise AttributeError(f"module 'robust_clip' has no attribute {name!r}")
    if name == "audit":
        return importlib.import_module("robust_clip.audit")
    module = "estimator" if name == "RobustClassifier" else "experiment.api"
    return getattr(importlib.import_module(f"robust_clip.{module}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
