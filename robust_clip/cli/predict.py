"""Writes a CSV with a prediction and a score per class for each new example, in input order."""

import dataclasses
import sys
from typing import Annotated

from robust_clip._src.fields import Flag, Text
from robust_clip.cli import command_line, runtime
from robust_clip.data import sources
from robust_clip.data.reading import Codec, Reading
from robust_clip.experiment.trained import WhichWeights, load, predictions_csv
from robust_clip.runs import predictions_file, storage
from robust_clip.runs.access import Access

_USAGE = "robust-clip predict --workdir=FOLDER --dataset=FILE --output=FILE"


@dataclasses.dataclass(frozen=True)
class Flags:
    workdir: Annotated[Text, Flag("The folder of a finished fit or train command.")]
    dataset: Annotated[Text, Flag("The new examples, of the same kind as the training data.")]
    data_dir: Annotated[Text | None, Flag("Their folder, if they are a named set or a list.")] = (
        None
    )
    encoding: Annotated[Codec | None, Flag("That of their file, if it is not Unicode.")] = None
    header: Annotated[bool | None, Flag("--noheader if their table has none.")] = None
    model: Annotated[
        Text | None, Flag("module:name, if the run was trained with a model of your own.")
    ] = None
    output: Annotated[Text | None, Flag("The CSV to write; by default, standard output.")] = None
    weights: WhichWeights = "last"


def main(arguments: list[str]) -> None:
    flags = command_line.read(Flags, arguments, _USAGE, __doc__)
    output = storage.as_folder(flags.output) if flags.output else None
    if output is not None:
        predictions_file.check(output)
    runtime.use_compilation_cache()
    run, reading = load(flags.workdir, flags.model), Reading(flags.encoding, flags.header)
    content = predictions_csv(run, flags.dataset, flags.data_dir, flags.weights, reading).encode()
    if output is None:
        sys.stdout.buffer.write(content)
    elif output.exists() and not output.is_file():
        output.write_bytes(content)  # A device or a pipe must not be renamed over.
    else:
        access = run._access | Access.of(sources.files_of(flags.dataset, flags.data_dir))
        predictions_file.write(output, content, access)
        print(f"Predictions are in {flags.output}")
