"""What a GPU or TPU would do, run on the CPU: data kept on the device, and calls in bursts."""

import dataclasses
import math
import signal

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import robust_clip as rc
from robust_clip._src.errors import Stopped
from robust_clip.data.dataset import Split
from robust_clip.experiment import task
from robust_clip.experiment.settings import Settings
from robust_clip.fit.candidates import Candidate
from robust_clip.fit.cross_validation import CrossValidation, Material
from robust_clip.runs import recorder
from robust_clip.training import calls, devices, feed, loop


@pytest.fixture
def accelerate(monkeypatch):
    return lambda: monkeypatch.setattr(devices, "is_accelerator", lambda: True)


@pytest.mark.slow
def test_a_run_is_the_same_and_sends_no_features(
    blobs, accelerate, monkeypatch, final_arrays, tmp_path
):
    flags = {"model": "mlp", "hidden": 4, "augment": True, "mixup": 1, "noise_rate": 0.3}
    flags |= {"dataset": blobs(3, (6, 6, 3)), "train_size": 90, "epochs": 3, "batch_size": 32}
    plain = rc.train(**flags, workdir=tmp_path / "host")
    accelerate()
    monkeypatch.setattr(
        feed, "features", lambda *a, real=feed.features: real(*a) if a[2].ndim == 1 else 1 / 0
    )
    save = recorder.Recorder.save
    with monkeypatch.context() as patch, pytest.raises(Stopped, match="step 6"):
        patch.setattr(recorder.Recorder, "save", lambda *a: (save(*a), signal.raise_signal(15)))
        rc.train(**flags, workdir=tmp_path / "device", checkpoint_seconds=0)
    kept = rc.train(**flags, workdir=tmp_path / "device")
    for name, array in final_arrays(tmp_path / "host").items():
        assert_allclose(final_arrays(tmp_path / "device")[name], array, atol=1e-6)
    assert kept.history == [pytest.approx(record, abs=1e-6) for record in plain.history]


def calls_of(monkeypatch, dataset, **flags):
    """Trains, and gives the arguments of each call."""
    made, real = [], calls._in_place
    with monkeypatch.context() as patch:
        patch.setattr(calls, "_in_place", lambda *a: made.append(a) or real(*a))
        rc.train(dataset, model="linear", quiet=True, **flags)
    return made


def loops_without_a_trip_count(arguments):
    """XLA marks each loop whose length it knows. On a GPU, any other asks the host every time."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
    text = jax.jit(calls._in_place).lower(*shapes).compile().as_text()
    loops = [line for line in text.splitlines() if " while(" in line]
    assert loops
    return sum("known_trip_count" not in line for line in loops)


def test_the_compiled_loop_has_a_known_length(blobs, accelerate, monkeypatch):
    flags = {"epochs": 1, "batch_size": 32, "clip": "cl", "tau": 2}
    assert loops_without_a_trip_count(calls_of(monkeypatch, blobs(), **flags)[0]) == 1
    accelerate()
    assert loops_without_a_trip_count(calls_of(monkeypatch, blobs(), **flags)[0]) == 0


def test_every_call_overwrites_its_state(blobs, accelerate, monkeypatch):
    accelerate()
    made = calls_of(monkeypatch, blobs(), method="elr", epochs=2, batch_size=32)
    assert len(made) == 2 and all(arguments[0].method.is_deleted() for arguments in made)


class Watcher(loop.Observer):
    """Notes where the run pauses, and has a signal from its `signal_at`th call on."""

    def __init__(self, signal_at=math.inf):
        self.signal_at, self.calls, self.pauses = signal_at, 0, []

    def signal(self):
        self.calls += 1
        return 15 if self.calls >= self.signal_at else 0

    def stepped(self, progress, state, selected, final):
        assert devices.fetch(state.optimizer["clip"].step) == progress.step
        self.pauses.append(progress.step)


def test_calls_come_in_bursts_which_a_signal_cuts_short(blobs, accelerate):
    job = task.prepare(Settings.of(dataset=blobs(), model="linear", batch_size=3, epochs=2)).job
    one_step_a_call = dataclasses.replace(job.model, examples_per_call=0)
    job = dataclasses.replace(job, model=one_step_a_call)
    history = loop.train(job).progress.history
    accelerate()
    whole, stopped = Watcher(), Watcher(signal_at=5)
    assert loop.train(job, whole).progress.history == [pytest.approx(r) for r in history]
    assert whole.pauses == [16, 32, 40, 56, 72, 80]
    with pytest.raises(Stopped, match="step 6"):
        loop.train(job, stopped)


@pytest.mark.parametrize(("rows", "steps_per_call"), [(50_000, 46), (50_368, 64)])
def test_resnet_50_takes_many_steps_a_call_and_if_it_can_in_one_length(
    accelerate, rows, steps_per_call
):
    accelerate()
    x, y = np.zeros((8, 32, 32, 3), np.uint8), np.arange(8) % 2
    job = task.prepare(Settings.of(dataset=(x, y, x, y), model="resnet50")).job
    data = dataclasses.replace(job.data, train=job.data.train.take(np.zeros(rows, int)))
    # An epoch has 782 = 17 x 46 steps, or 787, which is prime.
    assert dataclasses.replace(job, data=data).plan.steps_per_call == steps_per_call


def test_data_too_large_for_the_device_stays_on_the_host(accelerate):
    accelerate()
    assert devices.can_keep(2**30) and not devices.can_keep(2**33)


@pytest.mark.slow
def test_folds_trained_together_equal_those_trained_alone(accelerate):
    random = np.random.RandomState(0)
    x = random.randn(93, 4)
    folds = CrossValidation(
        Material(Split.whole(x, (x[:, 0] > 0) + (x[:, 1] > 1) * 1), 3), epochs=4
    )
    candidate = [Candidate(clip=True, input_noise=0.3, swaps=0.2, lasso=1, quartiles=True)]
    (alone,) = folds.try_all(candidate)
    accelerate()
    assert_allclose(folds.try_all(candidate)[0].outputs, alone.outputs, atol=1e-3)
