import hypothesis
import hypothesis.strategies as st
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special
from sklearn.linear_model import Ridge

import robust_clip as rc
from robust_clip._src.errors import InputError
from robust_clip.audit import held_out_ridge, judge, lesson


def learnt_mistake(classes=4, size=2000, confused=(0,), rate=0.6, seed=0):
    """Each confused class mostly gets the next one's label. The model knows the labels' chances."""
    random = np.random.RandomState(seed)
    truth, transition = np.arange(size) % classes, np.eye(classes)
    for k in confused:
        transition[k, k : k + 2] = 1 - rate, rate
    labels = (random.rand(size, 1) > transition.cumsum(1)[truth]).sum(1)
    evidence = (3 + np.log(classes) / 2) * np.eye(classes)[truth] + random.randn(size, classes)
    return labels, special.softmax(3 * evidence, axis=1) @ transition, truth


def checks_of(truth, count, seed=0):
    return {row: truth[row] for row in np.random.RandomState(seed).permutation(len(truth))[:count]}


def right(posterior, truth):
    return np.mean(posterior.argmax(1) == truth)


def test_with_no_checks_it_is_the_judge():
    random, truth = np.random.RandomState(0), np.arange(900) % 3
    features = np.eye(3, 6)[truth] + 0.35 * random.randn(900, 6)
    labels = rc.noise.symmetric(truth, 3, 0.3, 0)
    judged = judge.fit(features, labels, 3)
    p = special.softmax(judged.scores(np.arange(900)), axis=1)
    for nothing in (None, {}, [None] * 900):
        assert_allclose(rc.audit.posterior(labels, p, nothing), judged.targets(), atol=2e-3)


def test_a_few_checks_undo_a_mistake_that_the_model_has_learnt():
    labels, p, truth = learnt_mistake()
    assert right(rc.audit.posterior(labels, p), truth) < 0.9
    found = rc.audit.posterior(labels, p, checked := checks_of(truth, 80))
    assert right(found, truth) > 0.97
    assert_array_equal(found[list(checked)], np.eye(4)[list(checked.values())])
    assert np.mean(1 - found[np.arange(2000), labels]) == pytest.approx(0.15, abs=0.04)


def test_a_hundred_classes():
    labels, p, truth = learnt_mistake(100, 3000, confused=range(0, 100, 5))
    before, after = (
        right(rc.audit.posterior(labels, p, c), truth) for c in ({}, checks_of(truth, 500))
    )
    assert 1 - after < (1 - before) / 2


def test_checked_suspects_do_not_make_the_other_labels_suspect():
    random, truth = np.random.RandomState(0), np.arange(2000) % 4
    labels = rc.noise.symmetric(truth, 4, 0.05, 0)
    p = special.softmax(2 * (2 * np.eye(4)[truth] + random.randn(2000, 4)), axis=1)
    suspects = np.argsort(p[np.arange(2000), labels])[:150]
    assert np.mean((labels != truth)[suspects]) > 0.4
    found = rc.audit.posterior(labels, p, dict(zip(suspects, truth[suspects], strict=True)))
    others = np.delete(np.arange(2000), suspects)
    assert right(found[others], truth[others]) >= np.mean((labels == truth)[others]) - 0.002


@pytest.mark.parametrize("classes", [2, 30])
def test_wrong_checks_change_few_other_labels(classes):
    labels, p, truth = learnt_mistake(classes, confused=())
    checked = checks_of(truth, 100)
    checked |= {row: (checked[row] + 1) % classes for row in list(checked)[:10]}
    assert right(rc.audit.posterior(labels, p, checked), truth) > 1 - 15 / 2000


@pytest.mark.parametrize("confirmed", [0, 3])
def test_a_list_of_corrections_mends_only_its_own_rows(confirmed, caplog):
    labels, p, truth = learnt_mistake()
    rows = [*np.flatnonzero(labels != truth)[:40], *np.flatnonzero(labels == truth)[:confirmed]]
    expected = rc.audit.posterior(labels, p)
    expected[rows] = np.eye(4)[truth[rows]]
    assert_allclose(rc.audit.posterior(labels, p, {row: truth[row] for row in rows}), expected)
    assert "mend only their own rows" in caplog.text


def test_one_confirmation_does_not_vouch_for_a_long_list_of_corrections():
    random, truth = np.random.RandomState(0), np.arange(3000) % 2
    labels = rc.noise.symmetric(truth, 2, 0.2, 0)
    p = 0.2 + 0.6 * special.expit(2 * (2 * truth - 1 + random.randn(3000)))
    suspects = np.argsort(np.where(labels, p, 1 - p))[:600]
    wrong = (labels != truth)[suspects]
    checked = {row: truth[row] for row in [*suspects[wrong], suspects[~wrong][-1]]}
    assert right(rc.audit.posterior(labels, p, checked), truth) > right(
        rc.audit.posterior(labels, p), truth
    )


def test_many_wrong_suspects_do_not_silence_a_random_sample():
    labels, p, truth = learnt_mistake()
    slips = np.flatnonzero(truth > 1)[:500]
    labels[slips] = 5 - truth[slips]
    found = rc.audit.posterior(
        labels, p, checks_of(truth, 120) | dict(zip(slips, truth[slips], strict=True))
    )
    assert right(found[truth == 0], truth[truth == 0]) > 0.9


def test_corrections_of_one_class_among_fair_checks_do_not_erase_it(caplog):
    labels, p, truth = learnt_mistake(8, confused=())
    hidden = np.flatnonzero(labels == 0)[:60]  # They look like all the others of that label.
    truth[hidden] = 1
    found = rc.audit.posterior(labels, p, checks_of(truth, 120) | dict.fromkeys(hidden, 1))
    assert right(found, truth) > 0.99 and "mend only their own rows" in caplog.text


def test_rows_with_no_label_are_taught_too():
    labels, p, truth = learnt_mistake()
    labels[1000:] = -1
    found = rc.audit.posterior(labels, p, checks_of(truth, 160))
    assert right(found[1000:], truth[1000:]) > 0.95 > 0.8 > right(p[1000:], truth[1000:])


def test_names_a_series_and_a_label_for_each_row_all_mean_the_same():
    labels, p, truth = learnt_mistake(size=300)
    names, checked = np.array(list("dcba")), checks_of(truth, 30)
    expected = rc.audit.posterior(labels, p, checked)
    named = pd.Series({row: names[label] for row, label in checked.items()})
    for form in (named, named.to_dict(), named.reindex(range(300))):
        assert_allclose(rc.audit.posterior(names[labels], p, form, classes=names), expected)
    assert_allclose(
        rc.audit.posterior(labels, p, [checked.get(r, -1) for r in range(300)]), expected
    )


@hypothesis.settings(max_examples=8)
@hypothesis.given(st.integers(0, 99), st.sampled_from([2, 5]), st.integers(1, 12))
def test_any_checks_give_probabilities(seed, classes, count):
    """Some probabilities are exactly 0, and the last class is named only by checks."""
    random = np.random.RandomState(seed)
    labels, p = (
        np.arange(40) % classes,
        random.multinomial(3, [1 / classes] * classes + [0], 40) / 3,
    )
    checked = checks_of(np.where(random.rand(40) < 0.7, labels, classes), count, seed)
    found = rc.audit.posterior(labels, p, checked)
    assert found.min() >= 0 and np.allclose(found.sum(1), 1)
    assert found[list(checked)].argmax(1).tolist() == list(checked.values())


@pytest.mark.parametrize(
    "checked, message",
    [
        ({300: 0}, "names row 300, but rows are numbered 0 to 299"),
        ({-1: 0}, "names row -1"),
        ({"a": 0}, "names row a"),
        ({3: 9}, "row 3 the label 9, which is none of the classes 0, 1, 2"),
        ({3: [0, 1]}, "one label"),
        (pd.Series([0, 1], [3, 3]), "row 3 both 0 and 1"),
        ([0, 1], "must map row numbers"),
    ],
)
def test_bad_checks_get_one_message(checked, message):
    with pytest.raises(InputError, match=message):
        rc.audit.posterior(*learnt_mistake(size=300)[:2], checked)


def test_a_lesson_maximises_its_stated_posterior():
    """Against a search with numerical gradients, over the whole matrix."""
    random = np.random.RandomState(0)
    clues = lesson.Clues(*(random.randn(6, *shape) for shape in ((3,), (3, 2), (7,), (4,))))
    truth, deviations = random.randint(3, size=6), np.repeat([0.5, 0.3], [7, 4])[:, None]

    def cost(point):
        trust, matrix = point[:2], point[2:].reshape(11, 3)
        logits = clues.prior + clues.trusted @ trust + np.hstack(clues[2:]) @ matrix
        chances = 0.9 * special.softmax(logits, axis=1)[np.arange(6), truth] + 0.1 / 3
        prior = np.sum((trust / [0.5, 1]) ** 2) + np.sum((matrix / deviations) ** 2)
        return prior / 2 - np.log(chances).sum()

    found = lesson._fit(clues, truth, lesson.Freedom(0.5, 0.3))
    expected = optimize.minimize(cost, np.zeros(35)).x
    assert_allclose(np.append(found.trust, found.matrix), expected, atol=5e-3)


def test_a_row_with_no_label_gets_the_prediction_of_the_others():
    random = np.random.RandomState(0)
    features, labels = random.randn(30, 5), np.append(random.randint(3, size=20), [-1] * 10)
    x, targets = features - features.mean(0), np.eye(3)[labels[:20]]
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    scores = held_out_ridge.HeldOutRidge.fit(features, labels, 3).scores(np.arange(20, 30), 0.3)
    assert_allclose(scores, Ridge(0.3).fit(x[:20], targets).predict(x[20:]) - targets.mean(0))
