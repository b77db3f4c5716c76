"""Checks a GPU or TPU: that it agrees with the CPU, and how fast it trains beside PyTorch.

It needs no download, since the images are made up. It writes accelerator_DEVICE.csv, and exits
with 1 if a check fails. It needs the `pretrained` extra, and PyTorch's columns need a build of
torch for the same device.
"""

import importlib.util
import logging
import math
import multiprocessing
import os
import pathlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import numpy as np
import pandas as pd
from scripting import Experiment, ScriptFlags

import robust_clip as rc
from robust_clip._src.errors import InputError
from robust_clip.cli import runtime
from robust_clip.experiment import task
from robust_clip.experiment.settings import Settings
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


def images(count: int, side: int) -> tuple[np.ndarray, ...]:
    random = np.random.default_rng(0)
    y = np.arange(count + 250) % 10
    # Each class has a colour for each quarter, which any network learns in a few steps.
    quarters = random.integers(128, size=(10, 2, 2, 3), dtype=np.uint8)
    x = quarters.repeat(side // 2, 1).repeat(side // 2, 2)[y]
    x += random.integers(128, size=x.shape, dtype=np.uint8)
    return x[:count], y[:count], x[count:], y[count:]


def texts(count: int) -> pd.DataFrame:
    random, y = np.random.default_rng(0), np.arange(count) % 2
    topics = ["goal", "match", "coach"], ["bank", "stock", "tax"]
    words = (random.choice(topics[label], random.integers(3, 15)) for label in y)
    return pd.DataFrame({"text": list(map(" ".join, words)), "label": y})


def final_loss(name: str, **changes: Any) -> float:
    """A check's last training loss, with products in full precision."""
    jax.config.update("jax_default_matmul_precision", "highest")
    data = texts(256) if "text" in name else images(256, 16)
    settings: dict[str, Any] = (
        {"noise_rate": 0.3, "epochs": 4, "batch_size": 64} | CHECKS[name] | changes
    )
    loss = rc.train(data, quiet=True, **settings).history[-1]["train_loss"]
    return math.nan if loss is None else loss


def on_the_device(name: str) -> float:
    if name != FIT:
        return final_loss(name)
    jax.config.update("jax_default_matmul_precision", "highest")
    x, y, *_ = images(256, 16)
    fitted = rc.RobustClassifier(epochs=5).fit(x[:, 0, :2].reshape(256, -1), y)
    return fitted.candidates_[0]["log_loss"]


def on_the_cpu(name: str) -> tuple[float, float]:
    """The loss after training, and that of a model which learns nothing."""
    untrained = math.log(10) if name == FIT else final_loss(name, learning_rate=1e-12)
    return on_the_device(name), untrained


def compare(name: str, ours: float, reference: float, untrained: float) -> Row:
    """The ratio is of how far the two losses fell, so a device that learns nothing has 0."""
    ratio = (untrained - ours) / (untrained - reference)
    row = line(f"{name}: loss", ours, reference, "one CPU device", ratio)
    return row | {"agrees": abs(ratio - 1) < TOLERANCE}


def checks(names: list[str], backend: str) -> Iterator[Row]:
    """Most of a check's time is spent compiling, so several run at once."""
    workers = max(1, devices.cpu_cores() // 2)
    # On a CPU, two devices stand in for the accelerator. A TPU serves only one process.
    stand_in = {"jax_num_cpu_devices": 2} if backend == "cpu" else {}
    with (
        processes(1 if backend == "tpu" else workers, **stand_in) as device,
        processes(workers, jax_platforms="cpu") as cpu,
    ):
        found = zip(
            names, device.map(on_the_device, names), cpu.map(on_the_cpu, names), strict=True
        )
        for name, ours, (reference, untrained) in found:
            yield compare(name, ours, reference, untrained)


class Clock(Observer):
    """Notes when each epoch ends."""

    def __init__(self) -> None:
        self.ends: dict[int, float] = {}

    def stepped(self, progress: Progress, *_: Any, **__: Any) -> None:
        self.ends.setdefault(len(progress.history), time.perf_counter())


def speeds(timed: dict[str, Row], count: int) -> list[Row]:
    return [row for name, settings in timed.items() for row in speed(name, settings, count)]


def speed(name: str, settings: Row, count: int) -> Iterator[Row]:
    """Epochs with their evaluation, but not the first, which compiles."""
    ready = task.prepare(Settings.of(dataset=images(count, 32), epochs=5, clip="cl", **settings))
    clock, started, peer = Clock(), time.perf_counter(), None
    loop.train(ready.job, clock)
    ours = len(ready.train) * 4 / (clock.ends[5] - clock.ends[1])
    if device := peer_device():
        from torch_peer import Peer  # noqa: PLC0415 - torch is an extra.

        theirs = Peer(ready, device)
        peer = len(ready.train) / np.mean([theirs.epoch(None) for _ in range(5)][1:])
    yield line(f"{name}: examples a second", ours, peer, "PyTorch", peer and ours / peer)
    yield line(f"{name}: seconds to compile and take an epoch", clock.ends[1] - started)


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
        "agrees": None,
    }


def device_name() -> tuple[str, str]:
    return jax.default_backend(), jax.devices()[0].device_kind


def processes(count: int, **environment: Any) -> ProcessPoolExecutor:
    """New processes, since one that holds a device may keep others off it."""
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(count, context, configure, (environment,))


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with processes(1) as pool:
        return pool.submit(function, *arguments).result()


def configure(environment: dict[str, Any]) -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch needs memory too.
    logging.getLogger("robust_clip").setLevel(logging.WARNING)
    runtime.use_compilation_cache()
    for name, value in environment.items():
        jax.config.update(name, value)


def main(arguments: list[str]) -> int:
    experiment = Experiment(__file__, __doc__, ScriptFlags, arguments)
    quick, (backend, kind) = experiment.quick, apart(device_name)
    if backend == "cpu" and not quick:
        raise InputError("JAX sees no GPU or TPU. Install an extra for one, or use --quick.")
    described, name = {"device": kind, "jax": jax.__version__}, "_".join(kind.lower().split())
    names = ["mlp, adaptive", "fine-tuning on text"] if quick else [*CHECKS, FIT]
    rows = [row | described for row in checks(names, backend)]
    experiment.save_table(f"accelerator_{name}", rows)  # The timings take longer, and may fail.
    timings = apart(speeds, *((QUICK_TIMED, 64) if quick else (TIMED, 50_000)))
    experiment.save_table(f"accelerator_{name}", rows + [row | described for row in timings])
    return int(any(row["agrees"] is False for row in rows))


if __name__ == "__main__":
    runtime.run(main)
