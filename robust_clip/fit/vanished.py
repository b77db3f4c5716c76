"""Refuses to take a decided row for deleted when it may only have been edited.

An edit changes a row's fingerprint, so the row seems to vanish and another to appear.
"""

from collections.abc import Sequence

from robust_clip._src.errors import InputError, listing
from robust_clip.fit import decisions
from robust_clip.fit.decisions import DROPPED, WITHDRAWN, Decision
from robust_clip.fit.fingerprints import Fingerprint
from robust_clip.fit.identity import RowIndex

_ADVICE = (
    f"If those rows were deleted, give their lines the label {WITHDRAWN}, in their own file or in "
    "the workdir's all_decisions.csv. If they were edited, and no row has moved, take the column "
    "fingerprint out of a copy of those files, and fit with it in a new --workdir. Or run `clean` "
    "on the data as it was, and edit what that writes."
)


def check(
    standing: Sequence[Decision],
    new: Sequence[Decision],
    placed: Sequence[Decision],
    index: RowIndex,
    fitted: Sequence[Decision],
) -> None:
    """Raises an InputError if a decision has newly lost its row, and that row may still be there.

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
            f"{len(edited):,} ({listing(edited, 5)}). Nothing is written. {_ADVICE}"
        )


def _in_their_places(
    gone: dict[str, Decision], new: Sequence[Decision], index: RowIndex
) -> set[int]:
    """With no earlier fit to compare with: the rows that stand just where the lost ones stood.

    A deletion would have moved the later rows, so if any decided row has moved, there are none.
    """
    numbered = [line for line in new if line.row is not None and line.fingerprint not in gone]
    if any(decisions.row_of(line, index) not in (line.row, None) for line in numbered):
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
