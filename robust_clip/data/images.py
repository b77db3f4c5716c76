"""Folders of images, with one subfolder per class."""

import dataclasses
import pathlib
import re

from robust_clip._errors import InputError, listing
from robust_clip.data import labels as label_texts
from robust_clip.data.dataset import Dataset, Split

_IMAGE_NAME = re.compile(r".*\.(png|jpe?g|jfif|bmp|gif|tiff?|webp|p[pgb]m|avif)", re.I | re.S)


@dataclasses.dataclass(frozen=True)
class Pictures:
    """Image files, not yet opened."""

    root: pathlib.Path
    files: list[pathlib.Path]

    @property
    def shape(self) -> tuple[int]:
        return (len(self.files),)

    @property
    def ids(self) -> tuple[str, list[str]]:
        return "file", [file.relative_to(self.root).as_posix() for file in self.files]


def read_folder(root: pathlib.Path) -> Dataset:
    """Reads CLASS/image, or train/CLASS/image with an optional test/CLASS/image."""
    notes: list[str] = []
    parts = {p.name.lower(): p for p in root.iterdir() if p.is_dir()}
    roots = [root]
    if "train" in parts and any(
        p.is_dir() and not _is_hidden(p.name) for p in parts["train"].iterdir()
    ):
        roots = [parts.pop(name) for name in ("train", "test") if name in parts]
        if unused := [name for name in parts if not _is_hidden(name)]:
            notes.append(f"Only train/ and test/ are read, and not {listing(unused)}.")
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


def list_images(folder: pathlib.Path, notes: list[str]) -> list[pathlib.Path]:
    """Every image below a folder, sorted. Other visible files are named in a note."""
    # Globbing each entry, and not the folder, follows a class folder that is a link.
    found = [
        p for top in folder.iterdir() for p in (top, *(top.rglob("*") if top.is_dir() else ()))
    ]
    visible = [p for p in sorted(found) if not any(map(_is_hidden, p.relative_to(folder).parts))]
    files = [path for path in visible if not path.is_dir()]
    if others := [p.relative_to(folder) for p in files if not _IMAGE_NAME.fullmatch(p.name)]:
        notes.append(f"Left out for not being images: {listing(others)}.")
    return [path for path in files if _IMAGE_NAME.fullmatch(path.name)]


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() == "__macosx"
