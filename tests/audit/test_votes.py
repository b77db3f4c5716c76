import numpy as np
from numpy.testing import assert_allclose
from scipy import special

from robust_clip.audit import combine_votes

RANDOM = np.random.RandomState(0)
TRUTH = RANDOM.randint(4, size=1500)
SKILL = np.array([0.95, 0.85, 0.7, 0.55, 0.4, 0.25])
ITEMS = np.repeat(np.arange(1500), 3)
PEOPLE = np.concatenate([RANDOM.permutation(6)[:3] for _ in TRUTH])
VOTES = (TRUTH[ITEMS] + (RANDOM.rand(4500) > SKILL[PEOPLE]) * RANDOM.randint(1, 4, 4500)) % 4


def test_it_nears_the_rule_that_knows_each_skill_and_gains_from_a_model():
    known = np.zeros((1500, 4))
    np.add.at(known, (ITEMS, VOTES), np.log(3 * SKILL / (1 - SKILL))[PEOPLE])
    found = combine_votes(ITEMS, PEOPLE, VOTES)
    accuracy = np.mean(found.labels == TRUTH)
    assert accuracy > np.mean(known.argmax(1) == TRUTH) - 0.015
    assert_allclose(found.annotator_accuracy, SKILL, atol=0.05)
    assert abs(found.confidence.mean() - accuracy) < 0.03
    assert np.mean((found.labels == TRUTH)[found.ask_again[:100]]) < 0.6
    for strength, gain in ((1.5, 0.05), (0, -0.01)):
        p = special.softmax(1.5 * (strength * np.eye(4)[TRUTH] + RANDOM.randn(1500, 4)), 1)
        assert np.mean(combine_votes(ITEMS, PEOPLE, VOTES, p).labels == TRUTH) > accuracy + gain


def test_irregular_votes_are_handled_and_reported():
    votes = [
        (0, "a", "x"),
        (0, "a", "y"),
        (0, "b", "y"),
        (1, "a", "x"),
        (1, "b", None),
        (9, "a", "x"),
    ]
    p = np.array([[0.5, 0.5], [0.5, 0.5], [0.1, 0.9]])
    found = combine_votes(*zip(*votes, strict=True), p, classes=["x", "y"])
    assert found.labels.tolist() == ["y", "x", "y"] and found.votes.tolist() == [2, 1, 0]
    said = " ".join(found.warnings)
    for part in ("unknown items are left out: 9", "replaces: 1", "model alone: 2", "average: b"):
        assert part in said
