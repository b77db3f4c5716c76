"""Speed and memory, each as a ratio to a peer that is timed in turn with it.

Run nothing else meanwhile. The PyTorch rows need the `benchmark` extra.

Throughput is whole runs of the real trainer, with CL-clipping, initialisation, evaluation and
checkpoints. A ResNet epoch is 640 CIFAR-10 images and a fastnet epoch 4,000. PyTorch evaluates and
saves each epoch too, and augments only for fastnet. Compile time is how much longer the first run
takes, with the cache off. The peak is that of a 2048x2048 product, and shares of it count the
arithmetic of direct convolution, so Winograd's method can pass 100%. A step's memory is XLA's
temporary memory. The rows for ten times the data are single measurements.
"""

import dataclasses
import functools
import itertools
import json
import multiprocessing
import os
import pathlib
import platform
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Annotated, Any

import jax
import numpy as np
import optax
import side_by_side
from PIL import Image
from scripting import Experiment, ScriptFlags

import robust_clip as rc
from robust_clip._src.errors import InputError
from robust_clip._src.fields import Count, Flag, Text
from robust_clip.cli import runtime
from robust_clip.data.features import encoders
from robust_clip.experiment import task, train
from robust_clip.experiment.settings import Settings
from robust_clip.models import MODELS
from robust_clip.models.model import Problem
from robust_clip.targets import Classes

Row = dict[str, Any]
# Multiply-adds in one example's forward pass by direct convolution. A step takes three times that.
MULTIPLY_ADDS = {"lenet": 416_520, "resnet18": 555_422_720, "fastnet": 9_806_336}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(ScriptFlags):
    data_dir: Annotated[
        Text | None, Flag("Folder that holds, or will receive, MNIST and CIFAR-10.")
    ] = None
    cifar: Annotated[Text, Flag("A file of CIFAR-10 images to use in its place.")] = "cifar10"
    texts: Annotated[
        Text | None, Flag("For the part minilm, a CSV with the columns text and label.")
    ] = None
    sentences: Annotated[
        Text | None, Flag("For the part words, JSON lines with the lists tokens and label.")
    ] = None
    rounds: Annotated[Count, Flag("Turns that each side gets.")] = 5
    parts: Annotated[Text, Flag("What to measure.")] = (
        "lenet,fastnet,bfloat16,resnet18,clips,fastnet_clips,adaptive,seeds,loss,start,scaling,"
        "photographs"
    )


def row(measure: str, values: Sequence[float] | np.ndarray, unit: str, detail: str = "") -> Row:
    low, median, high = (round(float(x), 3) for x in np.percentile(values, [25, 50, 75]))
    spread = {"median": median, "lower_quartile": low, "upper_quartile": high}
    return {"measure": measure, **spread, "unit": unit, "rounds": len(values), "detail": detail}


def seconds(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - started


def in_turn(works: Sequence[Callable[[], Any]], rounds: int) -> np.ndarray:
    """Seconds as [work, round], after a warm-up, with each work first as often as the others."""
    times = np.zeros((len(works), rounds + 1))
    for turn, place in itertools.product(range(rounds + 1), range(len(works))):
        index = (turn + place) % len(works)
        times[index, turn] = seconds(works[index])
    return times[:, 1:]


def peak_flops() -> float:
    a = jax.numpy.ones((2048, 2048))
    return 2 * 2048**3 / in_turn([lambda: a @ a], 8).min()


def throughput(config: Settings, rounds: int, scratch: pathlib.Path) -> list[Row]:
    """Whole runs of the real trainer, with evaluation and checkpoints, beside PyTorch's epochs."""
    try:
        from torch_peer import Peer  # noqa: PLC0415 - torch is an extra.
    except ImportError as error:
        raise InputError(f"This part needs the `benchmark` extra ({error}).") from error
    jax.config.update("jax_enable_compilation_cache", False)
    runtime.use_cpu_cores([config])
    ready = task.prepare(config)
    peer, peak, epochs = Peer(ready), peak_flops(), config.epochs or 1
    peer.epoch(scratch, steps=3)

    def ours() -> float:
        return seconds(lambda: train.train(ready, tempfile.mkdtemp(dir=scratch)).result) / epochs

    first = ours()
    mine, theirs = np.array([(ours(), peer.epoch(scratch)) for _ in range(rounds)]).T
    flops = 2 * MULTIPLY_ADDS[str(config.model)] * (3 * len(ready.train) + len(ready.test))
    detail = "; ".join(
        f"{name} {len(ready.train) / t:,.0f} examples/s, {flops / t / peak:.0%} of peak"
        for name, t in (("ours", np.median(mine)), ("PyTorch", np.median(theirs)))
    )
    return [
        row(f"{config.model} throughput over PyTorch", theirs / mine, "x", detail),
        row(f"{config.model} compile time", [(first - np.median(mine)) * epochs], "s"),
        row(f"matrix-product peak beside {config.model}", [peak / 1e9], "GFLOP/s"),
    ]


def narrow_type(config: Settings, rounds: int) -> list[Row]:
    """Whole runs of ours in bfloat16, beside the same in float32."""
    runtime.use_cpu_cores([config])
    tasks = [task.prepare(config.replace(dtype=name)) for name in ("float32", "bfloat16")]
    wide, narrow = in_turn([functools.partial(train.train, t, None) for t in tasks], rounds)
    return [row(f"{config.model} throughput in bfloat16 over float32", wide / narrow, "x")]


def fine_tuning(table: str, size: int, rounds: int) -> list[Row]:
    """Whole runs on MiniLM beside transformers, which pads each batch to its longest text."""
    from transformers_peer import fine_tune  # noqa: PLC0415 - torch is an extra.

    runtime.use_compilation_cache()
    common: Row = {"dataset": table, "model": f"hf:{encoders.ENGLISH}", "train_size": size}
    whole = Settings.of(**common, epochs=3, eval_every=3)
    configs, ready = (whole, whole.replace(train_layers=2)), task.prepare(whole)
    found: dict[str, float] = {}

    def ours(config: Settings) -> None:
        # Prepared afresh, so that each run pays for its frozen layers.
        result = train.train(task.prepare(config), None).result
        found[f"{config.values['train_layers'] or 'all'} layers"] = result["test_accuracy"]

    def peer() -> None:
        found["transformers"] = fine_tune(ready, table)

    every, few, theirs = in_turn([*(functools.partial(ours, c) for c in configs), peer], rounds)
    detail = "; ".join(f"{name} {100 * value:.1f}% accurate" for name, value in found.items())
    return [
        row("MiniLM throughput over transformers", theirs / every, "x", detail),
        row("MiniLM's top two layers, time over transformers' whole model", few / theirs, "x"),
    ]


def word_tagging(sentences: str, size: int, rounds: int) -> list[Row]:
    """The same for a label on each word: one epoch, and then a score on half as many sentences."""
    import pandas as pd  # noqa: PLC0415 - the other parts time the trainer's own start.
    from transformers_peer import tag_words  # noqa: PLC0415 - torch is an extra.

    runtime.use_compilation_cache()
    every = pd.read_json(sentences, lines=True)[["tokens", "label"]]
    learnt, scored = every[:size], every[-size // 2 :]
    model, data = f"hf:{encoders.ENGLISH}", {"dataset": learnt, "test_data": scored}
    config = Settings.of(target="tokens", model=model, epochs=1, **data)
    ready = task.prepare(config)
    works = (
        lambda: train.train(task.prepare(config), None),
        lambda: tag_words(ready, learnt, scored),
    )
    mine, theirs = in_turn(works, rounds)
    detail = f"ours {np.median(mine):.1f} s; transformers {np.median(theirs):.1f} s"
    return [row("MiniLM on words, throughput over transformers", theirs / mine, "x", detail)]


def clipping(name: str, shape: tuple[int, ...], steps: int, rounds: int) -> list[Row]:
    """A stock step with Adam, on batches of this shape: optax's cross-entropy against each clip."""
    options = {"width": 48, "mirror": False} if name == "fastnet" else {}
    model = MODELS[name].build(Problem(shape[1:], Classes(10)), **options).module
    x = jax.random.normal(jax.random.key(0), (steps, *shape))
    y = jax.random.randint(jax.random.key(1), x.shape[:2], 0, 10)
    rest = model.init(jax.random.key(2), x[0])
    params = rest.pop("params")

    def step(tx: Any, clipped: bool, state: Any, batch: Any) -> tuple[Any, jax.Array]:
        def values(params: Any) -> tuple[jax.Array, Any]:
            z = model.apply(rest | {"params": params}, batch[0])
            plain = optax.softmax_cross_entropy_with_integer_labels
            return rc.margin(z, batch[1]) if clipped else plain(z, batch[1]).mean(), z

        grad_fn: Any = jax.value_and_grad(values, has_aux=True)
        if clipped:
            ce = rc.losses.cross_entropy()
            grad_fn = rc.value_and_factored_grad(values, ce, labels=batch[1], has_aux=True)
        (loss, z), grads = grad_fn(state[0])
        updates, following = tx.update(grads, state[1], logits=z)
        return (optax.apply_updates(state[0], updates), following), loss

    clips = {"plain": optax.identity(), "l_clip": rc.l_clip(0.5), "cl_clip": rc.cl_clip(2.0)}
    clips["auto_cl_clip"] = rc.auto_cl_clip(10)
    works, memory = [], []
    for title, clip in clips.items():
        tx = optax.chain(clip, optax.adam(1e-3))
        state = params, tx.init(params)
        scan = functools.partial(jax.lax.scan, functools.partial(step, tx, title != "plain"))
        compiled: Any = jax.jit(scan).lower(state, (x, y)).compile()
        works.append(functools.partial(compiled, state, (x, y)))
        memory.append(compiled.memory_analysis().temp_size_in_bytes)
    times = in_turn(works, 25 * rounds)
    return [
        row(f"{title} step {what} over plain cross-entropy, {name}", values, "x")
        for i, title in enumerate(clips)
        for what, values in (("time", times[i] / times[0]), ("memory", [memory[i] / memory[0]]))
        if i
    ]


def adaptive(data_dir: str | None, rounds: int, size: int | None) -> Iterator[Row]:
    """Whole runs of the trainer, where the network is cheapest and a method's cost shows most."""
    runtime.use_compilation_cache()
    for model in ("mlp", "lenet"):
        common: Row = {"dataset": "mnist", "data_dir": data_dir, "model": model, "noise_rate": 0.4}
        common |= {"train_size": size or 10_000, "test_size": 100, "epochs": 3}
        tasks = [
            task.prepare(Settings.of(**common, method=name, calibrate=False))
            for name in ("supervised", "adaptive")
        ]
        plain, ours = in_turn([lambda t=t: train.train(t, None).result for t in tasks], rounds)  # type: ignore[misc]
        yield row(f"adaptive run time over a plain run, {model}", ours / plain, "x")


def seeds(flags: Flags, rounds: int, size: int | None) -> Iterator[Row]:
    """Four seeds of a sweep in one program, against one after another."""
    runtime.use_compilation_cache()
    runs: dict[str, Row] = {
        "linear on digits": {"dataset": "digits", "model": "linear"},
        "mlp on digits": {"dataset": "digits"},
        "lenet": {"dataset": "mnist", "train_size": size or 4000, "epochs": 1},
        "fastnet": {
            "dataset": flags.cifar,
            "model": "fastnet",
            "train_size": size or 2000,
            "epochs": 1,
        },
    }
    for name, settings in runs.items():
        config = Settings.of(data_dir=flags.data_dir, test_size=10, **settings)
        ratios = side_by_side.gains(config, 4, rounds)
        yield row(f"four seeds side by side, throughput over one by one, {name}", ratios, "x")


def drop_in(rounds: int) -> Iterator[Row]:
    """The value and gradient of a mean loss, and any next state."""
    losses: dict[str, Callable[..., Any]] = {
        "optax": lambda z, y, _: (optax.softmax_cross_entropy_with_integer_labels(z, y), ()),
        "phuber_cross_entropy": lambda z, y, _: (rc.phuber_cross_entropy(z, y, 2.0), ()),
        "auto_cross_entropy": lambda z, y, state: rc.auto_cross_entropy(z.shape[1]).apply(
            z, y, state
        ),
    }

    def mean(loss: Callable[..., Any], *arguments: Any) -> tuple[jax.Array, Any]:
        values, state = loss(*arguments)
        return values.mean(), state

    steps = [
        jax.jit(jax.value_and_grad(functools.partial(mean, f), has_aux=True))
        for f in losses.values()
    ]
    for classes, size in ((10, 16384), (100, 4096), (1000, 1024), (32000, 128)):
        z = jax.random.normal(jax.random.key(0), (size, classes))
        y = jax.random.randint(jax.random.key(1), (size,), 0, classes)
        state = rc.auto_cross_entropy(classes).init()
        theirs, *ours = in_turn([functools.partial(f, z, y, state) for f in steps], 25 * rounds)
        for name, times in zip(list(losses)[1:], ours, strict=True):
            yield row(f"{name} over optax, {classes} classes", times / theirs, "x")


def start_up(data_dir: str | None, rounds: int, scratch: pathlib.Path) -> list[Row]:
    """A one-step command, until it has logged that step and its evaluation on 10 examples."""
    command = [sys.executable, "-m", "robust_clip", "train", "--dataset=mnist", "--quiet"]
    command += ["--max_steps=1", "--test_size=10", *([f"--data_dir={data_dir}"] * bool(data_dir))]
    times = []
    for index in range(rounds + 1):
        log, started = scratch / f"start{index}/metrics.jsonl", time.perf_counter()
        with subprocess.Popen(
            [*command, f"--workdir={log.parent}"], stdout=subprocess.DEVNULL
        ) as p:
            while not (log.exists() and log.stat().st_size):
                if p.poll():
                    raise InputError("The timed command failed.")
                time.sleep(0.01)
            times.append(time.perf_counter() - started)
    return [row("command start to first step, second run", times[1:], "s")]


def one_size(path: object, scratch: pathlib.Path, model: str = "lenet") -> tuple[float, float]:
    """Seconds for an epoch, once compiled, and the process's peak memory in GB."""
    runtime.use_compilation_cache()
    runtime.use_cpu_cores([Settings.of(model=model)])
    for steps in (1, None):
        ready = task.prepare(Settings.of(dataset=str(path), model=model, epochs=1, max_steps=steps))
        result = train.train(ready, tempfile.mkdtemp(dir=scratch)).result
        del ready
    return result["train_seconds"], peak_memory()


def photographs(size: int, scratch: pathlib.Path) -> Iterator[Row]:
    """A list of JPEG files at two lengths, streamed at 224 pixels into a linear model."""
    random, results = np.random.default_rng(0), []
    for index in range(100):
        pixels = random.integers(256, size=(16, 20, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((320, 256)).save(scratch / f"{index}.jpg")
    for name, count in (("test", 100), ("small", size), ("large", 10 * size)):
        lines = (f"{index % 100}.jpg {index % 10}\n" for index in range(count))
        (scratch / f"{name}.txt").write_text("".join(lines))
    for name in ("small", "large"):
        source = f"list:{scratch / name}.txt:{scratch}/test.txt"
        results.append(alone(one_size, source, scratch, "linear"))
    (short, small), (long, large) = results
    detail = f"{10 * size / long:,.0f} pictures a second"
    yield row(f"epoch time at ten times {size} photographs", [long / short], "x", detail)
    detail = f"{small:.2f} GB at the smaller size"
    yield row(f"peak memory at {10 * size} photographs", [large], "GB", detail)


def peak_memory() -> float:
    """Of this process, in GB."""
    status = pathlib.Path("/proc/self/status")
    if status.exists():  # Linux's ru_maxrss includes the parent's peak.
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


def scaling(size: int, scratch: pathlib.Path) -> Iterator[Row]:
    """Random MNIST-shaped data at two sizes, from an npz in memory and from mapped .npy files."""
    random, results = np.random.default_rng(0), {}
    for count in (size, 10 * size):
        arrays: dict[str, Any] = {}
        for name, n in (("train", count), ("test", count // 6)):
            arrays[f"x_{name}"] = random.integers(256, size=(n, 28, 28, 1), dtype=np.uint8)
            arrays[f"y_{name}"] = random.integers(10, size=n)
        paths = {"npz": scratch / f"{count}.npz", "streamed .npy": scratch / str(count)}
        np.savez(paths["npz"], **arrays)
        paths["streamed .npy"].mkdir()
        for name, array in arrays.items():
            np.save(paths["streamed .npy"] / name, array)
        for kind, path in paths.items():
            results[kind, count] = alone(one_size, path, scratch)
    data = (arrays["x_train"].nbytes + arrays["x_test"].nbytes) / 1e9
    for kind in paths:
        (short, small), (long, large) = results[kind, size], results[kind, 10 * size]
        yield row(f"epoch time at ten times {size} examples, {kind}", [long / short], "x")
        detail = f"{small:.2f} GB at the smaller size; the larger data is {data:.2f} GB"
        yield row(f"peak memory at {10 * size} examples, {kind}", [large], "GB", detail)


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a new process, which chooses its own devices and has its own peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main(arguments: list[str]) -> None:
    experiment = Experiment(__file__, __doc__, Flags, arguments)
    flags = experiment.flags
    if "minilm" in flags.parts and not flags.texts:
        raise InputError("The part minilm needs --texts.")
    if "words" in flags.parts and not flags.sentences:
        raise InputError("The part words needs --sentences.")
    rounds, small = (1, 64) if experiment.quick else (flags.rounds, None)
    common = {"data_dir": flags.data_dir, "batch_size": 32, "clip": "cl", "noise_rate": 0.4}
    lenet = Settings.of(dataset="mnist", model="lenet", epochs=2, train_size=small, **common)
    # CIFAR's own proportion of test to training examples.
    sizes: Row = {"train_size": small or 640, "test_size": 128, "epochs": 1}
    quick: Row = {"first_rows": f"{small or 4000}:{small or 500}", "epochs": 2, "clip": "cl"}
    fastnet = Settings.of(dataset=flags.cifar, data_dir=flags.data_dir, model="fastnet", **quick)
    resnet = Settings.of(dataset=flags.cifar, model="resnet18", **sizes, **common)
    with tempfile.TemporaryDirectory() as name:
        scratch = pathlib.Path(name)
        parts: dict[str, Callable[[], Any]] = {
            "lenet": lambda: alone(throughput, lenet, rounds, scratch),
            "fastnet": lambda: alone(throughput, fastnet, rounds, scratch),
            "bfloat16": lambda: alone(narrow_type, fastnet, rounds),
            "minilm": lambda: alone(fine_tuning, flags.texts, small or 3000, rounds),
            "words": lambda: alone(word_tagging, flags.sentences, small or 760, rounds),
            "photographs": lambda: photographs(small or 2000, scratch),
            "resnet18": lambda: alone(throughput, resnet, rounds, scratch),
            "clips": lambda: clipping("lenet", (32, 28, 28, 1), 20, rounds),
            "fastnet_clips": lambda: clipping("fastnet", (250, 32, 32, 3), 1, rounds),
            "adaptive": lambda: adaptive(flags.data_dir, rounds, small),
            "seeds": lambda: seeds(flags, rounds, small),
            "loss": lambda: drop_in(rounds),
            "start": lambda: start_up(flags.data_dir, rounds, scratch),
            "scaling": lambda: scaling(small or 30_000, scratch),
        }
        if unknown := set(flags.parts.split(",")) - set(parts):
            raise InputError(f"--parts: {unknown.pop()} is not one of {', '.join(parts)}.")
        rows = [result for part in flags.parts.split(",") for result in parts[part]()]
    versions = {"jax": jax.__version__, "machine": platform.machine(), "cores": os.cpu_count()}
    print(json.dumps(versions | {"backend": jax.default_backend()}))
    experiment.save_table(f"speed_jax{jax.__version__}", rows)


if __name__ == "__main__":
    runtime.run(main)
