"""Chooses the featuriser for some data, or brings back the one that a model was stored with."""

# Some kinds are imported on demand: pandas would add a second to every start.
# ruff: noqa: PLC0415

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from robust_clip._src.errors import Incompatible, InputError
from robust_clip._src.notes import Note
from robust_clip.data import sources
from robust_clip.data.dataset import Dataset, Ids, Rows, Split
from robust_clip.data.features.arrays import ArrayFeaturiser, PixelFeaturiser
from robust_clip.data.features.featuriser import Featurised, Featuriser
from robust_clip.data.pictures import damage, pixels
from robust_clip.data.pictures.files import Listed, Pictures
from robust_clip.data.reading import COLUMN_FLAGS, DEFAULT_READING, Reading

# Up to this many pixels a side, `fit` learns from the pixels unless it is given a model's name.
_THUMBNAIL = 40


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
    is_table, target = raw.layout.kind == "table", raw.layout.target
    if begun and begun.layout.kind != raw.layout.kind:
        begun = None
    if not is_table and (named := [flag for flag in COLUMN_FLAGS if getattr(reading, flag)]):
        raise InputError(f"--{named[0]} names columns, and this data is not a table.")
    if target == "tokens" and is_table:
        from robust_clip.data.features.words import WordFeaturiser

        assert begun is None or isinstance(begun, WordFeaturiser)
        return WordFeaturiser.fit(raw, reading, pretrained, begun)
    if target == "tokens" and (pretrained or reading.encoder not in (None, "auto", "none")):
        raise Incompatible("A pretrained model reads lists of words, and this data is arrays.")
    fit = functools.partial(_of_examples, begun=begun, pretrained=pretrained, audit=audit)
    if target == "preference":
        from robust_clip.data.features import pairs

        if is_table and not pretrained and not reading.encoder:
            raise Incompatible(
                "Pairs of texts need a pretrained model: --model=hf:NAME to fine-tune it, or "
                "--encoder=auto for its features. --encoder=none counts words."
            )
        return pairs.featurise(raw, reading, fit)
    return _with_labels_of(raw, fit(raw.with_strata(), reading))


def _with_labels_of(raw: Dataset, found: Featurised) -> Featurised:
    """Gives back the labels for which strata stood in."""
    if raw.layout.target is None:
        return found

    def as_read(split: Split | None, of_raw: Split | None) -> Split | None:
        return split and of_raw and split.relabel(of_raw.labels)

    return dataclasses.replace(
        found,
        train=found.train.relabel(raw.train.labels),
        test=as_read(found.test, raw.test),
        validation=as_read(found.validation, raw.validation),
        noisy_labels=raw.noisy_labels,
    )


def _of_examples(
    raw: Dataset, reading: Reading, begun: Featuriser | None, pretrained: str | None, audit: bool
) -> Featurised:
    examples, is_table = raw.examples, raw.layout.kind == "table"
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
    from robust_clip.data.features import pairs, roles
    from robust_clip.data.tables.table import Table

    groups = roles.find_all(raw.train.store_as(Table), reading.group, "group")
    of_labels = {name: getattr(raw.layout, name) for name in ("target", "multi_hot", "spaced_tags")}
    layout = dataclasses.replace(earlier.layout, **of_labels)
    earlier = dataclasses.replace(earlier, groups=groups, layout=layout)
    if raw.layout.target == "tokens":
        return featurise(raw, reading, earlier)
    if raw.layout.target == "preference":
        return pairs.featurise(raw, reading, lambda items, _: _under(earlier, items))
    return _under(earlier, raw)


def _under(featuriser: Featuriser, raw: Dataset) -> Featurised:
    layout = dataclasses.replace(featuriser.layout, text_labels=raw.layout.text_labels)
    featuriser, notes = dataclasses.replace(featuriser, layout=layout), list[Note]()
    return featuriser.applied_to(raw, featuriser.transform(raw.examples, notes, "The data"), notes)


def restore(stored: dict[str, Any], shape: Sequence[int]) -> Featuriser:
    """The featuriser whose `to_json` this is. Only here do the stored keys tell the kind.

    It checks the folder of a pretrained model once, so restore it anew for each command.
    """
    if stored.get("target") == "preference":
        shape = shape[1:]  # It makes the features of one item.
    if "words" in stored:
        from robust_clip.data.features.words import WordFeaturiser

        return WordFeaturiser.from_json(stored, shape)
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


class NewExamples(NamedTuple):
    """Examples to predict for.

    Attributes:
      split: Their features. Its labels say nothing but, for words, where those are.
      notes: On how they were read.
      ids: The name of each file, or of each word.
    """

    split: Split
    notes: list[Note]
    ids: Ids | None = None


def read_features(
    source: object, data_dir: str | None, featuriser: Featuriser, reading: Reading = DEFAULT_READING
) -> NewExamples:
    columns = [column.name for column in featuriser.columns]
    examples, notes = sources.read_examples(source, data_dir, featuriser.layout, columns, reading)
    name, target = source if isinstance(source, str) else "x", featuriser.layout.target
    x: Rows
    if target == "preference":
        from robust_clip.data.features import pairs

        x = pairs.transform(featuriser, examples, notes, name)
    else:
        x = featuriser.transform(examples, notes, name)
    split = Split.whole(x, np.zeros(x.shape[0], np.int32))
    if target == "tokens":
        from robust_clip.data.features import words

        sentences = words.sentences_of(examples)
        every = None if sentences is None else ("word", [w for own in sentences for w in own])
        return NewExamples(split.relabel(np.where(words.at_words(split), 0, -1)), notes, every)
    split, damaged = damage.readable(split)
    ids = examples.ids if isinstance(examples, Pictures) else None
    if damaged and not (ids and isinstance(source, str)):
        # Nothing would show the caller which of its rows the predictions belong to.
        raise InputError(f"{damaged[0]} is not a readable image. Replace or remove it.")
    if damaged and ids:
        ids = ids[0], [ids[1][row] for row in split.rows]
    return NewExamples(split, [*notes, *damage.warnings(damaged)], ids)
