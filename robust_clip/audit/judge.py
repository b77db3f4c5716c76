"""Judges labels, and gives each row the probabilities of its true class.

A judge starts from scores z for each row and class, which were made without that row's label: by
ridge regression on frozen features, or by any model's folds. channel.py takes a softmax of the
scores as the true class, and a noise matrix T as the way from there to the label. The target is
Bayes' posterior, proportional to softmax(s z + b)_k T[k, label]. If some rows have been checked,
lesson.py corrects it by what they show.

Nothing is kept for each row and class: a row's target is made from its scores when it is needed.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import numpy as np

from robust_clip.audit import blend, lesson
from robust_clip.audit.arguments import NO_LABEL
from robust_clip.audit.arrays import rows_to_one
from robust_clip.audit.channel import Channel, choose_channel
from robust_clip.audit.held_out_ridge import Features, HeldOutRidge, UnitRows, chunks
from robust_clip.audit.lesson import Clues, Lesson

# Rows have unit length, so these run from almost no shrinkage to that of a class's mean direction.
# The one with the least held-out error is used.
PENALTIES = tuple(np.logspace(-2, 3, 11).tolist())
_SAMPLE_VALUES = 2**24
# A class is lost if less than this share of the labels that the model agrees with would stay.
_LEAST_KEPT = 0.25
# At least this share of the checks that teach must confirm their label.
_LEAST_CONFIRMED = 0.25
# It is worth a warning if more than this share of the checks teach nothing.
_MOST_UNUSED = 0.1


@dataclasses.dataclass(frozen=True)
class Labelling:
    """What people have said of each row. A class is a place in `classes`, or NO_LABEL.

    Attributes:
      classes: Those of the `num_classes` that some row has. A judge knows only these.
      given: The labels.
      checked: The true class of the rows that were checked.
    """

    classes: np.ndarray
    num_classes: int
    given: np.ndarray
    checked: np.ndarray

    @staticmethod
    def of(labels: np.ndarray, checked: np.ndarray | None, num_classes: int) -> "Labelling":
        checked = np.full(len(labels), NO_LABEL) if checked is None else checked
        classes = np.setdiff1d(np.append(labels, checked), [NO_LABEL])
        places = (np.where(c < 0, NO_LABEL, classes.searchsorted(c)) for c in (labels, checked))
        return Labelling(classes, num_classes, *places)

    @functools.cached_property
    def mended(self) -> np.ndarray:
        return np.where(self.checked < 0, self.given, self.checked)

    @functools.cached_property
    def checked_labels(self) -> np.ndarray:
        """The rows that have both a label and a check."""
        return np.flatnonzero((self.checked >= 0) & (self.given >= 0))

    def sample(self, size: int) -> np.ndarray:
        """At most so many random rows that have a label."""
        return np.sort(np.random.RandomState(0).permutation(np.flatnonzero(self.given >= 0))[:size])


@dataclasses.dataclass(frozen=True)
class Judge:
    """What the scores, the labels and the checks say of any rows.

    Attributes:
      scores: From the numbers of some rows to their z.
      length: The usual length of a row of those.
      features: If there are any, a lesson may find that the mistakes depend on them.
      of_labelled: What the checks teach of the rows that have a label, if anything.
      of_unlabelled: And of those that have none.
      unused: How many checks of labelled rows teach nothing, and mend only their own rows.
    """

    scores: Callable[[np.ndarray], np.ndarray]
    length: float
    features: UnitRows | None
    labelling: Labelling
    channel: Channel
    of_labelled: Lesson | None = None
    of_unlabelled: Lesson | None = None
    unused: int = 0

    @property
    def keeps_labels(self) -> bool:
        """Whether every target is just the label."""
        known = self.labelling
        return self.channel.noise == "none" and known.given.min() >= 0 > known.checked.max()

    def chunks(self) -> Iterator[np.ndarray]:
        """The numbers of all the rows, as many at a time as fit in a few megabytes."""
        width = self.features.shape[1] if self.features else 0
        return chunks(len(self.labelling.given), max(width, self.labelling.num_classes))

    def beliefs_and_targets(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The probability of each class before and after seeing each row's label and check."""
        known, scores = self.labelling, self.scores(rows)
        given, checked = known.given[rows], known.checked[rows]
        beliefs = self.channel.beliefs(scores)
        chance_of_label = np.where(given[:, None] < 0, 1, self.channel.transition.T[given])
        targets = rows_to_one(beliefs * chance_of_label)
        for taught, own in ((self.of_labelled, given >= 0), (self.of_unlabelled, given < 0)):
            if taught and own.any():
                targets[own] = taught.posterior(self._clues(rows[own], given[own], scores[own]))
        targets[checked >= 0] = checked[checked >= 0, None] == np.arange(len(known.classes))
        both = np.zeros((2, len(rows), known.num_classes), np.float32)
        both[:, :, known.classes] = beliefs, targets
        return both[0], both[1]

    def targets(self) -> np.ndarray:
        """Those of every row."""
        return np.concatenate([self.beliefs_and_targets(rows)[1] for rows in self.chunks()])

    def warnings(self) -> list[str]:
        count = len(self.labelling.checked_labels)
        if self.unused <= _MOST_UNUSED * count:
            return []
        return [
            f"{self.unused:,} of the {count:,} checks mend only their own rows, and teach nothing "
            "of the others, since too few like them confirm a label. If you left out labels that "
            "you found right, record those too. If not, also check some random rows."
        ]

    def _clues(self, rows: np.ndarray, labels: np.ndarray, scores: np.ndarray) -> Clues:
        features = self.features[rows] if self.features else np.zeros((len(rows), 0))
        return Clues.of(scores, labels, features, self.channel, self.length)

    def _lesson(self, rows: np.ndarray, labels: np.ndarray) -> Lesson | None:
        """What these checked rows teach, if they are taken to have these labels."""
        if not rows.size:
            return None
        enough = blend.sample(len(rows), len(self.labelling.classes))
        rows, labels = rows[enough], labels[enough]
        clues = self._clues(rows, labels, self.scores(rows))
        return lesson.learn(clues, self.labelling.checked[rows])

    def _lost_classes(self) -> np.ndarray:
        """Those whose label is nearly always overruled, even where the scores agree with it."""
        known, count = self.labelling, len(self.labelling.classes)
        rows = known.sample(len(blend.sample(len(known.given), count)))
        rows = rows[known.checked[rows] < 0]
        beliefs, targets = (p[:, known.classes] for p in self.beliefs_and_targets(rows))
        labels = known.given[rows]
        agrees, stays = beliefs.argmax(1) == labels, targets.argmax(1) == labels
        kept = np.bincount(labels, agrees & stays, count)
        return np.flatnonzero(kept < _LEAST_KEPT * np.bincount(labels, agrees, count))

    def _fair_checks(self) -> np.ndarray:
        """The checked rows that can teach.

        People often record only the labels that they changed, and such a list would teach that
        every label is wrong. So the least believed rows are left out until enough of the rest
        confirm their label. Those must outnumber the overruled labels that the scores agree with.
        """
        given, checked = self.labelling.given, self.labelling.checked
        rows = self.labelling.checked_labels
        beliefs, confirms = self.channel.beliefs(self.scores(rows)), given[rows] == checked[rows]
        if confirms.sum() <= np.sum(~confirms & (beliefs.argmax(1) == given[rows])):
            return rows[:0]
        order = np.argsort(-beliefs[np.arange(len(rows)), given[rows]])
        sizes = 1 + np.arange(len(rows))
        size = sizes[confirms[order].cumsum() >= _LEAST_CONFIRMED * sizes].max(initial=0)
        return np.sort(rows[order[:size]])

    def taught(self) -> "Judge":
        """The judge, with what the checks teach. Those of a class must leave it some rows."""
        given, checked, rows = self.labelling.given, self.labelling.checked, self._fair_checks()
        while True:
            judge = dataclasses.replace(self, of_labelled=self._lesson(rows, given[rows]))
            overruled = given[rows][given[rows] != checked[rows]]
            lost = np.intersect1d(judge._lost_classes(), overruled) if overruled.size else overruled
            if not lost.size:
                break
            rows = rows[~np.isin(given[rows], lost)]
        unused = len(self.labelling.checked_labels) - len(rows)
        if (given < 0).any():
            rows = np.union1d(rows, np.flatnonzero((checked >= 0) & (given < 0)))
            without_labels = self._lesson(rows, np.full(len(rows), NO_LABEL))
            judge = dataclasses.replace(judge, of_unlabelled=without_labels)
        return dataclasses.replace(judge, unused=unused)


def fit(
    features: Features,
    labels: np.ndarray,
    num_classes: int,
    checked: np.ndarray | None = None,
    sample_values: int = _SAMPLE_VALUES,
) -> Judge:
    """A judge of `labels`, from [rows, width] features that were made without them.

    Args:
      features: They are read in chunks.
      labels: The given class of each row, or NO_LABEL.
      num_classes: How many columns the targets have.
      checked: The true class of each row that was checked, and NO_LABEL for the others.
      sample_values: The ridge is fitted to every row. The penalty and the channel are fitted to as
        many as have this many features or scores, which bounds the memory.

    >>> truth = np.arange(200) % 2
    >>> features = np.eye(2)[truth] + 0.2 * np.random.RandomState(0).randn(200, 2)
    >>> judge = fit(features, np.where(np.arange(200) < 40, 1 - truth, truth), 2)
    >>> judge.channel.noise, float(np.mean(judge.targets().argmax(1) == truth)) > 0.98
    ('symmetric', True)
    """
    known = Labelling.of(labels, checked, num_classes)
    ridge = HeldOutRidge.fit(features, known.mended, len(known.classes))
    rows = known.sample(sample_values // max(features.shape[1], len(known.classes)))
    penalty = min(PENALTIES, key=lambda penalty: ridge.error(rows, penalty))
    return _judge(functools.partial(ridge.scores, penalty=penalty), ridge.features, known, rows)


def of_logits(
    logits: Features,
    labels: np.ndarray,
    checked: np.ndarray | None,
    features: Features | None = None,
    channel: Channel | None = None,
) -> Judge:
    """A judge from [rows, classes] logits, each row's from a model that was not trained on it.

    A caller may already have a `channel` for these logits, which the checks then correct.
    """
    known = Labelling.of(labels, checked, logits.shape[1])

    def scores(rows: np.ndarray) -> np.ndarray:
        return blend.centred(logits[rows][:, known.classes].astype(np.float64))

    unit = None if features is None else UnitRows.of(features)
    sample = known.sample(_SAMPLE_VALUES // len(known.classes))
    return _judge(scores, unit, known, sample, channel and channel.among(known.classes))


def _judge(
    scores: Callable[[np.ndarray], np.ndarray],
    features: UnitRows | None,
    known: Labelling,
    sample: np.ndarray,
    channel: Channel | None = None,
) -> Judge:
    # A class that only the checks name has one label's share, so that it stays possible.
    counts = np.bincount(known.given[known.given >= 0], minlength=len(known.classes)).clip(1)
    z = scores(sample)
    channel = channel or choose_channel(z, known.given[sample], np.log(counts / counts.sum()))
    length = float(np.sqrt(np.square(z).sum(1).mean())) or 1.0
    return Judge(scores, length, features, known, channel).taught()
