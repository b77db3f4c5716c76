"""The training loop: resume, step, evaluate, save."""

import contextlib
import functools
import logging
import math
import os
import time

import jax
import numpy as np

from robust_clip._errors import DivergenceError, InputError, RunError, Stopped
from robust_clip.runs import checkpoints, storage
from robust_clip.runs.recorder import Progress, Recorder
from robust_clip.runs.run_directory import LOCATIONS, Record, RunDirectory
from robust_clip.training import best_epoch as selection
from robust_clip.training import cluster, devices, evaluation, feed, signals
from robust_clip.training import step as steps
from robust_clip.training.program import Numbers, Program
from robust_clip.training.progress_bar import ProgressBar
from robust_clip.workflows.task import Task

CHECKPOINT_SECONDS = 600.0
_log = logging.getLogger(__name__)


def train(
    task: Task,
    workdir: str | os.PathLike[str],
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    title: str = "train",
) -> Record:
    """Runs a task to its end, or on from its last checkpoint, and returns its result.json."""
    plan = feed.Plan.of(task)
    directory = RunDirectory(storage.as_folder(workdir)) if cluster.is_writer() else None
    identity = [task.fingerprint, task.config.to_json() | dict.fromkeys(LOCATIONS)]
    if cluster.share(identity) != identity:
        raise InputError(f"Process {jax.process_index()} has other flags or data than process 0.")
    with contextlib.ExitStack() as stack:
        if directory:
            stack.enter_context(storage.locked(directory.path))
            directory.claim("train", task.config.to_json(), task.describe())
        if result := cluster.share(directory and directory.result()):
            _log.info("%s is already finished.", workdir)
            return result
        recorder = stack.enter_context(contextlib.closing(Recorder(directory, checkpoint_seconds)))
        try:
            result = _summarize(task, _run(task, plan, directory, recorder, title))
        except Exception as error:
            if directory:
                with contextlib.suppress(RunError):
                    directory.fail(str(error))
            raise
        return cluster.share(directory and directory.finish(result))


def _run(
    task: Task, plan: feed.Plan, directory: RunDirectory | None, recorder: Recorder, title: str
) -> Progress:
    config, classes = task.config, len(task.dataset.classes)
    program = Program.of(config, task.train.example_shape, classes, devices.axis_name())
    numbers = Numbers.of(config, task.scaling)
    state, progress = _start(program, numbers, directory, recorder)
    numbers, run = devices.replicate(numbers), devices.trainer(program)
    metric = evaluation.METRIC_OF[config.objective]
    started = time.monotonic() - progress.seconds
    stacks = feed.prefetch(feed.stacks(task, plan, progress.step))

    def own_signal() -> int:
        # A lone process need not wait for the next call to agree on stopping.
        return request.number if jax.process_count() == 1 else 0

    with signals.deferred() as request, ProgressBar(title, progress.step, plan.steps) as bar:
        for batches, count in stacks:
            controls = devices.controls(count, request.number)
            state, *outputs = run(state, numbers, batches, *controls)
            tallies, stop = devices.fetch(outputs)
            progress.step += count
            for name, value in zip(steps.TALLIES, tallies.tolist(), strict=True):
                progress.tallies[name] += value
            if not math.isfinite(progress.tallies["loss"]):
                raise DivergenceError(
                    f"The loss is not finite by step {progress.step:,}, so training has diverged. "
                    "Try a lower --learning_rate, or add --global_tau=1."
                )
            epoch = math.ceil(progress.step / plan.steps_per_epoch)
            last, end_of_epoch = (
                progress.step == plan.steps,
                not progress.step % plan.steps_per_epoch,
            )
            if last or end_of_epoch:
                record = {"epoch": epoch, "step": progress.step} | _means(progress.tallies)
                record["learning_rate"] = float(batches.learning_rate[0, count - 1])
                if config.tau == "auto":
                    record["tau"] = float(devices.fetch(steps.tau_in_force(state)))
                if last or epoch % config.eval_every == 0:
                    record |= evaluation.evaluate(task, program, numbers, state)
                progress.tallies = Progress().tallies
                recorder.log(progress, record)
                if task.validation:
                    recorder.selected |= selection.weights_to_keep(progress.history, metric, state)
                bar.show(record)
            bar.advance(count)
            progress.seconds = time.monotonic() - started
            stop = stop or own_signal()
            if last or stop or recorder.is_due(end_of_epoch):
                recorder.save(progress, state)
            if stop:
                break
        else:
            stop = 0
        recorder.wait()
    if stop := stop or own_signal():
        message = f"Saved at step {progress.step:,}. Run the same command to resume."
        raise Stopped(message, int(stop))
    return progress


def _start(
    program: Program, numbers: Numbers, directory: RunDirectory | None, recorder: Recorder
) -> tuple[steps.State, Progress]:
    """The replicated state and the progress: those last saved, or new ones."""
    saved = checkpoints.restore(directory.path / "checkpoints") if directory else None
    progress = Progress(**cluster.share(saved[1] if saved else {}))
    if directory:
        directory.clear_failure()
        directory.write_history(progress.history)  # Lines after the checkpoint will come again.
    if not progress.step:
        return devices.initializer(program)(devices.replicate(numbers)), progress
    _log.info("Resuming from step %s.", f"{progress.step:,}")
    shapes = jax.eval_shape(functools.partial(steps.initial_state, program), numbers)
    if saved:
        state = checkpoints.unflatten(shapes, saved[0])
        recorder.selected = {k: v for k, v in saved[0].items() if k.startswith("selected")}
    else:
        state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    return devices.replicate(cluster.share_arrays(state)), progress


def _means(tallies: dict[str, float]) -> Record:
    """An epoch's training metrics. Accuracy is agreement with the given label, right or wrong."""

    def mean(total: float, count: float) -> float | None:
        return total / count if count else None

    examples, corrupted = tallies["examples"], tallies["corrupted"]
    intact_correct = tallies["correct"] - tallies["corrupted_correct"]
    return {
        "train_loss": mean(tallies["loss"], examples),
        "train_accuracy": mean(tallies["correct"], examples),
        "train_accuracy_intact": mean(intact_correct, examples - corrupted),
        "train_accuracy_corrupted": mean(tallies["corrupted_correct"], corrupted),
        "clipped_fraction": mean(tallies["clipped"], examples),
    }


def _summarize(task: Task, progress: Progress) -> Record:
    last = progress.history[-1]
    kept = ("test_", "validation_", "threshold", "ema_", "tau")
    result = {k: v for k, v in last.items() if k.startswith(kept)}
    result |= {
        "steps": progress.step,
        "realized_noise_rate": float(task.corrupted.mean()),
        "train_seconds": progress.seconds,
    }
    return result | selection.select(progress.history, evaluation.METRIC_OF[task.config.objective])
