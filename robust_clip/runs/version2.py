"""Reads what format version 2 stored, as today's format has it."""

from robust_clip.runs.version1 import Record, convert_runs


def settings(stored: Record) -> Record:
    """A run's settings. The tau by class, and the adaptive method, had the rules of their time."""
    if stored.get("tau_rule") == "by_class" or stored.get("method") == "adaptive":
        return stored | {"tau_rule": "version2"}
    return stored


def description(stored: Record) -> Record:
    """The config.json of a run or a sweep."""
    if stored["format_version"] > 2:
        return stored
    return convert_runs(stored, settings)
