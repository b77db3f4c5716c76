"""The verdict on every row of a fitted file, in its training split or its test split."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

from robust_clip.audit import Consensus, LabelErrors, combine_votes
from robust_clip.audit.label_errors import Audit, is_suspect
from robust_clip.data.dataset import Dataset, Ids, Split
from robust_clip.data.labels import UNLABELLED, names_or_blank
from robust_clip.fit.evidence import judge, with_features
from robust_clip.fit.identity import RowIndex
from robust_clip.fit.learning import Learnt
from robust_clip.fit.loading import Reviewed
from robust_clip.reports import suspects

UNLIKE_ANY_CLASS = "unlike any class"


class Suspect(NamedTuple):
    """One row to review. `reports.suspects.Suspects` says what each field means."""

    row: int
    given_label: str
    suggested_label: str
    score: float
    flagged: bool
    id: str | None
    note: str


class Annotator(NamedTuple):
    """A line of annotators.csv: who gave how many votes, and the estimated share that are right."""

    annotator: str
    votes: int
    accuracy: float


@dataclasses.dataclass(frozen=True)
class Findings:
    """Arrays have a value for each row of the file.

    Attributes:
      given: The class before any review, or UNLABELLED.
      probabilities: Of each class, from models that did not see the row.
      errors: With classes as numbers.
      notes: By row, why it is not judged as the others are.
      index: Which row is which, for the rows that can be reviewed.
    """

    classes: tuple[str, ...]
    ids: Ids | None
    given: np.ndarray
    probabilities: np.ndarray
    errors: LabelErrors
    notes: dict[int, str]
    consensus: Consensus | None = None
    index: RowIndex | None = None

    def ranking(self) -> np.ndarray:
        """Every row, likeliest error first. Rows that are not judged come last."""
        return np.lexsort((self.given < 0, ~self.errors.judged, -self.errors.scores))

    def to_review(self) -> Iterator[Suspect]:
        """The ranking, without the rows that are decided already or cannot be judged."""
        errors, names = self.errors, (*self.classes, "")
        for row in self.ranking().tolist():
            if (note := self.notes.get(row, "")) in ("", UNLIKE_ANY_CLASS):
                yield Suspect(
                    row=row,
                    given_label=names[self.given[row]],
                    suggested_label=names[errors.suggested[row]],
                    score=float(errors.scores[row]),
                    flagged=bool(errors.flagged[row]),
                    id=self.ids[1][row] if self.ids else None,
                    note=note,
                )

    def suspects_csv(self) -> str:
        names, rows = names_or_blank(self.classes), np.arange(len(self.given))
        agreed, index = self.consensus, self.index
        id_heading, ids = self.ids or ("", None)
        table = suspects.Suspects(
            row=rows,
            given_label=names[self.given],
            suggested_label=names[self.errors.suggested],
            score=self.errors.scores,
            flagged=self.errors.flagged,
            id=ids,
            note=[self.notes.get(row, "") for row in rows.tolist()],
            confidence=agreed.confidence if agreed else None,
            votes=agreed.votes if agreed else None,
            ask_again=agreed.ask_again.argsort() + 1 if agreed else None,
            item=index.items if index and ids is None else None,
            fingerprint=index.fingerprints if index else None,
        )
        return table.as_csv(self.ranking(), id_heading)

    def annotators(self) -> list[Annotator]:
        """Those who voted, the least accurate first."""
        if not (agreed := self.consensus):
            return []
        columns = agreed.annotators, agreed.annotator_votes, agreed.annotator_accuracy
        found = map(Annotator, *(column.tolist() for column in columns))
        return sorted(found, key=lambda one: one.accuracy)


def of_training(reviewed: Reviewed, learnt: Learnt) -> Findings:
    dataset, given, checked = reviewed.dataset, reviewed.given, reviewed.checked
    labels = np.where(given < 0, checked, reviewed.kept_labels)
    evidence, probabilities, consensus = learnt.audit, learnt.probabilities, None
    if votes := reviewed.votes:
        consensus = combine_votes(
            votes.items, votes.annotators, votes.labels, probabilities, reviewed=checked
        )
        evidence = _with_votes(evidence, consensus, labels)
    evidence, strays = with_features(evidence, learnt.first)
    errors = evidence.conclude()
    if not votes:
        errors.suggested[labels < 0] = UNLABELLED
    notes = {int(row): "class too small to judge" for row in np.flatnonzero(~errors.judged)}
    notes |= dict.fromkeys(strays.tolist(), UNLIKE_ANY_CLASS)
    notes |= {int(row): "no vote" if votes else "no label" for row in np.flatnonzero(given < 0)}
    for row, label in reviewed.decisions.items():
        notes[row] = "dropped" if label < 0 else "confirmed" if label == given[row] else "corrected"
        errors.suggested[row] = label
    return Findings(
        dataset.classes, dataset.ids, given, probabilities, errors, notes, consensus, reviewed.index
    )


def of_test(dataset: Dataset, test: Split, logits: np.ndarray, ids: Ids | None) -> Findings:
    """The verdicts on a test or validation split, from the logits for every row of its file."""
    given = np.full(len(logits), UNLABELLED)
    given[test.rows] = test.labels
    p = special.softmax(logits, axis=1)
    errors = judge(dataclasses.replace(dataset, notes=()), given, p).conclude()
    errors.suggested[given < 0] = UNLABELLED
    notes = {
        int(r): "no label" if given[r] < 0 else "class too small to judge"
        for r in np.flatnonzero(~errors.judged)
    }
    return Findings(dataset.classes, ids, given, p, errors, notes)


def _with_votes(found: Audit, agreed: Consensus, labels: np.ndarray) -> Audit:
    """How likely each majority is to be wrong, if annotators err independently."""
    judged = labels >= 0
    wrong = np.where(judged, 1 - agreed.probabilities[np.arange(len(labels)), labels], 0)
    scores, joint = np.where(found.reviewed, 0, wrong), np.zeros_like(found.joint)
    np.add.at(joint.T, labels[judged], agreed.probabilities[judged])
    return dataclasses.replace(
        found,
        judged=judged,
        scores=scores,
        suggested=agreed.labels.copy(),
        flagged=is_suspect(scores, agreed.labels, labels),
        joint=joint,
        can_judge=True,
        reasons=(*(found.reasons if found.can_judge else ()), *agreed.doubts),
        remarks=(*(w for w in agreed.warnings if w not in agreed.doubts), *found.remarks),
    )
