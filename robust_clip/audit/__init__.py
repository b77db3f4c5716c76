"""Labels and anyone's out-of-fold probabilities in, verdicts out, in NumPy and SciPy alone."""

from robust_clip.audit.label_errors import LabelErrors, find_label_errors
from robust_clip.audit.votes import Consensus, combine_votes

__all__ = ["Consensus", "LabelErrors", "combine_votes", "find_label_errors"]
