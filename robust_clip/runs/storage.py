"""Folders on a disk or in a bucket, and writes that leave a file either old or new, never half."""

import contextlib
import os
import pathlib
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from typing import cast

import filelock

from robust_clip._src.errors import InputError, RunError
from robust_clip.runs.access import ANYONE, Access

# A pathlib.Path, or for a URL a upath.UPath, which has the same methods.
Folder = pathlib.Path
# The name of a folder in which files are being made, and that of its maker's lock within.
_PARTIAL, _HELD = re.compile(r"\.[0-9a-f]{32}\.partial"), ".held"


def as_folder(location: str | os.PathLike[str]) -> Folder:
    if "://" not in str(location):
        return pathlib.Path(location).expanduser().absolute()
    import upath  # noqa: PLC0415 - only buckets need it.

    try:
        folder = upath.UPath(str(location))
        folder.fs.invalidate_cache()
    except (ImportError, ValueError) as error:
        raise InputError(f"Cannot open {location}: {error}") from error
    return cast(Folder, folder)


def is_remote(path: Folder) -> bool:
    return "://" in str(path)


@contextlib.contextmanager
def writing(path: Folder) -> Iterator[None]:
    """Reports a full disk, or any other failure to write, as one message."""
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
        with staged_in(folder) as staged:
            yield staged


@contextlib.contextmanager
def staged_in(folder: pathlib.Path) -> Iterator[pathlib.Path]:
    """A private, empty folder on the same disk. It goes afterwards, with all that is left in it."""
    remove_abandoned(folder)
    partial = folder / f".{uuid.uuid4().hex}.partial"
    partial.mkdir(0o700)
    try:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(NotImplementedError):  # Some network disks have no locks.
                stack.enter_context(filelock.FileLock(partial / _HELD))
            (partial / "files").mkdir()
            yield partial / "files"
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_abandoned(folder: pathlib.Path) -> None:
    """Deletes what killed commands left. One that is still writing holds its lock."""
    for partial in folder.glob(".*.partial"):
        if not _PARTIAL.fullmatch(partial.name):
            continue
        with contextlib.suppress(OSError, NotImplementedError):  # A held lock is a TimeoutError.
            if partial.is_file():  # A lone file has no lock to hold.
                partial.unlink()
            elif (partial / "files").exists():  # Before that, its maker may have no lock yet.
                with filelock.FileLock(partial / _HELD, timeout=0):
                    pass
                shutil.rmtree(partial)


def _write_to_disk(path: pathlib.Path, data: bytes, access: Access, mode: int | None) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    if mode is not None:
        path.chmod(mode)
    access.restrict(path)


def explain(error: Exception) -> str | None:
    """A plain message, if the error is a bucket's."""
    if type(error).__module__.partition(".")[0] in ("gcsfs", "aiohttp", "google"):
        return f"Error: the bucket cannot be used: {error}. Run the same command again to resume."
    return None
