"""Explains labels as a true class, drawn from a softmax of some scores, and then noise.

With scores z, and a matrix T of the chance of each label for each true class,

    P(label = j | x) = sum_k softmax(s z(x) + b)_k T[k, j].

blend.py also fits a scaled softmax and a noise model, but to choose among candidates. Its noise
does not depend on the true class, and it never concludes that the labels are best left alone. A
target needs both: to undo "cats are called dogs", and to survive features that tell nothing.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from robust_clip.audit.arrays import TINY, one_hot

# The judge is taken to be always right only if its guesses gain this many parameters' worth of
# likelihood. A weak judge keeps about 2 / pi of its gain when its confidence is dropped, so at 10
# it falls short by nearly six parameters' worth, and is not mistaken.
_DECISIVE = 10.0
# A factor on the logits that leaves only the likeliest class.
_CERTAIN = 1e4
# A full matrix can take hundreds of steps to settle. Its fit is given up if, after this many, it
# has come less than this share of the way to the loss that would pay for its entries.
_TRIAL_STEPS, _LEAST_PROGRESS = 20, 0.1


class Channel(NamedTuple):
    """How scores become a true class, and that a label.

    Attributes:
      noise: The kind of noise matrix: none, symmetric or by_class.
      scale: s.
      biases: b.
      transition: T, the chance of each label (column) for each true class (row).
    """

    noise: str
    scale: float
    biases: np.ndarray
    transition: np.ndarray

    def beliefs(self, scores: np.ndarray) -> np.ndarray:
        beliefs = special.softmax(self.scale * scores + self.biases, axis=1)
        return np.maximum(beliefs, TINY)

    def among(self, classes: np.ndarray) -> "Channel":
        transition = self.transition[np.ix_(classes, classes)]
        return self._replace(biases=self.biases[classes], transition=transition)


def choose_channel(scores: np.ndarray, labels: np.ndarray, log_shares: np.ndarray) -> Channel:
    """The channel that explains these labels best for its size.

    Scores that tell nothing fit every noise matrix equally well. So the matrix has only as many
    parameters as the Bayesian information criterion allows: none, one rate, or every entry. With
    none, the labels are taken to be right.
    """
    (size, count), spread = scores.shape, scores.std() or 1
    price = np.log(size) / 2  # Of one parameter.

    def fitted(start: Channel, parameters: int, to_beat: float = np.inf) -> tuple[float, Channel]:
        loss, channel = _maximize(scores, labels, log_shares, start, to_beat - parameters * price)
        # A class that is not likeliest to get its own label has lost its name.
        is_sound = (channel.transition.argmax(1) == np.arange(count)).all()
        return loss + parameters * price if is_sound else np.inf, channel

    found = [fitted(Channel("none", 1 / spread, log_shares, np.eye(count)), 0)]
    plain = found[0][1]
    # The others start from a judge that is surer, with all its disagreements put down to noise.
    guess = plain.beliefs(scores).argmax(1)
    wrong = (np.sum(guess != labels) + 0.5) / (size + 1)
    even = np.where(np.eye(count), 1 - wrong, wrong / (count - 1))
    found.append(fitted(Channel("symmetric", 2 * plain.scale, plain.biases, even), 1))
    entries, to_beat = count * (count - 1), min(cost for cost, _ in found)
    if entries * price < to_beat:  # Otherwise a perfect fit would not pay.
        pairs = (one_hot(guess, count).T @ one_hot(labels, count)).toarray() + even
        start = Channel("by_class", 2 * plain.scale, plain.biases, pairs / pairs.sum(1)[:, None])
        found.append(fitted(start, entries, to_beat))
    cost, channel = min(found, key=lambda pair: pair[0])

    # Where the classes lie far apart, every row has one of a few scores, and "none" can imitate
    # symmetric noise. The judge's guess then explains the labels as well as its confidence does.
    cost_of_guess = -np.log(even[guess, labels]).sum()
    is_informative = cost_of_guess < -log_shares[labels].sum() - _DECISIVE * price
    if is_informative and (guess != labels).any() and cost_of_guess < cost + price:
        return Channel("symmetric", _CERTAIN * plain.scale, _CERTAIN * plain.biases, even)
    return channel


def _maximize(
    scores: np.ndarray, labels: np.ndarray, log_shares: np.ndarray, start: Channel, needed: float
) -> tuple[float, Channel]:
    """The likeliest channel of one kind, and its negative log-likelihood.

    Each bias has a standard normal prior about the log of its class's share of the labels, which
    holds it where a class has few rows. The search ends early if it is far from the `needed` loss.
    """
    (size, count), given = scores.shape, one_hot(labels, scores.shape[1])
    free, to_matrix, to_slope = _parametrize(start)

    def channel_of(values: np.ndarray) -> Channel:
        biases, matrix = log_shares + values[1 : count + 1], to_matrix(values[count + 1 :])
        return Channel(start.noise, float(np.exp(values[0])), biases, matrix)

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        channel, shifts = channel_of(values), values[1 : count + 1]
        beliefs = channel.beliefs(scores)
        joint = beliefs * channel.transition.T[labels]
        likelihood = joint.sum(1, keepdims=True)
        posterior = joint / likelihood
        in_logits, flows = beliefs - posterior, (given.T @ posterior).T
        in_scale = channel.scale * np.vdot(in_logits, scores)
        in_matrix = channel.transition * flows.sum(1, keepdims=True) - flows
        slopes = np.concatenate([[in_scale], in_logits.sum(0) + shifts, to_slope(in_matrix)])
        return (shifts @ shifts / 2 - np.log(likelihood).sum()) / size, slopes / size

    losses: list[float] = []

    def give_up_if_hopeless(intermediate_result: optimize.OptimizeResult) -> None:
        losses.append(intermediate_result.fun * size)  # SciPy goes by this parameter's name.
        gained, lacking = losses[0] - losses[-1], losses[0] - needed
        if len(losses) == _TRIAL_STEPS and gained < _LEAST_PROGRESS * lacking:
            raise StopIteration

    initial = np.concatenate([[np.log(start.scale)], start.biases - log_shares, free])
    found = optimize.minimize(
        loss,
        initial.clip(-30, 30),
        jac=True,
        method="L-BFGS-B",
        bounds=optimize.Bounds(-30, 30),  # They only keep the exponentials finite.
        callback=give_up_if_hopeless,
    )
    return found.fun * size, channel_of(found.x)


_Map = Callable[[np.ndarray], np.ndarray]


def _parametrize(start: Channel) -> tuple[np.ndarray, _Map, _Map]:
    """The free logits of a noise matrix, the matrix from them, and their slopes from all."""
    matrix, count = start.transition, len(start.transition)
    if start.noise == "none":
        return np.zeros(0), lambda _: np.eye(count), lambda _: np.zeros(0)
    if start.noise == "symmetric":
        return (
            np.log(matrix[0, :1] / matrix[0, 1]),
            lambda free: special.softmax(free * np.eye(count), axis=1),
            lambda slopes: np.trace(slopes)[None],
        )
    return (
        np.log(matrix).ravel(),
        lambda free: special.softmax(free.reshape(count, count), axis=1),
        np.ravel,
    )
