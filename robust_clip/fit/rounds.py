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

from robust_clip._src.errors import WARNING, InputError
from robust_clip.fit import decision_files, decisions
from robust_clip.fit.decisions import Decision
from robust_clip.fit.identity import RowIndex
from robust_clip.runs import ownership, storage
from robust_clip.runs.run_directory import Record, RunDirectory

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
      last_file: A checksum of the newest file of --decisions.
      rows_moved: Whether the data has changed between rounds, so that a row number is ambiguous.
    """

    decisions: tuple[Decision, ...] = ()
    round: int = 0
    last_file: str | None = None
    rows_moved: bool = False

    @staticmethod
    def of(directory: RunDirectory) -> "Review":
        if stored := (directory.description() or {}).get("review"):
            entries = tuple(Decision(**entry) for entry in stored["decisions"])
            return Review(entries, stored["round"], stored["last_file"], stored["rows_moved"])
        # Before format version 3 they were in the result, and had only row numbers.
        return Review(tuple(Decision(**e) for e in (directory.result() or {}).get("decisions", ())))

    def to_json(self) -> Record:
        return vars(self) | {"decisions": [decision.to_json() for decision in self.decisions]}


def advanced(
    review: Review,
    directory: RunDirectory,
    file: str | None,
    index: RowIndex,
    classes: Sequence[str],
    encoding: str | None,
) -> tuple[Review, list[str]]:
    """The review once it has taken in any news, with each decision at its row; and notes."""
    files = news(review, directory, file, index.id_column, encoding)
    for lines in files:
        decisions.check_positions(lines, index.labels, classes)
    placed = decisions.place([review.decisions, *files], index, classes, ADVICE)
    notes = notes_on_newer(file) + decisions.notes_on_gone(placed)
    numbered = sum(map(decisions.is_by_position, itertools.chain(*files)))
    if numbered and not directory.description():
        notes.append(
            f"{WARNING}Decisions that name a row only by number: {numbered:,}. They are right only "
            "if no row has been sorted, added or removed since they were made."
        )
    last_file = _checksum(file) if file and _is_new(file, review, directory) else review.last_file
    return dataclasses.replace(review, decisions=tuple(placed), last_file=last_file), notes


def news(
    review: Review,
    directory: RunDirectory,
    file: str | None,
    id_column: str | None,
    encoding: str | None,
) -> list[list[Decision]]:
    """The lines of the workdir's table if it was edited, and then those of --decisions.

    What the workdir has already taken in is no news, and so cannot undo an edit to its table.
    """
    files = []
    if is_edited(directory):
        if storage.is_remote(directory.path):
            raise InputError(
                f"{directory.path / TABLE} has been edited. Move it to a disk, and give it as "
                "--decisions."
            )
        files.append(decision_files.read(str(directory.path / TABLE), id_column, None))
    if file and _is_new(file, review, directory):
        lines = decision_files.read(file, id_column, encoding)
        known = {(d.fingerprint, d.label, d.list) for d in review.decisions if d.fingerprint}
        changed = {d.fingerprint for d in lines if (d.fingerprint, d.label, d.list) not in known}
        files.append([line for line in lines if line.fingerprint in changed])
    numbered = next(filter(decisions.is_by_position, itertools.chain(*files)), None)
    if numbered and review.rows_moved:
        raise InputError(
            f"{numbered.source} names its row only by number, and the rows have changed since the "
            "first fit in this workdir, so it could mean another. Add the column fingerprint, from "
            "the suspects.csv that the numbers came from."
        )
    return files


def _is_new(file: str, review: Review, directory: RunDirectory) -> bool:
    """Whether it is neither the last round's file, nor the table, whose edits are read anyway."""
    path = pathlib.Path(file).expanduser()
    if not path.is_file():
        raise InputError(f"--decisions={file}: there is no such file.")
    on_disk = not storage.is_remote(directory.path) and TABLE in ownership.listed(directory.path)
    if on_disk and path.resolve() == (directory.path / TABLE).resolve():
        return False
    return _checksum(file) != review.last_file


def _checksum(file: str) -> str:
    return hashlib.sha256(pathlib.Path(file).expanduser().read_bytes()).hexdigest()


def notes_on_newer(file: str | None) -> list[str]:
    """A browser saves a second decisions.csv as "decisions (1).csv", and leaves the first."""
    if not file:
        return []
    path = pathlib.Path(file).expanduser()
    stem = re.sub(r" ?\(\d+\)$", "", path.stem)
    copies = [
        other
        for other in path.parent.glob(f"*{path.suffix}")
        if re.fullmatch(rf"{re.escape(stem)} ?\(\d+\)", other.stem)
    ]
    newest = max([path, *copies], key=lambda other: other.stat().st_mtime)
    if newest == path:
        return []
    return [f"{WARNING}{newest.name!r}, beside {file}, was saved later and is not read."]


def write_table(directory: RunDirectory, review: Review) -> list[str]:
    """Writes the workdir's table, and returns any notes. An edited one is kept beside it."""
    path, notes = directory.path / TABLE, []
    if is_edited(directory):
        names = (path.with_suffix(f".edited{number}.csv") for number in itertools.count(1))
        kept = next(name for name in names if not name.exists())
        path.rename(kept)
        notes.append(f"Your edits to {TABLE} are taken in, and your copy is now {kept.name}.")
    if review.decisions or review.round:
        ownership.write(directory.path, {TABLE: decision_files.as_csv(review.decisions)}, directory.access)
    return notes


def is_edited(directory: RunDirectory) -> bool:
    """A file of that name in a workdir where we have written none is not ours to read."""
    return TABLE in ownership.listed(directory.path) and bool(
        ownership.changed(directory.path, [TABLE])
    )
