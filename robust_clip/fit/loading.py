"""What `fit` learns from: a data set whose labels have taken in any votes and decisions."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Sequence

import numpy as np

from robust_clip._src.errors import InputError
from robust_clip._src.notes import stored_notes
from robust_clip.audit import Consensus, combine_votes
from robust_clip.data import sources
from robust_clip.data import votes as vote_files
from robust_clip.data.dataset import Dataset, Ids, Split
from robust_clip.data.features import pipeline, roles
from robust_clip.data.features.featuriser import Featurised, Featuriser
from robust_clip.data.labels import UNLABELLED
from robust_clip.data.reading import Reading
from robust_clip.data.tables.table import Table
from robust_clip.data.votes import Votes
from robust_clip.fit.identity import RowIndex
from robust_clip.fit.settings import FitSettings
from robust_clip.runs.access import Access
from robust_clip.runs.formats import FitData


@dataclasses.dataclass(frozen=True)
class Labelled:
    """A file's examples and labels, before they become features. Arrays cover all its rows.

    Attributes:
      source: As the reader gave it.
      given: Each row's class before any review, or UNLABELLED. With votes, the majority's.
      consensus: Of the votes alone, before any review.
    """

    source: Dataset
    votes: Votes | None
    given: np.ndarray
    consensus: Consensus | None

    def index(
        self, settings: FitSettings, id_column: str | None, earlier_columns: Sequence[str] = ()
    ) -> RowIndex:
        names = np.array([*self.source.classes, ""], object)
        return RowIndex(
            self.source.examples,
            names[self.given].tolist(),
            id_column,
            declared=bool(settings.reading.id),
            voted=self.votes is not None,
            earlier_columns=earlier_columns,
            hidden=self._ignored(settings),
        )

    def _ignored(self, settings: FitSettings) -> list[str]:
        """The columns of --ignore that the table has. `clean` may be given one that lacks some."""
        table, names = self.source.examples, settings.reading.ignore
        if not names or not isinstance(table, Table):
            return []
        table, found = dataclasses.replace(table, notes=[]), []
        for name in roles.separated(table, names):
            with contextlib.suppress(InputError):
                found += roles.find_all(table, name, "ignore")
        return found


@dataclasses.dataclass(frozen=True)
class Reviewed:
    """The data once a review's decisions are taken in, which is what a round is fitted to.

    Attributes:
      index: The file's examples, and which row is which.
      dataset: The features, with the labels that are trained on.
      given: For each row of the file, its class before any review: with votes, the majority's.
      decisions: By row, the reviewer's class, or UNLABELLED to drop it.
      unreviewed_fingerprint: A hash of all of this but the decisions.
    """

    index: RowIndex
    dataset: Featurised
    given: np.ndarray
    votes: Votes | None
    decisions: dict[int, int]
    test_ids: Ids | None
    unreviewed_fingerprint: str

    @property
    def checked(self) -> np.ndarray:
        """For each row of the file, the reviewer's class or UNLABELLED."""
        return _by_row(self.decisions, len(self.given))

    @property
    def overruled(self) -> list[int]:
        """The rows whose given label a reviewer has corrected or dropped."""
        return [row for row, label in self.decisions.items() if 0 <= self.given[row] != label]

    def fingerprint(self) -> str:
        decided = [np.array(sorted(self.decisions.items()))] if self.decisions else []
        return _extended(self.unreviewed_fingerprint, decided)


@dataclasses.dataclass(frozen=True)
class Encoded:
    """A file's examples as features, which still have their given labels."""

    labelled: Labelled
    dataset: Featurised
    index: RowIndex
    fingerprint: str

    def reviewed(self, decisions: dict[int, int]) -> Reviewed:
        """The inputs once these rows have a reviewer's class, or UNLABELLED to drop them."""
        labelled, weights = self.labelled, self.dataset.weights
        labels, confidence = labelled.given.copy(), np.ones(len(labelled.given))
        if labelled.votes and (agreed := labelled.consensus):
            checked, voted = _by_row(decisions, len(labels)), labels >= 0
            if (checked >= 0).any():  # They show which annotators to believe on all the others.
                agreed = _consensus(labelled.votes, len(self.dataset.classes), checked)
            labels[voted], confidence[voted] = agreed.labels[voted], agreed.confidence[voted]
            confidence[list(decisions)] = 1
            weights = confidence if weights is None else confidence * weights
        labels[list(decisions)] = list(decisions.values())
        train = Split.labelled(self.dataset.train.store, labels)
        train = train if weights is None else train.take(weights[train.rows] > 0)
        if len(np.unique(train.labels)) < 2:
            raise InputError("Fewer than two classes are left to learn from.")
        test = labelled.source.test
        return Reviewed(
            self.index,
            dataclasses.replace(self.dataset, train=train, weights=weights),
            labelled.given,
            labelled.votes,
            decisions,
            getattr(test.store, "ids", None) if test else None,
            self.fingerprint,
        )


def read_labelled(settings: FitSettings) -> Labelled:
    source, votes = vote_files.read(
        settings.dataset,
        settings.data_dir,
        settings.label,
        settings.votes,
        _reading(settings),
    )
    rows = source.train.rows
    given = np.full(source.train.store.shape[0], UNLABELLED, np.int32)
    given[rows] = source.train.labels if source.noisy_labels is None else source.noisy_labels[rows]
    agreed = None
    if votes:
        agreed = _consensus(votes, len(source.classes), _by_row({}, len(given)))
        tally = votes.tally((len(given), len(source.classes)))
        # Less than a whole vote is added, so the consensus only breaks ties.
        given[rows] = (tally[rows] + agreed.probabilities[rows] / 2).argmax(1)
    return Labelled(source, votes, given, agreed)


def access(labelled: Labelled, settings: FitSettings, featuriser: Featuriser) -> Access:
    """Who may read all the files that these settings name."""
    files = sources.files_of(settings.dataset, settings.data_dir)
    files += featuriser.named_files(labelled.source.examples)
    return Access.of([*files, *filter(None, (settings.votes, settings.decisions))])


def encode(labelled: Labelled, settings: FitSettings, stored: FitData | None) -> Encoded:
    """`stored` describes how this data was encoded before, if that must be kept."""
    source, votes = labelled.source, labelled.votes
    # A recoding of the labels still matches them as they were given.
    train = Split.labelled(source.train.store, labelled.given)
    as_given = dataclasses.replace(source, train=train, noisy_labels=None)
    begun = pipeline.restore(stored["encoding"], stored["example_shape"]) if stored else None
    dataset = pipeline.featurise(as_given, _reading(settings), begun, audit=True)
    if stored:  # How each column was taken is said only when the featuriser is fitted.
        notes = tuple(dict.fromkeys([*stored_notes(stored["notes"]), *dataset.notes]))
        dataset = dataclasses.replace(dataset, notes=notes)
    arrays = list(dataset.groups)
    if dataset.weights is not None:
        arrays.append(dataset.weights)
    if votes:
        arrays += [votes.items, votes.annotators, votes.labels]
    index = labelled.index(settings, dataset.featuriser.id_column)
    return Encoded(labelled, dataset, index, _extended(dataset.fingerprint(), arrays))


def _consensus(votes: Votes, num_classes: int, reviewed: np.ndarray) -> Consensus:
    classes = np.arange(num_classes)
    return combine_votes(
        votes.items, votes.annotators, votes.labels, classes=classes, reviewed=reviewed
    )


def _by_row(decisions: dict[int, int], count: int) -> np.ndarray:
    reviewed = np.full(count, UNLABELLED)
    reviewed[list(decisions)] = list(decisions.values())
    return reviewed


def _reading(settings: FitSettings) -> Reading:
    return dataclasses.replace(settings.reading, encoder=settings.reading.encoder or "auto")


def _extended(fingerprint: str, arrays: list[np.ndarray]) -> str:
    whole = fingerprint.encode() + b"".join(array.tobytes() for array in arrays)
    return hashlib.sha256(whole).hexdigest() if arrays else fingerprint
