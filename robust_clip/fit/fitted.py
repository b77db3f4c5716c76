"""From a data set to a model and a verdict on each label, for `fit` and the estimator alike."""

import dataclasses
from typing import Any

import numpy as np
from scipy import special

from robust_clip._src.errors import listing
from robust_clip._src.notes import cautions
from robust_clip.audit.label_errors import Audit, audit
from robust_clip.data.dataset import Dataset
from robust_clip.data.features import grouping
from robust_clip.data.features.scaling import Scaling
from robust_clip.fit import caveats
from robust_clip.fit.cross_validation import CrossValidation
from robust_clip.fit.ensemble import Ensemble
from robust_clip.runs.run_directory import RunDirectory


@dataclasses.dataclass(frozen=True)
class Fitted:
    """Arrays have a value for each training example.

    Attributes:
      probabilities: Of the true classes, from models that did not see that example.
      comparison: The candidates' scores, as result.json has them.
    """

    model: Ensemble
    validation: CrossValidation
    probabilities: np.ndarray
    comparison: dict[str, Any]


def fit(
    dataset: Dataset,
    objective: str,
    seed: int,
    epochs: int | None,
    parts: RunDirectory | None = None,
) -> Fitted:
    train = dataset.train
    groups = [codes[train.rows] for codes in dataset.groups]
    weights = None if dataset.weights is None else dataset.weights[train.rows]
    validation = CrossValidation(
        train, len(dataset.classes), objective, seed, epochs, groups, weights
    )
    trials = validation.run(parts)
    mix, outputs = validation.weigh(trials), [trial.outputs for trial in trials]
    # A blend for BER or AUC takes the classes to be equally common, and a verdict must not.
    plain = validation.weigh(trials, evenly=True) if validation.objective.balanced else mix
    logits = _pooled(plain.logits(outputs), validation.folds.groups, train.labels)
    probabilities = special.softmax(logits, axis=1)
    return Fitted(
        validation.assemble(trials, mix), validation, probabilities, validation.compare(trials, mix)
    )


def _pooled(logits: np.ndarray, groups: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Where each group has one label, that label is judged on all the group's rows at once."""
    sizes = np.bincount(groups)
    if len(np.unique(groups * logits.shape[1] + labels)) > len(sizes) or sizes.max() == 1:
        return logits
    sums = np.zeros((len(sizes), logits.shape[1]))
    np.add.at(sums, groups, logits)
    return (sums / sizes[:, None])[groups]


def judge(
    dataset: Dataset,
    labels: np.ndarray,
    probabilities: np.ndarray,
    groups: np.ndarray | None = None,
    reviewed: np.ndarray | None = None,
) -> Audit:
    """The auditor's evidence on every row of a file, with what reading the file has shown.

    Its classes are numbers, where the auditor's messages use their names.
    """
    names = np.array([*dataset.classes, None], object)
    checked = None if reviewed is None else names[reviewed]
    found = audit(names[labels], probabilities, names[:-1], groups, checked)
    if dataset.perfect:
        found = found.doubting(
            f"{listing(dataset.perfect, 4)} alone gives nearly every label. If it was made from "
            "the labels, it hides their errors: leave it out with --ignore.",
        )
    read = cautions(dataset.notes)
    numbers = np.arange(len(dataset.classes))
    return dataclasses.replace(found, names=numbers, remarks=(*found.remarks, *read))


def with_features(found: Audit, fitted: Fitted) -> tuple[Audit, np.ndarray]:
    """Adds the doubts that the training rows' features raise. Also gives the rows of no class."""
    train, groups = fitted.validation.raw, fitted.validation.folds.groups
    dense, terms = train.parts()
    # Not the networks' inputs, whose ranks would hide how far out a row lies.
    points = grouping.sketch(dense, terms, Scaling.fit(dense))
    order = np.argsort(train.rows, kind="stable")
    if caveats.neighbours_leak(points[order], train.labels[order], groups[order]):
        found = found.doubting(
            "Neighbouring rows have like features and mostly the same label, as in a log, so they "
            "leak their labels to each other. The model may do far worse on later rows. Add a "
            "column that numbers long blocks of time, and name it with --group.",
        )
    far = caveats.unlike_any_class(points, train.labels, fitted.probabilities.argmax(1))
    strays = np.unique(train.rows[far])
    if strays.size:
        found = found.doubting(
            f"{len(strays):,} rows are unlike any class, and their labels are little better than "
            f"guesses, so perhaps no label fits them: rows {listing(strays)}."
        )
        scores = found.scores.copy()
        scores[strays] = np.where(found.reviewed[strays], 0, np.maximum(scores[strays], 1 / 2))
        found = dataclasses.replace(found, scores=scores)
    return found, strays
