"""One class for each example, with every example counting the same, or every class."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from robust_clip._src.errors import Incompatible
from robust_clip._src.numerics import divide_or_zero, total
from robust_clip._src.risks import balanced_weights
from robust_clip.metrics import auc, balanced_accuracy
from robust_clip.targets.target import Combination, Labels, Margin, Target, Terms


class Classes(Target):
    """The mean loss of the examples: the risk of Menon et al., section 2.

    >>> labels = Labels(given=jnp.array([0, 1]), weights=jnp.ones(2))
    >>> Classes(2).terms(jnp.array([[3.0, 1.0], [3.0, 1.0]]), labels, rc.margin, None).margins
    Array([ 2., -2.], dtype=float32)
    """

    def strata(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def terms(
        self, logits: jax.Array, labels: Labels, margin: Margin, axis_name: str | None
    ) -> Terms:
        """A hard label is one term. A soft one is a term for each class, weighted by its share."""
        if labels.soft is None:
            return Terms(margin(logits, labels.given), labels.given, labels.weights)
        classes = jnp.indices(labels.soft.shape)[1]
        return Terms(margin(logits, None), classes, labels.weights[:, None] * labels.soft)

    def decision_logits(self, outputs: np.ndarray, threshold: float) -> np.ndarray:
        return super().decision_logits(as_scores(outputs), threshold)

    def metrics(self, logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        """Accuracy, balanced accuracy and, for two classes, AUC."""
        predicted = self.predict(logits)
        found = {
            "accuracy": float(np.mean(predicted == labels)),
            "balanced_accuracy": balanced_accuracy(predicted, labels),
        }
        if self.num_classes == 2:
            found["auc"] = auc(logits[:, 1], labels)
        return found


class BalancedError(Classes):
    """The mean over the classes of each one's mean loss, which is `rc.ber_risk`.

    >>> BalancedError(2).weights(jnp.array([0, 1, 1]), jnp.ones(3, bool), None)
    Array([1. , 0.5, 0.5], dtype=float32)
    """

    metric: ClassVar[str] = "balanced_accuracy"
    heading: ClassVar[str] = "Balanced accuracy"
    balanced: ClassVar[bool] = True
    takes_soft_labels: ClassVar[bool] = False

    def check(self, run: Combination) -> None:
        refuse_blending(run)

    def weights(self, labels: jax.Array, taught: jax.Array, axis_name: str | None) -> jax.Array:
        if taught.dtype == bool:
            return balanced_weights(labels, taught, self.num_classes, axis_name)
        # The data's weights say how much an example counts within its class.
        of_class = total(jax.ops.segment_sum(taught, labels, self.num_classes), axis_name)
        return divide_or_zero(taught, of_class[labels])


def as_scores(outputs: np.ndarray) -> np.ndarray:
    """A user's model may give two classes a logit each. Their difference is the one score."""
    return np.diff(outputs) if outputs.shape[1] == 2 else outputs


def refuse_blending(run: Combination) -> None:
    """For a risk that weighs each example by its class."""
    if run.blending:
        raise Incompatible(f"{run.blending} blends classes, so it takes only --objective=accuracy.")
