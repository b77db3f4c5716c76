"""What a run's judge says of its training labels, with --judge or --checked."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from robust_clip.data.dataset import Rows
from robust_clip.runs.formats import Result

if TYPE_CHECKING:
    from robust_clip.audit.judge import Judge


class Source(NamedTuple):
    """Where a judge's scores come from.

    Attributes:
      identity: What config.json records, such as an encoder's name and revision, or a file's hash.
      read: Gives the features, a row for each training example.
      gives_logits: Whether those are out-of-fold logits, which serve as the scores themselves.
    """

    identity: Mapping[str, object]
    read: Callable[[], Rows] | None
    gives_logits: bool = False


# It has nothing to read until the folds have been trained.
FOLDS = Source({"scores": "folds"}, None, gives_logits=True)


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
      labels: The given ones, or UNLABELLED.
      checked: The true class of each row that was checked, and UNLABELLED for the others.
      most_kept: Up to this many values of the targets are kept. Beyond it, each batch's are made
        again from its features.
    """

    source: Source
    labels: np.ndarray
    num_classes: int
    checked: np.ndarray | None = None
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
    def keeps_labels(self) -> bool:
        """Whether the targets are just the labels."""
        return self._judge.keeps_labels

    @property
    def noise(self) -> str:
        """The kind of noise matrix that explains the labels."""
        return self._judge.channel.noise

    @property
    def distrusts_checks(self) -> bool:
        return bool(self.on_checks())

    def on_checks(self) -> list[str]:
        """A warning if too many checks teach nothing."""
        return self._judge.warnings()

    def measures(self, truth: np.ndarray | None) -> Result:
        """What result.json says of the judge. Without the true labels, it has only estimates."""
        labelled = self.labels >= 0
        found = Verdicts(*(values[labelled] for values in self.verdicts))

        def accuracy(classes: np.ndarray) -> float | None:
            return None if truth is None else float(np.mean(classes == truth[labelled]))

        return {
            "judge_accuracy": accuracy(found.guess),
            "judge_estimated_accuracy": float(found.guess_chance.mean(dtype=float)),
            "judge_agreement": float(np.mean(found.guess == self.labels[labelled])),
            "judge_target_accuracy": accuracy(found.suggested),
            "judge_noise": self.noise,
            "judge_noise_rate": float(found.doubt.mean(dtype=float)),
        }

    def warnings(self) -> list[str]:
        found, labels = self.on_checks(), self.labels[self.labels >= 0]
        agreement = self.measures(None)["judge_agreement"]
        commonest = np.bincount(labels).max() / len(labels)
        if agreement > commonest + 2 * np.sqrt(commonest * (1 - commonest) / len(labels)):
            return found
        return [
            *found,
            f"The judge agrees with {agreement:.1%} of the labels, and always naming the commonest "
            f"class would with {commonest:.1%}. Its features may say nothing of these classes, or "
            "their rows may be in another order than the data's.",
        ]

    @functools.cached_property
    def _judge(self) -> "Judge":
        from robust_clip.audit import judge  # noqa: PLC0415 - SciPy is slow.

        assert self.source.read
        if self.source.gives_logits:
            return judge.of_logits(self.source.read(), self.labels, self.checked)
        return judge.fit(self.source.read(), self.labels, self.num_classes, self.checked)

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
