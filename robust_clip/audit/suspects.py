"""Judges each given label against the predictions of networks that never saw it."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy import special

from robust_clip.audit import blend

# Beyond sampling error, the share of clear rows that must be unexplained to show a pattern.
_LEAST_EXCESS = 0.01
_SHARPNESSES = 1.25 ** np.arange(11)


@dataclasses.dataclass(frozen=True)
class Suspects:
    """The verdict on each training label.

    Attributes:
      scores: For each row, the estimated chance that its label is wrong.
      suggested: For each row, the likeliest true class, given its features and its label.
      judged: False where the row's class is too small for the other folds to have learnt it.
      joint: Expected counts of rows, by true class and then given class.
      patterned: Whether there are more wrong labels than random slips explain.
    """

    scores: np.ndarray
    suggested: np.ndarray
    judged: np.ndarray
    joint: np.ndarray
    patterned: bool = False

    @property
    def flagged(self) -> np.ndarray:
        return self.scores > 0.5

    @property
    def noise_rate(self) -> float:
        return float(self.scores.mean())


def judge(outputs: Sequence[np.ndarray], labels: np.ndarray, judged: np.ndarray) -> Suspects:
    """Takes the noise to be random, unless the clearest rows show more of it than that explains.

    Networks learn a regular confusion, such as cats called dogs, as doubt about the true class.
    It then shows as wrong labels where there should be no doubt. In that case the logits are
    sharpened until the estimated rate reaches the rate among those rows.
    """
    mix = blend.fit(outputs, labels, balanced=False)
    logits = mix.logits(outputs)
    random = (1 - mix.replaced.sum()) * np.eye(len(mix.replaced)) + mix.replaced
    verdict = _by_bayes_rule(logits, labels, judged, random)

    clear = _clearest_rows(logits)
    clear = clear[judged[clear]]
    predicted = logits[clear].argmax(1)
    wrong, expected = np.sum(predicted != labels[clear]), np.sum(1 - random.diagonal()[predicted])
    if wrong <= expected + _LEAST_EXCESS * len(clear) + 3 * np.sqrt(wrong):
        return verdict
    counts = len(random) * random
    np.add.at(counts, (predicted, labels[clear]), 1)
    for sharpness in _SHARPNESSES:
        verdict = _by_bayes_rule(sharpness * logits, labels, judged, _rows_to_one(counts))
        if verdict.noise_rate >= wrong / len(clear):
            break
    return dataclasses.replace(verdict, patterned=True)


def _clearest_rows(logits: np.ndarray) -> np.ndarray:
    """Of the rows predicted to be in each class, the third with the widest margin."""
    second, first = np.partition(logits, -2, axis=1)[:, -2:].T
    order = np.argsort(second - first, kind="stable")
    predicted = logits.argmax(1)[order]
    by_class = (order[predicted == index] for index in np.unique(predicted))
    return np.concatenate([rows[: len(rows) // 3] for rows in by_class])


def _by_bayes_rule(
    logits: np.ndarray, labels: np.ndarray, judged: np.ndarray, start: np.ndarray
) -> Suspects:
    """Each row's posterior, under a class-to-class noise matrix that EM refines from `start`."""
    prior, given = special.softmax(logits, axis=1), (np.arange(len(labels)), labels)
    classes, transitions = len(start), start
    for _ in range(5):
        posterior = prior * transitions.T[labels]
        posterior[~judged] = labels[~judged, None] == np.arange(classes)
        posterior = _rows_to_one(posterior)
        joint = np.zeros((classes, classes))
        np.add.at(joint.T, labels, posterior)
        # Imagined rows with the starting noise steady the entries that few real rows inform.
        transitions = _rows_to_one(joint + (4 * classes + 20) * start)
    own = posterior[given]
    posterior[given] = 0
    # Summed, since 1 - own would round the most trusted rows into ties.
    scores = np.minimum(posterior.sum(1), 1)
    return Suspects(scores, np.where(own >= scores, labels, posterior.argmax(1)), judged, joint)


def _rows_to_one(weights: np.ndarray) -> np.ndarray:
    return weights / weights.sum(1, keepdims=True)
