"""The files of a workdir, as docs/formats.md describes them. They are read in today's format."""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Literal, overload

from robust_clip._src.errors import InputError, listing
from robust_clip._src.fields import as_text
from robust_clip._src.notes import Caution, log_notes
from robust_clip._src.version import __version__
from robust_clip.runs import checkpoints, formats, locks, migrations, ownership, storage
from robust_clip.runs.access import ANYONE, Access
from robust_clip.runs.formats import (
    FIT_FILES,
    PARTS,
    Description,
    FitDescription,
    Flags,
    Result,
    SweepDescription,
    TrainDescription,
    Value,
)

EVENTS = "events.out.tfevents.robust_clip"
CHECKPOINTS = "checkpoints"
# What each command writes. It starts only in a folder that has none of these.
_WRITES = {
    "train": ("result.json", "metrics.jsonl", "failure.json", CHECKPOINTS, EVENTS, PARTS),
    "sweep": ("result.json", "metrics.jsonl"),
    "fit": ("result.json", "metrics.jsonl", PARTS, *FIT_FILES),
}
# Data may move between machines; its fingerprint says whether it is the same.
LOCATIONS = (
    *("dataset", "test_data", "validation_data", "data_dir", "label", "clean_label"),
    *("noisy_labels", "init_from", "votes", "decisions", "checked"),
)
# The flags that may name a file whose contents a fingerprint covers.
_HASHED = (
    *("dataset", "test_data", "validation_data", "noisy_labels", "init_from", "transition"),
    *("judge", "noise", "votes", "decisions", "checked"),
)
_NOT_FILES = ("symmetric", "pair", "instance", "auto")
# Reading a config.json works these out, so they are never written.
_DERIVED = ("successors", "remarks", "warnings", "parts")
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class RunDirectory:
    """A workdir.

    Attributes:
      data_access: Who may read the data of the command that is writing to it.
      lease: That command's hold on it, if it is in a bucket. Once that is lost, writes are refused.
    """

    path: storage.Folder
    data_access: Access = dataclasses.field(default=ANYONE, compare=False)
    lease: locks.Lease | None = dataclasses.field(default=None, compare=False)

    def for_data(self, access: Access) -> "RunDirectory":
        return dataclasses.replace(self, data_access=access)

    def below(self, name: str) -> "RunDirectory":
        """A folder within, which is as private as this one and is under the same lease."""
        return RunDirectory(self.path / name, self.access, self.lease)

    @contextlib.contextmanager
    def locked(
        self, name: str = locks.LOCK, wait: float = 0, lease_seconds: float = locks.LEASE_SECONDS
    ) -> Iterator["RunDirectory"]:
        """Holds the folder, as `locks.locked` does. Write through the directory that it yields."""
        self._check_lease()
        with locks.locked(self.path, name, wait, lease_seconds) as lease:
            yield dataclasses.replace(self, lease=lease)

    @property
    def access(self) -> Access:
        """Who may read what derives from this run. config.json remembers that of its data."""
        return self.data_access | Access.of([self.path / "config.json"])

    # Reading

    def description(self) -> Description | None:
        """config.json, if there is one."""
        return migrations.description(self.path)

    def read(self, name: str) -> dict[str, Any] | None:
        """Another of its JSON files, if that exists."""
        return migrations.read(self.path / name)

    def result(self) -> Result | None:
        return self.read("result.json")

    def failure(self) -> str | None:
        failure = self.read("failure.json")
        return failure["reason"] if failure else None

    def history(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl: one for each epoch, run or candidate."""
        path = self.path / "metrics.jsonl"
        lines = path.read_bytes().split(b"\n") if path.exists() else []
        try:
            # What follows the last newline is empty, or a line cut short by a kill.
            return [json.loads(line) for line in lines[:-1]]
        except ValueError as error:
            raise InputError(f"{path} is damaged: {error}.") from error

    def checkpoint(self, num_classes: int) -> checkpoints.Checkpoint | None:
        """The newest sound checkpoint, to train on from."""
        saved = checkpoints.restore(self.path / CHECKPOINTS)
        if saved is None:
            return None
        return saved._replace(arrays=migrations.checkpoint(saved.arrays, num_classes))

    def damage(
        self, steps: int, tables: Iterable[str] = (), read_checkpoint: bool = False
    ) -> str | None:
        """What a `train` that finished after so many steps has lost, if anything."""
        if lost := [name for name in ("metrics.jsonl", *tables) if not (self.path / name).exists()]:
            return f"its {listing(lost)} is missing"
        try:
            history = self.history()
        except InputError:
            history = []
        if not history or history[-1].get("step") != steps:
            return "its metrics.jsonl is damaged"
        if not checkpoints.is_sound(self.path / CHECKPOINTS / str(steps), read_checkpoint):
            return "its last checkpoint is missing or damaged"
        return None

    # Whose folder it is

    @overload
    def existing(self, command: Literal["train"]) -> TrainDescription | None: ...
    @overload
    def existing(self, command: Literal["sweep"]) -> SweepDescription | None: ...
    @overload
    def existing(self, command: Literal["fit"]) -> FitDescription | None: ...
    def existing(self, command: str) -> Description | None:
        """The stored description, if the folder is this command's; None if it is free."""
        stored = self.description()
        if stored is None:
            ownership.refuse(self.path, [n for n in _WRITES[command] if (self.path / n).exists()])
        elif stored["command"] != command:
            raise InputError(
                f"{self.path} was written by `{stored['command']}`, not `{command}`. Use another "
                "--workdir."
            )
        return stored

    def claim(self, description: TrainDescription | FitDescription) -> None:
        """Starts a run here, or checks that the one here has the same settings and data."""
        stored = self.existing(description["command"])
        if stored is None:
            self.describe(description)
        else:
            self.check_same(description["config"], description["data"]["fingerprint"])
            log_notes([*stored["remarks"], *map(Caution, stored["warnings"])])
        self.restrict(description["command"])

    def check_same(self, config: Flags, fingerprint: str) -> None:
        """Refuses, by name, settings or data other than those of the run or fit that is here."""
        stored = self.description()
        if stored is None or stored["command"] == "sweep":
            return
        before = stored["config"]
        as_today = before | stored["successors"] if stored["command"] == "train" else before
        changed = [name for name in config | before if as_today.get(name) != config.get(name)]
        named = [name for name in changed if name not in LOCATIONS]
        if not named and stored["data"]["fingerprint"] == fingerprint:
            return
        # If only the data differs, a file that has another name is the likeliest cause.
        named = named or [name for name in changed if name != "data_dir"]
        flags = [f"--{n}={_shown(before.get(n))} (now {_shown(config.get(n))})" for n in named]
        reason = ", ".join(flags) or f"other data: the contents of {sources(config)} have changed"
        raise InputError(
            f"{self.path} holds a run with {reason}. Repeat its command to resume it, or use "
            "another --workdir."
        )

    def check_code(self, code: Mapping[str, str | None]) -> None:
        """Warns if the user's own code is not what the run here began with."""
        stored = self.description()
        if stored is None or stored["command"] != "train":
            return
        for flag, checksum in stored["code"].items():
            if checksum and code.get(flag) not in (checksum, None):
                _log.warning(
                    "Warning: the code of --%s has changed since %s began. Its results so far are "
                    "those of the old code; use another --workdir to start again.",
                    *(flag, self.path),
                )

    def restrict(self, command: str) -> None:
        """Makes what is here already as private as the data now is."""
        if storage.is_remote(self.path):
            return
        ours = ("config.json", locks.LOCK, locks.PLAN_LOCK, ownership.LEDGER, *_WRITES[command])
        for name in (*ours, *ownership.listed(self.path)):
            if (self.path / name).exists():
                self.data_access.restrict(self.path / name)

    # Writing

    def write(self, name: str, content: str | bytes) -> None:
        self._check_lease()
        storage.write(self.path / name, content, self.access)

    def write_owned(
        self,
        files: Mapping[str, str | bytes],
        unlisted: Mapping[str, str | bytes] | None = None,
        marker: str | None = None,
        copied: Collection[str] = (),
    ) -> None:
        """Writes files that a user may have or edit too, as `ownership.write` does."""
        self._check_lease()
        ownership.write(self.path, files, self.access, unlisted, marker, copied)

    def describe(self, description: Mapping[str, object]) -> None:
        self.write("config.json", as_config(description))

    def go_on(self, stored: TrainDescription, step: int) -> None:
        """Records, before this step is taken, that the run's `successors` take over."""
        self.describe(migrations.succeeded(stored, step))
        if now := self.description():
            log_notes(map(Caution, now["warnings"]))

    def write_history(self, history: Iterable[Mapping[str, object]]) -> None:
        self.write("metrics.jsonl", as_history(history))

    def append(self, line: Mapping[str, object]) -> None:
        """Adds to metrics.jsonl, which must be on a disk."""
        path = self.path / "metrics.jsonl"
        with storage.writing(path), path.open("a", encoding="utf-8") as file:
            file.write(formats.to_json(line))

    def save(self, checkpoint: checkpoints.Checkpoint) -> None:
        self._check_lease()
        checkpoints.save(self.path / CHECKPOINTS, checkpoint, self.access)

    def fail(self, reason: str) -> None:
        self.write("failure.json", formats.versioned({"reason": reason}))

    def clear_failure(self) -> None:
        if self.failure() is not None:  # Reading it refuses a file that is not ours.
            (self.path / "failure.json").unlink()

    def finish(self, result: Result) -> None:
        self.result()  # Reading it refuses a file that is not ours.
        self.write("result.json", formats.versioned(result))

    def _check_lease(self) -> None:
        if self.lease:
            self.lease.check()


def as_config(description: Mapping[str, object]) -> str:
    """The text of config.json."""
    kept = {key: value for key, value in description.items() if key not in _DERIVED}
    return formats.versioned({"robust_clip_version": __version__, **kept})


def as_history(history: Iterable[Mapping[str, object]]) -> str:
    """The text of metrics.jsonl."""
    return "".join(map(formats.to_json, history))


def identity(config: Flags, fingerprint: str) -> str:
    """Equal for two runs exactly when they are the same run."""
    applying = {k: v for k, v in config.items() if k not in LOCATIONS and v is not None}
    # A user's method may be given 1 in one command and 1.0 in the next.
    applying |= {name: float(value) for name, value in applying.items() if type(value) is int}
    return json.dumps([applying, fingerprint], sort_keys=True)


def sources(config: Flags) -> str:
    """The files that a fingerprint covers, for a message."""
    named = [str(config[flag]) for flag in _HASHED if config.get(flag)]
    return " or ".join(name for name in named if name not in _NOT_FILES)


def _shown(value: Value) -> str:
    return "unset" if value is None else as_text(value)
