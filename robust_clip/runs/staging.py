"""Hidden folders in which files are made whole before they take their names."""

import contextlib
import pathlib
import re
import shutil
import uuid
from collections.abc import Iterator

import filelock

_NAME, _LOCK = re.compile(r"\.[0-9a-f]{32}\.partial"), ".held"


@contextlib.contextmanager
def inside(folder: pathlib.Path) -> Iterator[pathlib.Path]:
    """A private, empty folder on the same disk. It goes afterwards, with all that is left in it."""
    remove_abandoned(folder)
    partial = folder / f".{uuid.uuid4().hex}.partial"
    partial.mkdir(0o700)
    try:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(NotImplementedError):  # Some network disks have no locks.
                stack.enter_context(filelock.FileLock(partial / _LOCK))
            (partial / "files").mkdir()
            yield partial / "files"
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_abandoned(folder: pathlib.Path) -> None:
    """Deletes what killed commands left. One that is still writing holds its lock."""
    for partial in folder.glob(".*.partial"):
        if not _NAME.fullmatch(partial.name):
            continue
        with contextlib.suppress(OSError, NotImplementedError):  # A held lock is a TimeoutError.
            if partial.is_file():  # Up to format version 3, each was one file.
                partial.unlink()
            elif (partial / "files").exists():  # Before that, its maker may have no lock yet.
                with filelock.FileLock(partial / _LOCK, timeout=0):
                    pass
                shutil.rmtree(partial)
