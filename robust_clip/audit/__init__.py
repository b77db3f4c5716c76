"""Labels and anyone's out-of-fold probabilities in, verdicts out, in NumPy and SciPy alone."""

from robust_clip.audit.label_errors import LabelErrors, find_label_errors
from robust_clip.audit.measurement import Measurement, measure
from robust_clip.audit.sampling import Sample, draw_sample
from robust_clip.audit.true_classes import posterior
from robust_clip.audit.votes import Consensus, combine_votes

__all__ = [
    "Consensus",
    "LabelErrors",
    "Measurement",
    "Sample",
    "combine_votes",
    "draw_sample",
    "find_label_errors",
    "measure",
    "posterior",
]
