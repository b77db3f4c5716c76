"""Folders of images, with one subfolder per class."""

import pathlib
import re

from robust_clip._src.errors import InputError, listing
from robust_clip._src.notes import Caution, Note
from robust_clip.data import labels as label_texts
from robust_clip.data.dataset import Dataset, Layout, Split
from robust_clip.data.datasets import Request
from robust_clip.data.names import is_hidden
from robust_clip.data.pictures.files import Pictures, list_images

# The names that a split's folder goes by. With no test split, the validation one serves.
_SPLITS = ("train(ing)?", "test(ing)?", "val(id|idation)?|dev|eval")


def load(request: Request) -> Dataset:
    """Reads CLASS/image, or train/CLASS/image with an optional test/CLASS/image."""
    request.refuse_clean_label()
    root, notes = request.path, list[Note]()
    if not request.labelled:
        return Dataset.without_labels(Pictures(root, list_images(root, notes)), notes)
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
    if request.split:
        labels, classes = label_texts.as_written(texts)
    else:
        labels, classes, label_notes = label_texts.encode(
            texts, str(root), lambda rows: listing(files[row] for row in rows)
        )
        notes += label_notes
    count, test = len(groups[0]), None
    if len(files) > count:
        test = Split.labelled(Pictures(root, files[count:]), labels[count:])
    train = Pictures(root, groups[0])
    return Dataset.of(train, labels[:count], classes, notes, Layout("images"), train.ids, test)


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
