"""Crosses the values that a sweep is given into the settings of its runs."""

import inspect
import itertools
import math
import os
import re
from collections.abc import Mapping, Sequence

import numpy as np

from robust_clip._src import fields
from robust_clip._src.errors import InputError, listing, suggestion
from robust_clip._src.fields import Setting
from robust_clip.experiment import loading, user_choices
from robust_clip.experiment.settings import SETTINGS, Settings, known
from robust_clip.experiment.user_code import Supplied
from robust_clip.reports import summary

MAX_RUNS = 10_000
_PATHS = (
    *("dataset", "test_data", "validation_data", "votes"),
    *("noise", "noisy_labels", "init_from", "transition", "judge", "checked"),
)


def cross(given: Mapping[str, object]) -> list[Settings]:
    r"""Every combination of lists, or of comma-separated text. `\,` is a comma within a value.

    The seed changes slowest, so that a sweep cut short has one run of every setting.
    """
    settings = known(given)
    fields.check(settings, dict.fromkeys(given))
    names = sorted(given, key=lambda name: name != "seed")
    choices = [_values(settings[name], given[name]) for name in names]
    if not 0 < (count := math.prod(map(len, choices))) <= MAX_RUNS:
        raise InputError(f"These flags cross into {count:,} runs; the limit is {MAX_RUNS:,}.")
    rows = itertools.product(*choices)
    return [Settings.of(**dict(zip(names, row, strict=True))) for row in rows]


def tunable(flags: Sequence[str], runs: Sequence[Settings]) -> list[str]:
    """The flags that --tune names, if the held-out rows of these runs can choose among them."""
    if list(flags) in ([], ["none"]):
        return []
    names = [*SETTINGS, *(name for run in runs for name in run.given)]
    for flag in flags:
        if flag not in names:
            hint = suggestion(flag, names) or " Separate flags by colons."
            raise InputError(f"--tune: there is no flag {flag}.{hint}")
        if flag in (*summary.DATA_FLAGS, *summary.NOISE_FLAGS, "seed", "data_dir", "checked"):
            raise InputError(
                f"--tune: --{flag} changes the held-out labels or how they are scored, so they "
                "cannot choose it."
            )
    if not all(map(loading.has_validation, runs)):
        raise InputError(
            "--tune chooses on held-out noisy labels, never on the test set. Add "
            "--validation_fraction=0.1, or --validation_data."
        )
    return list(flags)


def check_method_arguments(runs: Sequence[Settings]) -> None:
    """Refuses a --method.NAME that no run's method takes. It imports the user's code."""
    given = dict.fromkeys(name for run in runs for name in run.method_arguments)
    for name in given:
        if not any(user_choices.takes_argument(run.method, name) for run in runs):
            theirs = dict.fromkeys(a for run in runs for a in user_choices.arguments(run.method))
            hint = f"The arguments are {listing(theirs)}.{suggestion(name, theirs)}"
            usual = "It is for a class of your own, as in --method=mine:Gce."
            raise InputError(
                f"--method.{name}: no --method here takes {name}. {hint if theirs else usual}"
            )


def _values(setting: Setting, given: object) -> list[object]:
    values = [None if part is None else setting.read(part) for part in _parts(setting.name, given)]
    for index, value in enumerate(values):
        if not isinstance(value, Supplied):
            continue
        # Two lambdas, or two arrays, have one name and must not be taken for one run.
        namesakes = (other for other in values[:index] if other == value)
        if not all(_is_same(other.value, value.value) for other in namesakes if other):
            values[index] = Supplied(setting.name, f"{value} #{index + 1}", value.value)
    return values


def _parts(name: str, given: object) -> list[object]:
    if isinstance(given, str):
        is_whole = name == "data_dir" or (name in _PATHS and os.path.exists(given))
        parts = [given] if is_whole else re.split(r"(?<!\\),", given)
        return [part.replace("\\,", ",") for part in parts]
    if isinstance(given, list | range) or (isinstance(given, np.ndarray) and given.ndim == 1):
        return list(given)
    return [given]


def _is_same(first: object, second: object) -> bool:
    """A bound method is a new object each time that it is named."""
    return first is second or (inspect.ismethod(first) and first == second)
