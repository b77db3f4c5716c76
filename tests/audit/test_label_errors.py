import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import robust_clip as rc
from robust_clip.audit import blend, find_label_errors


def problem(size, classes, rate, seed=0, spread=6):
    """True classes drawn from known probabilities, and labels with symmetric noise."""
    random = np.random.RandomState(seed)
    p = special.softmax(spread * random.randn(size, classes), 1)
    truth = (p.cumsum(1) > random.rand(size, 1)).argmax(1)
    return rc.noise.symmetric(truth, classes, rate, seed), p, truth


def test_scores_are_the_posterior_under_the_true_noise():
    labels, p, truth = problem(8000, 4, 0.3)
    joint = p * np.where(np.eye(4)[labels], 0.7, 0.1)
    expected = 1 - joint[np.arange(8000), labels] / joint.sum(1)
    found = find_label_errors(labels, p)
    assert np.abs(found.scores - expected).mean() < 0.02
    assert np.mean(found.suggested != truth) < 0.6 * np.mean(labels != truth)


@pytest.mark.slow
def test_under_random_slips_the_guess_is_close_and_following_the_flags_mends_labels():
    for seed in range(20):
        labels, p, truth = problem((300, 2000)[seed % 2], 2 + seed % 3, seed % 5 / 12, seed, 12)
        found, wrong = find_label_errors(labels, p), labels != truth
        assert abs(found.noise_rate - wrong.mean()) < 1.5 / len(labels) ** 0.5
        assert (np.where(found.flagged, found.suggested, labels) != truth).sum() <= wrong.sum() + 1


@pytest.mark.parametrize("seed", [0, 691, 806])  # On the last two, one run of L-BFGS-B stalls.
def test_more_candidates_never_make_a_worse_blend(seed):
    random = np.random.RandomState(seed)
    signal = 1.5 * random.randn(2000, 1) - 1.5
    truth = (random.rand(2000) < special.expit(signal[:, 0])).astype(int)
    outputs = [signal + blur * random.randn(2000, 1) for blur in (2, 1.5, 0.3, 0.4)]
    labels = rc.noise.symmetric(truth, 2, 0.2, seed)
    assert blend.fit(outputs, labels).loss < blend.fit(outputs[2:], labels).loss + 1e-4


def test_no_signal_cannot_be_judged():
    random = np.random.RandomState(0)
    found = find_label_errors(random.randint(2, size=1000), random.dirichlet([5, 5], 1000))
    assert found.verdict == "cannot_judge" and not found.flagged.any()
    assert np.isnan([found.noise_rate, *found.noise_rate_interval]).all()
    assert "no better than guessing" in found.warnings[0]


@pytest.mark.parametrize(("share", "gap"), [(0.5, 2.4), (0.1, 0.8), (0.5, 0.3)])
def test_classes_that_overlap_are_not_taken_for_wrong_labels(share, gap):
    random = np.random.RandomState(0)
    truth = (random.rand(4000) < share).astype(int)
    x = random.randn(4000) + gap * truth
    found = find_label_errors(truth, special.expit(gap * x - gap**2 / 2 + special.logit(share)))
    assert found.flagged[truth == 1].mean() < 0.05


@pytest.mark.parametrize("rate", [0.15, 0.3])
def test_a_regular_confusion_is_found_though_the_model_has_learnt_it(rate):
    random, truth = np.random.RandomState(0), np.arange(3000) % 6
    given = np.where(random.rand(3000) < rate, (truth + 1) % 6, truth)
    learnt = (1 - rate) * np.eye(6)[truth] + rate * np.eye(6)[(truth + 1) % 6]
    p = special.softmax(np.log(learnt + 1e-3) + 0.1 * random.randn(3000, 6), 1)
    found, wrong = find_label_errors(given, p), given != truth
    assert abs(found.noise_rate - wrong.mean()) < 0.03
    assert np.mean(found.flagged == wrong) > 0.97


def test_exact_zeros_absent_classes_names_and_missing_labels():
    truth = np.arange(400) % 2 * 2
    labels = np.where(np.arange(400) < 40, 2 - truth, truth)
    named = np.array(["ant", "bee", "cow", None], object)[np.append(labels[:-1], -1)]
    found = find_label_errors(named, np.eye(3)[truth], classes=["ant", "bee", "cow"])
    assert_array_equal(found.flagged, labels != truth)
    assert found.suggested[0] == "ant" and np.isfinite(found.scores).all() and not found.judged[-1]


def test_reviewed_rows_are_never_flagged_and_count_as_corrected():
    labels, p, truth = problem(600, 2, 0.15, spread=4)
    before = find_label_errors(labels, p)
    reviewed = np.where(before.scores >= np.sort(before.scores)[-100], truth, -1)
    after = find_label_errors(labels, p, reviewed=reviewed)
    assert not after.flagged[reviewed >= 0].any()
    assert after.noise_rate == pytest.approx(np.mean((labels != truth) & (reviewed < 0)), abs=0.04)


def test_many_classes_give_the_noise_that_all_their_columns_would():
    labels, p, truth = problem(4000, 120, 0.2, spread=10)
    mix = blend.fit([np.log(p)], labels)
    assert abs(mix.replaced.sum() - np.mean(labels != truth)) < 0.02
    assert abs(mix.weights[0] - 1) < 0.1


@pytest.mark.parametrize(
    ("labels", "p", "message"),
    [
        ([0, 1], [[3.0, -2], [0, 1]], "softmax"),
        ([0, 1], [[np.nan, 1], [0, 1]], "Row 0"),
        ([0, 2], np.eye(2), "Row 1 of labels is 2"),
        (["a", "b"], np.eye(2), "classes="),
        ([0, 1, 1], np.eye(2), "as many"),
    ],
)
def test_bad_arrays_get_one_message(labels, p, message):
    with pytest.raises(ValueError, match=message):
        find_label_errors(labels, p)


def test_the_blend_recovers_the_temperature_and_the_noise_and_ignores_junk():
    labels, p, _ = problem(8000, 4, 0.3)
    mix = blend.fit([2 * np.log(p), np.random.RandomState(1).randn(8000, 4)], labels)
    assert_allclose([*mix.weights, *mix.replaced], [0.5, 0, 0.1, 0.1, 0.1, 0.1], atol=0.06)


def test_a_candidate_that_says_the_same_of_every_row_has_no_share():
    scores = np.random.RandomState(0).randn(500, 1)
    mix = blend.fit([scores, np.ones((500, 1))], (scores[:, 0] > -0.5).astype(int))
    assert_allclose(mix.shares, [1, 0], atol=1e-6)


@pytest.mark.slow
def test_it_loads_no_trainer():
    code = "import robust_clip as rc, sys; rc.audit; "
    code += "assert not {'flax', 'pandas', 'sklearn'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(("rate", "spread"), [(0.1, 1.5), (0.18, 5)], ids=["overlap", "slips"])
def test_ok_says_that_the_ranking_is_useful_and_gives_no_interval(rate, spread):
    labels, p, truth = problem(3000, 4, rate, spread=spread)
    found, wrong = find_label_errors(labels, p), labels != truth
    assert found.verdict == "ok" and not found.warnings
    assert np.isnan(found.noise_rate_interval).all() and found.noise_rate == found.scores.mean()
    assert wrong[found.flagged].mean() > 2 * wrong.mean()


def test_probabilities_that_have_seen_the_labels_are_suspected():
    labels, p, _ = problem(1000, 4, 0.2)
    found = find_label_errors(labels, 0.63 * np.eye(4)[labels] + 0.37 * p)  # As a forest's are.
    assert found.verdict == "doubtful" and "in-sample" in " ".join(found.warnings)


def test_two_columns_in_the_wrong_order_are_named_and_not_flagged():
    labels, p, _ = problem(1000, 5, 0.1)
    found = find_label_errors(labels, p[:, [0, 3, 2, 1, 4]])
    assert found.verdict != "ok" and "3 for 1" in " ".join(found.warnings)
    assert not found.flagged[np.isin(labels, (1, 3))].any()


def test_a_frame_is_aligned_by_its_headings_and_any_type_of_number_will_do():
    labels, p, _ = problem(600, 3, 0.2)
    expected, names = find_label_errors(labels, p), np.array(["ant", "bee", "cow"])
    frame = pd.DataFrame(p, columns=names)[["cow", "ant", "bee"]].astype("Float64")
    assert_allclose(find_label_errors(names[labels], frame, classes=names).scores, expected.scores)
    with pytest.raises(ValueError, match="contradict classes= at 'cow', 'bee'"):
        find_label_errors(names[labels], frame.rename(columns={"ant": "a"}), classes=names)
    rounded = find_label_errors(labels, jnp.asarray(p, jnp.bfloat16))
    assert_allclose(rounded.scores, expected.scores, atol=0.02)


def test_a_row_whose_group_is_missing_stands_alone():
    labels, p, _ = problem(600, 3, 0.2)
    groups = [None, np.nan, pd.NA] * 199 + ["a", "b", "c"]
    found = find_label_errors(labels, p, groups=groups)
    assert_array_equal(found.scores, find_label_errors(labels, p).scores)
