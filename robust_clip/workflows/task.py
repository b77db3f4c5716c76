"""Turns settings into what a run learns from: splits, noisy labels and scaling."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np

from robust_clip._errors import InputError
from robust_clip._random import stream
from robust_clip.data import splits
from robust_clip.data.dataset import Dataset, Split
from robust_clip.features.pipeline import load
from robust_clip.features.scaling import Scaling
from robust_clip.workflows import corruption, recipes
from robust_clip.workflows.config import Config

Loader = Callable[[str, str | None, str | None, str | None], tuple[Dataset, str]]


@dataclasses.dataclass(frozen=True)
class Task:
    """A resolved configuration and its data. Training and validation labels are the noisy ones."""

    config: Config
    dataset: Dataset
    fingerprint: str
    train: Split
    corrupted: np.ndarray
    validation: Split | None
    test: Split
    notes: tuple[str, ...]
    known_scaling: Scaling | None = None

    @functools.cached_property
    def scaling(self) -> Scaling:
        return self.known_scaling or Scaling.fit(self.train)

    def describe(self) -> dict[str, Any]:
        """What config.json records of the data: enough to resume on it, or to predict."""
        return self.dataset.describe() | {
            "fingerprint": self.fingerprint,
            "train_examples": len(self.train),
            "validation_examples": len(self.validation or ()),
            "test_examples": len(self.test),
            "notes": list(self.notes),
            "scaling": self.scaling.to_json(),
        }


def read(
    source: str, data_dir: str | None, label: str | None, clean_label: str | None
) -> tuple[Dataset, str]:
    dataset = load(source, data_dir, label, clean_label)
    return dataset, dataset.fingerprint()


def prepare(given: Config, loader: Loader = read) -> Task:
    """Reads the data and makes every check that can be made before training."""
    dataset, fingerprint = loader(given.dataset, given.data_dir, given.label, given.clean_label)
    if given.positive:
        dataset = splits.make_binary(dataset, given.positive, given.negative or ())
    config = recipes.resolve(given, dataset)
    notes = [*dataset.notes, *recipes.ignored(given, config)]

    clean, test = dataset.train, dataset.test
    if test is None:
        kept, held = splits.hold_out(clean.labels, 0.2, stream(config.seed, "test"))
        clean, test = clean.take(kept), clean.take(held)
        notes.append(
            f"The data has no test split, so a stratified fifth ({len(test):,} of "
            f"{len(dataset.train):,} examples, chosen by --seed) is held out for testing."
        )
    if config.test_size:
        test = splits.balanced_sample(test, config.test_size, stream(config.seed, "test sample"))
    clean, labels = corruption.corrupt(config, dataset, clean, notes)
    train, corrupted, validation = clean.relabel(labels), labels != clean.labels, None
    if config.validation_fraction:
        random = stream(config.seed, "validation")
        kept, held = splits.hold_out(labels, config.validation_fraction, random)
        train, corrupted, validation = train.take(kept), corrupted[kept], train.take(held)
    if train.labels.min() == train.labels.max():
        only = dataset.classes[train.labels[0]]
        raise InputError(f"Every training example has the label {only!r}; two classes are needed.")
    # The drawn labels count too, in case they came from a file that has changed.
    fingerprint = hashlib.sha256(fingerprint.encode() + labels.tobytes()).hexdigest()
    return Task(config, dataset, fingerprint, train, corrupted, validation, test, tuple(notes))
