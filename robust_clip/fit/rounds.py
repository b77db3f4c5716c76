"""The decisions that a workdir has gathered over the rounds of review.

config.json holds them, and all_decisions.csv shows them. `fit`, `clean` and the page all start
from these, add any edits to that table, and then add the file of --decisions.
"""

import dataclasses
import hashlib
import itertools
import pathlib
import re
from collections.abc import Sequence

from robust_clip._src.errors import InputError
from robust_clip._src.notes import Caution, Note
from robust_clip.fit import decision_files, decisions
from robust_clip.fit.decisions import Decision
from robust_clip.fit.identity import RowIndex
from robust_clip.runs import ownership, storage
from robust_clip.runs.formats import StoredReview
from robust_clip.runs.run_directory import RunDirectory

TABLE = "all_decisions.csv"
ADVICE = (
    f"To go on without a decision, give its line the label {decisions.WITHDRAWN}, in its own file "
    f"or in the workdir's {TABLE}. If a column names each row for good, fit with --id=COLUMN."
)


@dataclasses.dataclass(frozen=True)
class Review:
    """The state of a workdir's review.

    Attributes:
      decisions: All that stand, at their rows in the data as it was last fitted.
      round: How often the workdir has been fitted again. By it the page knows old memories.
      applied: What has been taken in, and so is no news when it comes again: the checksum of each
        file of --decisions, and a hash of each line.
      rows_moved: Whether the data has changed between rounds, so that a row number is ambiguous.
      key: The name under which a browser keeps its unsaved decisions, whatever becomes of the data.
    """

    decisions: tuple[Decision, ...] = ()
    round: int = 0
    applied: frozenset[str] = frozenset()
    rows_moved: bool = False
    key: str = ""

    @property
    def has_fingerprints(self) -> bool:
        """It gets its key when its decisions are first placed, and they their fingerprints."""
        return bool(self.key)

    @staticmethod
    def from_json(stored: StoredReview) -> "Review":
        return Review(
            tuple(Decision(**entry) for entry in stored["decisions"]),
            stored["round"],
            frozenset(stored["applied"]),
            stored["rows_moved"],
            stored["key"],
        )

    def to_json(self) -> StoredReview:
        return StoredReview(
            decisions=[decision.to_json() for decision in self.decisions],
            round=self.round,
            applied=sorted(self.applied),
            rows_moved=self.rows_moved,
            key=self.key,
        )


@dataclasses.dataclass(frozen=True)
class News:
    """What a workdir has not yet taken in.

    Attributes:
      files: The lines of its table if that was edited, and then those of --decisions.
      applied: What `Review.applied` gains with them.
    """

    files: list[list[Decision]]
    applied: frozenset[str]
    notes: list[Note]


def advanced(
    review: Review,
    news: News,
    index: RowIndex,
    classes: Sequence[str],
    fitted: Sequence[Decision],
) -> tuple[Review, list[Note]]:
    """The review once it has taken in the news, with each decision at its row; and notes.

    `fitted` has a line for each row of the workdir's last fit, if it has had one.
    """
    for file in news.files:
        decisions.check_positions(file, index.labels)
    lines = list(itertools.chain(*news.files))
    placed = decisions.place([review.decisions, *news.files], index, classes, ADVICE)
    decisions.check_vanished(review.decisions, lines, placed, index, fitted)
    notes = news.notes + decisions.notes_on_gone(placed)
    if fitted and not review.rows_moved:
        notes += _notes_on_rows(lines, fitted)
    if not fitted:
        notes += decisions.notes_on_numbers(lines)
    if index.hidden and not index.shows_ids:
        # No row is left to make such an item anew, and the old one may show a hidden column.
        placed = [
            dataclasses.replace(d, item="") if d.row is None else d
            for d in placed
            if d.row is not None or d.fingerprint
        ]
    # Placing gives a line its row's fingerprint, by which the page's files will repeat it.
    applied = review.applied | news.applied | {_mark(d) for d in placed if d.stamp}
    key = review.key or index.population
    return dataclasses.replace(review, decisions=tuple(placed), applied=applied, key=key), notes


def have_moved(fitted: Sequence[Decision], index: RowIndex) -> bool:
    """Whether any row of the last fit is known to have another number in this data."""
    then = [row.fingerprint for row in fitted if row.fingerprint]
    return index.fingerprints[: len(then)] != then


def news(
    review: Review,
    directory: RunDirectory,
    file: str | None,
    id_column: str | None,
    classes: Sequence[str],
    encoding: str | None,
) -> News:
    """What was taken in before is no news, and so cannot undo a later decision."""
    files, applied, notes = [], set[str](), notes_on_newer(file)
    if is_edited(directory):
        if storage.is_remote(directory.path):
            raise InputError(
                f"{directory.path / TABLE} has been edited. Move it to a disk, and give it as "
                "--decisions."
            )
        lines, said = decision_files.read(str(directory.path / TABLE), id_column, classes, None)
        files.append(lines)
        applied |= {_mark(line) for line in lines if line.stamp}
        notes += said
    if file and not _is_the_table(file, directory):
        checksum = hashlib.sha256(pathlib.Path(file).expanduser().read_bytes()).hexdigest()
        if checksum in review.applied:
            notes.append(
                f"{file} was applied before, so it adds nothing to the decisions that stand. To "
                f"change one, decide its row again, or edit {TABLE}."
            )
        else:
            lines, said = decision_files.read(file, id_column, classes, encoding)
            lines = _stamped(lines)
            files.append(_unheard(lines, review))
            said += _notes_on_changes(lines, review)
            applied |= {checksum, *map(_mark, lines)}
            notes += said
    numbered = next(filter(decisions.is_by_position, itertools.chain(*files)), None)
    if numbered and review.rows_moved:
        raise InputError(
            f"{numbered.source} names its row only by number, and the rows have changed since the "
            "first fit in this workdir, so it could mean another. Add the column fingerprint, from "
            "the suspects.csv that the numbers came from."
        )
    return News(files, frozenset(applied), notes)


def _stamped(lines: list[Decision]) -> list[Decision]:
    """Lines with no stamp get one from what the file decides, however it was saved."""
    decided = sorted(str((d.fingerprint or d.item or d.row, d.label, d.list)) for d in lines)
    stamp = "f" + hashlib.sha256("".join(decided).encode()).hexdigest()[:12]
    return [dataclasses.replace(line, stamp=line.stamp or stamp) for line in lines]


def _notes_on_changes(lines: list[Decision], review: Review) -> list[Note]:
    """Names the lines that differ from a decision that stands, and says which of the two counts."""
    standing = {d.fingerprint: d.label for d in review.decisions if d.fingerprint}
    differing = [d for d in lines if standing.get(d.fingerprint, d.label) != d.label]
    notes: list[Note] = []
    if new := [d.source for d in differing if _mark(d) not in review.applied]:
        notes.append(f"Lines that overrule an earlier decision: {len(new):,} (from {new[0]}).")
    if old := [d.source for d in differing if _mark(d) in review.applied]:
        notes.append(
            Caution(
                f"Lines that were applied before and overruled since, and so change nothing: "
                f"{len(old):,} (from {old[0]}). To go back to them, edit {TABLE}."
            )
        )
    return notes


def _unheard(lines: list[Decision], review: Review) -> list[Decision]:
    """Without the lines that were applied before, or that only repeat what stands."""
    lines = [line for line in lines if _mark(line) not in review.applied]
    known = {(d.fingerprint, d.label, d.list) for d in review.decisions if d.fingerprint}
    changed = {d.fingerprint for d in lines if (d.fingerprint, d.label, d.list) not in known}
    return [line for line in lines if line.fingerprint in changed]


def _mark(line: Decision) -> str:
    """What tells one act of deciding from another. It is a hash, since an id may be private."""
    act = f"{line.stamp} {line.fingerprint or line.item or line.row} {line.label}"
    return hashlib.sha256(act.encode(errors="backslashreplace")).hexdigest()[:16]


def _notes_on_rows(lines: Sequence[Decision], fitted: Sequence[Decision]) -> list[Note]:
    """Someone who changes a line's `row` may expect it to mean that row."""
    row_of = {line.fingerprint: line.row for line in fitted if line.fingerprint}
    differ = [d for d in lines if d.row is not None and row_of.get(d.fingerprint, d.row) != d.row]
    if not differ:
        return []
    return [
        Caution(
            f"Lines whose `row` and fingerprint name different rows of the fit: "
            f"{len(differ):,} (the first is {differ[0].source}). The fingerprint counts."
        )
    ]


def _is_the_table(file: str, directory: RunDirectory) -> bool:
    """Its edits are read anyway."""
    path = pathlib.Path(file).expanduser()
    if not path.is_file():
        raise InputError(f"--decisions={file}: there is no such file.")
    on_disk = not storage.is_remote(directory.path) and TABLE in ownership.listed(directory.path)
    return on_disk and path.resolve() == (directory.path / TABLE).resolve()


def notes_on_newer(file: str | None) -> list[Note]:
    """A browser saves a second decisions.csv as "decisions (1).csv", and leaves the first."""
    if not file or not (path := pathlib.Path(file).expanduser()).is_file():
        return []
    stem = re.sub(r" ?\(\d+\)$", "", path.stem)
    copies = [
        other
        for other in path.parent.glob(f"*{path.suffix}")
        if re.fullmatch(rf"{re.escape(stem)} ?\(\d+\)", other.stem)
    ]
    newest = max([path, *copies], key=lambda other: other.stat().st_mtime)
    if newest == path:
        return []
    return [Caution(f"{newest.name!r}, beside {file}, was saved later and is not read.")]


def table(review: Review) -> dict[str, str]:
    """The workdir's table by its name, once there has been a review."""
    has_begun = review.decisions or review.round
    return {TABLE: decision_files.as_csv(review.decisions)} if has_begun else {}


def edited_copy(directory: RunDirectory) -> dict[str, bytes]:
    """If the table has been edited, the user's version under a name that is free."""
    if not is_edited(directory):
        return {}
    path = directory.path / TABLE
    names = (path.with_suffix(f".edited{number}.csv") for number in itertools.count(1))
    return {next(name for name in names if not name.exists()).name: path.read_bytes()}


def is_lost(directory: RunDirectory) -> bool:
    """Whether we have written the table here, and it has been deleted."""
    return TABLE in ownership.listed(directory.path) and not (directory.path / TABLE).exists()


def is_edited(directory: RunDirectory) -> bool:
    """A file of that name in a workdir where we have written none is not ours to read."""
    is_ours = TABLE in ownership.listed(directory.path)
    return is_ours and bool(ownership.changed(directory.path, [TABLE]))
