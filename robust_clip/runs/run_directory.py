"""The files of a run, as docs/formats.md describes them."""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Iterable
from typing import Any

import robust_clip
from robust_clip._src.errors import InputError, listing
from robust_clip._src.settings import as_text
from robust_clip.runs import checkpoints, ownership, storage, version1, version2, version3
from robust_clip.runs.access import ANYONE, Access

EVENTS = "events.out.tfevents.robust_clip"
PARTS = ".robust_clip_parts"
FIT_FILES = ("model.json", "model.npz", "suspects.csv", "report.html")
# What each command writes. It starts only in a folder that has none of these.
_WRITES = {
    "train": ("result.json", "metrics.jsonl", "failure.json", "checkpoints", EVENTS),
    "sweep": ("result.json", "metrics.jsonl"),
    "fit": ("result.json", "metrics.jsonl", PARTS, *FIT_FILES),
}
# Data may move between machines; its fingerprint says whether it is the same.
LOCATIONS = (
    "dataset",
    "data_dir",
    "label",
    "clean_label",
    "noisy_labels",
    "init_from",
    "votes",
    "decisions",
)
_log = logging.getLogger(__name__)

Record = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class RunDirectory:
    """A workdir. `data_access` says who may read the data of the command that is writing to it."""

    path: storage.Folder
    data_access: Access = dataclasses.field(default=ANYONE, compare=False)

    @property
    def access(self) -> Access:
        """Who may read what derives from this run. config.json remembers that of its data."""
        return self.data_access | Access.of([self.path / "config.json"])

    def description(self) -> Record | None:
        stored = storage.read_json(self.path / "config.json")
        return stored and version3.description(version2.description(version1.description(stored)))

    def result(self) -> Record | None:
        return storage.read_json(self.path / "result.json")

    def failure(self) -> str | None:
        failure = storage.read_json(self.path / "failure.json")
        return failure["reason"] if failure else None

    def history(self) -> list[Record]:
        path = self.path / "metrics.jsonl"
        lines = path.read_bytes().split(b"\n") if path.exists() else []
        try:
            # What follows the last newline is empty, or a line cut short by a kill.
            return [json.loads(line) for line in lines[:-1]]
        except ValueError as error:
            raise InputError(f"{path} is damaged: {error}.") from error

    def damage(self, tables: Iterable[str] = (), read_checkpoint: bool = False) -> str | None:
        """What a finished `train` has lost, if anything."""
        steps, folder = (self.result() or {})["steps"], self.path / "checkpoints"
        if lost := [name for name in ("metrics.jsonl", *tables) if not (self.path / name).exists()]:
            return f"its {listing(lost)} is missing"
        with contextlib.suppress(InputError):
            if self.history()[-1:] and self.history()[-1]["step"] == steps:
                sound = checkpoints.is_sound(folder / str(steps), read_checkpoint)
                return None if sound else "its last checkpoint is missing or damaged"
        return "its metrics.jsonl is damaged"

    def existing(self, command: str) -> Record | None:
        """The stored description, if the folder is this command's; None if it is free."""
        stored = self.description()
        if stored is None:
            ownership.refuse(self.path, [n for n in _WRITES[command] if (self.path / n).exists()])
        elif stored.get("command") != command:
            raise InputError(
                f"{self.path} was written by `{stored.get('command')}`, not `{command}`. Use "
                "another --workdir."
            )
        return stored

    def claim(self, description: Record, defaults: Record) -> None:
        """Starts a run here, or checks that the one here has the same settings and data."""
        stored = self.existing(description["command"])
        if stored is None:
            self.describe(description)
        elif reason := _difference(stored, description, defaults):
            raise InputError(
                f"{self.path} holds a run with {reason}. Repeat its command to resume it, or use "
                "another --workdir."
            )
        self.check_code(description.get("code", {}))
        self.restrict(description["command"])

    def restrict(self, command: str) -> None:
        """Makes what is here already as private as the data now is."""
        if storage.is_remote(self.path):
            return
        ours = ("config.json", ".lock", ".plan.lock", ownership.LEDGER, *_WRITES[command])
        for name in (*ours, *ownership.listed(self.path)):
            if (self.path / name).exists():
                self.data_access.restrict(self.path / name)

    def check_code(self, code: Record) -> None:
        """Warns if the user's own code is not what this run began with."""
        for flag, checksum in (self.description() or {}).get("code", {}).items():
            if checksum and code.get(flag) not in (checksum, None):
                _log.warning(
                    "Warning: the code of --%s has changed since %s began. Its results so far are "
                    "those of the old code; use another --workdir to start again.",
                    *(flag, self.path),
                )

    def write(self, name: str, content: str | bytes) -> None:
        storage.write(self.path / name, content, self.access)

    def describe(self, description: Record) -> None:
        self.write("config.json", as_config(description))

    def write_history(self, history: list[Record]) -> None:
        self.write("metrics.jsonl", as_history(history))

    def append(self, history: list[Record]) -> None:
        """Adds the newest record to metrics.jsonl, which must be on a disk."""
        path = self.path / "metrics.jsonl"
        with storage.writing(path), path.open("a", encoding="utf-8") as file:
            file.write(storage.to_json(history[-1]))

    def fail(self, reason: str) -> None:
        self.write("failure.json", storage.versioned({"reason": reason}))

    def clear_failure(self) -> None:
        if self.failure() is not None:  # Reading it refuses a file that is not ours.
            (self.path / "failure.json").unlink()

    def finish(self, result: Record) -> Record:
        self.result()  # Reading it refuses a file that is not ours.
        self.write("result.json", storage.versioned(result))
        return self.result() or {}


def as_config(description: Record) -> str:
    """The text of config.json."""
    return storage.versioned({"robust_clip_version": robust_clip.__version__} | description)


def as_history(history: list[Record]) -> str:
    """The text of metrics.jsonl."""
    return "".join(map(storage.to_json, history))


def identity(description: Record) -> str:
    """Equal for two descriptions exactly when they are of the same run."""
    settings = description["config"].items()
    applying = {
        name: value for name, value in settings if name not in LOCATIONS and value is not None
    }
    return json.dumps([applying, description["data"]["fingerprint"]], sort_keys=True)


def _difference(stored: Record, description: Record, defaults: Record) -> str | None:
    """How a stored run differs from this one, by name, or None if it is the same run."""
    # A setting added since the run was stored had its default then.
    before, settings = defaults | stored["config"], description["config"]
    same_data = stored["data"]["fingerprint"] == description["data"]["fingerprint"]
    changed = [name for name, value in settings.items() if before.get(name) != value]
    names = [name for name in changed if name not in LOCATIONS]
    if not names and same_data:
        return None
    if not names:
        names = [name for name in changed if name != "data_dir"]

    def show(value: Any) -> str:
        return "unset" if value is None else as_text(value)

    flags = [f"--{name}={show(before.get(name))} (now {show(settings[name])})" for name in names]
    return ", ".join(flags) or f"other data: the contents of {sources(settings)} have changed"


def sources(settings: Record) -> str:
    """The files that a fingerprint covers."""
    files = [
        settings.get(name)
        for name in (
            "dataset",
            "noisy_labels",
            "init_from",
            "transition",
            "judge",
            "noise",
            "votes",
            "decisions",
        )
    ]
    return " or ".join(f for f in files if f and f not in ("symmetric", "pair", "instance"))
