"""The settings of `fit`, from which its flags are made."""

import dataclasses
from typing import Annotated

from robust_clip._src import fields
from robust_clip._src.fields import Count, Flag, Seed, Text, one_of
from robust_clip.data.reading import ColumnNames, Reading
from robust_clip.runs.formats import Flags
from robust_clip.targets import OBJECTIVES


@dataclasses.dataclass(frozen=True)
class FitReading(Reading):
    """How `fit` reads a file. It differs from `train` in these fields."""

    group: Annotated[
        ColumnNames, Flag("Columns whose equal values tie rows together, as a customer does.")
    ] = ()
    # No flags here, since an encoder always has its own.
    prefix: None = None
    max_length: None = None
    image_size: None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class FitSettings:
    """All that decides a fit. config.json holds it."""

    dataset: Annotated[Text, Flag("A table, an npz file, or a folder of images.")]
    test_data: Annotated[
        Text | None, Flag("A separate file or folder to score and audit, read like --dataset.")
    ] = None
    validation_data: Annotated[
        Text | None, Flag("A second one. By default, any arrays x_val and y_val of --dataset.")
    ] = None
    data_dir: Annotated[
        Text | None, Flag("Folder, or gs:// URL, that holds or will receive a named set.")
    ] = None
    label: Annotated[
        Text | None, Flag("The column or array of labels; or a:b:c, one for each annotator.")
    ] = None
    reading: FitReading = dataclasses.field(default_factory=FitReading)
    objective: Annotated[str, one_of(*OBJECTIVES), Flag("What to optimise.")] = "accuracy"
    epochs: Annotated[Count | None, Flag("Passes over the training set.")] = None
    seed: Annotated[Seed, Flag("Fixes the folds, the training and the random sample.")] = 0
    votes: Annotated[
        Text | None, Flag("A table of item, annotator and label, in place of the labels.")
    ] = None
    decisions: Annotated[
        Text | None, Flag("A file that report.html saved. It adds to earlier decisions.")
    ] = None

    def to_json(self) -> Flags:
        stored = fields.values_of(self)
        stored.update(self.reading.to_json())
        return stored

    @staticmethod
    def from_json(stored: Flags) -> "FitSettings":
        return fields.fill(FitSettings, stored)
