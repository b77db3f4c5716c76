"""Real processes: killed, signalled, short of disk, and several in one run."""

import contextlib
import json
import os
import pathlib
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose

pytestmark = pytest.mark.slow
EPOCHS = 40


@pytest.fixture
def more():
    return ()


@pytest.fixture
def train(blobs, more):
    flags = [f"--dataset={blobs()}", "--hidden=8", "--dropout=0.2", "--clip=cl", "--noise_rate=0.3"]
    flags += ["--optimizer=sgd", f"--epochs={EPOCHS}", "--batch_size=14", "--checkpoint_seconds=0"]
    flags += more
    return lambda workdir, *last: [
        "-m",
        "robust_clip",
        "train",
        *flags,
        f"--workdir={workdir}",
        *last,
    ]


@pytest.fixture
def unbroken(train, command, tmp_path):
    command(*train(tmp_path / "unbroken", "--checkpoint_seconds=600")[2:])
    return tmp_path / "unbroken"


def epochs_done(workdir):
    log = workdir / "metrics.jsonl"
    return log.read_text().count("\n") if log.exists() else 0


def together(python, arguments, environments=({}, {})):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        place = [f"--coordinator_address=127.0.0.1:{probe.getsockname()[1]}", "--num_processes=2"]
    return [
        python.start(
            *arguments[i], *place, f"--process_id={i}", JAX_PLATFORMS="cpu", **environments[i]
        )
        for i in (0, 1)
    ]


def test_kills_and_signals_at_any_moment_change_nothing(
    python, train, unbroken, final_arrays, tmp_path
):
    workdir = tmp_path / "run"

    def saving():
        return epochs_done(workdir) > 4 and any(workdir.glob("checkpoints/.partial*/step/*"))

    moments = [
        (signal.SIGKILL, lambda: (workdir / "config.json").exists()),
        (signal.SIGKILL, saving),
        (signal.SIGTERM, lambda: epochs_done(workdir) > 12),
        (signal.SIGINT, lambda: epochs_done(workdir) > 20),
        (signal.SIGKILL, lambda: epochs_done(workdir) > 28),
    ]
    for number, has_come in moments:
        process = python.start(*train(workdir))
        python.wait_until(has_come, process)
        process.send_signal(number)
        output = python.finish(
            process, -9 if number == signal.SIGKILL else 128 + number, timeout=15
        )
        assert ("Saved at step" in output) == (
            number != signal.SIGKILL
        ) and "Traceback" not in output
    assert "Resuming" in python.run(*train(workdir))
    np.testing.assert_equal(final_arrays(workdir), final_arrays(unbroken))
    assert (workdir / "metrics.jsonl").read_text() == (unbroken / "metrics.jsonl").read_text()


@pytest.mark.parametrize("more", [(), ("--method=adaptive", "--clip=none", "--example_history")])
def test_two_processes_match_one_and_take_over_its_checkpoint(
    python, train, unbroken, final_arrays, tmp_path
):
    workdir = tmp_path / "run"
    alone = python.start(*train(workdir), JAX_NUM_CPU_DEVICES="3")
    python.wait_until(lambda: epochs_done(workdir) > 2, alone)
    alone.terminate()
    python.finish(alone, 143)

    # Only the first process is told the workdir, so the second cannot have written to it.
    arguments = [train(workdir), train(tmp_path / "unused")]
    pair = together(python, arguments)
    python.wait_until(lambda: epochs_done(workdir) > 15, pair[0])
    pair[1].terminate()
    assert all("Saved at step" in python.finish(process, 143, timeout=30) for process in pair)
    for process in together(python, arguments):
        python.finish(process)
    assert not (tmp_path / "unused").exists()
    found = final_arrays(workdir)
    for name, array in final_arrays(unbroken).items():
        assert_allclose(found[name], array, rtol=1e-4, atol=1e-4)
    logs = [(run / "metrics.jsonl").read_text().splitlines() for run in (workdir, unbroken)]
    for line, expected in zip(*logs, strict=True):
        assert json.loads(line) == pytest.approx(json.loads(expected), abs=1e-4)


@pytest.mark.parametrize("folders", [("one", "one"), ("one", "other")])
def test_programs_are_cached_only_where_every_process_can_read_them(python, tmp_path, folders):
    script = (
        "import sys, jax; from robust_clip.cli import runtime\n"
        "from robust_clip.training import cluster\n"
        "address, count, index = (flag.split('=')[1] for flag in sys.argv[1:])\n"
        "cluster.join(address, int(count), int(index)); runtime.use_compilation_cache()\n"
        "jax.config.update('jax_persistent_cache_min_compile_time_secs', 0); jax.numpy.ones(3)"
    )
    homes = [{"XDG_CACHE_HOME": str(tmp_path / name)} for name in folders]
    for process in together(python, [["-c", script]] * 2, homes):
        python.finish(process)
    assert any(tmp_path.glob("*/robust_clip/compiled/*")) == (folders[1] == "one")


@pytest.mark.parametrize("victim", [0, 1])
def test_when_one_process_dies_the_other_exits_with_a_reason(python, train, tmp_path, victim):
    pair = together(python, [train(tmp_path, "--epochs=100000")] * 2)
    python.wait_until(lambda: epochs_done(tmp_path) > 1, pair[0])
    pair[victim].kill()
    output = pair[1 - victim].communicate(timeout=30)[0]
    assert pair[1 - victim].returncode
    assert "another process of this run has stopped" in output or "another task died" in output


@pytest.mark.parametrize(("change", "is_refused"), [(1e-3, False), (1.0, True)])
def test_hosts_may_round_an_encoders_vectors_differently(
    python, root, tmp_path, change, is_refused
):
    words = np.random.RandomState(0).choice(["goal", "match", "bank", "stock", "tax"], (60, 8))
    lines = [f"{' '.join(row)},{index % 2}" for index, row in enumerate(words)]
    (tmp_path / "texts.csv").write_text("\n".join(["text,label", *lines]))
    train = ["-m", "robust_clip", "train", f"--dataset={tmp_path}/texts.csv", "--epochs=1"]
    train += [f"--encoder={root}/tests/fixtures/pretrained/bert", "--model=linear"]
    homes = [{"XDG_CACHE_HOME": str(tmp_path / name)} for name in ("one", "other")]
    python.run(*train, f"--workdir={tmp_path}/alone", **homes[1])
    (path,) = tmp_path.glob("other/robust_clip/embeddings/*.sqlite")
    with contextlib.closing(sqlite3.connect(path)) as cache, cache:
        for key, vector in cache.execute("SELECT key, vector FROM vectors").fetchall():
            moved = np.frombuffer(vector, "<f4") * np.float32(1 + change)
            cache.execute("UPDATE vectors SET vector = ? WHERE key = ?", (moved.tobytes(), key))

    first, second = together(python, [[*train, f"--workdir={tmp_path}/pair"]] * 2, homes)
    assert ("other flags or data" in python.finish(second, 2 * is_refused)) == is_refused
    first.communicate(timeout=60)
    assert (tmp_path / "pair/result.json").exists() != is_refused


def test_when_one_process_raises_the_other_exits(python, train, tmp_path):
    pair = together(python, [train(tmp_path), train(tmp_path, "--dataset=absent.csv")])
    assert "absent.csv" in python.finish(pair[1], 2)
    started, output = time.monotonic(), pair[0].communicate(timeout=400)[0]
    assert pair[0].returncode and time.monotonic() - started < 30  # JAX alone waits 300 seconds.
    assert "another process of this run has stopped" in output or "another task died" in output


def test_a_disk_that_really_fills(train, blobs, root, tmp_path):
    if (
        sys.platform != "linux"
        or not shutil.which("unshare")
        or subprocess.run(["unshare", "-m", "true"]).returncode
    ):
        pytest.skip("Mounting a small disk needs root.")
    # One checkpoint of this model fits in 1 MB, and two do not.
    run = " ".join([sys.executable, *train(tmp_path, "--hidden=256:256", "--epochs=3")])
    script = f"mount -t tmpfs -o size=1m none {tmp_path}; {run}; "
    script += f"mount -o remount,size=9m {tmp_path}; {run}"
    done = subprocess.run(
        ["unshare", "-m", "sh", "-c", script], cwd=root, capture_output=True, text=True
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    assert "Could not write" in done.stderr and "No space left" in done.stderr
    assert "Resuming from step 9" in done.stderr


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="It reads Linux's VmHWM.")
def test_streaming_memory_is_flat_at_ten_times_the_size(python, tmp_path):
    script = (
        "import sys; from robust_clip.cli.main import dispatch; dispatch(sys.argv[1:])\n"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    peaks = []
    for count in (16_000, 160_000):
        folder = pathlib.Path(tmp_path, str(count))
        folder.mkdir()
        np.save(folder / "y.npy", np.arange(count) % 2)
        np.lib.format.open_memmap(folder / "x.npy", "w+", np.uint8, (count, 64, 64))[:, 0] = 7
        flags = [f"--dataset={folder}", f"--workdir={folder}/run", "--model=linear", "--epochs=1"]
        peaks.append(int(python.run("-c", script, "train", *flags).split()[-1]) * 1024)
        (folder / "x.npy").unlink()
    assert peaks[1] - peaks[0] < 0.2 * 144_000 * 64 * 64
