"""Chooses the featuriser for some data, or brings back the one that a model was stored with."""

# Some kinds are imported on demand: pandas would add a second to every start.
# ruff: noqa: PLC0415

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from robust_clip._src.errors import InputError
from robust_clip._src.notes import Note
from robust_clip.data import sources
from robust_clip.data.dataset import Dataset, Ids, Split
from robust_clip.data.features.arrays import ArrayFeaturiser, PixelFeaturiser
from robust_clip.data.features.featuriser import Featurised, Featuriser
from robust_clip.data.pictures import damage, pixels
from robust_clip.data.pictures.files import Listed, Pictures
from robust_clip.data.reading import DEFAULT_READING, Reading

# Up to this many pixels a side, `fit` learns from the pixels unless it is given a model's name.
_THUMBNAIL = 40
_NAMING_COLUMNS = ("id", "group", "ignore", "categorical", "weight")


def load(
    source: object,
    data_dir: str | None = None,
    label: str | None = None,
    clean_label: str | None = None,
    reading: Reading = DEFAULT_READING,
) -> Featurised:
    """Reads a data set, and fits a featuriser to it."""
    return featurise(sources.read(source, data_dir, label, clean_label, reading), reading)


def featurise(
    raw: Dataset,
    reading: Reading = DEFAULT_READING,
    begun: Featuriser | None = None,
    *,
    pretrained: str | None = None,
    audit: bool = False,
) -> Featurised:
    """The data set as features.

    Args:
      raw: From a reader.
      reading: What the user has said of it.
      begun: What a stored run fitted to this same data. It is kept, if the data is of its kind.
      pretrained: The NAME of --model=hf:NAME. The features are then that model's inputs.
      audit: Whether labels are to be judged, so that groups, and leaks in arrays, are looked for.
    """
    examples, is_table = raw.examples, raw.layout.kind == "table"
    if begun and begun.layout.kind != raw.layout.kind:
        begun = None
    if not is_table and (named := [flag for flag in _NAMING_COLUMNS if getattr(reading, flag)]):
        raise InputError(f"--{named[0]} names columns, and this data is not a table.")
    if pretrained:
        from robust_clip.data.features.model_inputs import ModelInputs

        assert begun is None or isinstance(begun, ModelInputs)
        return ModelInputs.fit(raw, reading, pretrained, begun)
    if is_table:
        from robust_clip.data.features.tables import TableFeaturiser

        assert begun is None or isinstance(begun, TableFeaturiser)
        return TableFeaturiser.fit(raw, reading, begun, audit)

    names_a_model = reading.encoder not in (None, "auto", "none")
    if not isinstance(examples, Pictures) and not names_a_model:
        return ArrayFeaturiser.fit(raw, audit)
    if begun:
        return _under(begun, raw)
    if not reading.encoder and (isinstance(examples, Listed) or reading.image_size):
        return PixelFeaturiser.fit_streamed(raw, reading.image_size)
    notes: list[Note] = []
    deep = None
    if isinstance(examples, Pictures):
        survey = pixels.survey(examples.files, notes)
        if not names_a_model and not (reading.encoder and np.median(survey.sizes) > _THUMBNAIL):
            return PixelFeaturiser.fit(raw, survey, notes)
        deep = survey.deep
    from robust_clip.data.features.embedding import EmbeddingFeaturiser

    return EmbeddingFeaturiser.fit(raw, reading, deep, notes)


def featurise_like(earlier: Featuriser, raw: Dataset, reading: Reading) -> Featurised:
    """A table under what was fitted to another, so that saved weights find their columns in it."""
    from robust_clip.data.features import roles
    from robust_clip.data.tables.table import Table

    groups = roles.find_all(raw.train.store_as(Table), reading.group, "group")
    return _under(dataclasses.replace(earlier, groups=groups), raw)


def _under(featuriser: Featuriser, raw: Dataset) -> Featurised:
    layout = dataclasses.replace(featuriser.layout, text_labels=raw.layout.text_labels)
    featuriser, notes = dataclasses.replace(featuriser, layout=layout), list[Note]()
    return featuriser.applied_to(raw, featuriser.transform(raw.examples, notes, "The data"), notes)


def restore(stored: dict[str, Any], shape: Sequence[int]) -> Featuriser:
    """The featuriser whose `to_json` this is. Only here do the stored keys tell the kind.

    It checks the folder of a pretrained model once, so restore it anew for each command.
    """
    if "pretrained" in stored:
        from robust_clip.data.features.model_inputs import CropFeaturiser, TokenFeaturiser

        kind = CropFeaturiser if "crop" in stored["pretrained"] else TokenFeaturiser
        return kind.from_json(stored, shape)
    if stored.get("kind") == "table":
        from robust_clip.data.features.tables import TableFeaturiser

        return TableFeaturiser.from_json(stored, shape)
    if "picture_encoder" in stored:
        from robust_clip.data.features.embedding import EmbeddingFeaturiser

        return EmbeddingFeaturiser.from_json(stored, shape)
    if stored.get("kind") == "images":
        return PixelFeaturiser.from_json(stored, shape)
    return ArrayFeaturiser.from_json(stored, shape)


def read_features(
    source: object, data_dir: str | None, featuriser: Featuriser, reading: Reading = DEFAULT_READING
) -> tuple[Split, list[Note], Ids | None]:
    """The features of new examples, which need no labels; notes; and any file names."""
    columns = [column.name for column in featuriser.columns]
    examples, notes = sources.read_examples(source, data_dir, featuriser.layout, columns, reading)
    x = featuriser.transform(examples, notes, source if isinstance(source, str) else "x")
    split, damaged = damage.readable(Split.whole(x, np.zeros(x.shape[0], np.int32)))
    ids = examples.ids if isinstance(examples, Pictures) else None
    if damaged and not (ids and isinstance(source, str)):
        # Nothing would show the caller which of its rows the predictions belong to.
        raise InputError(f"{damaged[0]} is not a readable image. Replace or remove it.")
    if damaged and ids:
        ids = ids[0], [ids[1][row] for row in split.rows]
    return split, [*notes, *damage.warnings(damaged)], ids
