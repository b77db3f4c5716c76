"""Judges the order of each pair, as a label of two classes."""

import dataclasses

import numpy as np
from numpy.typing import ArrayLike

from robust_clip._src.errors import InputError
from robust_clip.audit import arguments
from robust_clip.audit.arguments import NO_LABEL
from robust_clip.audit.label_errors import LabelErrors, audit_indices

_WINNERS = ("chosen", "rejected")


def find_preference_errors(
    probabilities: ArrayLike, *, groups: ArrayLike | None = None, reviewed: ArrayLike | None = None
) -> LabelErrors:
    """Finds the pairs that are likely to be in the wrong order, as `find_label_errors` would.

    Let p be the calibrated probability that the chosen one is the better, and e the estimated
    chance that a pair is flipped. Its score is e (1 - p) / (e (1 - p) + (1 - e) p). So where the
    model sees a tie, the score is e and the pair is not flagged.

    Args:
      probabilities: [pairs], the probability that the chosen one wins, from a model that was not
        trained on that pair. For a reward model, it is the sigmoid of the difference of rewards.
        Leave out pairs that a rater called a tie, since they have no order to be wrong.
      groups: Pairs with the same value are not separate evidence.
      reviewed: "chosen" or "rejected" where someone has checked which is the better, and otherwise
        None. Those pairs are never flagged.

    Returns:
      A value for each pair. `suggested` is "chosen" or "rejected", and `joint` has that order.

    >>> found = rc.audit.find_preference_errors(np.where(np.arange(300) < 30, 0.1, 0.9))
    >>> found.verdict, int(found.flagged.sum()), str(found.suggested[0])
    ('ok', 30, 'rejected')
    """
    p = arguments.as_chances(probabilities, 1, "[pairs], of the chosen one").astype(np.float64)
    size, truth = len(p), _winners(reviewed, len(p))
    # Every label is "chosen", which a model could predict without looking. So each pair is also
    # shown the other way round, in the same group so that it is no more evidence.
    both = audit_indices(
        np.repeat([0, 1], size),
        np.block([[p, 1 - p], [1 - p, p]]).T,
        np.array(_WINNERS),
        np.tile(arguments.groups_of(groups, size), 2),
        np.concatenate([truth, np.where(truth == NO_LABEL, NO_LABEL, 1 - truth)]),
    ).conclude()
    return dataclasses.replace(
        both,
        scores=both.scores[:size],
        suggested=both.suggested[:size],
        flagged=both.flagged[:size],
        judged=both.judged[:size],
        joint=both.joint * [1, 0],
    )


def _winners(reviewed: ArrayLike | None, size: int) -> np.ndarray:
    if reviewed is None:
        return np.full(size, NO_LABEL)
    values = arguments.as_values(reviewed)
    for row, value in enumerate(values):
        if value not in (*_WINNERS, None, NO_LABEL):
            raise InputError(
                f"Row {row} of reviewed is {value!r}, not 'chosen', 'rejected' or None."
            )
    found = arguments.as_indices(np.array(values, object), _WINNERS, 2)
    return arguments.of_size(found, size, "reviewed")
