"""Turns image files into arrays of one size."""

import pathlib
import warnings
from typing import Any

import numpy as np
from PIL import Image

from robust_clip._errors import InputError
from robust_clip.data.dataset import check_decoded_size
from robust_clip.data.pixels import LONGEST_SIDE, to_pixels


def read_images(files: list[pathlib.Path], shape: tuple[int, ...]) -> np.ndarray:
    check_decoded_size(files[0].parent, len(files) * int(np.prod(shape)))
    x = np.empty((len(files), *shape), np.uint8)
    for row, file in enumerate(files):
        x[row] = _with_image(file, lambda image: to_pixels(image, shape))
    return x


def common_size(files: list[pathlib.Path], notes: list[str]) -> tuple[int, int]:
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
