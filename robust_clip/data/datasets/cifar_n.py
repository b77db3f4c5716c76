"""CIFAR-10N and CIFAR-100N: labels by crowd workers (Wei et al., 2022; CC BY-NC 4.0).

CIFAR-10_human.pt or CIFAR-100_human.pt is downloaded unless it is in --data_dir. It must hold the
set's clean labels in order, and the published share of wrong ones.
"""

import dataclasses
import hashlib
import io
import pathlib
import pickle
import zipfile
from typing import NamedTuple

import numpy as np

from robust_clip._src.errors import InputError
from robust_clip.data.dataset import Dataset
from robust_clip.data.datasets import Request, canonical
from robust_clip.data.datasets.download import Remote, download

_SITE = "https://raw.githubusercontent.com/UCSC-REAL/cifar-10-100n/main/data/"
REMOTES = {
    "cifar10": Remote(f"{_SITE}CIFAR-10_human.pt"),
    "cifar100": Remote(f"{_SITE}CIFAR-100_human.pt"),
}
_CHECKED_ROWS = 20_000
_NUMPY = {"_reconstruct": np.empty(0).__reduce__()[0], "ndarray": np.ndarray, "dtype": np.dtype}


class Labels(NamedTuple):
    """A set's key in the file, its published error rate, and any known SHA-256 of its start."""

    key: str
    wrong: float
    digest: str = ""


SETS = {
    "cifar10": {
        "worst": Labels("worse_label", 0.4021, "f3a52f2838fdb47c"),
        "aggregate": Labels("aggre_label", 0.0903, "a5b775bd2f653968"),
        "annotator1": Labels("random_label1", 0.1723, "cba601705d9e3a7b"),
        "annotator2": Labels("random_label2", 0.1812, "fc08095dc28e5fb8"),
        "annotator3": Labels("random_label3", 0.1764, "53987ee1b50f014e"),
    },
    "cifar100": {"noisy": Labels("noisy_label", 0.4020)},
}


def load(request: Request) -> Dataset:
    """Unless --label names some human labels, it is the CIFAR set as it was first published."""
    if request.label is None or request.label == "label":
        return canonical.load(request)
    request.refuse_clean_label()
    return read(request.label, request.data_dir, request.source)


def read(label: str, data_dir: str | None, name: str = "cifar10") -> Dataset:
    """A CIFAR set with one set of human labels to train on, and its own to score against."""
    sets, remote = SETS[name], REMOTES[name]
    if label not in sets:
        raise InputError(f"--label={label}: {name} has the human labels {', '.join(sets)}.")
    root = canonical.folder_for(name, [remote], data_dir)
    places = root / remote.name, root / name / remote.name
    path = next((place for place in places if place.is_file()), places[1])
    if not path.exists():
        download([remote], path.parent)
    dataset, expected = canonical.read_canonical(name, data_dir), sets[label]
    try:
        stored = _unpickle(path)
        given, truth = np.asarray(stored[expected.key], np.uint8), dataset.train.labels
        digest = hashlib.sha256(given[:_CHECKED_ROWS].tobytes()).hexdigest()
        if not (
            np.array_equal(stored["clean_label"], truth)
            and digest.startswith(expected.digest)
            and abs(np.mean(given != truth) - expected.wrong) < 1e-3
        ):
            raise ValueError("its labels are not the published ones")
    except Exception as error:  # A damaged pickle surfaces as many types.
        raise InputError(
            f"{path} cannot be read ({error}). Delete it to download it again."
        ) from error
    return dataclasses.replace(dataset, noisy_labels=given.astype(np.int32))


class _ArraysOnly(pickle.Unpickler):
    """Refuses every name but those that build an array, so that the file can run no code."""

    def find_class(self, module: str, name: str) -> object:
        if (module, name) == ("_codecs", "encode"):
            return str.encode
        if module.partition(".")[0] == "numpy" and name in _NUMPY:
            return _NUMPY[name]
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


def _unpickle(path: pathlib.Path) -> dict[str, np.ndarray]:
    """What torch.save wrote: a zip with one pickle, or before 1.6 three short ones and then it."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            (member,) = (name for name in archive.namelist() if name.endswith("data.pkl"))
            return _ArraysOnly(io.BytesIO(archive.read(member))).load()
    with path.open("rb") as file:
        return [_ArraysOnly(file).load() for _ in range(4)][-1]
