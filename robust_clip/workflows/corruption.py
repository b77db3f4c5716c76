"""Gives the training examples their noisy labels, as the settings say."""

from collections.abc import Iterator

import numpy as np

from robust_clip import noise
from robust_clip._errors import InputError
from robust_clip._random import stream
from robust_clip.data import splits
from robust_clip.data.dataset import Dataset, Split
from robust_clip.features.scaling import Scaling
from robust_clip.workflows.config import Config

_USUAL_PAIRS = {"mnist": noise.MNIST_PAIRS, "cifar10": noise.CIFAR10_PAIRS}


def corrupt(
    config: Config, dataset: Dataset, clean: Split, notes: list[str]
) -> tuple[Split, np.ndarray]:
    """The examples to train on, with their true labels, and the labels that they are given."""
    size = config.train_size
    if size and size > len(clean):
        raise InputError(f"--train_size={size}, but there are {len(clean):,} training examples.")
    if config.pi is not None and config.pi_prime is not None:
        rows, labels = noise.mutual_contamination(
            clean.labels, config.pi, config.pi_prime, config.seed, size and size // 2
        )
        return clean.take(rows), labels
    rows = np.arange(len(clean))
    if size:
        rows = np.sort(splits.stratified_order(clean.labels, stream(config.seed, "subset"))[:size])
    if config.noisy_labels:
        from robust_clip.data import noise_files  # noqa: PLC0415 - pandas is slow to import.

        labels, more = noise_files.read_labels(
            config.noisy_labels, clean.take(rows), dataset.classes
        )
        notes += more
        return clean.take(rows), labels
    # Drawn before the subset is taken, so that an example's label does not depend on its size.
    return clean.take(rows), _draw(config, dataset, clean, notes)[rows]


def _draw(config: Config, dataset: Dataset, clean: Split, notes: list[str]) -> np.ndarray:
    classes, rate, seed = len(dataset.classes), config.noise_rate, config.seed
    if dataset.noisy_labels is not None:
        return dataset.noisy_labels[clean.rows]
    if config.noise_is_matrix:
        from robust_clip.data import noise_files  # noqa: PLC0415 - pandas is slow to import.

        matrix = noise_files.read_matrix(config.noise, dataset.classes)
        return noise.transition(clean.labels, matrix, seed)
    if config.noise == "symmetric":
        return noise.symmetric(clean.labels, classes, rate, seed)
    if not rate:
        notes.append(f"--noise={config.noise} has no effect without --noise_rate.")
        return clean.labels
    if config.noise == "pair":
        pairs = _USUAL_PAIRS.get(config.dataset.removeprefix("tfds:")) if classes == 10 else None
        flips = (f"{dataset.classes[a]} to {dataset.classes[b]}" for a, b in (pairs or {}).items())
        notes.append(f"Pair noise flips {', '.join(flips) or 'each class to the next'}.")
        return noise.pair(clean.labels, classes, rate, seed, pairs)
    scaling = Scaling.fit(clean)

    def read(rows: np.ndarray) -> Iterator[np.ndarray]:
        return (scaling.on_host(block.astype(np.float64)) for block in clean.take(rows).blocks())

    return noise.instance_by_class(read, clean.labels, classes, rate, seed)
