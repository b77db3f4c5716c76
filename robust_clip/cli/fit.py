"""Fits a classifier to data whose labels may be wrong, and ranks the labels by suspicion.

There is nothing to tune. It writes a model for `predict`, suspects.csv and report.html.
"""

import dataclasses
from typing import Annotated

from robust_clip._src.fields import Flag, Text
from robust_clip._src.notes import Caution
from robust_clip.cli import command_line, runtime
from robust_clip.fit.fit import fit
from robust_clip.fit.settings import FitSettings
from robust_clip.runs.formats import Result
from robust_clip.training import signals

_VERDICTS = {
    "ok": "ok. The ranking is worth reviewing.",
    "doubtful": "doubtful. The ranking may mislead, for the reasons below.",
    "cannot_judge": "cannot judge. This data does not show which labels are wrong.",
}


@dataclasses.dataclass(frozen=True)
class Flags:
    settings: FitSettings
    workdir: Annotated[Text, Flag("The folder that receives the results.")]


def main(arguments: list[str]) -> None:
    usage = "robust-clip fit --dataset=FILE --label=COLUMN --workdir=FOLDER"
    command = command_line.read(Flags, arguments, usage, __doc__)
    runtime.use_compilation_cache()
    with signals.stopping("Finished candidates are kept. Run the same command to resume."):
        result = fit(command.settings, command.workdir)
    print(*result["notes"], f"Best single model: {result['best_candidate']}.", sep="\n")
    if result["verdict"]:
        print(f"Verdict: {_VERDICTS[result['verdict']]}")
    if measured := result["measured"]:
        print(*_measured(measured), sep="\n")
    else:
        print(*_unmeasured(result), sep="\n")
    if result.get("taught"):
        print(_taught(result))
    print(f"Rows flagged for review: {result['flagged']:,}.")
    for name in ("validation_accuracy", "test_accuracy"):
        if name in result:
            print(f"{name}: {result[name]:.4f}")
    for warning in result["warnings"]:
        print(Caution(warning))
    print(f"See report.html and suspects.csv in {command.workdir}")


def _taught(result: Result) -> str:
    said = f"The model and the ranking have learnt from {result['taught']['checks']:,} checks."
    for pair in result["confusions"][:1]:
        said += (
            f" The commonest mistake is to give {pair['given_label']!r} for "
            f"{pair['true_label']!r}, to about {pair['share']:.0%} of that class."
        )
    return said


def _unmeasured(result: Result) -> list[str]:
    said = [
        "The share of wrong labels is not measured yet. Check the random sample first: under "
        "Measure in report.html, or in rows_to_check.csv."
    ]
    if (rate := result["estimated_noise_rate"]) is not None:
        wrong = "still wrong" if result["decisions"] else "wrong"
        said.append(
            f"The model's guess is that {rate:.1%} are {wrong}. That is too low if mistakes are "
            "regular, and too high if the classes overlap."
        )
    return said


def _measured(measured: Result) -> list[str]:
    def share(name: str) -> str:
        low, high = measured[f"{name}_interval"]
        return f"{measured[name]:.1%} ({low:.1%} to {high:.1%})"

    said = [
        f"Measured on {measured['size']:,} random rows, {share('noise_rate')} of the given labels "
        f"are wrong. After your decisions, {share('remaining_noise_rate')} remain wrong.",
        f"The model that drew the sample is right on {share('model_accuracy')} of the rows.",
    ]
    if need := next((need for need in measured["more_rows"] if need["rows"]), None):
        said.append(
            f"For an interval {100 * need['width']:.0f} points wide, check about "
            f"{need['rows']:,} more rows."
        )
    return said
