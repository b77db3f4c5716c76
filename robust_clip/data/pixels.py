"""Decodes one picture to bytes of a given size."""

import numpy as np
from PIL import Image, ImageOps

LONGEST_SIDE = 64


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
