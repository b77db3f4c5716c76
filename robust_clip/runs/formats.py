"""What a workdir's JSON files hold in today's format, and how they are written and parsed.

docs/formats.md describes them for users. `migrations.py` brings older files to these shapes.
"""

import functools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NoReturn, TypedDict

from robust_clip._src.errors import InputError
from robust_clip.data.features.featuriser import Described
from robust_clip.runs import storage
from robust_clip.runs.access import ANYONE, Access

FORMAT_VERSION = 4
# The folder in which an unfinished fit keeps its candidates, or a run its folds; and the files that
# every fit writes.
PARTS = ".robust_clip_parts"
FIT_FILES = ("model.json", "model.npz", "suspects.csv", "report.html")

Value = str | int | float | bool | Sequence["Value"] | None
# Settings, by the names of their flags. One that does not apply is None, or absent.
Flags = dict[str, Value]
# result.json, whose keys depend on the method, the weights kept and the kind of label.
Result = dict[str, Any]


class Source(TypedDict):
    """Hashes of the examples, and of any noisy labels that were read. No seed changes them."""

    examples: str
    noisy_labels: str


class Hashes(TypedDict):
    """What tells one run's data from another's. `fingerprint` also covers the drawn labels."""

    source: Source
    fingerprint: str


class DataDescription(Described):
    fingerprint: str


class TrainData(DataDescription):
    source: Source
    calibration_examples: int
    test_examples: int
    scaling: dict[str, Any]
    judge: dict[str, Any] | None


class FitData(DataDescription):
    before_review: str  # The fingerprint with no decision applied.


class StoredReview(TypedDict):
    """The fields of `fit.rounds.Review`. `key` is empty until the rows have had fingerprints."""

    decisions: list[dict[str, Any]]
    round: int
    applied: list[str]
    rows_moved: bool
    key: str


class Inherited(TypedDict):
    """How today's command is matched with a stored run. Both are empty in a new one.

    Attributes:
      implied: What the command that began it meant by leaving these flags out.
      successors: For each setting whose stored value is no longer offered, the value that asks
        for the same run today.
    """

    implied: Flags
    successors: Flags


class Remarked(TypedDict):
    """What converting a config.json found to tell whoever runs its command again."""

    remarks: list[str]
    warnings: list[str]


class TrainDescription(Inherited, Remarked):
    command: Literal["train"]
    config: Flags
    data: TrainData
    networks: int
    code: dict[str, str | None]  # A checksum of each part that is the user's own, by its flag.


class PlannedRun(Inherited):
    """One run of a sweep.

    Attributes:
      given: The flags that asked for it.
      config: Every setting, after defaults.
      tune: The flags among whose values a report is to choose.
      rivals: For each of those, the values that were asked for together with this run's.
    """

    given: Flags
    config: Flags
    data: Hashes
    tune: list[str]
    rivals: dict[str, list[Value]]


class SweepDescription(Remarked):
    command: Literal["sweep"]
    runs: dict[str, PlannedRun]  # By the name of each one's folder.
    skipped: list[str]


class FitDescription(Remarked):
    command: Literal["fit"]
    config: Flags
    paths: dict[str, str]  # Where the files of `config` are, from any folder.
    data: FitData
    review: StoredReview
    parts: str  # Where in the workdir this round's finished candidates are.


Description = TrainDescription | SweepDescription | FitDescription


class NewerFormat(InputError):
    """Something was stored by a later release. It is not damaged, and must be left alone."""


def parts_of(fingerprint: str) -> str:
    """Each round of a fit has a folder, so that another's candidates are not taken for its own."""
    return f"{PARTS}/{fingerprint[:16]}"


def to_json(value: object, indent: int | None = None) -> str:
    """Strict JSON, in which an undefined number is null."""

    def plain(item: object) -> object:
        if isinstance(item, dict):
            return {key: plain(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [plain(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(plain(value), indent=indent) + "\n"


def versioned(content: Mapping[str, object]) -> str:
    """The text of one of our JSON files."""
    return to_json({"format_version": FORMAT_VERSION, **content}, indent=2)


def write_json(
    path: storage.Folder, content: Mapping[str, object], access: Access = ANYONE
) -> None:
    storage.write(path, versioned(content), access)


class _Stored(dict[str, Any]):
    """An object in one of our JSON files. A key that it lacks is damage to that file."""

    def __init__(self, source: str, content: Mapping[str, object]) -> None:
        super().__init__(content)
        self._source = source

    def __missing__(self, key: str) -> NoReturn:
        raise InputError(f"{self._source} is damaged: it has no {key!r}.")

    def __or__(self, other: Any) -> Any:
        return _Stored(self._source, {**self, **other})


def read_json(path: storage.Folder) -> dict[str, Any] | None:
    """One of our JSON files as it is stored, in whichever format; None if it does not exist."""
    try:
        content = json.loads(path.read_bytes(), object_hook=functools.partial(_Stored, str(path)))
        version = int(content["format_version"])
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, or was not written by robust-clip.") from error
    check_version(path, version)
    return content


def check_version(source: object, version: int) -> None:
    if version > FORMAT_VERSION:
        raise NewerFormat(
            f"{source} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade robust_clip."
        )
