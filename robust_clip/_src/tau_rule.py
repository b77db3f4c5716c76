"""The automatic tau: eq. 9 of Menon et al., muting only as many labels as are disputed.

Clipping weighs an example by the probability p of its label. A rare or slow class has a small p
throughout, so each label is judged against the others of its own class. How many are muted follows
from the disputed share, which `disputes.py` estimates.
"""

import dataclasses
import numbers
from typing import NamedTuple

import jax
import jax.numpy as jnp

from robust_clip._src import disputes
from robust_clip._src.margins import is_class
from robust_clip._src.numerics import AxisName, Number, divide_or_zero, replicated, total

# The knee stops here, so that it is soon back if labels come to be disputed.
_LOWEST_LOG_KNEE = -12.0


class ClassClipState(NamedTuple):
    """The state of the automatic tau. Below, p is the model's probability of a label.

    Attributes:
      step: How many updates have been made.
      clipped: The weighted share of examples that the last update clipped at all.
      tau: The threshold in eq. 9 of a class that the model is typically sure of.
      disputed: The recent share of the labels that overlap between classes does not explain.
      muted: The share of cross-entropy's weight that the last update took away.
      log_knee: The log of the share of its class's confidence below which a label is clipped.
      power: How steeply a label's weight falls below that knee. Eq. 9 has 1, cross-entropy 0.
      pull: The recent mean of w (1 - p): how hard the labels that are not muted still pull.
      floor: The weight that the last update added to every muted label.
      mean_p: The recent mean of p.
      class_sum: For each class, a fading sum of p over the recent examples with that label.
      class_square: The same sum of p squared.
      log_likelihood: The recent evidence for each disputed share, at each scale of the logits.

    >>> rc.auto_cross_entropy(num_classes=10).init().class_sum.shape
    (10,)
    """

    step: jax.Array
    clipped: jax.Array
    tau: jax.Array
    disputed: jax.Array
    muted: jax.Array
    log_knee: jax.Array
    power: jax.Array
    pull: jax.Array
    floor: jax.Array
    mean_p: jax.Array
    class_sum: jax.Array
    class_square: jax.Array
    log_likelihood: jax.Array


class Observed(NamedTuple):
    """One batch as the rule sees it. The first four have one shape.

    Attributes:
      margins: Each label's margin. A soft label has one for every class.
      log_p: The log of each label's probability.
      classes: Each label's class.
      weights: How much each counts. Padding has 0.
      logits: With more than two classes, those from which the margins came.
    """

    margins: jax.Array
    log_p: jax.Array
    classes: jax.Array
    weights: jax.Array
    logits: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class TauRule:
    """How the automatic tau weighs a label: eq. 9 of Menon et al., with a tau for each class.

    The confidence of class k is c_k = E[p^2] / E[p] over the recent examples labelled k: how sure
    the model is of the labels that it believes. Cross-entropy's gradient is multiplied by

        w = min(1, tau_k p)^f,  with tau_k = 1 / (knee c_k) and f = steepness * sqrt(d).

    d is the disputed share of the labels. With none disputed, this is cross-entropy. The knee, at
    most 1, moves until the muted weight, the mean of 1 - w, is budget * d * b. The belief
    b = min(1, E[p] / (1 - d)) says how well the model has learnt the labels that are not disputed.
    Last, w is raised by floor * E[w (1 - p)], to at most 1.

    Attributes:
      window: "Recent" is about the last 1 / window of the steps so far. Such an average has the
        same shape in a run of any length, so the rule needs no horizon.
      budget: It is above 1 because a wrong label that slips through is memorised, and is then no
        longer disputed. An unsure model mutes less, since it would lock its own errors in. None
        keeps the knee at 1.
      steepness: Under eq. 9's power of 1, a network that memorises creeps up on the wrong labels.
        None keeps the power at 1.
      gain: How far the log of the knee moves in a step, for each unit by which the budget is
        missed.
      floor: In a long run, a right label that is muted outright never comes back. So each keeps a
        faint pull, which dies away with that of the others, before it can be memorised.

    >>> plain = rc.auto_cross_entropy(num_classes=3, rule=rc.TauRule.plain())
    >>> losses, state = plain.apply(jnp.zeros((2, 3)), jnp.array([0, 2]), plain.init())
    >>> print(f"{state.tau:.1f}")
    3.0
    """

    window: float = 5.0
    _: dataclasses.KW_ONLY
    budget: Number | None = 1.75
    steepness: Number | None = 4.0
    gain: float = 2.0
    floor: Number = 0.1

    @staticmethod
    def plain(window: float = 10.0) -> "TauRule":
        """Eq. 9 as it stands, so that every step follows one of the paper's bounded losses."""
        return TauRule(window, budget=None, steepness=None, floor=0.0)

    @property
    def counts_disputes(self) -> bool:
        return self.budget is not None or self.steepness is not None

    def rate(self, count: Number) -> Number:
        """How far a recent mean moves towards a new value, after `count` earlier ones."""
        return self.window / (count + self.window)

    def weigh(
        self, state: ClassClipState, observed: Observed, axis_name: AxisName = None
    ) -> tuple[jax.Array, ClassClipState]:
        """Takes in a batch, but for labels that are NaN or of no class, and gives its `caps`."""
        observed = jax.lax.stop_gradient(observed)
        usable = is_class(observed.classes, len(state.class_sum)) & ~jnp.isnan(observed.log_p)
        weights = jnp.where(usable, observed.weights, 0).astype(jnp.float32)
        rate = jnp.float32(self.rate(state.step.astype(jnp.float32)))
        state = self._observe(state, observed._replace(weights=weights), rate, axis_name)
        limits = _powers(state, observed.log_p, observed.classes)
        kept = jnp.minimum(limits, 1)
        measures = 1, 1 - kept, kept < 1 - 1e-5, kept * -jnp.expm1(observed.log_p)
        sums = jnp.stack([jnp.where(usable, weights * x, 0).sum() for x in measures])
        sums = total(sums.astype(jnp.float32), axis_name)
        is_empty, (muted, clipped, pull) = sums[0] == 0, divide_or_zero(sums[1:], sums[0])
        pull = jnp.where(is_empty, state.pull, state.pull + rate * (pull - state.pull))
        state = state._replace(
            clipped=clipped,
            muted=jnp.where(is_empty, state.muted, muted),
            pull=pull,
            floor=(self.floor * pull).astype(jnp.float32),
        )
        return limits + state.floor, state

    def _observe(
        self, state: ClassClipState, observed: Observed, rate: jax.Array, axis_name: AxisName
    ) -> ClassClipState:
        sums = *_sums(observed, len(state.class_sum)), self._evidence(observed)
        weight, square_weight, sum_p, sum_square, evidence = total(sums, axis_name)
        # Weights come in any unit, so a batch's evidence is scaled to its effective size.
        evidence *= divide_or_zero(weight, square_weight)
        log_likelihood = (1 - rate) * state.log_likelihood + evidence
        disputed = disputes.likeliest_share(log_likelihood)
        mean_p = state.mean_p + rate * (divide_or_zero(sum_p.sum(), weight) - state.mean_p)
        # The batch at hand counts, so the only recent example of its class is never clipped.
        class_sum = (1 - rate) * state.class_sum + sum_p
        class_square = (1 - rate) * state.class_square + sum_square
        log_knee = state.log_knee
        if self.budget is not None:
            allowed = self.budget * disputed * jnp.minimum(mean_p / (1 - disputed), 1)
            log_knee = jnp.clip(log_knee + self.gain * (allowed - state.muted), _LOWEST_LOG_KNEE, 0)
        power = 1.0 if self.steepness is None else self.steepness * jnp.sqrt(disputed)
        tau = divide_or_zero(class_sum.sum(), class_square.sum()) * jnp.exp(-log_knee)
        updated = state._replace(
            tau=jnp.where(class_square.sum() > 0, tau, state.tau),
            disputed=disputed,
            log_knee=log_knee,
            power=jnp.asarray(power),
            mean_p=mean_p,
            class_sum=class_sum,
            class_square=class_square,
            log_likelihood=log_likelihood - log_likelihood.max(),  # Small numbers keep more digits.
        )
        # A batch that is all padding, or NaN, tells nothing.
        state = jax.tree.map(
            lambda new, old: jnp.where(weight > 0, new, old).astype(old.dtype), updated, state
        )
        return state._replace(step=state.step + (state.step < jnp.iinfo(jnp.int32).max))

    def _evidence(self, observed: Observed) -> jax.Array:
        if not self.counts_disputes:
            return jnp.zeros((), jnp.float32)
        margins = jnp.where(observed.weights != 0, observed.margins, 0)
        if observed.logits is None or observed.logits.shape[-1] == 2:
            return disputes.of_margins(margins, observed.weights)
        return disputes.of_logits(observed.logits, margins, observed.weights)


DEFAULT_RULE = TauRule()


def start(num_classes: int) -> ClassClipState:
    """The state before the first step."""

    def zeros(*shape: int) -> jax.Array:
        return jnp.zeros(shape, jnp.float32)  # Each is its own array, so that it may be donated.

    return ClassClipState(
        step=jnp.zeros((), jnp.int32),
        clipped=zeros(),
        tau=jnp.float32(num_classes),
        disputed=zeros(),
        muted=zeros(),
        log_knee=zeros(),
        power=zeros(),
        pull=zeros(),
        floor=zeros(),
        mean_p=jnp.float32(1 / num_classes),
        class_sum=zeros(num_classes),
        class_square=zeros(num_classes),
        log_likelihood=zeros(len(disputes.SCALES), len(disputes.SHARES)),
    )


def caps(state: ClassClipState, log_p: jax.Array, classes: jax.Array) -> jax.Array:
    """The most that each label may pull, where cross-entropy's pull is 1."""
    return _powers(state, log_p, classes) + state.floor


def _powers(state: ClassClipState, log_p: jax.Array, classes: jax.Array) -> jax.Array:
    """(tau_k p)^f."""
    own_sum, own_square = (
        sums.at[replicated(classes)].get(mode="fill", fill_value=0)
        for sums in (state.class_sum, state.class_square)
    )
    log_tau = jnp.log(own_sum) - jnp.log(own_square) - state.log_knee
    # A class too unlikely to measure is not clipped. The limits only keep the power finite.
    log_ratio = jnp.where(own_square > 0, (jax.lax.stop_gradient(log_p) + log_tau), 20)
    return jnp.exp(state.power * log_ratio.clip(-1e30, 20))


def check_count(count: int, name: str, least: int) -> int:
    if not isinstance(count, numbers.Integral) or count < least:
        raise ValueError(
            f"{name} must be a whole number of {least} or more, got {count!r}. Under "
            "optax.inject_hyperparams, name it in static_args."
        )
    return int(count)


def _sums(observed: Observed, num_classes: int) -> tuple[jax.Array, ...]:
    """Those of the weight and its square; and by class, of the weight times p and p squared."""
    log_p, classes, weights = (
        replicated(x).ravel() for x in (observed.log_p, observed.classes, observed.weights)
    )
    p = jnp.where(weights != 0, jnp.exp(log_p), 0).astype(jnp.float32)
    by_class = (jax.ops.segment_sum(weights * p**n, classes, num_classes) for n in (1, 2))
    return weights.sum(), (weights * weights).sum(), *by_class
