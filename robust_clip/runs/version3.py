"""Reads what format version 3 stored, as today's format has it."""

from robust_clip.runs.version1 import Record, convert_runs

# The pages of versions 2 and 3 saved their decisions under these, and wrote a drop as a blank.
HEADERS_WHERE_A_BLANK_DROPS = (
    ("row", "label", "given_label"),
    ("row", "label", "given_label", "item", "fingerprint", "list"),
)
SHOWS_IGNORED_COLUMNS = (
    "Warning: an earlier release wrote these results, and they show the columns of --ignore. To "
    "write them without, delete report.html and run this command again."
)
KEEPS_ITS_SPLIT = (
    "What an earlier release began here keeps its split, as under --group=none. New runs keep "
    "groups and copies on one side."
)


def has_split_row_by_row(stored: Record) -> bool:
    """Whether this config.json is of runs that never had the choice."""
    return stored.get("command") in ("train", "sweep") and stored["format_version"] <= 3


def settings(stored: Record) -> Record:
    """A run's settings. Its test and validation rows were drawn one by one."""
    return stored | {"group": "none"}


def description(stored: Record) -> Record:
    """The config.json of a run, a sweep or a fit."""
    if stored["format_version"] > 3:
        return stored
    if review := stored.get("review"):
        # It knew only the newest file of decisions, and the browser knew it by its data.
        applied = [review["last_file"]] if review["last_file"] else []
        known = {"applied": applied, "key": stored["data"]["before_review"]}
        return stored | {"review": review | known}
    return convert_runs(stored, settings)
