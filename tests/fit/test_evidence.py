import numpy as np

from robust_clip.fit import evidence


def test_a_drifting_log_leaks_but_a_sorted_or_grouped_file_does_not():
    random, alone = np.random.RandomState(0), np.arange(800)
    spells, drift = np.repeat(random.randint(3, size=32), 25), random.randn(800, 8).cumsum(0)
    assert evidence.neighbours_leak(drift, spells, alone)
    assert not evidence.neighbours_leak(drift, spells, alone // 100)
    assert not evidence.neighbours_leak(drift, np.sort(spells), alone)
    assert not evidence.neighbours_leak(drift, random.permutation(spells), alone)
    assert not evidence.neighbours_leak(random.randn(800, 8) + spells[:, None], spells, alone)


def test_far_rows_are_marked_only_if_their_labels_are_guesses():
    random, truth, far = np.random.RandomState(0), np.arange(900) % 3, np.arange(900) < 60
    x = random.randn(900, 8) + 4 * np.eye(8)[truth] + 9 * np.outer(far, np.eye(8)[7])
    assert not evidence.unlike_any_class(x, truth, truth).any()
    guessed = np.where(far, random.randint(3, size=900), truth)
    assert np.mean(evidence.unlike_any_class(x, guessed, truth) == far) > 0.99
