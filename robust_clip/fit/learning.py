"""From labels and checks to a model and the evidence on each label, for `fit` and the estimator.

The candidates are cross-validated on the labels as they stand. If some rows have been checked, the
judge then gives every row the probabilities of its true class. Those rank the labels, and the
candidates are cross-validated again on them, to give the model that is kept.
"""

import dataclasses
import logging
from collections.abc import Callable

import numpy as np

from robust_clip.audit import arguments, judge
from robust_clip.audit.arrays import rows_to_one
from robust_clip.audit.label_errors import Audit, is_suspect
from robust_clip.audit.noise_rate import Posterior
from robust_clip.data.dataset import Dataset, Split
from robust_clip.data.labels import UNLABELLED
from robust_clip.fit import evidence
from robust_clip.fit.cross_validation import Fitted, Material
from robust_clip.fit.learners import Matrices

# A row is learnt under its likeliest class, and under the next if that has this much probability.
_LEAST_SHARE = 0.1
# A lesson looks at the dense features if they are no wider than this.
_MOST_FEATURES = 4096
# From what is to be learnt, and the name under which unfinished work is kept, to the model.
CrossValidate = Callable[[Material, str], Fitted]
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Learnt:
    """Arrays have a value for each row of the file.

    Attributes:
      first: The fit to the labels as they stand, with the checked ones replaced.
      final: The fit that is kept. It is `first`, unless the checks have taught something.
      probabilities: From those of `final`'s models that did not see the row.
      audit: The evidence on each label.
    """

    first: Fitted
    final: Fitted
    probabilities: np.ndarray
    audit: Audit

    @property
    def is_taught(self) -> bool:
        return self.final is not self.first


def learn(
    dataset: Dataset,
    given: np.ndarray,
    checked: np.ndarray,
    cross_validate: CrossValidate,
    checks_teach: bool = True,
) -> Learnt:
    """`dataset` has the labels as they stand. `given` and `checked` are UNLABELLED for none."""
    material = Material.of(dataset)
    first = cross_validate(material, "")
    _log.info("Judging the labels.")
    probabilities, groups = _of_every_row(dataset, first), -1 - np.arange(len(given))
    groups[dataset.train.rows] = first.validation.folds.groups
    audit = evidence.judge(
        dataset, np.where(given < 0, checked, given), probabilities, groups, checked
    )
    rows = np.flatnonzero(given >= 0)
    if not (checks_teach and audit.can_judge and (checked[rows] >= 0).any()):
        return Learnt(first, first, probabilities, audit)

    logits, features = arguments.log_of(probabilities[rows]), _features(dataset, first, rows)
    # It starts from the auditor's channel, so that the first few checks move the scores little.
    found = judge.of_logits(logits, given[rows], checked[rows], features, audit.channel)
    remarks = *audit.remarks, *found.warnings()
    audit = dataclasses.replace(audit, remarks=remarks)
    if not found.of_labelled:
        return Learnt(first, first, probabilities, audit)
    posterior = np.zeros(probabilities.shape, np.float32)
    posterior[rows] = found.targets()
    # A class that is never flagged is open too: to gain rows and lose none would swell it.
    is_open = audit.judged & (checked < 0)
    _log.info("Fitting again, to what the checks have taught.")
    material = material._replace(groups=[first.validation.folds.groups])
    copies = _as_copies(material, posterior[dataset.train.rows], is_open[dataset.train.rows])
    final = cross_validate(copies, "taught")
    probabilities[copies.split.rows] = final.probabilities
    return Learnt(first, final, probabilities, _ranked(audit, given, posterior))


def _of_every_row(dataset: Dataset, fitted: Fitted) -> np.ndarray:
    train = dataset.train
    probabilities = np.zeros((train.store.shape[0], len(dataset.classes)))
    probabilities[train.rows] = fitted.probabilities
    if (unseen := dataset.unlabelled).size:
        probabilities[unseen] = fitted.model.probabilities(Split(train.store, unseen, 0 * unseen))
    return probabilities


def _features(dataset: Dataset, fitted: Fitted, rows: np.ndarray) -> np.ndarray | None:
    dense = Split(dataset.train.store, rows, 0 * rows).parts()[0]
    if not 0 < np.prod(dense.example_shape) <= _MOST_FEATURES:
        return None
    return Matrices.of(*fitted.validation.preprocessing.apply(dense), None).dense


def _as_copies(material: Material, shares: np.ndarray, is_open: np.ndarray) -> Material:
    """Soft labels as every candidate can take them: as weighted copies of a row.

    The rows that are not open keep their labels.
    """
    split, num_classes, groups, weights, _ = material
    shares = np.where(is_open[:, None], shares, split.labels[:, None] == np.arange(num_classes))
    classes = np.argsort(-shares, axis=1)[:, :2]
    shares = np.take_along_axis(shares, classes, 1)
    shares[shares[:, 1] < _LEAST_SHARE, 1] = 0
    shares = rows_to_one(shares)
    places, ranks = np.nonzero(shares)
    return Material(
        split.take(places).relabel(classes[places, ranks]),
        num_classes,
        [codes[places] for codes in groups],
        shares[places, ranks] * (1 if weights is None else weights[places]),
        scored=ranks == 0,
    )


def _ranked(audit: Audit, given: np.ndarray, posterior: np.ndarray) -> Audit:
    """The evidence, with the posterior's scores and suggestions in place of the auditor's."""
    rows = np.flatnonzero(audit.judged & (given != UNLABELLED))
    found = Posterior.of(posterior[rows], given[rows])
    scores, suggested = audit.scores.copy(), audit.suggested.copy()
    scores[rows], suggested[rows] = np.where(audit.reviewed[rows], 0, found.scores), found.suggested
    flagged = is_suspect(scores, suggested, given) & ~audit.silenced
    return dataclasses.replace(
        audit, scores=scores, suggested=suggested, flagged=flagged, joint=found.joint
    )
