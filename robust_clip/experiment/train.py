"""One run: the loop, with a workdir attached if there is one, and the result that it ends with."""

import contextlib
import hashlib
import json
import logging
import os
from collections.abc import Iterator

import jax
import numpy as np

from robust_clip._src.errors import InputError, RunError
from robust_clip._src.fields import as_text
from robust_clip._src.notes import Caution, cautions, log_notes
from robust_clip.data.labels import UNLABELLED, any_of_row
from robust_clip.data.pictures import damage
from robust_clip.experiment import example_tables, fine_tuning, teaching
from robust_clip.experiment.loading import as_begun
from robust_clip.experiment.settings import Settings
from robust_clip.experiment.task import Task, prepare
from robust_clip.experiment.trained import Run
from robust_clip.runs import formats, ownership, storage
from robust_clip.runs.formats import Result, TrainDescription
from robust_clip.runs.locks import LEASE_SECONDS
from robust_clip.runs.recorder import CHECKPOINT_SECONDS, Recorder, Spacing
from robust_clip.runs.run_directory import RunDirectory, identity
from robust_clip.training import cluster, loop
from robust_clip.training.job import Job
from robust_clip.training.loop import Progress, StepBar
from robust_clip.training.named_arrays import Arrays, flatten

_UNCHECKED_TEST = (
    "The test labels are as they were given, with the mistakes that the checks teach the model to "
    "avoid. So a better model may score lower. To measure it, give true labels as --test_data."
)
# Processes compare an encoder's vectors on this many rows, and allow them to differ by this share
# of their length. A TPU rounds the inputs of its products to bfloat16, which is by up to 0.4%.
_ROWS_COMPARED, _ROUNDING = 16, 0.05
_log = logging.getLogger(__name__)


def run(
    asked: Settings, workdir: str | None, checkpoint_seconds: float, export_labels: bool
) -> Run:
    """The whole of the `train` command."""
    directory = writers_directory(workdir)
    stored = cluster.share(directory.existing("train") if directory else None)
    if stored:  # It finishes under the featuriser and the split that it began with.
        asked = asked.over(stored["implied"])
    task = prepare(asked, begun=as_begun(asked, stored) if stored else None)
    log_notes([*task.notes, _overview(task)])
    finished = train(task, workdir, checkpoint_seconds)
    if export_labels and finished.workdir:
        example_tables.export_labels(task, finished.workdir)
    return finished


def train(
    task: Task,
    workdir: str | os.PathLike[str] | None,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    title: str = "train",
    lease_seconds: float = LEASE_SECONDS,
) -> Run:
    """Runs a task to its end, or on from its last checkpoint."""
    job = task.job
    description = _description(task, job)
    if jax.process_count() > 1:
        _check_processes_agree(task)
    if workdir is None:
        task, job = _with_slow_parts_done(task, job, None)
        with StepBar(title, 0, job.plan.steps) as bar:
            return _finish(task, job, description, loop.train(job, bar), None)

    tables = example_tables.names(task, job)
    with contextlib.ExitStack() as stack:
        if directory := writers_directory(workdir):
            directory = directory.for_data(task.access)
            directory = stack.enter_context(directory.locked(lease_seconds=lease_seconds))
            directory.claim(description)
            directory.check_code(description["code"])
        if result := cluster.share(_sound_result(directory, tables) if directory else None):
            _log.info("%s is already finished.", workdir)
            history = cluster.share(directory.history() if directory else [])
            description = _as_stored(description, directory)
            return Run(description, result, history, task.settings.user_model, directory)
        if directory:
            ownership.check(directory.path, tables)
        with _failure_recorded(directory):
            saved, progress = _resume(directory, job)
            task, job = _with_slow_parts_done(task, job, directory)
            with (
                StepBar(title, progress.step, job.plan.steps) as bar,
                Recorder(directory, Spacing(checkpoint_seconds), progress, bar) as recorder,
            ):
                trained = loop.train(job, recorder, (saved, progress))
        return _finish(task, job, _as_stored(description, directory), trained, directory)


def _check_processes_agree(task: Task) -> None:
    """Hosts that share no cache each run any encoder, so its vectors need only be close."""
    data, sample = task.fingerprint, np.zeros(0)
    if task.dataset.featuriser.runs_encoder:
        splits = filter(None, (task.train, task.validation, task.test))
        labelled = b"".join(split.rows.tobytes() + split.labels.tobytes() for split in splits)
        data = hashlib.sha256(labelled).hexdigest()
        sample = np.nan_to_num(task.train.spread(_ROWS_COMPARED).features(slice(None)))
    ours = identity(task.settings.to_json(), data) + str(sample.shape)
    is_same = cluster.share(ours) == ours
    first = np.array(cluster.share(sample.tolist()))
    if not is_same or np.linalg.norm(sample - first) > _ROUNDING * np.linalg.norm(first):
        raise InputError(f"Process {jax.process_index()} has other flags or data than process 0.")


def writers_directory(workdir: str | os.PathLike[str] | None) -> RunDirectory | None:
    """The workdir, on the one process that touches it. The others learn of it by `share`."""
    if not workdir or not cluster.is_writer():
        return None
    return RunDirectory(storage.as_folder(workdir))


def _description(task: Task, job: Job) -> TrainDescription:
    return TrainDescription(
        command="train",
        config=task.settings.to_json(),
        data=task.describe(),
        networks=getattr(job.method, "networks", 1),
        code=task.settings.code,
        implied={},
        successors={},
        remarks=[],
        warnings=[],
    )


def _as_stored(description: TrainDescription, directory: RunDirectory | None) -> TrainDescription:
    """The description, with the settings that the workdir's run really had, and its warnings."""
    if directory and (stored := directory.existing("train")):
        kept = {flag: stored["config"][flag] for flag in stored["successors"]}
        config = description["config"] | kept
        description = {**description, "config": config, "warnings": stored["warnings"]}
    return cluster.share(description)


@contextlib.contextmanager
def _failure_recorded(directory: RunDirectory | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if directory:
            with contextlib.suppress(RunError):  # The failure may be that nothing can be written.
                directory.fail(str(error))
        raise


def _with_slow_parts_done(task: Task, job: Job, directory: RunDirectory | None) -> tuple[Task, Job]:
    """A run that is only planned, or is finished already, needs neither judge nor frozen layers."""
    task, job = teaching.with_targets(task, job, directory)
    return task, fine_tuning.with_frozen_done(job)


def _sound_result(directory: RunDirectory, tables: list[str]) -> Result | None:
    """A finished run's result, unless some of its files must first be made again."""
    result = directory.result()
    if result is None:
        return None
    if lost := directory.damage(result["steps"], tables, read_checkpoint=True):
        _log.warning("Warning: %s had finished, but %s. That is made again.", directory.path, lost)
        return None
    return result


def _overview(task: Task) -> str:
    settings, classes = task.settings.values, task.dataset.classes
    shown = "target model objective method loss clip tau optimizer learning_rate epochs"
    values = " ".join(
        f"{k}={as_text(settings[k])}" for k in shown.split() if settings[k] is not None
    )
    positive = f" ({classes[1]!r} is positive)" if len(classes) == 2 else ""
    names = {
        "tags": f"; {len(classes)} tags",
        "tokens": f"; {len(classes)} classes",
        "preference": "",
    }.get(settings["target"], f"; {len(classes)} classes{positive}")
    which = "them" if task.train.labels.ndim == 1 else "their labels"
    relabelled = f", {task.noise_rate:.1%} of {which} relabelled" if task.knows_truth else ""
    labelled = int(any_of_row(task.train.labels != UNLABELLED).sum())
    others = (
        f", and {len(task.train) - labelled:,} with no label" if task.settings.unlabelled else ""
    )
    return (
        f"{labelled:,} training examples{relabelled}{others}; {len(task.test):,} test examples"
        f"{names}.\n{values}, on {jax.device_count()} "
        f"{jax.default_backend().upper()} device(s)."
    )


def _resume(directory: RunDirectory | None, job: Job) -> tuple[Arrays, Progress]:
    """Where to go on from. Only the writer has the arrays, and the loop hands them out."""
    saved = directory.checkpoint(job.target.num_classes) if directory else None
    progress = Progress(**cluster.share(saved.progress if saved else {}))
    if directory:
        directory.clear_failure()
        directory.write_history(progress.history)  # Lines after the checkpoint will come again.
        stored = directory.existing("train")
        if stored and stored["successors"] and progress.step < job.plan.steps:
            directory.go_on(stored, progress.step)
    if progress.step:
        _log.info("Resuming from step %s.", f"{progress.step:,}")
    return saved.arrays if saved else {}, progress


def _finish(
    task: Task,
    job: Job,
    description: TrainDescription,
    trained: loop.Trained,
    directory: RunDirectory | None,
) -> Run:
    result, tables = _result(task, job, trained), example_tables.of_run(task, job, trained.state)
    found = result["warnings"] + description["warnings"]
    if cluster.is_writer():
        log_notes(map(Caution, found))
    result["warnings"] = cautions(task.notes) + found  # The task's own were shown at the start.
    if directory:
        if tables:
            directory.write_owned(tables)
        directory.finish(result)
        if (directory.path / formats.PARTS).exists():
            storage.remove_folder(directory.path / formats.PARTS)
    result = json.loads(formats.versioned(result))  # As it would be read from a workdir.
    # The states of the optimiser and the method outweigh the model, and a sweep holds many runs.
    arrays = flatten(trained.state._replace(optimizer=(), method=())) | trained.selected
    history = trained.progress.history
    return Run(description, result, history, task.settings.user_model, directory, arrays, tables)


def _result(task: Task, job: Job, trained: loop.Trained) -> Result:
    """The last epoch's evaluations, and what is measured only once."""
    progress = trained.progress
    assert trained.test_predictions is not None  # A task always has a test split.
    by_class = job.target.by_class(trained.test_predictions, task.test.labels, task.dataset.classes)
    of_an_epoch = ("epoch", "step", "learning_rate", "clipped_fraction")
    result: Result = {
        name: value
        for name, value in progress.history[-1].items()
        if name not in of_an_epoch and not name.startswith("train_")
    }
    result |= {
        "steps": progress.step,
        "realized_noise_rate": task.noise_rate,
        "calibrated_to": task.calibrated_to if "logit_scale" in result else None,
        "train_seconds": progress.seconds,
        **loop.best_epoch_metrics(progress.history, job.target.metric),
        "test_recall": by_class.recall,
        "warnings": by_class.warnings,
    }
    if task.judged:
        result |= task.judged.measures(task.truth(task.train) if task.knows_truth else None)
        result["warnings"] += task.judged.warnings()
    if task.checks:
        result["checked_examples"] = int(task.checks.covers(task.train).sum())
        result["calibration_examples"] = len(job.data.calibration or ())
        if not task.dataset.test and not task.knows_truth:
            result["warnings"].append(_UNCHECKED_TEST)
    if damaged := sorted({*task.damaged, *progress.damaged}):
        result["damaged_pictures"] = damaged
        result["warnings"] += cautions(damage.warnings(damaged))
    return result
