"""Rows with no label: which runs learn from them, and from which."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import robust_clip as rc
from robust_clip.experiment.settings import Settings
from robust_clip.experiment.task import prepare

QUICK = {"model": "linear", "epochs": 4, "learning_rate": 0.1, "quiet": True}
Y = np.arange(120) % 3
X = 4 * np.eye(3)[Y] + np.random.RandomState(0).standard_normal((120, 3))
BLANK = np.arange(120) % 4 == 0
TABLE = pd.DataFrame(X, columns=["u", "v", "z"]).assign(label=np.where(BLANK, np.nan, Y))


def task(dataset=TABLE, **flags):
    return prepare(Settings.of(dataset=dataset, **flags))


def without_label(found):
    return found.train.rows[found.train.labels == -1]


@pytest.mark.parametrize(
    "flags", [{"method": "elr"}, {"method": "consistent", "unlabelled": False}]
)
def test_other_runs_leave_them_out_and_say_so(flags):
    found = task(**flags)
    assert found.train.labels.min() == 0 and found.settings.unlabelled is None
    assert str(found.notes).count("left out of training for having no label: 30") == 1


@pytest.mark.parametrize("flags", [{"method": "consistent"}, {"judge": X, "calibrate": True}])
def test_they_join_the_training_rows_and_change_no_split(flags):
    found, plain = task(noise_rate=0.3, **flags), task(noise_rate=0.3, method="elr")
    assert_array_equal(without_label(found), np.flatnonzero(BLANK))
    assert_array_equal(found.test.rows, plain.test.rows)
    assert_array_equal(found.job.data.calibration.rows, plain.job.data.calibration.rows)
    assert found.noise_rate == plain.corrupted.mean() and "left out" not in str(found.notes)


def test_their_features_are_part_of_the_data():
    moved = TABLE.assign(u=TABLE.u + BLANK)
    assert task(moved).fingerprint == task().fingerprint
    assert task(moved, method="consistent").fingerprint != task(method="consistent").fingerprint


def test_none_is_related_to_a_row_that_scores():
    visits = TABLE.assign(patient=np.arange(120) // 4)
    found = task(visits, method="consistent", group="patient", validation_fraction=0.2)
    scored = np.r_[found.test.rows, found.validation.rows] // 4
    assert set(without_label(found) // 4) == set(range(30)) - set(scored)

    labelled = TABLE[~BLANK]
    found = task(pd.concat([labelled, labelled.assign(label=np.nan)]), method="consistent")
    assert set(without_label(found) - 90) == set(range(90)) - set(found.test.rows)


def test_flags_that_choose_rows_apply_to_them():
    assert without_label(task(method="consistent", first_rows=30)).tolist() == [*range(0, 40, 4)]
    binary = task(method="consistent", positive="0", negative="1")
    assert_array_equal(without_label(binary), np.flatnonzero(BLANK))
    weighted = task(TABLE.assign(w=[0, 1, 1, 1, np.nan, 1, 1, 1] * 15), weight="w", judge=X)
    assert without_label(weighted).tolist() == [*range(4, 120, 8)]
    assert_allclose(weighted.weights, 1)


class Fixed:
    """A network whose averaged weights are sure of class 2."""

    def __call__(self, x):
        return x

    def average(self, x):
        return jnp.zeros_like(x).at[:, 2].set(30)


@pytest.mark.parametrize("classes", [3, 20])
def test_consistent_gives_them_only_its_second_term(classes):
    method = rc.methods.Consistent(judge_every=1, rise=0)
    logits = jnp.asarray(np.random.RandomState(0).randn(4, classes), jnp.float32)

    @jax.jit
    def step(logits, labels):
        size = len(labels)
        batch = rc.methods.Batch(labels, jnp.arange(size), 0, view=lambda _: logits)
        return method.objective(Fixed(), batch, method.init(rc.methods.Setup(4, classes, 1, 1)))

    losses, state = step(logits, jnp.array([2, 1, 0, -1]))
    assert_allclose(losses[3], -0.5 * jax.nn.log_softmax(logits)[3, 2], rtol=1e-5)
    alone = step(logits[:3], jnp.array([2, 1, 0]))[1]
    assert_allclose(state.clip.class_sum, alone.clip.class_sum, rtol=1e-6)
    assert_allclose(state.labelled, alone.labelled, rtol=1e-6)


@pytest.mark.parametrize("objective", ["accuracy", "ber"])
def test_a_run_lists_them_with_a_blank_label(objective, tmp_path):
    flags = {"example_history": True, "export_labels": True, "noise_rate": 0.1, "batch_size": 16}
    run = rc.train(
        TABLE, method="consistent", objective=objective, workdir=tmp_path, **flags, **QUICK
    )
    assert run.result["test_accuracy"] > 0.9 and run.config["unlabelled"]
    for name in ("suspects", "examples", "labels"):
        table = pd.read_csv(tmp_path / f"{name}.csv")
        assert sorted(table.row[table.given_label.isna()]) == np.flatnonzero(BLANK).tolist()
    last = pd.read_csv(tmp_path / "suspects.csv").tail(30)
    assert set(last.note) == {"no label"} and not last.flagged.any()
    assert np.mean(last.suggested_label == Y[last.row]) > 0.9


@pytest.mark.parametrize("name", ["train", "sweep"])
def test_a_stored_run_goes_on_without_them_and_without_x_val(name, command, tmp_path):
    path, workdir = tmp_path / "data.npz", tmp_path / "run"
    np.savez(path, x=X, y=TABLE.label, x_val=X + 1, y_val=Y)
    flags = {"dataset": path, "method": "consistent", "workdir": workdir} | QUICK
    command(name, unlabelled=False, validation_data="none", **flags)
    for config in workdir.rglob("config.json"):  # As it was stored before these settings.
        stored = json.loads(config.read_text())
        for run in stored.get("runs", {"": stored}).values():
            for setting in ("unlabelled", "validation_data", "test_data", "votes", "weight"):
                run["config"].pop(setting)
                run.get("given", {}).pop(setting, None)
        config.write_text(json.dumps(stored))
    (result,) = workdir.glob("result.json" if name == "train" else "*/result.json")
    before = json.loads(result.read_text())
    result.unlink()
    command(name, **flags)
    assert json.loads(result.read_text())["test_log_loss"] == before["test_log_loss"]
    assert len(list(workdir.rglob("checkpoints"))) == 1
