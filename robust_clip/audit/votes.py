"""Combines several annotators' votes, after Dawid and Skene (1979), with a model's belief."""

import dataclasses

import numpy as np
from numpy.typing import ArrayLike

from robust_clip._src.errors import InputError, listing
from robust_clip.audit import annotators as annotator_model
from robust_clip.audit import arguments
from robust_clip.audit.blend import LEAST_ROWS


@dataclasses.dataclass(frozen=True)
class Consensus:
    """What `combine_votes` finds.

    Attributes:
      labels: Each item's likeliest class.
      confidence: The estimated chance that it is right.
      probabilities: The same for every class, as [items, classes].
      classes: The label of each of those columns.
      votes: How many votes each item has.
      ask_again: The items, from the one most worth another vote.
      annotators: Their names, sorted.
      annotator_votes: How many votes each gave.
      annotator_accuracy: The estimated share of those that are right.
      warnings: What was irregular in the votes, in sentences.
      doubts: Those of the warnings for which the whole consensus may be wrong.

    >>> rc.audit.combine_votes([0, 0, 0], ["a", "b", "c"], ["cat", "dog", "cat"]).labels.tolist()
    ['cat']
    """

    labels: np.ndarray
    confidence: np.ndarray
    probabilities: np.ndarray
    classes: np.ndarray
    votes: np.ndarray
    ask_again: np.ndarray
    annotators: np.ndarray
    annotator_votes: np.ndarray
    annotator_accuracy: np.ndarray
    warnings: list[str]
    doubts: list[str] = dataclasses.field(default_factory=list)


def combine_votes(
    items: ArrayLike,
    annotators: ArrayLike,
    labels: ArrayLike,
    probabilities: ArrayLike | None = None,
    *,
    classes: ArrayLike | None = None,
    reviewed: ArrayLike | None = None,
) -> Consensus:
    """One label for each item, from votes in a long table.

    Item i is of class k with a chance proportional to p_ik^b times the product, over its votes, of
    C_a(k, vote). EM estimates each annotator's confusions C_a, and how much the model counts, b.
    For an annotator who only ever names one class, as a labelling rule does, silence counts too.

    Args:
      items: For each vote, the number of its item, from 0.
      annotators: For each vote, who gave it. Of one annotator's votes on an item, the last counts.
      labels: For each vote, the class; as in `find_label_errors` if there are probabilities.
      probabilities: [items, classes], each row from a model that was not trained on that item.
      classes: The label of each column. With no probabilities, by default all that were voted for.
      reviewed: For each item, its true class where someone has checked it, and otherwise -1 or
        None. Those items keep that class, and show how good each annotator is.

    >>> votes = np.array([[0, 0, 1], [1, 1, 0], [1, -1, 0], [0, 0, 1]])  # A column for each person.
    >>> items, people = np.nonzero(votes >= 0)
    >>> found = rc.audit.combine_votes(items, people, votes[items, people])
    >>> found.labels.tolist(), int(found.annotator_accuracy.argmin())
    ([0, 1, 1, 0], 2)
    """
    p = None if probabilities is None else arguments.as_probabilities(probabilities, classes)
    warnings: list[str] = []
    if p is None and classes is None:
        classes = np.array(_classes_voted_for(labels, warnings))
    names = np.arange(p.shape[1]) if classes is None and p is not None else np.asarray(classes)
    given = arguments.as_indices(labels, classes, len(names) if p is None else p.shape[1])
    item, person = np.asarray(items), np.asarray(annotators)
    if item.dtype.kind not in "iu" or not item.shape == person.shape == given.shape:
        raise InputError("items must be whole numbers, with an annotator and a label for each.")
    size = int(item.max(initial=-1)) + 1 if p is None else len(p)
    truth = np.full(size, -1)
    if reviewed is not None:
        truth = arguments.as_indices(reviewed, classes, len(names), "reviewed")
        size = max(size, len(truth)) if p is None else size
        if len(truth) != size:
            raise InputError(f"reviewed must have a value for each of the {size:,} items.")
    if (unknown := (item < 0) | (item >= size)).any():
        warnings.append(
            f"Votes on unknown items are left out: {listing(np.unique(item[unknown]))}."
        )
    usable = np.flatnonzero(~unknown & (given >= 0))
    if not usable.size:
        raise InputError("There is no vote on any item.")
    people, who = np.unique(person[usable], return_inverse=True)
    last = (
        len(who)
        - 1
        - np.unique((item[usable].astype(np.int64) * len(people) + who)[::-1], return_index=True)[1]
    )
    if repeats := len(who) - len(last):
        warnings.append(f"Votes that a later one by the same annotator replaces: {repeats:,}.")
    item, who, given = item[usable][last], who[last], given[usable][last]
    votes, cast = np.bincount(item, minlength=size), np.bincount(who)
    if (idle := np.flatnonzero(votes == 0)).size:
        source = "how common each class is" if p is None else "the model"
        warnings.append(f"Items with no vote are labelled by {source} alone: {listing(idle)}.")
    if (lone := people[cast == 1]).size:
        warnings.append(f"Annotators with one vote are taken to be about average: {listing(lone)}.")

    ballots, doubts = annotator_model.Ballots(item, who, given, size, len(names)), list[str]()
    trusted = _faction_to_trust(ballots, people, p, truth, doubts)
    belief, accuracy = annotator_model.fit(ballots, p, truth, trusted)
    confidence = belief.max(1)
    # An item with few votes gains more from another than one on which many already differ.
    worth = (1 - confidence) / np.sqrt(1 + votes)
    return Consensus(
        names[belief.argmax(1)],
        confidence,
        belief,
        names,
        votes,
        np.argsort(-worth, kind="stable"),
        people,
        cast,
        accuracy,
        doubts + warnings,
        doubts,
    )


def _classes_voted_for(labels: ArrayLike, warnings: list[str]) -> list[object]:
    found = set(arguments.as_values(labels)) - {None}
    if arguments.NO_LABEL in found:
        found.remove(arguments.NO_LABEL)
        advice = "If -1 is a class, list it with the others in classes=."
        if len(found) < 2:
            raise InputError(f"A vote of -1 is no vote, which leaves under two classes. {advice}")
        warnings.append(f"A vote of -1 is taken as no vote. {advice}")
    try:
        return np.sort(np.array(list(found), object)).tolist()
    except TypeError as error:
        raise InputError("labels mixes numbers with text. Give them all as one type.") from error


def _faction_to_trust(
    ballots: annotator_model.Ballots,
    people: np.ndarray,
    p: np.ndarray | None,
    truth: np.ndarray,
    doubts: list[str],
) -> np.ndarray | bool:
    """The votes from whose majority the search starts. Usually that is all of them."""
    if not (found := annotator_model.find_factions(ballots)):
        return True
    names = [listing(people[faction]) for faction in found]
    doubt = (
        "These sets of annotators each agree closely, but with each other no more than chance "
        f"would give: {'; '.join(names)}. All but one set may be copies of the same answers."
    )
    ask = "Check some items to see who is right"
    if np.count_nonzero(truth >= 0) >= LEAST_ROWS:
        best, reason = (
            annotator_model.likeliest_faction(ballots, found, truth),
            "whom the checked items bear out",
        )
    elif p is not None:
        best, reason = (
            annotator_model.likeliest_faction(ballots, found, p.argmax(1)),
            f"with whom the model agrees most. {ask}",
        )
    else:
        best, reason = 0, f"who gave most votes. {ask}"
    doubts.append(f"{doubt} The consensus follows {names[best]}, {reason}.")
    return np.isin(ballots.who, found[best])
