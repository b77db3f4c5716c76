"""Turns texts and pictures into vectors, a batch at a time, and never encodes one twice."""

import contextlib
import hashlib
import pathlib
import sqlite3
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from robust_clip._src.errors import InputError, RunError
from robust_clip._src.notes import Note
from robust_clip._src.progress_bar import ProgressBar
from robust_clip.data.datasets.download import private_cache
from robust_clip.data.features import descriptors, encoders
from robust_clip.data.features.encoders import Encoder
from robust_clip.data.hints import NO_HINTS, Hints
from robust_clip.data.pictures.pixels import Range, to_pixels, upright, with_picture
from robust_clip.models.pretrained import hub

DESCRIPTORS = Encoder(name="none", revision="1")


def choose(
    asked: str, texts: Sequence[str] | None, notes: list[Note], hints: Hints = NO_HINTS
) -> Encoder | None:
    """The encoder for these texts, or with None for pictures. Text needs none."""
    what = "pictures" if texts is None else "text"
    if asked == "auto" and hub.installed():
        usual = encoders.PICTURES if texts is None else encoders.for_text(texts)
        try:
            return choose(usual, texts, notes, hints)
        except InputError as error:
            raise InputError(f"{error} Or use --encoder=none, which needs no model.") from error
    if asked not in ("auto", "none"):
        encoder = encoders.identify(asked.removeprefix("hf:"), texts is None, hints)
        notes.append(f"The encoder of the {what} is {asked}, revision {encoder['revision'][:12]}.")
        if prefix := encoder.get("prefix"):
            notes.append(f"It gets {prefix!r} before each text (--prefix).")
        return encoder
    notes.append(
        "Pictures are described by their colours, edges and textures."
        if texts is None
        else "Text is read as words and runs of characters."
    )
    if asked == "auto":
        notes.append(f"A pretrained encoder often gains some points of accuracy: {hub.INSTALL}")
    return DESCRIPTORS if texts is None else None


def of_texts(texts: Sequence[str], encoder: Encoder, notes: list[Note]) -> np.ndarray:
    encoders.note_cuts(texts, encoder, notes)
    keys = [hashlib.sha256(text.encode(errors="replace")).digest() for text in texts]
    # Texts of like length waste least on padding.
    order = sorted(range(len(texts)), key=lambda row: len(texts[row]))
    return _cached(keys, order, texts.__getitem__, encoder, lambda: encoders.load(encoder, False))


def of_pictures(pictures: Any, encoder: Encoder, deep: Range | None = None) -> np.ndarray:
    """`pictures` are files, of which None is a missing one, or an array of bytes."""
    shape = (descriptors.SIDE, descriptors.SIDE, 3)

    def prepare(image: Image.Image) -> Any:
        return (
            to_pixels(image, shape, deep)
            if encoder == DESCRIPTORS
            else upright(image, max(256, encoder.get("image_size", 0)), deep).convert("RGB")
        )

    def key(picture: Any) -> bytes:
        data = picture.read_bytes() if isinstance(picture, pathlib.Path) else picture.tobytes()
        return hashlib.sha256(data + repr((deep, getattr(picture, "shape", ()))).encode()).digest()

    def load() -> Callable[[list[Any]], np.ndarray]:
        if encoder == DESCRIPTORS:
            return lambda batch: np.stack(list(map(descriptors.describe, batch)))
        return encoders.load(encoder, True)

    rows = [row for row in range(len(pictures)) if pictures[row] is not None]
    keys = [key(pictures[row]) for row in rows]
    found = _cached(
        keys, range(len(rows)), lambda i: with_picture(pictures[rows[i]], prepare), encoder, load
    )
    vectors = np.full((len(pictures), found.shape[1]), np.nan, np.float32)
    vectors[rows] = found
    return vectors


def _cached(
    keys: list[bytes],
    order: Sequence[int],
    item: Callable[[int], Any],
    encoder: Encoder,
    load: Callable[[], Callable[[list[Any]], np.ndarray]],
) -> np.ndarray:
    """Each batch is saved as it is done, so a stopped command loses one at most."""
    name = hashlib.sha256(repr(sorted(encoder.items())).encode()).hexdigest()[:16]
    path = private_cache("embeddings") / f"{name}.sqlite"
    path.touch()
    path.chmod(0o600)
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=600)) as cache:
            cache.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB)")

            def stored(key: bytes) -> Any:
                return cache.execute("SELECT vector FROM vectors WHERE key = ?", (key,)).fetchone()

            new = list({keys[row]: row for row in order if not stored(keys[row])}.values())
            if new:
                encode = load()
                with ProgressBar("embedding", 0, len(new), "item") as bar:
                    for start in range(0, len(new), encoders.BATCH_SIZE):
                        rows = new[start : start + encoders.BATCH_SIZE]
                        vectors = map(bytes, encode(list(map(item, rows))).astype("<f4"))
                        with cache:
                            pairs = zip((keys[row] for row in rows), vectors, strict=True)
                            cache.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", pairs)
                        bar.advance(len(rows))
            return np.stack([np.frombuffer(stored(key)[0], "<f4") for key in keys])
    except sqlite3.Error as error:
        raise RunError(f"The cache {path} cannot be used ({error}). You may delete it.") from error
