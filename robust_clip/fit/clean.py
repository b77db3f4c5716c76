"""The `clean` command's work: the user's table again with only its labels changed.

Where there is no such table to write, it writes a table of the corrections.
"""

import dataclasses
import pathlib
import stat
from collections.abc import Sequence

import numpy as np

from robust_clip._src.errors import InputError
from robust_clip._src.notes import Caution, Note
from robust_clip.data import sources, split_files
from robust_clip.data.features.arrays import ArrayFeaturiser
from robust_clip.data.reading import Reading
from robust_clip.data.tables import relabel_workbook, relabelling, table_files
from robust_clip.data.tables.edits import Copies, Unfaithful
from robust_clip.data.tables.table import Table, as_texts
from robust_clip.fit import decision_files, decisions, loading, rounds
from robust_clip.fit.decisions import DROP, WITHDRAWN, Decision
from robust_clip.fit.identity import RowIndex
from robust_clip.fit.loading import Labelled
from robust_clip.fit.rounds import Review
from robust_clip.fit.settings import FitSettings
from robust_clip.reports import exports, suspects
from robust_clip.runs import storage
from robust_clip.runs.access import Access
from robust_clip.runs.formats import FitDescription
from robust_clip.runs.run_directory import RunDirectory

_FLAGGED_ADVICE = "To go on without the flags, leave out --flagged; or fit the data as it now is."


def clean(
    workdir: str, output: str, source: str | None, decided: str | None, use_flags: bool
) -> list[Note]:
    """Writes the table, and returns what was done in sentences.

    Args:
      workdir: That of a finished fit.
      output: The file to write, which must not exist.
      source: The data, if it is not where `fit` read it.
      decided: A file of decisions, to add to those of the workdir.
      use_flags: Whether flagged rows that nobody has reviewed take the suggested label.
    """
    directory, target = RunDirectory(storage.as_folder(workdir)), storage.as_folder(output)
    stored, result = directory.description(), directory.result()
    if not stored or stored["command"] != "fit" or not result:
        raise InputError(f"{directory.path} holds no finished fit.")
    _refuse_existing(target)
    settings = FitSettings.from_json(stored["config"])
    if source is None and sources.is_path(settings.dataset):
        source = _whereabouts("dataset", settings.dataset, stored, directory)
    votes = settings.votes and _whereabouts("votes", settings.votes, stored, directory)
    settings = dataclasses.replace(
        settings,
        dataset=source or settings.dataset,
        votes=votes,
        decisions=decided,
        test_data=None,  # Only the training file is written, so the others may be gone.
        validation_data=split_files.NONE,
    )
    labelled = loading.read_labelled(settings)
    classes = list(dict.fromkeys([*stored["data"]["classes"], *labelled.source.classes]))
    index = labelled.index(settings, result["id_column"], result["columns"])
    lines = suspects.read(directory.path, classes)
    fitted = list(map(decisions.suggested, lines))
    _check_data(labelled, index, fitted, settings, stored)

    review = Review.from_json(stored["review"])
    encoding = settings.reading.encoding
    news = rounds.news(review, directory, decided, index.id_column, classes, encoding)
    followed = [_with_numbers_followed(file, index, fitted) for file in news.files]
    news = dataclasses.replace(news, files=followed)
    review, notes = rounds.advanced(review, news, index, classes, fitted)

    spoken = {d.fingerprint for file in news.files for d in file if d.label != WITHDRAWN}
    spoken |= {d.fingerprint for d in review.decisions}
    # A fit that has no fingerprints has its rows where they are now.
    flags = [
        fitted[line.row]
        for line in lines
        if line.flagged and (line.fingerprint or index.fingerprints[line.row]) not in spoken
    ]
    if flags and not use_flags:
        notes.append(
            f"Flagged labels that nobody has decided, which stay: {len(flags):,}. Review them in "
            "report.html, or take the model's word for them with --flagged."
        )
    reviewed = review.decisions
    changes = {
        "reviewed": [d for d in reviewed if d.row is not None and d.label != d.given_label],
        "flagged": _place_flags(flags, reviewed, index, classes, notes) if use_flags else [],
    }
    # Nothing is written of the pictures that a table names, so no column is read.
    featuriser = ArrayFeaturiser(layout=labelled.source.layout)
    readers = loading.access(labelled, settings, featuriser) | directory.access
    return notes + _write(labelled, index, changes, settings, target, readers)


def _with_numbers_followed(
    file: list[Decision], index: RowIndex, fitted: list[Decision]
) -> list[Decision]:
    """A bare row number means the row that had that number in the fit, wherever it is now."""
    if not rounds.have_moved(fitted, index):
        return file
    decisions.check_positions(file, [row.given_label for row in fitted])
    followed = []
    for line in file:
        if decisions.is_by_position(line):
            row = fitted[decisions.at_row(line, len(fitted))]
            line = dataclasses.replace(row, label=line.label, list=line.list, source=line.source)
        followed.append(line)
    return followed


def _whereabouts(flag: str, named: str, stored: FitDescription, directory: RunDirectory) -> str:
    """Where a file that `fit` read now is. It may have been named from another folder."""
    places = [named, stored["paths"].get(flag, named)]
    if not storage.is_remote(directory.path):  # A project's folder may have moved whole.
        workdir = directory.path.resolve()
        places += [str(folder / named) for folder in (workdir, *workdir.parents)]
    found = next((place for place in places if pathlib.Path(place).expanduser().exists()), None)
    if found is None:
        advice = "Give its place with --dataset." if flag == "dataset" else "Put it back."
        raise InputError(f"{places[1]}, which `fit` read, is no longer there. {advice}")
    return found


def _check_data(
    labelled: Labelled,
    index: RowIndex,
    fitted: list[Decision],
    settings: FitSettings,
    stored: FitDescription,
) -> None:
    """Refuses data that has nothing to do with the fit."""
    if fitted[0].fingerprint:
        if not any(decisions.row_of(row, index) is not None for row in fitted):
            raise InputError(
                f"{settings.dataset} has none of the rows that were fitted. If its columns "
                "have changed, or how it writes its dates or numbers, fit it again."
            )
        return
    # Without fingerprints, a row is known only by its number, so none may have changed.
    data = stored["data"]
    if loading.encode(labelled, settings, data).fingerprint != data["before_review"]:
        raise InputError(
            f"The rows of {settings.dataset} are not those that were fitted, or not in that "
            "order, and the release that made this workdir knew rows only by number. Give the "
            "file as it was, or fit it again."
        )


def _place_flags(
    flags: list[Decision],
    reviewed: Sequence[Decision],
    index: RowIndex,
    classes: Sequence[str],
    notes: list[Note],
) -> list[Decision]:
    """The suggestions for rows that nobody has decided, or relabelled since the fit."""
    rows = [decisions.row_of(flag, index) for flag in flags]
    current = [
        flag
        for flag, row in zip(flags, rows, strict=True)
        if row is None or index.labels[row] == flag.given_label
    ]
    if relabelled := len(flags) - len(current):
        notes.append(f"Flagged rows that keep a label given since the fit: {relabelled:,}.")
    placed = decisions.place([current], index, classes, _FLAGGED_ADVICE)
    notes += decisions.notes_on_gone(placed, "Flags")
    decided = {decision.row for decision in reviewed}
    return [flag for flag in placed if flag.row is not None and flag.row not in decided]


def _write(
    labelled: Labelled,
    index: RowIndex,
    changes: dict[str, list[Decision]],
    settings: FitSettings,
    target: storage.Folder,
    access: Access,
) -> list[Note]:
    path = pathlib.Path(settings.dataset).expanduser()
    # The copy has the table's permissions. A folder's right to be entered is no file's.
    mode = stat.S_IMODE(path.stat().st_mode) if path.exists() else None
    mode = mode & 0o666 if mode and path.is_dir() else mode
    dropped = sum(not decision.label for decision in changes["reviewed"])
    counts = (
        f"{len(changes['reviewed']) - dropped:,} as reviewed, and {len(changes['flagged']):,} as "
        "flagged."
    )
    if labelled.votes or not isinstance(index.examples, Table):
        why = "Votes stay as they were cast" if labelled.votes else "This data is not a table"
        said: list[Note] = [f"{why}, so only the corrections are written."]
        in_place = target.suffix.lower() == ".csv"
    else:
        column = labelled.source.layout.label
        assert column is not None  # A table has one, unless votes replace it.
        try:
            content = _rewritten(path, column, index, changes, settings.reading, target.suffix)
        except Unfaithful as reason:
            said = [
                Caution(
                    f"{path} cannot be written back with only its labels changed, because "
                    f"{reason}. Only the corrections are written."
                )
            ]
            in_place = False
        else:
            storage.write(target, content, access, mode)
            said = [f"Labels changed: {counts}"]
            if dropped:
                said.append(
                    f"Dropped rows, which keep their place and lose their label: {dropped:,}."
                )
            if index.examples.sheet and relabel_workbook.has_formulas(path):
                said.append("Formulas keep their old results until the workbook is recalculated.")
            return [*said, f"The table is in {target}"]
    if not in_place:
        target = target.with_name(f"{target.stem}.corrections.csv")
        _refuse_existing(target)
    storage.write(target, _corrections(changes, index), access, mode)
    said.append(f"Labels to change: {counts}")
    if dropped:
        said.append(f"Rows to drop, which have the label {DROP}: {dropped:,}.")
    return [*said, f"The corrections are in {target}"]


def _rewritten(
    path: pathlib.Path,
    column: str,
    index: RowIndex,
    changes: dict[str, list[Decision]],
    reading: Reading,
    suffix: str,
) -> bytes:
    """A class is written as the file mostly writes it, by copying one of its cells."""
    table = table_files.open_table(path, [column], reading)
    texts, labels = as_texts(table.columns[column]).to_numpy(object), np.array(index.labels, object)
    wanted = {d.row: d.label for group in changes.values() for d in group if d.row is not None}
    models: dict[str, int | None] = {"": None}
    for label in set(wanted.values()) - {""}:
        rows = np.flatnonzero(labels == label)
        if not rows.size:
            raise Unfaithful(f"no row is left to show how it writes the class {label!r}")
        _, first, counts = np.unique(texts[rows], return_index=True, return_counts=True)
        models[label] = int(rows[first[counts.argmax()]])
    copies: Copies = {row: models[label] for row, label in wanted.items()}
    return relabelling.rewrite(path, table, column, copies, reading, suffix)


def _corrections(changes: dict[str, list[Decision]], index: RowIndex) -> str:
    heading = ["row", "item", "given_label", "label", "reason", "fingerprint"]
    if index.id_column and index.shows_ids and index.id_column not in heading:
        heading[1] = index.id_column
    lines = [
        [d.row, d.item, d.given_label, decision_files.written(d.label), reason, d.fingerprint]
        for reason, group in changes.items()
        for d in group
    ]
    return exports.as_csv([heading, *sorted(lines)])


def _refuse_existing(target: storage.Folder) -> None:
    if target.exists():
        raise InputError(f"{target} exists, and `clean` replaces nothing. Name a new --output.")
