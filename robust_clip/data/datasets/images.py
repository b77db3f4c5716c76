"""Folders of images, with one subfolder per class."""

import dataclasses
import pathlib
import re
from collections.abc import Sequence
from typing import Any

from robust_clip._src.errors import InputError, listing
from robust_clip._src.notes import Caution, Note
from robust_clip.data import labels as label_texts
from robust_clip.data.dataset import Dataset, Split
from robust_clip.data.names import is_hidden

EXTENSIONS = "png|jpe?g|jfif|bmp|gif|tiff?|webp|p[pgb]m|avif"
IMAGE_NAME = re.compile(rf".*\.({EXTENSIONS})", re.I | re.S)
# The names that a split's folder goes by. With no test split, the validation one serves.
_SPLITS = ("train(ing)?", "test(ing)?", "val(id|idation)?|dev|eval")


@dataclasses.dataclass(frozen=True)
class Pictures:
    """Image files, not yet opened."""

    root: pathlib.Path
    files: Sequence[pathlib.Path]

    @property
    def shape(self) -> tuple[int]:
        return (len(self.files),)

    @property
    def ids(self) -> tuple[str, Sequence[str]]:
        # A list may name a file by its whole path, outside its own folder.
        root = self.root
        paths = (p.relative_to(root) if p.is_relative_to(root) else p for p in self.files)
        return "file", [path.as_posix() for path in paths]

    def as_table(self, column: str) -> Any:
        from robust_clip.data.tables.table import Table, text_series  # noqa: PLC0415 - pandas is slow.

        return Table(str(self.root), {column: text_series([str(f.absolute()) for f in self.files])})


@dataclasses.dataclass(frozen=True)
class _Paths(Sequence[pathlib.Path]):
    root: pathlib.Path
    names: Sequence[str]

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, row: int) -> pathlib.Path:  # type: ignore[override]
        return self.root / self.names[row]


@dataclasses.dataclass(frozen=True)
class Listed(Pictures):
    """Files that a list names. They may be millions, so each is opened only when it is needed.

    Attributes:
      own_side: The side in pixels, if the set is published as squares of one size.
    """

    files: _Paths
    own_side: int | None = None

    @staticmethod
    def of(root: pathlib.Path, names: Sequence[str]) -> "Listed":
        return Listed(root, _Paths(root, names))

    @property
    def ids(self) -> tuple[str, Sequence[str]]:
        return "file", self.files.names


def read_folder(root: pathlib.Path) -> Dataset:
    """Reads CLASS/image, or train/CLASS/image with an optional test/CLASS/image."""
    notes: list[Note] = []
    roots = _split_folders(root, notes)
    groups = []
    for folder in roots:
        files = list_images(folder, notes)
        if loose := [file.name for file in files if file.parent == folder]:
            notes.append(f"Left out for being in no class's folder: {listing(loose)}.")
        groups.append([file for file in files if file.parent != folder])
    if not groups[0]:
        raise InputError(
            f"{root} holds no data set: it needs a subfolder of images for each class, or "
            "x_train.npy and y_train.npy."
        )
    files = [file for group in groups for file in group]
    texts = [
        f.relative_to(r).parts[0] for r, group in zip(roots, groups, strict=True) for f in group
    ]
    labels, classes, label_notes = label_texts.encode(
        texts, str(root), lambda rows: listing(files[row] for row in rows)
    )
    count, test = len(groups[0]), None
    if len(files) > count:
        test = Split.labelled(Pictures(root, files[count:]), labels[count:])
    train = Pictures(root, groups[0])
    notes += label_notes
    return Dataset.of(train, labels[:count], classes, notes, {"kind": "images"}, train.ids, test)


def _split_folders(root: pathlib.Path, notes: list[Note]) -> list[pathlib.Path]:
    """The folder that holds the training classes, and any that holds those of the test split."""

    def inside(folder: pathlib.Path) -> list[pathlib.Path]:
        return sorted(p for p in folder.iterdir() if p.is_dir() and not is_hidden(p.name))

    def named(split: str) -> list[pathlib.Path]:
        pattern = rf"(.*[\W_])?({split})([\W_]?(set|data|images|split))?"
        return [p for p in folders if re.fullmatch(pattern, p.name, re.I) and inside(p)]

    def unwrapped(folder: pathlib.Path) -> pathlib.Path:
        """An archive is often unpacked into a folder of its own name."""
        below = inside(folder)
        return below[0] if len(below) == 1 and len(inside(below[0])) > 1 else folder

    root = unwrapped(root)
    folders = inside(root)
    if len(train := named(_SPLITS[0])) == 1:
        roots = train + (named(_SPLITS[1]) or named(_SPLITS[2]))[:1]
        notes.append(f"The splits are {' and '.join(f'{p.name}/' for p in roots)}.")
        if unused := [p.name for p in folders if p not in roots]:
            notes.append(f"These folders are not read: {listing(unused)}.")
        return list(map(unwrapped, roots))
    contents = {tuple(p.name for p in inside(folder)) for folder in folders}
    if len(contents) == 1 and len(inner := contents.pop()) > 1:
        notes.append(
            Caution(
                f"{listing(p.name for p in folders)} are taken as the classes, though each "
                f"holds the folders {listing(inner)}. If those are the classes, call the outer "
                "folders train and test."
            )
        )
    return [root]


def list_images(folder: pathlib.Path, notes: list[Note]) -> list[pathlib.Path]:
    """Every image below a folder, sorted. Other visible files are named in a note."""
    # Globbing each entry, and not the folder, follows a class folder that is a link.
    found = [
        p for top in folder.iterdir() for p in (top, *(top.rglob("*") if top.is_dir() else ()))
    ]
    visible = [p for p in sorted(found) if not any(map(is_hidden, p.relative_to(folder).parts))]
    files = [path for path in visible if not path.is_dir()]
    if others := [p.relative_to(folder) for p in files if not IMAGE_NAME.fullmatch(p.name)]:
        notes.append(f"Left out for not being images: {listing(others)}.")
    return [path for path in files if IMAGE_NAME.fullmatch(path.name)]
