"""A method's state that is too large to copy, and runs that are too large to start."""

import csv
import os
import signal

import jax.numpy as jnp
import numpy as np
import pytest

import robust_clip as rc
from robust_clip._src import blocks
from robust_clip._src.errors import InputError, Stopped
from robust_clip._src.randomness import stream
from robust_clip.experiment import task
from robust_clip.experiment.settings import Settings
from robust_clip.runs import recorder
from robust_clip.training import devices, dry_run, loop
from robust_clip.training.named_arrays import flatten

ROWS, CLASSES = 8400, 1000  # A number for each row and class is just enough to count as large.


@pytest.mark.parametrize("method", ["sop", "forward"])
@pytest.mark.slow
def test_a_state_that_goes_in_blocks_gives_the_same_run_and_resumes(
    monkeypatch, final_arrays, tmp_path, method
):
    x, y = np.random.RandomState(0).randn(ROWS, 2), np.arange(ROWS) % CLASSES
    flags = {"dataset": (x, y, x[:9], y[:9]), "model": "linear", "method": method, "epochs": 3}
    flags |= {"batch_size": ROWS, "calibrate": False}
    save = recorder.Recorder.save
    with monkeypatch.context() as patch, pytest.raises(Stopped, match="step 2"):
        patch.setattr(recorder.Recorder, "save", lambda *a: (save(*a), signal.raise_signal(15)))
        rc.train(**flags, workdir=tmp_path, checkpoint_seconds=0)
    rc.train(**flags, workdir=tmp_path)
    unbroken = loop.train(task.prepare(Settings.of(**flags)).job).state
    np.testing.assert_equal(final_arrays(tmp_path), flatten(unbroken))

    last = tmp_path / "checkpoints/3/large/0.npy"
    assert np.load(last).shape == (ROWS, CLASSES)
    last.write_bytes(last.read_bytes()[:-1] + b"x")
    assert final_arrays(tmp_path)["optimizer.clip.step"] < 3


@pytest.mark.parametrize("is_fresh", [False, True])
def test_a_large_state_reaches_the_devices_whole(blobs, is_fresh):
    table = np.random.RandomState(0).rand(ROWS, CLASSES).astype(np.float32)
    assert blocks.is_large(table)

    class Counting:
        init_is_fresh = is_fresh
        held = jnp.array(table)

        def init(self, setup):
            return jnp.array(table) if is_fresh else self.held

        def apply(self, logits, batch, state):
            return rc.phuber_cross_entropy(logits, batch.labels, 2.0), state + 1

    job = task.prepare(
        Settings.of(dataset=blobs(), model="linear", method=Counting(), epochs=1)
    ).job
    np.testing.assert_array_equal(loop.train(job).state.method, table + 1)
    np.testing.assert_array_equal(Counting.held, table)  # What a method holds outlives the run.


def test_sop_draws_a_large_state_as_it_would_a_small_one():
    state = rc.methods.SOP().init(rc.methods.Setup(ROWS, CLASSES, steps_per_epoch=1, steps=1))
    draws = (1e-8 * stream(0, "sop").randn(ROWS * (1 + CLASSES))).astype(np.float32)
    np.testing.assert_array_equal(state["v"], draws[ROWS:].reshape(ROWS, CLASSES))


@pytest.mark.parametrize("method", ["elr", "sop", rc.methods.Forward()])
def test_a_state_that_cannot_fit_is_refused_with_its_size(monkeypatch, tmp_path, method):
    monkeypatch.setattr(devices, "is_accelerator", lambda: True)
    monkeypatch.setattr(devices, "accelerator_memory", lambda: 10**9)
    y = np.arange(300_000) % 1000
    message = r"each device has 1.0 GB: the method keeps 1.2 GB for 300,000 examples and 1,000"
    with pytest.raises(InputError, match=message):
        data = y[:, None], y, y[:9, None], y[:9]
        rc.train(data, model="linear", method=method, workdir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_model_that_cannot_fit_is_refused(blobs):
    with pytest.raises(InputError, match=r"the model and its gradient take 80,0\d\d.\d GB"):
        rc.train(blobs(), model="mlp", hidden="1000000:1000000:1000000:8000000")


def test_the_limits_of_containers_and_of_slurm_are_found(tmp_path):
    files = {
        "proc/self/cgroup": "4:memory:/old\n3:cpu:/other\n0::/job/step\n",
        "sys/fs/cgroup/memory/old/memory.limit_in_bytes": "5000\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
        "sys/fs/cgroup/job/memory.max": "7000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert dry_run._group_limits(tmp_path) == [5000, 7000]


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="It reads Linux's VmHWM.")
def test_the_peak_is_under_one_and_a_half_times_the_state(python, root, tmp_path):
    flags = "--methods=elr", "--rows=50000", "--rounds=1", f"--workdir={tmp_path}"
    python.run(root / "benchmarks/state_size.py", *flags)
    (row,) = csv.DictReader((tmp_path / "results/state_size.csv").read_text().splitlines())
    assert (float(row["gb"]), float(row["gb_at_2.4_million_rows"])) == (0.2, 9.6)
    assert float(row["peak_gb_over_a_plain_run"]) < 0.3 > float(row["the_same_when_resumed"])
