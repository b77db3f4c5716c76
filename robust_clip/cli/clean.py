"""Writes the table that `fit` read again, in its own format, with only its labels changed.

It applies a reviewer's decisions, and nothing else unless --flagged is given.
Each change follows its row, even if the table has been sorted since. For photographs, arrays and
votes, and for a file that cannot be copied faithfully, it writes a CSV table of the corrections.
"""

from robust_clip._src.settings import BOOLEAN, TEXT
from robust_clip.cli.flags import Flags
from robust_clip.fit.clean import clean


def main(arguments: list[str]) -> None:
    flags = Flags("robust-clip clean --workdir=FOLDER --output=FILE", __doc__)
    flags.define("workdir", TEXT, "The folder of a finished fit.")
    flags.define("output", TEXT, "The file to write. It must not exist.")
    flags.define("dataset", TEXT, "The data, if it is no longer where `fit` read it.")
    flags.define("decisions", TEXT, "A reviewer's file, besides any that `fit` was given.")
    flags.define("flagged", BOOLEAN, "Also give undecided flagged rows the suggested label.", False)
    flags.parse(arguments)
    flags.require("workdir", "output")
    said = clean(
        flags["workdir"], flags["output"], flags["dataset"], flags["decisions"], flags["flagged"]
    )
    print(*said, sep="\n")
