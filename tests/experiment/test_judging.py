import dataclasses

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import robust_clip as rc
from robust_clip._src.errors import InputError
from robust_clip.audit import judge
from robust_clip.experiment import judging, task
from robust_clip.experiment.settings import Settings
from robust_clip.training import feed
from tests import tiny_models as tiny

QUICK = {"model": "linear", "learning_rate": 0.05, "epochs": 30, "noise_rate": 0.5, "quiet": True}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Inputs wide enough for a linear model to learn wrong labels by heart, and good features."""
    random, y = np.random.RandomState(0), np.arange(500) % 4
    x = 3 * np.eye(4, 150)[y] + random.randn(500, 150)
    path = tmp_path_factory.mktemp("judge") / "features.npy"
    np.save(path, np.eye(4)[y[:300]] + 0.15 * random.randn(300, 4))
    return (x[:300], y[:300], x[300:], y[300:]), path


@pytest.mark.slow
def test_a_judge_helps_ranks_the_labels_and_is_named_in_reports(data, tmp_path, caplog):
    plain, judged = found = rc.sweep(data[0], judge=["none", data[1]], workdir=tmp_path, **QUICK)
    assert judged.result["test_accuracy"] > plain.result["test_accuracy"] + 0.15
    for name in ("judge_accuracy", "judge_estimated_accuracy", "judge_target_accuracy"):
        assert judged.result[name] > 0.95
    wrong = judged.suspects.given_label != judged.suspects.clean_label
    assert judged.result["judge_noise_rate"] == pytest.approx(wrong.mean(), abs=0.03)
    assert wrong[: wrong.sum()].mean() > 0.95 and plain.suspects is None
    found.report()
    for text in (caplog.text, *(path.read_text() for path in tmp_path.glob("report.[hmt]*"))):
        assert "The others learnt from scratch" in text


def test_random_features_leave_the_run_as_it_was_and_are_warned_of(data):
    plain, judged = rc.sweep(data[0], judge=[None, np.random.RandomState(1).randn(300, 9)], **QUICK)
    assert_array_equal(judged.predict_proba(data[0][2]), plain.predict_proba(data[0][2]))
    assert judged.result["judge_accuracy"] < 0.4
    assert "may say nothing of these classes" in judged.result["warnings"][-1]


def test_each_row_and_its_partner_get_their_own_targets(data):
    flags = {"first_rows": 250, "train_size": 200, "validation_fraction": 0.1, "mixup": 1}
    ready = task.prepare(
        Settings.of(dataset=data[0], judge=np.load(data[1])[:250], noise_rate=0.4, **flags)
    )
    batches, _ = next(feed.stacks(ready.job, 0))
    truth = ready.truth(ready.train)[batches.rows[0, 0]]
    assert np.mean(batches.soft_labels[0, 0].argmax(1) == truth) > 0.95
    assert_allclose(
        batches.partner.soft_labels[0, 0], np.roll(batches.soft_labels[0, 0], -1, 0), atol=1e-6
    )


def test_targets_are_computed_once_and_are_the_same_if_there_is_no_room_to_keep_them(data):
    features, labels, rows_read = np.load(data[1]), rc.noise.symmetric(data[0][1], 4, 0.3, 0), []

    class Counted:
        shape = features.shape

        def __getitem__(self, rows):
            rows_read.append(len(rows))
            return features[rows]

    judge.fit(Counted(), labels, 4)
    in_fitting, rows = sum(rows_read), np.array([5, 299, 0])
    rows_read.clear()
    kept = judging.Judging(judging.Source({}, Counted), labels, 4)
    kept.measures(None)
    targets = kept[rows]
    assert sum(rows_read) == in_fitting + 300
    assert_allclose(dataclasses.replace(kept, most_kept=0)[rows], targets, atol=1e-6)
    assert sum(rows_read) == 2 * (in_fitting + 300) + 3


def test_an_encoder_judges_texts_for_any_model_and_its_revision_is_stored():
    truth = np.resize(["bank", "goal"], 200)
    frame = pd.DataFrame({"text": [f"the {word} is a {word}" for word in truth], "label": truth})
    folder = str(tiny.FOLDER / "roberta")
    ready = task.prepare(Settings.of(dataset=frame, judge=folder, noise_rate=0.15))
    assert ready.judged.measures(ready.truth(ready.train))["judge_target_accuracy"] == 1
    assert ready.describe()["judge"]["revision"] == tiny.checkpoint("roberta").snapshot.revision


def test_an_encoder_judges_a_list_of_pictures(tmp_path):
    for row in range(20):
        Image.new("RGB", (24, 24), (200 * (row % 2), row, 90)).save(tmp_path / f"{row}.png")
    (listed := tmp_path / "list.txt").write_text("".join(f"{r}.png {r % 2}\n" for r in range(20)))
    flags = {"dataset": f"list:{listed}:{listed}", "model": "linear", "image_size": 16}
    run = rc.train(judge=str(tiny.FOLDER / "dinov2"), epochs=1, quiet=True, **flags)
    assert run.result["judge_agreement"] == 1


@pytest.mark.parametrize(
    "flags, message",
    [
        ({"judge": np.ones((299, 2))}, "has 299 rows.* each of the 300"),
        ({"judge": np.ones(300)}, r"shape \[examples, features\]"),
        ({"judge": np.where(np.arange(300) == 7, np.nan, 1)[:, None]}, "infinity in row 7"),
        ({"judge": "absent.npy"}, "no such file"),
        ({"judge": "some/encoder"}, "needs text or pictures"),
        ({"method": "elr"}, "works on the labels themselves"),
        ({"objective": "ber"}, "only --objective=accuracy"),
        ({"intact_only": True, "noise_rate": 0.2}, "nothing to --judge"),
    ],
)
def test_what_cannot_be_judged_gets_one_message(data, flags, message):
    with pytest.raises(InputError, match=message):
        task.prepare(Settings.of(dataset=data[0], **{"judge": data[1]} | flags))
