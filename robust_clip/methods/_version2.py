"""The automatic tau by class and the adaptive method of format version 2. Do not change them.

Runs that were stored with them finish under them, as --tau_rule=version2.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from robust_clip._src import tau_descent, tau_rule
from robust_clip._src.margins import is_class
from robust_clip._src.numerics import AxisName, divide_or_zero, total, widen
from robust_clip._src.randomness import stream
from robust_clip._src.tau_rule import ClassClipState
from robust_clip.methods._protocol import Batch, Setup
from robust_clip.methods._rows import at_labels, follow

# Below its knee a weight falls as a power of p. At a power of 1, as in eq. 9, a network that
# memorises creeps up on the wrong labels, while one that does not gives up on the hard ones.
_STEEPEST, _GENTLEST = 2.0, 0.5
# A network that memorises soon believes each label or rejects it. While more than this share of
# the doubt lies in between, the fade eases, by up to 1 for each factor of e in the step count.
_UNDECIDED = 0.08
# With fewer classes than this, a rejected label keeps more probability, so the share is scaled.
_FEW_CLASSES = 6
# Under a steep fade, a knee above 1/2 would mute labels that the model already favours. With two or
# three classes that is too near to chance, and the least tau is half their number.
_LEAST_TAU = 2.0
# A label that is this far below its knee pulls again, with this weight. That cannot get it
# believed, but it stops the logits growing until hard examples are out of reach for good.
_FAR, _TETHER = 1e-6, 0.03

# The probe is this share of the rows, held out of training from the start of the run. It is read
# between these shares of the steps: earlier readings are too few, and later ones come too late.
_PROBE, _READ_FROM, _READ_UNTIL = 0.05, 0.07, 0.6
# The gap in accuracy, beyond this many standard errors, at which firmness is full.
_STANDARD_ERRORS, _FULL_GAP = 1.5, 0.06
# The power of p at which a clipped weight fades, at no firmness and at full. Below this estimated
# noise rate the fade flattens, so that clean labels are learnt as under cross-entropy.
_FADES, _FULL_NOISE = (1.25, 2.0), 0.2
# Between these shares of the right labels fitted, a network goes from underfitting to fitting. One
# that underfits rejects many right labels, so firmness is waived and the fade is this gentle one.
_UNDERFIT, _FIT, _UNDERFIT_FADE = 0.7, 0.85, 0.8
# Every network underfits at first, and one that memorises quickly needs its clip by then.
_STEPS_TO_FIT = 200
# A network that does not memorise gains from small logits, which let hard examples return.
_SMOOTHING = 0.03
# The weight of an example's own averaged prediction, and the share of the steps it rises over.
_SELF_TRAINING, _RISE = 2.0, 0.3
_MOMENTUM = 0.7


@dataclasses.dataclass(frozen=True)
class TauRule:
    """The pooled rule's tau, scaled for each class, with a fade that eases and a tether."""

    def observe(
        self,
        state: ClassClipState,
        log_p: jax.Array,
        classes: jax.Array,
        weights: jax.Array,
        axis_name: AxisName = None,
    ) -> ClassClipState:
        """Takes in one batch, but for examples that are NaN or of no class."""
        size = len(state.class_sum)
        p = jnp.exp(jax.lax.stop_gradient(log_p)).astype(jnp.float32)
        usable = is_class(classes, size) & ~jnp.isnan(p)
        p, weights = jnp.where(usable, p, 0), jnp.where(usable, weights, 0).astype(jnp.float32)
        powers = jnp.stack([weights, weights * p, weights * p * p], -1).reshape(-1, 3)
        overall, num_classes = powers.sum(0), size
        by_class = jax.ops.segment_sum(powers, jnp.where(usable, classes, 0).ravel(), size)
        overall, by_class = total((overall, by_class), axis_name)
        mean, square = divide_or_zero(overall[1:], overall[0])
        common = tau_descent.advance(
            tau_descent.AutoClipState(*state[:7]), overall[0], mean, square, num_classes
        )
        # The batch at hand counts, so the only recent example of its class is never clipped.
        kept = state.step / (state.step + tau_descent.RECENT)
        sums = kept * jnp.stack([state.class_sum, state.class_square]) + by_class[:, 1:].T
        ease = jnp.where(overall[0] > 0, _eased(state.ease, common, num_classes), state.ease)
        common = common._replace(tau=jnp.maximum(common.tau, min(_LEAST_TAU, num_classes / 2)))
        return ClassClipState(*common, ease, *sums.astype(jnp.float32))

    def caps(
        self,
        state: ClassClipState,
        log_p: jax.Array,
        classes: jax.Array,
        fade: jax.Array | None = None,
        firmness: jax.Array | float = 0.0,
    ) -> jax.Array:
        """The most that each example may pull, where cross-entropy's pull is 1.

        Class k has tau_k = tau c / c_k, where c_k = E[p^2] / E[p] is how sure the model is of those
        labels k that it believes. A `firmness` of 1 takes each knee half way from 1 / tau_k to c_k.
        """
        own_sum, own_square = (
            sums.at[classes].get(mode="fill", fill_value=0)
            for sums in (state.class_sum, state.class_square)
        )
        lenience = state.tau * state.recent_square / jnp.maximum(state.recent, 1e-30)
        lenience = jnp.maximum(lenience ** (1 - firmness / 2), tau_descent.released(state.recent))
        # This is log(tau_k p). A class too unlikely to measure is not clipped.
        height = (
            jnp.log(lenience)
            + jax.lax.stop_gradient(log_p)
            + jnp.log(own_sum)
            - jnp.log(own_square)
        )
        height = jnp.where(own_square > 0, jnp.minimum(height, 20), 20)
        tether = _TETHER * jax.nn.sigmoid(jnp.log(_FAR) - height)
        if fade is None:
            fade = _STEEPEST - (_STEEPEST - _GENTLEST) * state.ease
        return jnp.exp(fade * height) + tether


def _eased(ease: jax.Array, common: tau_descent.AutoClipState, num_classes: int) -> jax.Array:
    undecided = (common.recent - common.recent_square) / jnp.maximum(1 - common.recent, 1e-6)
    undecided *= min(1, num_classes / _FEW_CLASSES)
    # Until tau is down, every network is undecided.
    pull = jnp.clip(4 * (undecided / _UNDECIDED - 1), -1, 1) * (common.descent > 0.9)
    # Where under half of the labels are believed, the rest are too dangerous to let back in.
    most = jnp.minimum(2 * common.recent, 1) ** 2
    return jnp.clip(ease + pull / (common.step + 20), 0, most).astype(jnp.float32)


class AdaptiveState(NamedTuple):
    """The fields are those of today's state, but `beliefs` has a column for every class."""

    clip: ClassClipState
    steps: jax.Array
    probe: jax.Array
    agreement: jax.Array
    gap: jax.Array
    firmness: jax.Array
    noise_rate: jax.Array
    beliefs: jax.Array


@dataclasses.dataclass(frozen=True)
class Adaptive:
    """With a the firmness, w the clipping weight, u the uniform label and q the row's belief:

    w CE(label) + 0.03 (1 - a)^2 CE(u) + 2 a (1 - w) CE(q).
    """

    def init(self, setup: Setup) -> AdaptiveState:
        size, classes = setup.num_examples, setup.num_classes
        probe = stream(setup.seed, "probe").permutation(size) < round(_PROBE * size)
        return AdaptiveState(
            tau_rule.start(classes),
            jnp.float32(setup.steps),
            jnp.asarray(probe),
            *(jnp.zeros(shape, "float32") for shape in ((2, 2), (), (), (), (size, classes))),
        )

    def apply(
        self, logits: jax.Array, batch: Batch, state: AdaptiveState
    ) -> tuple[jax.Array, AdaptiveState]:
        log_softmax, labels = jax.nn.log_softmax(widen(logits)), batch.labels
        log_p, progress = at_labels(log_softmax, labels), batch.step / state.steps
        # The probe goes back into training once there is nothing more to learn from it.
        probing = (progress < _READ_UNTIL) & (state.firmness < 1)
        probing &= tau_descent.released(state.clip.recent) < 1
        real = batch.mask & is_class(labels, logits.shape[-1])
        held = real & state.probe[batch.rows] & probing
        clip = TauRule().observe(state.clip, log_p, labels, real & ~held)
        state = _measure(
            state, logits.argmax(-1) == labels, real & ~held, held, batch.step, probing
        )

        state = state._replace(noise_rate=_noise_rate(state.noise_rate, logits, batch, real))
        firmness, fade = _strength(state)
        weights = TauRule().caps(clip, log_p, labels, fade, firmness).clip(max=1)
        beliefs, stored = follow(state.beliefs, batch, jnp.exp(log_softmax), _MOMENTUM)
        targets = beliefs**2 / jnp.square(beliefs).sum(-1, keepdims=True)
        trust = _SELF_TRAINING * firmness * jnp.minimum(progress / _RISE, 1) * (1 - weights)
        possible = jnp.where(jnp.isneginf(log_softmax), 0, log_softmax)
        losses = -(
            weights * log_p
            + _SMOOTHING * (1 - firmness) ** 2 * possible.mean(-1)
            + trust * (targets * possible).sum(-1)
        )
        # A label counts as rejected once it has lost half its weight.
        rejected = divide_or_zero((real & (weights < 0.5)).sum(), real.sum())
        clip = clip._replace(
            clipped=state.clip.clipped + (rejected - state.clip.clipped) * _rate(batch.step)
        )
        return jnp.where(held, 0, losses), state._replace(clip=clip, beliefs=stored)

    def metrics(self, state: AdaptiveState) -> dict[str, jax.Array]:
        """What it has measured, for logging."""
        return {
            "estimated_noise_rate": state.noise_rate,
            "memorization_gap": state.gap,
            "firmness": state.firmness,
            "rejected_fraction": state.clip.clipped,
            "tau": state.clip.tau,
        }

    def suspects(self, state: AdaptiveState, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each row, how little the model believes its label, and the class it believes most.

        The score is from 0 to 1. It ranks the labels, and is not the chance that one is wrong.
        """
        beliefs, given = (
            np.array(state.beliefs, np.float64),
            (np.arange(len(labels)), np.asarray(labels)),
        )
        mass = beliefs.sum(1)
        suggested = np.where(mass > 0, beliefs.argmax(1), given[1])
        beliefs[given] = 0
        return beliefs.sum(1) / np.maximum(mass, 1e-30), suggested


def _rate(step: jax.Array | int) -> jax.Array | float:
    return tau_descent.RECENT / (step + tau_descent.RECENT)


def _strength(state: AdaptiveState) -> tuple[jax.Array, jax.Array]:
    """The firmness in force, and the power at which a clipped weight fades."""
    agreeing = divide_or_zero(state.agreement[0, 0], state.agreement[0, 1])
    fitted = agreeing / jnp.maximum(1 - state.noise_rate, 1e-3)
    fits = jnp.clip((fitted - _UNDERFIT) / (_FIT - _UNDERFIT), 0, 1)
    fits = jnp.maximum(fits, jnp.where(state.clip.step < _STEPS_TO_FIT, 1, state.firmness**2))
    firmness, (low, high) = fits * state.firmness, _FADES
    # A network that memorises soon agrees with wrong labels, which the estimate then misses.
    noisy = jnp.clip((state.noise_rate / _FULL_NOISE) ** 2, firmness, 1)
    fade = _UNDERFIT_FADE + fits * (low - _UNDERFIT_FADE) + firmness * (high - low)
    return firmness, noisy * fade


def _noise_rate(earlier: jax.Array, logits: jax.Array, batch: Batch, real: jax.Array) -> jax.Array:
    """Where the model is surest it is rarely wrong, so there a label that differs is."""
    logits = widen(jax.lax.stop_gradient(logits))
    # The lead of the likeliest class over the next. Its fourth power picks out the surest.
    leads = jnp.where(real, -jnp.diff(jax.lax.top_k(logits, 2)[0])[:, 0], 0)
    sureness = divide_or_zero(leads, leads.max()) ** 4
    differing = jnp.where(logits.argmax(-1) != batch.labels, sureness, 0).sum() / sureness.sum()
    moved = earlier + (differing - earlier) * _rate(batch.step)
    return jnp.where(jnp.isfinite(moved), moved, earlier).astype(jnp.float32)


def _measure(
    state: AdaptiveState,
    right: jax.Array,
    trained: jax.Array,
    held: jax.Array,
    step: jax.Array | int,
    probing: jax.Array,
) -> AdaptiveState:
    counts = jnp.array([[(right & rows).sum(), rows.sum()] for rows in (trained, held)], "float32")
    agreement = (1 - _rate(step)) * state.agreement + counts
    on_trained, on_probe = divide_or_zero(agreement[:, 0], agreement[:, 1])
    # Seeing a probe row again tells little more, so it counts once.
    evidence = jnp.minimum(agreement[1, 1], state.probe.sum())
    error = jnp.sqrt(divide_or_zero(on_trained * (1 - on_trained), evidence))
    readable = probing & (step > _READ_FROM * state.steps) & (evidence >= 1)
    gap = jnp.where(readable, on_trained - on_probe, state.gap)
    shown = jnp.where(readable, (gap - _STANDARD_ERRORS * error) / _FULL_GAP, 0)
    return state._replace(agreement=agreement, gap=gap, firmness=jnp.clip(shown, state.firmness, 1))
