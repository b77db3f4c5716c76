"""When two spellings of a header, class or category may mean the same."""

import re
import unicodedata
from collections.abc import Mapping

MISSING = frozenset(
    {"", "na", "n/a", "nan", "null", "none", "nil", "?", "-", "--", ".", "<na>", "#n/a", "\\n"}
)


def fold(text: str) -> str:
    """Ignores letter case, spacing and how an accent is encoded."""
    visible = re.sub("[\u200b\ufeff]", "", unicodedata.normalize("NFKC", text))
    return " ".join(visible.casefold().split())


def tidy(text: str) -> str:
    """Drops outer spaces, and writes a whole number one way: 1.0, 1,0 and 1 are one value."""
    text = unicodedata.normalize("NFC", text).strip()
    whole = re.fullmatch(r"([+-]?\d+)[.,]00?", text)
    return whole[1] if whole else text


def unpadded(text: str) -> str:
    """A whole number without its plus or the zeros that pad it, which a spreadsheet drops.

    >>> [unpadded(text) for text in ("007", "+7", "000", "07b")]
    ['7', '7', '0', '07b']
    """
    return re.sub(r"^\+?0*(?=\d+$)", "", text)


def strays(counts: Mapping[str, int]) -> dict[str, str]:
    """Maps each rare spelling to the common one that it folds to.

    Spellings that are both common stay apart: real classes can differ only by case.
    """
    merged: dict[str, str] = {}
    commonest: dict[str, str] = {}
    for text in sorted(counts, key=lambda text: (-counts[text], text)):
        key = unpadded(fold(text))
        main = commonest.setdefault(key, text)
        if main != text and is_rare_beside(counts[text], counts[main]):
            merged[text] = main
    return merged


def is_rare_beside(count: int, other: int) -> bool:
    """Whether a spelling with `count` rows may be a slip for one with `other` rows."""
    return other >= count * (3 if count <= 2 else 10)


def is_hidden(name: str) -> bool:
    """Whether a file or folder is the operating system's, and no part of the data."""
    return name.startswith(".") or name.lower() == "__macosx"


def is_named_as_label(header: str) -> bool:
    """Whether a column is called something like clean_label or tag_names."""
    return bool(set(re.findall("[a-z]+", header.lower())) & {"label", "labels", "tag", "tags"})
