"""Forward correction (Patrini et al., 2017)."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from robust_clip._src.fields import Flag, Part
from robust_clip._src.margins import is_class
from robust_clip._src.numerics import widen
from robust_clip.methods._protocol import Batch, Setup
from robust_clip.methods._rows import follow
from robust_clip.noise import check_matrix

_ANCHOR_PERCENTILE = 0.97


class ForwardState(NamedTuple):
    """The matrix in force, the step at which it is estimated, and each row's last softmax."""

    transition: jax.Array
    switch: jax.Array
    predictions: jax.Array


@dataclasses.dataclass(frozen=True)
class Forward:
    """-log (p T)_label, where T[i, j] is the chance that true class i is labelled j.

    Unless T is given, the run begins with plain cross-entropy, for the share `warmup` of its
    epochs. Row i of T is then the model's p on the example at the 97th percentile of p_i, and the
    same network goes on under the corrected loss. A class with under 6% of the examples takes the
    middle of its own share instead.

    >>> method = rc.methods.Forward(transition=[[0.6, 0.4], [0.0, 1.0]])
    >>> batch = rc.methods.Batch(labels=jnp.array([1]), rows=jnp.array([0]), step=0)
    >>> state = method.init(rc.methods.Setup(1, 2, steps_per_epoch=1, steps=1))
    >>> losses, state = method.apply(jnp.zeros((1, 2)), batch, state)
    >>> print(f"{losses[0]:.4f}")  # -log(0.2 + 0.5)
    0.3567
    """

    transition: np.ndarray | jax.Array | Sequence[Sequence[float]] | None = None
    warmup: Annotated[
        Part, Flag("The share of the run before it is estimated.", "forward_warmup")
    ] = 0.3
    init_is_fresh: ClassVar[bool] = True
    needs_classes: ClassVar[bool] = True  # One matrix would not suit all tags, or any pair.

    def __post_init__(self) -> None:
        if self.transition is not None:  # As tuples, so that the method can be hashed.
            rows = check_matrix(self.transition).tolist()
            object.__setattr__(self, "transition", tuple(map(tuple, rows)))

    def init(self, setup: Setup) -> ForwardState:
        classes, known = setup.num_classes, self.transition is not None
        if self.transition is not None and len(self.transition) != classes:
            raise ValueError(f"transition has {len(self.transition)} rows, for {classes} classes.")
        epochs = max(1, round(self.warmup * setup.steps / setup.steps_per_epoch))
        return ForwardState(
            jnp.asarray(self.transition if known else jnp.eye(classes), "float32"),
            jnp.int32(epochs * setup.steps_per_epoch),
            jnp.zeros((1 if known else setup.num_examples, classes), "float32"),
        )

    def apply(
        self, logits: jax.Array, batch: Batch, state: ForwardState
    ) -> tuple[jax.Array, ForwardState]:
        log_softmax, (matrix, switch, predictions) = jax.nn.log_softmax(widen(logits)), state
        if self.transition is None:
            latest, predictions = follow(predictions, batch, jnp.exp(log_softmax), 0.0)
            log_softmax += 0 * latest  # It is NaN for a row that is out of range.
            due = batch.step == switch - 1
            following = jax.lax.cond(due, anchors, lambda _: matrix, predictions)
            state = ForwardState(following, switch, predictions)
        # A label that T rules out keeps a finite loss.
        corrected = jax.nn.logsumexp(log_softmax + jnp.log(matrix.T[batch.labels] + 1e-30), -1)
        return jnp.where(is_class(batch.labels, len(matrix)), -corrected, jnp.nan), state

    def metrics(self, state: ForwardState) -> dict[str, Any]:
        """The share of wrong labels that T implies, if the true classes are equally common."""
        return {"transition_noise_rate": 1 - state.transition.diagonal().mean()}


def anchors(predictions: jax.Array) -> jax.Array:
    """The estimate of T from every row's probabilities."""

    def anchor(index: jax.Array) -> jax.Array:
        column = predictions[:, index]
        # The 97th percentile lies outside a class that has under 3% of the examples.
        rank = jnp.maximum(_ANCHOR_PERCENTILE, 1 - column.mean() / 2) * (len(column) - 1)
        return predictions[column.argsort()[rank.round().astype(int)]]

    # A class at a time, since sorting them all at once takes several times their memory.
    return jax.lax.map(anchor, jnp.arange(predictions.shape[1]))
