"""Any number of tags for each example. Each tag is a label of its own, of two values."""

from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from robust_clip import noise
from robust_clip._src.errors import listing
from robust_clip._src.margins import per_class
from robust_clip.metrics import average_precision
from robust_clip.targets.label_lists import LabelLists, rarest
from robust_clip.targets.target import Array, ByClass


class Tags(LabelLists):
    """The mean loss of the margins y z, for each tag's logit z (Menon et al., section 3.1).

    Labels are [examples, tags]: 1 if the example has the tag, 0 if not, and -1 if nobody knows.

    >>> from robust_clip.targets import Labels
    >>> labels = Labels(given=jnp.array([[1, 0]]), weights=jnp.ones(1))
    >>> logits = Tags(2).logits(jnp.array([[3.0, 1.0]]))
    >>> Tags(2).terms(logits, labels, rc.margin, None).margins
    Array([[ 3., -1.]], dtype=float32)
    """

    metric: ClassVar[str] = "mean_average_precision"
    heading: ClassVar[str] = "Mean average precision"
    noises: ClassVar[tuple[str, ...]] = ("symmetric", "missing")
    own_losses: ClassVar[tuple[str, ...]] = ("asl",)

    @property
    def num_values(self) -> int:
        return 2

    @property
    def num_classes(self) -> int:
        return 2 * self.num_names

    @property
    def outputs(self) -> int:
        return self.num_names

    def strata(self, labels: np.ndarray) -> np.ndarray:
        return rarest(labels == 1)

    def corrupt(self, labels: np.ndarray, kind: str, rate: float, seed: int) -> np.ndarray:
        """Symmetric noise flips any tag. A missing one was only left off."""
        flipped = noise.symmetric(labels.clip(0), 2, rate, seed)
        return np.where(labels == 1 if kind == "missing" else labels >= 0, flipped, labels)

    def logits(self, outputs: Array) -> Array:
        return per_class(outputs[..., None])

    def judged_as(self, labels: jax.Array) -> jax.Array:
        """Tag h with the value y is class 2h + y, so a rare tag is not judged by a common one."""
        return 2 * jnp.arange(self.num_names) + labels

    def metrics(self, logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        """The share of right verdicts, and means over the tags that some example has."""
        predicted, known = self.predict(logits), labels >= 0
        precisions, f1s = [], []
        for tag in np.flatnonzero((labels == 1).any(0)):
            rows = known[:, tag]
            truth, guess = labels[rows, tag], predicted[rows, tag]
            precisions.append(average_precision(logits[rows, tag, 1], truth))
            f1s.append(2 * (truth @ guess) / (truth.sum() + guess.sum()))
        return {
            "accuracy": float(np.mean(predicted == labels, where=known)),
            "mean_average_precision": float(np.mean(precisions or [0])),
            "macro_f1": float(np.mean(f1s or [0])),
        }

    def by_class(self, predicted: np.ndarray, labels: np.ndarray, names: Sequence[str]) -> ByClass:
        present, found = (labels == 1).sum(0), ((labels == 1) & (predicted == 1)).sum(0)
        recall = {
            name: float(found[tag] / present[tag]) if present[tag] else None
            for tag, name in enumerate(names)
        }
        never = np.flatnonzero((present > 0) & ~predicted.any(0)).tolist()
        lost = [repr(names[tag]) for tag in never]
        warning = (
            f"These tags never get a probability over 1/2 on the test set: {listing(lost)}. Their "
            "probabilities may still rank the examples."
        )
        return ByClass(recall, [warning] if lost else [])
