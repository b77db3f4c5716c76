"""Decisions teach `fit`'s model and its ranking; and `fit` scores splits that are kept apart."""

import pathlib

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import average_precision_score
from sklearn.model_selection import cross_val_score

import robust_clip as rc
from robust_clip._src.errors import InputError

NAMES, TRUTH = np.array(["cat", "dog", "wolf"]), np.arange(900) % 3
_RANDOM = np.random.RandomState(0)
X = pd.DataFrame(3.5 * np.eye(3)[TRUTH] + _RANDOM.randn(900, 3)).round(4).add_prefix("x")
GIVEN = np.where((TRUTH == 2) & (_RANDOM.rand(900) < 0.7), 1, TRUTH)[:600]
WRONG = TRUTH[:600] != GIVEN

pytestmark = pytest.mark.usefixtures("quick_fits")


@pytest.fixture
def fit(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X[:600].assign(label=NAMES[GIVEN]).to_csv("data.csv", index=False)
    X[600:].assign(label=NAMES[TRUTH[600:]]).to_csv("test.csv", index=False)

    def run(**flags):
        output = command(
            "fit", **{"dataset": "data.csv", "test_data": "test.csv", "workdir": "run"} | flags
        )
        return rc.load("run"), output

    return run


def check_sample(count):
    sample = pd.read_csv("run/rows_to_check.csv")[:count]
    sample.assign(label=NAMES[TRUTH[sample.row]]).to_csv("checks.csv", index=False)
    return sample.row


def test_a_checked_sample_mends_the_model_and_the_ranking_and_the_page_says_how(fit):
    before, _ = fit()
    assert before.result["taught"] is None and before.result["test_accuracy"] < 0.8
    scores_before = before.suspects.sort_values("row").score.to_numpy()
    rows = check_sample(100)
    after, output = fit(decisions="checks.csv")
    assert after.result["test_accuracy"] > 0.95
    suspects, unchecked = after.suspects.sort_values("row"), ~np.isin(np.arange(600), rows)
    precisions = [
        average_precision_score(WRONG[unchecked], scores[unchecked])
        for scores in (scores_before, suspects.score.to_numpy())
    ]
    assert precisions[1] > max(0.95, precisions[0])
    assert np.mean(suspects.suggested_label == NAMES[TRUTH[:600]]) > 0.96
    assert after.result["taught"] == {"checks": 100, "corrected": WRONG[rows].sum()}
    assert after.result["out_of_fold_score"] > 0.95  # A second-likeliest class is no miss.
    first = after.result["confusions"][0]
    assert (first["true_label"], first["given_label"]) == ("wolf", "dog")
    assert first["checks"] == WRONG[rows].sum() and first["share"] == pytest.approx(0.7, abs=0.1)
    page = pathlib.Path("run/report.html").read_text()
    assert "to give <b>dog</b> for <b>wolf</b>" in page and "'dog' for 'wolf'" in output
    # The sample has taught today's model, so it can only test the one that drew it.
    low, high = after.result["measured"]["model_accuracy_interval"]
    assert low < before.result["test_accuracy"] < high < 0.95 and "before these checks" in page


def test_the_measured_share_is_at_least_that_of_the_labels_known_to_be_wrong(fit):
    fit()
    check_sample(24)
    fit(decisions="checks.csv")
    pd.Series(NAMES[TRUTH[:600]], name="label").to_csv("all.csv", index_label="row")
    assert fit(decisions="all.csv")[0].result["noise_rate_interval"] == pytest.approx(
        [WRONG.mean()] * 2
    )


def test_corrections_alone_teach_nothing_and_the_command_says_so(fit):
    pd.Series("wolf", np.flatnonzero(WRONG)[:20], name="label").to_csv("a.csv", index_label="row")
    run, output = fit(decisions="a.csv")
    assert run.result["taught"] is None and "mend only their own rows" in output


def test_separate_splits_are_scored_and_audited_but_clean_needs_neither(fit, command):
    X[600:700].assign(label=NAMES[TRUTH[601:701]]).to_csv("dev.csv", index=False)
    run, output = fit(validation_data="dev.csv")
    for name, file in (("test", "test.csv"), ("validation", "dev.csv")):
        labels = pd.read_csv(file).label
        assert run.result[f"{name}_accuracy"] == np.mean(run.predict(file) == labels)
        assert len(pd.read_csv(f"run/{name}_suspects.csv")) == len(labels)
        assert f"{name}_accuracy" in output
        assert (
            f"--{name}_data={pathlib.Path(file).resolve()}"
            in pathlib.Path("run/report.html").read_text()
        )
        pathlib.Path(file).unlink()
    command("clean", workdir="run", output="clean.csv")
    assert pathlib.Path("clean.csv").read_text() == pathlib.Path("data.csv").read_text()


def test_soft_labels_are_fitted_as_their_likeliest_class(fit):
    soft = [str(row) for row in (0.1 + 0.7 * np.eye(3)[GIVEN]).round(2).tolist()]
    X[:600].assign(label=soft).to_csv("soft.csv", index=False)
    run, _ = fit(dataset="soft.csv", test_data="none")
    assert run.suspects.sort_values("row").given_label.astype(int).tolist() == GIVEN.tolist()


def test_the_estimator_takes_checks_by_row_or_for_each_row():
    x, y, checked = X[:600], NAMES[GIVEN], dict(enumerate(NAMES[TRUTH[:100]]))
    model = rc.RobustClassifier().fit(x, y, checked=checked)
    assert model.score(X[600:], NAMES[TRUTH[600:]]) > 0.95
    assert model.suggested_labels_[:100].tolist() == list(checked.values())
    assert np.mean(model.flagged_[100:] == WRONG[100:]) > 0.95 and not model.flagged_[:100].any()
    each = np.array([checked.get(row) for row in range(600)], object)
    assert_allclose(
        rc.RobustClassifier().fit(x, y, checked=each).label_scores_, model.label_scores_
    )
    each[:] = np.where(np.arange(600) % 5, None, NAMES[TRUTH[:600]])
    agreement = cross_val_score(rc.RobustClassifier(), x, y, cv=2, params={"checked": each})
    assert agreement.mean() == pytest.approx(1 - WRONG.mean(), abs=0.05)
    with pytest.raises(InputError, match="'bird', which is none of the classes"):
        rc.RobustClassifier().fit(x, y, checked={0: "bird"})


def test_a_class_that_the_model_cannot_recognise_does_not_swell():
    """Its label is given at random, so the rows that have it belong to the other classes."""
    random, truth = np.random.RandomState(0), np.arange(900) % 2
    x = 3 * np.eye(2)[truth] + random.randn(900, 2)
    y = np.where(random.rand(900) < 0.25, 2, truth)
    model = rc.RobustClassifier().fit(x, y, checked=dict(enumerate(truth[:60])))
    assert not model.flagged_[y == 2].any() and model.predict_proba(x)[:, 2].mean() < 0.1


def test_checks_do_not_erase_a_rare_outcome_whose_labels_are_right():
    random = np.random.RandomState(0)
    x = random.randn(1500, 3)
    y = (random.rand(1500) < 1 / (1 + np.exp(3 - 1.2 * x[:, 0]))).astype(int)
    plain = rc.RobustClassifier(objective="ber").fit(x, y)
    taught = rc.RobustClassifier(objective="ber").fit(x, y, checked=dict(enumerate(y[:50])))
    assert not taught.flagged_.any() and np.mean(taught.predict(x) == plain.predict(x)) > 0.9
