"""Folders on a disk or in a bucket: whole-file writes, versioned JSON, and one writer at a time."""

import contextlib
import functools
import json
import math
import os
import pathlib
import re
import shutil
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import filelock

from robust_clip._src.errors import InputError, RunError
from robust_clip.runs import staging
from robust_clip.runs.access import ANYONE, Access

FORMAT_VERSION = 4
LEASE_SECONDS = 60.0

# A pathlib.Path, or for a URL a upath.UPath, which has the same methods.
Folder = pathlib.Path
# The buckets' folders whose lease lapsed, and went to another command, while this one held it.
_taken_over: set[str] = set()


def as_folder(location: str | os.PathLike[str]) -> Folder:
    if "://" not in str(location):
        return pathlib.Path(location).expanduser().absolute()
    import upath  # noqa: PLC0415 - only buckets need it.

    try:
        folder: Any = upath.UPath(str(location))
        folder.fs.invalidate_cache()
    except (ImportError, ValueError) as error:
        raise InputError(f"Cannot open {location}: {error}") from error
    return folder


def is_remote(path: Folder) -> bool:
    return "://" in str(path)


@contextlib.contextmanager
def writing(path: Folder) -> Iterator[None]:
    """Reports a full disk, or any other failure to write, as one message."""
    if taken := [folder for folder in _taken_over if str(path).startswith(folder)]:
        raise RunError(f"Another command took over {taken[0]} while it was out of reach.")
    try:
        yield
    except Exception as error:
        # A bucket's failures are of many types, and few of them are OSErrors.
        if isinstance(error, RunError) or not (is_remote(path) or isinstance(error, OSError)):
            raise
        reason = getattr(error, "strerror", None) or error
        if is_remote(path) and isinstance(error, FileNotFoundError):
            reason = "there is no such bucket"
        raise RunError(
            f"Could not write {path}: {reason}. What was saved before is intact; fix the cause "
            "and run the same command again."
        ) from error


def make_folder(folder: Folder) -> None:
    """A bucket has no folders, and asking it for one would try to create the bucket itself."""
    if not is_remote(folder):
        folder.mkdir(parents=True, exist_ok=True)


def remove_folder(folder: Folder) -> None:
    """Deletes a folder and all that it holds. The caller must know that it is ours."""
    if is_remote(folder):
        folder.fs.rm(folder.path, recursive=True)  # type: ignore[attr-defined]
    else:
        shutil.rmtree(folder)


def write(
    path: Folder, content: str | bytes, access: Access = ANYONE, mode: int | None = None
) -> None:
    """Replaces a file at once, so that a kill or a full disk leaves the old one whole.

    On a disk, it has the permissions `mode`, or the usual ones, within what `access` allows.
    """
    write_together(path.parent, {path.name: content}, access, mode=mode)


def write_together(
    folder: Folder,
    files: Mapping[str, str | bytes],
    access: Access = ANYONE,
    marker: str | None = None,
    mode: int | None = None,
) -> None:
    """Writes every file in full before any takes its name, so a failed write changes nothing.

    `marker` is the file whose presence says that the others belong together. It is taken away while
    they get their names, and comes last.
    """
    names = sorted(files, key=lambda name: name == marker)
    # An object appears only when its upload is complete, so most need no other name first.
    directly = is_remote(folder) and not (marker and (folder / marker).exists())
    with writing(folder / names[0]), _staging(folder, directly) as staged:
        for name in names:
            content = files[name]
            data = content.encode() if isinstance(content, str) else content
            with writing(folder / name):
                if is_remote(folder):
                    (staged / name).write_bytes(data)
                else:
                    # Whoever made the old file private would not want the new one public.
                    _write_to_disk(staged / name, data, access | Access.of([folder / name]), mode)
        if directly:
            return
        if marker:
            (folder / marker).unlink(missing_ok=True)
        for name in names:
            if is_remote(folder):
                folder.fs.copy(str(staged / name), str(folder / name))  # type: ignore[attr-defined]
            else:
                (staged / name).replace(folder / name)


@contextlib.contextmanager
def _staging(folder: Folder, directly: bool) -> Iterator[Folder]:
    if directly:
        yield folder
    elif is_remote(folder):
        yield folder / ".partial"  # Only the holder of the lease writes there.
        remove_folder(folder / ".partial")
    else:
        make_folder(folder)
        with staging.inside(folder) as staged:
            yield staged


def _write_to_disk(path: pathlib.Path, data: bytes, access: Access, mode: int | None) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    if mode is not None:
        path.chmod(mode)
    access.restrict(path)


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, in which an undefined number is null."""

    def plain(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: plain(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [plain(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(plain(value), indent=indent) + "\n"


def versioned(content: dict[str, Any]) -> str:
    return to_json({"format_version": FORMAT_VERSION, **content}, indent=2)


def write_json(path: Folder, content: dict[str, Any], access: Access = ANYONE) -> None:
    write(path, versioned(content), access)


class Stored(dict[str, Any]):
    """An object in one of our JSON files. A key that it lacks is damage to that file."""

    source = "A stored file"

    def __missing__(self, key: str) -> NoReturn:
        raise InputError(f"{self.source} is damaged: it has no {key!r}.")

    def __or__(self, other: Any) -> Any:
        return _stored(self.source, dict(self) | other)


def _stored(source: str, content: dict[str, Any]) -> Stored:
    stored = Stored(content)
    stored.source = source
    return stored


def read_json(path: Folder) -> dict[str, Any] | None:
    """One of our JSON files, or None if it does not exist."""
    try:
        content = json.loads(path.read_bytes(), object_hook=functools.partial(_stored, str(path)))
        version = int(content["format_version"])
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, or was not written by robust-clip.") from error
    check_version(path, version)
    return content


def check_version(source: object, version: int) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{source} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade robust_clip."
        )


@contextlib.contextmanager
def locked(folder: Folder, name: str = ".lock", wait: float = 0) -> Iterator[None]:
    """Creates the folder and holds it against other commands. A killed holder releases it."""
    try:
        make_folder(folder)
        with contextlib.suppress(FileNotFoundError):  # Taking a lock empties its file.
            if not re.fullmatch(b"([0-9a-f]{32})?", (folder / name).read_bytes()):
                raise InputError(f"{folder / name} is not robust-clip's. Use another --workdir.")
        lock = (
            _lease(folder / name, wait)
            if is_remote(folder)
            else filelock.FileLock(folder / name, timeout=wait).acquire()
        )
    except filelock.Timeout as error:
        raise _busy(folder) from error
    except OSError as error:
        raise InputError(f"Cannot use {folder} as a workdir: {error.strerror or error}.") from error
    with lock:
        if not is_remote(folder):
            staging.remove_abandoned(folder)
        yield


@contextlib.contextmanager
def _lease(path: Folder, wait: float) -> Iterator[None]:
    """A bucket has no locks, so the holder keeps rewriting a file; one left still is stale."""

    def holder() -> bytes | None:
        path.fs.invalidate_cache()  # type: ignore[attr-defined]
        try:
            return path.read_bytes()
        except FileNotFoundError:
            return None

    # Watching for change needs no agreement between the clocks of two machines.
    seen, since, give_up = holder(), time.monotonic(), time.monotonic() + wait
    while seen is not None and time.monotonic() - since < LEASE_SECONDS:
        time.sleep(LEASE_SECONDS / 30)
        if (latest := holder()) not in (seen, None) and time.monotonic() > give_up:
            raise _busy(path.parent)
        seen, since = latest, since if latest == seen else time.monotonic()
    ours = uuid.uuid4().hex[:16].encode()

    def claim() -> None:
        write(path, ours + uuid.uuid4().hex[:16].encode())

    claim()
    time.sleep(LEASE_SECONDS / 30)  # Of two commands that start together, the later write wins.
    if not (holder() or b"").startswith(ours):
        raise _busy(path.parent)

    released, folder = threading.Event(), f"{path.parent}/"

    def renew() -> None:
        while not released.wait(LEASE_SECONDS / 6):
            with contextlib.suppress(RunError), writing(path):  # An outage may pass.
                if not (holder() or b"").startswith(ours):
                    _taken_over.add(folder)
                claim()

    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        with contextlib.suppress(RunError), writing(path):  # Left behind, it lapses.
            path.unlink(missing_ok=True)
        _taken_over.discard(folder)


def explain(error: Exception) -> str | None:
    """A plain message, if the error is a bucket's."""
    if type(error).__module__.partition(".")[0] in ("gcsfs", "aiohttp", "google"):
        return f"Error: the bucket cannot be used: {error}. Run the same command again to resume."
    return None


def _busy(folder: Folder) -> InputError:
    return InputError(f"Another command is writing to {folder}. Wait, or use another --workdir.")
