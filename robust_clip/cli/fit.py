"""Fits a classifier to data whose labels may be wrong, and ranks the labels by suspicion.

There is nothing to tune. It writes a model for `predict`, suspects.csv and report.html.
"""

from robust_clip._src.settings import TEXT
from robust_clip.cli import runtime
from robust_clip.cli.flags import Flags
from robust_clip.fit.fit import OWN, SHARED, fit
from robust_clip.runs.run_directory import Record
from robust_clip.training import signals

_VERDICTS = {
    "ok": "ok. The ranking is worth reviewing.",
    "doubtful": "doubtful. The ranking may mislead, for the reasons below.",
    "cannot_judge": "cannot judge. This data does not show which labels are wrong.",
}


def main(arguments: list[str]) -> None:
    flags = Flags("robust-clip fit --dataset=FILE --label=COLUMN --workdir=FOLDER", __doc__)
    flags.define("dataset", TEXT, "A table, an npz file, or a folder of images.")
    flags.define("label", TEXT, "The column or array of labels; or a:b:c, one for each annotator.")
    flags.define_settings([name for name in SHARED if name not in ("dataset", "label")])
    flags.define("group", TEXT, "Columns whose equal values tie rows together, as a customer does.")
    flags.define("weight", TEXT, "The column that says how much each row counts.")
    flags.define("votes", TEXT, "A table of item, annotator and label, in place of the labels.")
    flags.define("decisions", TEXT, "A file that report.html saved. It adds to earlier decisions.")
    flags.define("workdir", TEXT, "The folder that receives the results.")
    flags.parse(arguments)
    flags.require("dataset", "workdir")
    settings = {name: flags[name] for name in (*SHARED, *OWN)}
    runtime.use_compilation_cache()
    with signals.stopping("Finished candidates are kept. Run the same command to resume."):
        result = fit(settings, flags["workdir"])
    print(*result["notes"], f"Best single model: {result['best_candidate']}.", sep="\n")
    if "verdict" in result:
        print(f"Verdict: {_VERDICTS[result['verdict']]}")
    if measured := result.get("measured"):
        print(*_measured(measured), sep="\n")
    else:
        print(*_unmeasured(result), sep="\n")
    print(f"Rows flagged for review: {result['flagged']:,}.")
    if "test_accuracy" in result:
        print(f"test_accuracy: {result['test_accuracy']:.4f}")
    for warning in result.get("warnings", ()):
        print(f"Warning: {warning}")
    print(f"See report.html and suspects.csv in {flags['workdir']}")


def _unmeasured(result: Record) -> list[str]:
    said = [
        "The share of wrong labels is not measured yet. Check the random sample first: under "
        "Measure in report.html, or in rows_to_check.csv."
    ]
    if (rate := result["estimated_noise_rate"]) is not None:
        wrong = "still wrong" if result.get("decisions") else "wrong"
        said.append(
            f"The model's guess is that {rate:.1%} are {wrong}. That is too low if mistakes are "
            "regular, and too high if the classes overlap."
        )
    return said


def _measured(measured: Record) -> list[str]:
    def share(name: str) -> str:
        low, high = measured[f"{name}_interval"]
        return f"{measured[name]:.1%} ({low:.1%} to {high:.1%})"

    said = [
        f"Measured on {measured['size']:,} random rows, {share('noise_rate')} of the given labels "
        f"are wrong. After your decisions, {share('remaining_noise_rate')} remain wrong.",
        f"The model's accuracy on true labels is {share('model_accuracy')}.",
    ]
    if need := next((need for need in measured["more_rows"] if need["rows"]), None):
        said.append(
            f"For an interval {100 * need['width']:.0f} points wide, check about "
            f"{need['rows']:,} more rows."
        )
    return said
