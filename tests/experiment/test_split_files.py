"""Test and validation splits that come in files of their own."""

import json
import os
import shutil

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import robust_clip as rc
from robust_clip._src.errors import InputError
from robust_clip._src.notes import cautions
from robust_clip.experiment.settings import Settings
from robust_clip.experiment.task import prepare

QUICK = {"model": "linear", "epochs": 3, "learning_rate": 0.1, "quiet": True}
NAMES = np.array(["cat", "dog", "owl"])


def arrays(size, seed):
    y = np.arange(size) % 3
    return 2 * np.eye(3)[y] + np.random.RandomState(seed).standard_normal((size, 3)), y


def frame(size, seed):
    x, y = arrays(size, seed)
    return pd.DataFrame(x, columns=["a", "b", "c"]).assign(label=NAMES[y])


def task(**flags):
    return prepare(Settings.of(**flags))


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame(60, 0).to_csv("train.csv", index=False)


def test_a_test_file_gives_the_run_that_one_npz_does():
    (x, y), (x_test, y_test) = arrays(60, 0), arrays(30, 1)
    np.savez("test.npz", x=x_test, y=y_test)
    whole = rc.train((x, y, x_test, y_test), **QUICK).result
    for test in ("test.npz", (x_test, y_test), {"x_test": x_test, "y_test": y_test}):
        apart = rc.train((x, y), test_data=test, **QUICK).result
        assert apart["test_log_loss"] == whole["test_log_loss"]


def test_columns_and_classes_are_matched_by_name():
    test = frame(9, 1).assign(label=["OWL", " dog", "", "owl", "NA", "dog", "fox", "dog", "dog"])
    test[["label", "c", "a", "b"]].rename(columns={"a": "A"}).to_csv(
        "test.csv", index=False, sep=";", decimal=","
    )
    found = task(dataset="train.csv", test_data="test.csv")
    assert found.dataset.classes == ("cat", "dog", "owl", "fox") and len(found.train) == 60
    assert found.test.labels.tolist() == [2, 1, 2, 1, 3, 1, 1]
    assert_allclose(found.test.features(slice(None)), test.drop([2, 4]).iloc[:, :3])
    assert any("'fox'" in warning for warning in cautions(found.notes))


def test_the_featuriser_knows_only_the_training_file():
    train = frame(60, 0).assign(town=["Oslo", "Rome"] * 30)
    test = frame(30, 1).assign(town=["Oslo", "Lima"] * 15, a=100.0)
    alone, found = task(dataset=train), task(dataset=train, test_data=test)
    assert found.dataset.featuriser.to_json() == alone.dataset.featuriser.to_json()
    assert any("'Lima'" in warning for warning in cautions(found.notes))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.drop(columns="b"), "test.csv has no column 'b'"),
        (lambda t: t.drop(columns="label"), "test.csv has no column 'label'"),
        (lambda t: t[["label"]], "only labels"),
        (lambda t: t.assign(label=-1), "has no labels"),
        (lambda t: t.assign(label=""), "has no labels"),
        (lambda t: t.assign(label=t.index % 3), "matched by name"),
    ],
)
def test_an_unfit_file_gets_one_message(change, message):
    change(frame(9, 1)).to_csv("test.csv", index=False)
    with pytest.raises(InputError, match=message):
        task(dataset="train.csv", test_data="test.csv")


def test_flags_that_cannot_serve_are_named():
    with pytest.raises(InputError, match=r"--validation_data=lost\.csv: there is no such file"):
        task(dataset="train.csv", validation_data="lost.csv")
    with pytest.raises(InputError, match="use one"):
        task(dataset="train.csv", validation_data="train.csv", validation_fraction=0.1)
    with pytest.raises(InputError, match="needs a table"):
        task(dataset="train.csv", test_data=(np.zeros((3, 3)), NAMES))


def test_true_labels_test_and_given_labels_validate():
    train = frame(60, 0).assign(truth=lambda t: t.label)
    other = frame(6, 1).assign(truth=lambda t: t.label, label="dog")
    both = task(dataset=train, clean_label="truth", test_data=other, validation_data=other)
    assert both.test.labels.tolist() == [0, 1, 2] * 2 and set(both.validation.labels) == {1}
    lacking = task(dataset=train, clean_label="truth", test_data=other.drop(columns="truth"))
    assert set(lacking.test.labels) == {1}


def test_flags_that_choose_rows_reach_the_files():
    files = {"test_data": frame(9, 1), "validation_data": frame(6, 2)}
    found = task(dataset="train.csv", positive="owl", negative="cat", first_rows="30:3", **files)
    assert len(found.train) == 20 and found.test.labels.tolist() == [0, 1]
    assert found.validation.labels.tolist() == [0, 1, 0, 1]


def test_a_validation_file_selects_tunes_and_calibrates_with_its_own_labels():
    validation = frame(30, 2)
    flags = QUICK | {"validation_data": validation, "noise_rate": 0.3, "clip": "cl"}
    found = rc.sweep(
        "train.csv", tau=[2, 20], tune="tau", workdir="sweep", export_labels=True, **flags
    )
    (run,) = found.tuned
    expected = np.mean(run.predict(validation, weights="selected") == validation.label)
    assert run.result["selected_validation_accuracy"] == expected
    assert run.result["calibrated_to"] and run.config["validation_data"]
    assert set(pd.read_csv(run.workdir / "labels.csv").split) == {"train"}
    data = json.loads((run.workdir / "config.json").read_text())["data"]
    assert (data["validation_examples"], data["calibration_examples"]) == (30, 0)


def test_x_val_validates_unless_it_is_turned_down():
    (x, y), (x_val, y_val) = arrays(60, 0), arrays(15, 1)
    np.savez("all.npz", x_train=x, y_train=y, x_val=x_val, y_val=y_val)
    found = task(dataset="all.npz", noise_rate=0.5)
    assert_array_equal(found.validation.features(slice(None)), x_val)
    assert_array_equal(found.validation.labels, y_val)
    for flags in ({"validation_data": "none"}, {"validation_fraction": 0.2}):
        without = task(dataset="all.npz", **flags)
        assert without.fingerprint == task(dataset=(x, y), **flags).fingerprint
        assert "not used: x_val, y_val" in str(without.notes)
    with pytest.raises(InputError, match="add --validation_data=none"):
        task(dataset={"x": x, "y": y, "x_val": x_val, "y_val": y_val[1:]})


def test_folders_of_pictures():
    random = np.random.RandomState(0)
    for folder, names in (("train", ["cat", "dog"]), ("test", ["Dog"])):
        for name in names:
            os.makedirs(f"{folder}/{name}")
            for number in range(3):
                pixels = random.randint(256, size=(8, 8), dtype=np.uint8)
                Image.fromarray(pixels).save(f"{folder}/{name}/{number}.png")
    shutil.copy("train/dog/0.png", "test/Dog/9.png")
    found = task(dataset="train", test_data="test")
    assert len(found.train) == 6 and found.test.labels.tolist() == [1] * 4
    assert "1 of the 4 rows of --test_data are copies" in cautions(found.notes)[0]


def test_rows_that_match_by_chance_are_not_called_copies():
    x, y = arrays(90, 0)
    found = task(dataset=(x[:60] > 1, y[:60]), test_data=(x[60:] > 1, y[60:]))
    assert not cautions(found.notes)


@pytest.mark.parametrize("flag", ["test_data", "validation_data"])
def test_results_follow_the_file(flag, command):
    frame(9, 1).to_csv("other.csv", index=False)
    os.chmod("other.csv", 0o600)
    flags = {"dataset": "train.csv", "workdir": "run"} | QUICK
    command("train", **flags, **{flag: "other.csv"})
    assert not os.stat("run/result.json").st_mode & 0o077
    os.rename("other.csv", "moved.csv")
    assert rc.train(**flags, **{flag: "moved.csv"}).result["steps"] == 3
    frame(9, 2).to_csv("other.csv", index=False)
    with pytest.raises(InputError, match=r"other\.csv have changed"):
        rc.train(**flags, **{flag: "other.csv"})
