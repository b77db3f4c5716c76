"""Writes report.html, report.md, report.csv and report.tex into a run or sweep folder."""

import dataclasses
from typing import Annotated

from robust_clip._src.fields import Count, Flag, Must, Text
from robust_clip.cli import command_line
from robust_clip.reports.report import report

_USAGE = "robust-clip report --workdir=FOLDER"


def _pairs(text: str) -> dict[str, str]:
    pairs = (pair.split("=", 1) for pair in text.split(";") if pair.strip())
    return {old.strip(): new.strip() for old, new in pairs}


@dataclasses.dataclass(frozen=True)
class Flags:
    workdir: Annotated[Text, Flag("The folder of a run or sweep, or one that holds several.")]
    names: Annotated[
        dict[str, str] | None,
        Must(
            "OLD=NEW pairs separated by semicolons, as in 'CE=Baseline;Adaptive=Ours'",
            lambda names: all(names.values()),
            _pairs,
        ),
        Flag("Renames rows and columns of the paper's table: 'CE=Baseline;Adaptive=Ours'."),
    ] = None
    last_epochs: Annotated[
        Count, Flag("Score each run by its mean over this many final epochs.")
    ] = 1


def main(arguments: list[str]) -> None:
    flags = command_line.read(Flags, arguments, _USAGE, __doc__)
    for path in report(flags.workdir, flags.names, flags.last_epochs):
        print(path)
