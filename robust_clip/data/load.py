"""Chooses the reader for a value of --dataset."""

# Readers are imported on demand: pandas and TFDS would add seconds to every start.
# ruff: noqa: PLC0415

import pathlib
from typing import Any

import numpy as np

from robust_clip._errors import InputError, suggestion
from robust_clip.data import arrays, canonical
from robust_clip.data.dataset import Dataset, Split

NAMES = ("digits", *canonical.SOURCES)


def load(
    source: str,
    data_dir: str | None = None,
    label: str | None = None,
    clean_label: str | None = None,
) -> Dataset:
    """Reads a named data set, `tfds:NAME`, or a path."""
    if source.startswith("tfds:"):
        from robust_clip.data import tfds

        return tfds.read_tfds(source.removeprefix("tfds:"), data_dir, label, clean_label)
    only_one = InputError(
        f"--clean_label={clean_label}: {source} has one set of labels, which is taken as the clean "
        "one. Give your own with --noisy_labels=FILE."
    )
    if source in NAMES:
        if clean_label:
            raise only_one
        if label not in (None, "label"):
            raise InputError(f"--label={label}: {source} has only its own labels.")
        if source == "digits":
            return canonical.read_digits()
        return canonical.read_canonical(source, data_dir)
    path = _existing(source)
    if _holds_arrays(path):
        return arrays.read_arrays(path, label, clean_label)
    if path.is_dir():
        from robust_clip.data import images

        if clean_label:
            raise only_one
        return images.read_folder(path)
    from robust_clip.data import table_files
    from robust_clip.features import columns

    label = label or "label"
    return columns.to_dataset(table_files.open_table(path, [label]), label, clean_label)


def load_features(
    source: str, data_dir: str | None, encoding: dict[str, Any], example_shape: tuple[int, ...]
) -> tuple[Split, list[str], tuple[str, list[str]] | None]:
    """New examples, encoded as a model's training data was; notes; and any file names."""
    notes: list[str] = []
    ids, trained_on_table = None, encoding.get("kind") == "table"
    path = None if source in NAMES or source.startswith("tfds:") else _existing(source)
    is_table = path is not None and path.is_file() and not _holds_arrays(path)
    if is_table != trained_on_table:
        need = "a table with the same columns" if trained_on_table else "arrays or images"
        raise InputError(f"{source} does not suit this model, which needs {need}.")
    if path is None:
        dataset = load(source, data_dir)
        x = (dataset.test or dataset.train).store
    elif is_table:
        from robust_clip.data import table_files
        from robust_clip.features import columns

        table = table_files.open_table(path, [column["name"] for column in encoding["columns"]])
        x, notes = columns.apply(table, encoding), table.notes
    elif _holds_arrays(path):
        stored = arrays.Arrays(path)
        name = stored.require("x_test", "x", "x_train")
        x, notes = stored.features(name), stored.notes
        notes.append(f"Predicting for {name}.")
    else:
        from robust_clip.data import images

        files = images.list_images(path, notes)
        if not files or len(example_shape) != 3 or example_shape[-1] not in (1, 3):
            raise InputError(f"{path} holds no images, or the model was not trained on images.")
        if encoding.get("dtype", "uint8") != "uint8":
            raise InputError("This model was trained on arrays of floats; give it the same.")
        x = images.read_images(files, example_shape)
        ids = "file", [file.relative_to(path).as_posix() for file in files]
    arrays.check_shape(x, example_shape, source)
    return Split.whole(x, np.zeros(x.shape[0], np.int32)), notes, ids


def _existing(source: str) -> pathlib.Path:
    path = pathlib.Path(source).expanduser()
    if not path.exists():
        raise InputError(
            f"--dataset={source}: there is no such file or folder, and it is not one of "
            f"{', '.join(NAMES)} or tfds:NAME.{suggestion(source.lower(), NAMES)}"
        )
    if path.suffix.lower() == ".npy":
        raise InputError(f"{path} is one array. Name a folder with x_train.npy and y_train.npy.")
    return path


def _holds_arrays(path: pathlib.Path) -> bool:
    if path.is_dir():
        return any(file.stem.lower() in ("x", "x_train", "x_test") for file in path.glob("*.npy"))
    return path.suffix.lower() == ".npz"
