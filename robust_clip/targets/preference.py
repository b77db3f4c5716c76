"""Which of two items is the better one. The model gives each item a reward."""

from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from robust_clip import noise
from robust_clip.targets.target import Array, ByClass, Labels, Margin, Target, Terms


class Preference(Target):
    """The mean loss of the margins r(better) - r(worse). Cross-entropy makes it Bradley-Terry's.

    The two rewards are the logits, and the label is the better item's place: 0, unless noise or a
    check has changed it. The order of the items tells the model and the clip nothing.

    >>> labels = Labels(given=jnp.array([0]), weights=jnp.ones(1))
    >>> logits = Preference(2).logits(jnp.array([[[3.0], [1.0]]]))
    >>> Preference(2).terms(logits, labels, rc.margin, None).margins
    Array([2.], dtype=float32)
    """

    noises: ClassVar[tuple[str, ...]] = ("symmetric",)
    own_losses: ClassVar[tuple[str, ...]] = ("cdpo", "rdpo")

    @property
    def width(self) -> int:
        return 1

    def strata(self, labels: np.ndarray) -> np.ndarray:
        return np.zeros_like(labels)

    def corrupt(self, labels: np.ndarray, kind: str, rate: float, seed: int) -> np.ndarray:
        return noise.symmetric(labels, 2, rate, seed)

    def logits(self, outputs: Array) -> Array:
        return outputs[..., 0]

    def judged_as(self, labels: jax.Array) -> jax.Array:
        """All pairs are of one class. Judged by their labels, the flipped ones would be apart."""
        return jnp.zeros_like(labels)

    def terms(
        self, logits: jax.Array, labels: Labels, margin: Margin, axis_name: str | None
    ) -> Terms:
        if labels.soft is None:
            return Terms(margin(logits, labels.given), None, labels.weights)
        return Terms(margin(logits, None), None, labels.weights[:, None] * labels.soft)

    def metrics(self, logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        """Equal rewards count as half right, or a model that is constant would be perfect."""
        margins = (logits[:, 0] - logits[:, 1]) * (1 - 2 * labels)
        return {"accuracy": float(np.mean(np.sign(margins) + 1) / 2)}

    def logit_scale(self, logits: np.ndarray, labels: np.ndarray) -> float:
        return super().logit_scale(*_in_either_order(logits, labels))

    def probability_metrics(self, logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        return super().probability_metrics(*_in_either_order(logits, labels))

    def by_class(self, predicted: np.ndarray, labels: np.ndarray, names: Sequence[str]) -> ByClass:
        return ByClass({}, [])


def turned(rows: np.ndarray) -> np.ndarray:
    """Which of these rows to turn round, for whatever would learn that the first item wins."""
    return rows % 2 == 1


def _in_either_order(logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    turn = turned(np.arange(len(labels)))
    return np.where(turn[:, None], logits[:, ::-1], logits), labels ^ turn
