"""Free text as sparse counts of words and of runs of characters. It needs no download."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TypedDict

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer

from robust_clip.data.names import fold

# Runs of characters serve any script, and survive misspelling. The default pattern for a word
# would cut one at a combining accent.
_KINDS: dict[str, dict[str, object]] = {
    "words": {"ngram_range": (1, 2), "token_pattern": r"[^\s.,;:!?()\[\]\"/\\]+"},
    "characters": {"ngram_range": (2, 4), "analyzer": "char_wb"},
}
# The terms are learnt from at most about this many texts, and this many characters.
_LEARNT_FROM, _MOST_CHARACTERS = 50_000, 250_000_000
# scikit-learn lists all of a text's terms before it counts them, so it gets this much at a time.
_PIECE = 20_000


class Vocabulary(TypedDict):
    """The terms of one kind, as they are stored.

    Attributes:
      terms: One on each line.
      weights: Their inverse document frequencies, with spaces between them.
      longest: How many characters of a text are read, or None for all.
    """

    terms: str
    weights: str
    longest: int | None


def learn(texts: Sequence[str], most: int) -> dict[str, Vocabulary]:
    """The commonest terms of each kind."""
    step = 1 + max(len(texts) // _LEARNT_FROM, sum(map(len, texts)) // _MOST_CHARACTERS)
    sample, found = texts[::step], {}
    for kind in _KINDS:
        try:
            fitted = _vectorizer(kind, None, min_df=2, max_features=most // 2).fit(sample)
        except ValueError:  # No term occurs twice.
            continue
        terms = "\n".join(fitted.get_feature_names_out())
        weights = " ".join(f"{weight:.3f}" for weight in fitted.idf_)
        found[kind] = Vocabulary(terms=terms, weights=weights, longest=None)
    return found


def apply(texts: Sequence[str], learnt: dict[str, Vocabulary]) -> sparse.csr_matrix:
    parts = [sparse.csr_matrix((len(texts), 0), dtype=np.float32)]
    for kind, stored in learnt.items():
        vectorizer = _vectorizer(kind, stored["longest"], vocabulary=stored["terms"].split("\n"))
        vectorizer.idf_ = np.array(stored["weights"].split(), np.float32)
        parts.append(vectorizer.transform(texts))
    return sparse.hstack(parts, "csr")


def _vectorizer(kind: str, longest: int | None, **options: object) -> TfidfVectorizer:
    """It reads the first `longest` characters of each text, or with None all of them."""
    terms_of = TfidfVectorizer(preprocessor=fold, **_KINDS[kind]).build_analyzer()

    def terms(text: str) -> Iterator[str]:
        text = text[:longest]
        pieces = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
        return itertools.chain.from_iterable(map(terms_of, pieces))

    return TfidfVectorizer(analyzer=terms, sublinear_tf=True, dtype=np.float32, **options)
