"""Turns texts and pictures into vectors, a batch at a time, and never encodes one twice."""

import contextlib
import dataclasses
import hashlib
import pathlib
import sqlite3
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from PIL import Image

from robust_clip._src.errors import InputError, RunError
from robust_clip._src.notes import Note, about
from robust_clip._src.progress_bar import ProgressBar
from robust_clip.data.dataset import Dataset, Examples, Rows
from robust_clip.data.datasets.download import private_cache
from robust_clip.data.features import descriptors, encoders, media
from robust_clip.data.features.arrays import arrays_or_pictures
from robust_clip.data.features.encoders import Encoder
from robust_clip.data.features.featuriser import Featurised, Featuriser
from robust_clip.data.pictures.files import Pictures
from robust_clip.data.pictures.pixels import Range, to_pixels, upright, with_picture
from robust_clip.data.reading import DEFAULT_READING, Reading
from robust_clip.models.pretrained import hub

DESCRIPTORS = Encoder(hub.Pinned("none", revision="1", as_transformers=False))


@dataclasses.dataclass(frozen=True, kw_only=True)
class EmbeddingFeaturiser(Featuriser):
    """Pictures, from files or an array of bytes, as the vectors that an `encoder` gives them."""

    encoder: Encoder

    @classmethod
    def fit(
        cls, raw: Dataset, reading: Reading, deep: Range | None, notes: list[Note]
    ) -> Featurised:
        pictures = _pictures(raw.examples, "The data")
        encoder = choose(reading.encoder or "auto", None, notes, reading)
        assert encoder
        x = of_pictures(pictures, encoder, deep)
        return cls(layout=raw.layout, encoder=encoder, deep=deep).applied_to(raw, x, notes)

    @property
    def runs_encoder(self) -> bool:
        return True

    def transform(self, examples: Examples, notes: list[Note], source: str) -> Rows:
        x = of_pictures(_pictures(examples, source), self.encoder, self.deep)
        return self._checked(x, source)

    def to_json(self) -> dict[str, object]:
        return super().to_json() | {"picture_encoder": self.encoder.to_json()}

    @classmethod
    def from_json(cls, stored: dict[str, Any], shape: Sequence[int]) -> Self:
        encoder = Encoder.from_json(stored["picture_encoder"])
        return cls(**cls._shared_fields(stored, shape), encoder=encoder)


def _pictures(examples: Examples, source: str) -> Sequence[pathlib.Path] | np.ndarray:
    x = arrays_or_pictures(examples, source)
    if isinstance(x, Pictures):
        return x.files
    if len(x.shape) != 4 or x.shape[-1] not in (1, 3) or x.dtype != np.uint8:
        raise InputError(f"{source} must be text, or pictures of bytes, to go through an encoder.")
    return x if isinstance(x, np.ndarray) else x[np.arange(x.shape[0])]


def choose(
    asked: str, texts: Sequence[str] | None, notes: list[Note], reading: Reading = DEFAULT_READING
) -> Encoder | None:
    """The encoder for these texts, or with None for pictures. Text needs none."""
    what = "pictures" if texts is None else "text"
    if asked == "auto" and hub.installed():
        usual = encoders.PICTURES if texts is None else encoders.for_text(texts)
        try:
            return choose(usual, texts, notes, reading)
        except InputError as error:
            raise InputError(f"{error} Or use --encoder=none, which needs no model.") from error
    if asked not in ("auto", "none"):
        encoder = encoders.identify(asked.removeprefix("hf:"), texts is None, reading)
        notes.append(
            f"The encoder of the {what} is {asked}, revision {encoder.model.revision[:12]}."
        )
        if encoder.prefix:
            notes.append(f"It gets {encoder.prefix!r} before each text (--prefix).")
        return encoder
    notes.append(
        "Pictures are described by their colours, edges and textures."
        if texts is None
        else "Text is read as words and runs of characters."
    )
    if asked == "auto":
        notes.append(f"A pretrained encoder often gains some points of accuracy: {hub.INSTALL}")
    return DESCRIPTORS if texts is None else None


def of_columns(
    columns: Mapping[str, Sequence[str]], encoder: Encoder, notes: list[Note]
) -> np.ndarray:
    """The features of rows that have a text in each of these columns, which are given by name.

    A frozen encoder was trained on single texts, so it reads each alone. Two vectors u and v are
    followed by |u - v|, from which even a linear model can tell whether the texts agree (Reimers
    and Gurevych 2019, section 3).
    """
    if not encoder.apart:
        return of_texts(media.joined(columns.values()), encoder, notes)
    vectors, alone = [], dataclasses.replace(encoder, apart=None)
    for name, texts in columns.items():
        said: list[Note] = []
        vectors.append(of_texts(texts, alone, said))
        notes += [about(f"Column {name!r}", note) for note in said]
    if len(vectors) == 2:
        vectors.append(np.abs(vectors[0] - vectors[1]))
    return np.concatenate(vectors, 1)


def of_texts(texts: Sequence[str], encoder: Encoder, notes: list[Note]) -> np.ndarray:
    ids = encoders.tokenise(texts, encoder, notes)
    keys = [hashlib.sha256(text.encode(errors="replace")).digest() for text in texts]
    # Texts of like length waste least on padding.
    order = sorted(range(len(texts)), key=lambda row: len(texts[row]))
    return _cached(keys, order, encoder, lambda: encoders.of_text(encoder, texts, ids))


def of_pictures(
    pictures: Sequence[pathlib.Path | None] | np.ndarray,
    encoder: Encoder,
    deep: Range | None = None,
) -> np.ndarray:
    """`pictures` are files, of which None is a missing one, or an array of bytes."""
    rows = [row for row, picture in enumerate(pictures) if picture is not None]
    present = [picture for picture in pictures if picture is not None]

    def key(picture: pathlib.Path | np.ndarray) -> bytes:
        data = picture.read_bytes() if isinstance(picture, pathlib.Path) else picture.tobytes()
        return hashlib.sha256(data + repr((deep, getattr(picture, "shape", ()))).encode()).digest()

    def described(image: Image.Image) -> np.ndarray:
        return descriptors.describe(to_pixels(image, (descriptors.SIDE, descriptors.SIDE, 3), deep))

    def decoded(image: Image.Image) -> Image.Image:
        return upright(image, max(256, encoder.image_size or 0), deep).convert("RGB")

    def load() -> encoders.OfRows:
        if encoder == DESCRIPTORS:
            return lambda batch: np.stack([with_picture(present[i], described) for i in batch])
        encode = encoders.of_pictures(encoder)
        return lambda batch: encode([with_picture(present[i], decoded) for i in batch])

    found = _cached(list(map(key, present)), range(len(present)), encoder, load)
    vectors = np.full((len(pictures), found.shape[1]), np.nan, np.float32)
    vectors[rows] = found
    return vectors


def _cached(
    keys: list[bytes],
    order: Sequence[int],
    encoder: Encoder,
    load: Callable[[], encoders.OfRows],
) -> np.ndarray:
    """Each batch is saved as it is done, so a stopped command loses one at most."""
    name = hashlib.sha256(repr(sorted(encoder.to_json().items())).encode()).hexdigest()[:16]
    path = private_cache("embeddings") / f"{name}.sqlite"
    path.touch()
    path.chmod(0o600)
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=600)) as cache:
            cache.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB)")

            def stored(key: bytes) -> bytes:
                row = cache.execute("SELECT vector FROM vectors WHERE key = ?", (key,)).fetchone()
                return row[0] if row else b""

            new = list({keys[row]: row for row in order if not stored(keys[row])}.values())
            if new:
                encode = load()
                with ProgressBar("embedding", 0, len(new), "item") as bar:
                    for start in range(0, len(new), encoders.BATCH_SIZE):
                        rows = new[start : start + encoders.BATCH_SIZE]
                        vectors = map(bytes, encode(rows).astype("<f4"))
                        with cache:
                            pairs = zip((keys[row] for row in rows), vectors, strict=True)
                            cache.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", pairs)
                        bar.advance(len(rows))
            return np.stack([np.frombuffer(stored(key), "<f4") for key in keys])
    except sqlite3.Error as error:
        raise RunError(f"The cache {path} cannot be used ({error}). You may delete it.") from error
