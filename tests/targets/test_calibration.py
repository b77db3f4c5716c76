import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special
from sklearn.metrics import log_loss

import robust_clip as rc
from robust_clip.experiment import task
from robust_clip.experiment.settings import Settings
from robust_clip.targets import calibration
from robust_clip.training import loop
from robust_clip.training.job import rows_to_hold_out

RANDOM = np.random.RandomState(0)
X = RANDOM.randn(3400, 3).astype(np.float32)
Y = (2 * X + RANDOM.gumbel(size=X.shape)).argmax(1)
DATA = X[:400], Y[:400], X[400:], Y[400:]
RECIPE = {"model": "linear", "learning_rate": 0.3, "epochs": 5}
FLAGS = RECIPE | {"quiet": True}


@pytest.mark.parametrize("random_share", [0, 0.3])
def test_the_scale_undoes_overconfidence_whatever_share_of_the_labels_is_random(random_share):
    labels = np.where(RANDOM.rand(len(Y)) < random_share, RANDOM.randint(3, size=len(Y)), Y)
    assert calibration.logit_scale(10 * X, labels, False) == pytest.approx(0.2, rel=0.15)


def test_a_handful_of_labels_leaves_good_probabilities_nearly_alone():
    assert calibration.logit_scale(2 * X[:4], Y[:4], False) == pytest.approx(1, abs=0.2)


def test_the_measures_have_their_usual_definitions():
    p = np.array([[0.9, 0.1], [0.1, 0.9], [0.62, 0.38], [0.36, 0.64]])
    found = calibration.scores(np.log(p), np.array([0, 0, 0, 1]))
    assert found["log_loss"] == pytest.approx(log_loss([0, 0, 0, 1], p))
    assert found["calibration_error"] == pytest.approx((abs(0.5 - 0.9) + abs(1 - 0.63)) / 2)


@given(st.integers(0, 2**32 - 1), st.sampled_from([10, 300, 20_000]), st.booleans())
def test_held_rows_are_few_and_in_whole_groups_and_cost_no_class(seed, size, grouped):
    random = np.random.RandomState(seed)
    labels = random.geometric(0.4, size) - 1
    groups = random.geometric(5 / size, size) if grouped else None
    held = rows_to_hold_out(labels, random, groups)
    assert len(held) <= min(0.05 * size, 500) and set(np.delete(labels, held)) == set(labels)
    if grouped:
        assert not set(groups[held]) & set(np.delete(groups, held))
    else:
        assert len(held) == min(size // 20, 500)


@pytest.mark.parametrize(
    ("flags", "held"),
    [
        ({}, 0),
        ({"calibrate": True}, 20),
        ({"clip": "cl"}, 20),
        ({"method": "elr"}, 20),
        ({"method": "adaptive", "calibrate": False}, 0),
        ({"clip": "cl", "validation_fraction": 0.1}, 0),
    ],
)
def test_rows_are_held_out_only_where_they_are_needed(flags, held):
    assert len(task.prepare(Settings.of(dataset=DATA, **flags)).held_out) == held


@pytest.mark.parametrize("mixup", [None, pytest.param(1, marks=pytest.mark.slow)])
def test_held_labels_set_the_scale_and_teach_nothing(mixup):
    job = task.prepare(Settings.of(dataset=DATA, clip="cl", tau=2, mixup=mixup, **RECIPE)).job

    def trained(labels):
        train = job.data.train.relabel(labels)
        data = dataclasses.replace(job.data, train=train, held_out=tuple(range(20)))
        return loop.train(dataclasses.replace(job, data=data))

    first = trained(Y[:400])
    second = trained(np.where(np.arange(400) < 20, (Y[:400] + 1) % 3, Y[:400]))
    np.testing.assert_equal(first.state.params, second.state.params)
    assert first.progress.history[-1]["logit_scale"] != second.progress.history[-1]["logit_scale"]


def test_the_scale_is_that_of_the_given_labels_alone():
    noisy = rc.noise.symmetric(Y[:400], 3, 0.3, 0)
    arrays = {"x_train": DATA[0], "y_train": noisy, "x_test": DATA[2], "y_test": DATA[3]}
    more = arrays | {"truth": Y[:400], "y_test": DATA[3][::-1]}
    first = rc.train(arrays, clip="cl", tau=2, **FLAGS)
    second = rc.train(more, clip="cl", tau=2, clean_label="truth", **FLAGS)
    assert first.result["logit_scale"] == second.result["logit_scale"]


@pytest.mark.slow
def test_each_set_of_stored_weights_gives_the_probabilities_that_were_measured(tmp_path):
    flags = FLAGS | {"epochs": 30, "ema": 0.9, "validation_fraction": 0.4}
    rc.train(DATA, clip="cl", tau=2, workdir=tmp_path, **flags)
    run = rc.load(tmp_path)
    assert run.result["calibrated_to"] == "given labels"
    for weights in ("last", "ema", "selected", "selected_ema"):
        prefix = "" if weights == "last" else f"{weights}_"
        found = log_loss(DATA[3], run.predict_proba(DATA[2], weights))
        assert_allclose(found, run.result[f"{prefix}test_log_loss"], rtol=1e-4)
    raw = calibration.scores(run.predict_logits(DATA[2]), DATA[3])["calibration_error"]
    assert run.result["test_calibration_error"] < raw / 2


@pytest.mark.slow
def test_held_rows_are_still_judged_and_without_them_probabilities_are_raw():
    run = rc.train(DATA, method="adaptive", example_history=True, **FLAGS)
    assert len(run.suspects) == 400 and run.suspects.score.min() > 0
    assert run.examples.mean_margin.notna().all()
    clipped = rc.train(DATA, clip="cl", tau=0.5, example_history=True, **FLAGS).examples
    assert clipped.clipped_fraction.eq(0).sum() == 20  # Such a tau clips every row that teaches.
    raw = rc.train(DATA, method="adaptive", calibrate=False, **FLAGS)
    assert raw.result["calibrated_to"] is None
    assert_allclose(raw.predict_proba(X), special.softmax(raw.predict_logits(X), 1))
