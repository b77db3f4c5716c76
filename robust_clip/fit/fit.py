"""The `fit` command's work: from a data set to the files of its workdir."""

import contextlib
import dataclasses
import logging
import os
import time

from robust_clip._src.errors import InputError, listing
from robust_clip._src.notes import log_notes
from robust_clip.data import sources
from robust_clip.fit import (
    cross_validation,
    decisions,
    results,
    rounds,
    sample,
)
from robust_clip.fit.decisions import Decision
from robust_clip.fit.ensemble import Ensemble
from robust_clip.fit.loading import Encoded, Reviewed, Settings, access, encode, read_labelled
from robust_clip.fit.rounds import Review
from robust_clip.reports import suspects
from robust_clip.runs import ownership, storage, version3
from robust_clip.runs.access import Access
from robust_clip.runs.run_directory import (
    FIT_FILES,
    PARTS,
    Record,
    RunDirectory,
    as_config,
    as_history,
)

# Those that `train` has too, and those that only `fit` has.
_COLUMNS = ("label", "no_label", "encoding", "header", "id", "ignore", "categorical", "encoder")
SHARED = ("dataset", "data_dir", *_COLUMNS, "objective", "epochs", "seed")
OWN = ("group", "weight", "votes", "decisions")
_READING = (*_COLUMNS, "group", "weight")
# Files, which may move or be replaced between the rounds of a review.
_FILES = ("dataset", "data_dir", "votes", "decisions")
_log = logging.getLogger(__name__)


def fit(settings: Settings, workdir: str | os.PathLike[str]) -> Record:
    """Fits, or goes on from the candidates that are finished, and returns result.json."""
    started, directory = time.monotonic(), RunDirectory(storage.as_folder(workdir))
    with contextlib.ExitStack() as stack:
        # The review is read under the lock, or two commands could each build on the same round.
        if stored := directory.existing("fit"):
            stack.enter_context(storage.locked(directory.path))
            stored = directory.existing("fit")
        this = _next_round(settings, directory, stored)
        if not stored:  # Only now, so that a refused command leaves no folder behind.
            stack.enter_context(storage.locked(directory.path))
        directory = RunDirectory(directory.path, this.access)
        if this.is_new:
            directory.restrict("fit")
        else:
            directory.claim(this.description, {})
            if (result := directory.result()) and _is_whole(directory, result):
                if stored and "review" in stored and not (directory.path / rounds.TABLE).exists():
                    ownership.write(directory.path, rounds.table(this.review), directory.access)
                _log.info("%s is already finished.", workdir)
                if result["format_version"] <= 3 and settings["ignore"]:
                    _log.warning(version3.SHOWS_IGNORED_COLUMNS)
                return result
        return _carry_out(this, directory, stored, started)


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
    description: Record
    access: Access
    is_new: bool
    fitted: list[Decision]
    edited: dict[str, bytes]


def _next_round(settings: Settings, directory: RunDirectory, stored: Record | None) -> _Round:
    before, edited = Review.of(directory), rounds.edited_copy(directory)
    fitted_rows = _fitted_rows(directory, stored)
    encoded, rows_moved = _read(settings, directory, stored, before, fitted_rows)
    index, classes = encoded.index, encoded.dataset.classes
    review = dataclasses.replace(before, rows_moved=before.rows_moved or rows_moved)
    file, encoding = settings["decisions"], settings["encoding"]
    news = rounds.news(review, directory, file, index.id_column, classes, encoding)
    review, notes = rounds.advanced(review, news, index, classes, fitted_rows)
    reviewed = encoded.reviewed(decisions.by_row(review.decisions, classes))
    log_notes([*reviewed.dataset.notes, *notes])
    is_new = stored is not None and (
        stored["data"]["fingerprint"] != reviewed.fingerprint()
        or ("review" in stored and review != before)
        or bool(edited)
    )
    if is_new:
        review = dataclasses.replace(review, round=review.round + 1)
    description = _description(settings, reviewed) | {"review": review.to_json()}
    readers = access(encoded.labelled, settings, reviewed.dataset.encoding)
    return _Round(reviewed, review, description, readers, is_new, fitted_rows, edited)


def _carry_out(
    this: _Round, directory: RunDirectory, stored: Record | None, started: float
) -> Record:
    reviewed, settings = this.reviewed, this.description["config"]
    names = [*FIT_FILES, sample.STORED, sample.TABLE]
    names += ["annotators.csv"] if reviewed.votes else []
    names += ["test_suspects.csv"] if reviewed.dataset.test else []
    names += [] if this.edited else rounds.table(this.review)
    ownership.check(directory.path, names)
    if stored and stored["format_version"] == 1 and not directory.result():
        _log.info("An earlier release began this fit, so its candidates are trained again.")
    parts = directory.path / PARTS
    if this.is_new or not stored or stored["format_version"] > 3:
        # Another round's candidates must not be taken for these.
        parts /= reviewed.fingerprint()[:16]
    model = cross_validation.fit(
        reviewed.dataset,
        settings["objective"],
        settings["seed"],
        settings["epochs"],
        RunDirectory(parts, directory.access),
    )
    _log.info("Judging the labels.")
    result, files = results.of_round(
        reviewed, this.review, this.description, this.fitted, model, directory
    )
    if rounds.edited_copy(directory) != this.edited:
        raise InputError(f"{rounds.TABLE} was edited meanwhile. Run the command again to read it.")
    records: dict[str, str | bytes] = {
        **this.edited,
        "config.json": as_config(this.description),
        "metrics.jsonl": as_history(result["candidates"]),
        "result.json": storage.versioned(result | {"fit_seconds": time.monotonic() - started}),
    }
    files |= rounds.table(this.review)
    copied = [rounds.TABLE] if this.edited else []
    ownership.write(directory.path, files, directory.access, records, "result.json", copied)
    for name in this.edited:
        _log.info("Your edits to %s are taken in, and your copy is now %s.", rounds.TABLE, name)
    if (directory.path / PARTS).exists():
        storage.remove_folder(directory.path / PARTS)
    return directory.result() or {}


def _fitted_rows(directory: RunDirectory, stored: Record | None) -> list[Decision]:
    """A suspects.csv that is lost or damaged is dealt with where it is to be replaced."""
    if not stored:
        return []
    try:
        lines = suspects.read(directory.path, stored["data"]["classes"])
    except InputError:
        return []
    return list(map(decisions.suggested, lines))


def _read(
    settings: Settings,
    directory: RunDirectory,
    stored: Record | None,
    review: Review,
    fitted_rows: list[Decision],
) -> tuple[Encoded, bool]:
    """The data, and whether its rows have moved since the workdir's last fit.

    A workdir takes other settings never, and changed data only as the next round of a review.
    """
    labelled = read_labelled(settings)
    if stored is None:
        return encode(labelled, settings, None), False
    data = stored["data"]
    changed = {name for name in settings if stored["config"].get(name) != settings[name]}
    encoded = encode(labelled, settings, None if changed & set(_READING) else data)
    same_data = encoded.fingerprint == data.get("before_review", data["fingerprint"])
    # Another name for the labels is no other fit, if they are the same labels.
    if same_data and not changed - {*_FILES, "label"}:
        return encoded, False
    reviewing = settings["decisions"] or rounds.is_edited(directory)
    if reviewing and not changed - set(_FILES):
        known_rows = [row for row in fitted_rows if row.fingerprint]
        found = sum(decisions.row_of(row, encoded.index) is not None for row in known_rows)
        if 2 * found > len(fitted_rows):
            encoded = encode(labelled, settings, None)
            prints = [row.fingerprint for row in fitted_rows]
            return encoded, encoded.index.fingerprints[: len(prints)] != prints
    try:
        known = data["fingerprint"] if same_data else encoded.fingerprint
        as_before = dict(settings) | {"decisions": stored["config"].get("decisions")}
        directory.claim({"command": "fit", "config": as_before, "data": {"fingerprint": known}}, {})
    except InputError as error:
        if not review.decisions or "review" not in stored:
            raise
        table = directory.path / rounds.TABLE
        raise InputError(f"{error} To keep its decisions, add --decisions={table}") from error
    return encoded, False


def _description(settings: Settings, reviewed: Reviewed) -> Record:
    """What config.json records. `paths` lets a command find the files from any folder."""
    data = reviewed.dataset.describe() | {
        "fingerprint": reviewed.fingerprint(),
        "before_review": reviewed.unreviewed_fingerprint,
    }
    named = {name: settings[name] for name in _FILES if settings[name] and name != "decisions"}
    if not sources.is_path(named["dataset"]):
        del named["dataset"]
    paths = {name: str(storage.as_folder(path)) for name, path in named.items()}
    return {"command": "fit", "config": dict(settings), "paths": paths, "data": data}


def _is_whole(directory: RunDirectory, result: Record) -> bool:
    """Whether a finished fit has all its files. One that has changed may be the user's work."""
    names = result.get("files", FIT_FILES)
    if lost := [name for name in names if not (directory.path / name).exists()]:
        _log.warning(
            "Warning: %s has lost %s, so it is fitted again.", directory.path, listing(lost)
        )
        return False
    Ensemble.load(directory.path)
    if changed := ownership.changed(directory.path, names):
        raise InputError(
            f"{directory.path} was finished, but {listing(changed)} has been damaged or edited "
            "since. Move it away, and run this command again to have it written anew."
        )
    return True
