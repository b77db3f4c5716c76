"""Finds the one number by which logits must be multiplied to give probabilities.

Clipping makes a softmax too sure. The scale is fitted to given labels that were not trained on,
allowing for some of them to be random, as `fit` does. It changes no prediction.
"""

import numpy as np

# A few labels fix the scale badly, so leaving the logits alone counts as this many.
_PRIOR_ROWS = 30
_BINS = 15


def logit_scale(logits: np.ndarray, labels: np.ndarray, balanced: bool) -> float:
    """`balanced` outputs take the classes to be equally common, and so does their scale."""
    from robust_clip.audit import blend  # noqa: PLC0415 - SciPy's optimisers are slow to import.

    emphasis = 1 / np.bincount(labels)[labels] if balanced else np.ones(len(labels))
    likelihood = blend.Likelihood([logits], labels, emphasis / emphasis.mean())
    fitted = likelihood.best(held={blend.OFFSET: 0.0}).weights[0]
    return float(fitted ** (len(labels) / (len(labels) + _PRIOR_ROWS)))


def scores(logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """The log loss, and the top label's calibration error in 15 bins of equal width."""
    below = logits - logits.max(1, keepdims=True)
    log_total = np.log(np.exp(below).sum(1))
    sureness, right = np.exp(-log_total), logits.argmax(1) == labels
    bins = np.minimum((sureness * _BINS).astype(int), _BINS - 1)
    return {
        "log_loss": float(np.mean(log_total - below[np.arange(len(labels)), labels])),
        "calibration_error": float(np.abs(np.bincount(bins, right - sureness)).sum() / len(labels)),
    }
