import numpy as np
import pytest
from sklearn import metrics

import robust_clip as rc
from robust_clip._src.errors import Incompatible
from robust_clip.targets import Auc, Classes, Preference, Tags, Tokens


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"objective": "ber", "mixup": 1}, "--mixup blends classes"),
        ({"objective": "auc", "mixup": 1}, "--mixup blends classes"),
        ({"objective": "auc", "method": "elr"}, "--method=elr takes .*not auc"),
        ({"objective": "auc", "loss": "sce"}, "--loss=sce is a loss of the logits"),
        ({"objective": "auc", "clip": "per_example"}, "pairs examples together"),
        ({"objective": "auc", "label_smoothing": 0.1}, "no --label_smoothing"),
        ({"objective": "auc", "example_history": True}, "no --example_history"),
        ({"objective": "auc", "batch_size": 1}, "from 2 to 8192"),
    ],
)
def test_what_makes_no_sense_for_a_target_is_refused(blobs, flags, message):
    with pytest.raises(Incompatible, match=message):
        rc.train(blobs(2), model="linear", quiet=True, **flags)


def test_two_logits_decide_as_their_difference_does():
    outputs, labels = np.array([[1.0, 6.0], [0.0, 6.0], [2.0, 10.0], [0.0, 9.0]]), [0, 0, 1, 1]
    target = Auc(2)
    assert target.threshold(lambda: outputs, np.array(labels)) == 7
    assert target.decision_logits(outputs, 7).tolist() == [
        [1, -1],
        [0.5, -0.5],
        [-0.5, 0.5],
        [-1, 1],
    ]


def test_a_class_that_is_never_predicted_is_named():
    found = Classes(3).by_class(np.array([0, 0, 0]), np.array([0, 0, 1]), ["cat", "dog", "emu"])
    assert found.recall == {"cat": 1, "dog": 0, "emu": None}
    assert found.warnings == ["1 of the 3 classes is never predicted on the test set: 'dog'."]


@pytest.mark.parametrize(
    "names, of_seqeval",
    [
        (["O", "B-A", "I-A", "B-B", "I-B"], 0.7839009287925696),
        (["O", "B-A", "I-A", "E-A", "S-A", "E-B", "S-B"], 0.8418803418803419),
        (["O", "B", "I"], 0.7827586206896552),
    ],
)
def test_entity_f1_is_seqevals_on_labels_in_any_order(names, of_seqeval):
    """The figures are from seqeval 1.2.2. Most of these sentences break the rules of IOB."""
    random = np.random.RandomState(0)
    truth = random.choice(len(names), (200, 6))
    predicted = np.where(random.rand(200, 6) < 0.2, random.choice(len(names), (200, 6)), truth)
    labels = np.insert(truth, [0, 2, 2, 6], -1, axis=1)  # Markers, and a word's later pieces.
    logits = np.eye(len(names))[predicted.ravel()]
    assert Tokens.of(names).metrics(logits, labels)["f1"] == pytest.approx(of_seqeval)


def test_the_other_metrics_of_words_and_tags_are_scikit_learns():
    random = np.random.RandomState(0)
    scores, labels = random.randn(50, 4).round(1), random.randint(2, size=(50, 4))
    found = Tags(4).metrics(Tags(4).logits(scores), labels)
    expected = metrics.average_precision_score(labels, scores)
    assert found["mean_average_precision"] == pytest.approx(expected)
    assert found["macro_f1"] == pytest.approx(metrics.f1_score(labels, scores > 0, average="macro"))
    words = random.randint(4, size=(10, 5))
    expected = metrics.f1_score(words.ravel(), scores.argmax(1), average="macro")
    assert Tokens.of("wxyz").metrics(scores, words)["f1"] == pytest.approx(expected)


def test_equal_rewards_are_half_right_and_pairs_are_calibrated_though_the_first_always_wins():
    chosen = np.zeros(4000, int)
    assert Preference(2).metrics(np.ones((4000, 2)), chosen) == {"accuracy": 0.5}
    random = np.random.RandomState(0)
    margins = 2 * random.randn(4000)
    margins = np.where(random.logistic(size=4000) < margins, margins, -margins)
    too_sure = np.stack([3 * margins, 0 * margins], 1)
    assert Preference(2).logit_scale(too_sure, chosen) == pytest.approx(1 / 3, rel=0.15)


def test_noise_changes_whole_entities_and_missing_noise_only_takes_away():
    target = Tokens.of(["O", "B-A", "I-A", "B-B", "I-B"])
    labels = np.tile([-1, 1, -1, 2, 0, 3, 4], (3000, 1))
    for kind, shares in (("symmetric", [0.7, 0.15, 0.15]), ("missing", [0.7, 0.3, 0])):
        noisy = target.corrupt(labels, kind, 0.3, 0)
        found = [(noisy[:, [1, 3]] == form).all(1).mean() for form in ([1, 2], [0, 0], [3, 4])]
        assert found == pytest.approx(shares, abs=0.03) and sum(found) == pytest.approx(1)
        assert (noisy[:, [0, 2, 4]] == [-1, -1, 0]).all()
    tags = np.tile([1, 0, -1], (3000, 1))
    for kind, means in (("symmetric", [0.7, 0.3, -1]), ("missing", [0.7, 0, -1])):
        assert Tags(3).corrupt(tags, kind, 0.3, 0).mean(0) == pytest.approx(means, abs=0.03)
