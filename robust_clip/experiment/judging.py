"""--judge: finds features for the training rows, and what they say of the labels."""

import dataclasses
import functools
import hashlib
import math
import pathlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from robust_clip._src.errors import InputError
from robust_clip._src.notes import Note, log_notes
from robust_clip.data.dataset import Dataset, Rows, Split
from robust_clip.data.datasets import arrays
from robust_clip.data.reading import Reading
from robust_clip.experiment.user_code import Supplied
from robust_clip.runs.formats import Result

if TYPE_CHECKING:
    from robust_clip.audit.judge import Judge

# The judge decomposes a square matrix of this side, which takes minutes and a few gigabytes.
MAX_WIDTH = 8192


class Source(NamedTuple):
    """Where a judge's features come from.

    Attributes:
      identity: What config.json records: an encoder's name and revision, or a file's hash.
      read: Gives the features, a row for each training example.
    """

    identity: Mapping[str, object]
    read: Callable[[], Rows]


class Verdicts(NamedTuple):
    """For each training example.

    Attributes:
      guess: The likeliest class by the features alone.
      guess_chance: The chance that this is the true class, once the label has been seen.
      suggested: The likeliest class then.
      doubt: The chance then that the label is wrong.
      belief: The probability of the label by the features alone.
    """

    guess: np.ndarray
    guess_chance: np.ndarray
    suggested: np.ndarray
    doubt: np.ndarray
    belief: np.ndarray


@dataclasses.dataclass(frozen=True)
class Judging:
    """The soft targets of a training set, as rows to index. Nothing is computed until needed.

    Attributes:
      most_kept: Up to this many values of the targets are kept. Beyond it, each batch's are made
        again from its features.
    """

    source: Source
    labels: np.ndarray
    num_classes: int
    most_kept: int = 2**24

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.labels), self.num_classes

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        _, kept = self._verdicts_and_targets
        return self._judge.beliefs_and_targets(rows)[1] if kept is None else kept[rows]

    @property
    def verdicts(self) -> Verdicts:
        return self._verdicts_and_targets[0]

    @property
    def finds_noise(self) -> bool:
        """If not, the targets are the labels."""
        return self._judge.channel.noise != "none"

    def measures(self, truth: np.ndarray | None) -> Result:
        """What result.json says of the judge. Without the true labels, it has only estimates."""
        found = self.verdicts

        def accuracy(classes: np.ndarray) -> float | None:
            return None if truth is None else float(np.mean(classes == truth))

        return {
            "judge_accuracy": accuracy(found.guess),
            "judge_estimated_accuracy": float(found.guess_chance.mean(dtype=float)),
            "judge_agreement": float(np.mean(found.guess == self.labels)),
            "judge_target_accuracy": accuracy(found.suggested),
            "judge_noise": self._judge.channel.noise,
            "judge_noise_rate": float(found.doubt.mean(dtype=float)),
        }

    def warnings(self) -> list[str]:
        agreement = np.mean(self.verdicts.guess == self.labels)
        commonest, size = np.bincount(self.labels).max() / len(self.labels), len(self.labels)
        if agreement > commonest + 2 * np.sqrt(commonest * (1 - commonest) / size):
            return []
        return [
            f"The judge agrees with {agreement:.1%} of the labels, and always naming the commonest "
            f"class would with {commonest:.1%}. Its features may say nothing of these classes, or "
            "their rows may be in another order than the data's."
        ]

    @functools.cached_property
    def _judge(self) -> "Judge":
        from robust_clip.audit import judge  # noqa: PLC0415 - SciPy is slow.

        return judge.fit(self.source.read(), self.labels, self.num_classes)

    @functools.cached_property
    def _verdicts_and_targets(self) -> tuple[Verdicts, np.ndarray | None]:
        """One pass over the rows gives both. The targets are None if they are too many to keep."""
        kept = np.empty(self.shape, self.dtype) if math.prod(self.shape) <= self.most_kept else None
        parts = []
        for rows in self._judge.chunks():
            beliefs, targets = self._judge.beliefs_and_targets(rows)
            each, guess, labels = np.arange(len(rows)), beliefs.argmax(1), self.labels[rows]
            doubt, belief = 1 - targets[each, labels], beliefs[each, labels]
            parts.append(Verdicts(guess, targets[each, guess], targets.argmax(1), doubt, belief))
            if kept is not None:
                kept[rows] = targets
        return Verdicts(*map(np.concatenate, zip(*parts, strict=True))), kept


def find(
    judge: str,
    raw: Dataset,
    used: Split,
    train: Split,
    reading: Reading,
    stored: dict[str, Any] | None,
    notes: list[Note],
) -> Source:
    """Checks the value of --judge, and computes nothing.

    Args:
      judge: An encoder's name, the path of a .npy file, or an array that is `Supplied`.
      raw: The data as it was read.
      used: Its training split, after --first_rows and --positive.
      train: The part of that which the run learns from.
      reading: How the encoder is to read its inputs.
      stored: The identity with which this run began, if it has.
      notes: Is told of the choices made.
    """
    if isinstance(judge, Supplied) or judge.lower().endswith(".npy"):
        return _of_array(judge, used, train)
    from robust_clip.data.features import embedding, media  # noqa: PLC0415 - slow.
    from robust_clip.data.features.encoders import Encoder  # noqa: PLC0415
    from robust_clip.data.pictures import pixels  # noqa: PLC0415 - slow.

    examples, texts = raw.examples, None
    if (columns := media.find(raw, reading, "picture", [])) is None:
        if (columns := media.find(raw, reading, "text", [])) is None:
            raise InputError(
                f"--judge={judge} names an encoder, which needs text or pictures. For other data, "
                f"give a .npy file of features. {media.describe(examples)}"
            )
        every = media.texts_of(examples, columns, [], "The data")
        texts = [every[row] for row in train.rows]
    encoder = Encoder.from_json(stored) if stored else embedding.choose(judge, texts, [], reading)
    if encoder is None:
        raise InputError(f"--judge={judge}: name a pretrained encoder, or a .npy file of features.")
    notes.append(f"The judge is {encoder.model.name}, revision {encoder.model.revision[:12]}.")

    def read() -> Rows:
        if texts is not None:
            said: list[Note] = []
            vectors = embedding.of_texts(texts, encoder, said)
            log_notes(said)
            return vectors
        found = media.pictures_of(examples, columns, "The data")
        if isinstance(found, Rows):
            return embedding.of_pictures(found[train.rows], encoder)
        chosen = [found[row] for row in train.rows]
        return embedding.of_pictures(chosen, encoder, pixels.depth(chosen, []))

    return Source(encoder.to_json(), read)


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
