"""Writes the table that `fit` read again, in its own format, with only its labels changed.

It applies a reviewer's decisions, and nothing else unless --flagged is given.
Each change follows its row, even if the table has been sorted since. For photographs, arrays and
votes, and for a file that cannot be copied faithfully, it writes a CSV table of the corrections.
"""

import dataclasses
from typing import Annotated

from robust_clip._src.fields import Flag, Text
from robust_clip.cli import command_line
from robust_clip.fit.clean import clean


@dataclasses.dataclass(frozen=True)
class Flags:
    workdir: Annotated[Text, Flag("The folder of a finished fit.")]
    output: Annotated[Text, Flag("The file to write. It must not exist.")]
    dataset: Annotated[Text | None, Flag("The data, if it is no longer where `fit` read it.")] = (
        None
    )
    decisions: Annotated[
        Text | None, Flag("A reviewer's file, besides any that `fit` was given.")
    ] = None
    flagged: Annotated[bool, Flag("Also give undecided flagged rows the suggested label.")] = False


def main(arguments: list[str]) -> None:
    usage = "robust-clip clean --workdir=FOLDER --output=FILE"
    given = command_line.read(Flags, arguments, usage, __doc__)
    said = clean(given.workdir, given.output, given.dataset, given.decisions, given.flagged)
    print(*said, sep="\n")
