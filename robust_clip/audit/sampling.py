"""Chooses the rows to check, so that few of them measure the noise rate closely."""

import dataclasses
import numbers

import numpy as np
from numpy.typing import ArrayLike

from robust_clip._src.errors import InputError
from robust_clip.audit import arguments
from robust_clip.audit.label_errors import LabelErrors, find_label_errors

# More strata gain little, and leave too few rows in each for someone who stops early.
_STRATA = 4


@dataclasses.dataclass(frozen=True)
class Sample:
    """Rows to check, in order, and what `measure` needs to know of them.

    Show a reviewer only `rows`, since the rest would lead them. It is all plain arrays, so
    `np.savez(file, **vars(sample))` stores it, and `Sample(**np.load(file))` reads it back.

    Attributes:
      rows: The rows to check. Any first part of them is itself a valid sample.
      classes: The label of each class.
      given: For each of `rows`, its label, as a place in `classes`.
      predicted: For each, the model's best class, in the same form.
      flagged: For each, whether it was flagged.
      strata: For each, the number of the stratum that it was drawn from.
      stratum_sizes: How many of all the labelled rows each stratum has.
      stratum_flags: How many of those were flagged.

    >>> sample = rc.audit.draw_sample([0, 1] * 20, np.full((40, 2), 0.5), size=8)
    >>> len(sample.rows), sample.stratum_sizes.tolist()
    (8, [10, 10, 10, 10])
    """

    rows: np.ndarray
    classes: np.ndarray
    given: np.ndarray
    predicted: np.ndarray
    flagged: np.ndarray
    strata: np.ndarray
    stratum_sizes: np.ndarray
    stratum_flags: np.ndarray


def draw_sample(
    labels: ArrayLike,
    probabilities: ArrayLike,
    size: int = 200,
    seed: int = 0,
    *,
    classes: ArrayLike | None = None,
    found: LabelErrors | None = None,
) -> Sample:
    """Draws a stratified random sample of the labelled rows, for someone to check.

    The rows are ranked by their score s, the chance of a wrong label, and cut into four strata that
    take turns to give a row. Neyman's allocation would cut at equal sums of sqrt(s (1 - s)). Half
    of the effort follows that and half is spread evenly, so that however wrong the scores are, no
    row is less than half as likely to be drawn as in a simple random sample.

    Args:
      labels: As in `find_label_errors`. A row with no label is never drawn.
      probabilities: [rows, classes]. Good ones make the intervals narrower; none make them false.
      size: How many rows to draw, or all if there are fewer. A larger sample with the same seed
        begins with the smaller one.
      seed: Fixes the draw.
      classes: The label of each column.
      found: The scores and flags to use. By default they are `find_label_errors`' for these labels.

    >>> truth = np.arange(3000) % 3
    >>> sample = rc.audit.draw_sample(truth, 0.1 + 0.7 * np.eye(3)[truth], size=200, seed=0)
    >>> len(set(sample.rows))
    200
    """
    for name, value, least in (("size", size, 1), ("seed", seed, 0)):
        if not isinstance(value, numbers.Integral) or value < least:
            raise InputError(f"{name} must be a whole number of {least} or more, not {value!r}.")
    p = arguments.as_probabilities(probabilities, classes)
    given = arguments.as_indices(labels, classes, p.shape[1])
    if found is None:
        found = find_label_errors(labels, p, classes=classes)
    if not len(p) == len(given) == len(found.scores):
        raise InputError(f"probabilities has {len(p):,} rows, so each other array needs as many.")
    if not (given >= 0).any():
        raise InputError("No row has a label, so there is nothing to check.")

    random = np.random.RandomState(seed)
    shuffled = random.permutation(np.flatnonzero(given >= 0))
    # A file may be sorted by anything, so ties are cut in an order that has nothing to do with it.
    strata = _strata(found.scores[shuffled], random.permutation(len(shuffled)))
    sizes = np.bincount(strata)
    turn = np.argsort(np.argsort(strata, kind="stable")) - (sizes.cumsum() - sizes)[strata]
    # Each turn has its own order, so that a row's place does not give its stratum away.
    drawn = np.lexsort((random.permutation(len(shuffled)), turn))[:size]
    rows = shuffled[drawn]
    return Sample(
        rows=rows,
        classes=np.arange(p.shape[1])
        if classes is None
        else np.array(arguments.as_values(classes)),
        given=given[rows],
        predicted=p[rows].argmax(1),
        flagged=found.flagged[rows],
        strata=strata[drawn],
        stratum_sizes=sizes,
        stratum_flags=np.bincount(strata[found.flagged[shuffled]], minlength=len(sizes)),
    )


def _strata(scores: np.ndarray, tie_breaks: np.ndarray) -> np.ndarray:
    order = np.lexsort((tie_breaks, scores))
    deviations = np.sqrt(scores * (1 - scores))[order]
    effort = deviations + (deviations.mean() or 1)
    middles = (effort.cumsum() - effort / 2) / effort.sum()
    # With very few rows a stratum can be empty, and the others close up.
    return np.unique((middles * _STRATA).astype(int), return_inverse=True)[1][np.argsort(order)]
