"""The tables that have a row for each training example."""

import math

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from robust_clip._src.errors import InputError
from robust_clip.data.labels import UNLABELLED, any_of_row
from robust_clip.experiment import label_names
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
        scores, suggested = job.method.suspects(state.method, task.train.labels.ravel())
        files[suspects.FILE] = _suspects(task, np.asarray(scores), np.asarray(suggested), None)
    return files


def _suspects(
    task: Task, scores: np.ndarray, suggested: np.ndarray, belief: np.ndarray | None
) -> str:
    """A line for each example; or if it has several labels, for each of those."""
    from robust_clip.audit.label_errors import is_suspect  # noqa: PLC0415 - SciPy is slow.

    train, names = task.train, label_names.values(task.dataset)
    lined = train.labels >= 0 if train.labels.ndim > 1 else np.ones(len(train), bool)

    def by_line(values: np.ndarray) -> np.ndarray:
        return values.reshape(lined.shape)[lined]

    # A judge has a guard of its own, and checks may show that a whole class is wrong.
    may_flag = True if task.judged else by_line(_of_learnt_class(task, scores, suggested))
    given, suggested, rows = by_line(train.labels), by_line(suggested), np.nonzero(lined)[0]
    labelled = given != UNLABELLED
    scores = np.where(labelled, by_line(scores), 0)  # A label that is not there cannot be wrong.
    belief = None if belief is None else by_line(belief)
    id_heading, ids = task.dataset.ids or ("", None)
    notes = np.where(labelled, "", "no label")
    if task.checks:  # As in `fit`, a row that has been decided is no suspect.
        truth = by_line(task.checks.of(train))
        decided = np.where(truth == given, "confirmed", "corrected")
        scores, notes = np.where(truth < 0, scores, 0), np.where(truth < 0, notes, decided)
    table = suspects.Suspects(
        row=train.rows[rows],
        given_label=names[given],
        suggested_label=names[suggested],
        score=scores,
        flagged=is_suspect(scores, suggested, given) & may_flag,
        id=None if ids is None else [ids[row] for row in train.rows[rows]],
        **label_names.parts(task.raw, train),
        note=notes.tolist(),
        belief=None if belief is None else np.where(labelled, belief, 0),
        clean_label=names[by_line(task.truth(train))] if task.knows_truth else None,
    )
    # A judge that finds no noise scores every row 0, and its belief still ranks them.
    keys = (-scores,) if belief is None else (belief, -scores)
    order = np.lexsort((*keys, ~labelled))
    return table.as_csv(order, id_heading)


def _of_learnt_class(task: Task, scores: np.ndarray, suggested: np.ndarray) -> np.ndarray:
    """For each label. A model disputes every label of a class that it has not learnt."""
    from robust_clip.audit.label_errors import unrecognised  # noqa: PLC0415

    def classes(labels: np.ndarray) -> np.ndarray:
        labels = labels.reshape(task.train.labels.shape).clip(0)
        judged_as = task.target.judged_as(jnp.asarray(labels))
        return np.ravel(labels if judged_as is None else np.asarray(judged_as))

    given, known = classes(task.train.labels), task.train.labels.ravel() >= 0
    # A score that was rounded to 1 must still count for a little.
    believed = np.where(known, np.maximum(1 - scores.ravel(), 1e-9), 0)
    return ~unrecognised(given, classes(suggested), believed, task.target.num_classes)[given]


def _history(task: Task, job: Job, state: TrainState) -> str:
    """examples.csv: what became of each example in training, in the data's order."""
    train, labelled = task.train, task.train.labels != UNLABELLED
    visits, margins, clipped = np.asarray(state.examples).T
    visits = np.where(visits > 0, visits, np.nan)
    columns: dict[str, ArrayLike] = {
        "row": train.rows,
        "given_label": label_names.of_rows(task.dataset, train, train.labels),
        "mean_margin": np.where(any_of_row(labelled), margins / visits, np.nan),
        "clipped_fraction": clipped / visits,
    }
    of_method = job.method.columns(state.method) if hasattr(job.method, "columns") else {}
    for name, values in of_method.items():
        by_label = np.reshape(values, labelled.shape)
        columns[name] = by_label.mean(1, where=labelled) if labelled.ndim > 1 else by_label
    if task.knows_truth:
        columns["clean_label"] = label_names.of_rows(task.dataset, train, task.truth(train))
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
    parts, rows = {"train": task.train, "validation": held}, list[tuple[int, str, str, str]]()
    for name, split in ((name, split) for name, split in parts.items() if split):
        true, given = (
            label_names.of_rows(task.dataset, split, labels)
            for labels in (task.truth(split), split.labels)
        )
        rows += zip(split.rows.tolist(), [name] * len(split), true, given, strict=True)
    text = exports.as_csv([("row", "split", "clean_label", "given_label"), *sorted(rows)])
    path = folder / "labels.csv"
    if path.exists() and path.read_bytes() != text.encode():
        raise InputError(f"{path} exists and holds something else. Move it, and export again.")
    storage.write(path, text, task.access)
