"""Turns texts into the token ids of a pretrained model."""

import functools
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from robust_clip._src.errors import InputError
from robust_clip._src.notes import Caution, Note
from robust_clip.data.features import tokenizer_files
from robust_clip.data.sequences import Sequences
from robust_clip.models.pretrained.checkpoint import Checkpoint
from robust_clip.models.pretrained.embeddings import PADDING, SECOND_SEGMENT, Tokens
from robust_clip.models.pretrained.hub import Snapshot
from robust_clip.models.pretrained.tensors import Unsupported

if TYPE_CHECKING:
    import tokenizers

# Texts are tokenised this many at a time, because the library keeps much more than their ids.
_CHUNK = 1024
# No text has longer tokens than this on average, so what lies further need not be tokenised.
_LONGEST_TOKEN = 100
_E5 = re.compile(r"(^|/)(multilingual-)?e5-(small|base|large)(-v2|-unsupervised)?$", re.I)


def own_prompt(snapshot: Snapshot) -> str:
    """What sentence-transformers puts before every text, which for most models is nothing."""
    options = snapshot.read("config_sentence_transformers.json")
    return (options.get("prompts") or {}).get(options.get("default_prompt_name"), "")


def usual_prefix(snapshot: Snapshot) -> str:
    """What a text to be classified begins with. The e5 models say so only in their cards' prose."""
    return own_prompt(snapshot) or ("query: " if _E5.search(snapshot.name) else "")


def max_length(snapshot: Snapshot, asked: int | None) -> int:
    """The length that was asked for, or else the longest that the model's files recommend."""
    try:
        most = Checkpoint(snapshot).reading(Tokens).longest
    except Unsupported:  # An encoder that PyTorch runs.
        most = snapshot.read("config.json").get("max_position_embeddings", 2**20)
    if asked and asked > most:
        raise InputError(f"--max_length={asked}: {snapshot.name} takes at most {most} tokens.")
    stated = snapshot.read("sentence_bert_config.json").get("max_seq_length")
    stated = stated or snapshot.read("tokenizer_config.json").get("model_max_length")
    return asked or int(min(stated or most, most))


def enough_of(text: str, max_length: int, from_end: bool = False) -> str:
    """Enough for `max_length` tokens. A tokeniser takes 100 bytes or more for each character."""
    if len(text) <= (most := _LONGEST_TOKEN * max_length):
        return text
    text = re.sub(r"\s{100,}", " ", text)
    return text[-most:] if from_end else text[:most]


class Tokenizer:
    """Puts `prefix` before each text or pair, and keeps `max_length` tokens, markers included."""

    def __init__(self, snapshot: Snapshot, max_length: int, prefix: str) -> None:
        found = tokenizer_files.load(snapshot)
        self._tokenizer, self._cuts_left, self._prefix = found.backend, found.cuts_left, prefix
        self._lowers = snapshot.read("sentence_bert_config.json").get("do_lower_case")
        self._name, self.max_length = snapshot.name, max_length
        self._vocabulary = snapshot.read("config.json").get("vocab_size", np.inf)
        self._second = SECOND_SEGMENT if found.marks_segments else 0
        self._room = functools.partial(found.room, max_length)
        self._room(texts=1)

    def __call__(
        self, texts: Sequence[str] | Sequence[tuple[str, str]], notes: list[Note] | None = None
    ) -> Sequences:
        """The ids of texts or of pairs. `notes` is told how many were cut."""
        ids, lengths, cut = [], list[int](), 0
        for start in range(0, len(texts), _CHUNK):
            prepared = list(map(self._prepare, texts[start : start + _CHUNK]))
            found = self._tokenizer.encode_batch(prepared)
            kept = list(map(self._ids, found))
            ids.append(np.concatenate(kept))
            lengths += map(len, kept)
            cut += sum(len(whole) > self.max_length for whole in found)
        if notes is not None:
            what = "texts" if isinstance(texts[0], str) else "pairs"
            note = (
                f"{cut:,} of {len(texts):,} {what} are cut to {self.max_length} tokens "
                "(--max_length)."
            )
            notes.append(Caution(note) if 2 * cut > len(texts) else note)
        return Sequences.of(np.concatenate(ids), np.array(lengths), self.max_length, PADDING)

    def _prepare(self, text: str | tuple[str, str]) -> str | tuple[str, str]:
        def clean(prefix: str, text: str) -> str:
            text = prefix + enough_of(text, self.max_length, self._cuts_left)
            text = text.encode(errors="replace").decode()  # A lone surrogate.
            return text.lower() if self._lowers else text

        if isinstance(text, str):
            return clean(self._prefix, text)
        return clean(self._prefix, text[0]), clean("", text[1])

    def _ids(self, whole: "tokenizers.Encoding") -> np.ndarray:
        """The library could cut a pair, but would also build every pair of the pieces left over."""
        ids = np.array(whole.ids, np.int32)
        if ids.max(initial=0) >= self._vocabulary:
            raise InputError(f"The tokeniser of {self._name} has more tokens than its weights do.")
        if self._second:
            ids[np.array(whole.type_ids) > 0] += self._second
        room = self._room(whole.n_sequences)
        if len(ids) <= self.max_length:
            return ids
        owners = np.array(whole.sequence_ids, float)  # A marker's is NaN.
        places = [np.flatnonzero(owners == text) for text in (0, 1)]
        places = [own[::-1] for own in places] if self._cuts_left else places
        counts = _longest_first(len(places[0]), len(places[1]), room)
        lost = [own[count:] for own, count in zip(places, counts, strict=True)]
        return np.delete(ids, np.concatenate(lost))


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each text keeps, if the longer loses one until both fit.

    >>> _longest_first(40, 5, room=29), _longest_first(40, 40, room=29)
    ((24, 5), (14, 15))
    """
    shorter = min(first, second, room // 2)
    return (shorter, room - shorter) if first <= second else (room - shorter, shorter)
