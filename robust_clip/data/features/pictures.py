"""Turns image files into arrays of one size."""

import pathlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from robust_clip._src.errors import InputError
from robust_clip._src.notes import Caution, Note
from robust_clip._src.progress_bar import ProgressBar
from robust_clip.data.dataset import check_decoded_size
from robust_clip.data.datasets.pixels import (
    LONGEST_SIDE,
    Range,
    check_size,
    is_deep,
    orientation,
    to_pixels,
)

# A file, an open image, or [height, width, channels] bytes.
Picture = pathlib.Path | Image.Image | np.ndarray
_T = TypeVar("_T")


def read_images(
    files: Sequence[pathlib.Path], shape: tuple[int, ...], deep: Range | None
) -> np.ndarray:
    check_decoded_size(files[0].parent, len(files) * int(np.prod(shape)))
    x = np.empty((len(files), *shape), np.uint8)
    with ProgressBar("reading", 0, len(files), "image", delay=5) as bar:
        for row, file in enumerate(files):
            x[row] = with_image(file, lambda image: to_pixels(image, shape, deep))
            bar.advance(1)
    return x


def survey(files: Sequence[pathlib.Path], notes: list[Note]) -> tuple[np.ndarray, Range | None]:
    """Each image's upright height and width, and the range of those with over 8 bits a sample."""

    def measure(image: Image.Image) -> tuple[float, ...]:
        turned = orientation(image) in (5, 6, 7, 8)
        values = np.asarray(image) if is_deep(image) else np.zeros(0)
        values = values[np.isfinite(values)]
        ends = (values.min(), values.max()) if values.size else (np.nan, np.nan)
        return *(image.size if turned else image.size[::-1]), *ends

    found = np.array([with_image(file, measure) for file in files])
    deep = found[~np.isnan(found[:, 2]), 2:]
    # Beside ordinary images, those that use all 16 bits are on the same scale as they are.
    if not len(deep) or (len(deep) < len(found) and deep.max() > 2**14):
        return found[:, :2], None
    low, high = float(deep.min()), float(deep.max())
    notes.append(f"Images of over 8 bits share one scale, with {low:g} black and {high:g} white.")
    if np.median(np.ptp(deep, axis=1)) < (high - low) / 32:
        notes.append(Caution("Most images span under 8 of that scale's 256 levels. Clip outliers."))
    return found[:, :2], (low, high)


def depth(pictures: Any, notes: list[Note]) -> Range | None:
    """The range that `survey` finds among the readable pictures of a list, if it is in memory."""
    sound = list(filter(_opens, pictures)) if isinstance(pictures, list) else []
    return survey(sound, notes)[1] if sound else None


def _opens(picture: Picture) -> bool:
    try:
        with_picture(picture, lambda image: (orientation(image), is_deep(image) and image.load()))
    except InputError:
        return False
    return True


def common_size(sizes: np.ndarray, notes: list[Note]) -> tuple[int, int]:
    typical = np.median(sizes, axis=0)
    height, width = (max(1, round(side * min(1, LONGEST_SIDE / typical.max()))) for side in typical)
    if changed := int((sizes != (height, width)).any(1).sum()):
        notes.append(
            f"{changed:,} of {len(sizes):,} images are resized to {width}x{height} pixels."
        )
    return height, width


def with_picture(picture: Picture, use: Callable[[Image.Image], _T]) -> _T:
    if isinstance(picture, pathlib.Path):
        return with_image(picture, use)
    if isinstance(picture, Image.Image):
        return use(picture.copy())  # Pillow's drafts change an image that has not been loaded.
    return use(Image.fromarray(picture[..., 0] if picture.shape[-1] == 1 else picture))


def with_image(file: pathlib.Path, use: Callable[[Image.Image], _T]) -> _T:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Pillow still refuses above 179 million pixels.
            with Image.open(file) as image:
                check_size(image)
                return use(image)
    except Exception as error:  # A damaged file surfaces from Pillow as many types.
        raise InputError(
            f"{file} is not a readable image ({error}). Replace or remove it."
        ) from error
