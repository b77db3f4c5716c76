"""--checked: reads the true labels of some rows, and divides those rows among a run's splits."""

# Decisions need pandas, which other runs need not wait for.
# ruff: noqa: PLC0415

import dataclasses
import pathlib
from typing import TYPE_CHECKING, cast

import numpy as np

from robust_clip._src.errors import InputError, listing
from robust_clip._src.notes import Note
from robust_clip._src.randomness import stream
from robust_clip.data import sources, splits
from robust_clip.data.dataset import Dataset, Examples, Split
from robust_clip.data.labels import UNLABELLED, any_of_row, names_or_blank
from robust_clip.experiment import loading
from robust_clip.experiment.loading import DataRequest, Loaded
from robust_clip.experiment.settings import Settings
from robust_clip.experiment.user_code import Supplied
from robust_clip.runs import storage
from robust_clip.runs.run_directory import RunDirectory
from robust_clip.targets import Target

if TYPE_CHECKING:
    from robust_clip.fit.decisions import Decision

_ADVICE = "Correct those lines, or take them out of --checked."


@dataclasses.dataclass(frozen=True)
class Checks:
    """What a reviewer has found, for each row of the training store.

    Attributes:
      truth: Its true labels, or UNLABELLED where one is not known.
      dropped: Whether it fits no class.
    """

    truth: np.ndarray
    dropped: np.ndarray

    def of(self, split: Split) -> np.ndarray:
        return self.truth[split.rows]

    def covers(self, split: Split) -> np.ndarray:
        """Whether each row has been checked, in whole or in part."""
        return any_of_row(self.of(split) >= 0)

    def mended(self, split: Split) -> Split:
        return split.relabel(np.where(self.of(split) < 0, split.labels, self.of(split)))

    def hold_out(
        self,
        train: Split,
        target: Target,
        settings: Settings,
        groups: np.ndarray | None,
        notes: list[Note],
    ) -> tuple[np.ndarray, np.ndarray]:
        """The places in `train` that stay, and the checked ones that are to validate."""
        places, share = np.flatnonzero(self.covers(train)), settings.validation_fraction
        groups = np.arange(len(train)) if groups is None else groups
        try:
            random = stream(settings.seed, "validation")
            strata = target.strata(self.of(train)[places])
            held = places[splits.hold_out(strata, share, random, groups[places])[1]]
        except ValueError as error:
            raise InputError(
                "With --checked, --validation_fraction is a share of the checked rows that have "
                f"a label, and these {len(places):,} are too few to divide. Check more, or give "
                "--validation_data."
            ) from error
        notes.append(
            f"The validation split is {len(held):,} of the {len(places):,} checked rows, with "
            "their true labels."
        )
        return np.flatnonzero(~np.isin(groups, groups[held])), held

    def notes(self, train: Split, test: Split | None) -> list[Note]:
        """`test` is the test split, if that is a part of the same file."""
        truth = self.of(train)
        if not (count := self.covers(train).sum()):
            raise InputError("--checked gives a class to none of the rows that are trained on.")
        corrected = any_of_row((truth >= 0) & (train.labels >= 0) & (truth != train.labels)).sum()
        said: list[Note] = [
            f"Checked training rows: {count:,}, of which {corrected:,} had a wrong label."
        ]
        tested = test.rows if test else np.zeros(0, int)
        if dropped := self.dropped.sum() - self.dropped[tested].sum():
            said.append(f"Rows that --checked drops: {dropped:,}.")
        if unused := np.sum(any_of_row(self.truth[tested] >= 0) | self.dropped[tested]):
            said.append(f"Checks that fall in the test split, and are not used: {unused:,}.")
        return said


def read(
    settings: Settings, loaded: Loaded, dataset: Dataset, given: Split, notes: list[Note]
) -> Checks:
    """`dataset` has the run's classes, and `given` the labels that the run has drawn or read."""
    if settings.target:
        from robust_clip.experiment import list_checks

        return Checks(*list_checks.read(settings, dataset))
    raw, labels = loaded.raw, loaded.raw.given_labels()
    drawn = labels.copy()
    if not settings.positive:
        drawn[given.rows] = given.labels
    names = names_or_blank(raw.classes)
    decided = _decided(settings, loaded, names[labels], names[drawn], notes)
    found = np.full(len(labels), UNLABELLED)
    found[list(decided)] = list(decided.values())
    if settings.positive:  # A row whose true class is in neither group is dropped.
        group_of = np.full(len(raw.classes) + 1, UNLABELLED)
        kept = raw.train.rows.searchsorted(dataset.train.rows)
        group_of[raw.train.labels[kept]] = dataset.train.labels
        found = group_of[found]
    return Checks(found, np.isin(np.arange(len(labels)), list(decided)) & (found < 0))


def _decided(
    settings: Settings, loaded: Loaded, labels: np.ndarray, drawn: np.ndarray, notes: list[Note]
) -> dict[int, int]:
    """By row, its class among those of the file, or UNLABELLED to drop it.

    Lines with fingerprints come from `fit`, which saw the file's `labels`. Others may come from a
    run's own tables, which show the labels that were `drawn`.
    """
    from robust_clip.fit import decision_files, decisions, rounds
    from robust_clip.fit.identity import RowIndex

    source, classes = cast(str, settings.checked), loaded.raw.classes
    id_column, columns = loaded.dataset.featuriser.id_column, []
    if isinstance(source, Supplied):
        files = [_of_mapping(source.value, len(labels), classes)]
    elif (folder := storage.as_folder(source)).is_dir():
        directory = RunDirectory(folder)
        stored, result = directory.description(), directory.result()
        if not stored or stored["command"] != "fit" or not result:
            raise InputError(f"--checked={source}: this folder holds no finished fit.")
        review = rounds.Review.from_json(stored["review"])
        id_column, columns = result["id_column"], result["columns"]
        news = rounds.news(review, directory, None, id_column, classes, None)
        files = [list(review.decisions), *news.files]
    elif pathlib.Path(source).expanduser().is_file():
        lines, said = decision_files.read(source, id_column, classes, settings.reading.encoding)
        files = [lines]
        # `check_positions` would notice if a line that has its given label were for another row.
        notes += said + decisions.notes_on_numbers(d for d in lines if not d.given_label)
    else:
        raise InputError(f"--checked={source}: there is no such file or folder.")
    has_fingerprints = any(line.fingerprint for file in files for line in file)
    index = RowIndex(
        _as_fit_sees(settings, loaded) if has_fingerprints else loaded.raw.examples,
        (labels if has_fingerprints else drawn).tolist(),
        id_column,
        declared=bool(settings.reading.id),
        voted=sources.asks_for_votes(settings.label, settings.votes),
        earlier_columns=columns,
    )
    for file in files:
        decisions.check_positions(file, index.labels)
    placed = decisions.place(files, index, classes, _ADVICE)
    if not (decided := decisions.by_row(placed, classes)):
        why = (
            f"none of its rows is in this data ({listing(placed, 3)})" if placed else "it is empty"
        )
        raise InputError(f"--checked={source} decides no row: {why}.")
    notes += decisions.notes_on_gone(placed, "Checks")
    return decided


def _of_mapping(checked: object, size: int, classes: tuple[str, ...]) -> list["Decision"]:
    from robust_clip.audit import true_classes
    from robust_clip.data.tables.table import cell_text
    from robust_clip.fit import decisions

    lines = (
        decisions.Decision(row, cell_text(label), source=f"checked, row {row}")
        for row, label in true_classes.items_of(cast(true_classes.Checks, checked), size)
        if label != UNLABELLED or str(UNLABELLED) in classes
    )
    return [decisions.spelt(line, classes) for line in lines if line.label]


def _as_fit_sees(settings: Settings, loaded: Loaded) -> Examples:
    """`fit` knows no --clean_label, so its fingerprints cover that column too."""
    if not settings.clean_label or loaded.raw.layout.kind != "table":
        return loaded.raw.examples
    return loading.labelled(DataRequest.of(settings, None)._replace(clean_label=None)).examples
