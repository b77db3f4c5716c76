"""Judges tags, words and pairs, by putting them as questions that have one answer for each row.

Each tag is a question of its own. All words together are one, and so are all pairs.
"""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from robust_clip.data.dataset import Rows
from robust_clip.data.labels import UNLABELLED
from robust_clip.experiment.judging import Judging, Source, Verdicts
from robust_clip.targets import Preference, Tags, Target, Tokens
from robust_clip.targets.preference import turned


def of(source: Source, labels: np.ndarray, target: Target, checked: np.ndarray | None) -> Judging:
    """The judging that suits a target."""
    kinds: dict[type, type[Judging]] = {Tags: _OfTags, Tokens: _OfWords, Preference: _OfPairs}
    return kinds.get(type(target), Judging)(source, labels, target.num_values, checked)


class _OfQuestions(Judging):
    """It has verdicts in the shape of the labels, and soft targets with an axis more."""

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.labels.shape, self.num_classes

    @property
    def keeps_labels(self) -> bool:
        return all(question.keeps_labels for question in self._questions)

    @property
    def noise(self) -> str:
        return ", ".join(sorted({question.noise for question in self._questions}))

    @property
    def distrusts_checks(self) -> bool:
        return any(question.distrusts_checks for question in self._questions)

    def warnings(self) -> list[str]:
        """Most words or tags are of one class, so agreeing no better than that proves nothing."""
        return [text for question in self._questions for text in question.on_checks()][:1]

    @functools.cached_property
    def _features(self) -> Rows:
        assert self.source.read
        return self.source.read()

    @functools.cached_property
    def _questions(self) -> list[Judging]:
        raise NotImplementedError

    def _question(self, features: Rows, select: Callable[[np.ndarray], np.ndarray]) -> Judging:
        """`select` takes the question's part of the labels, or of the checks."""
        checked = None if self.checked is None else select(self.checked)
        source = self.source._replace(read=lambda: features)
        return Judging(source, select(self.labels), self.num_classes, checked)


class _OfTags(_OfQuestions):
    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        targets = np.eye(2, dtype=self.dtype)[self._mended[rows]]
        for tag, question in zip(self._judged, self._questions, strict=True):
            targets[:, tag] = question[rows]
        return targets

    @functools.cached_property
    def verdicts(self) -> Verdicts:
        labels, sure = self._mended, np.ones(self.labels.shape, self.dtype)
        found = Verdicts(labels.copy(), sure.copy(), labels.copy(), 0 * sure, sure)
        for tag, question in zip(self._judged, self._questions, strict=True):
            for every, own in zip(found, question.verdicts, strict=True):
                every[:, tag] = own
        return found._replace(suggested=np.where(labels < 0, UNLABELLED, found.suggested))

    @functools.cached_property
    def _mended(self) -> np.ndarray:
        checked = self.labels if self.checked is None else self.checked
        return np.where(checked < 0, self.labels, checked)

    @functools.cached_property
    def _judged(self) -> np.ndarray:
        """A tag that every row has, or none, gives a judge nothing to learn from."""
        return np.flatnonzero((self.labels == 0).any(0) & (self.labels == 1).any(0))

    @functools.cached_property
    def _questions(self) -> list[Judging]:
        def of_tag(tag: int) -> Judging:
            x = self._features
            own = np.asarray(x)[:, tag] if self.source.gives_logits else x
            return self._question(own, lambda labels: labels[:, tag])

        return list(map(of_tag, self._judged))


class _OfWords(_OfQuestions):
    """Its source has a row for each word that has a label, in their order."""

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        counted = self.labels[rows] >= 0
        words = (self._starts[rows, None] + counted.cumsum(1) - 1)[counted]
        targets = np.zeros((len(rows), *self.shape[1:]), self.dtype)
        targets[counted] = self._questions[0][words]
        return targets

    @functools.cached_property
    def verdicts(self) -> Verdicts:
        def in_place(values: np.ndarray) -> np.ndarray:
            placed = np.full(self.labels.shape, UNLABELLED, values.dtype)
            placed[self.labels >= 0] = values
            return placed

        return Verdicts(*map(in_place, self._questions[0].verdicts))

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        counts = (self.labels >= 0).sum(1)
        return counts.cumsum() - counts

    @functools.cached_property
    def _questions(self) -> list[Judging]:
        return [self._question(self._features, lambda labels: labels[self.labels >= 0])]


class _OfPairs(_OfQuestions):
    """Half of the pairs are turned round, or the judge would learn that the first always wins."""

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        targets = self._questions[0][rows]
        return np.where(turned(rows)[:, None], targets[:, ::-1], targets)

    @functools.cached_property
    def verdicts(self) -> Verdicts:
        found = self._questions[0].verdicts
        return found._replace(guess=_turn(found.guess), suggested=_turn(found.suggested))

    @functools.cached_property
    def _questions(self) -> list[Judging]:
        return [self._question(_Turned(self._features), _turn)]


def _turn(labels: np.ndarray) -> np.ndarray:
    return np.where(labels < 0, labels, labels ^ turned(np.arange(len(labels))))


@dataclasses.dataclass(frozen=True)
class _Turned:
    """Of pairs: the difference of the items' features, or two logits, which also change sign."""

    rows: Rows

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.shape

    @property
    def dtype(self) -> np.dtype:
        return self.rows.dtype

    def __getitem__(self, which: np.ndarray) -> np.ndarray:
        x = self.rows[which]
        return np.where(turned(which)[:, None], -x, x)
