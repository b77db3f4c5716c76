import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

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
        (lambda: rc.noise.mutual_contamination([0, 1], 0.4, 0.6, 0), "swap"),
        (lambda: rc.noise.mutual_contamination([0, 1] * 5, 1, 0, 0, 6), "at most 5"),
    ],
)
def test_impossible_requests(call, message):
    with pytest.raises(ValueError, match=message):
        call()
