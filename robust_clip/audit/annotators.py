"""Models of the annotators behind a table of votes.

`fit` is Dawid and Skene's (1979) model, fitted by EM, with room for a classifier's belief.

`find_factions` looks for sets of annotators who agree within themselves, and not with each other.
At most one faction can be reading the items. Another may be copies of one set of answers, and if it
is the larger, the votes alone will take it to be right.
"""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np
from scipy import sparse, special
from scipy.sparse import csgraph

from robust_clip.audit.arrays import BLOCK_VALUES, EPSILON, TOLERANCE, rows_to_one
from robust_clip.audit.blend import LEAST_ROWS

# How many imagined votes pull an annotator's accuracy towards everyone's, and each row of their
# confusions towards everyone's pattern at their own accuracy.
_ACCURACY_PRIOR, _CONFUSION_PRIOR = 4.0, 10.0
# Even the worst annotator is expected to be right on a few items.
_MOST_SLIPS = 0.97
_ROUNDS = 30
# The model's probabilities are raised to the likeliest of these powers.
_POWERS = np.linspace(0, 2, 9)
# Chance gives a pair this many standard errors of agreement about once in three million.
_CLEAR_AGREEMENT = 5


@dataclasses.dataclass(frozen=True)
class Ballots:
    """For each vote, the number of its item, its annotator and its class."""

    item: np.ndarray
    who: np.ndarray
    given: np.ndarray
    items: int
    classes: int

    @functools.cached_property
    def cast(self) -> np.ndarray:
        """How many votes each annotator gave."""
        return np.bincount(self.who)

    def tally(self, counted: np.ndarray | bool = True) -> sparse.csr_array:
        """The votes by item and class."""
        weights = np.broadcast_to(counted, self.item.shape).astype(float)
        return sparse.csr_array((weights, (self.item, self.given)), (self.items, self.classes))

    @functools.cached_property
    def answers(self) -> sparse.csr_array:
        """The votes by annotator and class."""
        shape = len(self.cast), self.classes
        return sparse.csr_array((np.ones(len(self.who)), (self.who, self.given)), shape)

    @functools.cached_property
    def seen(self) -> sparse.csr_array:
        """Which items each annotator voted on."""
        shape = len(self.cast), self.items
        return sparse.csr_array((np.ones(len(self.who)), (self.who, self.item)), shape)

    @functools.cached_property
    def is_rule(self) -> np.ndarray:
        """Who always names the same class or abstains, as a labelling rule does."""
        return (np.diff(self.answers.indptr) == 1) & (self.cast >= LEAST_ROWS)

    def blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray, sparse.csr_array]]:
        """The pairs of annotator and answer that occur, with their items, a block at a time."""
        pairs, items_of = self._pairs
        size = max(1, BLOCK_VALUES // self.classes)
        for start in range(0, len(pairs), size):
            person, answer = np.divmod(pairs[start : start + size], self.classes)
            yield person, answer, items_of[start : start + size]

    @functools.cached_property
    def _pairs(self) -> tuple[np.ndarray, sparse.csr_array]:
        pairs, pair = np.unique(self.who * self.classes + self.given, return_inverse=True)
        shape = len(pairs), self.items
        return pairs, sparse.csr_array((np.ones(len(pair)), (pair, self.item)), shape)


def fit(
    ballots: Ballots, p: np.ndarray | None, truth: np.ndarray, trusted: np.ndarray | bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Each item's class probabilities, and each annotator's accuracy.

    Args:
      ballots: The votes.
      p: A model's probabilities for each item, if there is a model.
      truth: Each item's class if it has been checked, and otherwise -1.
      trusted: The votes from whose majority the search starts.
    """
    logits = None if p is None else np.log(np.maximum(p, EPSILON, dtype=np.float64))
    belief = rows_to_one(ballots.tally(trusted).toarray() + (TOLERANCE if p is None else p))
    voted = np.bincount(ballots.item, minlength=ballots.items) > 0
    for _ in range(_ROUNDS):
        evidence, accuracy = _evidence(ballots, belief)
        common = np.log(belief.sum(0, where=voted[:, None]) + 1)
        if logits is not None:
            priors = (special.log_softmax(b * logits + max(0, 1 - b) * common, 1) for b in _POWERS)
            common = max(priors, key=lambda prior: special.logsumexp(prior + evidence, 1).sum())
        belief, before = special.softmax(common + evidence, axis=1), belief
        belief[truth >= 0] = truth[truth >= 0, None] == np.arange(ballots.classes)
        if np.abs(belief - before).max() < TOLERANCE:
            break
    return belief, accuracy


def _evidence(ballots: Ballots, belief: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The log-likelihood of each item's votes under each class, and each annotator's accuracy."""
    right, count = np.bincount(ballots.who, belief[ballots.item, ballots.given]), ballots.classes
    usual = (right.sum() + 2) / (ballots.cast.sum() + 3)
    accuracy = (right + _ACCURACY_PRIOR * usual) / (ballots.cast + _ACCURACY_PRIOR)
    pooled = rows_to_one((ballots.tally().T @ belief).T + 1 / 2 + np.eye(count))
    missed, totals = 1 - pooled.diagonal(), ballots.seen @ belief
    # An annotator makes everyone's mistakes, at their own rate.
    slips = np.clip(np.outer(1 - accuracy, missed) / (1 - usual), TOLERANCE, _MOST_SLIPS)
    landing, evidence = np.ascontiguousarray(pooled.T / missed), np.zeros_like(belief)
    for person, answer, items_of in ballots.blocks():
        each, rules = np.arange(len(person)), ballots.is_rule[person]
        expected = slips[person] * landing[answer]
        expected[each, answer] = 1 - slips[person, answer]
        counts = items_of @ belief
        confusion = (counts + _CONFUSION_PRIOR * expected) / (totals[person] + _CONFUSION_PRIOR)
        logs = np.log(confusion)
        if rules.any():
            # A rule's answer says nothing, but whether it fires does.
            fires = (counts[rules] + 1) / (belief.sum(0) + 2)
            logs[rules] = special.logit(fires)
            evidence += np.log1p(-fires).sum(0)
        touched = np.unique(items_of.indices)
        evidence[touched] += items_of[:, touched].T @ logs
    return evidence, accuracy


def find_factions(ballots: Ballots) -> list[np.ndarray]:
    """The annotators of each faction, the busiest first; or nothing, if all agree as one."""
    columns = np.unique(ballots.item * ballots.classes + ballots.given, return_inverse=True)[1]
    marks = sparse.csr_array((np.ones(len(columns)), (ballots.who, columns)))
    shared = sparse.triu(ballots.seen @ ballots.seen.T, 1).tocoo()
    # Fewer shared items than this cannot show clear agreement between two classes.
    first, second, both = (
        x[shared.data > _CLEAR_AGREEMENT**2] for x in (*shared.coords, shared.data)
    )
    if not len(both):
        return []
    habits = ballots.answers.multiply(1 / ballots.cast[:, None]).tocsr()
    chance = habits[first].multiply(habits[second]).sum(1)
    excess = (marks @ marks.T)[first, second] - both * chance
    variance = both * chance * (1 - chance)
    linked = excess > _CLEAR_AGREEMENT * np.sqrt(variance) + 1
    links = sparse.coo_array((both[linked], (first[linked], second[linked])), shared.shape)
    faction = csgraph.connected_components(links, directed=False)[1]
    candidates = np.flatnonzero(np.bincount(faction) > 1)
    if len(candidates) < 2:
        return []
    main, *others = candidates[np.argsort(-np.bincount(faction, ballots.cast)[candidates])]

    def stands_apart(other: int) -> bool:
        """Whether it shows clearly under half the agreement with `main` that each has within."""
        inside = np.isin(faction[first], (main, other)) & np.isin(faction[second], (main, other))
        across, room = inside & (faction[first] != faction[second]), both * (1 - chance)
        kappa = excess[inside & ~across].sum() / room[inside & ~across].sum()
        most = excess[across].sum() + _CLEAR_AGREEMENT * np.sqrt(variance[across].sum())
        return bool(most < kappa / 2 * room[across].sum())

    apart = list(filter(stands_apart, others))
    return [np.flatnonzero(faction == number) for number in (main, *apart)] if apart else []


def likeliest_faction(ballots: Ballots, factions: list[np.ndarray], reference: np.ndarray) -> int:
    """The faction whose votes most often match `reference`, which is -1 for items that it lacks."""
    known = reference[ballots.item]

    def matches(faction: np.ndarray) -> float:
        own = np.isin(ballots.who, faction) & (known >= 0)
        return np.sum(own & (known == ballots.given)) / (own.sum() + 1)

    return int(np.argmax(list(map(matches, factions))))
