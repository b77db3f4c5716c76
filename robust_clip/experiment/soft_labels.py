"""Decides whether a run learns from the soft labels that its data has, or from the hard ones."""

import numpy as np

from robust_clip._src.errors import Incompatible
from robust_clip._src.notes import Note
from robust_clip.data.dataset import Dataset, Split
from robust_clip.experiment import assembly
from robust_clip.experiment.settings import Settings
from robust_clip.methods._protocol import gives_margins
from robust_clip.targets import Target


def of_run(
    settings: Settings, dataset: Dataset, target: Target, train: Split, notes: list[Note]
) -> np.ndarray | None:
    """The shares of each row of `train`, or None if the run learns from its hard labels."""
    if dataset.soft_labels is None:
        return None
    redrawn = {name: settings.values[name] for name in ("noise_rate", "pi", "noisy_labels")}
    if flags := [
        name for name, on in (redrawn | {"noise": settings.noise_is_matrix}).items() if on
    ]:
        raise Incompatible(
            f"--{flags[0]} replaces hard labels, and this data has soft labels or votes. Give it "
            "one class for each row, or leave the flag out."
        )
    if settings.judge or settings.checked:
        notes.append("The judge sees each row's likeliest class, and gives soft labels of its own.")
        return None
    if not are_taken(settings, dataset, target, notes):
        return None
    notes.append("The run learns from the soft labels, and is scored on the likeliest classes.")
    return dataset.soft_labels[train.rows]


def are_taken(settings: Settings, dataset: Dataset, target: Target, notes: list[Note]) -> bool:
    """Whether this objective and method can learn from soft labels. If not, `notes` is told."""
    if not target.takes_soft_labels:
        unable = f"--objective={settings.objective}"
    elif not gives_margins(assembly.method_of(settings, dataset)):
        unable = f"--method={settings.method}"
    else:
        return True
    notes.append(f"{unable} takes no soft labels, so it learns from each row's likeliest class.")
    return False
