"""What `fit` learns from: a data set whose labels have taken in any votes and decisions."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Sequence

import numpy as np

from robust_clip._src.errors import InputError
from robust_clip._src.notes import stored_notes
from robust_clip.audit import Consensus
from robust_clip.data import sources, split_files
from robust_clip.data import votes as vote_files
from robust_clip.data.dataset import Dataset, Ids, Split
from robust_clip.data.features import pipeline, roles
from robust_clip.data.features.featuriser import Featurised, Featuriser
from robust_clip.data.labels import UNLABELLED, names_or_blank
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
        names = names_or_blank(self.source.classes)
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
      split_ids: Those of the rows of the test and validation splits, by the name of each.
      unreviewed_fingerprint: A hash of all of this but the decisions.
    """

    index: RowIndex
    dataset: Featurised
    given: np.ndarray
    votes: Votes | None
    decisions: dict[int, int]
    split_ids: dict[str, Ids | None]
    unreviewed_fingerprint: str

    @property
    def checked(self) -> np.ndarray:
        """For each row of the file, the reviewer's class or UNLABELLED."""
        return _by_row(self.decisions, len(self.given))

    @property
    def kept_labels(self) -> np.ndarray:
        """`given`, without the labels of the rows that are dropped."""
        labels = self.given.copy()
        labels[[row for row, label in self.decisions.items() if label == UNLABELLED]] = UNLABELLED
        return labels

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
                agreed = labelled.votes.consensus(len(self.dataset.classes), checked)
            labels[voted], confidence[voted] = agreed.labels[voted], agreed.confidence[voted]
            confidence[list(decisions)] = 1
            weights = confidence if weights is None else confidence * weights
        labels[list(decisions)] = list(decisions.values())
        train = Split.labelled(self.dataset.train.store, labels)
        train = train if weights is None else train.take(weights[train.rows] > 0)
        if len(np.unique(train.labels)) < 2:
            raise InputError("Fewer than two classes are left to learn from.")
        return Reviewed(
            self.index,
            dataclasses.replace(self.dataset, train=train, weights=weights),
            labelled.given,
            labelled.votes,
            decisions,
            {name: getattr(s.store, "ids", None) for name, s in scored(labelled.source).items()},
            self.fingerprint,
        )


def scored(dataset: Dataset) -> dict[str, Split]:
    """The splits that play no part in any choice, and are only scored and audited, by name."""
    splits = {"test": dataset.test, "validation": dataset.validation}
    return {name: split for name, split in splits.items() if split}


def read_labelled(settings: FitSettings) -> Labelled:
    source, votes = vote_files.read(
        settings.dataset,
        settings.data_dir,
        settings.label,
        settings.votes,
        _reading(settings),
    )
    how = settings.data_dir, settings.label, None, _reading(settings)
    source = _separate(settings).attach(source, settings.dataset, *how)
    rows, given = source.train.rows, source.given_labels()
    agreed = None
    if votes:
        agreed = votes.consensus(len(source.classes), _by_row({}, len(given)))
        tally = votes.tally((len(given), len(source.classes)))
        # Less than a whole vote is added, so the consensus only breaks ties.
        given[rows] = (tally[rows] + agreed.probabilities[rows] / 2).argmax(1)
    return Labelled(source, votes, given, agreed)


def access(labelled: Labelled, settings: FitSettings, featuriser: Featuriser) -> Access:
    """Who may read all the files that these settings name."""
    files = sources.files_of(settings.dataset, settings.data_dir)
    files += featuriser.named_files(labelled.source.examples)
    files += _separate(settings).files(labelled.source, featuriser, settings.data_dir)
    return Access.of([*files, *filter(None, (settings.votes, settings.decisions))])


def encode(labelled: Labelled, settings: FitSettings, stored: FitData | None) -> Encoded:
    """`stored` describes how this data was encoded before, if that must be kept."""
    source, votes = labelled.source, labelled.votes
    # A recoding of the labels still matches them as they were given.
    train = Split.labelled(source.train.store, labelled.given)
    as_given = dataclasses.replace(source, train=train, noisy_labels=None)
    begun = pipeline.restore(stored["encoding"], stored["example_shape"]) if stored else None
    dataset = pipeline.featurise(as_given, _reading(settings), begun, audit=True)
    # How each column was taken is said only when the featuriser is fitted.
    notes = stored_notes(stored["notes"]) if stored else []
    notes += [*dataset.notes, *_separate(settings).on_copies(dataset)]
    dataset = dataclasses.replace(dataset, notes=tuple(dict.fromkeys(notes)))
    arrays = list(dataset.groups)
    if dataset.weights is not None:
        arrays.append(dataset.weights)
    if votes:
        arrays += [votes.items, votes.annotators, votes.labels]
    index = labelled.index(settings, dataset.featuriser.id_column)
    return Encoded(labelled, dataset, index, _extended(dataset.fingerprint(), arrays))


def _separate(settings: FitSettings) -> split_files.SplitFiles:
    return split_files.SplitFiles(settings.test_data, settings.validation_data)


def _by_row(decisions: dict[int, int], count: int) -> np.ndarray:
    reviewed = np.full(count, UNLABELLED)
    reviewed[list(decisions)] = list(decisions.values())
    return reviewed


def _reading(settings: FitSettings) -> Reading:
    return dataclasses.replace(settings.reading, encoder=settings.reading.encoder or "auto")


def _extended(fingerprint: str, arrays: list[np.ndarray]) -> str:
    whole = fingerprint.encode() + b"".join(array.tobytes() for array in arrays)
    return hashlib.sha256(whole).hexdigest() if arrays else fingerprint
