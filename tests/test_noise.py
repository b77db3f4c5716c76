import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import robust_clip as rc


def test_symmetric_noise_has_the_stated_transition_matrix():
    labels = np.arange(200_000) % 5
    counts = np.zeros((5, 5))
    np.add.at(counts, (labels, rc.noise.symmetric(labels, 5, 0.4, 0)), 1)
    assert_allclose(counts / 40_000, np.where(np.eye(5), 0.6, 0.1), atol=0.01)


@given(st.integers(2, 256), st.floats(0, 1), st.integers(0, 2**32 - 1))
def test_noise_at_a_lower_rate_is_part_of_that_at_rate_one(classes, rate, seed):
    labels = (np.arange(300) % classes).astype(np.uint8)
    some, every = (rc.noise.symmetric(labels, classes, r, seed) for r in (rate, 1.0))
    assert (every != labels).all() and every.max() < classes
    assert ((some == labels) | (some == every)).all()


def test_contamination_draws_exact_shares_without_replacement():
    labels = np.arange(10_000) % 2
    rows, given_labels = rc.noise.mutual_contamination(labels, 0.65, 0.45, 1, 4540)
    assert len(set(rows)) == 9080
    assert_array_equal([labels[rows][given_labels == c].sum() for c in (1, 0)], [2951, 2043])
    assert labels[rc.noise.mutual_contamination(labels, 0.65, 0.45, 1)[0]].sum() >= 4999


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rc.noise.symmetric([0, 2], 2, 0.1, 0), "from 0 to 1"),
        (lambda: rc.noise.symmetric([0, 1], 2, 40, 0), "between 0 and 1"),
        (lambda: rc.noise.pair([0, 1], 2, 0.1, 0, {0: 2}), "Paired classes"),
        (lambda: rc.noise.transition([0, 1], [[1, 0], [1]], 0), "one length"),
        (lambda: rc.noise.transition([0, 2], np.eye(2), 0), "from 0 to 1"),
        (lambda: rc.noise.instance([[1.0]], [0, 1], 2, 0.1, 0), "for each label"),
        (lambda: rc.noise.mutual_contamination([0, 1], 0.4, 0.6, 0), "swap"),
        (lambda: rc.noise.mutual_contamination([0, 1] * 5, 1, 0, 0, 6), "at most 5"),
    ],
)
def test_impossible_requests(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_pairs_flip_at_once_and_otherwise_go_to_the_next_class():
    labels = np.arange(10)
    flips = [rc.noise.pair(labels, 10, 1, 0, p) for p in (rc.noise.MNIST_PAIRS, {3: 5, 5: 3}, None)]
    assert_array_equal(flips[0], [0, 1, 7, 8, 4, 6, 5, 1, 8, 9])
    assert_array_equal(flips[1][[3, 5]], [5, 3])
    assert_array_equal(flips[2], [1, 2, 3, 4, 5, 6, 7, 8, 9, 0])
    assert rc.noise.pair(np.zeros(20_000, int), 2, 0.3, 0).mean() == pytest.approx(0.3, abs=0.01)


def test_a_matrix_is_read_by_rows_and_a_zero_entry_is_never_drawn():
    matrix, labels = np.array([[0.7, 0.3, 0], [0, 0, 1], [0.33, 0.33, 0.33]]), np.arange(90_000) % 3
    counts = np.zeros((3, 3))
    np.add.at(counts, (labels, rc.noise.transition(labels, matrix, 0)), 1)
    assert_allclose(counts / 30_000, matrix, atol=0.012)
    assert not counts[matrix == 0].any()


@pytest.mark.parametrize("rate", [0.05, 0.4])
def test_instance_noise_has_the_truncated_normal_rate_and_follows_the_features(rate):
    labels, kind = np.arange(40_000) % 5, np.arange(40_000) % 7
    given_labels = rc.noise.instance(30 * np.eye(7)[kind], labels, 5, rate, 0)
    wrong = given_labels != labels
    expected = stats.truncnorm.mean(-rate / 0.1, (1 - rate) / 0.1, rate, 0.1)
    assert wrong.mean() == pytest.approx(expected, abs=0.007)
    counts = np.zeros((5, 7, 5))
    np.add.at(counts, (labels[wrong], kind[wrong], given_labels[wrong]), 1)
    # Like examples get like wrong labels, and within a class, unlike ones get others.
    assert counts.max(2).sum() > 0.9 * wrong.sum() > 1.3 * counts.sum(1).max(1).sum()
    assert_array_equal(rc.noise.instance(kind, labels, 5, 0, 0), labels)
