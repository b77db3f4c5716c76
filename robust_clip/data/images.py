"""Folders of images, with one subfolder per class."""

import pathlib
import re
import warnings
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from robust_clip._errors import InputError, listing
from robust_clip.data import labels as label_texts
from robust_clip.data.dataset import Dataset, Split, check_decoded_size

LONGEST_SIDE = 64
_IMAGE_NAME = re.compile(r".*\.(png|jpe?g|jfif|bmp|gif|tiff?|webp|p[pgb]m|avif)", re.I | re.S)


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
    count = len(groups[0])
    size = _common_size(groups[0], notes)
    x = read_images(files, (*size, 3))
    if (x == x[..., :1]).all():
        x = np.ascontiguousarray(x[..., :1])
    test = Split.labelled(x[count:], labels[count:]) if len(files) > count else None
    ids = "file", [file.relative_to(root).as_posix() for file in groups[0]]
    return Dataset.of(
        x[:count], labels[:count], classes, notes + label_notes, {"kind": "images"}, ids, test
    )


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


def read_images(files: list[pathlib.Path], shape: tuple[int, ...]) -> np.ndarray:
    check_decoded_size(files[0].parent, len(files) * int(np.prod(shape)))
    x = np.empty((len(files), *shape), np.uint8)
    for row, file in enumerate(files):
        x[row] = _with_image(file, lambda image: to_pixels(image, shape))
    return x


def to_pixels(image: Image.Image, shape: tuple[int, ...]) -> np.ndarray:
    """Any image as [height, width, 1 or 3] bytes: upright, on white, and stretched to fit."""
    height, width, channels = shape
    image.draft(None, (2 * max(shape), 2 * max(shape)))  # JPEG can skip detail while decoding.
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        # Pillow would clip deep samples to 255 instead of scaling them.
        deep = np.nan_to_num(np.asarray(image, np.float64))
        top = 65535 if image.mode.startswith("I;16") or deep.max() > 255 else 255
        top = 1 if image.mode == "F" and deep.max() <= 1 else top
        image = Image.fromarray(np.clip(deep * 255 / top, 0, 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)).reshape(shape)


def _common_size(files: list[pathlib.Path], notes: list[str]) -> tuple[int, int]:
    def upright_size(image: Image.Image) -> tuple[int, int]:
        turned = image.getexif().get(0x0112, 1) in (5, 6, 7, 8)
        return image.size if turned else image.size[::-1]

    sizes = np.array([_with_image(file, upright_size) for file in files])
    typical = np.median(sizes, axis=0)
    height, width = (max(1, round(side * min(1, LONGEST_SIDE / typical.max()))) for side in typical)
    if changed := int((sizes != (height, width)).any(1).sum()):
        notes.append(
            f"{changed:,} of {len(files):,} images are resized to {width}x{height} pixels."
        )
    return height, width


def _with_image(file: pathlib.Path, use: Any) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Pillow still refuses above 179 million pixels.
            with Image.open(file) as image:
                return use(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(
            f"{file} is not a readable image ({error}). Replace or remove it."
        ) from error


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() == "__macosx"
