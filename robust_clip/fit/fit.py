"""The `fit` command's work: from a data set to the files of its workdir."""

import contextlib
import dataclasses
import logging
import os
import time

from robust_clip._src.errors import InputError, listing
from robust_clip._src.notes import Caution, log_notes
from robust_clip.data import sources, split_files
from robust_clip.fit import cross_validation, decisions, learning, results, rounds, sample
from robust_clip.fit.decisions import Decision
from robust_clip.fit.ensemble import Ensemble
from robust_clip.fit.loading import Encoded, Reviewed, access, encode, read_labelled, scored
from robust_clip.fit.rounds import Review
from robust_clip.fit.settings import FitSettings
from robust_clip.reports import suspects
from robust_clip.runs import formats, ownership, storage
from robust_clip.runs.access import Access
from robust_clip.runs.formats import FIT_FILES, PARTS, FitData, FitDescription, Result
from robust_clip.runs.run_directory import RunDirectory, as_config, as_history

# Files, which may move or be replaced between the rounds of a review.
_FILES = {"dataset", "test_data", "validation_data", "data_dir", "votes", "decisions"}
_log = logging.getLogger(__name__)


def fit(settings: FitSettings, workdir: str | os.PathLike[str]) -> Result:
    """Fits, or goes on from the candidates that are finished, and returns result.json."""
    started, directory = time.monotonic(), RunDirectory(storage.as_folder(workdir))
    with contextlib.ExitStack() as stack:
        # The review is read under the lock, or two commands could each build on the same round.
        if stored := directory.existing("fit"):
            directory = stack.enter_context(directory.locked())
            stored = directory.existing("fit")
        this = _next_round(settings, directory, stored)
        if not stored:  # Only now, so that a refused command leaves no folder behind.
            directory = stack.enter_context(directory.locked())
        directory = directory.for_data(this.access)
        if this.is_new:
            directory.restrict("fit")
        else:
            directory.claim(this.description)
            if (result := directory.result()) and _is_whole(directory, result):
                if rounds.is_lost(directory):
                    directory.write_owned(rounds.table(this.review))
                _log.info("%s is already finished.", workdir)
                return result
        return _carry_out(this, settings, directory, stored, started)


@dataclasses.dataclass(frozen=True)
class _Round:
    """One fit of a workdir, before any training.

    Attributes:
      description: What config.json is to hold.
      is_new: Whether it replaces an earlier round, which serves until this one is complete.
      fitted: A line for each row of that earlier round.
      edited: The user's version of the workdir's table, as `rounds.edited_copy` gave it.
    """

    reviewed: Reviewed
    review: Review
    description: FitDescription
    access: Access
    is_new: bool
    fitted: list[Decision]
    edited: dict[str, bytes]


def _next_round(
    settings: FitSettings, directory: RunDirectory, stored: FitDescription | None
) -> _Round:
    before = Review.from_json(stored["review"]) if stored else Review()
    edited = rounds.edited_copy(directory)
    fitted_rows = _fitted_rows(directory, stored)
    encoded, rows_moved = _read(settings, directory, stored, before, fitted_rows)
    index, classes = encoded.index, encoded.dataset.classes
    review = dataclasses.replace(before, rows_moved=before.rows_moved or rows_moved)
    file, encoding = settings.decisions, settings.reading.encoding
    news = rounds.news(review, directory, file, index.id_column, classes, encoding)
    review, notes = rounds.advanced(review, news, index, classes, fitted_rows)
    reviewed = encoded.reviewed(decisions.by_row(review.decisions, classes))
    log_notes([*reviewed.dataset.notes, *notes])
    is_new = stored is not None and (
        stored["data"]["fingerprint"] != reviewed.fingerprint()
        # Decisions that gain only their first fingerprints are no news.
        or (before.has_fingerprints and review != before)
        or bool(edited)
    )
    if is_new:
        review = dataclasses.replace(review, round=review.round + 1)
    description = _description(settings, reviewed, review)
    readers = access(encoded.labelled, settings, reviewed.dataset.featuriser)
    return _Round(reviewed, review, description, readers, is_new, fitted_rows, edited)


def _carry_out(
    this: _Round,
    settings: FitSettings,
    directory: RunDirectory,
    stored: FitDescription | None,
    started: float,
) -> Result:
    reviewed = this.reviewed
    names = [*FIT_FILES, sample.STORED, sample.TABLE]
    names += ["annotators.csv"] if reviewed.votes else []
    names += [f"{name}_{suspects.FILE}" for name in scored(reviewed.dataset)]
    names += [] if this.edited else rounds.table(this.review)
    ownership.check(directory.path, names)
    parts = stored["parts"] if stored and not this.is_new else this.description["parts"]

    def cross_validate(material: cross_validation.Material, stage: str) -> cross_validation.Fitted:
        how = settings.objective, settings.seed, settings.epochs
        return cross_validation.fit(material, *how, directory.below(f"{parts}/{stage}"))

    # With votes, the checks have done their work in rating the annotators.
    learnt = learning.learn(
        reviewed.dataset, reviewed.kept_labels, reviewed.checked, cross_validate, not reviewed.votes
    )
    result, files = results.of_round(
        reviewed, this.review, this.description, settings.seed, this.fitted, learnt, directory
    )
    if rounds.edited_copy(directory) != this.edited:
        raise InputError(f"{rounds.TABLE} was edited meanwhile. Run the command again to read it.")
    records: dict[str, str | bytes] = {
        **this.edited,
        "config.json": as_config(this.description),
        "metrics.jsonl": as_history(result["candidates"]),
        "result.json": formats.versioned(result | {"fit_seconds": time.monotonic() - started}),
    }
    files |= rounds.table(this.review)
    copied = [rounds.TABLE] if this.edited else []
    directory.write_owned(files, records, "result.json", copied)
    for name in this.edited:
        _log.info("Your edits to %s are taken in, and your copy is now %s.", rounds.TABLE, name)
    if (directory.path / PARTS).exists():
        storage.remove_folder(directory.path / PARTS)
    return directory.result() or {}


def _fitted_rows(directory: RunDirectory, stored: FitDescription | None) -> list[Decision]:
    """A suspects.csv that is lost or damaged is dealt with where it is to be replaced."""
    if not stored:
        return []
    try:
        lines = suspects.read(directory.path, stored["data"]["classes"])
    except InputError:
        return []
    return list(map(decisions.suggested, lines))


def _read(
    settings: FitSettings,
    directory: RunDirectory,
    stored: FitDescription | None,
    review: Review,
    fitted_rows: list[Decision],
) -> tuple[Encoded, bool]:
    """The data, and whether its rows have moved since the workdir's last fit.

    A workdir takes other settings never, and changed data only as the next round of a review.
    """
    if stored is None:
        return encode(read_labelled(settings), settings, None), False
    data, config = stored["data"], settings.to_json()
    # A fit that began without x_val goes on without it.
    if not data["validation_examples"] and not settings.validation_data:
        settings = dataclasses.replace(settings, validation_data=split_files.NONE)
    labelled = read_labelled(settings)
    changed = {name for name in config if stored["config"][name] != config[name]}
    reads_otherwise = changed & {"label", *settings.reading.to_json()}
    encoded = encode(labelled, settings, None if reads_otherwise else data)
    same_data = encoded.fingerprint == data["before_review"]
    # Another name for the labels is no other fit, if they are the same labels.
    if same_data and changed <= {*_FILES, "label"}:
        return encoded, False
    reviewing = settings.decisions or rounds.is_edited(directory)
    if reviewing and changed <= _FILES:
        known_rows = [row for row in fitted_rows if row.fingerprint]
        found = sum(decisions.row_of(row, encoded.index) is not None for row in known_rows)
        if 2 * found > len(fitted_rows):
            encoded = encode(labelled, settings, None)
            return encoded, rounds.have_moved(fitted_rows, encoded.index)
    try:
        as_before = config | {"decisions": stored["config"]["decisions"]}
        directory.check_same(as_before, data["fingerprint"] if same_data else encoded.fingerprint)
    except InputError as error:
        table = directory.path / rounds.TABLE
        if not review.decisions or not table.exists():
            raise
        raise InputError(f"{error} To keep its decisions, add --decisions={table}") from error
    return encoded, False


def _description(settings: FitSettings, reviewed: Reviewed, review: Review) -> FitDescription:
    """What config.json records."""
    fingerprint = reviewed.fingerprint()
    files = {"data_dir": settings.data_dir, "votes": settings.votes}
    for flag in ("dataset", "test_data", "validation_data"):
        if split_files.is_named(value := getattr(settings, flag)) and sources.is_path(value):
            files[flag] = value
    return FitDescription(
        command="fit",
        config=settings.to_json(),
        paths={flag: str(storage.as_folder(path)) for flag, path in files.items() if path},
        data=FitData(
            **reviewed.dataset.describe(),
            fingerprint=fingerprint,
            before_review=reviewed.unreviewed_fingerprint,
        ),
        review=review.to_json(),
        parts=formats.parts_of(fingerprint),
        remarks=[],
        warnings=[],
    )


def _is_whole(directory: RunDirectory, result: Result) -> bool:
    """Whether a finished fit has all its files. One that has changed may be the user's work."""
    names = result["files"]
    if lost := [name for name in names if not (directory.path / name).exists()]:
        log_notes([Caution(f"{directory.path} has lost {listing(lost)}, so it is fitted again.")])
        return False
    Ensemble.load(directory.path)
    if changed := ownership.changed(directory.path, names):
        raise InputError(
            f"{directory.path} was finished, but {listing(changed)} has been damaged or edited "
            "since. Move it away, and run this command again to have it written anew."
        )
    return True
