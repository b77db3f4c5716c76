"""Turns sentences of words into a pretrained model's pieces, with each label at its word's first.

A sentence that is longer than the model reads at once becomes several windows, end to end. They
overlap, and a word is labelled only in the one that gives it most context.
"""

# The library is an extra.
# ruff: noqa: PLC0415

import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from robust_clip._src.errors import Incompatible, InputError
from robust_clip._src.notes import Note
from robust_clip.data.dataset import Dataset, Examples, Split, check_decoded_size
from robust_clip.data.datasets.tokens import places_of
from robust_clip.data.features import media, roles, states, tokenizer_files, tokens
from robust_clip.data.features.featuriser import Column, Featurised, Featuriser
from robust_clip.data.features.scaling import Scaling
from robust_clip.data.labels import UNLABELLED
from robust_clip.data.list_labels import MAX_LABELS
from robust_clip.data.reading import Reading
from robust_clip.data.sequences import Sequences
from robust_clip.data.tables.conll import WORDS
from robust_clip.data.tables.table import Table
from robust_clip.models.pretrained import hub, resnet
from robust_clip.models.pretrained.checkpoint import Checkpoint
from robust_clip.models.pretrained.embeddings import PADDING, Tokens

if TYPE_CHECKING:
    import tokenizers

# A window keeps this share of itself, at each end, as context for the words in its middle.
_CONTEXT = 1 / 8
_CHUNK = 1024


@dataclasses.dataclass(frozen=True, eq=False)
class Pieces(Sequences):
    """Sentences as pieces, or as their states.

    Attributes:
      firsts: For each of `values`, whether a word is labelled there.
    """

    firsts: np.ndarray

    def at_words(self, rows: np.ndarray) -> np.ndarray:
        """[rows, length]: where the words are."""
        return Sequences(self.firsts, self.starts, self.lengths, self.length, False)[rows]


def at_words(split: Split) -> np.ndarray:
    """Which places of each row of a split are words. In the user's own arrays, all may be."""
    if isinstance(split.store, Pieces):
        return split.store.at_words(split.rows)
    return np.ones((len(split), places_of(split.example_shape, split.store.dtype)), bool)


def aligned(split: Split) -> np.ndarray:
    """A split's labels, which have a column for each word, moved to the words' places."""
    places = at_words(split)
    labels = np.full(places.shape, UNLABELLED, np.int32)
    rows, columns = np.nonzero(places)
    words = places.cumsum(1, dtype=np.int32)[rows, columns] - 1
    known = words < split.labels.shape[1]  # A row with no labels may be the longest.
    labels[rows[known], columns[known]] = split.labels[rows[known], words[known]]
    return labels


def of_labelled(features: Split, labelled: Split) -> np.ndarray:
    """[words, width]: the features of the words that have a label. Both have the same rows."""
    has_label, found = (labelled.labels >= 0)[at_words(labelled)], []
    for start in range(0, len(features), _CHUNK):
        part = features.take(slice(start, start + _CHUNK))
        if isinstance(pieces := part.store, Pieces):  # Reading rows would fill them up.
            spans = map(
                slice, pieces.starts[part.rows], (pieces.starts + pieces.lengths)[part.rows]
            )
            found += [pieces.values[span][pieces.firsts[span]] for span in spans]
        else:
            found.append(np.nan_to_num(part.features(slice(None))[at_words(part)]))
    return np.concatenate(found)[has_label]


def sentences_of(examples: Examples) -> list[list[str]] | None:
    """Each row's words, or None for arrays."""
    if not isinstance(examples, Table):
        return None
    return list(map(json.loads, examples.columns[WORDS[0]].tolist()))


@dataclasses.dataclass(frozen=True, kw_only=True)
class WordFeaturiser(Featuriser):
    """A table's words as the pieces of a `model`, in windows of `max_length`.

    Attributes:
      is_frozen: Whether the model is an --encoder, whose last states are the features.
    """

    model: hub.Pinned
    max_length: int
    is_frozen: bool = False

    @staticmethod
    def fit(
        raw: Dataset, reading: Reading, pretrained: str | None, begun: "WordFeaturiser | None"
    ) -> Featurised:
        """`pretrained` is the NAME of --model=hf:NAME."""
        name = begun.model.name if begun else pretrained or reading.encoder
        if not name or name in ("auto", "none"):
            raise Incompatible(
                "Words need a pretrained model: --model=hf:NAME to fine-tune it, or --encoder=NAME "
                "to give its states to another model. A model of your own can also take arrays."
            )
        table = dataclasses.replace(raw.train.store_as(Table), notes=[])
        declared = roles.declared(table, reading)
        self = begun or dataclasses.replace(
            WordFeaturiser.of(raw, name, reading.max_length, is_frozen=not pretrained),
            id_column=declared.id_column(table.columns),
            groups=declared.groups or None,
        )
        notes: list[Note] = [
            f"The model is {self.model.name}, revision {self.model.revision[:12]}."
        ]
        found = self.applied_to(raw, self.transform(table, notes, "The data"), notes)
        return dataclasses.replace(
            found.with_labels(aligned), ids=media.ids_of(table, self.id_column)
        )

    @staticmethod
    def of(raw: Dataset, name: str, max_length: int | None, is_frozen: bool) -> "WordFeaturiser":
        if resnet.describes(snapshot := hub.find(name)):
            raise InputError(f"{name} is a model of pictures, so it cannot read words.")
        checkpoint = Checkpoint(snapshot)
        checkpoint.reading(Tokens)
        checkpoint.check()
        return WordFeaturiser(
            layout=raw.layout,
            columns=[Column(WORDS[0], "text")],
            input_type=None if is_frozen else np.dtype(np.int32),
            model=hub.Pinned.of(snapshot),
            max_length=tokens.max_length(snapshot, max_length),
            is_frozen=is_frozen,
        )

    @property
    def pretrained(self) -> hub.Pinned | None:
        return None if self.is_frozen else self.model

    @property
    def window(self) -> int | None:
        return None if self.is_frozen else self.max_length

    @property
    def scaling(self) -> Scaling:
        return Scaling.none()

    @property
    def runs_encoder(self) -> bool:
        return self.is_frozen

    def transform(self, examples: Examples, notes: list[Note], source: str) -> Pieces:
        if not isinstance(examples, Table) or (sentences := sentences_of(examples)) is None:
            raise InputError(f"{source} does not suit this model, which reads lists of words.")
        pieces = self._pieces(sentences)
        if len(sentences) * pieces.length > MAX_LABELS:
            raise InputError(
                f"{examples.source} has {len(sentences):,} rows, and {pieces.length:,} pieces in "
                f"{examples.place([int(pieces.lengths.argmax())])}. The limit on their product is "
                f"{MAX_LABELS:,}, so divide the longest rows."
            )
        if long := np.sum(pieces.lengths > self.max_length):
            notes.append(
                f"Sentences of over {self.max_length} pieces (--max_length), which are read in "
                f"overlapping windows: {long:,}."
            )
        return self._states(pieces, source) if self.is_frozen else pieces

    def to_json(self) -> dict[str, object]:
        options = {"max_length": self.max_length, "is_frozen": self.is_frozen}
        return super().to_json() | {"words": {**self.model.to_json(), **options}}

    @classmethod
    def from_json(cls, stored: dict[str, Any], shape: Sequence[int]) -> Self:
        model = stored["words"]
        return cls(
            **cls._shared_fields(stored, shape),
            model=hub.Pinned.from_json(model),
            max_length=model["max_length"],
            is_frozen=model["is_frozen"],
        )

    def _pieces(self, sentences: list[list[str]]) -> Pieces:
        snapshot = self.model.snapshot
        tokenizer, rows = tokenizer_of(snapshot), []
        tokenizer.room(self.max_length, texts=1)  # Refuses a length that holds no word.
        for start in range(0, len(sentences), _CHUNK):
            for ids, words in _encoded(tokenizer.backend, sentences[start : start + _CHUNK]):
                rows.append(_in_windows(ids, words, self.max_length))
        ids, firsts = (np.concatenate(parts) for parts in zip(*rows, strict=True))
        if ids.max() >= snapshot.read("config.json")["vocab_size"]:
            raise InputError(
                f"The tokeniser of {snapshot.name} has more tokens than its weights do."
            )
        lengths = np.array([len(own) for own, _ in rows])
        return Pieces(ids, lengths.cumsum() - lengths, lengths, int(lengths.max()), PADDING, firsts)

    def _states(self, pieces: Pieces, source: str) -> Pieces:
        checkpoint = Checkpoint(self.model.snapshot)
        network = checkpoint.tagger(1, self.max_length).clone(stop=-2)
        check_decoded_size(f"{source}, as states,", 4 * len(pieces.values) * network.design.width)
        every = Split.whole(pieces, np.zeros(len(pieces.lengths)))
        found = states.of(network, checkpoint.params(network), every, Scaling.none())
        assert isinstance(found, Sequences)
        return dataclasses.replace(pieces, values=found.values, padding=0)


def tokenizer_of(snapshot: hub.Snapshot) -> tokenizer_files.ModelTokenizer:
    """RoBERTa tells a word from a word's later piece by the space before it, so each gets one."""
    import tokenizers

    found = tokenizer_files.load(snapshot)
    if isinstance(found.backend.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel):
        found.backend.pre_tokenizer.add_prefix_space = True
    return found


def _encoded(
    tokenizer: "tokenizers.Tokenizer", sentences: list[list[str]]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each sentence's ids, and the word that each is a piece of, or -1 for a marker."""
    for words, found in zip(
        sentences, tokenizer.encode_batch(sentences, is_pretokenized=True), strict=True
    ):
        if lost := set(range(len(words))) - set(found.word_ids):
            # A tokeniser drops a word of only spaces or control characters, but it has a label.
            stand_in = getattr(tokenizer.model, "unk_token", None) or "?"
            words = [stand_in if index in lost else word for index, word in enumerate(words)]
            found = tokenizer.encode(words, is_pretokenized=True)
        of_word = [-1 if word is None else word for word in found.word_ids]
        yield np.array(found.ids, np.int32), np.array(of_word, int)


def _in_windows(ids: np.ndarray, words: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The ids, and whether a word is labelled at each. Every window has the model's markers."""
    firsts = (words >= 0) & (words != np.append(-1, words[:-1]))
    if len(ids) <= length:
        return ids, firsts
    inner = np.flatnonzero(words >= 0)
    before, after = np.arange(inner[0]), np.arange(inner[-1] + 1, len(ids))
    room = length - len(before) - len(after)
    context, places, labelled = int(_CONTEXT * room), [], []
    for start in range(0, len(inner) - 2 * context, room - 2 * context):
        window = np.concatenate([before, inner[start : start + room], after])
        low = inner[start] + (context if start else 0)
        high = inner[start] + room - (context if start + room < len(inner) else 0)
        places.append(window)
        labelled.append(firsts[window] & (window >= low) & (window < high))
    return ids[np.concatenate(places)], np.concatenate(labelled)
