"""Finds what a run's judge scores the rows by: --judge, the model's frozen features, or folds."""

# Encoders and pictures are slow to import.
# ruff: noqa: PLC0415

import dataclasses
import hashlib
import math
import pathlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from robust_clip._src.errors import InputError
from robust_clip._src.notes import Note, log_notes
from robust_clip.data.dataset import Dataset, Examples, Pairs, Rows, Split
from robust_clip.data.datasets import arrays
from robust_clip.data.features.featuriser import Column, Featurised, Featuriser
from robust_clip.data.features.scaling import Scaling
from robust_clip.data.reading import Reading
from robust_clip.experiment import folds
from robust_clip.experiment.judging import FOLDS, Source
from robust_clip.experiment.loading import Loaded
from robust_clip.experiment.settings import Settings
from robust_clip.experiment.user_code import Supplied
from robust_clip.models.pretrained import resnet

if TYPE_CHECKING:
    from robust_clip.data.features.encoders import Encoder

# The judge decomposes a square matrix of this side, which takes minutes and a few gigabytes.
MAX_WIDTH = 8192
_OWN_FEATURES = "The judge uses the model's own features, as they are before it is trained."
_SAME_FEATURES = "The judge uses the same features as the model."


def find(
    settings: Settings,
    loaded: Loaded,
    dataset: Featurised,
    train: Split,
    stored: dict[str, Any] | None,
    notes: list[Note],
) -> Source:
    """Checks the value of --judge, and computes nothing.

    Args:
      settings: The run's.
      loaded: Its data.
      dataset: The same, after --first_rows and --positive.
      train: The rows that the run learns from.
      stored: The identity with which this run began, if it has.
      notes: Is told of the choices made.
    """
    judge, featuriser = settings.judge, dataset.featuriser
    reading = dataclasses.replace(settings.reading, group=tuple(featuriser.groups or ()))
    if settings.target == "tokens":
        return _of_words(settings, loaded.raw, featuriser, train, stored, notes)
    if isinstance(pairs := train.store, Pairs):
        from robust_clip.data.features.pairs import as_items

        raw, reading = as_items(loaded.raw, reading)
        items = _of_examples(settings, raw, featuriser, train.items(), reading, stored, notes)
        index = train.items().rows.searchsorted(pairs.index[train.rows])
        read = items.read
        return items._replace(read=lambda: _Differences(read(), index)) if read else items
    if judge and (isinstance(judge, Supplied) or judge.lower().endswith(".npy")):
        used = dataset.train
        if settings.unlabelled:
            used = used.with_unlabelled(loaded.unlabelled(settings.first_rows)).in_order()
        return _of_array(judge, used, train)
    return _of_examples(settings, loaded.raw, featuriser, train, reading, stored, notes)


def _of_examples(
    settings: Settings,
    raw: Dataset,
    featuriser: Featuriser,
    train: Split,
    reading: Reading,
    stored: dict[str, Any] | None,
    notes: list[Note],
) -> Source:
    if settings.judge:
        return _of_named_encoder(settings.judge, raw, train, reading, stored, notes)
    if featuriser.pretrained and not resnet.describes(featuriser.pretrained.snapshot):
        notes.append(_OWN_FEATURES)
        return _of_own_encoder(featuriser, raw.examples, train, reading)
    is_frozen = settings.model == "linear" or reading.encoder not in (None, "none")
    if is_frozen and math.prod(train.example_shape) <= MAX_WIDTH:
        notes.append(_SAME_FEATURES)
        return Source({"scores": "inputs"}, lambda: _Standardised(train, Scaling.fit(train)))
    return _of_folds(notes)


def _of_words(
    settings: Settings,
    raw: Dataset,
    featuriser: Featuriser,
    train: Split,
    stored: dict[str, Any] | None,
    notes: list[Note],
) -> Source:
    """Its features have a row for each word that has a label."""
    from robust_clip.data.features import words
    from robust_clip.data.tables.table import Table

    is_of_words = isinstance(featuriser, words.WordFeaturiser)
    if settings.judge and not is_of_words:
        raise InputError(f"--judge={settings.judge} names an encoder, which needs lists of words.")
    if not settings.judge and not featuriser.pretrained:
        if not is_of_words and settings.model != "linear":
            return _of_folds(notes)
        notes.append(_SAME_FEATURES)
        return Source({"scores": "inputs"}, lambda: words.of_labelled(train, train))
    assert isinstance(featuriser, words.WordFeaturiser)
    encoder = dataclasses.replace(featuriser, is_frozen=True)
    if settings.judge and stored:
        encoder = words.WordFeaturiser.from_json(stored, ())
    elif settings.judge:
        encoder = words.WordFeaturiser.of(raw, settings.judge, None, is_frozen=True)
    named = f"The judge is {encoder.model.name}, revision {encoder.model.revision[:12]}."
    notes.append(named if settings.judge else _OWN_FEATURES)

    def read() -> Rows:
        states = encoder.transform(raw.train.store_as(Table).take(train.rows), [], "The data")
        return words.of_labelled(Split.whole(states, np.zeros(len(train))), train)

    return Source(encoder.to_json(), read)


def _of_folds(notes: list[Note]) -> Source:
    notes.append(
        f"The model is first trained on {folds.FOLDS} folds, to score the labels. A --judge is "
        "quicker, and often better."
    )
    return FOLDS


def _of_named_encoder(
    judge: str,
    raw: Dataset,
    train: Split,
    reading: Reading,
    stored: dict[str, Any] | None,
    notes: list[Note],
) -> Source:
    from robust_clip.data.features import embedding, media
    from robust_clip.data.features.encoders import Encoder

    examples, texts = raw.examples, None
    if (columns := media.find(raw, reading, "picture", [])) is None:
        pairs = not stored or "apart" in stored
        if (columns := media.find(raw, reading, "text", [], pairs)) is None:
            raise InputError(
                f"--judge={judge} names an encoder, which needs text or pictures. For other data, "
                f"give a .npy file of features. {media.describe(examples)}"
            )
        texts = _texts(examples, columns, train)
    joined = media.joined(texts.values()) if texts else None
    encoder = Encoder.from_json(stored) if stored else embedding.choose(judge, joined, [], reading)
    if encoder is None:
        raise InputError(f"--judge={judge}: name a pretrained encoder, or a .npy file of features.")
    if not stored and len(columns) > 1:
        encoder = dataclasses.replace(encoder, apart=True)
    notes.append(f"The judge is {encoder.model.name}, revision {encoder.model.revision[:12]}.")
    return _of_encoder(encoder, examples, columns, texts, train)


def _of_own_encoder(
    featuriser: Featuriser, examples: Examples, train: Split, reading: Reading
) -> Source:
    from robust_clip.data.features.encoders import Encoder
    from robust_clip.data.features.model_inputs import TokenFeaturiser

    model, columns = featuriser.pretrained, featuriser.columns
    assert model
    if isinstance(featuriser, TokenFeaturiser):
        prefix = featuriser.prefix or reading.prefix
        encoder = Encoder(model, prefix, reading.max_length, apart=featuriser.pair or None)
        return _of_encoder(encoder, examples, columns, _texts(examples, columns, train), train)
    return _of_encoder(
        Encoder(model, image_size=reading.image_size), examples, columns, None, train
    )


def _texts(examples: Examples, columns: Sequence[Column], train: Split) -> dict[str, list[str]]:
    from robust_clip.data.features import media

    every = {c.name: media.texts_of(examples, [c], [], "The data") for c in columns}
    return {name: [texts[row] for row in train.rows] for name, texts in every.items()}


def _of_encoder(
    encoder: "Encoder",
    examples: Examples,
    columns: Sequence[Column],
    texts: dict[str, list[str]] | None,
    train: Split,
) -> Source:
    """It encodes these texts, or with None the pictures of `train`."""
    from robust_clip.data.features import embedding, media
    from robust_clip.data.pictures import pixels

    def read() -> Rows:
        if texts is not None:
            said: list[Note] = []
            vectors = embedding.of_columns(texts, encoder, said)
            log_notes(said)
            return vectors
        found = media.pictures_of(examples, columns, "The data")
        if isinstance(found, Rows):
            return embedding.of_pictures(found[train.rows], encoder)
        chosen = [found[row] for row in train.rows]
        return embedding.of_pictures(chosen, encoder, pixels.depth(chosen, []))

    return Source(encoder.to_json(), read)


@dataclasses.dataclass(frozen=True)
class _Standardised:
    """A split's examples, as vectors."""

    split: Split
    scaling: Scaling

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.split), math.prod(self.split.example_shape)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32)

    def __getitem__(self, which: np.ndarray) -> np.ndarray:
        x = self.scaling.on_host(self.split.features(which).astype(np.float64))
        return x.reshape(len(which), self.shape[1])


@dataclasses.dataclass(frozen=True)
class _Differences:
    """For each pair, its first item's features less its second's."""

    items: Rows
    index: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.index), self.items.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return self.items.dtype

    def __getitem__(self, which: np.ndarray) -> np.ndarray:
        first, second = self.index[which].T
        return self.items[first] - self.items[second]


@dataclasses.dataclass(frozen=True)
class _Chosen:
    """Some rows of an array, which may be on a disk."""

    array: np.ndarray
    rows: np.ndarray
    name: str

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), self.array.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    def __getitem__(self, which: np.ndarray) -> np.ndarray:
        x = self.array[self.rows[which]]
        if not (finite := np.isfinite(x).all(1)).all():
            raise InputError(
                f"{self.name} has NaN or infinity in row {self.rows[which][~finite][0]}."
            )
        return x


def _of_array(judge: str, used: Split, train: Split) -> Source:
    name, path = f"--judge={judge}", pathlib.Path(judge).expanduser()
    if not isinstance(judge, Supplied) and not path.is_file():
        raise InputError(f"{name}: there is no such file.")
    array = np.asarray(judge.value) if isinstance(judge, Supplied) else arrays.read_npy(path, True)
    if array.ndim != 2 or array.dtype.kind not in "biuf" or not 0 < array.shape[1] <= MAX_WIDTH:
        raise InputError(
            f"{name} holds {array.dtype} values of shape {array.shape}. It must be numbers of "
            f"shape [examples, features], with at most {MAX_WIDTH:,} features."
        )
    size = used.store.shape[0]
    if len(array) not in (size, len(used)):
        fewer = f", or for each of the {len(used):,} that are used" if len(used) != size else ""
        raise InputError(
            f"{name} has {len(array):,} rows. It needs one for each of the {size:,} in the "
            f"training data, in their order{fewer}."
        )
    rows = train.rows if len(array) == size else used.rows.searchsorted(train.rows)
    sample = _Chosen(array, rows, name)[np.arange(0, len(rows), 1 + len(rows) // 4096)]
    identity = {"features": hashlib.sha256(sample.tobytes()).hexdigest()}
    return Source(identity, lambda: _Chosen(array, rows, name))
