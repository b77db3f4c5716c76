"""Puts what a checked sample measures in the place of what the model guesses."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from robust_clip.audit import Measurement, find_label_errors
from robust_clip.audit.label_errors import CANNOT_JUDGE
from robust_clip.data.labels import UNLABELLED
from robust_clip.fit import decisions, sample
from robust_clip.fit.calibration import calibrated
from robust_clip.fit.decisions import Decision
from robust_clip.fit.findings import Findings
from robust_clip.fit.inputs import Inputs
from robust_clip.fit.sample import NamedSample
from robust_clip.runs.run_directory import Record

# Fewer checks than this, five in each stratum, leave an interval of some 40 points or more.
LEAST_CHECKS = 20
_WIDTHS_IN_POINTS = (20, 15, 10, 5)


@dataclasses.dataclass(frozen=True)
class Measuring:
    """How far the checking of a workdir's sample has come.

    Attributes:
      measurement: Of the checks so far, which may be none.
      warnings: Why any checks are not counted.
    """

    sample: NamedSample
    measurement: Measurement
    warnings: list[str]

    @property
    def is_measured(self) -> bool:
        return self.measurement.size >= min(LEAST_CHECKS, len(self.sample.fingerprints))

    def more_rows(self) -> list[Record]:
        """For some widths of the interval, about how many more rows must be checked."""
        return [
            {"width": points / 100, "rows": self.measurement.more_rows_for(points / 100)}
            for points in _WIDTHS_IN_POINTS
        ]

    def summary(self, inputs: Inputs) -> Record:
        """Its part of result.json, which overrules the model's."""
        if not self.is_measured:
            return {"interval_source": None, "measured": None}
        found = {
            name: None if isinstance(value, float) and math.isnan(value) else value
            for name, value in vars(self.measurement).items()
            if name != "warnings" and not name.startswith("_")
        }
        rate, low, high = remaining(self.measurement, inputs)
        found |= {"remaining_noise_rate": rate, "remaining_noise_rate_interval": (low, high)}
        return {
            "interval_source": "sample",
            "estimated_noise_rate": self.measurement.noise_rate,
            "noise_rate_interval": self.measurement.noise_rate_interval,
            "measured": found | {"more_rows": self.more_rows()},
        }


def advanced(
    earlier: NamedSample | None,
    decided: Sequence[Decision],
    fitted: Sequence[Decision],
    inputs: Inputs,
    findings: Findings,
    seed: int,
) -> Measuring:
    """Goes on with the workdir's earlier sample, or draws one if that is not of this data."""
    kept = earlier and earlier.within(inputs.index, fitted, decided)
    current = kept or sample.draw(inputs, findings, seed)
    measurement = current.measure(decided)
    warnings = list(measurement.warnings)
    others = sum(decisions.is_check(d) and d.list != current.name for d in decided)
    if earlier and not kept and (old := earlier.measure(decided)).size >= LEAST_CHECKS:
        low, high = old.noise_rate_interval
        warnings.append(
            f"Before the data changed, {old.noise_rate:.1%} ({low:.1%} to {high:.1%}) of its "
            f"labels were wrong, as measured on {old.size:,} rows. It now has a new sample."
        )
    elif others and not measurement.size:
        warnings.append(
            f"Checks on the sample of another workdir, or of earlier data: {others:,}. They are "
            "trusted, but only the workdir that drew a sample can measure the rate from it."
        )
    measuring = Measuring(current, measurement, warnings)
    if measurement.size and not measuring.is_measured:
        warnings.append(
            f"Only {measurement.size} of the sample's rows are checked, and it takes "
            f"{LEAST_CHECKS} to measure the rate."
        )
    return measuring


def remaining(measurement: Measurement, inputs: Inputs) -> tuple[float, float, float]:
    """The share of the labels that are wrong after all decisions, and the ends of its interval.

    Each correction or drop takes exactly one wrong label away, however its row was chosen.
    """
    labelled = inputs.given >= 0
    decided = [label for row, label in inputs.decisions.items() if labelled[row]]
    rates = np.array([measurement.noise_rate, *measurement.noise_rate_interval])
    wrong = np.clip(
        rates * labelled.sum() - len(inputs.overruled), 0, labelled.sum() - len(decided)
    )
    rate, low, high = (wrong / max(1, labelled.sum() - decided.count(UNLABELLED))).tolist()
    return rate, low, high


def informed(findings: Findings, measuring: Measuring, inputs: Inputs) -> Findings:
    """The findings, with scores that agree with the checks.

    A flag stays only if its label is still more likely wrong than right.
    """
    errors = findings.errors
    # With votes, the checks have done their work in rating the annotators.
    if not measuring.is_measured or errors.verdict == CANNOT_JUDGE or inputs.votes:
        return findings
    unaware = find_label_errors(inputs.given, findings.probabilities)
    checked = measuring.sample.drawn.rows[: measuring.measurement.size]
    checked = checked[(checked != sample.DELETED) & unaware.judged[checked]]
    scores = calibrated(unaware.scores, checked, np.isin(checked, inputs.overruled))
    scores = np.where(errors.judged & (inputs.reviewed < 0), scores, errors.scores)
    errors = dataclasses.replace(errors, scores=scores, flagged=errors.flagged & (scores > 1 / 2))
    return dataclasses.replace(findings, errors=errors)
