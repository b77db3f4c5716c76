"""Decodes pictures to bytes: upright, in 8 bits, and at one size."""

import contextlib
import pathlib
import struct
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import ExifTags, Image
from PIL.JpegImagePlugin import JpegImageFile

from robust_clip._src.errors import InputError
from robust_clip._src.notes import Caution, Note
from robust_clip._src.progress_bar import ProgressBar
from robust_clip.data.dataset import Rows, check_decoded_size

LONGEST_SIDE = 64
# A picture is decoded whole, at four bytes a pixel, however small its file.
MAX_PIXELS = 64_000_000
# What turns a picture upright, for each value of EXIF's orientation.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# The values that become black and white, in images of over 8 bits a sample.
Range = Sequence[float]
# A file, an open image, or [height, width, channels] bytes.
Picture = pathlib.Path | Image.Image | np.ndarray
_T = TypeVar("_T")


class Survey(NamedTuple):
    """Each image's upright height and width, and the range of those with over 8 bits a sample."""

    sizes: np.ndarray
    deep: Range | None


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def check_size(image: Image.Image) -> None:
    """A JPEG may be larger, since it can be decoded at a fraction of its size."""
    if image.width * image.height > MAX_PIXELS and not isinstance(image, JpegImageFile):
        raise ValueError(
            f"it has {image.width * image.height / 1e6:,.0f} megapixels, and the limit is "
            f"{MAX_PIXELS / 1e6:.0f}"
        )


def orientation(image: Image.Image) -> int:
    """As EXIF numbers it, with 1 for upright. Broken metadata does not spoil the pixels."""
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, TypeError, struct.error):
        return 1


def upright(
    image: Image.Image, side: int | None, deep: Range | None, on_white: bool = True
) -> Image.Image:
    """In 8 bits, and turned as it was taken. With `side`, it may shrink to that.

    What is transparent becomes white, or without `on_white` the colour that is stored under it.
    """
    check_size(image)
    if side:
        image.draft(None, (side, side))  # JPEG can skip detail while decoding.
    elif image.width * image.height > MAX_PIXELS:
        image.draft(None, (image.width // 2, image.height // 2))
    image.load()  # This turns a TIFF already.
    # Pillow's exif_transpose also writes the other tags again, and fails if one is mistyped.
    if (turn := _TURNS.get(orientation(image))) is not None:
        image = image.transpose(turn)
    if is_deep(image):
        # Pillow would clip deep samples to 255 instead of scaling them.
        values = np.nan_to_num(np.asarray(image, np.float64))
        # A model stored with no range took each image's from its type.
        top = 65535 if image.mode.startswith("I;16") or values.max() > 255 else 255
        low, high = deep or (0, 1 if image.mode == "F" and values.max() <= 1 else top)
        values = (values - low) * 255 / ((high - low) or 1)
        image = Image.fromarray(np.clip(values, 0, 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if not on_white:
            return image.convert("RGB")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image


def to_pixels(image: Image.Image, shape: tuple[int, ...], deep: Range | None = None) -> np.ndarray:
    """Any image as [height, width, 1 or 3] bytes, stretched to fit."""
    height, width, channels = shape
    image = upright(image, 2 * max(shape), deep).convert("L" if channels == 1 else "RGB")
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)).reshape(shape)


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


def survey(files: Sequence[pathlib.Path], notes: list[Note]) -> Survey:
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
        return Survey(found[:, :2], None)
    low, high = float(deep.min()), float(deep.max())
    notes.append(f"Images of over 8 bits share one scale, with {low:g} black and {high:g} white.")
    if np.median(np.ptp(deep, axis=1)) < (high - low) / 32:
        notes.append(Caution("Most images span under 8 of that scale's 256 levels. Clip outliers."))
    return Survey(found[:, :2], (low, high))


def depth(pictures: Sequence[pathlib.Path] | Rows, notes: list[Note]) -> Range | None:
    """The range that `survey` finds among the readable pictures of a list, if it is in memory."""
    sound = list(filter(_opens, pictures)) if isinstance(pictures, list) else []
    return survey(sound, notes).deep if sound else None


def any_transparent(pictures: Sequence[pathlib.Path] | Rows, most: int = 200) -> bool:
    """Whether any of an even sample of `most` pictures lets its background through."""

    def lets_through(image: Image.Image) -> bool:
        return image.has_transparency_data and np.asarray(image.convert("RGBA"))[..., 3].min() < 255

    count = len(pictures) if isinstance(pictures, Sequence) else pictures.shape[0]
    rows = np.arange(0, count, 1 + count // most)
    sample = (
        [pictures[row] for row in rows.tolist()]
        if isinstance(pictures, Sequence)
        else pictures[rows]
    )
    for picture in sample:
        with contextlib.suppress(InputError):  # A damaged file is named when its turn comes.
            if with_picture(picture, lets_through):
                return True
    return False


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
