"""Other ways to use a few checked rows, each with a linear model on frozen features.

Each takes the problem, the checks, a seed and one setting, and gives a test accuracy in percent.
"""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from checked_sets import Problem
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

import robust_clip as rc
from robust_clip.methods import Batch, Setup

Checks = dict[int, int]
RECIPE: dict[str, Any] = {"model": "linear", "learning_rate": 0.01, "schedule": "cosine"}
RECIPE |= {"eval_every": 1000, "group": "none", "quiet": True}
# The commands that need no checks. None holds rows out to calibrate, which only costs accuracy.
COMMANDS: dict[str, dict[str, Any]] = {
    "CE": {},
    "auto": {"clip": "cl", "calibrate": False},
    "adaptive": {"method": "adaptive", "calibrate": False},
    "judge": {},
}


def train(case: Problem, labels: np.ndarray, seed: int, decay: float, **flags: Any) -> rc.Run:
    return rc.train(case.data(labels), seed=seed, weight_decay=decay, **RECIPE | flags)


def accuracy(run: rc.Run) -> float:
    return 100 * run.result["test_accuracy"]


def replaced(case: Problem, checks: Checks, seed: int, setting: tuple[str, float]) -> float:
    """One of COMMANDS, once the checked labels are replaced."""
    command, decay = setting
    judge = StandardScaler().fit_transform(case.x) if command == "judge" else None
    return accuracy(train(case, case.mended(checks), seed, decay, judge=judge, **COMMANDS[command]))


def _on_checks(case: Problem, checks: Checks, seed: int, **flags: Any) -> float:
    """A class that no check has is kept, so that the model's outputs stay the same."""
    data = case.x[list(checks)], np.array(list(checks.values())), case.x_test, case.y_test
    return accuracy(rc.train(data, seed=seed, epochs=100, **RECIPE | flags))


def alone(case: Problem, checks: Checks, seed: int, decay: float) -> float:
    return _on_checks(case, checks, seed, weight_decay=decay)


def afterwards(case: Problem, checks: Checks, seed: int, rate: float, start: rc.Run) -> float:
    """Zhu et al. (2023): the model of the noisy labels trains on, on the checks alone."""
    return _on_checks(case, checks, seed, init_from=start, learning_rate=rate)


class _GoldLoss:
    """The loss of a checked row is cross-entropy, and that of another is -log (p T)_label."""

    def __init__(self, transition: np.ndarray, is_checked: np.ndarray) -> None:
        self._state = transition, is_checked

    # Its arrays travel in the state, so all instances can share one compilation.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, _GoldLoss)

    def __hash__(self) -> int:
        return 0

    def init(self, setup: Setup) -> tuple[np.ndarray, np.ndarray]:
        return self._state

    def apply(self, logits: jax.Array, batch: Batch, state: Any) -> tuple[jax.Array, Any]:
        transition, is_checked = state
        plain = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels)
        log_joint = jax.nn.log_softmax(logits) + jnp.log(transition.T[batch.labels])
        return jnp.where(is_checked[batch.rows], plain, -jax.nn.logsumexp(log_joint, 1)), state


def gold_loss(case: Problem, checks: Checks, seed: int, decay: float, start: rc.Run) -> float:
    """Hendrycks et al. (2018): row k of T is the noisy model's mean output on checks of class k."""
    p, truth = start.predict_proba(case.x[list(checks)]), np.array(list(checks.values()))
    transition = np.eye(p.shape[1], dtype=np.float32)
    for label in np.unique(truth):
        transition[label] = p[truth == label].mean(0)
    method = _GoldLoss(transition + 1e-6, np.isin(np.arange(len(case.labels)), list(checks)))
    return accuracy(train(case, case.mended(checks), seed, decay, method=method, calibrate=False))


def cleanlab(case: Problem, checks: Checks, seed: int, strength: float) -> float:
    """`CleanLearning`, once the checked labels are replaced. It has no other use for them."""
    from cleanlab.classification import CleanLearning  # noqa: PLC0415 - it is an extra.

    scaler = StandardScaler().fit(case.x)
    # One job, because cleanlab would otherwise fork a process that JAX has threaded.
    model = CleanLearning(
        LogisticRegression(C=strength, max_iter=200),
        seed=seed,
        find_label_issues_kwargs={"n_jobs": 1},
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.fit(scaler.transform(case.x), case.mended(checks))
    return 100 * float(np.mean(model.predict(scaler.transform(case.x_test)) == case.y_test))
