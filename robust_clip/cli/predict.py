"""Writes a CSV with a prediction and a score per class for each new example, in input order."""

import sys

from robust_clip._src.settings import TEXT, one_of
from robust_clip.cli import runtime
from robust_clip.cli.flags import Flags
from robust_clip.data import sources
from robust_clip.data.hints import Hints
from robust_clip.experiment.trained import WEIGHTS, load, predictions_csv
from robust_clip.runs import predictions_file, storage
from robust_clip.runs.access import Access


def main(arguments: list[str]) -> None:
    flags = Flags("robust-clip predict --workdir=FOLDER --dataset=FILE --output=FILE", __doc__)
    flags.define("workdir", TEXT, "The folder of a finished fit or train command.")
    flags.define("dataset", TEXT, "The new examples, of the same kind as the training data.")
    flags.define_settings(["data_dir", "encoding", "header"])
    flags.define("model", TEXT, "module:name, if the run was trained with a model of your own.")
    flags.define("output", TEXT, "The CSV to write; by default, standard output.")
    flags.define("weights", one_of(*WEIGHTS), "Which weights of a train run to use.", "last")
    flags.parse(arguments)
    flags.require("workdir", "dataset")
    output = storage.as_folder(flags["output"]) if flags["output"] else None
    if output is not None:
        predictions_file.check(output)
    runtime.use_compilation_cache()
    run = load(flags["workdir"], flags.texts().get("model"))
    text = predictions_csv(
        run,
        flags["dataset"],
        flags["data_dir"],
        flags["weights"],
        Hints(flags["encoding"], flags["header"]),
    )
    if output is None:
        sys.stdout.buffer.write(text.encode())
    elif output.exists() and not output.is_file():
        output.write_bytes(text.encode())  # A device or a pipe must not be renamed over.
    else:
        access = run._access | Access.of(sources.files_of(flags["dataset"], flags["data_dir"]))
        predictions_file.write(output, text.encode(), access)
        print(f"Predictions are in {flags['output']}")
