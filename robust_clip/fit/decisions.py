"""A reviewer's decisions, and how they find their rows and add up."""

import dataclasses
from collections.abc import Iterable, Sequence

from robust_clip._src.errors import InputError, listing, suggestion
from robust_clip._src.notes import Caution, Note
from robust_clip.data.labels import UNLABELLED, class_of
from robust_clip.data.names import fold
from robust_clip.fit.identity import Fingerprint, RowIndex, Unplaced
from robust_clip.reports import suspects

# The labels by which a file takes a decision back, and drops a row. The brackets keep them apart
# from any likely class.
WITHDRAWN, DROP = "<withdrawn>", "<drop>"
# The label of a dropped row, once its file has been read: it has none.
DROPPED = ""
# The list of rows, on the page, from which a decision comes unless its line names another; and
# how the name of a random sample's list begins.
SUSPECTS, SAMPLE = "suspects", "sample"
COLUMNS = ("row", "given_label", "label", "item", "fingerprint", "list", "stamp")
_MOST_NAMED = 10
_VANISHED_ADVICE = (
    f"If those rows were deleted, give their lines the label {WITHDRAWN}, in their own file or in "
    "the workdir's all_decisions.csv. If they were edited, and no row has moved, take the column "
    "fingerprint out of a copy of those files, and fit with it in a new --workdir. Or run `clean` "
    "on the data as it was, and edit what that writes."
)


@dataclasses.dataclass(frozen=True)
class Decision:
    """One line of a file of decisions.

    It finds its row by `fingerprint`; without one, by the id in `item`; and failing both, by `row`.

    Attributes:
      row: Where the row stood, from 0. Once placed, where it stands, or None if it is gone.
      label: Its right class, DROPPED, or WITHDRAWN.
      given_label: The label that it had when it was reviewed, if that is known.
      item: What a person knows it by: its id, its file, or the start of its cells.
      fingerprint: What the row is, as `RowIndex` writes it.
      list: The list of rows in which the reviewer met it, which says why it was looked at.
      stamp: When or where it was made, which tells a copy of it from a new decision that is alike.
      source: The file and line, for messages.
    """

    row: int | None
    label: str
    given_label: str = ""
    item: str = dataclasses.field(default="", compare=False)
    fingerprint: str = ""
    list: str = SUSPECTS
    stamp: str = ""
    source: str = dataclasses.field(default="an earlier round", compare=False)

    def to_json(self) -> dict[str, int | str | None]:
        return {name: getattr(self, name) for name in COLUMNS}

    def __str__(self) -> str:
        return self.item or ("a row" if self.row is None else f"row {self.row}")


def spelt(line: Decision, classes: Sequence[str]) -> Decision:
    """A line of a file, with its labels as the classes spell them."""
    label = _spelling(line.label, classes)
    if fold(label) == DROP and label not in classes:
        label = DROPPED
    return dataclasses.replace(line, label=label, given_label=_spelling(line.given_label, classes))


def suggested(line: suspects.Line) -> Decision:
    """The decision that a line of suspects.csv suggests."""
    return Decision(
        row=line.row,
        label=line.suggested_label,
        given_label=line.given_label,
        item=line.item,
        fingerprint=line.fingerprint,
        source=f"flagged as row {line.row}",
    )


def is_check(decision: Decision) -> bool:
    """Whether its row was looked at because a random sample drew it."""
    return decision.list.startswith(f"{SAMPLE}-")


def is_by_position(decision: Decision) -> bool:
    return not decision.fingerprint and not decision.item


def at_row(decision: Decision, count: int) -> int:
    """The row that a decision names by its number, among `count` rows."""
    if decision.row is None or not 0 <= decision.row < count:
        raise InputError(
            f"{decision.source}: `row` must be a whole number from 0 to {count - 1:,}."
        )
    return decision.row


def check_positions(decisions: Sequence[Decision], labels: Sequence[str]) -> None:
    """Refuses lines that have only a row number, if their given_label shows that rows have moved.

    Either every such row has the label that it was reviewed under, or, after `clean`, every one
    has its new label. With two classes, a row that may have either could be any row.
    """
    lines = [(d, labels[at_row(d, len(labels))]) for d in decisions if is_by_position(d)]
    lines = [(d, now) for d, now in lines if d.given_label.strip()]
    moved = [d for d, now in lines if now != d.given_label]
    if moved and any(now != d.label for d, now in lines):
        raise InputError(
            f"{moved[0].source}: row {moved[0].row} of the data is not labelled "
            f"{moved[0].given_label!r}, as it was when reviewed. These decisions are for another "
            "file, or its rows have moved, or a spreadsheet has rewritten its labels."
        )


def place(
    files: Sequence[Sequence[Decision]], index: RowIndex, classes: Sequence[str], advice: str
) -> list[Decision]:
    """What some files of decisions add up to, with each decision at its row in this data.

    A later file wins over an earlier one. A decision whose row is gone stays, with no `row`.

    Raises:
      InputError: If any cannot be placed for certain. Its message ends with `advice`.
    """
    # A decision that has no row is known by its fingerprint, so that it can still be withdrawn.
    standing: dict[int | str, Decision] = {}
    doubts: dict[int | str, str] = {}
    for file in files:
        seen: dict[int | str, str] = {}
        for decision in file:
            key: int | str = decision.fingerprint or decision.item
            try:
                row = _find(decision, index)
            except Unplaced as why:
                row, doubts[key] = None, str(why)
            if row is not None:
                doubts.pop(row, None)
                if doubt := _doubt_of_labels(decision, row, index):
                    doubts[row] = doubt
                key, decision = row, _placed(decision, row, index, classes)
            if seen.setdefault(key, decision.label) != decision.label:
                raise InputError(f"{decision.source}: {decision} has two different decisions.")
            if key in standing and is_check(standing[key]) and not is_check(decision):
                # Second thoughts on a row do not take it out of its sample.
                decision = dataclasses.replace(decision, list=standing[key].list)
            standing[key] = decision
    standing = {key: d for key, d in standing.items() if d.label != WITHDRAWN or d.label in classes}
    if unsure := [f"  {d} ({d.source}): {doubts[k]}." for k, d in standing.items() if k in doubts]:
        more = [f"  And {len(unsure) - _MOST_NAMED:,} more."] if len(unsure) > _MOST_NAMED else []
        first = "These changes cannot be placed on their rows for certain, so nothing is written."
        raise InputError("\n".join([first, *unsure[:_MOST_NAMED], *more, advice]))
    return [
        decision if isinstance(key, int) else dataclasses.replace(decision, row=None)
        for key, decision in standing.items()
    ]


def row_of(decision: Decision, index: RowIndex) -> int | None:
    """Where its row stands in this data, if that is certain."""
    try:
        return _find(decision, index)
    except Unplaced:
        return None


def by_row(decisions: Iterable[Decision], classes: Sequence[str]) -> dict[int, int]:
    """For each placed decision, its row's class or UNLABELLED."""
    index = {name: place for place, name in enumerate(classes)} | {DROPPED: UNLABELLED}
    return {d.row: index[d.label] for d in decisions if d.row is not None}


def notes_on_numbers(lines: Iterable[Decision]) -> list[Note]:
    if not (numbered := sum(map(is_by_position, lines))):
        return []
    return [
        Caution(
            f"Decisions that name a row only by number: {numbered:,}. They are right only if no "
            "row has been sorted, added or removed since they were made."
        )
    ]


def notes_on_gone(decisions: Iterable[Decision], what: str = "Decisions") -> list[Note]:
    gone = [decision for decision in decisions if decision.row is None]
    if not gone:
        return []
    note = (
        f"{what} on rows that are no longer in the data are not applied: {len(gone):,} "
        f"({listing(gone, 5)})."
    )
    # To delete a row that one has dropped is the expected next step.
    return [Caution(note) if any(decision.label for decision in gone) else note]


def _find(decision: Decision, index: RowIndex) -> int | None:
    if wanted := Fingerprint.parse(decision.fingerprint):
        return index.find(wanted, decision.given_label, decision.label, decision.row)
    if decision.item:
        return index.find_id(decision.item) if index.id_column else None
    return at_row(decision, len(index))


def _doubt_of_labels(decision: Decision, row: int, index: RowIndex) -> str | None:
    """Why its labels may not be what its reviewer meant. A spreadsheet turns 1.10 into 1.1."""
    given, now = decision.given_label, index.labels[row]
    if index.voted or now in ("", decision.label):
        return None
    if given and given != now:
        cause = "a spreadsheet has rewritten" if _are_one_number(given, now) else "check"
        return f"its given_label is {given!r}, but the row is labelled {now!r}; {cause} the labels"
    if not given and _are_one_number(decision.label, now):
        return (
            f"a spreadsheet may have turned its label {now!r} into {decision.label!r}; if not, add "
            "the column given_label"
        )
    return None


def _are_one_number(first: str, second: str) -> bool:
    try:
        return float(first) == float(second)
    except ValueError:
        return False


def _placed(decision: Decision, row: int, index: RowIndex, classes: Sequence[str]) -> Decision:
    if decision.label not in (*classes, DROPPED, WITHDRAWN):
        raise InputError(
            f"{decision.source}: {decision.label!r} is none of the classes {listing(classes)}."
            f"{suggestion(decision.label, [*classes, WITHDRAWN, DROP])}"
        )
    return dataclasses.replace(
        decision,
        row=row,
        given_label=index.labels[row],
        item=index.items[row],
        fingerprint=index.fingerprints[row],
    )


def _spelling(text: str, classes: Sequence[str]) -> str:
    """A label as the classes spell it, or as it is if it is none of them."""
    label = class_of(text, classes)
    if label != UNLABELLED:
        return classes[label]
    return WITHDRAWN if fold(text) == WITHDRAWN else text.strip()


def check_vanished(
    standing: Sequence[Decision],
    new: Sequence[Decision],
    placed: Sequence[Decision],
    index: RowIndex,
    fitted: Sequence[Decision],
) -> None:
    """Raises an InputError if a decision has newly lost its row, and that row may still be there.

    An edit changes a row's fingerprint, so the row seems to vanish and another to appear.

    Args:
      standing: The workdir's decisions before this command.
      new: The lines that this command has read.
      placed: What both add up to in this data.
      index: The rows of this data.
      fitted: A line for each row of the workdir's last fit, if it has had one.
    """
    _check_ids(new, placed)
    lost = {d.fingerprint for d in placed if d.row is None and d.fingerprint}
    lost -= {d.fingerprint for d in standing if d.row is None}
    gone = {d.fingerprint: d for d in (*standing, *new) if d.fingerprint in lost}
    if not gone:
        return
    earlier = list(filter(None, (Fingerprint.parse(line.fingerprint) for line in fitted)))
    appeared = index.rows_beyond(earlier) if earlier else _in_their_places(gone, new, index)
    edited = [
        str(decision) if decision.row is None else f"row {decision.row}"
        for text, decision in gone.items()
        if (wanted := Fingerprint.parse(text)) and index.may_have_become(wanted, appeared)
    ]
    if edited:
        raise InputError(
            f"Decided rows have vanished while other rows appeared, so they may have been edited: "
            f"{len(edited):,} ({listing(edited, 5)}). Nothing is written. {_VANISHED_ADVICE}"
        )


def _in_their_places(
    gone: dict[str, Decision], new: Sequence[Decision], index: RowIndex
) -> set[int]:
    """With no earlier fit to compare with: the rows that stand just where the lost ones stood.

    A deletion would have moved the later rows, so if any decided row has moved, there are none.
    """
    numbered = [line for line in new if line.row is not None and line.fingerprint not in gone]
    if any(row_of(line, index) not in (line.row, None) for line in numbered):
        return set()
    return {
        line.row
        for line in gone.values()
        if line.row is not None and 0 <= line.row < len(index) and line.label != DROPPED
        if line.given_label in ("", index.labels[line.row])
    }


def _check_ids(new: Sequence[Decision], placed: Sequence[Decision]) -> None:
    """Some ids may be of deleted rows. If none at all is found, they are of other data."""
    by_id = [line for line in new if line.item and not line.fingerprint and line.label != WITHDRAWN]
    unknown = {d.item for d in placed if d.row is None and not d.fingerprint}
    if any(line.label != DROPPED for line in by_id) and all(d.item in unknown for d in by_id):
        raise InputError(
            f"{by_id[0].source}: no row has any of this file's ids ({listing(by_id, 5)}). It may "
            "be for other data, or a spreadsheet may have rewritten them."
        )
