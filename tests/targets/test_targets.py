import numpy as np
import pytest

import robust_clip as rc
from robust_clip._src.errors import Incompatible
from robust_clip.targets import Auc, Classes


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
