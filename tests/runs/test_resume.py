import functools
import gc
import resource
import shutil
import signal

import fsspec
import numpy as np
import pytest

from robust_clip._src.errors import InputError, RunError, Stopped
from robust_clip.experiment import task
from robust_clip.experiment import train as training
from robust_clip.experiment.settings import Settings
from robust_clip.runs import recorder, storage
from robust_clip.runs.run_directory import RunDirectory
from robust_clip.training import loop

FLAGS = {
    "hidden": 8,
    "dropout": 0.2,
    "clip": "cl",
    "noise_rate": 0.3,
    "epochs": 3,
    "batch_size": 12,
    "ema": 0.9,
    "validation_fraction": 0.2,
}


@pytest.fixture(autouse=True)
def _collect_failed_tasks():
    """Orbax leaves them as garbage. Logged during a later import, one can break Python 3.11's
    parser (CPython's gh-106905), and so fail another test."""
    yield
    gc.collect()


@pytest.fixture
def train(command, blobs, monkeypatch, tmp_path):
    """Trains with a checkpoint every 4 of the 8 steps of an epoch, and may send SIGTERM."""
    monkeypatch.setattr("robust_clip.training.job.examples_per_call", lambda *_: 48)
    real = recorder.Recorder.save

    def run(workdir=tmp_path / "run", stop_after=None, **changes):
        def save(self, progress, *state):
            real(self, progress, *state)
            if progress.step == stop_after:
                signal.raise_signal(signal.SIGTERM)

        monkeypatch.setattr(recorder.Recorder, "save", save)
        flags = {"dataset": blobs(), "workdir": workdir, "checkpoint_seconds": 0} | FLAGS | changes
        if stop_after is None:
            return command("train", **flags)
        with pytest.raises(Stopped, match=f"Saved at step {stop_after + 4}"):
            command("train", **flags)

    return run


@pytest.fixture
def assert_unbroken(train, final_arrays, tmp_path):
    def check(workdir=tmp_path / "run"):
        train(tmp_path / "unbroken")
        np.testing.assert_equal(final_arrays(workdir), final_arrays(tmp_path / "unbroken"))
        logs = [storage.as_folder(w) / "metrics.jsonl" for w in (workdir, tmp_path / "unbroken")]
        assert logs[0].read_text() == logs[1].read_text()

    return check


def test_a_run_stopped_mid_epoch_ends_like_an_unbroken_one(train, assert_unbroken, tmp_path):
    train(stop_after=8)
    with (tmp_path / "run/metrics.jsonl").open("a") as log:
        log.write('{"epoch": 2}\n{"epo')  # As a kill after the checkpoint would leave it.
    assert "Resuming from step 12" in train()
    assert_unbroken()
    assert "already finished" in train()


@pytest.mark.parametrize("damage", ["flip a byte", "truncate", "delete"])
@pytest.mark.slow
def test_a_damaged_checkpoint_falls_back_to_the_one_before(
    train, assert_unbroken, tmp_path, damage
):
    train(stop_after=8)
    files = [p for p in (tmp_path / "run/checkpoints/12/state").rglob("d/*") if p.is_file()]
    for file in files:
        data = bytearray(file.read_bytes())
        data[len(data) // 2] ^= 1
        file.write_bytes(data if damage == "flip a byte" else data[:10])
        if damage == "delete":
            file.unlink()
    output = train()
    assert "damaged checkpoint" in output and "Resuming from step 8" in output
    assert_unbroken()


def test_a_write_that_the_system_refuses_is_one_message_and_spoils_nothing(train, assert_unbroken):
    train(stop_after=4)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1500, limits[1]))  # Less than a checkpoint's files.
    try:
        with pytest.raises(RunError, match=r"checkpoints/12: File too large.*intact"):
            train()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Resuming from step 8" in train()
    assert_unbroken()


@pytest.mark.parametrize("lost", ["metrics.jsonl", "checkpoints/24/state"])
@pytest.mark.slow
def test_a_finished_run_that_has_lost_a_file_is_repaired(train, assert_unbroken, tmp_path, lost):
    train()
    shutil.move(tmp_path / "run" / lost, tmp_path / "lost")
    output = train()
    assert "had finished, but" in output and "already finished" not in output
    assert_unbroken()


@pytest.mark.slow
def test_a_run_resumes_under_the_encoding_that_it_began_with(command, tmp_path, monkeypatch):
    rows = [f"{i % 7},2024-01-{i % 9 + 1:02},{i % 2}" for i in range(60)]
    (tmp_path / "t.csv").write_text("\n".join(["a,day,label", *rows]))
    flags = {"dataset": tmp_path / "t.csv", "model": "linear", "epochs": 1}
    with monkeypatch.context() as patch:  # Version 1 left dates out.
        patch.setattr("robust_clip.data.features.column_kinds._dates", lambda *_: "dates")
        command("train", **flags, workdir=tmp_path / "run")
        command("sweep", **flags, workdir=tmp_path / "sweep")
    (tmp_path / "run/result.json").unlink()
    assert "Resuming" in command("train", **flags, workdir=tmp_path / "run")
    command("sweep", **flags, seed="0,1", workdir=tmp_path / "sweep")
    assert RunDirectory(tmp_path / "sweep/seed=1").description()["data"]["example_shape"] == [1]


@pytest.mark.slow
def test_a_damaged_entry_of_the_compilation_cache_is_replaced(python, blobs, tmp_path):
    def run(name):
        flags = [f"--dataset={blobs()}", "--model=linear", f"--workdir={tmp_path / name}"]
        return python.run("-m", "robust_clip", "train", *flags, XDG_CACHE_HOME=str(tmp_path))

    run("first")
    largest = max(tmp_path.glob("robust_clip/compiled/*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:50])
    assert "cache" not in run("second").replace(str(tmp_path), "") and largest.stat().st_size > 50


@pytest.mark.parametrize(("bytes_a_second", "first"), [(1, 24), (2**40, 8)])
def test_saves_are_spaced_by_what_they_cost(blobs, tmp_path, bytes_a_second, first):
    saved = []

    class Watched(RunDirectory):
        def save(self, checkpoint):
            saved.append(checkpoint.progress["step"])

    job = task.prepare(Settings.of(dataset=blobs(), **FLAGS)).job
    spacing = recorder.Spacing(shortest=0, bytes_a_second=bytes_a_second)
    with recorder.Recorder(Watched(tmp_path), spacing, loop.Progress(), loop.Observer()) as saver:
        loop.train(job, saver)
    assert (saved[0], saved[-1]) == (first, 24)


def test_changed_flags_or_data_are_refused_by_name_but_data_may_move(train, blobs, tmp_path):
    data = shutil.copy(blobs(), tmp_path / "data.npz")
    train(dataset=data)
    before = (tmp_path / "run/result.json").read_text()
    assert "already finished" in train()
    with pytest.raises(InputError, match=r"--tau=auto \(now 3\)"):
        train(tau=3)
    with np.load(blobs()) as arrays:
        np.savez(data, **dict(arrays) | {"x_train": arrays["x_train"] + 1e-3})
    with pytest.raises(InputError, match=r"contents of .*data.npz have changed"):
        train(dataset=data)
    assert (tmp_path / "run/result.json").read_text() == before


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("metrics.jsonl", "mine", "did not write"),
        ("config.json", '{"mine": 1}', "not written by robust-clip"),
        ("config.json", '{"format_version": 99}', "Upgrade"),
        ("config.json", '{"format_version": 4, "command": "sweep", "runs": {}}', "by `sweep`"),
    ],
)
def test_other_files_are_never_overwritten(train, tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        train(tmp_path)
    assert (tmp_path / name).read_text() == text


@pytest.fixture
def bucket():
    """fsspec's in-memory object store, which takes the same path through the code as gs://."""
    yield "memory://bucket/run"
    fsspec.filesystem("memory").store.clear()


def test_a_run_in_a_bucket_resumes_after_its_holder_has_died(
    train, assert_unbroken, bucket, monkeypatch
):
    monkeypatch.setattr(training, "train", functools.partial(training.train, lease_seconds=0.6))
    train(bucket, stop_after=8)
    storage.write(storage.as_folder(bucket) / ".lock", "dead" * 8)
    assert "Resuming from step 12" in train(bucket)
    assert_unbroken(bucket)
    assert sorted(p.name for p in (storage.as_folder(bucket) / "checkpoints").iterdir()) == [
        "20",
        "24",
    ]


def test_two_commands_cannot_write_one_workdir(train, bucket, tmp_path):
    for workdir in (tmp_path, bucket):
        held = RunDirectory(storage.as_folder(workdir)).locked(lease_seconds=0.6)
        with held, pytest.raises(InputError, match="Another"):
            train(workdir)


def test_a_checkpoint_of_a_later_release_is_not_taken_for_damage(train, tmp_path):
    train(stop_after=8)
    (tmp_path / "run/checkpoints/12/progress.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="Upgrade robust_clip"):
        train()


def test_damage_is_skipped_whatever_the_workdir_is_called(train, tmp_path):
    train(tmp_path / "Upgrade", stop_after=8)
    (tmp_path / "Upgrade/checkpoints/12/progress.json").write_text("{")
    assert "Resuming from step 8" in train(tmp_path / "Upgrade")


def test_tensorboard_reads_each_epoch_once(train, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(stop_after=8)
    train()
    scalars = EventAccumulator(str(tmp_path / "run")).Reload().Scalars("train_loss")
    records = RunDirectory(tmp_path / "run").history()
    np.testing.assert_allclose(
        [(s.step, s.value) for s in scalars],
        [(r["step"], r["train_loss"]) for r in records],
        rtol=1e-6,
    )
