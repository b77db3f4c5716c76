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
# What a command of that release meant by leaving these flags out.
IMPLIED = {"group": "none", "calibrate": False}
KEEPS_ITS_SPLIT = (
    "What an earlier release began here keeps its split, as under --group=none --nocalibrate. New "
    "runs keep groups and copies on one side, and calibrate after a clip or a robust method."
)


def settings(stored: Record) -> Record:
    """A run's settings. Its rows were split one by one, and its methods had that time's rule."""
    if stored.get("method") in ("adaptive", "consistent") and not stored.get("tau_rule"):
        stored = stored | {"tau_rule": "by_class"}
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
    stored, implied = convert_runs(stored, settings), {"implied": IMPLIED}
    if stored.get("command") == "sweep":
        return stored | {"runs": {name: run | implied for name, run in stored["runs"].items()}}
    return stored | implied if stored.get("command") == "train" else stored
