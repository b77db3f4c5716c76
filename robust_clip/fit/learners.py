"""The candidates that are no networks: linear models and boosted trees, stored as plain arrays."""

import dataclasses
import math
import threading
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import NamedTuple

import numpy as np
from scipy import special
from scipy.sparse import csr_matrix
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning

from robust_clip._src.errors import RunError
from robust_clip.data.dataset import Split
from robust_clip.data.features.scaling import Scaling
from robust_clip.training.named_arrays import Arrays

# Its libraries load when a learner first trains, since `predict` mostly needs none of them.
# ruff: noqa: PLC0415

_ABSENT = -10.0
_MOST_ROWS = 200_000
# It has one random generator, so two fits at once would not be repeatable.
_LIBLINEAR = threading.Lock()


class Matrices(NamedTuple):
    """Standardised features as a matrix, and any sparse ones."""

    dense: np.ndarray
    sparse: csr_matrix | None

    @staticmethod
    def of(split: Split, scaling: Scaling, sparse: csr_matrix | None) -> "Matrices":
        x = split.features(slice(None)).astype(np.float32, copy=False)
        return Matrices(scaling.on_host(x).reshape(len(x), -1) if x.ndim > 2 else x, sparse)

    def take(self, rows: np.ndarray) -> "Matrices":
        return Matrices(self.dense[rows], None if self.sparse is None else self.sparse[rows])


class WeightedRows(NamedTuple):
    """The examples that a learner trains on."""

    matrices: Matrices
    labels: np.ndarray
    weights: np.ndarray
    num_classes: int

    def take(self, rows: np.ndarray) -> "WeightedRows":
        return WeightedRows(
            self.matrices.take(rows), self.labels[rows], self.weights[rows], self.num_classes
        )


# From examples, a seed and a limit to ever less regularised models, at most that many. With a
# limit, it need give only the last.
ModelPath = Callable[[WeightedRows, int, int | None], Iterator[Arrays]]


@dataclasses.dataclass(frozen=True)
class Learner:
    """One kind of model.

    Attributes:
      key: Seeds its training, and names its file in an unfinished fit, so it never changes.
      name: What reports call it.
      path: Trains it, at each strength of regularisation.
    """

    key: str
    name: str
    path: ModelPath


def is_learnt(member: Arrays) -> bool:
    return "trees" in member or "bias" in member


def load_lightgbm() -> ModuleType:
    """Its wheel leaves the OpenMP library to the system, which may lack it."""
    try:
        import lightgbm
    except OSError as error:
        raise RunError(
            "Boosted trees need the OpenMP library. Install it with `brew install libomp` on "
            f"macOS, or `apt install libgomp1` on Debian and Ubuntu. LightGBM says: {error}"
        ) from error
    return lightgbm


def outputs(member: Arrays, matrices: Matrices) -> np.ndarray:
    """A logit for each class, or for two classes one score."""
    if "trees" in member:
        trees = load_lightgbm().Booster(model_str=member["trees"].tobytes().decode())
        found = np.reshape(trees.predict(matrices.dense, raw_score=True), (len(matrices.dense), -1))
        return np.maximum(found, found.max(1, keepdims=True) + 2 * _ABSENT).astype(np.float32)
    x, kernel = (
        (matrices.sparse, member["terms"])
        if "terms" in member
        else (matrices.dense, member["kernel"])
    )
    found = x @ kernel + member["bias"]
    return np.diff(found) if found.shape[1] == 2 else found


def average(members: list[Arrays]) -> list[Arrays]:
    """The mean of linear models is one linear model, which is a fifth of the size."""
    if "bias" not in members[0]:
        return members
    return [{name: np.mean([member[name] for member in members], 0) for name in members[0]}]


def _as_arrays(
    name: str, kernel: np.ndarray, bias: np.ndarray, classes: np.ndarray, count: int
) -> Arrays:
    """scikit-learn leaves out absent classes, and gives two classes one row."""
    if len(kernel) == 1:
        kernel, bias = np.concatenate([-kernel, kernel]) / 2, np.concatenate([-bias, bias]) / 2
    member = {
        name: np.zeros((kernel.shape[1], count), np.float32),
        "bias": np.full(count, _ABSENT, np.float32),
    }
    member[name][:, classes], member["bias"][classes] = (
        (kernel - kernel.mean(0)).T,
        bias - bias.mean(),
    )
    return member


def _fit(
    model: BaseEstimator, name: str, x: np.ndarray | csr_matrix, examples: WeightedRows
) -> Arrays:
    classes = np.unique(examples.labels)
    if len(classes) == 1:
        return _as_arrays(
            name, np.zeros((2, x.shape[1])), np.zeros(2), classes[[0, 0]], examples.num_classes
        )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")
        model.fit(x, examples.labels, sample_weight=examples.weights)
    if hasattr(model, "coef_"):
        return _as_arrays(name, model.coef_, model.intercept_, classes, examples.num_classes)
    return _as_arrays(
        name, model.feature_log_prob_, model.class_log_prior_, classes, examples.num_classes
    )


def _logistic(examples: WeightedRows, _: int, limit: int | None) -> Iterator[Arrays]:
    from sklearn.linear_model import LogisticRegression

    x = examples.matrices.dense
    model = LogisticRegression(max_iter=60, tol=1e-3, warm_start=True)
    for power in range(7) if limit is None else [limit - 1]:
        # Heavier rows weaken the penalty as C does, which scikit-learn 1.10 has deprecated.
        weights = examples.weights * (0.1 * 4**power / x.shape[1])
        yield _fit(model, "kernel", x, examples._replace(weights=weights))


def _support_vectors(examples: WeightedRows, seed: int, limit: int | None) -> Iterator[Arrays]:
    """On sparse text with many classes, these train ten times as fast as logistic regression."""
    from sklearn.svm import LinearSVC

    for power in range(6) if limit is None else [limit - 1]:
        model = LinearSVC(C=0.01 * 3**power, dual=True, tol=0.1, max_iter=30, random_state=seed)
        with _LIBLINEAR:
            member = _fit(model, "terms", examples.matrices.sparse, examples)
        yield member


def _bayes(examples: WeightedRows, _: int, limit: int | None) -> Iterator[Arrays]:
    from sklearn.naive_bayes import MultinomialNB

    x = examples.matrices.sparse
    assert x is not None
    if x.nnz and x.data.min() < 0:  # These are no counts, so its models are left blank.
        x = x * 0
    for power in range(4) if limit is None else [limit - 1]:
        yield _fit(MultinomialNB(alpha=1 / 3**power, fit_prior=False), "terms", x, examples)


def _clipped(path: ModelPath, first: int) -> ModelPath:
    """CL-clipping as a weight, min(1, tau p), where p is from a model too stiff to memorise."""

    def clipped(examples: WeightedRows, seed: int, limit: int | None) -> Iterator[Arrays]:
        logits = outputs(next(path(examples, seed, first)), examples.matrices)
        logits = np.hstack([0 * logits, logits]) if logits.shape[1] == 1 else logits
        rows, labels = np.arange(len(logits)), examples.labels
        own, logits[rows, labels] = logits[rows, labels].copy(), -np.inf
        margins = own - logits.max(1)
        p = special.expit(2 * margins / max(np.median(np.abs(margins)), 1e-6))
        # Each class has its own tau, so that a rare one is not muted as a whole.
        sure = np.bincount(labels, p**2)[labels] / np.maximum(np.bincount(labels, p)[labels], 1e-30)
        weights = np.clip(1.5 * p / np.maximum(sure, 1e-30), 0.01, 1)
        return path(examples._replace(weights=examples.weights * weights), seed, limit)

    return clipped


def _trees(leaves: int, rounds: int, **options: float) -> ModelPath:
    def path(examples: WeightedRows, seed: int, limit: int | None) -> Iterator[Arrays]:
        lightgbm, count = load_lightgbm(), examples.num_classes
        kept = examples.take(
            np.arange(0, len(examples.labels), 1 + len(examples.labels) // _MOST_ROWS)
        )
        settings: dict[str, object] = (
            {"objective": "binary"}
            if count == 2
            else {"objective": "multiclass", "num_class": count}
        )
        settings |= {
            "num_leaves": leaves,
            "min_data_in_leaf": int(np.clip(len(kept.labels) / 50, 2, 20)),
            "lambda_l2": 1.0,
            "max_delta_step": 3.0,
            "max_bin": 63 if count > 2 else 255,
            "feature_fraction": float(np.clip(60 / kept.matrices.dense.shape[1], 0.15, 0.8)),
            "bagging_fraction": 0.8,
            "bagging_freq": 1,
            "seed": seed,
            "num_threads": 1,  # The folds have the cores.
            "force_col_wise": True,
            "feature_pre_filter": False,
            "verbosity": -1,
            **options,
        }
        data = lightgbm.Dataset(
            kept.matrices.dense, kept.labels, weight=kept.weights, params=settings
        )
        trees = lightgbm.Booster(settings, data)
        for stage in range(limit or 8):
            while trees.current_iteration() < round(rounds * 1.6**stage) and not trees.update():
                pass
            if limit in (None, stage + 1):
                yield {"trees": np.frombuffer(trees.model_to_string().encode(), np.uint8)}

    return path


LINEAR = (
    Learner("linear", "logistic regression", _logistic),
    Learner("linear_clipped", "logistic regression, CL-clipping", _clipped(_logistic, 2)),
)
TEXT = (
    Learner("bayes", "naive Bayes on sparse features", _bayes),
    Learner("vectors", "linear SVM on sparse features", _support_vectors),
    Learner(
        "vectors_clipped",
        "linear SVM on sparse features, CL-clipping",
        _clipped(_support_vectors, 1),
    ),
)
TREES = (
    Learner(
        "trees", "boosted trees", _trees(24, 15, learning_rate=0.08, feature_fraction_bynode=0.5)
    ),
    # Its trees have four leaves, hence the key, which stopped fits have stored.
    Learner("shrubs", "shallow boosted trees", _trees(4, 20, learning_rate=0.15)),
)


def suited_to(split: Split, sparse: csr_matrix | None, num_classes: int) -> tuple[Learner, ...]:
    """All cost in proportion to the classes. Trees gain nothing on pixels or large embeddings."""
    shape = split.example_shape
    cost = len(split) * math.prod(shape) * num_classes
    trees = len(shape) == 1 and num_classes <= 50 and (0 < shape[0] <= 256 or 0 < cost < 1e7)
    linear = 0 < math.prod(shape) <= 4096 and len(split) * num_classes <= 1e7
    # With many classes, shallow trees need so many rounds that they cost more than deep ones.
    shallow = num_classes <= 10 or len(split) * num_classes <= 1e5
    kinds = (TEXT, sparse is not None), (LINEAR, linear), (TREES if shallow else TREES[:1], trees)
    return tuple(learner for kind, is_suited in kinds if is_suited for learner in kind)
