"""Judges labels by frozen features, and turns them into soft targets.

Ridge regression from the features to the labels scores each row without its own label. A softmax of
those scores z is taken as the true class, and a noise matrix T as the way from there to the label:

    P(label = j | x) = sum_k softmax(s z(x) + b)_k T[k, j].

The target is Bayes' posterior of the true class, proportional to softmax(s z + b)_k T[k, label].
Nothing is kept for each row and class: a row's target is made from its features when it is needed.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np

from robust_clip.audit.channel import Channel, choose_channel
from robust_clip.audit.held_out_ridge import Features, HeldOutRidge, chunks

# Rows have unit length, so these run from almost no shrinkage to that of a class's mean direction.
# The one with the least held-out error is used.
PENALTIES = tuple(np.logspace(-2, 3, 11).tolist())


@dataclasses.dataclass(frozen=True)
class Judge:
    """What the features say of any rows.

    Attributes:
      classes: Those that some row is labelled with. The ridge and the channel know only these.
    """

    ridge: HeldOutRidge
    penalty: float
    channel: Channel
    classes: np.ndarray
    num_classes: int

    def chunks(self) -> Iterator[np.ndarray]:
        """The numbers of all the rows, as many at a time as fit in a few megabytes."""
        size, width = self.ridge.features.shape
        return chunks(size, max(width, self.num_classes))

    def beliefs_and_targets(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The probability of each class before and after seeing each row's own label."""
        beliefs = self.channel.beliefs(self.ridge.scores(rows, self.penalty))
        joint = beliefs * self.channel.transition.T[self.ridge.labels[rows]]
        both = np.zeros((2, len(rows), self.num_classes), np.float32)
        both[:, :, self.classes] = beliefs, joint / joint.sum(1, keepdims=True)
        return both[0], both[1]


def fit(
    features: Features,
    labels: np.ndarray,
    num_classes: int,
    sample_values: int = 2**24,
) -> Judge:
    """A judge of `labels`, from [rows, width] features that were made without them.

    Features that tell nothing fit every noise matrix equally well. So the matrix has only as many
    parameters as the Bayesian information criterion allows: none, one rate, or every entry. With
    none, the targets are the labels.

    Args:
      features: They are read in chunks.
      labels: The given class of each row.
      num_classes: How many columns the targets have.
      sample_values: The ridge is fitted to every row. The penalty and the channel are fitted to as
        many as have this many features or scores, which bounds the memory.

    >>> truth = np.arange(200) % 2
    >>> features = np.eye(2)[truth] + 0.2 * np.random.RandomState(0).randn(200, 2)
    >>> judge = fit(features, np.where(np.arange(200) < 40, 1 - truth, truth), 2)
    >>> targets = judge.beliefs_and_targets(np.arange(200))[1]
    >>> judge.channel.noise, float(np.mean(targets.argmax(1) == truth)) > 0.98
    ('symmetric', True)
    """
    classes, given = np.unique(labels, return_inverse=True)
    ridge = HeldOutRidge.fit(features, given)
    size = sample_values // max(features.shape[1], len(classes))
    rows = np.sort(np.random.RandomState(0).permutation(len(labels))[:size])
    penalty = min(PENALTIES, key=lambda penalty: ridge.error(rows, penalty))
    channel = choose_channel(ridge.scores(rows, penalty), given[rows], np.log(ridge.shares))
    return Judge(ridge, penalty, channel, classes, num_classes)
