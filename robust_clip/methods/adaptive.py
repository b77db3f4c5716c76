"""The automatic tau, with self-training as far as the network is seen to memorise."""

import dataclasses
import math
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from robust_clip._src import tau_rule
from robust_clip._src.margins import is_class
from robust_clip._src.numerics import divide_or_zero, replicated, widen
from robust_clip._src.randomness import stream
from robust_clip._src.tau_rule import DEFAULT_RULE, ClassClipState, TauRule
from robust_clip.methods import _beliefs
from robust_clip.methods._protocol import Batch, Setup
from robust_clip.methods._rows import at_labels, clip_weights


class AdaptiveState(NamedTuple):
    """What `Adaptive` keeps.

    Attributes:
      clip: The state of the automatic tau.
      steps: The length of the run.
      probe: Which rows are held out while memorisation is being measured.
      agreement: Fading sums, for trained rows and probe rows, of [p, rows seen].
      gap: The latest measure of memorisation.
      firmness: From 0 to 1, how far that gap shows memorisation.
      rejected: The recent share of labels that have lost half their weight.
      beliefs: Each row's moving average of its predicted probabilities.
      believed: With over 16 classes, `beliefs` has only 16 for each row, and these say which.
    """

    clip: ClassClipState
    steps: jax.Array
    probe: jax.Array
    agreement: jax.Array
    gap: jax.Array
    firmness: jax.Array
    rejected: jax.Array
    beliefs: jax.Array
    believed: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Adaptive:
    """CL-clipping (Menon et al., eq. 9) that measures memorisation, and learns from rejected rows.

    It holds a few rows out for a while. If the model gives the other rows' labels more probability
    than theirs, it is memorising, and the firmness a rises. With w the weight that the `rule`
    gives, q the row's averaged prediction, squared and normalised, and t the share of the run that
    has passed, the loss is

        w CE(label) + self_training * t * a * (1 - w) CE(q).

    Attributes:
      rule: Gives the clipping weight. Its floor is multiplied by 1 - a.
      probe_share: The share of the rows that is held out. A twentieth costs little accuracy.
        If `Setup.held_out` names rows, those serve instead.
      probe_until: The share of the run after which they are trained on too, so that none is lost.
      full_gap: The gap, beyond its standard error, at which the firmness is 1. A network that is
        still fitting clean labels shows a few hundredths, and should stay gentle.
      self_training: How hard a rejected row is pulled towards its own prediction.

    >>> method = rc.methods.Adaptive()
    >>> state = method.init(rc.methods.Setup(100, 3, steps_per_epoch=50, steps=500))
    >>> batch = rc.methods.Batch(labels=jnp.array([0, 2]), rows=jnp.array([8, 31]), step=0)
    >>> losses, state = method.apply(jnp.zeros((2, 3)), batch, state)
    >>> losses.shape, float(method.metrics(state)["firmness"])
    ((2,), 0.0)
    """

    rule: TauRule = DEFAULT_RULE
    probe_share: float = 0.05
    probe_until: float = 0.6
    full_gap: float = 0.1
    self_training: float = 2.0
    init_is_fresh: ClassVar[bool] = True

    def init(self, setup: Setup) -> AdaptiveState:
        size, beliefs = setup.num_examples, _beliefs.start(setup)
        probe = stream(setup.seed, "probe").permutation(size) < round(self.probe_share * size)
        if setup.held_out and self.probe_share:  # No more rows need be kept from the model.
            probe = np.isin(np.arange(size), setup.held_out)
        return AdaptiveState(
            clip=tau_rule.start(setup.num_judged or setup.num_classes),
            steps=jnp.float32(setup.steps),
            probe=jnp.asarray(probe),
            agreement=jnp.zeros((2, 2), jnp.float32),
            gap=jnp.float32(0),
            firmness=jnp.float32(0),
            rejected=jnp.float32(0),
            beliefs=beliefs.shares,
            believed=beliefs.classes,
        )

    def apply(
        self, logits: jax.Array, batch: Batch, state: AdaptiveState
    ) -> tuple[jax.Array, AdaptiveState]:
        logits, batch = jax.tree.map(replicated, (widen(logits), batch))
        log_softmax, labels = jax.nn.log_softmax(logits), batch.labels
        log_p, rate = at_labels(log_softmax, labels), self.rule.rate(batch.step)
        real = batch.mask & is_class(labels, logits.shape[-1]) & ~jnp.isnan(log_p)
        progress = batch.step / state.steps
        probing = progress < self.probe_until
        held = real & state.probe[batch.rows] & probing
        rule = dataclasses.replace(self.rule, floor=self.rule.floor * (1 - state.firmness))
        weights, clip = clip_weights(rule, state.clip, logits, batch, real & ~held)
        state = self._measure(state, log_p, real & ~held, held, rate, probing)

        stored = _beliefs.Beliefs(state.beliefs, state.believed)
        visits = batch.step // math.ceil(len(state.probe) / len(labels))
        own = _beliefs.read(stored, batch)
        own = _beliefs.moved(own, batch, log_softmax, self.rule.rate(visits))
        trust = self.self_training * progress * state.firmness * (1 - weights)
        losses = trust * own.cross_entropy(own.sharpened(), log_softmax) - weights * log_p

        rejected = divide_or_zero((real & (weights < 0.5)).sum(), real.sum())
        stored = _beliefs.write(stored, batch, own)
        return jnp.where(held, 0, losses), state._replace(
            clip=clip,
            rejected=(state.rejected + rate * (rejected - state.rejected)).astype(jnp.float32),
            beliefs=stored.shares,
            believed=stored.classes,
        )

    def metrics(self, state: AdaptiveState) -> dict[str, jax.Array]:
        """What it has measured, for logging."""
        return {
            "disputed_fraction": state.clip.disputed,
            "memorization_gap": state.gap,
            "firmness": state.firmness,
            "rejected_fraction": state.rejected,
            "tau": state.clip.tau,
        }

    def suspects(self, state: AdaptiveState, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each row, how little the model believes its label, and the class it believes most.

        The score is from 0 to 1. It ranks the labels, and is not the chance that one is wrong.
        """
        return _beliefs.suspects(_beliefs.Beliefs(state.beliefs, state.believed), labels)

    def _measure(
        self,
        state: AdaptiveState,
        log_p: jax.Array,
        trained: jax.Array,
        held: jax.Array,
        rate: jax.Array | float,
        probing: jax.Array | bool,
    ) -> AdaptiveState:
        p = jnp.exp(jax.lax.stop_gradient(log_p))
        sums = jnp.array([[jnp.where(rows, p, 0).sum(), rows.sum()] for rows in (trained, held)])
        agreement = ((1 - rate) * state.agreement + sums).astype(jnp.float32)
        on_trained, on_probe = divide_or_zero(agreement[:, 0], agreement[:, 1])
        # Seeing a probe row again tells little more, so it counts once.
        evidence = jnp.minimum(agreement[1, 1], state.probe.sum())
        most_variance = on_trained * jnp.maximum(1 - on_trained, 0)
        error = jnp.sqrt(divide_or_zero(most_variance, evidence))
        readable = probing & (evidence >= 1)
        gap = jnp.where(readable, on_trained - on_probe, state.gap)
        firmness = jnp.where(
            readable, jnp.clip((gap - error) / self.full_gap, 0, 1), state.firmness
        )
        return state._replace(agreement=agreement, gap=gap, firmness=firmness)
