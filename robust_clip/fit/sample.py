"""The random sample that a workdir offers for checking, and what the checks on it measure.

One sample serves every round, for as long as the data has the same rows and labels. A decision is
a check on it only if its `list` is the sample's name, which a suspect's never is.
"""

import dataclasses
import hashlib
from collections.abc import Sequence

import numpy as np

from robust_clip.audit import Measurement, Sample, draw_sample, measure
from robust_clip.data.labels import UNLABELLED
from robust_clip.fit import decision_files, decisions
from robust_clip.fit.decisions import Decision
from robust_clip.fit.findings import Findings
from robust_clip.fit.identity import RowIndex
from robust_clip.fit.inputs import Inputs
from robust_clip.runs import storage
from robust_clip.runs.run_directory import RunDirectory

STORED, TABLE = ".robust_clip_sample.json", "rows_to_check.csv"
# Enough for an interval five points wide, whatever the rate.
_SIZE = 2000


@dataclasses.dataclass(frozen=True)
class NamedSample:
    """A sample whose rows can be found again after the data is sorted.

    Attributes:
      name: The `list` of the decisions that are checks on it.
      population: A hash of all the rows and labels that it was drawn from, in any order.
      classes: The names of the classes, which `drawn` knows by number.
      fingerprints: Those of `drawn.rows`.
    """

    name: str
    population: str
    classes: Sequence[str]
    fingerprints: Sequence[str]
    drawn: Sample

    @staticmethod
    def of(directory: RunDirectory) -> "NamedSample | None":
        if not (stored := storage.read_json(directory.path / STORED)):
            return None
        names = [field.name for field in dataclasses.fields(Sample)]
        drawn = Sample(**{name: np.array(stored["drawn"][name]) for name in names})
        return NamedSample(
            stored["name"], stored["population"], stored["classes"], stored["fingerprints"], drawn
        )

    def files(self, index: RowIndex) -> dict[str, str]:
        """Its stored form, and a file of decisions in which only the labels are missing."""
        arrays = {name: values.tolist() for name, values in vars(self.drawn).items()}
        lines = (
            Decision(
                row, decision_files.FILL_IN, index.labels[row], index.items[row], known, self.name
            )
            for row, known in zip(self.drawn.rows.tolist(), self.fingerprints, strict=True)
        )
        return {
            STORED: storage.versioned(vars(self) | {"drawn": arrays}),
            TABLE: decision_files.as_csv(lines),
        }

    def within(self, index: RowIndex) -> "NamedSample | None":
        """The sample with its rows where they now stand; or None if this is other data."""
        if _population(index) != self.population:
            return None
        row_of = {fingerprint: row for row, fingerprint in enumerate(index.fingerprints)}
        rows = np.array([row_of[fingerprint] for fingerprint in self.fingerprints])
        return dataclasses.replace(self, drawn=dataclasses.replace(self.drawn, rows=rows))

    def measure(self, decided: Sequence[Decision]) -> Measurement:
        """A dropped row counts as one that fits no class, so its label is wrong."""
        checks = {d.fingerprint: d.label for d in decided if d.list == self.name}
        labels = [checks.get(fingerprint) for fingerprint in self.fingerprints]
        numbers: dict[str | None, int] = {name: k for k, name in enumerate(self.classes)}
        checked = [numbers.get(label, UNLABELLED) for label in labels]
        no_class = [label is not None and label not in numbers for label in labels]
        return measure(self.drawn, checked, no_class=no_class)


def draw(inputs: Inputs, findings: Findings, seed: int) -> NamedSample:
    """A sample of all the labels as they were given, reviewed or not."""
    scores = findings.errors.scores.copy()
    scores[inputs.overruled] = 1
    # The scores know the checks on any earlier sample, so its random order must not come again.
    digest = hashlib.sha256(f"{seed} {inputs.fingerprint()}".encode()).hexdigest()
    found = dataclasses.replace(findings.errors, scores=scores)
    drawn = draw_sample(
        inputs.given, findings.probabilities, _SIZE, int(digest[:8], 16), found=found
    )
    fingerprints = [inputs.index.fingerprints[row] for row in drawn.rows]
    name = f"{decisions.SAMPLE}-{_hash(fingerprints)[:8]}"
    return NamedSample(name, _population(inputs.index), inputs.dataset.classes, fingerprints, drawn)


def _population(index: RowIndex) -> str:
    return _hash(sorted(map(" ".join, zip(index.fingerprints, index.labels, strict=True))))


def _hash(texts: Sequence[str]) -> str:
    return hashlib.sha256("\n".join(texts).encode(errors="backslashreplace")).hexdigest()
