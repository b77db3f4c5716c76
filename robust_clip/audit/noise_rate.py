"""Estimates the noise, and the least and most of it that the evidence allows."""

import dataclasses

import numpy as np
from scipy import optimize, special, stats

from robust_clip.audit import blend, posterior
from robust_clip.audit.posterior import Evidence, Posterior

# Twice the fall in log-likelihood at the ends of a 95% interval.
_DEVIANCE = 3.84
# A model picked on few rows, with no gap between its classes, can look sure by luck. Its errors
# then pass for random noise, so it is held to 99.9%.
_FEW_ROWS, _WARY_DEVIANCE = 1000, 10.83
# Beyond sampling error, the share of clear rows that must be unexplained to show a pattern.
_LEAST_EXCESS = 0.01
_SHARPNESSES = 1.2 ** np.arange(14)
# Where this share of the rows differs from the model for no reason that random noise gives, all of
# those may be wrong labels. With half as many in doubt, the estimate is not to be relied on.
_ALL_IN_DOUBT, _MUCH_DOUBT = 0.12, 0.06
# A model that differs from very many labels has many errors of its own, so the allowance for
# wrong labels stops at this width.
_WIDEST = 0.29
# With no gap between classes, about this share of the rows is within half the median margin.
_NO_GAP = 0.25


@dataclasses.dataclass(frozen=True)
class Estimate:
    """What the labels say of their own noise.

    Attributes:
      likeliest: Under the best model of the noise.
      cautious: Each row's chance of a wrong label under the least noise that fits. If that is
        `ambiguous`, caution would flag nothing, so it is the likeliest chance.
      interval: Of the share of wrong labels, among the rows whose truth is not known.
      predicted: The model's own class for each row.
      evidence: How many nats better the model explains all the labels than their frequencies do.
      patterned: Whether the clearest rows have more wrong labels than random slips explain.
      ambiguous: Whether much could be either wrong labels or overlap between classes.
      understated: Whether there is plainly noise, of which only a part has been counted.
    """

    likeliest: Posterior
    cautious: np.ndarray
    interval: tuple[float, float]
    predicted: np.ndarray
    evidence: float
    patterned: bool
    ambiguous: bool
    understated: bool


def estimate(evidence: Evidence, independent: float) -> Estimate:
    """`independent` is the share of the rows that count as separate pieces of evidence."""
    part = evidence.take(blend.sample(*evidence.probabilities.shape))
    likelihood = blend.Likelihood([part.logits()], part.labels, truth=part.truth)
    likelihood.least_weight = _least_weight(blend.centred(part.logits()), part.labels)
    size, free = len(part.labels) * independent, likelihood.best()
    # Two classes are taken to be mislabelled equally often, unless the labels show otherwise.
    even = likelihood.best({3: 0, 4: 0}, free) if len(free.replaced) == 2 else free
    best = even if 2 * size * (even.loss - free.loss) < _DEVIANCE else free
    noise, sharpness, patterned = _noise(part, best)
    found = posterior.infer(evidence, best, noise, sharpness)
    predicted = np.concatenate([best.logits([b.logits()]).argmax(1) for b in evidence.blocks()])
    unknown, differs = evidence.truth < 0, predicted != evidence.labels
    rate = _rate(found, evidence)
    unexplained = max(0.0, float(differs[unknown].mean()) - rate) if unknown.any() else 0.0

    # Labels that differ from a model show either a lot of noise or an unsure model.
    weight = free.point[0]
    limits = (2, blend.LEAST_CHANCE), (0, max(weight / 8, likelihood.least_weight)), (0, weight * 8)
    gapless = likelihood.least_weight == blend.LEAST_WEIGHT
    slack = (_WARY_DEVIANCE if gapless and size < _FEW_ROWS else _DEVIANCE) / (2 * size)
    mixes = [best, *(_furthest(likelihood, free, slack, *limit) for limit in limits)]
    rates = [_rate(posterior.infer(part, m, posterior.random_noise(m)), part) for m in mixes]
    spread = max(4 * np.mean(found.scores * (1 - found.scores)), 2.25 * differs.var())
    chance = np.sqrt((spread * len(unknown) + 4) / independent) / len(unknown)
    low = rate - max(rates[0] - min(rates), chance)
    if patterned:  # With no gap between the classes, the whole pattern may be overlap.
        low = max(min(low, *rates), 0 if gapless else 2 * rate / 3)
    doubt = unexplained * (1 if patterned else _share_in_doubt(unexplained, rate))
    doubt = min(doubt, max(0, _most_wrong(evidence, differs) * (rate + unexplained) - rate))
    ambiguous = doubt > _MUCH_DOUBT
    above = np.hypot(doubt, chance)
    if ambiguous:  # The model may then have learnt as many wrong labels again, and agree with them.
        above = max(doubt / 2, min(2 * doubt, _WIDEST - (rate - max(low, 0))))
    low, high = np.clip(
        [low, rate + max((max(rates) - rates[0]) * (not ambiguous), above)], 0, 1
    ).tolist()

    # People confuse the same classes as a model, so up to half of what is in doubt is counted. But
    # two classes with no sign of noise mostly overlap for good reason, as outcomes do.
    understated = ambiguous and low > chance
    if understated or (ambiguous and len(noise) > 2):
        rows, share = np.arange(len(part.labels)), 0.5 if patterned else doubt / (doubt + rate) / 2
        share /= 1 if understated else 2
        noise, sharpness = _sharpened(part, best, rows, rate + share * doubt, share)
        found = posterior.infer(evidence, best, noise, sharpness)
    cautious = found.scores
    if not ambiguous:
        lessened = np.eye(len(noise)) + (noise - np.eye(len(noise))) * low / max(rate, 1e-9)
        cautious = posterior.infer(evidence, best, lessened, sharpness).scores
    guessing = stats.entropy(np.bincount(part.labels))
    gain = float(guessing - best.loss) * len(evidence.labels) * independent
    return Estimate(
        found, cautious, (low, high), predicted, gain, patterned, ambiguous, understated
    )


def _share_in_doubt(unexplained: float, rate: float) -> float:
    """How many of the labels that differ from the model, and not at random, may be wrong.

    A model that has little to explain is trusted more, and so is one whose noise is plainly random.
    """
    share = unexplained / _ALL_IN_DOUBT * unexplained / (unexplained + rate / 5 + 1e-9)
    return min(1, share)


def _rate(found: Posterior, evidence: Evidence) -> float:
    unknown = evidence.truth < 0
    return float(found.scores[unknown].mean()) if unknown.any() else 0.0


def _most_wrong(evidence: Evidence, differs: np.ndarray) -> float:
    """Reviewers start with the likeliest errors, so the other suspects are wrong no more often."""
    seen = differs & (evidence.truth >= 0)
    right = np.count_nonzero((evidence.truth == evidence.labels)[seen])
    return float(stats.beta.ppf(0.975, seen.sum() - right + 1, right)) if right else 1.0


def _least_weight(logits: np.ndarray, labels: np.ndarray) -> float:
    """Classes with a gap between them do not overlap, so the model cannot be unsure of them.

    The likelihood cannot see that: it is the same for a sure model with noise as for an unsure one
    without, if every row has about the same margin. The weight is of the standardised logits.
    """
    logits = logits[:: 1 + logits.size // 2**19] / blend.spread(logits, labels)
    second, first = np.partition(logits, -2, axis=1)[:, -2:].T
    predicted, count = logits.argmax(1), logits.shape[1]
    near = np.bincount(predicted, first - second <= np.median(first - second) / 2, count)
    sizes = np.bincount(predicted, minlength=count)
    share = np.where(sizes, near / np.maximum(sizes, 1), 1)[np.unique(labels)].mean()

    # About as many rows overlap as lie near a boundary; with hardly a gap, any number may.
    overlap = 0.002 + share / max(1 - (share / _NO_GAP) ** 4, 1e-9)

    def excess(weight: float) -> float:
        return 1 - special.softmax(weight * logits, axis=1).max(1).mean() - overlap

    if not excess(0) > 0 > excess(100):
        return blend.LEAST_WEIGHT
    return optimize.brentq(excess, 0, 100, xtol=0.01)


def _furthest(
    likelihood: blend.Likelihood, best: blend.Blend, slack: float, index: int, limit: float
) -> blend.Blend:
    """The blend with one of its parameters as near `limit` as `slack` more loss allows."""
    inside, outside, found = best.point[index], limit, best
    for turn in range(8):
        value = (inside + outside) / 2 if turn else limit
        tried = likelihood.best({index: value}, found)
        if tried.loss - best.loss > slack:
            outside = value
        elif turn:
            inside, found = value, tried
        else:
            return tried
    return found


def _noise(evidence: Evidence, best: blend.Blend) -> tuple[np.ndarray, float, bool]:
    """Takes the noise to be random, unless the clearest rows show more of it than that explains.

    Models learn a regular confusion, such as cats called dogs, as doubt about the true class. It
    then shows as wrong labels where there should be no doubt. In that case the logits are
    sharpened until the estimated rate reaches the rate among those rows.
    """
    random, logits = posterior.random_noise(best), best.logits([evidence.logits()])
    if len(random) == 2:  # Random noise already has a rate for each class, and the rest is overlap.
        return random, 1.0, False
    clear = _clearest_rows(logits)
    predicted, labels = logits[clear].argmax(1), evidence.labels[clear]
    wrong, expected = np.sum(predicted != labels), np.sum(1 - random.diagonal()[predicted])
    if wrong <= expected + _LEAST_EXCESS * len(clear) + 3 * np.sqrt(wrong):
        return posterior.refine(evidence, best, random), 1.0, False
    return *_sharpened(evidence, best, clear, wrong / len(clear), 1.0), True


def _sharpened(
    evidence: Evidence, best: blend.Blend, rows: np.ndarray, rate: float, trust: float
) -> tuple[np.ndarray, float]:
    """The noise and sharpness that reach a rate, if `trust` of these rows' confusions are real."""
    random = posterior.random_noise(best)
    counts, predicted = len(random) * random, best.logits([evidence.take(rows).logits()]).argmax(1)
    np.add.at(counts, (predicted, evidence.labels[rows]), 1)
    start = trust * posterior.rows_to_one(counts) + (1 - trust) * random
    for sharpness in _SHARPNESSES:
        noise = posterior.refine(evidence, best, start, sharpness)
        if _rate(posterior.infer(evidence, best, noise, sharpness), evidence) >= rate:
            break
    return noise, float(sharpness)


def _clearest_rows(logits: np.ndarray) -> np.ndarray:
    """Of the rows predicted to be in each class, the third with the widest margin."""
    second, first = np.partition(logits, -2, axis=1)[:, -2:].T
    order = np.lexsort((np.random.RandomState(0).permutation(len(logits)), second - first))
    predicted = logits.argmax(1)[order]
    by_class = (order[predicted == index] for index in np.unique(predicted))
    return np.concatenate([rows[: len(rows) // 3] for rows in by_class])
