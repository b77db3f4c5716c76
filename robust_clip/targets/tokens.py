"""A class for each word of a sentence, such as the kind of entity that it is a part of."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar, Self

import jax
import numpy as np

from robust_clip import noise
from robust_clip._src import entities
from robust_clip._src.errors import Incompatible
from robust_clip.metrics import entity_f1
from robust_clip.targets.label_lists import LabelLists, rarest
from robust_clip.targets.target import ByClass


@dataclasses.dataclass(frozen=True)
class Tokens(LabelLists):
    """The mean loss of the words: the risk of Menon et al., section 2, with a word as an example.

    Labels are [sentences, places]. A word's label is at its first piece, and all other places have
    -1. Most of them do, so on the host the logits are only those of the words: [words, classes].

    >>> from robust_clip.targets import Labels
    >>> labels = Labels(given=jnp.array([[1, -1]]), weights=jnp.ones(1))
    >>> terms = Tokens.of(["O", "B-PER"]).terms(jnp.ones((1, 2, 2)), labels, rc.margin, None)
    >>> terms.weights
    Array([[1., 0.]], dtype=float32)
    """

    names: tuple[str, ...]
    metric: ClassVar[str] = "f1"
    heading: ClassVar[str] = "F1"
    noises: ClassVar[tuple[str, ...]] = ("symmetric", "missing")

    @classmethod
    def of(cls, names: Sequence[str]) -> Self:
        return cls(len(names), tuple(names))

    def strata(self, labels: np.ndarray) -> np.ndarray:
        return rarest(np.stack([(labels == k).any(1) for k in range(self.num_names)], 1))

    def corrupt(self, labels: np.ndarray, kind: str, rate: float, seed: int) -> np.ndarray:
        """People mistake whole entities. Where none are marked, each word moves by itself."""
        noisy, counted = labels.copy(), labels >= 0
        if entities.are_marked(self.names) and entities.OUTSIDE in self.names:
            sentences = self._sentences(labels[counted], labels)
            changed = noise.entities(sentences, rate, seed, only_missing=kind == "missing")
            noisy[counted] = [self.names.index(name) for names in changed for name in names]
        elif kind == "missing":
            raise Incompatible(
                "--noise=missing unmarks entities, so it needs labels such as B-PER."
            )
        else:
            noisy[counted] = noise.symmetric(labels[counted], self.num_names, rate, seed)
        return noisy

    def judged_as(self, labels: jax.Array) -> jax.Array:
        return labels

    def examples_of_logits(self, labels: np.ndarray) -> np.ndarray:
        return np.nonzero(labels >= 0)[0]

    def metrics(self, logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        """F1 is over entities if the labels mark them, and else the mean of the classes' own."""
        predicted, truth = self.predict(logits), labels[labels >= 0]
        if entities.are_marked(self.names):
            f1 = entity_f1(self._sentences(predicted, labels), self._sentences(truth, labels))
        else:
            both = np.bincount(np.append(predicted, truth))
            right = np.bincount(truth, predicted == truth, len(both))
            f1 = float(np.mean(2 * right[both > 0] / both[both > 0]))
        return {"accuracy": float(np.mean(predicted == truth)), "f1": f1}

    def logit_scale(self, logits: np.ndarray, labels: np.ndarray) -> float:
        return super().logit_scale(logits, labels[labels >= 0])

    def probability_metrics(self, logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        return super().probability_metrics(logits, labels[labels >= 0])

    def by_class(self, predicted: np.ndarray, labels: np.ndarray, names: Sequence[str]) -> ByClass:
        return super().by_class(predicted, labels[labels >= 0], names)

    def _sentences(self, of_words: np.ndarray, labels: np.ndarray) -> list[list[str]]:
        """The names of the words' classes, divided as `labels` are."""
        ends = (labels >= 0).sum(1).cumsum()[:-1]
        return [part.tolist() for part in np.split(np.array(self.names, object)[of_words], ends)]
