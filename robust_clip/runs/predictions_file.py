"""Lets `predict` replace its own earlier file, and nothing that anyone has worked on since.

The file may lie in any folder, where a ledger would be litter. So its checksum is in the cache.
"""

import contextlib
import hashlib
import pathlib

from robust_clip._src.errors import InputError
from robust_clip.data.datasets.download import private_cache
from robust_clip.runs import storage
from robust_clip.runs.access import Access


def check(path: storage.Folder) -> None:
    """Refuses at once what cannot be predictions, such as the input itself."""
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(100)
        if not start or b"prediction" in start:
            return
    elif not path.is_dir():
        return
    raise InputError(f"--output={path} exists and does not hold predictions. Name another.")


def write(path: storage.Folder, content: bytes, access: Access) -> None:
    old = path.read_bytes() if path.exists() else b""
    if old not in (b"", content) and not _is_as_written(path, old):
        raise InputError(
            f"--output={path} exists, and does not hold predictions as this command left them. It "
            "may have been edited, so it is kept. Move it, or name another."
        )
    storage.write(path, content, access)
    with contextlib.suppress(OSError, RuntimeError):  # With no home, the file is just kept.
        _record(path).touch(0o600)
        _record(path).write_bytes(hashlib.sha256(content).digest())


def _is_as_written(path: storage.Folder, content: bytes) -> bool:
    try:
        return _record(path).read_bytes() == hashlib.sha256(content).digest()
    except (OSError, RuntimeError):
        return False


def _record(path: storage.Folder) -> pathlib.Path:
    name = str(path.resolve()).encode(errors="backslashreplace")
    return private_cache("predictions") / hashlib.sha256(name).hexdigest()
