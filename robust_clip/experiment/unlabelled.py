"""Rows with no label: whether a run learns from them, and from which."""

import numpy as np

from robust_clip._src.notes import Note
from robust_clip.data.dataset import Dataset, Split
from robust_clip.experiment import assembly
from robust_clip.experiment.checks import Checks
from robust_clip.experiment.loading import Loaded
from robust_clip.experiment.related_rows import AUTOMATIC, ROW_BY_ROW
from robust_clip.experiment.settings import Settings
from robust_clip.methods._protocol import takes_unlabelled


def can_teach(settings: Settings, dataset: Dataset) -> bool:
    """Whether something in this run gives a row with no label a class to learn."""
    is_judged = bool(settings.judge or settings.checked)
    return is_judged or takes_unlabelled(assembly.method_of(settings, dataset))


def choose(
    asked: Settings,
    settings: Settings,
    loaded: Loaded,
    held: list[Split],
    checks: Checks | None,
    notes: list[Note],
) -> tuple[Settings, np.ndarray]:
    """Settles --unlabelled, and gives the rows with no label that the run learns from.

    Args:
      asked: What the user gave.
      settings: The same, resolved.
      loaded: The data.
      held: The parts of its training split that test or validate.
      checks: A row to which they give a class is learnt from, whatever --unlabelled says.
      notes: Is told what becomes of the rows with no label.
    """
    rows, values = loaded.unlabelled(settings.first_rows), settings.values
    if settings.target:  # Their readers have named the ties and the rows with no label.
        return settings.with_values(values | {"unlabelled": None}), rows[:0]
    rows = rows[~checks.dropped[rows]] if checks else rows
    unknown = rows[checks.truth[rows] < 0] if checks else rows
    if len(unknown) and (why := _reason_not_to(asked, settings, loaded.dataset)):
        notes.append(f"Rows left out of training for having no label: {len(unknown):,}. {why}")
        rows = np.setdiff1d(rows, unknown)
    if len(rows) and held and asked.reading.group != ROW_BY_ROW:
        related = loaded.related(settings.first_rows, with_unlabelled=True)
        scored = np.concatenate([split.rows for split in held])
        if related and (leaks := np.isin(related.codes[rows], related.codes[scored])).any():
            notes.append(
                "Rows with no label that are left out, since they are related to a test or "
                f"validation row: {leaks.sum():,}."
            )
            rows = rows[~leaks]
            values["group"] = AUTOMATIC if values["group"] == ROW_BY_ROW else values["group"]
    if len(rows):
        notes.append(
            f"Rows with no label that are learnt from: {len(rows):,}. --nounlabelled leaves them "
            "out."
        )
    return settings.with_values(values | {"unlabelled": True if len(rows) else None}), rows


def _reason_not_to(asked: Settings, settings: Settings, dataset: Dataset) -> str | None:
    if asked.unlabelled is False:
        return "That is what --nounlabelled does."
    if not can_teach(settings, dataset):
        return "--method=consistent, --judge and --checked learn from such rows."
    return None
