"""Chooses a pretrained encoder of text or pictures, and the library that runs it."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NotRequired, TypedDict

import numpy as np

from robust_clip._src.errors import InputError
from robust_clip._src.notes import Note
from robust_clip.data.features import jax_encoders, tokens, torch_encoders
from robust_clip.data.features.crops import Crop
from robust_clip.data.hints import NO_HINTS, Hints
from robust_clip.models.pretrained import hub
from robust_clip.models.pretrained.checkpoint import Checkpoint
from robust_clip.models.pretrained.tensors import Unsupported

ENGLISH = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
PICTURES = "facebook/dinov2-small"
BATCH_SIZE = 32


class Encoder(TypedDict):
    """What a model records of its encoder. An option that is absent is the encoder's own."""

    name: str
    revision: str
    prefix: NotRequired[str]
    max_length: NotRequired[int]
    image_size: NotRequired[int]


def for_text(texts: Sequence[str], least_share: float = 0.1) -> str:
    """The English model if the texts have enough of English's function words.

    Those of three letters or more are a quarter of English prose, and a few percent of Dutch or
    Danish. Shorter ones, such as "is", "of" and "to", are common in many languages.
    """
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS  # noqa: PLC0415 - slow.

    sample = " ".join(text[:500] for text in texts[:: 1 + len(texts) // 500])
    words = re.findall(r"[^\W\d_]+", sample.lower())
    english = sum(len(word) > 2 and word in ENGLISH_STOP_WORDS for word in words)
    return ENGLISH if english > least_share * len(words) else MULTILINGUAL


def identify(name: str, pictures: bool, hints: Hints = NO_HINTS) -> Encoder:
    """Fixes the revision, and the options that apply to this kind of input."""
    snapshot = hub.find(name)
    encoder = Encoder(name=snapshot.name, revision=snapshot.revision)
    if pictures:
        if hints.image_size:
            encoder["image_size"] = hints.image_size
        return encoder
    usual = tokens.usual_prefix(snapshot)
    if usual or hints.prefix:
        encoder["prefix"] = usual if hints.prefix is None else hints.prefix
    if hints.max_length:
        encoder["max_length"] = hints.max_length
    return encoder


def note_cuts(texts: Sequence[str], encoder: Encoder, notes: list[Note]) -> None:
    """Says how many of these texts are too long for the encoder."""
    try:
        _tokenizer(_snapshot(encoder), encoder)(texts, notes)
    except Unsupported:
        notes.append(f"{encoder['name']} may cut long texts. It does not say how many.")
    except InputError:
        pass  # Vectors that are all in the cache need no model. Otherwise `load` will say this.


def load(encoder: Encoder, pictures: bool) -> Callable[[list[Any]], np.ndarray]:
    """A function from a batch of texts, or of PIL images, to their vectors."""
    snapshot, what = _snapshot(encoder), "pictures" if pictures else "text"
    try:
        checkpoint = Checkpoint(snapshot)
        if pictures:
            return jax_encoders.of_pictures(
                checkpoint, Crop.of(checkpoint, encoder.get("image_size"))
            )
        return jax_encoders.of_text(checkpoint, _tokenizer(snapshot, encoder), BATCH_SIZE)
    except Unsupported as error:
        if "image_size" in encoder:
            raise InputError(f"--image_size needs an encoder that runs in JAX. {error}") from error
        if not torch_encoders.installed():
            raise InputError(f"{error} Others need an extra: {torch_encoders.INSTALL}") from error
    try:
        if pictures:
            return torch_encoders.of_pictures(snapshot)
        return torch_encoders.of_text(snapshot, encoder.get("max_length"), encoder.get("prefix"))
    except InputError:
        raise
    except Exception as error:  # An unsuitable model fails in many ways.
        reason = " ".join(str(error).split())
        # The end of an ImportError says what to install.
        reason = reason if isinstance(error, ImportError) else reason[:300]
        raise InputError(f"{snapshot.name} cannot encode {what}: {reason}") from error


def _snapshot(encoder: Encoder) -> hub.Snapshot:
    return hub.find_again(encoder["name"], encoder["revision"])


def _tokenizer(snapshot: hub.Snapshot, encoder: Encoder) -> tokens.Tokenizer:
    length = tokens.max_length(snapshot, encoder.get("max_length"))
    # An encoder that was stored with no prefix got only the prompt that its own files name.
    return tokens.Tokenizer(snapshot, length, encoder.get("prefix", tokens.own_prompt(snapshot)))
