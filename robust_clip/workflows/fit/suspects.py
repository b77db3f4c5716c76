"""Judges each given label against the predictions of networks that never saw it."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy import special

from robust_clip.workflows.fit import blend
from robust_clip.workflows.fit.selection import FOLDS, CrossValidation, Trial


@dataclasses.dataclass(frozen=True)
class Suspects:
    """The verdict on each training label.

    Attributes:
      scores: For each row, the estimated chance that its label is wrong.
      suggested: For each row, the likeliest true class, given its features and its label.
      judged: False where the row's class is too small for the other folds to have learnt it.
      joint: Expected counts of rows, by true class and then given class.
    """

    scores: np.ndarray
    suggested: np.ndarray
    judged: np.ndarray
    joint: np.ndarray

    @property
    def flagged(self) -> np.ndarray:
        return self.scores > 0.5

    @property
    def noise_rate(self) -> float:
        return float(self.scores.mean())


def find(folds: CrossValidation, trials: Sequence[Trial]) -> Suspects:
    """Bayes' rule on each row, under a class-to-class noise matrix estimated by EM."""
    labels, classes = folds.split.labels, folds.num_classes
    outputs = [trial.outputs for trial in trials]
    mix = blend.fit(outputs, labels, balanced=False)
    prior, given = special.softmax(mix.logits(outputs), axis=1), (np.arange(len(labels)), labels)
    distinct = np.unique(np.stack([labels, folds.groups]), axis=1)[0]
    judged = np.bincount(distinct, minlength=classes)[labels] >= FOLDS

    transitions = simple = (1 - mix.replaced.sum()) * np.eye(classes) + mix.replaced
    for _ in range(5):
        posterior = prior * transitions.T[labels]
        posterior[~judged] = labels[~judged, None] == np.arange(classes)
        posterior /= posterior.sum(1, keepdims=True)
        joint = np.zeros((classes, classes))
        np.add.at(joint.T, labels, posterior)
        # Imagined rows with the blend's noise steady the entries that few real rows inform.
        counts = joint + (4 * classes + 20) * simple
        transitions = counts / counts.sum(1, keepdims=True)
    own = posterior[given]
    posterior[given] = 0
    # Summed, since 1 - own would round the most trusted rows into ties.
    scores = np.minimum(posterior.sum(1), 1)
    return Suspects(scores, np.where(own >= scores, labels, posterior.argmax(1)), judged, joint)
