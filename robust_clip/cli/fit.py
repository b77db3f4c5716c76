"""Fits a classifier to data whose labels may be wrong, and ranks the labels by suspicion.

There is nothing to tune. It writes a model for `predict`, suspects.csv and report.html.
"""

from robust_clip._settings import TEXT
from robust_clip.cli import runtime
from robust_clip.cli.flags import Flags
from robust_clip.training import signals
from robust_clip.workflows import fit as job


def main(arguments: list[str]) -> None:
    flags = Flags("robust-clip fit --dataset=FILE --label=COLUMN --workdir=FOLDER", __doc__)
    flags.define("dataset", TEXT, "A CSV, TSV, Parquet, xlsx or npz file, or a folder of images.")
    flags.define_settings([name for name in job.SETTINGS if name != "dataset"])
    flags.define("workdir", TEXT, "The folder that receives the results.")
    flags.parse(arguments)
    config = flags.config()
    flags.require("dataset", "workdir")
    runtime.use_compilation_cache()
    with signals.stopping("Finished candidates are kept. Run the same command to resume."):
        result = job.fit(config, flags["workdir"])
    print(*result["notes"], sep="\n", end="\n" * bool(result["notes"]))
    print(f"Best recipe: {result['best_candidate']}.")
    print(
        f"About {result['estimated_noise_rate']:.1%} of the labels look wrong; "
        f"rows flagged: {result['flagged']:,}."
    )
    if "test_accuracy" in result:
        print(f"test_accuracy: {result['test_accuracy']:.4f}")
    for warning in result.get("warnings", ()):
        print(f"Warning: {warning}")
    print(f"See report.html and suspects.csv in {flags['workdir']}")
