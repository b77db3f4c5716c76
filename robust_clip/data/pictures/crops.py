"""Brings pictures to the size that a model takes, a batch at a time."""

import dataclasses
import functools
import os
import pathlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from robust_clip._src.errors import InputError, listing
from robust_clip._src.notes import Caution, log_notes
from robust_clip._src.progress_bar import ProgressBar
from robust_clip.data.dataset import Rows
from robust_clip.data.pictures.pixels import Picture, Range, upright, with_picture
from robust_clip.models.pretrained.checkpoint import Checkpoint
from robust_clip.models.pretrained.embeddings import Patches
from robust_clip.models.pretrained.hub import Snapshot
from robust_clip.models.pretrained.tensors import Unsupported

# What transformers assumes where a preprocessor_config.json is silent, by the processor it names.
_VIT = {"size": 224, "resample": 2, "image_mean": 0.5, "image_std": 0.5}
_BIT = {
    "size": 224,
    "crop_size": 224,
    "do_center_crop": True,
    "resample": 3,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_CONVNEXT: dict[str, Any] = _VIT | {"size": 384, "crop_pct": 224 / 256, "resample": 3}
# A longer strip is cut to this before it is resized, or a thin banner would take gigabytes.
_LONGEST_RATIO = 16
# A list may name millions of files, whose paths are made this many at a time.
_CHECKED_TOGETHER = 4096
_PROCESSORS: dict[str, dict[str, Any]] = {"ViT": _VIT, "Bit": _BIT, "ConvNext": _CONVNEXT}


@dataclasses.dataclass(frozen=True)
class Crop:
    """How a picture becomes a square of bytes, and how those are standardised.

    Attributes:
      side: That of the square, in pixels.
      resized: What the picture is resized to before its centre is cut out.
      stretches: Whether both sides become `resized`, or the shorter one and the other in step.
      resample: The number of Pillow's filter.
      mean: Of each colour, in levels from 0 to 255, as is `deviation`.
    """

    side: int
    resized: int
    stretches: bool = True
    resample: int = Image.Resampling.BILINEAR.value
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    deviation: tuple[float, ...] = (1.0, 1.0, 1.0)

    @staticmethod
    def of(checkpoint: Checkpoint, side: int | None = None) -> "Crop":
        """As the model's own preprocessing has it, scaled to `side` if that is given."""
        snapshot, patch = checkpoint.snapshot, checkpoint.reading(Patches).patch
        if side and side % patch:
            below = max(1, side // patch) * patch
            raise InputError(
                f"--image_size={side}: {snapshot.name} cuts pictures into patches of {patch} "
                f"pixels, so give a multiple of that, such as {below} or {below + patch}."
            )
        usual = "ViT" if checkpoint.config["model_type"] == "vit" else "Bit"
        return Crop.of_processor(snapshot, usual, side)

    @staticmethod
    def of_processor(snapshot: Snapshot, usual: str, side: int | None) -> "Crop":
        """`usual` is the processor of a model whose files name none."""
        stored = snapshot.read("preprocessor_config.json")
        if snapshot.as_transformers:
            stored = snapshot.read("processor_config.json").get("image_processor") or stored
        if not stored:
            raise Unsupported(
                f"{snapshot.name} has no preprocessor_config.json to say how it takes pictures. "
                "Save its image processor beside its weights."
            )
        kind = stored.get("image_processor_type") or stored.get("feature_extractor_type") or usual
        kind = re.sub("(ImageProcessor|FeatureExtractor).*", "", kind)
        if kind not in _PROCESSORS:
            raise Unsupported(
                f"{snapshot.name} takes pictures through {kind}'s processor, and those that run "
                f"here are {listing(_PROCESSORS)}."
            )
        options = _PROCESSORS[kind] | {k: v for k, v in stored.items() if v is not None}
        size = options["size"]
        resized = _side(size, snapshot)
        stretches = kind == "ViT" if isinstance(size, int) else "shortest_edge" not in size
        own = (
            _side(options.get("crop_size"), snapshot) if options.get("do_center_crop") else resized
        )
        if snapshot.as_transformers:
            if not options.get("do_resize", True) and not side:
                raise Unsupported(
                    f"{snapshot.name} takes pictures without resizing them (do_resize), and here "
                    f"they need one size. To resize them, give --image_size, such as {own}."
                )
            if odd := _unfollowed(kind, options, own != resized):
                raise Unsupported(
                    f"{snapshot.name} prepares pictures in a way that does not run here: its "
                    f"{odd} is {options[odd]}."
                )
        if kind == "ConvNext":  # It cuts a border off small pictures, and stretches large ones.
            stretches = own >= _CONVNEXT["size"]
            resized = own if stretches else int(own / options["crop_pct"])
        level = options.get("rescale_factor", 1 / 255) if options.get("do_rescale", True) else 1
        moments = options["image_mean"], options["image_std"]
        mean, deviation = (
            tuple((np.broadcast_to(values, 3) / level).tolist())
            for values in (moments if options.get("do_normalize", True) else (0, 1))
        )
        side = side or own
        resized = round(resized * side / own)
        return Crop(side, resized, stretches, options["resample"], mean, deviation)

    @staticmethod
    def usual(side: int | None, own_side: int | None = None) -> "Crop":
        """For a model trained from scratch: as for ImageNet, the middle 224 of 256 pixels.

        A set that is published as squares of `own_side` pixels has no border to lose.
        """
        side = side or own_side or 224
        return Crop(side, side if own_side else round(side * 256 / 224), stretches=False)

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Crop":
        crop = Crop(**stored)
        return dataclasses.replace(crop, mean=tuple(crop.mean), deviation=tuple(crop.deviation))

    def to_json(self) -> dict[str, object]:
        return {k: list(v) if isinstance(v, tuple) else v for k, v in vars(self).items()}

    def __call__(self, image: Image.Image) -> np.ndarray:
        """[side, side, 3] bytes of an upright RGB image."""
        short = min(image.size)
        if not self.stretches and max(image.size) > _LONGEST_RATIO * short:
            kept = [min(length, _LONGEST_RATIO * short) for length in image.size]
            x, y = ((whole - part) // 2 for whole, part in zip(image.size, kept, strict=True))
            image = image.crop((x, y, x + kept[0], y + kept[1]))
        width, height = (
            self.resized if self.stretches else self.resized * length // short
            for length in image.size
        )
        left, top = (width - self.side) // 2, (height - self.side) // 2
        image = image.resize((width, height), self.resample)
        return np.asarray(image.crop((left, top, left + self.side, top + self.side)))

    def as_preprocessor(self) -> dict[str, object]:
        """A preprocessor_config.json under which transformers does the same."""
        crops = not self.stretches or self.resized != self.side
        square = {"height": self.resized, "width": self.resized}
        return {
            "image_processor_type": "BitImageProcessor" if crops else "ViTImageProcessor",
            "do_convert_rgb": True,
            "do_resize": True,
            "size": square if self.stretches else {"shortest_edge": self.resized},
            "resample": self.resample,
            "do_center_crop": crops,
            "crop_size": {"height": self.side, "width": self.side},
            "do_rescale": True,
            "rescale_factor": 1 / 255,
            "do_normalize": True,
            "image_mean": [round(level / 255, 9) for level in self.mean],
            "image_std": [round(level / 255, 9) for level in self.deviation],
        }


@dataclasses.dataclass(frozen=True, eq=False)
class CroppedRows:
    """Pictures that are decoded as they are read, so that memory holds only a batch of them.

    A file that cannot be read is named in a warning, noted in `damaged`, and reads as grey.

    Attributes:
      pictures: Files, Pillow images, or rows of bytes.
      deep: The values that are black and white, in pictures of over 8 bits a sample.
      drafts: Whether a JPEG may skip the detail that resizing would lose. That is far quicker for
        a large one, but is not quite what a pretrained model's own preprocessing does.
      on_white: Whether what is transparent becomes white, or keeps the colour stored under it.
      damaged: The rows whose files have failed so far.
    """

    pictures: Sequence[Picture] | Rows
    crop: Crop
    deep: Range | None = None
    drafts: bool = False
    on_white: bool = True
    damaged: set[int] = dataclasses.field(default_factory=set, init=False)

    @property
    def shape(self) -> tuple[int, ...]:
        count = (
            len(self.pictures) if isinstance(self.pictures, Sequence) else self.pictures.shape[0]
        )
        return count, self.crop.side, self.crop.side, 3

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.uint8)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        x = np.empty((len(rows), *self.shape[1:]), np.uint8)
        for place, pixels in enumerate(self._decoded(rows)):
            x[place] = pixels
        return x

    def check(self, rows: np.ndarray) -> None:
        """Opens any of these files that has not been opened, so that `damaged` covers them."""
        new = rows[~self._opened[rows]] if isinstance(self.pictures, Sequence) else rows[:0]
        with ProgressBar("checking pictures", 0, len(new), "image", delay=5) as bar:
            for start in range(0, len(new), _CHECKED_TOGETHER):
                for _ in self._decoded(new[start : start + _CHECKED_TOGETHER]):
                    bar.advance(1)

    def undecoded(self, row: int) -> bytes:
        """What a picture is made from, which is far quicker to hash than to decode."""
        (picture,) = self.pictures_at(np.array([row]))
        if not isinstance(picture, pathlib.Path):
            return picture.tobytes()
        try:
            return picture.read_bytes()
        except OSError:
            return b""

    def pictures_at(self, rows: np.ndarray) -> list[Picture]:
        if not isinstance(self.pictures, Sequence):
            return list(self.pictures[rows])
        return [self.pictures[row] for row in rows.tolist()]

    @functools.cached_property
    def _opened(self) -> np.ndarray:
        return np.zeros(self.shape[0], bool)

    def _decoded(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """In order, from as many threads as there are cores. Pillow releases Python's lock."""
        import grain  # noqa: PLC0415 - only pictures need it.

        if not len(rows):
            return
        held = self.pictures_at(rows)

        def decode(place: int) -> np.ndarray:
            return self._read(int(rows[place]), held[place])

        # Twice the cores, so that they have work while files arrive from a slow disk.
        threads = 2 * (os.cpu_count() or 1)
        options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
        yield from grain.MapDataset.range(len(rows)).map(decode).to_iter_dataset(options)
        self._opened[rows] = True

    def _read(self, row: int, picture: Picture) -> np.ndarray:
        def cropped(image: Image.Image) -> np.ndarray:
            least = self.crop.resized if self.drafts else None
            return self.crop(upright(image, least, self.deep, self.on_white).convert("RGB"))

        if not isinstance(picture, pathlib.Path):
            return with_picture(picture, cropped)
        try:
            with Image.open(picture) as image:
                return cropped(image)
        except Exception as error:  # A damaged file surfaces from Pillow as many types.
            if row not in self.damaged:
                reason = getattr(error, "strerror", None) or str(error).split(" '")[0]
                log_notes([Caution(f"{picture} cannot be read ({reason}), and is skipped.")])
            self.damaged.add(row)
            return np.full(self.shape[1:], 128, np.uint8)


def _unfollowed(kind: str, options: dict[str, Any], crops: bool) -> str | None:
    """The option, if there is one, that asks for more than a `Crop` does."""
    size = options["size"]
    keys = {key for key, value in size.items() if value} if isinstance(size, dict) else None
    asks_more = {
        "size": keys not in (None, {"shortest_edge"}, {"height", "width"}),
        "pad_size": options.get("do_pad") and options.get("pad_size"),
        "crop_size": kind == "ConvNext" and crops,
        "default_to_square": isinstance(size, int)
        and options.get("default_to_square", kind == "ViT") != (kind == "ViT"),
    }
    return next((name for name, asks in asks_more.items() if asks), None)


def _side(size: object, snapshot: Snapshot) -> int:
    """A size is one number, a height and a width, or lengths by their names."""
    lengths = (
        size.values() if isinstance(size, dict) else size if isinstance(size, list) else [size]
    )
    sides: list[Any] = [length for length in lengths if length]
    if not sides or not all(isinstance(side, int) and side > 0 for side in sides):
        raise InputError(f"The image processor of {snapshot.name} has {size} for a size.")
    if len(set(sides)) != 1:
        raise Unsupported(f"{snapshot.name} takes pictures that are not square: {size}.")
    return int(sides[0])
