"""Judges the label of each word of each sentence."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from robust_clip._src.errors import InputError
from robust_clip.audit import arguments
from robust_clip.audit.arguments import NO_LABEL
from robust_clip.audit.label_errors import LabelErrors, audit_indices

# How transformers marks padding, and the later pieces of a word.
_IGNORED = -100


def find_token_errors(
    labels: ArrayLike | Iterable[object],
    probabilities: ArrayLike | Iterable[ArrayLike],
    *,
    classes: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    reviewed: ArrayLike | Iterable[object] | None = None,
) -> LabelErrors:
    """Finds the words whose labels are likely to be wrong, as in named entities.

    The words of all the sentences are the rows of one `find_label_errors`. Each is judged on its
    own, so the labels need not be valid IOB, and nor need the suggestions be.

    Args:
      labels: For each sentence, a list with each word's column of `probabilities`, or one of
        `classes`. -100, -1 or None is no label, as for padding.
      probabilities: For each sentence, [words, classes], from a model that was not trained on that
        sentence. Or one padded array, [sentences, length, classes], with labels padded alike. Where
        there is no label, they may be anything.
      classes: The label of each column.
      groups: A value for each sentence. Those with the same one are not separate evidence.
      reviewed: Like `labels`: the true labels of each sentence that someone has checked, and None
        for each other sentence.

    Returns:
      A value for each word, as in `scores[sentence][word]`. If `probabilities` is one padded
      array, these are arrays of [sentences, length]. Otherwise each sentence has an array.

    >>> truth = [np.arange(3 + row % 4) % 3 for row in range(100)]
    >>> labels = [[1 + row % 2, *t[1:]] if row < 10 else t for row, t in enumerate(truth)]
    >>> found = rc.audit.find_token_errors(labels, [0.05 + 0.85 * np.eye(3)[t] for t in truth])
    >>> found.flagged[0].tolist(), found.suggested[0].tolist()
    ([True, False, False], [0, 1, 2])
    """
    p, lengths = _end_to_end(probabilities, classes)
    sentence, starts = np.repeat(np.arange(len(lengths)), lengths), np.cumsum(lengths) - lengths
    position, count = np.arange(len(p)) - starts[sentence], p.shape[1]

    def place(word: int) -> str:
        return f"Word {position[word]} in sentence {sentence[word]}"

    def indices(rows: object, name: str) -> np.ndarray:
        return arguments.as_indices(_words(rows, lengths, name), classes, count, name, place)

    given = indices(labels, "labels")
    truth = np.full(len(p), NO_LABEL) if reviewed is None else indices(reviewed, "reviewed")
    if not (kept := np.flatnonzero(given != NO_LABEL)).size:
        raise InputError("No word has a label.")
    # Copies of a sentence are one piece of evidence for each of its words.
    group = arguments.groups_of(groups, len(lengths))[sentence] * lengths.max() + position
    names = np.arange(count) if classes is None else np.asarray(classes)
    checked = arguments.as_probabilities(p[kept], place=lambda row: place(kept[row]))
    found = audit_indices(given[kept], checked, names, group[kept], truth[kept]).conclude()

    def by_sentence(values: np.ndarray, unlabelled: ArrayLike = 0) -> np.ndarray:
        words = np.full(len(p), unlabelled, values.dtype)
        words[kept] = values
        if getattr(probabilities, "ndim", None) == 3:
            return words.reshape(len(lengths), -1)
        return np.fromiter(np.split(words, starts[1:]), object)

    return dataclasses.replace(
        found,
        scores=by_sentence(found.scores),
        suggested=by_sentence(found.suggested, names[p.argmax(1)]),
        flagged=by_sentence(found.flagged),
        judged=by_sentence(found.judged),
    )


def _end_to_end(probabilities: Any, classes: ArrayLike | None) -> tuple[np.ndarray, np.ndarray]:
    """[words, classes] for all the sentences, and how many words each has."""
    sentences = np.asarray(probabilities) if hasattr(probabilities, "shape") else probabilities
    parts: list[np.ndarray] = []
    lengths = []
    for number, sentence in enumerate(sentences if np.iterable(sentences) else ()):
        p = arguments.as_numbers(sentence)
        if p.shape[:1] != (0,):
            if p.ndim != 2 or p.shape[1] < 2 or (parts and p.shape[1] != parts[0].shape[1]):
                raise InputError(
                    f"Sentence {number} of probabilities has the shape {p.shape}. Each needs "
                    "[words, classes], with the same two or more classes."
                )
            parts.append(arguments.aligned(p, sentence, classes))
        lengths.append(len(p))
    if not parts:
        raise InputError("probabilities has no words. It needs [words, classes] for each sentence.")
    return np.concatenate(parts), np.array(lengths)


def _words(sentences: object, lengths: np.ndarray, name: str) -> np.ndarray:
    """The labels of all the words, with None for none."""
    words: list[object] = []
    for number, row in enumerate(arguments.as_lists(sentences, len(lengths), name, "word labels")):
        if row is not None and len(row) != lengths[number]:
            raise InputError(
                f"Sentence {number} has {len(row)} words in {name} but {lengths[number]} in "
                "probabilities. Give one row of probabilities for each word, or the label -100 "
                "for each row that is padding or a later piece of a word."
            )
        words += [None] * lengths[number] if row is None else row
    return np.array([None if word == _IGNORED else word for word in words], object)
