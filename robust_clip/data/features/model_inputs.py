"""What a pretrained model reads when it is fine-tuned: token ids, or pictures at its size."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from robust_clip._src.errors import InputError
from robust_clip._src.notes import Caution, Note
from robust_clip.data.dataset import Dataset, Examples, Rows
from robust_clip.data.features import media, roles, tokens
from robust_clip.data.features.featuriser import Column, Featurised, Featuriser
from robust_clip.data.features.scaling import Scaling
from robust_clip.data.pictures import pixels
from robust_clip.data.pictures.crops import Crop, CroppedRows
from robust_clip.data.reading import Reading
from robust_clip.data.tables.table import Table
from robust_clip.models.pretrained import hub, resnet
from robust_clip.models.pretrained.checkpoint import Checkpoint


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelInputs(Featuriser):
    """The inputs of the `model` that --model=hf:NAME names."""

    model: hub.Pinned

    @staticmethod
    def fit(raw: Dataset, reading: Reading, name: str, begun: "ModelInputs | None") -> Featurised:
        """Keeps the revision and the options of a run that has `begun`."""
        notes: list[Note] = []
        self = begun or _learn(raw, reading, hub.find(name), notes)
        notes.append(f"The model is {self.model.name}, revision {self.model.revision[:12]}.")
        if isinstance(self, TokenFeaturiser) and self.prefix:
            notes.append(f"It gets {self.prefix!r} before each text (--prefix).")
        found = self.applied_to(raw, self.transform(raw.examples, notes, "The data"), notes)
        ids = raw.ids or media.ids_of(raw.examples, self.id_column)
        return dataclasses.replace(found, notes=tuple(dict.fromkeys(found.notes)), ids=ids)

    @property
    def pretrained(self) -> hub.Pinned:
        return self.model


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenFeaturiser(ModelInputs):
    """A table's text, with `prefix` before it, as at most `max_length` token ids.

    Attributes:
      pair: Whether its two columns are the segments of a pair. Otherwise columns are joined.
    """

    max_length: int
    prefix: str
    pair: bool = False

    @property
    def scaling(self) -> Scaling:
        return Scaling.none()

    def transform(self, examples: Examples, notes: list[Note], source: str) -> Rows:
        tokenizer = tokens.Tokenizer(self.model.snapshot, self.max_length, self.prefix)
        read = media.pairs_of if self.pair else media.texts_of
        return tokenizer(read(examples, self.columns, notes, source), notes)

    def to_json(self) -> dict[str, object]:
        options = {"max_length": self.max_length, "prefix": self.prefix, "pair": self.pair}
        return super().to_json() | {"pretrained": {**self.model.to_json(), **options}}

    @classmethod
    def from_json(cls, stored: dict[str, Any], shape: Sequence[int]) -> Self:
        model = stored["pretrained"]
        return cls(
            **cls._shared_fields(stored, shape),
            model=hub.Pinned.from_json(model),
            max_length=model["max_length"],
            prefix=model["prefix"],
            pair=model["pair"],
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class CropFeaturiser(ModelInputs):
    """Pictures, from files, a table or an array of bytes, as the model's processor crops them.

    Attributes:
      on_white: Whether what is transparent becomes white. transformers' pipelines drop the
        transparency instead, and an export must predict there as it does here.
    """

    crop: Crop
    on_white: bool = False

    @property
    def scaling(self) -> Scaling:
        return Scaling.of_crop(self.crop)

    @property
    def streams(self) -> bool:
        return True

    def transform(self, examples: Examples, notes: list[Note], source: str) -> Rows:
        pictures = media.pictures_of(examples, self.columns, source)
        return CroppedRows(pictures, self.crop, self.deep, on_white=self.on_white)

    def to_json(self) -> dict[str, object]:
        model = {**self.model.to_json(), "crop": self.crop.to_json(), "on_white": self.on_white}
        return {"range": None, **super().to_json(), "pretrained": model}

    @classmethod
    def from_json(cls, stored: dict[str, Any], shape: Sequence[int]) -> Self:
        model = stored["pretrained"]
        return cls(
            **cls._shared_fields(stored, shape),
            model=hub.Pinned.from_json(model),
            crop=Crop.from_json(model["crop"]),
            on_white=model["on_white"],
        )


def _learn(
    raw: Dataset, reading: Reading, snapshot: hub.Snapshot, notes: list[Note]
) -> ModelInputs:
    is_resnet, examples = resnet.describes(snapshot), raw.examples
    model = resnet.PretrainedResNet.of(snapshot, 2) if is_resnet else Checkpoint(snapshot)
    reads_text = isinstance(model, Checkpoint) and model.network(2).reads_text
    columns = media.find(raw, reading, "text" if reads_text else "picture", notes)
    if columns is None:
        needed = "a column of text" if reads_text else "pictures: files, or arrays of bytes"
        raise InputError(f"{snapshot.name} reads {needed}. {media.describe(examples)}")
    id_column, groups = _id_and_groups(examples, columns, reading)
    found: ModelInputs
    if reads_text:
        found = TokenFeaturiser(
            layout=raw.layout,
            model=hub.Pinned.of(snapshot),
            max_length=tokens.max_length(snapshot, reading.max_length),
            prefix=tokens.usual_prefix(snapshot) if reading.prefix is None else reading.prefix,
            pair=len(columns) == 2,
            input_type=np.dtype(np.int32),
        )
        if len(columns) == 2:
            notes.append("The two are encoded as a pair. To choose others, or one, use --text.")
        elif len(columns) > 2:
            notes.append(
                Caution(
                    f"The {len(columns)} columns of text are joined, so the model cannot tell them "
                    "apart, and a long one may crowd out the rest. --text=A:B reads two as a pair."
                )
            )
    else:
        if isinstance(model, Checkpoint):
            crop = Crop.of(model, reading.image_size)
        else:
            crop = Crop.of_processor(snapshot, "ConvNext", reading.image_size)
        notes.append(f"Pictures are read at {crop.side}x{crop.side} pixels (--image_size).")
        pictures = media.pictures_of(examples, columns, "The data")
        deep = pixels.depth(pictures, notes)
        if pixels.any_transparent(pictures):
            notes.append(
                Caution(
                    "Some pictures have transparent parts. As in transformers, the model sees the "
                    "colour that is stored under them, so black ink on nothing may be all black. "
                    "Save such pictures on a background."
                )
            )
        found = CropFeaturiser(
            layout=raw.layout, model=hub.Pinned.of(snapshot), crop=crop, deep=deep
        )
    model.check()
    return dataclasses.replace(found, columns=columns, id_column=id_column, groups=groups or None)


def _id_and_groups(
    examples: Examples, read: Sequence[Column], reading: Reading
) -> tuple[str | None, list[str]]:
    """The id is that of --id, or else a column that is named like one, or else the pictures."""
    if not isinstance(examples, Table):
        return None, []
    declared = roles.declared(dataclasses.replace(examples, notes=[]), reading)
    unread = [name for name in examples.columns if name not in {column.name for column in read}]
    pictures = (column.name for column in read if column.type == "picture")
    return declared.id_column(unread) or next(pictures, None), declared.groups
