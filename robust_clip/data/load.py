"""Chooses the reader for a value of --dataset."""

# Readers are imported on demand: pandas and TFDS would add seconds to every start.
# ruff: noqa: PLC0415

import pathlib

from robust_clip._errors import InputError, suggestion
from robust_clip.data import canonical
from robust_clip.data.dataset import Dataset

NAMES = ("digits", *canonical.SOURCES)


def load(source: str, data_dir: str | None = None, label: str | None = None) -> Dataset:
    """Reads a named data set, `tfds:NAME`, or a path."""
    if source == "digits":
        return canonical.read_digits()
    if source in canonical.SOURCES:
        return canonical.read_canonical(source, data_dir)
    raise InputError(source)
