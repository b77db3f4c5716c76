"""Finds the entities that word labels such as B-PER, I-PER and O mark."""

import re
from collections.abc import Sequence
from typing import NamedTuple

OUTSIDE = "O"
# Where a word lies in its entity, and perhaps that entity's kind. BILOU writes L for E, U for S.
_LABEL = re.compile(r"([BIESLU])(?:[-_](.+))?")
_AS_BIOES = {"L": "E", "U": "S"}


class Entity(NamedTuple):
    """The words from `start` up to `stop`, as in a slice."""

    kind: str
    start: int
    stop: int


def parts(label: str) -> tuple[str, str] | None:
    """A label's place (B, I, E, S or O) and kind; None if it has no such form."""
    if label == OUTSIDE:
        return OUTSIDE, ""
    found = _LABEL.fullmatch(label)
    return (_AS_BIOES.get(found[1], found[1]), found[2] or "") if found else None


def are_marked(names: Sequence[str]) -> bool:
    """Whether these classes mark entities, in IOB1, IOB2, BIOES or BILOU."""
    return all(map(parts, names))


def find(labels: Sequence[str]) -> list[Entity]:
    """Those of one sentence. As in the CoNLL evaluation, an I that continues nothing begins one.

    >>> find(["B-PER", "I-PER", "O", "I-LOC"])
    [Entity(kind='PER', start=0, stop=2), Entity(kind='LOC', start=3, stop=4)]
    """
    found: list[Entity] = []
    is_open = False
    for index, label in enumerate(labels):
        if not (known := parts(label)):
            raise ValueError(f"{label!r} is neither O nor a label such as B-PER or I-PER.")
        place, kind = known
        if is_open and place in "IE" and kind == found[-1].kind:
            found[-1] = found[-1]._replace(stop=index + 1)
        elif place != OUTSIDE:
            found.append(Entity(kind, index, index + 1))
        is_open = place in "BI"
    return found
