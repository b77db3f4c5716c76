"""What each method keeps for its examples: the size, the peak memory, and the time of a step.

The data is made up, and the model is linear, so that the method's own cost shows. Each method
trains with a checkpoint, and is then stopped and resumed, in a process of its own.
"""

import dataclasses
import pathlib
import signal
import tempfile
import time
from typing import Annotated, Any

import jax
import numpy as np
from scripting import Experiment, ScriptFlags
from speed import alone, peak_memory

from robust_clip._src.errors import Stopped
from robust_clip._src.fields import Count, Flag, Text
from robust_clip.cli import runtime
from robust_clip.experiment import task, train
from robust_clip.experiment.settings import Settings
from robust_clip.runs.recorder import Recorder
from robust_clip.training import loop

Row = dict[str, Any]
WEBVISION_ROWS = 2_400_000
_FEATURES = 32


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(ScriptFlags):
    methods: Annotated[Text, Flag("Those to measure beside elr.")] = "sop,forward,adaptive"
    rows: Annotated[Count, Flag("Training examples, for the peaks.")] = 100_000
    rounds: Annotated[Count, Flag("Turns that each gets, for the times.")] = 3


def prepared(method: str, rows: int, classes: int, **flags: Any) -> task.Task:
    random, y = np.random.default_rng(0), np.arange(rows) % classes
    x = random.standard_normal((rows, _FEATURES), np.float32)
    x += random.standard_normal((classes, _FEATURES), np.float32)[y]
    data = x, y, x[:classes], y[:classes]
    return task.prepare(Settings.of(dataset=data, model="linear", method=method, **flags))


def peak(method: str, rows: int, classes: int, workdir: pathlib.Path, stops: bool) -> float:
    """The GB that the process has taken by the first epoch's checkpoint, or by the end."""
    runtime.use_compilation_cache()
    # The plain run calibrates too, or the 80 MB of SciPy that it loads would count as the method's.
    ready = prepared(method, rows, classes, epochs=2, calibrate=True)
    stepped = Recorder.stepped

    def stop_after_an_epoch(recorder: Recorder, progress: Any, *rest: Any, **more: Any) -> None:
        if progress.history:
            signal.raise_signal(signal.SIGTERM)
        stepped(recorder, progress, *rest, **more)

    if stops:
        Recorder.stepped = stop_after_an_epoch  # type: ignore[assignment]
    try:
        train.train(ready, workdir)
    except Stopped:
        assert stops
    return peak_memory()


def step_times(methods: list[str], classes: int, rounds: int) -> dict[str, np.ndarray]:
    """Each method's CPU seconds for a run of 20 rows a class. They take turns."""
    jobs = {name: prepared(name, 20 * classes, classes, epochs=5).job for name in methods}

    def seconds(name: str) -> float:
        started = time.process_time()
        loop.train(jobs[name])
        return (time.process_time() - started) / jobs[name].plan.steps

    times = np.array([[seconds(name) for name in methods] for _ in range(rounds + 1)])
    return dict(zip(methods, times[1:].T, strict=True))


def state_gb(ready: task.Task, rows: int) -> float:
    setup = dataclasses.replace(ready.job.setup, num_examples=rows)
    shapes = jax.tree.leaves(jax.eval_shape(lambda: ready.job.method.init(setup)))
    return sum(leaf.size * leaf.dtype.itemsize for leaf in shapes) / 1e9


def main(arguments: list[str]) -> None:
    experiment = Experiment(__file__, __doc__, Flags, arguments)
    flags = experiment.flags
    rows, classes, rounds = (200, 5, 1) if experiment.quick else (flags.rows, 1000, flags.rounds)
    methods = list(dict.fromkeys(["elr", *flags.methods.split(",")]))
    times, table = alone(step_times, methods, classes, rounds), []
    with tempfile.TemporaryDirectory() as scratch:
        plain = alone(peak, "supervised", rows, classes, pathlib.Path(scratch, "plain"), False)
    for method in methods:
        with tempfile.TemporaryDirectory() as scratch:
            workdir = pathlib.Path(scratch)
            first, resumed = (alone(peak, method, rows, classes, workdir, s) for s in (True, False))
        small = prepared(method, 3 * classes, classes)
        table.append(
            {
                "method": method,
                "gb_at_2.4_million_rows": round(state_gb(small, WEBVISION_ROWS), 3),
                "rows": rows,
                "gb": round(state_gb(small, rows), 3),
                "peak_gb_over_a_plain_run": round(first - plain, 3),
                "the_same_when_resumed": round(resumed - plain, 3),
                "step_ms": round(1e3 * float(np.median(times[method])), 2),
                "step_over_elr": round(float(np.median(times[method] / times["elr"])), 2),
            }
        )
    experiment.save_table("state_size", table)


if __name__ == "__main__":
    runtime.run(main)
