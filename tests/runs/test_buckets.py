"""gs:// through real gcsfs, against a stand-in on loopback."""

import hashlib
import threading
import time

import fsspec
import numpy as np
import pytest

import robust_clip as rc
from robust_clip._src.errors import RunError
from robust_clip.data.datasets import download
from robust_clip.runs import storage
from robust_clip.runs.checkpoints import Checkpoint
from robust_clip.runs.locks import TakenOver
from robust_clip.runs.run_directory import RunDirectory
from tests.bucket import Bucket


@pytest.fixture
def bucket(monkeypatch):
    with Bucket() as server:
        # With any other token, gcsfs would look for credentials on the network.
        options = {"token": "anon", "endpoint_url": f"http://127.0.0.1:{server.server_port}"}
        monkeypatch.setitem(fsspec.config.conf, "gs", options | {"project": "none"})
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.mark.slow
def test_a_run_writes_its_metrics_with_each_save_and_not_each_epoch(bucket, blobs):
    run = rc.train(blobs(), model="linear", epochs=40, workdir="gs://b/run")
    assert rc.load("gs://b/run").history == run.history and len(run.history) == 40
    assert len(bucket.writes["run/metrics.jsonl"]) < 5
    x = np.load(blobs())["x_test"]
    np.testing.assert_array_equal(rc.load("gs://b/run").predict(x), run.predict(x))
    assert "run/.lock" not in bucket.objects


def test_files_that_belong_together_are_replaced_only_once_all_are_uploaded(bucket, monkeypatch):
    folder = storage.as_folder("gs://b/run")
    storage.write_together(folder, {"done": "1", "model": "1"}, marker="done")
    real = type(folder).write_bytes

    def cut_off(path, data):
        bucket.down = path.name == "done"
        real(path, data)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="intact"):
        patch.setattr(type(folder), "write_bytes", cut_off)
        storage.write_together(folder, {"done": "2", "model": "2"}, marker="done")
    assert bucket.objects["run/done"] == bucket.objects["run/model"] == b"1"
    bucket.down = False
    storage.write_together(folder, {"done": "2", "model": "2"}, marker="done")
    assert bucket.objects == {"run/done": b"2", "run/model": b"2"}


def test_a_mistyped_bucket_is_named_and_not_created(bucket, blobs):
    with pytest.raises(RunError, match="no such bucket"):
        rc.train(blobs(), model="linear", workdir="gs://typo/run")
    assert not bucket.created


def test_the_lease_outlives_an_outage_and_yields_if_it_was_taken(bucket):
    folder = storage.as_folder("gs://b/run")

    def wait_for(condition):
        deadline = time.monotonic() + 20
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    with RunDirectory(folder).locked(lease_seconds=0.6) as held:
        bucket.down = True
        with pytest.raises(RunError, match=r"Could not write.*intact"):
            held.write("a", "a")
        time.sleep(0.3)
        before, bucket.down = len(bucket.writes["run/.lock"]), False
        wait_for(lambda: len(bucket.writes["run/.lock"]) > before)
        wait_for(
            lambda: bucket.objects.update({"run/.lock": b"f" * 32}) or held.lease.lost.is_set()
        )
        for write in (
            lambda: held.write("a", "a"),
            lambda: held.below("parts").write("a", "a"),
            lambda: held.write_owned({"a": "a"}),
            lambda: held.save(Checkpoint({}, {"step": 1})),
        ):
            with pytest.raises(TakenOver, match="took over"):
                write()
    assert bucket.objects == {"run/.lock": b"f" * 32}


def test_a_data_dir_in_a_bucket_is_filled_once_and_serves_other_workers(
    bucket, server, tmp_path, monkeypatch
):
    server.files["/set.bin"] = b"pixels"
    remote = download.Remote(f"{server.url}/set.bin", 6, hashlib.sha256(b"pixels").hexdigest())
    monkeypatch.chdir(tmp_path)
    for worker in ("first", "second"):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / worker))
        download.mirror([remote], "gs://b/data", "set")
        assert (tmp_path / worker / "robust_clip/set/set.bin").read_bytes() == b"pixels"
        server.files.clear()
    assert bucket.objects == {"data/set/set.bin": b"pixels"}
    assert not (tmp_path / "gs:").exists()
