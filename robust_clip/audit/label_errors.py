"""Judges each label against a model that never saw it, and says how far to believe the result."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from robust_clip._src.errors import listing
from robust_clip.audit import arguments, noise_rate
from robust_clip.audit.blend import LEAST_ROWS
from robust_clip.audit.channel import Channel
from robust_clip.audit.noise_rate import Evidence
from robust_clip.audit.proportions import clopper_pearson

OK, DOUBTFUL, CANNOT_JUDGE = "ok", "doubtful", "cannot_judge"
# In nats. Chance gives a blend of many candidates about this much.
_LEAST_GAIN = 8.0
# With fewer examples than this, a model knows too little of a class to say what is not in it.
_FEW_ROWS = 15
# A forest on clean labels can be ten times too modest. One that has seen the labels is far more so.
_TOO_MODEST = 30
# Of a class that it finds less often than this, a model disputes more right labels than it accepts.
_LEAST_RECALL = 0.4


@dataclasses.dataclass(frozen=True)
class LabelErrors:
    """What `find_label_errors` finds. The arrays have a value for each row.

    For `find_tag_errors`, `find_token_errors` and `find_preference_errors`, they have one for each
    tag, word or pair.

    Attributes:
      scores: The estimated chance that the label is wrong.
      suggested: The likeliest true class, given the probabilities and the label. For a flagged
        row it is never the label.
      flagged: Whether the label is more likely wrong than right, and so is worth a review.
      noise_rate: The model's guess at the share of wrong labels, or NaN. It is too low where
        mistakes are regular, since the model learns those, and too high where classes overlap.
      noise_rate_interval: NaNs. Only a checked sample gives an interval: see `measure`.
      verdict: "ok", where the ranking is worth reviewing; "doubtful", where something shows that
        it may mislead; or "cannot_judge", with no guess and no flags.
      warnings: The reasons for that verdict, in sentences.
      judged: False where there is no label, or its class is too small to have been learnt.
      joint: The expected number of rows for each true class and then given class.

    >>> rc.audit.find_label_errors([0, 1] * 20, np.full((40, 2), 0.5)).verdict
    'cannot_judge'
    """

    scores: np.ndarray
    suggested: np.ndarray
    flagged: np.ndarray
    noise_rate: float
    noise_rate_interval: tuple[float, float]
    verdict: str
    warnings: list[str]
    judged: np.ndarray
    joint: np.ndarray


def find_label_errors(
    labels: ArrayLike,
    probabilities: ArrayLike,
    *,
    classes: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    reviewed: ArrayLike | None = None,
) -> LabelErrors:
    """Finds the labels that are likely to be wrong, from any model's out-of-fold probabilities.

    The probabilities p are calibrated, together with a matrix T of the chance of each given label
    for each true class. A row labelled y then has the score 1 - p_y T_yy / sum_k p_k T_ky.

    Args:
      labels: Each row's column of `probabilities`, or -1 for no label; or one of `classes`.
      probabilities: [rows, classes], each row from a model that was not trained on it.
      classes: The label of each column, as in a scikit-learn model's `classes_`. If a DataFrame
        has these as headings, its columns may be in any order.
      groups: Rows with the same value are not separate evidence.
      reviewed: Like `labels`: the true label where someone has checked it, and otherwise -1 or
        None. Those rows are never flagged, and count as corrected in the noise rate.

    >>> truth = np.arange(300) % 3
    >>> labels = np.where(np.arange(300) < 30, (truth + 1 + np.arange(300) % 2) % 3, truth)
    >>> found = rc.audit.find_label_errors(labels, 0.05 + 0.85 * np.eye(3)[truth])
    >>> found.verdict, int(found.flagged[:30].sum()), round(found.noise_rate, 2)
    ('ok', 30, 0.1)
    """
    return audit(labels, probabilities, classes, groups, reviewed).conclude()


@dataclasses.dataclass(frozen=True)
class Audit:
    """The evidence on each label, before the verdict. `fit` adds what it knows of the features.

    Attributes:
      names: The label of each class. In the arrays, classes are numbers.
      silenced: The rows of classes that the model cannot find, which are never flagged.
      channel: The model of the noise that gave the scores, if there are any.
      can_judge: Whether the probabilities say anything of the labels.
      reasons: Why the result is in doubt, in sentences; or why there is none.
      remarks: Warnings that do not bear on the verdict.
    """

    names: np.ndarray
    judged: np.ndarray
    reviewed: np.ndarray
    scores: np.ndarray
    suggested: np.ndarray
    flagged: np.ndarray
    joint: np.ndarray
    silenced: np.ndarray
    channel: Channel | None = None
    can_judge: bool = False
    reasons: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()

    def doubting(self, reason: str) -> "Audit":
        return dataclasses.replace(self, reasons=(*self.reasons, reason))

    def conclude(self) -> LabelErrors:
        """The verdict, which is made here and nowhere else."""
        return LabelErrors(
            scores=self.scores,
            suggested=self.names[self.suggested],
            flagged=self.flagged,
            noise_rate=float(self.scores[self.judged].mean()) if self.can_judge else math.nan,
            noise_rate_interval=(math.nan, math.nan),
            verdict=(DOUBTFUL if self.reasons else OK) if self.can_judge else CANNOT_JUDGE,
            warnings=[*self.reasons, *self.remarks],
            judged=self.judged,
            joint=self.joint,
        )


def audit(
    labels: ArrayLike,
    probabilities: ArrayLike,
    classes: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    reviewed: ArrayLike | None = None,
) -> Audit:
    """All of `find_label_errors` but its conclusion."""
    p = arguments.as_probabilities(probabilities, classes)
    size, count = p.shape
    given = arguments.of_size(arguments.as_indices(labels, classes, count), size, "labels")
    truth = np.full(size, arguments.NO_LABEL)
    if reviewed is not None:
        truth = arguments.as_indices(reviewed, classes, count, "reviewed")
        arguments.of_size(truth, size, "reviewed")
    names = np.arange(count) if classes is None else np.asarray(classes)
    return audit_indices(given, p, names, arguments.groups_of(groups, size), truth)


def audit_indices(
    given: np.ndarray, p: np.ndarray, names: np.ndarray, group: np.ndarray, truth: np.ndarray
) -> Audit:
    """`audit` of arrays that have been checked. A label is a column of p, or -1 for none."""
    size, count = p.shape
    distinct = np.unique(group[given >= 0] * count + given[given >= 0]) % count
    sizes = np.bincount(distinct, minlength=count)
    # A class to which the model gives no chance anywhere is one that it was never shown.
    learnt = (sizes >= LEAST_ROWS) & (p.max(0) > 0)
    judged = (given >= 0) & learnt[given]
    scores, flagged = np.zeros(size), np.zeros(size, bool)
    suggested = np.where(given >= 0, given, p.argmax(1))
    joint, silenced = np.zeros((count, count)), np.zeros(size, bool)
    found = Audit(names, judged, truth >= 0, scores, suggested, flagged, joint, silenced)
    if (small := ~learnt & (sizes > 0)).any():
        remark = (
            f"Classes with under {LEAST_ROWS} distinct examples, or that the model never gives, "
            f"are not judged: {_quoted(names[small])}. That leaves {judged.sum():,} labels."
        )
        found = dataclasses.replace(found, remarks=(remark,))
    if np.count_nonzero(learnt) < 2:
        return _refused(found, "Fewer than two classes have enough examples to be judged.")

    evidence = Evidence(given, p, truth, arguments.floor_of(p))
    evidence = evidence.take(slice(None) if judged.all() else judged)
    estimate = noise_rate.estimate(evidence, len(np.unique(group[judged])))
    scores[judged] = np.where(evidence.truth < 0, estimate.posterior.scores, 0)
    crossed = _crossed(evidence.labels, evidence.probabilities.argmax(1), count)
    if estimate.gain < _LEAST_GAIN:
        np.minimum(scores, 1 / 2, out=scores)
        found = _refused(
            found, "The model is no better than guessing from how common each label is."
        )
        return found.doubting(_crossing(names, crossed)) if crossed else found

    suggested[judged] = estimate.posterior.suggested
    # A class that the model cannot find looks like noise, whether or not it is.
    lost = unrecognised(evidence.labels, estimate.predicted, 1 - scores[judged], count)
    silenced[judged] = lost[given[judged]] | np.isin(given[judged], [label for _, label in crossed])
    flagged[:] = is_suspect(scores, suggested, given) & ~silenced
    found = dataclasses.replace(
        found,
        joint=estimate.posterior.joint,
        channel=estimate.channel,
        can_judge=True,
        reasons=tuple(_too_little(names[lost], sizes[learnt])),
    )
    if crossed:
        found = found.doubting(_crossing(names, crossed))
    if _seem_in_sample(evidence.labels, evidence.probabilities):
        found = found.doubting(_IN_SAMPLE)
    return found


_IN_SAMPLE = (
    "The model is unsure of many rows, yet agrees with nearly every label, so the probabilities "
    "may be in-sample. Each row's must come from a model that was not trained on it."
)


def is_suspect(scores: np.ndarray, suggested: np.ndarray, given: np.ndarray) -> np.ndarray:
    """Whether each label is more likely wrong than right, and another class is suggested."""
    return (scores > 1 / 2) & (suggested != given)


def _refused(found: Audit, reason: str) -> Audit:
    return found.doubting(f"{reason} So no label is flagged.")


def _crossing(names: np.ndarray, crossed: list[tuple[int, int]]) -> str:
    texts = names.tolist()
    pairs = listing(f"{texts[label]!r} for {texts[best]!r}" for best, label in crossed)
    return (
        f"The labels mostly say another class than the model does: {pairs}. The columns of the "
        "probabilities may be in the wrong order, so none of those labels is flagged."
    )


def _too_little(lost: np.ndarray, sizes: np.ndarray) -> Iterator[str]:
    if lost.size:
        yield (
            f"The model seldom recognises {_quoted(lost)}, so right labels of that kind can look "
            "wrong, and none of them is flagged."
        )
    if np.median(sizes) < _FEW_ROWS:
        yield f"Most classes have under {_FEW_ROWS} examples, so a right label can look wrong."


def _quoted(names: np.ndarray) -> str:
    return listing(map(repr, names.tolist()))


def _seem_in_sample(labels: np.ndarray, probabilities: np.ndarray) -> bool:
    """Whether the model is unsure of many rows, and still almost never differs from a label."""
    expected = np.sum(1 - probabilities.max(1))
    return bool(expected > _TOO_MODEST * (np.sum(probabilities.argmax(1) != labels) + 1))


def _crossed(labels: np.ndarray, predicted: np.ndarray, count: int) -> list[tuple[int, int]]:
    """Pairs of a class that the model predicts, and another that most of those rows are labelled.

    Slips and overlap leave a class its own commonest label. Columns in the wrong order do not.
    """
    table = np.bincount(predicted * count + labels, minlength=count * count).reshape(count, count)
    sizes, commonest = table.sum(1), table.argmax(1)
    # A class that is mostly predicted rightly is only spilling over into the other.
    displaced = table.argmax(0)[commonest] != commonest
    return [
        (int(k), int(commonest[k]))
        for k in np.flatnonzero(displaced & (commonest != np.arange(count)) & (sizes > 0))
        if clopper_pearson(table[k].max() / sizes[k], sizes[k])[0] > table[k, k] / sizes[k]
        and table[k].max() >= LEAST_ROWS
    ]


def unrecognised(
    labels: np.ndarray, predicted: np.ndarray, believed: np.ndarray, count: int
) -> np.ndarray:
    """The classes of which the model finds few, even among the labels that are `believed`."""
    found = np.bincount(labels, believed * (predicted == labels), count)
    return found < np.bincount(labels, believed, count) * _LEAST_RECALL
