import sys

import numpy as np
import pytest
from scipy import optimize, special

import robust_clip as rc
from robust_clip._src.errors import RunError
from robust_clip.fit import learners
from robust_clip.fit.cross_validation import CrossValidation


@pytest.mark.filterwarnings("error::FutureWarning")
def test_logistic_regression_has_the_penalty_of_its_place_on_the_path():
    random = np.random.RandomState(0)
    x, weights = random.randn(200, 4), random.uniform(0.5, 1.5, 200)
    labels = (x[:, 0] + random.randn(200) > 0).astype(int)
    examples = learners.WeightedRows(learners.Matrices(x, None), labels, weights, 2)
    second = list(learners.LINEAR[0].path(examples, 0, None))[1]

    def objective(w):
        margins = (2 * labels - 1) * (x @ w[:4] + w[4])
        return -0.1 * weights @ special.log_expit(margins) + w[:4] @ w[:4] / 2

    best = optimize.minimize(objective, np.zeros(5)).x
    np.testing.assert_allclose(np.diff(second["kernel"]).ravel(), best[:4], atol=0.01)


def test_a_missing_openmp_library_is_named_before_any_network_trains(monkeypatch, tmp_path):
    (tmp_path / "lightgbm.py").write_text("raise OSError('libgomp.so.1: cannot open')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "lightgbm", raising=False)
    monkeypatch.setattr(CrossValidation, "try_all", None)
    with pytest.raises(RunError, match="brew install libomp"):
        rc.RobustClassifier().fit(np.arange(40.0).reshape(20, 2), np.arange(20) % 2)
