"""Chooses the reader for a value of --dataset. To add one, write its file and list it here."""

import dataclasses
import importlib
import os
import pathlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from robust_clip._src.errors import Incompatible, InputError, suggestion
from robust_clip._src.notes import Note
from robust_clip.data import no_label
from robust_clip.data.dataset import Dataset, Examples, Layout
from robust_clip.data.datasets import Request, arrays, canonical, memory
from robust_clip.data.datasets.download import is_url
from robust_clip.data.names import is_hidden
from robust_clip.data.reading import DEFAULT_READING, Reading

NAMES = ("digits", *canonical.SOURCES)
PHOTO_SETS = ("animal10n", "clothing1m", "webvision", "webvision50")
LIST = "list:"


class Reader(NamedTuple):
    """A file of `datasets/`, and the values of --dataset that it reads.

    It is imported only when it is chosen: pandas and TFDS would add seconds to every start.
    """

    module: str
    names: tuple[str, ...] = ()
    prefix: str | None = None
    path: Callable[[pathlib.Path], bool] | None = None

    def knows(self, source: str) -> bool:
        return source in self.names or bool(self.prefix and source.startswith(self.prefix))


def holds_arrays(path: pathlib.Path) -> bool:
    if not path.is_dir():
        return path.suffix.lower() == ".npz"
    return any(file.stem.lower() in ("x", "x_train", "x_test") for file in path.glob("*.npy"))


def holds_images(path: pathlib.Path) -> bool:
    """Any folder but one of arrays, or of nothing but Parquet files."""
    if not path.is_dir() or holds_arrays(path):
        return False
    files = (p for p in path.rglob("*") if p.is_file() and not p.name.startswith((".", "_")))
    first = next(files, None)
    return first is None or first.suffix != ".parquet" or any(p.suffix != ".parquet" for p in files)


# The first that takes a value reads it.
READERS = (
    Reader("cifar_n", names=("cifar10", "cifar100")),
    Reader("canonical", names=NAMES),
    Reader("photo_sets", names=PHOTO_SETS),
    Reader("tfds", prefix="tfds:"),
    Reader("lists", prefix=LIST),
    Reader("arrays", path=holds_arrays),
    Reader("images", path=holds_images),
    Reader("table_file", path=pathlib.Path.exists),
)


def read(
    source: object,
    data_dir: str | None = None,
    label: str | None = None,
    clean_label: str | None = None,
    reading: Reading = DEFAULT_READING,
    *,
    as_given: bool = False,
    target: str | None = None,
) -> Dataset:
    """Reads a named data set, `tfds:NAME`, `list:FILE`, a path, or data that is in memory.

    With `as_given`, arrays keep their shape, as --scale=none has it for a user's model. Otherwise
    they are read as vectors or images. `target` is the value of --target, unless it is `class`.
    """
    layout = Layout(as_given=as_given, target=target)
    dataset = _load(source, Request("", data_dir, label, clean_label, reading, layout=layout))
    return dataset if target else no_label.apply(dataset, reading.no_label)


def read_examples(
    source: object, data_dir: str | None, trained: Layout, columns: Sequence[str], reading: Reading
) -> tuple[Examples, list[Note]]:
    """Examples for a model to predict for, and notes. Of a named set, they are its test split."""
    request = Request(
        "", data_dir, reading=reading, labelled=False, layout=trained, columns=columns
    )
    dataset = _load(source, request)
    # The notes on a named set are about labels and splits, which play no part here.
    return (dataset.test or dataset.train).store, [] if dataset.classes else list(dataset.notes)


def read_split(source: object, request: Request) -> Dataset:
    """What --test_data or --validation_data names, with its labels as they are written."""
    return _load(source, request)


def check_data_dir(source: str, data_dir: str | None) -> None:
    """Pictures are read one file at a time, which a bucket is too slow for."""
    if is_url(data_dir) and (source in PHOTO_SETS or source.startswith(LIST)):
        raise InputError(
            f"--dataset={source} is read from a disk, and --data_dir={data_dir} is not on one. "
            "Copy the pictures to each host, or mount the bucket as a folder."
        )


def has_validation(source: object) -> bool:
    """Whether a value of --dataset has the arrays x_val and y_val."""
    if not isinstance(source, str):
        return memory.has_validation(source)
    path = pathlib.Path(source).expanduser()
    is_arrays = is_path(source) and path.exists() and holds_arrays(path)
    return is_arrays and arrays.Arrays(path).has_validation


def _load(source: object, request: Request) -> Dataset:
    target = request.layout.target
    if target and (request.labelled or target != "tags"):  # Any example may be given tags.
        reader = importlib.import_module(f"robust_clip.data.datasets.{target}")
        return reader.load(_table_or_arrays(source, request), request)
    if not isinstance(source, str):
        return memory.load(source, request)
    if _is_users_own(source, request.data_dir):
        path = existing(source, f"{request.split}_data" if request.split else "dataset")
        found = next(reader for reader in READERS if reader.path and reader.path(path))
    else:
        found = next(reader for reader in READERS if reader.knows(source))
    module = importlib.import_module(f"robust_clip.data.datasets.{found.module}")
    return module.load(dataclasses.replace(request, source=source))


def _table_or_arrays(source: object, request: Request) -> object:
    """What the reader of a --target takes: data in memory, a table's path, or opened arrays."""
    if not isinstance(source, str):
        return source
    flag = f"{request.split}_data" if request.split else "dataset"
    if not is_path(source) or holds_images(path := existing(source, flag)):
        raise Incompatible(
            f"--{flag}={source} has one class for each example. --target={request.layout.target} "
            "needs a table or arrays. A table may name a picture for each row that it tags."
        )
    return arrays.Arrays(path, request.layout.as_given) if holds_arrays(path) else path


def asks_for_votes(label: str | None, votes: str | None) -> bool:
    """Whether --votes is given, or --label has the form a:b:c."""
    return bool(votes) or ":" in (label or "")


def is_path(source: str) -> bool:
    """Whether a value of --dataset is the path of a file or folder, and not a name."""
    if source in PHOTO_SETS:
        return os.path.exists(source)
    return not any(reader.knows(source) for reader in READERS)


def _is_users_own(source: str, data_dir: str | None) -> bool:
    """A folder may have the name of a photo set and another layout. It is read as any other."""
    if source in PHOTO_SETS and is_path(source):
        from robust_clip.data.datasets import photo_sets  # noqa: PLC0415 - pandas is slow.

        return photo_sets.find(source, data_dir) is None
    return is_path(source)


def files_of(source: str, data_dir: str | None) -> list[pathlib.Path]:
    """What a value of --dataset reads of the user's own, apart from pictures that a file names."""
    if source in NAMES:
        return []
    if _is_users_own(source, data_dir):
        path = pathlib.Path(source).expanduser()
        inner = path.rglob("*") if path.is_dir() else ()
        return [path, *(file for file in inner if not is_hidden(file.name))]
    folder = [pathlib.Path(data_dir)] if data_dir and not is_url(data_dir) else []
    if not source.startswith(LIST):
        return folder
    from robust_clip.data.datasets import lists  # noqa: PLC0415 - pandas is slow.

    return [*lists.paths(source.removeprefix(LIST)), *folder]


def existing(source: str, flag: str = "dataset") -> pathlib.Path:
    if is_url(source):
        raise InputError(f"--{flag}={source}: it must be on a disk. Copy it there first.")
    path = pathlib.Path(source).expanduser()
    if not path.exists():
        names = dict.fromkeys([*NAMES, *(name for reader in READERS for name in reader.names)])
        raise InputError(
            f"--{flag}={source}: there is no such file or folder, and it is not one of "
            f"{', '.join(names)}, tfds:NAME or list:FILE.{suggestion(source.lower(), names)}"
        )
    if path.suffix.lower() == ".npy":
        raise InputError(f"{path} is one array. Name a folder with x_train.npy and y_train.npy.")
    return path
