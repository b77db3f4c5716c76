"""What `robust-clip fit` does, as a scikit-learn classifier."""

import numbers
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_consistent_length, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from robust_clip.data import arrays, frames
from robust_clip.data.dataset import Split
from robust_clip.data.labels import MAX_CLASSES
from robust_clip.features import columns
from robust_clip.fitting.cross_validation import CrossValidation
from robust_clip.fitting.ensemble import Ensemble
from robust_clip.runs import storage, version1
from robust_clip.workflows.config import Config

__all__ = ["RobustClassifier"]

version1.accept_pickles()

_ARRAY_RULES = {"ensure_all_finite": "allow-nan", "allow_nd": True}


class RobustClassifier(ClassifierMixin, BaseEstimator):
    """Learns from labels of which some are wrong, and says which.

    It cross-validates networks trained with and without CL-clipping (Menon et al., eq. 9) under
    several regularisers, on the given labels alone, and blends the best.

    Args:
      objective: "accuracy", "ber" (balanced error), or for two classes "auc".
      epochs: Passes over the data for each network; by default this follows its size.
      random_state: Fixes the folds and the training.

    Attributes:
      classes_: The labels, sorted.
      label_scores_: For each training row, the estimated chance that its label is wrong.
      suggested_labels_: For each training row, its likeliest true label.
      noise_rate_: The estimated share of wrong labels.
      candidates_: Each recipe's name, out-of-fold score, log loss and share of the blend.
      notes_: How the columns of a DataFrame were read.

    >>> x = np.linspace(-1, 1, 100)[:, None]
    >>> y = np.where(x[:, 0] > 0, "high", "low")
    >>> y[7] = "high"
    >>> model = rc.RobustClassifier().fit(x, y)
    >>> int(model.label_scores_.argmax()), model.predict([[-0.9]]).tolist()
    (7, ['low'])
    """

    def __init__(
        self, *, objective: str = "accuracy", epochs: int | None = None, random_state: Any = 0
    ) -> None:
        self.objective = objective
        self.epochs = epochs
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Takes vectors [N, D], images [N, H, W] or [N, H, W, C], or a DataFrame of any columns."""
        seed = self.random_state
        if not isinstance(seed, numbers.Integral):
            seed = check_random_state(seed).randint(2**31)
        config = Config(objective=self.objective, epochs=self.epochs, seed=int(seed))
        notes: list[str] = []
        if isinstance(X, pd.DataFrame):
            validate_data(self, X, skip_check_array=True)
            source = frames.from_frame("X", X)
            x, self._encoding = columns.learn(source)
            y, notes = validate_data(BaseEstimator(), y=y), source.notes
            check_consistent_length(x, y)
        else:
            x, y = validate_data(self, X, y, **_ARRAY_RULES)
            x, self._encoding = arrays.as_examples(x, "X", notes), {}
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        if not 2 <= len(classes) <= MAX_CLASSES:
            raise ValueError(
                f"y has {len(classes):,} class(es); it needs from 2 to {MAX_CLASSES:,}."
            )

        folds = CrossValidation(
            Split.whole(x, labels), len(classes), config.objective, config.seed, config.epochs
        )
        trials = folds.run()
        mix, judged = folds.weigh(trials), folds.judge(trials)
        self._model, self._example_shape = folds.assemble(trials, mix), x.shape[1:]
        self._columns = list(X.columns) if isinstance(X, pd.DataFrame) else None
        self.classes_, self.notes_ = classes, notes
        self.label_scores_, self.noise_rate_ = judged.scores, judged.noise_rate
        self.suggested_labels_ = classes[judged.suggested]
        self.candidates_ = folds.compare(trials, mix)["candidates"]
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Estimated probabilities of the true classes; docs/fit.md says when to trust them."""
        check_is_fitted(self, "classes_")
        if self._columns is None:
            x = arrays.as_examples(validate_data(self, X, reset=False, **_ARRAY_RULES), "X", [])
            arrays.check_shape(x, self._example_shape, "X")
        else:
            if not isinstance(X, pd.DataFrame):
                X = validate_data(self, X, reset=False, dtype=None, ensure_all_finite=False)
                X = pd.DataFrame(X, columns=self._columns).infer_objects()
            x = columns.apply(frames.from_frame("X", X), self._encoding)
        return self._model.probabilities(Split.whole(x, np.zeros(len(x))))

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class of each row."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def __getstate__(self) -> dict[str, Any]:
        """The model goes as the files of a `fit` workdir, so a pickle names no internal class."""
        state = dict(super().__getstate__(), _format_version=storage.FORMAT_VERSION)
        return state | ({"_model": self._model.files()} if "_model" in state else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        version = state.pop("_format_version", 1)
        storage.check_version("This pickled RobustClassifier", version)
        if "_model" in state and version == 1:
            state["_model"] = Ensemble.of(*version1.pickled_model(state["_model"]))
        elif "_model" in state:
            state["_model"] = Ensemble.from_files(state["_model"])
        super().__setstate__(state)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.three_d_array = True
        tags.classifier_tags.multi_class = self.objective != "auc"
        return tags
