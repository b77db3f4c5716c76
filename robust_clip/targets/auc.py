"""Two classes, learnt by ranking each positive example above each negative one."""

from collections.abc import Callable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from robust_clip._src.errors import Incompatible, listing
from robust_clip._src.risks import gather
from robust_clip.metrics import best_threshold
from robust_clip.targets.classes import Classes, as_scores, refuse_blending
from robust_clip.targets.target import Combination, Labels, Margin, Terms

# A step holds several arrays with a number for each pair, and at this size each takes 256 MiB.
MAX_BATCH = 8192


class Auc(Classes):
    """The mean loss of the pairs of a positive and a negative example, which is `rc.auc_risk`.

    >>> labels = Labels(given=jnp.array([1, 0]), weights=jnp.ones(2, bool))
    >>> terms = Auc(2).terms(jnp.array([[0.0, 3.0], [0.0, 1.0]]), labels, rc.margin, None)
    >>> terms.margins[terms.weights]
    Array([2.], dtype=float32)
    """

    metric: ClassVar[str] = "auc"
    heading: ClassVar[str] = "AUC"
    balanced: ClassVar[bool] = True
    takes_soft_labels: ClassVar[bool] = False

    def check_classes(self, names: Sequence[str]) -> None:
        if len(names) > 2:
            raise Incompatible(
                f"--objective=auc needs two classes, and this data has {len(names)} "
                f"({listing(names)}). Group them with --positive, as in --positive={names[0]}, or "
                "use --objective=ber."
            )

    def check(self, run: Combination) -> None:
        if run.method_without_margins:
            raise Incompatible(
                f"{run.method_without_margins} takes --objective=accuracy or --objective=ber, not "
                "auc."
            )
        if run.loss_of_logits:
            raise Incompatible(
                "--objective=auc needs a loss of the margin, such as ce or gce, and "
                f"{run.loss_of_logits} is a loss of the logits. It takes --clip=none, global or "
                "per_example, and --objective=ber."
            )
        if run.per_example_clip:
            raise Incompatible(
                "--clip=per_example needs a gradient for each example alone, but --objective=auc "
                "pairs examples together. Use --clip=l, --clip=cl or --clip=global."
            )
        refuse_blending(run)
        if run.label_smoothing or run.example_history:
            flag = "--label_smoothing" if run.label_smoothing else "--example_history"
            raise Incompatible(
                f"--objective=auc has a margin for each pair, so it takes no {flag}."
            )
        if not 2 <= run.batch_size <= MAX_BATCH:
            raise Incompatible(
                "--objective=auc compares every pair in a batch, so --batch_size must be from 2 to "
                f"{MAX_BATCH}."
            )

    def terms(
        self, logits: jax.Array, labels: Labels, margin: Margin, axis_name: str | None
    ) -> Terms:
        """One for each pair of an example of this device's and one of any device's.

        A pair's weight is the product of its examples' weights.
        """
        scores = logits[:, 1] - logits[:, 0]
        positive, negative = (labels.weights * (labels.given == side) for side in (1, 0))
        return Terms(
            margins=scores[:, None] - gather(scores, axis_name),
            classes=None,
            weights=jnp.outer(positive, gather(negative, axis_name)),
        )

    def threshold(self, outputs: Callable[[], np.ndarray], labels: np.ndarray) -> float:
        """Adding a constant to every score changes no pair, so the training labels must fix it."""
        return best_threshold(as_scores(outputs())[labels >= 0, 0], labels[labels >= 0])
