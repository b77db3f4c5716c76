"""Gives the training examples their noisy labels, as the settings say."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from robust_clip import noise
from robust_clip._src.errors import Incompatible, InputError
from robust_clip._src.notes import Note
from robust_clip._src.randomness import stream
from robust_clip.data import splits
from robust_clip.data.dataset import Dataset, Split
from robust_clip.data.features.scaling import Scaling
from robust_clip.experiment.settings import Settings
from robust_clip.targets import Target

SOURCES = ("noise", "noise_rate", "pi", "noisy_labels", "clean_label")
_USUAL_PAIRS = {"mnist": noise.MNIST_PAIRS, "cifar10": noise.CIFAR10_PAIRS}


def corrupt(
    settings: Settings, dataset: Dataset, target: Target, clean: Split, notes: list[Note]
) -> tuple[Split, np.ndarray]:
    """The examples to train on, with their true labels, and the labels that they are given."""
    size, count = settings.train_size, len(dataset.classes) - dataset.unseen_classes
    dataset = dataclasses.replace(dataset, classes=dataset.classes[:count])
    if size and size > len(clean):
        raise InputError(f"--train_size={size}, but there are {len(clean):,} training examples.")
    if settings.pi is not None and settings.pi_prime is not None:
        rows, labels = noise.mutual_contamination(
            clean.labels, settings.pi, settings.pi_prime, settings.seed, size and size // 2
        )
        return clean.take(rows), labels
    rows = np.arange(len(clean))
    if size:
        order = splits.stratified_order(
            target.strata(clean.labels), stream(settings.seed, "subset")
        )
        rows = np.sort(order[:size])
    if settings.noisy_labels:
        from robust_clip.data import noise_files  # noqa: PLC0415 - pandas is slow to import.

        labels, more = noise_files.read_labels(
            settings.noisy_labels, clean.take(rows), dataset.classes, settings.reading.encoding
        )
        notes += more
        return clean.take(rows), labels
    # Drawn before the subset is taken, so that an example's label does not depend on its size.
    return clean.take(rows), _draw(settings, dataset, target, clean, notes)[rows]


def _draw(
    settings: Settings, dataset: Dataset, target: Target, clean: Split, notes: list[Note]
) -> np.ndarray:
    classes, rate, seed = len(dataset.classes), settings.noise_rate, settings.seed
    if dataset.noisy_labels is not None:
        if rate or settings.noise != "symmetric":
            raise Incompatible(f"--label={settings.label} is noisy already, so no noise is drawn.")
        return dataset.noisy_labels[clean.rows]
    if settings.noise_is_matrix:
        from robust_clip.data import noise_files  # noqa: PLC0415 - pandas is slow to import.

        matrix = noise_files.read_matrix(settings.noise, dataset.classes, settings.reading.encoding)
        return noise.transition(clean.labels, matrix, seed)
    if not rate:
        if settings.noise != "symmetric":
            notes.append(f"--noise={settings.noise} has no effect without --noise_rate.")
        return clean.labels
    if target.noises:
        return target.corrupt(clean.labels, settings.noise, rate, seed)
    if settings.noise == "symmetric":
        return noise.symmetric(clean.labels, classes, rate, seed)
    if settings.noise == "pair":
        pairs = _USUAL_PAIRS.get(settings.dataset.removeprefix("tfds:")) if classes == 10 else None
        flips = (f"{dataset.classes[a]} to {dataset.classes[b]}" for a, b in (pairs or {}).items())
        notes.append(f"Pair noise flips {', '.join(flips) or 'each class to the next'}.")
        return noise.pair(clean.labels, classes, rate, seed, pairs)
    scaling = Scaling.fit(clean)

    def read(rows: np.ndarray) -> Iterator[np.ndarray]:
        return (scaling.on_host(block.astype(np.float64)) for block in clean.take(rows).blocks())

    return noise.instance_by_class(read, clean.labels, classes, rate, seed)
