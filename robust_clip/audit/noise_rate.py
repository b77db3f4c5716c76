"""What labels and probabilities alone suggest of how the labels go wrong.

A *slip* is a wrong label that is as likely on one row as on any other, and a label is *disputed*
if the model's best class is another. docs/verdicts.md explains how these give the scores.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np
from scipy import optimize, special, stats

from robust_clip.audit import blend
from robust_clip.audit.arrays import BLOCK_VALUES, TINY, TOLERANCE, one_hot, rows_to_one
from robust_clip.audit.channel import Channel
from robust_clip.audit.proportions import DEVIATIONS

# A row is clear unless it is in the quarter of its class that the model is least sure of.
_CLEAR = 0.75
# If two classes merge, a quarter of the rows have under half the median margin. With half as many,
# there is a gap between the classes.
_GAP = 0.125
# For each class, imagined rows with random slips steady the confusions that few real rows inform.
_IMAGINED_ROWS = 5


@dataclasses.dataclass(frozen=True)
class Evidence:
    """Given labels and a model's probabilities.

    Attributes:
      truth: The true class where it is known or must be assumed, and otherwise -1.
      floor: The least that a probability is taken to be.
    """

    labels: np.ndarray
    probabilities: np.ndarray
    truth: np.ndarray
    floor: float

    def take(self, rows: np.ndarray | slice) -> "Evidence":
        return Evidence(self.labels[rows], self.probabilities[rows], self.truth[rows], self.floor)

    def blocks(self) -> Iterator["Evidence"]:
        size = max(1, BLOCK_VALUES // self.probabilities.shape[1])
        return (self.take(slice(at, at + size)) for at in range(0, len(self.labels), size))

    def logits(self) -> np.ndarray:
        logits = np.log(np.maximum(self.probabilities, self.floor, dtype=np.float64))
        return np.diff(logits) if logits.shape[1] == 2 else logits


@dataclasses.dataclass(frozen=True)
class Posterior:
    """Each row's chance of a wrong label and likeliest class; counts by true and given class."""

    scores: np.ndarray
    suggested: np.ndarray
    joint: np.ndarray

    @staticmethod
    def of(shares: np.ndarray, labels: np.ndarray) -> "Posterior":
        """From each row's probabilities of its true class, [rows, classes]."""
        rows, others = np.arange(len(labels)), shares.astype(np.float64)
        joint = (one_hot(labels, shares.shape[1]).T @ others).T
        own = others[rows, labels]
        others[rows, labels] = 0
        # Summed, since 1 - own would round the most trusted rows into ties.
        scores = np.minimum(others.sum(1), 1)
        return Posterior(scores, np.where(own >= scores, labels, others.argmax(1)), joint)


def _random_noise(mix: blend.Blend) -> np.ndarray:
    """The chance of each given class for each true one, if wrong labels are random."""
    return (1 - mix.replaced.sum()) * np.eye(len(mix.replaced)) + mix.replaced


def _infer(evidence: Evidence, mix: blend.Blend, noise: np.ndarray) -> Posterior:
    classes, scores, suggested = len(noise), [], []
    joint, by_label = np.zeros((classes, classes)), np.ascontiguousarray(noise.T)
    for block in evidence.blocks():
        labels, known = block.labels, block.truth >= 0
        prior = special.softmax(mix.logits([block.logits()]), axis=1)
        posterior = rows_to_one(prior * by_label[labels] + TINY)
        posterior[known] = block.truth[known, None] == np.arange(classes)
        found = Posterior.of(posterior, labels)
        joint += found.joint
        scores.append(found.scores)
        suggested.append(found.suggested)
    return Posterior(np.concatenate(scores), np.concatenate(suggested), joint)


@dataclasses.dataclass(frozen=True)
class Shares:
    """Shares of the judged rows, with their labels as given.

    Attributes:
      least_slips: The fewest slips that the likelihood allows.
      slips: The likeliest share of slips.
      clear: The share of the clear rows whose label is disputed.
      disputed: The same, of all the rows.
    """

    least_slips: float
    slips: float
    clear: float
    disputed: float

    @property
    def mostly_slips(self) -> bool:
        return self.least_slips > 0 and self.slips >= self.disputed / 2


@dataclasses.dataclass(frozen=True)
class Estimate:
    """What the labels say of their own noise.

    Attributes:
      posterior: Each row's chance of a wrong label, and its likeliest class.
      predicted: The model's own class for each row.
      gain: How many nats better the model explains all the labels than their frequencies do.
      channel: How it takes the centred logits to become a true class, and that a label.
    """

    posterior: Posterior
    predicted: np.ndarray
    gain: float
    channel: Channel


def estimate(evidence: Evidence, size: float) -> Estimate:
    """`size` is how many of the rows count as separate pieces of evidence."""
    part = evidence.take(blend.sample(*evidence.probabilities.shape))
    part_size = size * len(part.labels) / len(evidence.labels)
    likelihood, mix = _likeliest(part, part.truth, part_size)
    gain = float(stats.entropy(np.bincount(part.labels)) - mix.loss) * size
    predicted = np.concatenate([mix.logits([b.logits()]).argmax(1) for b in evidence.blocks()])
    own, rank, gap = _clarity(mix.logits([part.logits()]), part.labels)
    clear = rank < _CLEAR
    # A checked row shows what it is. Of any other, the best guess is the model's.
    believed = np.where(part.truth >= 0, part.truth, own)
    sure = mix
    if gap:
        # If all rows are about equally clear, a sure model with slips is as likely as an unsure
        # one without. But classes that lie far apart do not overlap, so the surer half is right.
        assumed = np.where(rank < 1 / 2, believed, part.truth)
        likelihood, sure = _likeliest(part, assumed, part_size)
    least = _scores(part, _fewest_slips(likelihood, sure, part_size))
    chance = DEVIATIONS * np.sqrt((np.mean(least * (1 - least)) + 1 / part_size) / part_size)
    slips = float(_scores(part, sure).mean())
    shares = Shares(
        least_slips=float(np.clip(least.mean() - chance, 0, slips)),
        slips=slips,
        clear=float(np.mean((believed != part.labels)[clear])),
        disputed=float(np.mean(believed != part.labels)),
    )
    noise = _noise(part, mix, shares, believed[clear], part.labels[clear])
    # The rows of `noise` need not sum to 1, and what they do sum to acts as a bias.
    biases = np.log(noise.sum(1)) + mix.logits([0 * part.take(slice(1)).logits()])[0]
    channel = Channel("by_class", float(mix.weights[0]), biases, rows_to_one(noise))
    return Estimate(_infer(evidence, mix, noise), predicted, gain, channel)


def _likeliest(
    evidence: Evidence, truth: np.ndarray, size: float
) -> tuple[blend.Likelihood, blend.Blend]:
    likelihood = blend.Likelihood([evidence.logits()], evidence.labels, truth=truth)
    free = likelihood.best()
    if likelihood.classes > 2:
        return likelihood, free
    # Two classes are taken to be mislabelled equally often, unless the labels show otherwise.
    even = likelihood.best({-2: 0, -1: 0}, free)
    return likelihood, even if 2 * size * (even.loss - free.loss) < DEVIATIONS**2 else free


def _fewest_slips(likelihood: blend.Likelihood, best: blend.Blend, size: float) -> blend.Blend:
    """The lower end of the profile likelihood's interval for the chance of a slip."""
    limit = best.loss + DEVIATIONS**2 / (2 * size)

    def with_chance(chance: float) -> blend.Blend:
        return likelihood.best({blend.CHANCE: chance}, best)

    if (none := with_chance(blend.LEAST_CHANCE)).loss <= limit:
        return none
    ends = blend.LEAST_CHANCE, best.point[blend.CHANCE]
    if with_chance(ends[1]).loss >= limit:
        return best
    root = optimize.brentq(lambda c: with_chance(c).loss - limit, *ends, xtol=TOLERANCE)
    return with_chance(root)


def _scores(evidence: Evidence, mix: blend.Blend) -> np.ndarray:
    return _infer(evidence, mix, _random_noise(mix)).scores


def _clarity(logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    """Each row's best class; its rank in that class, from 0 for the surest to 1; and any gap."""
    second, first = np.partition(logits, -2, axis=1)[:, -2:].T
    predicted, margins, count = logits.argmax(1), first - second, logits.shape[1]
    sizes = np.bincount(predicted, minlength=count)
    # Ties are broken at random, since a file may be sorted by label.
    order = np.lexsort((np.random.RandomState(0).permutation(len(logits)), -margins, predicted))
    place = np.argsort(order) - (sizes.cumsum() - sizes)[predicted]
    between = np.bincount(predicted, margins <= np.median(margins) / 2, count)
    # Every class counts the same, so that a common one cannot hide a rare one's overlap.
    share = np.where(sizes, between / np.maximum(sizes, 1), 1)[np.unique(labels)].mean()
    return predicted, place / sizes[predicted], bool(share < _GAP)


def _noise(
    evidence: Evidence, mix: blend.Blend, shares: Shares, true: np.ndarray, given: np.ndarray
) -> np.ndarray:
    """The weight of each given class for each true one.

    A model learns a regular mistake, such as cats called dogs, as doubt about the true class, and
    the likelihood then misses it. So confusions are counted on the clear rows, whose classes are
    `true` and `given`, and the odds of a wrong label are raised until they give those rows' rate.
    """
    random = _random_noise(mix)
    # Overlap shows mostly on unclear rows. With two classes, slips already cover every confusion.
    is_overlap = len(random) == 2 or shares.clear < shares.disputed * _CLEAR
    if is_overlap and not shares.least_slips:
        return random
    counts = _IMAGINED_ROWS * len(random) * random
    np.add.at(counts, (true, given), 1)
    noise = rows_to_one(counts)
    log_odds = special.logit(_infer(evidence, mix, noise).scores)
    # Some of the clear rows' disputes are the model's own errors, if slips explain most of them.
    rate = (shares.clear + shares.slips) / 2 if shares.mostly_slips else shares.clear
    shift = optimize.minimize_scalar(
        lambda shift: abs(special.expit(log_odds + shift).mean() - rate),
        bounds=(0, -np.log(TOLERANCE)),
    ).x
    return np.where(np.eye(len(noise)), 1, np.exp(shift)) * noise
