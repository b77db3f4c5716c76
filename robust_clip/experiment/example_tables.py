"""The tables that have a row for each training example."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from robust_clip._src.errors import InputError
from robust_clip.experiment.task import Task
from robust_clip.reports import exports
from robust_clip.runs import storage
from robust_clip.training.job import Job
from robust_clip.training.program import TrainState


def names(job: Job) -> list[str]:
    """The files that a run of this job ends with."""
    judges = job.data.targets is not None or hasattr(job.method, "suspects")
    wanted = {"examples.csv": job.example_history, "suspects.csv": judges}
    return [name for name, is_written in wanted.items() if is_written]


def of_run(task: Task, job: Job, state: TrainState) -> dict[str, str]:
    """Each of `names`, as CSV text."""
    method: Any = job.method
    train, classes, files = task.train, np.array(task.dataset.classes, object), {}
    first: dict[str, Any] = {"row": train.rows, "given_label": classes[train.labels]}
    last: dict[str, Any] = {"clean_label": classes[task.truth(train)]} if task.knows_truth else {}
    if task.dataset.ids:
        heading, ids = task.dataset.ids
        last[heading if heading not in first | last else f"your_{heading}"] = np.array(ids, object)[
            train.rows
        ]
    if job.example_history:
        visits, margins, clipped = np.asarray(state.examples).T
        visits = np.where(visits > 0, visits, np.nan)
        history = {"mean_margin": margins / visits, "clipped_fraction": clipped / visits}
        theirs = method.columns(state.method) if hasattr(method, "columns") else {}
        files["examples.csv"] = _as_csv(first | history | theirs | last, np.argsort(train.rows))
    if task.judged:
        found = task.judged.verdicts
        verdict = {"suggested_label": classes[found.suggested], "score": found.doubt}
        order = np.lexsort((found.belief, -found.doubt))
        files["suspects.csv"] = _as_csv(first | verdict | {"belief": found.belief} | last, order)
    elif hasattr(method, "suspects"):
        scores, suggested = map(np.asarray, method.suspects(state.method, train.labels))
        verdict = {"suggested_label": classes[suggested], "score": scores}
        files["suspects.csv"] = _as_csv(first | verdict | last, np.argsort(-scores, kind="stable"))
    return files


def export_labels(task: Task, folder: storage.Folder) -> None:
    """Writes labels.csv, which `--noisy_labels` reads back."""
    classes, parts = task.dataset.classes, {"train": task.train, "validation": task.validation}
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


def _as_csv(columns: Mapping[str, Any], order: np.ndarray) -> str:
    def cell(value: Any) -> Any:
        return (
            (float(f"{value:.7g}") if value == value else "") if isinstance(value, float) else value
        )

    cells = (map(cell, np.asarray(values)[order].tolist()) for values in columns.values())
    return exports.as_csv([list(columns), *zip(*cells, strict=True)])
