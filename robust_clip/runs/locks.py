"""One writer at a time in a workdir: a file lock on a disk, and a lease in a bucket."""

import contextlib
import re
import threading
import time
import uuid
from collections.abc import Iterator

import filelock

from robust_clip._src.errors import InputError, RunError
from robust_clip.runs import storage

# A command holds the first while it writes. The second guards a sweep's list of runs, which its
# shards share.
LOCK, PLAN_LOCK = ".lock", ".plan.lock"
# A lease that has not been renewed for this long has lapsed.
LEASE_SECONDS = 60.0


class Busy(InputError):
    def __init__(self, folder: storage.Folder) -> None:
        super().__init__(f"Another command is writing to {folder}. Wait, or use another --workdir.")


class TakenOver(RunError):
    def __init__(self, folder: storage.Folder) -> None:
        super().__init__(f"Another command took over {folder} while it was out of reach.")


class Lease:
    """A bucket has no locks, so the holder keeps rewriting a file; one left still has lapsed.

    Attributes:
      lost: Set if it lapsed during an outage, and went to another command.
    """

    def __init__(self, path: storage.Folder, seconds: float) -> None:
        self._path, self._seconds = path, seconds
        self._token = uuid.uuid4().hex[:16].encode()
        self.lost = threading.Event()

    def check(self) -> None:
        """Must precede every write to the folder."""
        if self.lost.is_set():
            raise TakenOver(self._path.parent)

    @contextlib.contextmanager
    def held(self, wait: float) -> Iterator[None]:
        self._wait_until_free(wait)
        self._claim()
        time.sleep(self._seconds / 30)  # Of two commands that start together, the later write wins.
        if not self._is_ours():
            raise Busy(self._path.parent)
        released = threading.Event()
        renewer = threading.Thread(target=self._renew_until, args=(released,), daemon=True)
        renewer.start()
        try:
            yield
        finally:
            released.set()
            renewer.join()
            with contextlib.suppress(RunError), storage.writing(self._path):  # If left, it lapses.
                self.check()
                self._path.unlink(missing_ok=True)

    def _wait_until_free(self, wait: float) -> None:
        """Watching for change needs no agreement between the clocks of two machines."""
        seen, since, give_up = self._read(), time.monotonic(), time.monotonic() + wait
        while seen is not None and time.monotonic() - since < self._seconds:
            time.sleep(self._seconds / 30)
            latest = self._read()
            if latest != seen:
                if latest is not None and time.monotonic() > give_up:
                    raise Busy(self._path.parent)
                seen, since = latest, time.monotonic()

    def _renew_until(self, released: threading.Event) -> None:
        while not released.wait(self._seconds / 6):
            with contextlib.suppress(RunError), storage.writing(self._path):  # An outage may pass.
                if not self._is_ours():
                    self.lost.set()
                    return
                self._claim()

    def _claim(self) -> None:
        storage.write(self._path, self._token + uuid.uuid4().hex[:16].encode())

    def _is_ours(self) -> bool:
        return (self._read() or b"").startswith(self._token)

    def _read(self) -> bytes | None:
        self._path.fs.invalidate_cache()  # type: ignore[attr-defined]
        try:
            return self._path.read_bytes()
        except FileNotFoundError:
            return None


@contextlib.contextmanager
def locked(
    folder: storage.Folder, name: str = LOCK, wait: float = 0, lease_seconds: float = LEASE_SECONDS
) -> Iterator[Lease | None]:
    """Creates the folder and holds it against other commands. A killed holder releases it.

    Args:
      folder: The workdir.
      name: The lock's file.
      wait: For how many seconds to wait for another holder.
      lease_seconds: In a bucket, how soon a silent holder is taken for dead.

    Yields:
      In a bucket, the lease. A lock on a disk cannot be lost, so there it is None.
    """
    path = folder / name
    lease = Lease(path, lease_seconds) if storage.is_remote(folder) else None
    try:
        storage.make_folder(folder)
        with contextlib.suppress(FileNotFoundError):  # Taking a lock empties its file.
            if not re.fullmatch(b"([0-9a-f]{32})?", path.read_bytes()):
                raise InputError(f"{path} is not robust-clip's. Use another --workdir.")
        holding = lease.held(wait) if lease else filelock.FileLock(path, timeout=wait).acquire()
    except filelock.Timeout as error:
        raise Busy(folder) from error
    except OSError as error:
        raise InputError(f"Cannot use {folder} as a workdir: {error.strerror or error}.") from error
    with holding:
        if lease is None:
            storage.remove_abandoned(folder)
        yield lease
