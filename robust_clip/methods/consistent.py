"""Clipping, and agreement between views, so that an example with a rejected label still teaches."""

import dataclasses
from typing import Annotated, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from robust_clip._src import tau_rule
from robust_clip._src.fields import Flag, NonNegative, Share
from robust_clip._src.numerics import divide_or_zero, widen
from robust_clip._src.tau_rule import DEFAULT_RULE, ClassClipState, TauRule
from robust_clip.methods import _beliefs
from robust_clip.methods._beliefs import Beliefs
from robust_clip.methods._protocol import Batch, Net, Setup
from robust_clip.methods._rows import at_labels, clip_weights


class ConsistentState(NamedTuple):
    """What `Consistent` keeps.

    Attributes:
      clip: The state of the automatic tau.
      steps: The length of the run.
      steps_per_epoch: How many steps pass between two visits to a row.
      beliefs: Each row's moving average of what the averaged weights predict for its plain view.
      predicted: The recent mean of those predictions, for each class.
      labelled: Each class's recent share of the labels.
      sure: The recent share of the rows whose belief passed the threshold.
    """

    clip: ClassClipState
    steps: jax.Array
    steps_per_epoch: jax.Array
    beliefs: Beliefs
    predicted: jax.Array
    labelled: jax.Array
    sure: jax.Array


@dataclasses.dataclass(frozen=True)
class Consistent:
    """CL-clipping (Menon et al., eq. 9) on strong views, with FixMatch's term for rejected labels.

    The averaged weights judge each row's plain view. That belief is rescaled so that classes are
    believed as often as they are labelled, then squared and normalised, which gives q. With w the
    clipping weight, the loss on the strong view is

        w CE(label) + weight * (1 - w) * [max q > threshold] CE(q).

    A row with no label has w = 0.

    Attributes:
      rule: Gives the clipping weight.
      weight: That of the second term. Half a label's leaves the labels in charge.
      threshold: How sure a belief must be to teach. Unsure ones would lock errors in.
      rise: The second term grows with the square of time over this share of the run, for the same
        reason: early beliefs are poor.
      judge_every: Epochs between two judgements of a row. Each costs a pass through the model.
      momentum: The share of a belief that outlasts a judgement.

    >>> run = rc.train(dataset="digits", method=rc.methods.Consistent(), max_steps=2, quiet=True)
    >>> "sure_fraction" in run.result
    True
    """

    rule: TauRule = DEFAULT_RULE
    weight: Annotated[NonNegative, Flag("The weight of a row's belief.", "consistency")] = 0.5
    threshold: Annotated[Share, Flag("How sure a belief must be to teach.", "sure_above")] = 0.8
    rise: float = 0.6
    judge_every: int = 2
    momentum: float = 0.5
    init_is_fresh: ClassVar[bool] = True
    takes_unlabelled: ClassVar[bool] = True

    def init(self, setup: Setup) -> ConsistentState:
        classes = setup.num_classes
        return ConsistentState(
            clip=tau_rule.start(classes),
            steps=jnp.float32(setup.steps),
            steps_per_epoch=jnp.int32(setup.steps_per_epoch),
            beliefs=_beliefs.start(setup),
            predicted=jnp.full(classes, 1 / classes, jnp.float32),
            labelled=jnp.full(classes, 1 / classes, jnp.float32),
            sure=jnp.float32(0),
        )

    def objective(
        self, net: Net, batch: Batch, state: ConsistentState
    ) -> tuple[jax.Array, ConsistentState]:
        logits = widen(net(batch.view("strong")))
        log_softmax = jax.nn.log_softmax(logits)
        log_p, rate = at_labels(log_softmax, batch.labels), self.rule.rate(batch.step)
        real = batch.mask & ~jnp.isnan(log_p)
        weights, clip = clip_weights(self.rule, state.clip, logits, batch, real)
        no_label = batch.labels == -1
        weights, log_p = (jnp.where(no_label, 0, values) for values in (weights, log_p))
        seen = real | (batch.mask & no_label)

        def follow(mean: jax.Array, values: jax.Array, rows: jax.Array = seen) -> jax.Array:
            counted = rows[:, None] & jnp.isfinite(values)
            sums = jnp.where(counted, values - mean, 0).sum(0)
            return (mean + rate * divide_or_zero(sums, counted.sum(0))).astype(jnp.float32)

        own, plain = _beliefs.read(state.beliefs, batch), batch.view("plain")

        def judge() -> tuple[Beliefs, jax.Array]:
            judged = jax.nn.log_softmax(net.average(plain).astype(jnp.float32))
            moved = _beliefs.moved(own, batch, judged, 1 - self.momentum)
            return moved, follow(state.predicted, jnp.exp(judged))

        is_due = (batch.step // state.steps_per_epoch + 1) % self.judge_every == 0
        own, predicted = jax.lax.cond(is_due, judge, lambda: (own, state.predicted))
        labelled = follow(state.labelled, jax.nn.one_hot(batch.labels, len(predicted)), real)
        targets = own.sharpened(prior=divide_or_zero(labelled, predicted))
        is_sure = targets.max(1) > self.threshold
        risen = jnp.minimum(divide_or_zero(batch.step, self.rise * state.steps), 1) ** 2
        trust = self.weight * (risen if self.rise else 1) * (1 - weights) * is_sure
        losses = trust * own.cross_entropy(targets, log_softmax) - weights * log_p
        return losses, state._replace(
            clip=clip,
            beliefs=_beliefs.write(state.beliefs, batch, own),
            predicted=predicted,
            labelled=labelled,
            sure=follow(state.sure, 1.0 * is_sure[:, None])[0],
        )

    def metrics(self, state: ConsistentState) -> dict[str, jax.Array]:
        """What it has measured, for logging."""
        return {
            "disputed_fraction": state.clip.disputed,
            "sure_fraction": state.sure,
            "tau": state.clip.tau,
        }

    def suspects(self, state: ConsistentState, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each row, how little the model believes its label, and the class it believes most."""
        return _beliefs.suspects(state.beliefs, labels)
