"""rc.train, rc.sweep and rc.load."""

import subprocess
import sys

import flax.linen as nn
import flax.serialization
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import robust_clip as rc
from robust_clip._src.errors import InputError

Y = np.arange(90) % 3
X = np.random.RandomState(0).randn(90, 4) + 6 * np.eye(4)[Y]
FRAME = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "town": np.array(["x", "y", "z"])[Y]})
QUICK = {"model": "linear", "learning_rate": 0.3, "epochs": 5, "quiet": True}


def test_the_import_stays_light():
    heavy = {"flax", "pandas", "tensorflow_datasets", "absl.flags", "sklearn", "pydantic"}
    script = "import sys, robust_clip as rc; rc.methods.Adaptive()"
    script += f"; assert not {heavy} & {{*sys.modules}}"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(
    "labels",
    [10 * Y - 10, Y.astype(str), Y + 0.5, Y == 1, pd.Series(pd.Categorical(Y.astype(str)))],
)
def test_predictions_are_of_the_labels_own_type(labels, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = rc.train(dataset=(X, labels), **QUICK)
    assert run.predict(X).tolist() == labels.tolist() and not list(tmp_path.iterdir())
    assert run.result["realized_noise_rate"] is None and len(run.history) == 5


def test_a_workdir_gives_back_the_run_and_the_command_line_agrees(command, tmp_path):
    frame = FRAME.assign(kind=np.array(["=a", "b", "NA"])[Y])
    flags = QUICK | {"label": "kind", "noise_rate": 0.2, "example_history": True}
    run = rc.train(dataset=frame, workdir=tmp_path / "run", **flags)
    stored = rc.load(tmp_path / "run")
    assert (stored.result, stored.history) == (run.result, run.history)
    assert_array_equal(stored.predict_proba(FRAME[["town", "b", "a"]]), run.predict_proba(frame))
    assert stored.examples.equals(run.examples) and set(run.examples.given_label) == set(frame.kind)
    frame.to_csv(tmp_path / "t.csv", index=False)
    command("train", dataset=tmp_path / "t.csv", workdir=tmp_path / "cli", **flags)
    assert_allclose(
        rc.load(tmp_path / "cli").predict_proba(frame), run.predict_proba(frame), atol=1e-6
    )
    with pytest.raises(InputError, match="have changed"):
        rc.train(dataset=frame.assign(a=frame.a + 1), workdir=tmp_path / "run", **flags)


def test_a_test_split_may_be_given_and_a_lost_class_is_named(caplog):
    kept = Y != 2
    run = rc.train(dataset=(FRAME[kept], Y[kept], FRAME, Y), **QUICK)
    assert run.result["test_recall"] == {"0": 1, "1": 1, "2": 0}
    assert "never predicted on the test set: '2'" in caplog.text and run.result["warnings"]


@pytest.mark.slow
def test_a_sweep_crosses_lists_and_keeps_two_lambdas_apart(tmp_path):
    plain = optax.softmax_cross_entropy_with_integer_labels
    losses = [lambda z, y: plain(z, y), lambda z, y: -plain(z, y)]
    found = rc.sweep(dataset=(X, Y), loss=losses, clip=["none", "cl"], seed=range(2), **QUICK)
    assert len(found) == 4 and len(found.skipped) == 2
    assert found.table.test_accuracy_mean.round().tolist() == [1, 0]
    assert_array_equal(found[0].predict(X), Y)
    assert "<b>100.00" in found.report(tmp_path).read_text()


def test_a_sequence_reaches_a_model_in_its_own_shape():
    class Net(nn.Module):
        outputs: int

        @nn.compact
        def __call__(self, x, train):
            assert x.shape[1:] == (2, 2)
            return nn.Dense(self.outputs)(x.reshape(len(x), -1))

    x = X.reshape(-1, 2, 2)
    assert_array_equal(rc.train(dataset=(x, Y == 0), **QUICK | {"model": Net}).predict(x), Y == 0)


@pytest.mark.parametrize("source", ["run", "workdir", "msgpack", "npz"])
def test_training_starts_from_saved_weights(source, tmp_path):
    first = rc.train(dataset=(X, Y), workdir=tmp_path / "workdir", **QUICK)
    params = first.variables["params"]
    (tmp_path / "msgpack").write_bytes(flax.serialization.to_bytes(params))
    np.savez(tmp_path / "w.npz", **{f"output/{k}": v for k, v in params["output"].items()})
    start = {"run": first, "npz": tmp_path / "w.npz"}.get(source, tmp_path / source)
    second = rc.train(dataset=(X, Y), init_from=start, **QUICK | {"learning_rate": 1e-9})
    assert_allclose(second.predict_proba(X), first.predict_proba(X), atol=1e-5)
    with pytest.raises(InputError, match="another model"):
        rc.train(dataset=(X, Y), init_from=start, **QUICK | {"model": "mlp"})


@pytest.mark.slow
def test_saved_weights_keep_their_encoding_and_a_new_head_starts_afresh(caplog):
    flags = QUICK | {"model": "mlp", "hidden": 4, "quiet": False}
    first = rc.train(dataset=(FRAME, Y), **flags)
    other = FRAME[Y != 0]  # On their own, these rows would give `town` two columns.
    second = rc.train(
        dataset=(other, Y[Y != 0]), init_from=first, **flags | {"learning_rate": 1e-9}
    )
    kernels = [run.variables["params"]["hidden0"]["kernel"] for run in (first, second)]
    assert_allclose(*kernels, atol=1e-6)
    assert "params.output.kernel; they start afresh" in caplog.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"dataset": X}, r"\(x, y\)"),
        ({"dataset": (X, Y[:5])}, "one label is needed for each of 90"),
        ({"dataset": FRAME}, "no column 'label'"),
        ({"epoch": 3}, "Did you mean epochs"),
        ({"export_labels": True}, "needs a workdir"),
        ({"dataset": (X, Y), "intact_only": True}, "true labels"),
    ],
)
def test_a_bad_call_gets_one_message(flags, message):
    with pytest.raises(InputError, match=message):
        rc.train(**flags)
