"""The featurisers that need no model: arrays stay as they are, and pictures become their pixels."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from robust_clip._src.errors import InputError
from robust_clip._src.notes import Caution, Note
from robust_clip.data.dataset import Dataset, Examples, Rows
from robust_clip.data.features.featuriser import Featurised, Featuriser
from robust_clip.data.pictures import pixels
from robust_clip.data.pictures.crops import Crop, CroppedRows
from robust_clip.data.pictures.files import Listed, Pictures


@dataclasses.dataclass(frozen=True, kw_only=True)
class ArrayFeaturiser(Featuriser):
    """Arrays are features already.

    Attributes:
      blanked: The features that gave the labels away, and are set to 0.
    """

    blanked: Sequence[int] = ()

    @classmethod
    def fit(cls, raw: Dataset, audit: bool) -> Featurised:
        """With `audit`, it looks for features that predict the labels alone."""
        x = raw.train.store
        if not (audit and isinstance(x, np.ndarray) and x.ndim == 2):
            return cls(layout=raw.layout).applied_to(raw, x, [])
        from robust_clip.data.features import leaks  # noqa: PLC0415 - pandas is slow to import.

        found = leaks.in_array(x[raw.train.rows], raw.train.labels)
        leaking = [index for index, leak in found.items() if leak != leaks.PERFECT]
        if len(leaking) == x.shape[1]:
            leaking = []
        notes: list[Note] = [
            Caution(f"Feature {index} is {found[index]}, so it is left out.") for index in leaking
        ]
        perfect = tuple(f"Feature {index}" for index in found if index not in leaking)
        self = cls(layout=raw.layout, blanked=leaking)
        return self.applied_to(dataclasses.replace(raw, perfect=perfect), self._blank(x), notes)

    def transform(self, examples: Examples, notes: list[Note], source: str) -> Rows:
        x = arrays_or_pictures(examples, source)
        if isinstance(x, Pictures):
            x = _resized(x, self, source)
        return self._blank(self._checked(x, source))

    def to_json(self) -> dict[str, object]:
        return super().to_json() | ({"blanked": list(self.blanked)} if self.blanked else {})

    @classmethod
    def from_json(cls, stored: dict[str, Any], shape: Sequence[int]) -> Self:
        return cls(**cls._shared_fields(stored, shape), blanked=stored.get("blanked", ()))

    def _blank(self, x: Rows) -> Rows:
        if not self.blanked:
            return x
        return np.where(np.isin(range(x.shape[1]), self.blanked), 0, x[np.arange(x.shape[0])])


@dataclasses.dataclass(frozen=True, kw_only=True)
class PixelFeaturiser(Featuriser):
    """Pictures as bytes [N, height, width, channels].

    Attributes:
      crop: How they are streamed. With None, all are resized to `shape` and held in memory.
    """

    crop: Crop | None = None

    @classmethod
    def fit(cls, raw: Dataset, survey: pixels.Survey, notes: list[Note]) -> Featurised:
        """At their typical size, and in grey if none of the training folder's has any colour."""
        root = raw.train.store_as(Pictures).root
        stores: list[Examples] = [split.store for split in (raw.train, raw.test) if split]
        splits = [s.files for s in stores if isinstance(s, Pictures) and s.root == root]
        size, count = pixels.common_size(survey.sizes, notes), len(splits[0])
        x = pixels.read_images([f for files in splits for f in files], (*size, 3), survey.deep)
        channels = 1 if (x == x[..., :1]).all() else 3
        x = np.ascontiguousarray(x[:count, ..., :channels])
        return cls(layout=raw.layout, deep=survey.deep).applied_to(raw, x, notes)

    @classmethod
    def fit_streamed(cls, raw: Dataset, side: int | None) -> Featurised:
        pictures = raw.train.store_as(Pictures)
        crop = Crop.usual(side, pictures.own_side if isinstance(pictures, Listed) else None)
        notes: list[Note] = [
            f"Pictures are streamed at {crop.side}x{crop.side} pixels (--image_size)."
        ]
        deep = pixels.depth(pictures.files, notes)
        x = CroppedRows(pictures.files, crop, deep, drafts=True)
        return cls(layout=raw.layout, crop=crop, deep=deep).applied_to(raw, x, notes)

    @property
    def streams(self) -> bool:
        return self.crop is not None

    def transform(self, examples: Examples, notes: list[Note], source: str) -> Rows:
        x = arrays_or_pictures(examples, source)
        if isinstance(x, Pictures) and self.crop:
            x = CroppedRows(x.files, self.crop, self.deep, drafts=True)
        elif isinstance(x, Pictures):
            x = _resized(x, self, source)
        return self._checked(x, source)

    def to_json(self) -> dict[str, object]:
        streamed = {"crop": self.crop.to_json(), "range": None} if self.crop else {}
        return streamed | super().to_json()

    @classmethod
    def from_json(cls, stored: dict[str, Any], shape: Sequence[int]) -> Self:
        crop = Crop.from_json(stored["crop"]) if "crop" in stored else None
        return cls(**cls._shared_fields(stored, shape), crop=crop)


def arrays_or_pictures(examples: Examples, source: str) -> Rows | Pictures:
    """Refuses a table, and a folder with no picture in it."""
    if not isinstance(examples, Rows | Pictures):
        raise InputError(f"{source} does not suit this model, which needs arrays or images.")
    if isinstance(examples, Pictures) and not examples.files:
        raise InputError(f"{source} holds no images.")
    return examples


def _resized(pictures: Pictures, trained: Featuriser, source: str) -> np.ndarray:
    if len(trained.shape) != 3 or trained.shape[-1] not in (1, 3):
        raise InputError(f"{source} holds images, and the model was not trained on images.")
    if trained.dtype not in (None, "uint8"):
        raise InputError("This model was trained on arrays of floats; give it the same.")
    return pixels.read_images(pictures.files, trained.shape, trained.deep)
