"""Gives a job the targets of its judge, once the run is known to need them."""

import dataclasses
import logging

import numpy as np

from robust_clip._src.randomness import stream
from robust_clip.data.labels import any_of_row
from robust_clip.experiment import folds, judging
from robust_clip.experiment.task import Task
from robust_clip.runs.run_directory import RunDirectory
from robust_clip.training.job import Job, most_held_out

# Rows are put into this many strata of equal size, by how far the judge believes their label.
_STRATA = 4
# Calibration takes at most this share of the checks, and needs this many rows in each stratum.
_MOST_CHECKS, _LEAST_ROWS = 0.25, 5
_log = logging.getLogger(__name__)


def with_targets(task: Task, job: Job, directory: RunDirectory | None) -> tuple[Task, Job]:
    """Does the slow work. A run that is only planned, or is finished already, needs none of it."""
    if not (judged := task.judged):
        return task, job
    if task.checks:
        job = _with_data(job, train=task.checks.mended(task.train))
    if judged.source is judging.FOLDS:
        logits = folds.logits(job, task.groups, directory)
        judged = dataclasses.replace(judged, source=judged.source._replace(read=lambda: logits))
        task = dataclasses.replace(task, judged=judged)
    found = judged.measures(None)
    _log.info(
        "The judge agrees with %.1f%% of the labels, and takes %.1f%% to be wrong.",
        *(100 * found["judge_agreement"], 100 * found["judge_noise_rate"]),
    )
    if task.takes_soft_labels:  # Hard labels take less work, and round as usual.
        job = _with_data(job, soft_labels=None if judged.keeps_labels else judged)
    else:
        job = _with_data(job, train=task.train.relabel(judged.verdicts.suggested))
    if not task.checks:
        return task, job
    if task.knows_truth:
        truth = task.truth(task.train)
        job = _with_data(job, corrupted=(job.data.train.labels != truth) & (truth >= 0))
    return _with_calibration(task, job, judged) if task.settings.calibrate else (task, job)


def _with_data(job: Job, **changes: object) -> Job:
    return dataclasses.replace(job, data=dataclasses.replace(job.data, **changes))  # type: ignore[arg-type]


def _with_calibration(task: Task, job: Job, judged: judging.Judging) -> tuple[Task, Job]:
    """Calibrates to true labels, if some checked rows can stand for all the rows."""
    assert task.checks
    fair, settings = _fair_sample(task, judged), task.settings
    to_truth = dataclasses.replace(task, calibrated_to="true labels")
    if fair.size and settings.validation_fraction:  # That split is of checked rows like these.
        return to_truth, job
    if fair.size:
        # The model would know a row from the others of its group.
        held = np.flatnonzero(np.isin(task.groups, task.groups[fair]))
        related = (
            f", nor are {len(held) - len(fair):,} related ones" if len(held) > len(fair) else ""
        )
        _log.info(
            f"{len(fair):,} checked rows calibrate the probabilities. They are not trained on"
            f"{related}. --nocalibrate trains on them too."
        )
        return to_truth, _with_data(
            job, held_out=tuple(held.tolist()), calibrating=tuple(fair.tolist())
        )

    # Soft labels already make a softmax about right. A clip or a method leaves it too sure.
    is_wanted = settings.distorts_probabilities or "calibrate" in settings.given
    is_on = is_wanted and bool(task.held_out or task.dataset.validation)
    _log.info(
        f"Calibrating to true labels takes {_STRATA * _LEAST_ROWS} random checked rows, which must "
        "be at most a quarter of the checks and 5% of the rows. This run cannot spare those, so "
        + ("it is calibrated to given labels." if is_on else "it is not calibrated.")
    )
    if not is_on:
        return task, _with_data(job, calibrate=False, held_out=())
    labels, held = job.data.train.labels.copy(), np.array(task.held_out, int)
    labels[held] = task.checks.mended(task.train).labels[held]
    return task, _with_data(job, train=task.train.relabel(labels))


def _fair_sample(task: Task, judged: judging.Judging) -> np.ndarray:
    """Checked places in the training split, as many from each stratum; or none.

    Suspects are harder than other rows, and would make the model seem less reliable than it is.
    """
    assert task.checks
    random, is_checked = stream(task.settings.seed, "calibration"), task.checks.covers(task.train)
    labelled, belief = task.train.labels >= 0, judged.verdicts.belief
    if belief.ndim > 1:
        belief = belief.mean(1, where=labelled)
        # A row that is checked only in part has labels that may be wrong.
        is_checked &= ~any_of_row(labelled & (task.checks.of(task.train) < 0))
    places = random.permutation(np.flatnonzero(any_of_row(labelled)))
    places = places[np.argsort(belief[places], kind="stable")]
    if not is_checked.any():
        return places[:0]
    strata = [part[is_checked[part]] for part in np.array_split(places, _STRATA)]
    _, group, sizes = np.unique(task.groups, return_inverse=True, return_counts=True)
    room = most_held_out(len(places)) / sizes[group][is_checked].mean()
    most = int(min(room, _MOST_CHECKS * is_checked.sum()))
    each = min(most // _STRATA, *(len(part) // 2 for part in strata))
    if each < _LEAST_ROWS or judged.distrusts_checks:
        return places[:0]
    return np.sort(np.concatenate([random.permutation(part)[:each] for part in strata]))
