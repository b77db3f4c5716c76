"""Writes a model that was fine-tuned with --model=hf:NAME as a folder that transformers loads."""

import dataclasses
from typing import Annotated

from robust_clip._src.fields import Flag, Text
from robust_clip.cli import command_line
from robust_clip.experiment.export import export
from robust_clip.experiment.trained import WhichWeights, load

_USAGE = "robust-clip export --workdir=FOLDER --output=FOLDER"


@dataclasses.dataclass(frozen=True)
class Flags:
    workdir: Annotated[Text, Flag("The folder of a finished train command.")]
    output: Annotated[Text, Flag("The folder to write. It must be new or empty.")]
    weights: WhichWeights = "last"


def main(arguments: list[str]) -> None:
    flags = command_line.read(Flags, arguments, _USAGE, __doc__)
    notes = export(load(flags.workdir), flags.output, flags.weights)
    print(*notes, f"The model is in {flags.output}", sep="\n")
