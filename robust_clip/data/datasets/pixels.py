"""Decodes one picture to bytes."""

import struct
from collections.abc import Sequence

import numpy as np
from PIL import ExifTags, Image
from PIL.JpegImagePlugin import JpegImageFile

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


def upright(image: Image.Image, side: int | None, deep: Range | None) -> Image.Image:
    """In 8 bits, turned as it was taken, and on white. With `side`, it may shrink to that."""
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
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def to_pixels(image: Image.Image, shape: tuple[int, ...], deep: Range | None = None) -> np.ndarray:
    """Any image as [height, width, 1 or 3] bytes, stretched to fit."""
    height, width, channels = shape
    image = upright(image, 2 * max(shape), deep).convert("L" if channels == 1 else "RGB")
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)).reshape(shape)
