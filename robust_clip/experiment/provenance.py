"""What a run is made from: the files that it reads, and hashes that tell if they have changed."""

import hashlib
import json
import pathlib

import numpy as np

from robust_clip.data.dataset import Dataset
from robust_clip.experiment import judging
from robust_clip.experiment.checks import Checks
from robust_clip.experiment.loading import Loaded
from robust_clip.experiment.related_rows import Related
from robust_clip.experiment.settings import Settings
from robust_clip.experiment.user_code import Supplied
from robust_clip.runs.formats import Source


def _label_files(settings: Settings) -> list[str]:
    named = settings.noisy_labels, settings.noise if settings.noise_is_matrix else None
    return [name for name in named if name]


def other_files(asked: Settings) -> list[str]:
    """The files, beside the data, that a run learns from."""
    named = asked.judge, asked.init_from, asked.transition, asked.checked
    files = [name for name in named if name and not isinstance(name, Supplied)]
    # A workdir's config.json is as private as its data was.
    files += [f"{name}/config.json" for name in (asked.init_from, asked.checked) if name in files]
    return files + _label_files(asked)


def source(asked: Settings, loaded: Loaded, checks: Checks | None) -> Source:
    parts = _as_bytes(loaded.dataset.noisy_labels, _rounded(loaded.dataset.soft_labels))
    parts += [pathlib.Path(name).expanduser().read_bytes() for name in _label_files(asked)]
    parts += _as_bytes(checks.truth, checks.dropped) if checks else []
    labels = hashlib.sha256(b"".join(parts)).hexdigest() if parts else ""
    return Source(examples=loaded.contents, noisy_labels=labels)


def _as_bytes(*arrays: np.ndarray | None) -> list[bytes]:
    return [array.tobytes() for array in arrays if array is not None]


def _rounded(shares: np.ndarray | None) -> np.ndarray | None:
    """The last digits of a consensus may differ from one processor to another."""
    return None if shares is None else shares.round(4)


def fingerprint(
    settings: Settings,
    loaded: Loaded,
    labels: np.ndarray,
    related: Related | None,
    judged: judging.Judging | None,
    unlabelled_rows: np.ndarray,
    checks: Checks | None,
) -> str:
    """The drawn labels count too, in case they came from a file that has changed."""
    digest = hashlib.sha256(loaded.contents.encode() + labels.tobytes())
    for part in _as_bytes(_rounded(loaded.dataset.soft_labels), loaded.dataset.weights):
        digest.update(part)
    if len(unlabelled_rows):  # The hash of the contents covers only the rows that have a label.
        rows = loaded.dataset.train.take(slice(0)).with_unlabelled(unlabelled_rows)
        digest.update(Dataset(rows, None, ()).fingerprint().encode())
    if loaded.warm_start:
        digest.update(loaded.warm_start.checksum)
    if settings.transition and (matrix := pathlib.Path(settings.transition).expanduser()).is_file():
        digest.update(matrix.read_bytes())
    if related:  # They decide the splits.
        digest.update(related.codes.tobytes())
    if checks:
        digest.update(checks.truth.tobytes() + checks.dropped.tobytes())
    if judged:
        digest.update(json.dumps(judged.source.identity, sort_keys=True).encode())
    return digest.hexdigest()
