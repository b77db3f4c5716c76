import functools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special

import robust_clip as rc
from robust_clip._src.errors import InputError

TAGS, KINDS = ["sad", "angry", "glad"], ["O", "B-PER", "I-PER"]


@functools.cache
def tags():
    """Multi-hot labels, probabilities and the truth. A fifth of the tags are missing."""
    random = np.random.RandomState(0)
    truth = random.rand(400, 3) < [0.5, 0.3, 0.4]
    p = special.expit(3 * (2 * truth - 1) + random.randn(400, 3))
    return (truth & (random.rand(400, 3) > 0.2)).astype(int), p, truth


@functools.cache
def tag_errors():
    return rc.audit.find_tag_errors(*tags()[:2])


@functools.cache
def sentences():
    """Labels, probabilities and the truth, for each word. The first sentence is empty."""
    random = np.random.RandomState(0)
    truth = [random.randint(3, size=row % 9) for row in range(100)]
    labels = [np.where(random.rand(len(t)) < 0.1, (t + 1) % 3, t) for t in truth]
    p = [special.softmax(5 * np.eye(3)[t] + random.randn(len(t), 3), 1) for t in truth]
    return labels, p, truth


@functools.cache
def token_errors():
    return rc.audit.find_token_errors(*sentences()[:2])


def test_all_tags_are_judged_together_as_two_classes():
    labels, p, truth = tags()
    found, alone = tag_errors(), rc.audit.find_label_errors(labels.ravel(), p.ravel())
    assert_array_equal(found.scores.ravel(), alone.scores)
    assert_array_equal(found.joint, alone.joint)
    assert found.verdict == "ok" and np.mean(found.flagged == (labels != truth)) > 0.98
    assert_array_equal(found.suggested != labels, found.flagged)
    assert found.noise_rate == pytest.approx(np.mean(labels != truth), abs=0.02)


@pytest.mark.parametrize(
    "form",
    [
        lambda y: (y == 1).tolist(),
        sparse.csr_matrix,
        lambda y: [np.flatnonzero(row) for row in y],
        lambda y: np.where(y, np.arange(3), -1),
        lambda y: pd.DataFrame(y, columns=TAGS)[TAGS[::-1]],
        lambda y: pd.Series([{TAGS[k] for k in np.flatnonzero(row)} for row in y]),
    ],
    ids=["booleans", "sparse", "columns", "padded columns", "frame", "names"],
)
def test_every_form_of_tags_gives_the_same_scores(form):
    labels, p = form(tags()[0]), tags()[1]
    if isinstance(labels, pd.Series | pd.DataFrame):
        p = pd.DataFrame(p, columns=TAGS)
    assert_array_equal(rc.audit.find_tag_errors(labels, p).scores, tag_errors().scores)


def test_unknown_and_reviewed_tags_and_a_tag_that_the_model_cannot_tell():
    labels, p, truth = tags()
    reviewed = [np.flatnonzero(row) for row in truth[:100]] + [None] * 300
    labels, p = np.where(np.arange(400)[:, None] < 390, labels, np.nan), p * [1, 1, 0] + [0, 0, 0.3]
    reviewed = [row if row is None else [TAGS[k] for k in row] for row in reviewed]
    found = rc.audit.find_tag_errors(labels, p, classes=TAGS, reviewed=reviewed)
    assert found.judged.sum(0).tolist() == [390, 390, 390]
    assert found.flagged.any() and not found.flagged[:100].any() and not found.flagged[:, 2].any()


def test_words_are_judged_as_the_rows_of_one_table():
    labels, p, truth = sentences()
    found, flat = token_errors(), rc.audit.find_label_errors(*map(np.concatenate, (labels, p)))
    assert list(map(len, found.scores)) == list(map(len, labels))
    assert_array_equal(np.concatenate(found.scores), flat.scores)
    assert np.mean(np.concatenate(found.suggested) == np.concatenate(truth)) > 0.98


@pytest.mark.parametrize(("mark", "filling"), [(-100, np.nan), (-1, 0.0)])
def test_padding_changes_no_score(mark, filling):
    labels, p, _ = sentences()
    labels = np.array([np.pad(y, (0, 8 - len(y)), constant_values=mark) for y in labels])
    p = np.array([np.pad(x, ((0, 8 - len(x)), (0, 0)), constant_values=filling) for x in p])
    found = rc.audit.find_token_errors(labels, p)
    assert_array_equal(found.judged, labels >= 0)
    assert_array_equal(found.scores[labels >= 0], np.concatenate(token_errors().scores))
    assert not found.scores[labels < 0].any()


def test_named_and_reviewed_words():
    labels, p, truth = sentences()
    labels, truth = ([[KINDS[k] for k in row] for row in rows] for rows in (labels, truth))
    p = [pd.DataFrame(x[:, ::-1], columns=KINDS[::-1]) for x in p]
    found = rc.audit.find_token_errors(labels, p, classes=KINDS, reviewed=truth[:50] + [None] * 50)
    assert [row.tolist() for row in found.suggested[:50]] == truth[:50]
    assert not np.concatenate(found.flagged[:50]).any() and np.concatenate(found.flagged).any()


def test_a_pairs_score_is_the_chance_that_it_was_flipped():
    random = np.random.RandomState(0)
    margins = 4 * random.randn(3000)
    margins[:100] = 0
    flipped = random.rand(3000) < 0.2
    as_given = np.where((random.rand(3000) < special.expit(margins)) != flipped, margins, -margins)
    found = rc.audit.find_preference_errors(special.expit(as_given / 2))
    exact = special.expit(special.logit(0.2) - as_given)
    assert found.verdict == "ok" and np.abs(found.scores - exact).mean() < 0.04
    # A tie says nothing, so it has the estimated rate, which takes some of the overlap for flips.
    assert np.ptp(found.scores[:100]) == 0 and 0.2 <= found.scores[0] < 0.3
    assert_array_equal(found.suggested == "rejected", found.flagged)
    assert_allclose(found.joint, [[3000 - found.scores.sum(), 0], [found.scores.sum(), 0]])


def test_reviewed_pairs_and_models_that_say_nothing_or_the_opposite():
    p = np.where(np.arange(300) < 30, 0.1, 0.9)
    found = rc.audit.find_preference_errors(p, reviewed=["rejected"] * 5 + [None] * 295)
    assert np.flatnonzero(found.flagged).tolist() == list(range(5, 30))
    for useless in (np.full(300, 0.5), 1 - p, p[-3:]):
        found = rc.audit.find_preference_errors(useless)
        assert found.verdict == "cannot_judge" and not found.flagged.any()


HALVES = np.full((2, 3), 0.5)
WORDS = [np.eye(3)[:2], np.eye(3)]


@pytest.mark.parametrize(
    ("kind", "arrays", "options", "message"),
    [
        ("tag", ([["sad"], ["mad"]], HALVES), {"classes": TAGS}, "row 1 of labels is 'mad'"),
        ("tag", ([["sad"], []], HALVES), {}, "give classes="),
        ("tag", ([[0], [3]], HALVES), {}, "from 0 to 2"),
        ("tag", (["sad", "glad"], HALVES), {"classes": TAGS}, "Row 0 .* list of tags"),
        ("tag", (np.zeros((2, 4), int), HALVES), {}, "Row 0 .* each of the 3 columns"),
        ("tag", ([[0, 0, 1], [0, 1]], HALVES), {}, "Row 1 .* each of the 3 columns"),
        ("tag", (np.array([[0, 0, 1], [0, 2, 1]]), HALVES), {}, "Row 1 .* a 0 or 1"),
        ("tag", ([[0]], HALVES), {}, "2 rows, so labels needs as many, not 1"),
        ("tag", ([[], []], HALVES), {"classes": TAGS[:2]}, "name the 3 columns"),
        ("tag", ([[], []], HALVES * [[1], [np.nan]]), {}, "Row 1 of probabilities has nan"),
        ("tag", ([[], []], [HALVES[:, :2]] * 3), {}, r"shape \[rows, tags\]"),
        ("token", ([[0, 1], [0, 1]], WORDS), {}, "Sentence 1 has 2 words in labels but 3"),
        ("token", ([[0, 1]], WORDS), {}, "labels needs as many"),
        (
            "token",
            ([["O"] * 2, ["O", "O", "X"]], WORDS),
            {"classes": KINDS},
            "Word 2 in sentence 1",
        ),
        ("token", ([[-1, 0], [0] * 3], [np.eye(3)[:2], WORDS[1] * np.nan]), {}, "0 in sentence 1"),
        ("token", ([[0, 1]] * 2, [np.eye(2), np.eye(3)[:2]]), {}, "Sentence 1 of probabilities"),
        ("token", ([0, 1, 2], np.eye(3)), {}, r"Each needs \[words, classes\]"),
        ("token", ([[-100] * 2, None], WORDS), {}, "No word has a label"),
        ("token", ([], []), {}, "has no words"),
        ("preference", ([0.5, np.nan],), {}, "Row 1 of probabilities has nan"),
        ("preference", ([2.5, -1],), {}, "take their sigmoid"),
        ("preference", (HALVES[:, :2],), {}, r"shape \[pairs\]"),
        ("preference", ([0.5, 0.5],), {"reviewed": [None, "tie"]}, "Row 1 of reviewed is 'tie'"),
        ("preference", ([0.5, 0.5],), {"groups": [1]}, "groups needs as many"),
    ],
)
def test_bad_input_gets_one_clear_message(kind, arrays, options, message):
    with pytest.raises(InputError, match=message):
        getattr(rc.audit, f"find_{kind}_errors")(*arrays, **options)
