import tracemalloc

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge

from robust_clip.audit import held_out_ridge, judge


def clusters(transition, size=1500, spread=0.25):
    random, count = np.random.RandomState(0), len(transition)
    truth = random.randint(count, size=size)
    labels = (random.rand(size, 1) > np.cumsum(transition, 1)[truth]).sum(1)
    return np.eye(count, 8)[truth] + spread * random.randn(size, 8), labels, truth


def judged(features, labels, classes):
    found = judge.fit(features, labels, classes)
    return found.channel, *found.beliefs_and_targets(np.arange(len(labels)))


@pytest.mark.parametrize("width", [3, 40])
def test_scores_are_those_of_refitting_without_each_row(width):
    random = np.random.RandomState(0)
    features, labels = random.randn(20, width) + 5, random.randint(3, size=20)
    x, targets = features - features.mean(0), np.eye(3)[labels]
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    ridge = held_out_ridge.HeldOutRidge.fit(features, labels, 3, chunk_values=7 * width)
    scores = ridge.scores(np.arange(20), 0.3)
    for row, found in enumerate(scores):
        others = np.arange(20) != row
        refit = Ridge(0.3).fit(x[others], targets[others]).predict(x[[row]])[0]
        assert_allclose(found, refit - targets[others].mean(0), atol=1e-9)


def test_it_recovers_symmetric_noise_and_the_truth():
    features, labels, truth = clusters(transition := 0.15 + 0.4 * np.eye(4))
    channel, _, targets = judged(features, labels, 4)
    assert channel.noise == "symmetric"
    assert_allclose(channel.transition, transition, atol=0.04)
    assert np.mean(targets.argmax(1) == truth) > 0.97


def test_it_finds_which_class_is_mistaken_for_which():
    transition = np.eye(4)
    transition[0, :2] = 0.65, 0.35
    features, labels, truth = clusters(transition)
    channel, _, targets = judged(features, labels, 4)
    assert channel.noise == "by_class"
    assert_allclose(channel.transition, transition, atol=0.07)
    assert np.mean(targets.argmax(1) == truth) > 0.97 > np.mean(labels == truth) + 0.05


@pytest.mark.parametrize("noise", ["symmetric", "by_class"])
def test_a_large_matrix_is_given_up_only_if_it_cannot_pay(noise):
    random, truth = np.random.RandomState(0), np.arange(6000) % 20
    shifts = random.randint(1, 20, 6000) if noise == "symmetric" else 1
    labels = np.where(random.rand(6000) < 0.15, (truth + shifts) % 20, truth)
    found = judge.of_logits(3 * np.eye(20)[truth] + random.randn(6000, 20), labels, None)
    assert found.channel.noise == noise
    assert_allclose(found.channel.transition.diagonal(), 0.85, atol=0.08)


@hypothesis.settings(max_examples=5)
@hypothesis.given(st.integers(0, 99), st.sampled_from([5, 60]), st.sampled_from([0.05, 0.4]))
def test_random_features_change_no_label_and_know_nothing(seed, width, rare):
    random = np.random.RandomState(seed)
    labels = random.choice([0, 2, 3], 200, p=[rare, 0.6 - rare, 0.4])  # Class 1 has no row.
    _, beliefs, targets = judged(random.randn(200, width), labels, 4)
    assert_array_equal(targets, np.eye(4)[labels])
    assert np.mean(beliefs.argmax(1) == labels) < 0.68


def test_right_labels_stay_and_constant_features_do_no_harm():
    features, labels, _ = clusters(np.eye(3), spread=0.5)
    assert judged(features, labels, 3)[2][np.arange(1500), labels].mean() > 0.98
    assert_array_equal(judged(np.ones((1500, 2)), labels, 3)[2], np.eye(3)[labels])


def test_nothing_is_held_for_each_row_and_class():
    random = np.random.RandomState(0)
    truth, centres = random.randint(200, size=100_000), random.randn(200, 16)
    labels = np.where(random.rand(100_000) < 0.3, random.randint(200, size=100_000), truth)
    features = centres[truth] + 0.3 * random.randn(100_000, 16)
    tracemalloc.start()
    found = judge.fit(features, labels, 200, sample_values=2**17)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000 * 200 * 4 * 0.75  # The features' chunks are most of it.
    targets = found.beliefs_and_targets(np.arange(1000))[1]
    assert np.mean(targets.argmax(1) == truth[:1000]) > 0.9
