"""How sure a mean over seeds is, and whether one row of a table is really behind another."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

LEVEL = 0.05
# Scores that are this close differ only by rounding.
ROUNDING = 1e-9


def half_interval(values: Sequence[float]) -> float:
    """Half the width of Student's 95% interval for the mean; NaN for fewer than two values."""
    from scipy import stats  # noqa: PLC0415 - a first training step need not wait for it.

    if len(values) < 2:
        return math.nan
    return float(stats.t.ppf(1 - LEVEL / 2, len(values) - 1) * stats.sem(values))


def paired_p_value(ours: Mapping[int, float], theirs: Mapping[int, float]) -> float:
    """Two-sided, over the seeds that both have, since a seed fixes the splits and the noise.

    Accuracy moves in steps of one test example, so a few seeds may show the very same gap by
    chance. The t-test would call that certain, so such gaps get the sign test instead.
    """
    from scipy import stats  # noqa: PLC0415

    gaps = np.array([ours[seed] - theirs[seed] for seed in ours if seed in theirs])
    if len(gaps) < 2:
        return math.nan
    if np.abs(gaps).max() < ROUNDING:
        return 1.0
    if np.ptp(gaps) < ROUNDING:
        return float(stats.binomtest(len(gaps), len(gaps)).pvalue)
    return float(stats.ttest_1samp(gaps, 0).pvalue)


def holm(p_values: Mapping[int, float]) -> dict[int, float]:
    """Holm's correction: the smallest of n is multiplied by n, the next by n - 1, and so on.

    A NaN is a test that could not be made. It stays NaN, and is not counted.

    >>> holm({0: 0.04, 1: 0.01, 2: 0.03})
    {0: 0.06, 1: 0.03, 2: 0.06}
    """
    made = sorted((p, key) for key, p in p_values.items() if not math.isnan(p))
    corrected, highest = dict(p_values), 0.0
    for rank, (p, key) in enumerate(made):
        highest = max(highest, (len(made) - rank) * p)
        corrected[key] = min(highest, 1.0)
    return corrected
