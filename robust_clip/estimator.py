"""What `robust-clip fit` does, as a scikit-learn classifier."""

import dataclasses
import numbers
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from robust_clip._src import fields
from robust_clip._src.notes import Caution, Note, log_notes
from robust_clip.audit import true_classes
from robust_clip.audit.true_classes import Checks
from robust_clip.data.dataset import Dataset, Examples, Layout, MixedRows, Rows, Split
from robust_clip.data.datasets import arrays, memory
from robust_clip.data.features import grouping, pipeline
from robust_clip.data.labels import MAX_CLASSES
from robust_clip.data.reading import Reading
from robust_clip.data.tables import frames
from robust_clip.fit import cross_validation, evidence, learning
from robust_clip.fit.ensemble import Ensemble
from robust_clip.fit.settings import FitSettings
from robust_clip.runs import formats, migrations

__all__ = ["RobustClassifier"]

migrations.accept_pickles()

_ARRAY_RULES = {"ensure_all_finite": "allow-nan", "allow_nd": True, "accept_sparse": "csr"}
# A sparse matrix with no more columns than this is made dense, for the networks and trees.
_NARROW = 256
# One column of a table, several with colons between them, or a list of them.
Columns = str | Iterable[str | int]


class RobustClassifier(ClassifierMixin, BaseEstimator):
    """Learns from labels of which some are wrong, and says which.

    It cross-validates networks with and without CL-clipping (Menon et al., eq. 9), linear models
    and boosted trees, and blends the best. It needs no true label, and gains much from a few.

    Args:
      objective: "accuracy", "ber" (balanced error), or for two classes "auc".
      epochs: Passes over the data for each network; by default this follows its size.
      random_state: Fixes the folds and the training.
      categorical: The columns of a table that are categories, whatever they look like.
      ignore: The columns of a table to leave out.
      encoder: For text and pictures: "auto", "none" (no download), or a model's name or folder.
      text: The columns of a table that are text, however short or repeated. No others then are.

    Attributes:
      classes_: The labels, sorted.
      label_scores_: For each training row, the estimated chance that its label is wrong. A
        checked row has 0, since it needs no review.
      suggested_labels_: For each training row, its likeliest true label.
      flagged_: For each training row, whether its label is suspect enough to review.
      out_of_fold_probabilities_: For each training row, from models that did not see it.
      verdict_: "ok", "doubtful" or "cannot_judge", as from `rc.audit.find_label_errors`.
      warnings_: The reasons for that, and any doubts in reading the columns.
      noise_rate_: The model's guess at the share of wrong labels, or NaN. It is too low where
        mistakes are regular, and too high where classes overlap.
      noise_rate_interval_: NaNs. Only a checked sample gives an interval: see `rc.audit.measure`.
      candidates_: Each candidate's name, out-of-fold score, log loss and share of the blend.
      notes_: How the columns of a table were read.

    >>> x = np.linspace(-1, 1, 100)[:, None]
    >>> y = np.where(x[:, 0] > 0, "high", "low")
    >>> y[7] = "high"
    >>> model = rc.RobustClassifier().fit(x, y)
    >>> int(model.label_scores_.argmax()), model.predict([[-0.9]]).tolist()
    (7, ['low'])
    """

    def __init__(
        self,
        *,
        objective: str = "accuracy",
        epochs: int | None = None,
        random_state: int | np.random.RandomState | None = 0,
        categorical: Columns | None = None,
        ignore: Columns | None = None,
        encoder: str = "auto",
        text: Columns | None = None,
    ) -> None:
        self.objective = objective
        self.epochs = epochs
        self.random_state = random_state
        self.categorical = categorical
        self.ignore = ignore
        self.encoder = encoder
        self.text = text

    def fit(
        self,
        X: Any,
        y: ArrayLike,
        groups: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        checked: Checks | None = None,
    ) -> Self:
        """Takes vectors, images, a sparse matrix, or a table of pandas, polars or Arrow.

        Rows with the same value in `groups` share a fold. A row of weight 0 is judged, but is not
        learnt from.

        `checked` has the true labels of some rows, whether or not `y` was right for them. They
        teach the model and the scores how the other labels go wrong, as in `rc.audit.posterior`.
        It is a dict by row number, or has a label or None for each row. Only the second form can
        be split by scikit-learn's cross-validation.
        """
        is_seed = isinstance(self.random_state, numbers.Integral)
        seed = (
            self.random_state if is_seed else check_random_state(self.random_state).randint(2**31)
        )
        given = {"objective": self.objective, "epochs": self.epochs, "seed": seed}
        values = fields.check(fields.settings_of(FitSettings), given)
        settings = fields.fill(FitSettings, values | {"dataset": "X"})
        notes: list[Note] = []
        self._columns = None
        if memory.is_frame(X):
            X = frames.as_pandas(X)
            validate_data(self, X, skip_check_array=True)
            y, self._columns = validate_data(BaseEstimator(), y=y), list(X.columns)
            x: Examples = frames.from_frame("X", X)
        else:
            X, y = validate_data(self, X, y, **_ARRAY_RULES)
            x = _examples(X, sparse.issparse(X) and X.shape[1] > _NARROW, notes)
        check_consistent_length(X, y, groups, sample_weight)
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        if not 2 <= len(classes) <= MAX_CLASSES:
            raise ValueError(
                f"y has {len(classes):,} class(es); it needs from 2 to {MAX_CLASSES:,}."
            )
        truth = true_classes.by_row(checked, classes, len(labels))
        reading = Reading(
            categorical=_names(self.categorical),
            ignore=_names(self.ignore),
            encoder=self.encoder,
            text=_names(self.text),
        )
        layout = Layout("array" if self._columns is None else "table")
        raw = Dataset.of(x, labels, tuple(map(str, classes)), notes, layout)
        dataset = pipeline.featurise(raw, reading, audit=True)
        if groups is not None:
            codes = pd.factorize(np.asarray(groups).ravel())[0]
            dataset = dataclasses.replace(dataset, groups=(*dataset.groups, codes))
        mended = dataset.train.relabel(np.where(truth < 0, labels, truth))
        rows, weights = _to_learn_from(mended, sample_weight)
        dataset = dataclasses.replace(dataset, train=mended.take(rows), weights=weights)
        how = settings.objective, settings.seed, settings.epochs
        learnt = learning.learn(
            dataset, labels, truth, lambda material, _: cross_validation.fit(material, *how)
        )
        found = evidence.with_features(learnt.audit, learnt.first)[0].conclude()
        self._model, self._encoding = learnt.final.model, dataset.featuriser.to_json()
        self._example_shape = dataset.train.example_shape
        self.classes_, self.notes_ = classes, list(map(str, dataset.notes))
        self.label_scores_, self.flagged_ = found.scores, found.flagged
        self.suggested_labels_, self.out_of_fold_probabilities_ = (
            classes[np.where(truth < 0, found.suggested, truth)],
            learnt.probabilities,
        )
        self.noise_rate_, self.noise_rate_interval_ = found.noise_rate, found.noise_rate_interval
        self.verdict_, self.warnings_ = found.verdict, found.warnings
        self.candidates_ = learnt.final.comparison["candidates"]
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Estimated probabilities of the true classes; docs/fit.md says when to trust them."""
        check_is_fitted(self, "classes_")
        featuriser = pipeline.restore(self._encoding, self._example_shape)
        if self._columns is None:
            X = validate_data(self, X, reset=False, **_ARRAY_RULES)
            x: Examples = _examples(X, featuriser.sparse, [])
        else:
            if not memory.is_frame(X):
                X = validate_data(self, X, reset=False, dtype=None, ensure_all_finite=False)
                X = pd.DataFrame(X, columns=self._columns).infer_objects()
            x = frames.from_frame("X", X)
        notes: list[Note] = []
        features = featuriser.transform(x, notes, "X")
        log_notes(note for note in notes if isinstance(note, Caution))
        return self._model.probabilities(Split.whole(features, np.zeros(features.shape[0])))

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class of each row."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def __getstate__(self) -> dict[str, Any]:
        """The model goes as the files of a `fit` workdir, so a pickle names no internal class."""
        state = dict(super().__getstate__(), _format_version=formats.FORMAT_VERSION)
        return state | ({"_model": self._model.files()} if "_model" in state else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = migrations.estimator(state)
        if "_model" in state:
            state["_model"] = Ensemble.from_files(state["_model"])
        super().__setstate__(state)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        tags.input_tags.three_d_array = True
        tags.classifier_tags.multi_class = self.objective != "auc"
        return tags


def _names(columns: Columns | None) -> str | tuple[str, ...]:
    if columns is None:
        return ()
    return columns if isinstance(columns, str) else tuple(map(str, columns))


def _examples(X: np.ndarray | sparse.csr_matrix, keep_sparse: bool, notes: list[Note]) -> Rows:
    if keep_sparse:
        terms = sparse.csr_matrix(check_array(X, accept_sparse="csr"), dtype=np.float32)
        return MixedRows(np.zeros((X.shape[0], 0), np.float32), terms)
    return arrays.as_examples(X if isinstance(X, np.ndarray) else X.toarray(), "X", notes)


def _to_learn_from(
    split: Split, sample_weight: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray | None]:
    """The rows and their weights. scikit-learn asks that a weight of 2 be the same as two rows.

    So small whole weights become copies, and the rows take an order that their contents decide.
    """
    weights = np.ones(len(split)) if sample_weight is None else np.asarray(sample_weight, float)
    if weights.shape != (len(split),) or not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError("sample_weight must be a number of 0 or more for each row.")
    if len(np.unique(split.labels[weights > 0])) < 2:
        raise ValueError("sample_weight is zero in all classes, or all but one; two are needed.")
    order = np.lexsort((split.labels, grouping.digests(*split.parts())))
    if not (weights % 1).any() and weights.mean() <= 4:
        return np.repeat(order, weights[order].astype(int)), None
    return order[weights[order] > 0], weights
