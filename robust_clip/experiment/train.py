"""One run: the loop, with a workdir attached if there is one, and the result that it ends with."""

import contextlib
import dataclasses
import json
import logging
import os

import jax

from robust_clip._src.errors import InputError, RunError
from robust_clip._src.notes import cautions, log_notes
from robust_clip._src.settings import as_text
from robust_clip.data.features import damage
from robust_clip.experiment import earlier_rules, example_tables, fine_tuning
from robust_clip.experiment.config import DEFAULTS, Config
from robust_clip.experiment.task import Task, as_begun, prepare
from robust_clip.experiment.trained import Run
from robust_clip.runs import checkpoints, ownership, storage, version3
from robust_clip.runs.recorder import CHECKPOINT_SECONDS, Recorder
from robust_clip.runs.run_directory import LOCATIONS, Record, RunDirectory
from robust_clip.training import best_epoch, cluster, evaluation, loop
from robust_clip.training.job import Job
from robust_clip.training.progress import Arrays, Progress, StepBar, flatten

_log = logging.getLogger(__name__)


def run(given: Config, workdir: str | None, checkpoint_seconds: float, export_labels: bool) -> Run:
    """The whole of the `train` command."""
    directory = (
        RunDirectory(storage.as_folder(workdir)) if workdir and cluster.is_writer() else None
    )
    stored = (directory and directory.description()) or {}
    # A stored run finishes under the encoding and the split that it began with.
    implied, begun = cluster.share([stored.get("implied"), as_begun(given, stored)])
    if implied:
        given = Config(**implied | dict(given))
        _log.info(version3.KEEPS_ITS_SPLIT)
    ready = prepare(given, begun=begun)
    log_notes([*ready.notes, _overview(ready)])
    finished = train(ready, workdir, checkpoint_seconds)
    if export_labels and finished.workdir:
        example_tables.export_labels(ready, finished.workdir)
    return finished


def train(
    task: Task,
    workdir: str | os.PathLike[str] | None,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    title: str = "train",
) -> Run:
    """Runs a task to its end, or on from its last checkpoint."""
    job, settings = task.job, task.settings.to_json()
    identity = [task.fingerprint, settings | dict.fromkeys(LOCATIONS)]
    if cluster.share(identity) != identity:
        raise InputError(f"Process {jax.process_index()} has other flags or data than process 0.")
    description = {
        "command": "train",
        "config": settings,
        "data": task.describe(),
        "networks": getattr(job.method, "networks", 1),
        "code": task.settings.code,
    }
    if workdir is None:
        job = _with_slow_parts_done(task, job)
        with StepBar(title, 0, job.plan.steps) as bar:
            return _finish(task, job, description, loop.train(job, bar), None)

    directory = (
        RunDirectory(storage.as_folder(workdir), task.access) if cluster.is_writer() else None
    )
    with contextlib.ExitStack() as stack:
        if directory:
            stack.enter_context(storage.locked(directory.path))
            description = earlier_rules.as_stored(description, directory.description())
            directory.claim(description, DEFAULTS)
        description = cluster.share(description)
        if result := cluster.share(directory and _sound_result(directory, job)):
            _log.info("%s is already finished.", workdir)
            history = cluster.share(directory and directory.history())
            return Run(description, result, history, task.settings.own_model, directory)
        if directory:
            ownership.check(directory.path, example_tables.names(job))
        try:
            saved, progress = _resume(directory)
            if progress.step < job.plan.steps:
                description = earlier_rules.go_on(description, settings, progress.step, directory)
            saved = earlier_rules.upgrade_arrays(saved, job.data.num_classes)
            job = _with_slow_parts_done(task, job)
            with (
                StepBar(title, progress.step, job.plan.steps) as bar,
                Recorder(directory, checkpoint_seconds, progress, bar) as recorder,
            ):
                trained = loop.train(job, recorder, (saved, progress))
        except Exception as error:
            if directory:
                with contextlib.suppress(RunError):
                    directory.fail(str(error))
            raise
        return _finish(task, job, description, trained, directory)


def _with_slow_parts_done(task: Task, job: Job) -> Job:
    """A run that is only checked, or is finished already, needs neither judge nor frozen layers."""
    if task.judged:
        found = task.judged.measures(None)
        _log.info(
            "The judge agrees with %.1f%% of the labels, and takes %.1f%% to be wrong.",
            *(100 * found["judge_agreement"], 100 * found["judge_noise_rate"]),
        )
        if not task.judged.finds_noise:  # Hard labels take less work, and round as usual.
            job = dataclasses.replace(job, data=dataclasses.replace(job.data, targets=None))
    return fine_tuning.with_frozen_done(job)


def _sound_result(directory: RunDirectory, job: Job) -> Record | None:
    """A finished run's result, unless some of its files must first be made again."""
    result = directory.result()
    if result and (damage := directory.damage(example_tables.names(job), read_checkpoint=True)):
        _log.warning(
            "Warning: %s had finished, but %s. That is made again.", directory.path, damage
        )
        return None
    return result


def _overview(task: Task) -> str:
    settings, classes = task.settings, task.dataset.classes
    shown = "model objective method loss clip tau optimizer learning_rate epochs"
    values = " ".join(
        f"{k}={as_text(settings[k])}" for k in shown.split() if settings[k] is not None
    )
    positive = f" ({classes[1]!r} is positive)" if len(classes) == 2 else ""
    relabelled = f", {task.corrupted.mean():.1%} of them relabelled" if task.knows_truth else ""
    return (
        f"{len(task.train):,} training examples{relabelled}; {len(task.test):,} test examples; "
        f"{len(classes)} classes{positive}.\n{values}, on {jax.device_count()} "
        f"{jax.default_backend().upper()} device(s)."
    )


def _resume(directory: RunDirectory | None) -> tuple[Arrays, Progress]:
    saved = checkpoints.restore(directory.path / "checkpoints") if directory else None
    progress = Progress(**cluster.share(saved[1] if saved else {}))
    if directory:
        directory.clear_failure()
        directory.write_history(progress.history)  # Lines after the checkpoint will come again.
    if progress.step:
        _log.info("Resuming from step %s.", f"{progress.step:,}")
    return saved[0] if saved else {}, progress


def _finish(
    task: Task, job: Job, description: Record, trained: loop.Trained, directory: RunDirectory | None
) -> Run:
    progress, tables = trained.progress, example_tables.of_run(task, job, trained.state)
    assert trained.test_predictions is not None  # A task always has a test split.
    of_an_epoch = ("epoch", "step", "learning_rate", "clipped_fraction")
    result = {
        name: value
        for name, value in progress.history[-1].items()
        if name not in of_an_epoch and not name.startswith("train_")
    }
    result |= {
        "steps": progress.step,
        "realized_noise_rate": float(task.corrupted.mean()) if task.knows_truth else None,
        "calibrated_to": "given labels" if "logit_scale" in result else None,
        "train_seconds": progress.seconds,
        **best_epoch.select(progress.history, job.objective.metric),
        **evaluation.by_class(trained.test_predictions, task.test.labels, task.dataset.classes),
    }
    result["warnings"] += earlier_rules.warnings(description)
    if task.judged:
        result |= task.judged.measures(task.truth(task.train) if task.knows_truth else None)
        result["warnings"] += task.judged.warnings()
    if damaged := sorted({*task.damaged, *progress.damaged}):
        result["damaged_pictures"] = damaged
        result["warnings"] += cautions(damage.warnings(damaged))
    for warning in result["warnings"] if cluster.is_writer() else ():
        _log.warning("Warning: %s", warning)
    earlier = cautions(task.notes)
    result["warnings"] = earlier + result["warnings"]
    if directory:
        if tables:
            ownership.write(directory.path, tables, directory.access)
        directory.finish(result)
    # The states of the optimiser and the method outweigh the model, and a sweep holds many runs.
    arrays = flatten(trained.state._replace(optimizer=(), method=())) | trained.selected
    result = json.loads(storage.versioned(result))
    return Run(
        description, result, progress.history, task.settings.own_model, directory, arrays, tables
    )
