"""suspects.csv, which ranks the labels of a data set. `fit` and `train` both write it here.

The first five columns, and `note`, are always there. Each of the others is there if its writer
knows it, and has the same meaning and order whoever that is.
"""

import csv
import dataclasses
import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from robust_clip._src.errors import InputError
from robust_clip.reports import exports
from robust_clip.runs import storage

FILE = "suspects.csv"
Texts = Sequence[str] | np.ndarray
# The user's id column follows the first five, under its own heading.
_ID_PLACE = 5


@dataclasses.dataclass(frozen=True, kw_only=True)
class Suspects:
    """The columns, in their order. Each has a value for every row that is ranked.

    Attributes:
      row: Its place in the data, from 0.
      given_label: Its label before any review, or "" if it had none.
      suggested_label: Its likeliest true class.
      score: The estimated chance that its true class is not `given_label`.
      flagged: Whether it is worth a review: its score is over 1/2, and another class is suggested.
        `fit` withholds a flag that it has reason to doubt.
      id: The user's own name for the row.
      tag: With --target=tags, which tag the line is about. Its labels are `present` and `absent`.
      position: With --target=tokens, which of the row's words the line is about, from 0.
      word: That word.
      note: Why the row is not judged as the others are, or "".
      belief: The probability of `given_label` from the features alone, before the label is seen.
      confidence: With votes, the estimated chance that their consensus is right.
      votes: How many votes it has.
      ask_again: Its rank, from 1, among the rows that are most worth another vote.
      clean_label: Its true class.
      item: What a person knows it by, if it has no id.
      fingerprint: What finds it again once the data has been sorted.
    """

    row: np.ndarray
    given_label: Texts
    suggested_label: Texts
    score: np.ndarray
    flagged: np.ndarray
    id: Texts | None = None
    tag: Texts | None = None
    position: np.ndarray | None = None
    word: Texts | None = None
    note: Texts
    belief: np.ndarray | None = None
    confidence: np.ndarray | None = None
    votes: np.ndarray | None = None
    ask_again: np.ndarray | None = None
    clean_label: Texts | None = None
    item: Texts | None = None
    fingerprint: Texts | None = None

    def as_csv(self, order: np.ndarray, id_heading: str = "id") -> str:
        """The file's text. `order` gives the lines, which must have the likeliest error first."""
        every = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        every["flagged"] = np.where(self.flagged, "true", "false")
        # An id may be called `item`, since that column says the same where there is no id.
        absent = {name for name in ("tag", "position", "word") if every[name] is None}
        if id_heading in every.keys() - {"id", "item", *absent}:
            id_heading = f"your_{id_heading}"
        columns = {name: values for name, values in every.items() if values is not None}
        headings = [id_heading if name == "id" else name for name in columns]
        lines = ([values[place] for values in columns.values()] for place in order.tolist())
        return exports.as_csv([headings, *lines])


class Line(NamedTuple):
    """What is read back of one row. A file with no fingerprints leaves the last two blank."""

    row: int
    given_label: str
    suggested_label: str
    flagged: bool
    item: str
    fingerprint: str


def read(folder: storage.Folder, classes: Sequence[str]) -> list[Line]:
    """Every row of a `fit` workdir's file, in the order that the data had."""
    path = folder / FILE
    names = {str(exports.inert(name)): name for name in (*classes, "")}
    try:
        header, *rows = csv.reader(io.StringIO(path.read_bytes().decode("utf-8-sig"), newline=""))
        after_id = _ID_PLACE + 1  # An id may have any name, and a user may add columns at the end.
        has_fingerprints = "fingerprint" in header[after_id:]
        fingerprint = header.index("fingerprint", after_id) if has_fingerprints else 0
        item = header.index("item") if "item" in header else _ID_PLACE
        lines = [
            Line(
                row=int(cells[0]),
                given_label=names[cells[1]],
                suggested_label=names[cells[2]],
                flagged=cells[4].lower() == "true",
                item=cells[item] if has_fingerprints else "",
                fingerprint=cells[fingerprint] if has_fingerprints else "",
            )
            for cells in rows
        ]
    except FileNotFoundError as error:
        raise InputError(f"{path} is missing. Run the same `fit` command to write it.") from error
    except (IndexError, KeyError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error}).") from error
    lines.sort(key=lambda line: line.row)
    if not lines or any(line.row != place for place, line in enumerate(lines)):
        raise InputError(f"{path} is damaged: it has lost some of its lines.")
    return lines
