"""The random sample that a workdir offers for checking, and what the checks on it measure.

One sample serves every round, for as long as the data has the same rows and labels, apart from
decided rows that are deleted. A decision is a check on it only if its `list` is the sample's
name, which a suspect's never is. Once there are enough checks, the measured share of wrong labels
takes the place of the model's guess.
"""

import dataclasses
import hashlib
import math
from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from robust_clip.audit import Measurement, Sample, draw_sample, measure
from robust_clip.data.labels import UNLABELLED
from robust_clip.fit import decision_files, decisions
from robust_clip.fit.decisions import Decision
from robust_clip.fit.findings import Findings
from robust_clip.fit.identity import RowIndex
from robust_clip.fit.loading import Reviewed
from robust_clip.runs import formats
from robust_clip.runs.formats import Result
from robust_clip.runs.run_directory import RunDirectory

STORED, TABLE = ".robust_clip_sample.json", "rows_to_check.csv"
# Enough for an interval five points wide, whatever the rate.
_SIZE = 2000
DELETED = -1
# Fewer checks than this, five in each stratum, leave an interval of some 40 points or more.
LEAST_CHECKS = 20
_WIDTHS_IN_POINTS = (20, 15, 10, 5)


@dataclasses.dataclass(frozen=True)
class NamedSample:
    """A sample whose rows can be found again after the data is sorted.

    Attributes:
      name: The `list` of the decisions that are checks on it.
      population: A hash of all the rows and labels that it was drawn from, in any order.
      classes: The names of the classes, which `drawn` knows by number.
      fingerprints: Those of `drawn.rows`, in which a row that has been deleted is DELETED.
      deleted: For each of all the rows that have been deleted, its fingerprint, the label that it
        had, and the label that it was decided to have.
    """

    name: str
    population: str
    classes: Sequence[str]
    fingerprints: Sequence[str]
    drawn: Sample
    deleted: Sequence[Sequence[str]] = ()

    @staticmethod
    def of(directory: RunDirectory) -> "NamedSample | None":
        if not (stored := directory.read(STORED)):
            return None
        names = [field.name for field in dataclasses.fields(Sample)]
        drawn = Sample(**{name: np.array(stored["drawn"][name]) for name in names})
        known = {name: stored[name] for name in ("name", "population", "classes", "fingerprints")}
        return NamedSample(**known, drawn=drawn, deleted=stored["deleted"])

    def files(self, index: RowIndex) -> dict[str, str]:
        """Its stored form, and a file of decisions in which only the labels are missing."""
        arrays = {name: values.tolist() for name, values in vars(self.drawn).items()}
        lines = (
            Decision(
                row,
                decision_files.FILL_IN,
                index.labels[row],
                index.items[row],
                known,
                list=self.name,
                stamp=self.name,
            )
            for row, known in zip(self.drawn.rows.tolist(), self.fingerprints, strict=True)
            if row != DELETED
        )
        return {
            STORED: formats.versioned(vars(self) | {"drawn": arrays}),
            TABLE: decision_files.as_csv(lines),
        }

    def within(
        self, index: RowIndex, fitted: Sequence[Decision], decided: Sequence[Decision]
    ) -> "NamedSample | None":
        """The sample with its rows where they now stand; or None if this is other data.

        `fitted` has a line for each row of the last fit, and `decided` are the decisions now.
        """
        deleted = []
        if index.population == self.population:
            row_of = {fingerprint: row for row, fingerprint in enumerate(index.fingerprints)}
        else:
            gone = {d.fingerprint: d.label for d in decided if d.row is None}
            row_of = {}
            for line in fitted:
                row = decisions.row_of(line, index) if line.fingerprint else None
                if row is not None and index.labels[row] == line.given_label:
                    row_of[line.fingerprint] = row
                elif row is None and line.fingerprint in gone:
                    deleted.append([line.fingerprint, line.given_label, gone[line.fingerprint]])
                else:
                    return None
            if sorted(row_of.values()) != list(range(len(index))):
                return None
        rows = [
            DELETED if row == DELETED else row_of.get(fingerprint, DELETED)
            for row, fingerprint in zip(self.drawn.rows, self.fingerprints, strict=True)
        ]
        return dataclasses.replace(
            self,
            population=index.population,
            fingerprints=[
                old if row == DELETED else index.fingerprints[row]
                for row, old in zip(rows, self.fingerprints, strict=True)
            ],
            drawn=dataclasses.replace(self.drawn, rows=np.array(rows)),
            deleted=[*self.deleted, *deleted],
        )

    def measure(self, decided: Sequence[Decision]) -> Measurement:
        """A dropped row counts as one that fits no class, so its label is wrong.

        The share of wrong labels is of the rows that remain. To forget the deleted ones would bias
        it, since they were chosen for being wrong. So their known labels are taken off the total.
        """
        checks = {d.fingerprint: d.label for d in decided if d.list == self.name}
        checks |= {fingerprint: label for fingerprint, _, label in self.deleted}
        labels = [checks.get(fingerprint) for fingerprint in self.fingerprints]
        numbers: dict[str | None, int] = {name: k for k, name in enumerate(self.classes)}
        checked = [numbers.get(label, UNLABELLED) for label in labels]
        no_class = [label is not None and label not in numbers for label in labels]
        found = measure(self.drawn, checked, no_class=no_class)
        if not (were_wrong := [given != label for _, given, label in self.deleted if given]):
            return found
        count = self.drawn.stratum_sizes.sum()
        wrong = count * np.array([found.noise_rate, *found.noise_rate_interval]) - sum(were_wrong)
        rate, low, high = np.clip(wrong / (count - len(were_wrong)), 0, 1).tolist()
        return dataclasses.replace(found, noise_rate=rate, noise_rate_interval=(low, high))


def draw(reviewed: Reviewed, findings: Findings, seed: int) -> NamedSample:
    """A sample of all the labels as they were given, reviewed or not."""
    scores = findings.errors.scores.copy()
    scores[reviewed.overruled] = 1
    # The scores know the checks on any earlier sample, so its random order must not come again.
    digest = hashlib.sha256(f"{seed} {reviewed.fingerprint()}".encode()).hexdigest()
    found = dataclasses.replace(findings.errors, scores=scores)
    drawn = draw_sample(
        reviewed.given, findings.probabilities, _SIZE, int(digest[:8], 16), found=found
    )
    fingerprints = [reviewed.index.fingerprints[row] for row in drawn.rows]
    name = f"{decisions.SAMPLE}-{_hash(fingerprints)[:8]}"
    return NamedSample(
        name, reviewed.index.population, reviewed.dataset.classes, fingerprints, drawn
    )


def _hash(texts: Sequence[str]) -> str:
    return hashlib.sha256("\n".join(texts).encode(errors="backslashreplace")).hexdigest()


class Need(TypedDict):
    """For an interval this wide, about this many rows must be checked."""

    width: float
    rows: int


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

    def more_rows(self) -> list[Need]:
        """For some widths of the interval, about how many more rows must be checked."""
        found, widths = self.measurement, [points / 100 for points in _WIDTHS_IN_POINTS]
        low, high = found.noise_rate_interval  # Other decisions may have narrowed it.
        return [
            Need(width=width, rows=0 if high - low <= width else found.more_rows_for(width))
            for width in widths
        ]

    def summary(self, reviewed: Reviewed) -> Result:
        """Its part of result.json, which overrules the model's."""
        if not self.is_measured:
            return {"interval_source": None, "measured": None}
        found = {
            name: None if isinstance(value, float) and math.isnan(value) else value
            for name, value in vars(self.measurement).items()
            if name != "warnings" and not name.startswith("_")
        }
        rate, low, high = remaining(self.measurement, reviewed)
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
    reviewed: Reviewed,
    findings: Findings,
    seed: int,
) -> Measuring:
    """Goes on with the workdir's earlier sample, or draws one if that is not of this data."""
    kept = earlier and earlier.within(reviewed.index, fitted, decided)
    current = kept or draw(reviewed, findings, seed)
    measurement = _within_decisions(current.measure(decided), reviewed)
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


def _within_decisions(measurement: Measurement, reviewed: Reviewed) -> Measurement:
    """Every decided label is known to be right or wrong, however its row was chosen."""
    labelled = reviewed.given >= 0
    least = len(reviewed.overruled) / labelled.sum()
    most = least + 1 - labelled[list(reviewed.decisions)].sum() / labelled.sum()
    rates = measurement.noise_rate, *measurement.noise_rate_interval
    rate, low, high = np.clip(rates, least, most).tolist()
    return dataclasses.replace(measurement, noise_rate=rate, noise_rate_interval=(low, high))


def remaining(measurement: Measurement, reviewed: Reviewed) -> tuple[float, float, float]:
    """The share of the labels that are wrong after all decisions, and the ends of its interval.

    Each correction or drop takes exactly one wrong label away, however its row was chosen.
    """
    labelled = reviewed.given >= 0
    decided = [label for row, label in reviewed.decisions.items() if labelled[row]]
    rates = np.array([measurement.noise_rate, *measurement.noise_rate_interval])
    wrong = np.clip(
        rates * labelled.sum() - len(reviewed.overruled), 0, labelled.sum() - len(decided)
    )
    rate, low, high = (wrong / max(1, labelled.sum() - decided.count(UNLABELLED))).tolist()
    return rate, low, high
