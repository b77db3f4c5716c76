"""Chooses the reader for a value of --dataset."""

# Readers are imported on demand: pandas and TFDS would add seconds to every start.
# ruff: noqa: PLC0415

import dataclasses
import os
import pathlib
from typing import Any

from robust_clip._src.errors import InputError, suggestion
from robust_clip._src.notes import Note
from robust_clip.data import no_label
from robust_clip.data.dataset import Dataset
from robust_clip.data.datasets import arrays, canonical, memory
from robust_clip.data.datasets.download import is_url
from robust_clip.data.hints import NO_HINTS, Hints
from robust_clip.data.names import is_hidden
from robust_clip.data.pictures.files import Pictures, list_images

NAMES = ("digits", *canonical.SOURCES)
PHOTO_SETS = ("animal10n", "clothing1m", "webvision", "webvision50")
LIST = "list:"


def is_path(source: str) -> bool:
    """Whether a value of --dataset is the path of a file or folder, and not a name."""
    is_name = source in NAMES or source.startswith(("tfds:", LIST))
    return not is_name and (source not in PHOTO_SETS or os.path.exists(source))


def files_of(source: str, data_dir: str | None) -> list[pathlib.Path]:
    """What a value of --dataset reads of the user's own, apart from pictures that a file names."""
    if source in NAMES:
        return []
    if is_path(source) and not _is_listed(source, data_dir):
        path = pathlib.Path(source).expanduser()
        inner = path.rglob("*") if path.is_dir() else ()
        return [path, *(file for file in inner if not is_hidden(file.name))]
    folder = [pathlib.Path(data_dir)] if data_dir and not is_url(data_dir) else []
    if not source.startswith(LIST):
        return folder
    from robust_clip.data.datasets import lists

    return [*lists.paths(source.removeprefix(LIST)), *folder]


def read(
    source: Any,
    data_dir: str | None = None,
    label: str | None = None,
    clean_label: str | None = None,
    hints: Hints = NO_HINTS,
) -> Dataset:
    """Reads a named data set, `tfds:NAME`, `list:FILE`, a path, or data that is in memory."""
    return no_label.apply(_read(source, data_dir, label, clean_label, hints), hints.no_label)


def _read(
    source: Any, data_dir: str | None, label: str | None, clean_label: str | None, hints: Hints
) -> Dataset:
    if not isinstance(source, str):
        return memory.read(source, label, clean_label, hints.as_given)
    if source.startswith("tfds:"):
        from robust_clip.data.datasets import tfds

        return tfds.read_tfds(source.removeprefix("tfds:"), data_dir, label, clean_label)
    only_one = InputError(
        f"--clean_label={clean_label}: {source} has one set of labels, which is taken as the clean "
        "one. Give your own with --noisy_labels=FILE."
    )
    if _is_listed(source, data_dir):
        if clean_label:
            raise InputError(f"--clean_label={clean_label}: {source} has one set of labels.")
        return _read_listed(source, data_dir, label, hints)
    if source in NAMES:
        if clean_label:
            raise only_one
        if source in ("cifar10", "cifar100") and label is not None and label != "label":
            from robust_clip.data.datasets import cifar_n

            return cifar_n.read(label, data_dir, source)
        if label not in (None, "label"):
            raise InputError(f"--label={label}: {source} has only its own labels.")
        if source == "digits":
            return canonical.read_digits()
        return canonical.read_canonical(source, data_dir)
    path = existing(source)
    if (kind := kind_of(path)) == "arrays":
        return arrays.read_arrays(arrays.Arrays(path, hints.as_given), label, clean_label)
    if kind == "images":
        from robust_clip.data.datasets import images

        if clean_label:
            raise only_one
        return images.read_folder(path)
    from robust_clip.data.tables import table, table_files

    opened = table_files.open_table(path, [label or "label"], hints)
    return table.to_dataset(opened, label or opened.usual_label, clean_label)


def read_examples(
    source: Any, data_dir: str | None, encoding: dict[str, Any], notes: list[Note], hints: Hints
) -> Any:
    """New examples, which need no labels, for a model with this encoding."""
    columns = [column["name"] for column in encoding.get("columns", ())]
    as_given = encoding.get("as_given", False)
    if not isinstance(source, str):
        return memory.read_examples(source, columns, notes, as_given)
    if source.startswith(LIST):
        from robust_clip.data.datasets import lists

        return lists.read_examples(source.removeprefix(LIST), data_dir, hints, notes)
    if source in NAMES or source.startswith("tfds:") or _is_listed(source, data_dir):
        dataset = read(source, data_dir)
        return (dataset.test or dataset.train).store
    path = existing(source)
    if (kind := kind_of(path)) == "arrays":
        stored = arrays.Arrays(path, as_given)
        name = stored.require("x_test", "x", "x_train")
        x = stored.features(name)
        notes += [*stored.notes, f"Predicting for {name}."]
        return x
    if kind == "images":
        return Pictures(path, list_images(path, notes))
    from robust_clip.data.tables import table_files

    unnamed = encoding.get("unnamed")
    header = False if unnamed and hints.header is None else hints.header
    table = table_files.open_table(path, columns, dataclasses.replace(hints, header=header))
    return (
        table.in_order(unnamed or {"all": columns, "features": columns})
        if header is False
        else table
    )


def _is_listed(source: str, data_dir: str | None) -> bool:
    """A user's own folder may have the name of a photo set, and is then read as any other."""
    if source not in PHOTO_SETS:
        return source.startswith(LIST)
    from robust_clip.data.datasets import photo_sets

    return not os.path.exists(source) or photo_sets.find(source, data_dir) is not None


def _read_listed(source: str, data_dir: str | None, label: str | None, hints: Hints) -> Dataset:
    from robust_clip.data.datasets import lists, photo_sets
    from robust_clip.data.pictures import damage

    if source.startswith(LIST):
        dataset = lists.read(source.removeprefix(LIST), data_dir, label, hints)
    elif label in (None, "label"):
        dataset = photo_sets.read(source, data_dir)
    else:
        raise InputError(f"--label={label}: {source} has only its own labels.")
    # An encoder reads every picture at once, and has no way to pass over one.
    return damage.without_damaged(dataset) if hints.encoder else dataset


def existing(source: str) -> pathlib.Path:
    if is_url(source):
        raise InputError(f"--dataset={source}: it must be on a disk. Copy it there first.")
    path, names = pathlib.Path(source).expanduser(), (*NAMES, *PHOTO_SETS)
    if not path.exists():
        raise InputError(
            f"--dataset={source}: there is no such file or folder, and it is not one of "
            f"{', '.join(names)}, tfds:NAME or list:FILE.{suggestion(source.lower(), names)}"
        )
    if path.suffix.lower() == ".npy":
        raise InputError(f"{path} is one array. Name a folder with x_train.npy and y_train.npy.")
    return path


def kind_of(path: pathlib.Path) -> str:
    """Whether a path holds arrays, images or a table."""
    if not path.is_dir():
        return "arrays" if path.suffix.lower() == ".npz" else "table"
    if any(file.stem.lower() in ("x", "x_train", "x_test") for file in path.glob("*.npy")):
        return "arrays"
    files = (p for p in path.rglob("*") if p.is_file() and not p.name.startswith((".", "_")))
    first = next(files, path)
    return (
        "table"
        if first != path and all(p.suffix == ".parquet" for p in (first, *files))
        else "images"
    )
