"""What a command tells its user of the choices that it made, such as how it read a column."""

import dataclasses
import logging
from collections.abc import Iterable

_LEAD = "Warning: "


@dataclasses.dataclass(frozen=True)
class Caution:
    """A note on a choice that may well be wrong. It is shown even under --quiet."""

    text: str

    def __str__(self) -> str:
        return _LEAD + self.text


Note = str | Caution


def about(file: str, note: Note) -> Note:
    """The same note, naming the file that it is about."""
    if isinstance(note, Caution):
        return note if file in note.text else Caution(f"{file}: {note.text}")
    return note if file in note else f"{file}: {note}"


def cautions(notes: Iterable[Note]) -> list[str]:
    """The text of each caution among these."""
    return [note.text for note in notes if isinstance(note, Caution)]


def stored_notes(lines: Iterable[str]) -> list[Note]:
    """The notes that a workdir holds, where each was written as `str(note)`."""
    return [Caution(line.removeprefix(_LEAD)) if line.startswith(_LEAD) else line for line in lines]


def log_notes(notes: Iterable[Note]) -> None:
    for note in notes:
        level = logging.WARNING if isinstance(note, Caution) else logging.INFO
        logging.getLogger("robust_clip").log(level, "%s", note)
