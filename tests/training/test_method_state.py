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
from robust_clip.runs import recorder
from robust_clip.training import devices, dry_run


@pytest.mark.parametrize("method", ["sop", pytest.param("forward", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_state_that_goes_in_blocks_gives_the_same_run_and_resumes(
    blobs, monkeypatch, final_arrays, tmp_path, method
):
    flags = {"dataset": blobs(), "model": "linear", "method": method, "epochs": 3, "quiet": True}
    rc.train(**flags, workdir=tmp_path / "whole")
    monkeypatch.setattr(blocks, "LARGE_BYTES", 1000)
    monkeypatch.setattr(blocks, "_BLOCK_BYTES", 600)  # 50 of the 120 rows.
    save = recorder.Recorder.save
    with monkeypatch.context() as patch, pytest.raises(Stopped, match="step 2"):
        patch.setattr(recorder.Recorder, "save", lambda *a: (save(*a), signal.raise_signal(15)))
        rc.train(**flags, workdir=tmp_path / "blocks", checkpoint_seconds=0)
    rc.train(**flags, workdir=tmp_path / "blocks")
    np.testing.assert_equal(final_arrays(tmp_path / "blocks"), final_arrays(tmp_path / "whole"))

    last = tmp_path / "blocks/checkpoints/3/large/0.npy"
    assert np.load(last).shape == (120, 3)
    last.write_bytes(last.read_bytes()[:-1] + b"x")
    assert final_arrays(tmp_path / "blocks")["optimizer.clip.step"] < 3


def test_an_array_that_a_method_holds_itself_outlives_the_run(blobs, monkeypatch):
    class Holding:
        table = jnp.ones((120, 3))

        def init(self, setup):
            return self.table

        def apply(self, logits, batch, state):
            return rc.phuber_cross_entropy(logits, batch.labels, 2.0), state + 1

    monkeypatch.setattr(blocks, "LARGE_BYTES", 1000)
    rc.train(blobs(), model="linear", method=Holding(), epochs=1, quiet=True)
    assert (Holding.table == 1).all()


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
