"""Checks a GPU or TPU: that it agrees with the CPU, and how fast it trains beside PyTorch.

It needs no download, since the images are made up. It writes accelerator_DEVICE.csv, and exits
with 1 if a check fails or is not done in time. It needs the `pretrained` extra, and PyTorch's
columns need a build of torch for the same device.
"""

import contextlib
import dataclasses
import importlib.util
import logging
import math
import multiprocessing
import os
import pathlib
import time
from collections.abc import Iterator
from multiprocessing.pool import AsyncResult, Pool
from typing import Annotated, Any

import jax
import numpy as np
import pandas as pd
import side_by_side
from scripting import Experiment, ScriptFlags

import robust_clip as rc
from robust_clip._src.errors import InputError
from robust_clip._src.fields import Flag, Positive
from robust_clip.cli import runtime
from robust_clip.experiment import task
from robust_clip.experiment.settings import Settings
from robust_clip.fit.candidates import Candidate
from robust_clip.training import devices, loop
from robust_clip.training.loop import Observer, Progress

Row = dict[str, Any]
# The tests' small pretrained models, which need no download.
TINY = pathlib.Path(__file__).parents[1] / "tests/fixtures/pretrained"
ADAM: Row = {"optimizer": "adam", "learning_rate": 0.003, "schedule": "constant"}
# Short runs that between them use every kind of layer, clip and state.
CHECKS: dict[str, Row] = {
    "lenet, automatic tau": {"model": "lenet", "clip": "cl", "epochs": 10},
    "mlp, per-example clip": {"model": "mlp", "clip": "per_example", "dropout": 0.2, "mixup": 1},
    "mlp, adaptive": {"model": "mlp", "method": "adaptive"},
    "fastnet, tau 2": {"model": "fastnet", "width": 18, "clip": "cl", "tau": 2},
    "resnet18, global clip": {"model": "resnet18", "width": 8, "clip": "global", "tau": 2},
    "fastnet, consistent": {"model": "fastnet", "width": 18, "method": "consistent"},
    "resnet50 for ImageNet": {"model": "resnet50_imagenet", "width": 8, **ADAM},
    "fine-tuning on pictures": {"model": f"hf:{TINY}/dinov2", "clip": "cl", "augment": True},
    "fine-tuning on text": {"model": f"hf:{TINY}/bert", "method": "adaptive", "train_layers": 1},
    "tags, adaptive": {"target": "tags", "model": "mlp", "method": "adaptive", **ADAM},
    "tokens, fine-tuning": {"target": "tokens", "model": f"hf:{TINY}/bert", "clip": "cl", **ADAM},
    "preferences, fine-tuning": {
        "target": "preference",
        "noise_rate": 0,  # Or the loss would rise, as the clip lets go of the flipped pairs.
        "model": f"hf:{TINY}/bert",
        "clip": "cl",
        **ADAM,
    },
}
TIMED: dict[str, Row] = {
    "fastnet": {"model": "fastnet", "first_rows": 10_000},
    "fastnet, width 128, bfloat16": {"model": "fastnet", "width": 128, "dtype": "bfloat16"},
    "resnet50": {"model": "resnet50", "batch_size": 128, "first_rows": 5120},
}
QUICK_TIMED: dict[str, Row] = {
    "fastnet": {"model": "fastnet", "width": 6, "batch_size": 32},
    "resnet50": {"model": "resnet50", "width": 2, "batch_size": 32},
}
FIT = "fit, folds together"
# Of the fall in loss. Rounding decides which corner of a pool wins, and the runs then drift.
TOLERANCE = 0.1
TOPICS = ["goal", "match", "coach"], ["bank", "stock", "tax"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(ScriptFlags):
    minutes: Annotated[Positive, Flag("It stops after this long. The checks come first.")] = 10.0


def images(count: int, side: int) -> tuple[np.ndarray, ...]:
    random = np.random.default_rng(0)
    y = np.arange(count + 250) % 10
    # Each class has a colour for each quarter, which any network learns in a few steps.
    quarters = random.integers(128, size=(10, 2, 2, 3), dtype=np.uint8)
    x = quarters.repeat(side // 2, 1).repeat(side // 2, 2)[y]
    x += random.integers(128, size=x.shape, dtype=np.uint8)
    return x[:count], y[:count], x[count:], y[count:]


def sentences(topics: np.ndarray) -> list[list[str]]:
    random = np.random.default_rng(0)
    return [random.choice(TOPICS[topic], random.integers(3, 15)).tolist() for topic in topics]


def data_for(name: str) -> object:
    """Made-up examples of the kind that a check takes."""
    target, topics = CHECKS[name].get("target"), np.arange(256) % 2
    if target == "tags":
        x = np.random.default_rng(0).normal(size=(256, 12)).astype(np.float32)
        return x, (x[:, :4] > 0.5).astype(int)
    if target == "tokens":
        words = sentences(topics)
        labels = [["B-THING" if word in ("goal", "bank") else "O" for word in row] for row in words]
        return pd.DataFrame({"tokens": words, "label": labels})
    if target == "preference":
        texts = list(map(" ".join, sentences(np.tile(topics, 2))))
        return pd.DataFrame({"chosen": texts[::2], "rejected": texts[1::2]})
    if "text" in name:
        return pd.DataFrame({"text": list(map(" ".join, sentences(topics))), "label": topics})
    return images(256, 16)


def final_loss(name: str, **changes: Any) -> float:
    """A check's last training loss."""
    settings: Row = {"noise_rate": 0.3, "epochs": 4, "batch_size": 64} | CHECKS[name] | changes
    loss = rc.train(data_for(name), quiet=True, **settings).history[-1]["train_loss"]
    return math.nan if loss is None else loss


def on_the_device(name: str) -> float:
    if name != FIT:
        return final_loss(name)
    x, y, *_ = images(256, 16)
    fitted = rc.RobustClassifier(epochs=5).fit(x[:, 0, :2].reshape(256, -1), y)
    # The candidates that are no networks never touch the device.
    return next(c["log_loss"] for c in fitted.candidates_ if c["name"] == Candidate().name)


def on_the_cpu(name: str) -> tuple[float, float]:
    """The loss after training, and that of a model which learns nothing."""
    untrained = math.log(10) if name == FIT else final_loss(name, learning_rate=1e-12)
    return on_the_device(name), untrained


def compare(name: str, ours: float, reference: float, untrained: float) -> Row:
    """The ratio is of how far the two losses fell, so a device that learns nothing has 0."""
    ratio = (untrained - ours) / (untrained - reference)
    row = line(f"{name}: loss", ours, reference, "one CPU device", ratio)
    return row | {"untrained": untrained, "agrees": abs(ratio - 1) < TOLERANCE}


def checks(names: list[str], backend: str, deadline: float) -> Iterator[Row]:
    """Most of a check's time is spent compiling, so several run at once."""
    workers = max(1, devices.cpu_cores() // 2)
    # On a CPU, two devices stand in for the accelerator. A TPU serves only one process.
    stand_in = {"jax_num_cpu_devices": 2} if backend == "cpu" else {}
    in_full = {"jax_default_matmul_precision": "highest"}
    with (
        processes(1 if backend == "tpu" else workers, deadline, **stand_in, **in_full) as device,
        processes(workers, deadline, jax_platforms="cpu") as cpu,
    ):
        pending = {
            name: (device.apply_async(on_the_device, [name]), cpu.apply_async(on_the_cpu, [name]))
            for name in names
        }
        for name, (ours, theirs) in pending.items():
            if is_done(ours, deadline) and is_done(theirs, deadline):
                yield compare(name, ours.get(), *theirs.get())
            else:
                yield line(f"{name}: not done in time", math.nan) | {"agrees": False}


def is_done(work: AsyncResult[Any], deadline: float) -> bool:
    work.wait(max(0, deadline - time.monotonic()))
    return work.ready()


class Clock(Observer):
    """Notes when each epoch ends."""

    def __init__(self) -> None:
        self.ends: dict[int, float] = {}

    def stepped(self, progress: Progress, *_: Any, **__: Any) -> None:
        self.ends.setdefault(len(progress.history), time.perf_counter())


def timings(timed: dict[str, Row], count: int, deadline: float) -> Iterator[Row]:
    with processes(1, deadline) as pool:
        pending = {name: pool.apply_async(speed, [name, timed[name], count]) for name in timed}
        pending["five seeds"] = pool.apply_async(five_seeds, [count])
        for name, rows in pending.items():
            late = [line(f"{name}: not timed, for lack of time", math.nan)]
            yield from rows.get() if is_done(rows, deadline) else late


def speed(name: str, settings: Row, count: int) -> list[Row]:
    """Epochs with their evaluation, but not the first, which compiles."""
    ready = task.prepare(Settings.of(dataset=images(count, 32), epochs=5, clip="cl", **settings))
    clock, started, peer = Clock(), time.perf_counter(), None
    loop.train(ready.job, clock)
    ours = len(ready.train) * 4 / (clock.ends[5] - clock.ends[1])
    if device := peer_device():
        from torch_peer import Peer  # noqa: PLC0415 - torch is an extra.

        theirs = Peer(ready, device)
        peer = len(ready.train) / np.mean([theirs.epoch(None) for _ in range(5)][1:])
    return [
        line(f"{name}: examples a second", ours, peer, "PyTorch", peer and ours / peer),
        line(f"{name}: seconds to compile and take an epoch", clock.ends[1] - started),
    ]


def five_seeds(count: int) -> list[Row]:
    """Of the network that `fit` trains five times, once for each fold."""
    config = Settings.of(dataset=images(min(count, 5000), 4), model="mlp", hidden=(128, 128))
    gain = float(np.median(side_by_side.gains(config, 5, rounds=3)))
    return [line("five seeds side by side: throughput over one by one", gain)]


def peer_device() -> str | None:
    if importlib.util.find_spec("torch") is None or jax.default_backend() == "tpu":
        return None
    import torch  # noqa: PLC0415 - an extra.

    return "cpu" if jax.default_backend() == "cpu" else "cuda" * torch.cuda.is_available() or None


def line(measure: str, ours: float, peer: Any = None, name: str = "", ratio: Any = None) -> Row:
    return {
        "measure": measure,
        "ours": ours,
        "peer": peer,
        "peer_is": peer and name,
        "ratio": ratio,
        "untrained": None,
        "agrees": None,
    }


def device_name() -> tuple[str, str]:
    return jax.default_backend(), jax.devices()[0].device_kind


@contextlib.contextmanager
def processes(count: int, deadline: float, **environment: Any) -> Iterator[Pool]:
    """New processes, since one that holds a device may keep others off it.

    Any that are still at work after the deadline are ended.
    """
    with multiprocessing.get_context("spawn").Pool(count, configure, (environment,)) as pool:
        yield pool
        if time.monotonic() < deadline:
            pool.close()
            pool.join()


def configure(environment: dict[str, Any]) -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch needs memory too.
    logging.getLogger("robust_clip").setLevel(logging.WARNING)
    runtime.use_compilation_cache()
    for name, value in environment.items():
        jax.config.update(name, value)


def main(arguments: list[str]) -> int:
    experiment = Experiment(__file__, __doc__, Flags, arguments)
    quick, deadline = experiment.quick, time.monotonic() + 60 * experiment.flags.minutes
    with processes(1, deadline) as pool:
        backend, kind = pool.apply(device_name)
    if backend == "cpu" and not quick:
        raise InputError("JAX sees no GPU or TPU. Install an extra for one, or use --quick.")
    described, name = {"device": kind, "jax": jax.__version__}, "_".join(kind.lower().split())
    names = ["mlp, adaptive", "fine-tuning on text"] if quick else [*CHECKS, FIT]
    rows = [row | described for row in checks(names, backend, deadline)]
    experiment.save_table(f"accelerator_{name}", rows)  # The timings may yet fail.
    timed = timings(QUICK_TIMED, 64, deadline) if quick else timings(TIMED, 50_000, deadline)
    experiment.save_table(f"accelerator_{name}", rows + [row | described for row in timed])
    return int(any(row["agrees"] is False for row in rows))


if __name__ == "__main__":
    runtime.run(main)
