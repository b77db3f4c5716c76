"""Animal-10N, Clothing1M and WebVision, as their publishers lay them out. None is downloaded."""

import dataclasses
import functools
import pathlib
import re
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from robust_clip._src.errors import InputError
from robust_clip._src.notes import Note
from robust_clip.data.dataset import Dataset
from robust_clip.data.datasets import Request, lists
from robust_clip.data.datasets.download import cache_folder, local_folder
from robust_clip.data.pictures.files import list_images

# By their numbers on the publisher's page.
_ANIMALS = (
    "cat",
    "lynx",
    "wolf",
    "coyote",
    "cheetah",
    "jaguar",
    "chimpanzee",
    "orangutan",
    "hamster",
    "guinea pig",
)


@dataclasses.dataclass(frozen=True)
class PhotoSet:
    """One set.

    Attributes:
      read: Takes the folder that it was unpacked into.
      marks: That folder is known by holding any of these.
      folders: What the folder may be called, besides the set's name.
      home: Where its publishers offer it.
    """

    read: Callable[[pathlib.Path], Dataset]
    marks: tuple[str, ...]
    folders: tuple[str, ...]
    home: str


def find(name: str, data_dir: str | None) -> pathlib.Path | None:
    """The set's folder: `data_dir`, or one in it; by default, one here or in the cache."""
    known = SETS[name]
    parents = [local_folder(data_dir)] if data_dir else [pathlib.Path(), cache_folder()]
    places = [parent / folder for parent in parents for folder in (name, *known.folders)]
    places += parents if data_dir else []
    return next((p for p in places if any((p / mark).exists() for mark in known.marks)), None)


def load(request: Request) -> Dataset:
    request.refuse_clean_label()
    request.refuse_label()
    name, known = request.source, SETS[request.source]
    if (root := find(name, request.data_dir)) is None:
        raise InputError(
            f"--dataset={name} cannot be downloaded for you. Get it from {known.home}, unpack it, "
            f"and name the folder that has {known.marks[0]} with --data_dir."
        )
    try:
        return lists.for_encoder(known.read(root), request.reading)
    except FileNotFoundError as error:
        raise InputError(f"--dataset={name} needs {error.filename}, which is missing.") from error


def _animal10n(root: pathlib.Path) -> Dataset:
    """Two folders of 64x64 pictures. A file's name begins with its label, as in 3_img_12.jpg."""
    notes, splits = list[Note](), []
    for folder in (root / "training", root / "testing"):
        files = list_images(folder, notes)
        names = pa.array([file.relative_to(root).as_posix() for file in files], pa.large_string())
        labels = pa.array([file.name.partition("_")[0] for file in files], pa.large_string())
        splits.append(lists.Entries(folder, root, names, labels))
    numbers = [_numbers(split, len(_ANIMALS)) for split in splits]
    return lists.assemble(splits, numbers, _ANIMALS, notes, own_side=64)


def _clothing1m(root: pathlib.Path) -> Dataset:
    """The million pictures with noisy labels to train on, and the clean test set."""
    folder, notes = root / "annotations" if (root / "annotations").is_dir() else root, list[Note]()

    def split(keys_file: str, labels_file: str) -> lists.Entries:
        keys, known = (lists.open_text(folder / n, root, notes) for n in (keys_file, labels_file))
        labels = known.labels.take(pc.index_in(keys.names, known.names)).fill_null("")
        return keys._replace(source=known.source, labels=labels)

    classes = _names(folder / "category_names_eng.txt", notes)
    splits = [
        split("noisy_train_key_list.txt", "noisy_label_kv.txt"),
        split("clean_test_key_list.txt", "clean_label_kv.txt"),
    ]
    return lists.assemble(splits, [_numbers(s, len(classes)) for s in splits], classes, notes)


def _webvision(engines: Sequence[str], most_classes: int, root: pathlib.Path) -> Dataset:
    """The first classes that some search engines found, tested on the validation set."""
    info, notes = root / "info", list[Note]()
    # A line is a WordNet id and several names, as in "n01440764 tench, Tinca tinca".
    classes = [re.split(r"\s*,", line)[0] for line in _names(info / "synsets.txt", notes)]
    parts = [lists.open_text(info / f"train_filelist_{name}.txt", root, notes) for name in engines]
    for part in parts:
        part.pictures()  # Each engine's pictures are a download of their own.
    train = parts[0]._replace(
        names=pa.concat_arrays([part.names for part in parts]),
        labels=pa.concat_arrays([part.labels for part in parts]),
    )
    test = lists.open_text(info / "val_filelist.txt", root / "val_images_256", notes)
    splits = [split.keep(_numbers(split, len(classes)) < most_classes) for split in (train, test)]
    numbers = [_numbers(split, most_classes) for split in splits]
    return lists.assemble(splits, numbers, classes[:most_classes], notes)


def _names(path: pathlib.Path, notes: list[Note]) -> list[str]:
    return list(filter(None, lists.read_lines(path, None, notes).to_pylist()))


def _numbers(entries: lists.Entries, classes: int) -> np.ndarray:
    """Each entry's class, which its label gives by number."""
    known = pa.array(list(map(str, range(classes))), pa.large_string())
    numbers = pc.index_in(entries.labels, known)
    if (row := pc.index(numbers.is_null(), True).as_py()) >= 0:
        raise InputError(
            f"{entries.source} gives {entries.names[row]} the label "
            f"{entries.labels[row].as_py()!r}, which is not a number from 0 to {classes - 1}."
        )
    return numbers.to_numpy()


def _of_webvision(engines: Sequence[str], most_classes: int) -> PhotoSet:
    return PhotoSet(
        functools.partial(_webvision, engines, most_classes),
        ("info/train_filelist_google.txt",),
        ("webvision", "WebVision"),
        "the WebVision challenge's site (version 1.0, the resized images)",
    )


SETS = {
    "animal10n": PhotoSet(
        _animal10n, ("training",), ("raw_image",), "https://dm.kaist.ac.kr/datasets/animal-10n"
    ),
    "clothing1m": PhotoSet(
        _clothing1m,
        ("noisy_label_kv.txt", "annotations/noisy_label_kv.txt"),
        ("clothing1M",),
        "its authors, through https://github.com/Cysu/noisy_label",
    ),
    "webvision": _of_webvision(("google", "flickr"), 1000),
    "webvision50": _of_webvision(("google",), 50),
}
