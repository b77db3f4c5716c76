"""Labels and anyone's out-of-fold probabilities in, verdicts out, in NumPy and SciPy alone."""

from robust_clip.audit.label_errors import LabelErrors, find_label_errors
from robust_clip.audit.measurement import Measurement, measure
from robust_clip.audit.preference_errors import find_preference_errors
from robust_clip.audit.sampling import Sample, draw_sample
from robust_clip.audit.tag_errors import find_tag_errors
from robust_clip.audit.token_errors import find_token_errors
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
    "find_preference_errors",
    "find_tag_errors",
    "find_token_errors",
    "measure",
    "posterior",
]
