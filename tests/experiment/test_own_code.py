"""The model, loss and method of docs/extending.md, from a file outside the package."""

import json
import re
import signal
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import robust_clip as rc
from robust_clip._src.errors import InputError, Stopped
from robust_clip.runs import recorder

OWN = {"model": "mine:Net", "loss": "mine:brier", "method": "mine:Trust"}
FLAGS = OWN | {"optimizer": "sgd", "epochs": 3, "batch_size": 32, "example_history": True}
MORE = """
class Gce:
    def __init__(self, loss, q=0.7): self.q = q
    def init(self, setup): return ()
    def apply(self, logits, batch, state):
        p = jax.nn.softmax(logits)[jnp.arange(len(logits)), batch.labels]
        return (1 - p**self.q) / self.q, state
class NoTrain(nn.Module):
    outputs: int
    def __call__(self, x): return x
class TooWide(Net):
    def __call__(self, x, train): return super().__call__(x, train).repeat(2, -1)
def mean(logits, labels): return brier(logits, labels).mean()
def lonely(logits): return logits[:, 0]
class Grows(Trust):
    def apply(self, logits, batch, state): return logits[:, 0], state[1:]
class Stateless(Trust):
    def apply(self, logits, batch, state): return logits[:, 0]
class Raises(Trust):
    def apply(self, logits, batch, state): return batch.lables, state
"""


@pytest.fixture(autouse=True)
def mine(root, tmp_path, monkeypatch):
    page = (root / "docs/extending.md").read_text()
    (tmp_path / "mine.py").write_text(re.search(r"# mine.py\n(.*?)```", page, re.S)[1] + MORE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path / "mine.py"
    sys.modules.pop("mine", None)


@pytest.mark.slow
def test_they_resume_exactly_and_predict_once_named_again(
    command, blobs, final_arrays, monkeypatch, mine
):
    flags, real = FLAGS | {"dataset": blobs(), "checkpoint_seconds": 0}, recorder.Recorder.save

    def save(self, progress, *state):
        real(self, progress, *state)
        signal.raise_signal(signal.SIGTERM)

    command("train", workdir="whole", **flags)
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(recorder.Recorder, "save", save)
        command("train", workdir="broken", **flags)
    assert "Resuming from step 8" in command("train", workdir="broken", **flags)
    np.testing.assert_equal(final_arrays("broken"), final_arrays("whole"))
    assert final_arrays("whole")["batch_stats.BatchNorm_0.mean"].any()

    del sys.modules["mine"]
    command("report", workdir="whole")
    run = rc.load("whole")
    assert_allclose(run.examples.trust, final_arrays("whole")["method"], rtol=1e-6)
    with pytest.raises(InputError, match=r"never imports code.*--model=mine:Net"):
        run.predict(blobs())
    assert "mine" not in sys.modules
    predicted = rc.load("whole", model="mine:Net").predict(blobs())
    assert np.mean(predicted == np.arange(45) % 3) == run.result["test_accuracy"]

    del sys.modules["mine"]
    mine.write_text(mine.read_text().replace("momentum=0.7", "momentum=0.75"))
    assert "code of --method has changed" in command("train", workdir="whole", **flags)


@pytest.mark.slow
def test_four_devices_give_the_same_weights_statistics_and_state(
    command, python, blobs, final_arrays, tmp_path
):
    flags = FLAGS | {"dataset": blobs(), "noise_rate": 0.3}
    command("train", workdir="one", **flags)
    arguments = [f"--{name}={value}" for name, value in flags.items()]
    python.run(
        "-m",
        "robust_clip",
        "train",
        *arguments,
        "--workdir=four",
        cwd=tmp_path,
        JAX_NUM_CPU_DEVICES="4",
    )
    four = final_arrays("four")
    for name, array in final_arrays("one").items():
        assert_allclose(four[name], array, rtol=1e-3, atol=2e-5, err_msg=name)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--model=absent:Net", "no module absent"),
        ("--model=mine.py:Net", "Leave out the .py"),
        ("--model=mine:Nett", "has no Nett. Did you mean Net"),
        ("--model=mine:brier", "number of outputs.*TypeError"),
        ("--model=mine:NoTrain", r"module\(x, train=...\).*train"),
        ("--model=mine:TooWide", r"shape \(7, 3\), and gave \(7, 6\)"),
        ("--loss=mine:mean", "Leave out the mean"),
        ("--loss=mine:lonely", r"loss\(logits, labels\).*TypeError"),
        ("--loss=mine:brier --clip=cl", "loss of the logits"),
        ("--method=mine:brier", "make a method failed"),
        ("--method=mine:Grows", r"\[120\].*\[119\]"),
        ("--method=mine:Stateless", r"\(losses, state\)"),
        ("--method=mine:Raises", r"lables.*\(mine.py, line \d+\)"),
        ("--method=mine:Trust --clip=cl", "takes --clip=none or --clip=global"),
        ("--method=elr --loss=gce", "takes no --loss=gce"),
        ("--model=mine:Net --clip=per_example", "BatchNorm"),
    ],
)
def test_a_mistake_is_one_message_before_anything_is_written(
    command, blobs, tmp_path, flag, message
):
    with pytest.raises(InputError, match=message) as error:
        command("train", *flag.split(), dataset=blobs(), workdir="run")
    assert "\n" not in str(error.value) and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_sweep_of_own_code_traces_the_step_once(command, blobs, tmp_path, monkeypatch):
    from robust_clip.training import devices, step

    devices.PROGRAMS.drop()
    traces, real = [], step.train_step
    monkeypatch.setattr(step, "train_step", lambda *args: traces.append(1) or real(*args))
    command("sweep", dataset=blobs(), seed="0,1", noise_rate="0,0.2", epochs=1, workdir="s", **OWN)
    assert (
        len(traces) == 1 and json.loads((tmp_path / "s/result.json").read_text())["finished"] == 4
    )


def test_a_methods_own_arguments_are_swept_and_tuned_beside_a_rival(command, blobs, tmp_path):
    (tmp_path / "a.flags").write_text("--method.q=0.25,1\n")
    flags = {"method": "mine:Gce,supervised", "loss": "gce", "alpha": 0.25, "tune": "method.q"}
    common = {"dataset": blobs(), "epochs": 2, "validation_fraction": 0.2, "model": "linear"}
    command("sweep", flagfile="a.flags", workdir="s", **flags, **common)
    runs = [rc.load(path.parent) for path in (tmp_path / "s").glob("*/result.json")]
    losses = {run.config.get("method.q"): run.history[-1]["train_loss"] for run in runs}
    assert len(runs) == 3 and losses[0.25] == pytest.approx(losses[None], rel=1e-4)
    assert losses[1] < 0.9 * losses[0.25]
    assert len(json.loads((tmp_path / "s/result.json").read_text())["tuned"]) == 2


@pytest.mark.parametrize(
    ("method", "message"), [("mine:Gce", "The arguments are q"), ("elr", "of your own")]
)
def test_an_argument_that_no_method_takes_is_refused(method, message):
    with pytest.raises(InputError, match=rf"--method\.p: no --method here takes p\..*{message}"):
        rc.train(method=method, **{"method.p": 1})
