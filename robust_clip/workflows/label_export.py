"""Exports the labels that a run is given, beside the true ones."""

import numpy as np

from robust_clip._errors import InputError
from robust_clip.runs import storage
from robust_clip.workflows import exports
from robust_clip.workflows.task import Task


def export(task: Task, folder: storage.Folder) -> None:
    """Writes labels.csv, which `--noisy_labels` reads back."""
    names, source = task.dataset.classes, task.dataset.train
    parts = {"train": task.train, "validation": task.validation}
    rows = sorted(
        (int(row), name, names[true], names[given])
        for name, split in parts.items()
        if split is not None
        for row, true, given in zip(
            split.rows,
            source.labels[np.searchsorted(source.rows, split.rows)],
            split.labels,
            strict=True,
        )
    )
    text = exports.as_csv([("row", "split", "clean_label", "given_label"), *rows])
    path = folder / "labels.csv"
    if path.exists() and path.read_bytes() != text.encode():
        raise InputError(f"{path} exists and holds something else. Move it, and export again.")
    storage.write(path, text)
