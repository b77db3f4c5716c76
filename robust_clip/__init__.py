"""Training classifiers on wrong labels, in JAX."""

from robust_clip import baselines, links, losses, metrics, noise, theory
from robust_clip._auto import AutoClipState, auto_cl_clip
from robust_clip._clipping import ClipState, cl_clip, global_clip, l_clip, per_example_clip
from robust_clip._composite import Composite
from robust_clip._factored import FactoredGrad, value_and_factored_grad
from robust_clip._huberize import huberize, partially_huberize, phuber_cross_entropy
from robust_clip._margins import binary_margin, margin
from robust_clip._risks import auc_risk, ber_risk

__version__ = "0.1.0"

__all__ = [
    "AutoClipState",
    "ClipState",
    "Composite",
    "FactoredGrad",
    "auc_risk",
    "auto_cl_clip",
    "baselines",
    "ber_risk",
    "binary_margin",
    "cl_clip",
    "global_clip",
    "huberize",
    "l_clip",
    "links",
    "losses",
    "margin",
    "metrics",
    "noise",
    "partially_huberize",
    "per_example_clip",
    "phuber_cross_entropy",
    "theory",
    "value_and_factored_grad",
]
