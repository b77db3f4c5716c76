"""The tables that have a row for each training example."""

import math

import numpy as np
from numpy.typing import ArrayLike

from robust_clip._src.errors import InputError
from robust_clip.data.labels import UNLABELLED, names_or_blank
from robust_clip.experiment.task import Task
from robust_clip.reports import exports, suspects
from robust_clip.runs import storage
from robust_clip.training.job import Job
from robust_clip.training.step import TrainState


def names(task: Task, job: Job) -> list[str]:
    """The files that a run ends with."""
    judges = task.judged is not None or hasattr(job.method, "suspects")
    wanted = {"examples.csv": job.example_history, suspects.FILE: judges}
    return [name for name, is_written in wanted.items() if is_written]


def of_run(task: Task, job: Job, state: TrainState) -> dict[str, str]:
    """Each of `names`, as CSV text."""
    files = {"examples.csv": _history(task, job, state)} if job.example_history else {}
    if task.judged:
        found = task.judged.verdicts
        files[suspects.FILE] = _suspects(task, found.doubt, found.suggested, found.belief)
    elif hasattr(job.method, "suspects"):
        scores, suggested = job.method.suspects(state.method, task.train.labels)
        files[suspects.FILE] = _suspects(task, np.asarray(scores), np.asarray(suggested), None)
    return files


def _suspects(
    task: Task, scores: np.ndarray, suggested: np.ndarray, belief: np.ndarray | None
) -> str:
    train, classes = task.train, names_or_blank(task.dataset.classes)
    labelled = train.labels != UNLABELLED
    scores = np.where(labelled, scores, 0)  # A label that is not there cannot be wrong.
    id_heading, ids = task.dataset.ids or ("", None)
    notes = np.where(labelled, "", "no label")
    if task.checks:  # As in `fit`, a row that has been decided is no suspect.
        truth = task.checks.of(train)
        decided = np.where(truth == train.labels, "confirmed", "corrected")
        scores, notes = np.where(truth < 0, scores, 0), np.where(truth < 0, notes, decided)
    table = suspects.Suspects(
        row=train.rows,
        given_label=classes[train.labels],
        suggested_label=classes[suggested],
        score=scores,
        flagged=(scores > 1 / 2) & (suggested != train.labels),
        id=None if ids is None else [ids[row] for row in train.rows],
        note=notes.tolist(),
        belief=None if belief is None else np.where(labelled, belief, 0),
        clean_label=classes[task.truth(train)] if task.knows_truth else None,
    )
    # A judge that finds no noise scores every row 0, and its belief still ranks them.
    keys = (-scores,) if belief is None else (belief, -scores)
    order = np.lexsort((*keys, ~labelled))
    return table.as_csv(order, id_heading)


def _history(task: Task, job: Job, state: TrainState) -> str:
    """examples.csv: what became of each example in training, in the data's order."""
    train, classes = task.train, names_or_blank(task.dataset.classes)
    visits, margins, clipped = np.asarray(state.examples).T
    visits = np.where(visits > 0, visits, np.nan)
    columns: dict[str, ArrayLike] = {
        "row": train.rows,
        "given_label": classes[train.labels],
        "mean_margin": np.where(train.labels == UNLABELLED, np.nan, margins / visits),
        "clipped_fraction": clipped / visits,
    }
    if hasattr(job.method, "columns"):
        columns |= job.method.columns(state.method)
    if task.knows_truth:
        columns["clean_label"] = classes[task.truth(train)]
    if task.dataset.ids:
        heading, ids = task.dataset.ids
        heading = f"your_{heading}" if heading in columns else heading
        columns[heading] = np.array(ids, object)[train.rows]
    order = np.argsort(train.rows)
    cells = (map(_cell, np.asarray(values)[order].tolist()) for values in columns.values())
    return exports.as_csv([list(columns), *zip(*cells, strict=True)])


def _cell(value: object) -> object:
    """A float has the seven digits that training computes, and NaN is a blank."""
    if not isinstance(value, float):
        return value
    return "" if math.isnan(value) else float(f"{value:.7g}")


def export_labels(task: Task, folder: storage.Folder) -> None:
    """Writes labels.csv, which `--noisy_labels` reads back."""
    # A validation split that came with the data has no rows of the training file.
    held = None if task.dataset.validation else task.validation
    classes = names_or_blank(task.dataset.classes)
    parts = {"train": task.train, "validation": held}
    rows = sorted(
        (int(row), name, classes[true], classes[given])
        for name, split in parts.items()
        if split is not None
        for row, true, given in zip(split.rows, task.truth(split), split.labels, strict=True)
    )
    text = exports.as_csv([("row", "split", "clean_label", "given_label"), *rows])
    path = folder / "labels.csv"
    if path.exists() and path.read_bytes() != text.encode():
        raise InputError(f"{path} exists and holds something else. Move it, and export again.")
    storage.write(path, text, task.access)
