"""What tags and words have in common: each example has a list of labels."""

import abc

import jax
import jax.numpy as jnp
import numpy as np

from robust_clip._src.numerics import divide_or_zero
from robust_clip.targets.target import Labels, Margin, Target, Terms


class LabelLists(Target):
    """Labels are [examples, places]. The risk is the mean loss of those that are not negative."""

    @abc.abstractmethod
    def judged_as(self, labels: jax.Array) -> jax.Array: ...

    def terms(
        self, logits: jax.Array, labels: Labels, margin: Margin, axis_name: str | None
    ) -> Terms:
        """A hard label is one term. A soft one is a term for each value, weighted by its share."""
        weights = labels.weights[:, None] * (labels.given >= 0)
        # A loss of the user's may expect no more axes than a classifier's logits have.
        rows = logits.reshape(-1, self.num_values)
        if labels.soft is None:
            given = labels.given.clip(0)
            margins = margin(rows, given.ravel()).reshape(given.shape)
            return Terms(margins, self.judged_as(given), weights)
        classes = jax.vmap(self.judged_as, -1, -1)(jnp.indices(logits.shape)[-1])
        margins = margin(rows, None).reshape(logits.shape)
        return Terms(margins, classes, weights[..., None] * labels.soft)

    def example_means(self, values: jax.Array, labels: Labels) -> jax.Array:
        if labels.soft is not None:
            values = (labels.soft * values).sum(-1)
        counted = labels.given >= 0
        sums = jnp.where(counted, values, 0).sum(1, dtype=jnp.float32)
        return divide_or_zero(sums, counted.sum(1, dtype=jnp.float32))


def rarest(has: np.ndarray) -> np.ndarray:
    """From whether each example has each name, the rarest that it has; or one more, for none."""
    counts = np.where(has, has.sum(0, dtype=np.int32), len(has) + 1)
    return np.where(has.any(1), counts.argmin(1), has.shape[1])
