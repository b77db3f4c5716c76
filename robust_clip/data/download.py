"""Fetches a file whole and verified, or not at all."""

import dataclasses
import hashlib
import http.client
import os
import pathlib
import urllib.request
import uuid

import tqdm

from robust_clip._errors import InputError


@dataclasses.dataclass(frozen=True)
class Remote:
    """A file to fetch. With no size and checksum, its reader must check what arrives."""

    url: str
    size: int | None = None
    sha256: str | None = None

    @property
    def name(self) -> str:
        return self.url.rsplit("/", 1)[1]


def cache_folder() -> pathlib.Path:
    """Where downloads and compiled programs go by default."""
    root = os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache"
    return pathlib.Path(root) / "robust_clip"


def download(files: list[Remote], folder: pathlib.Path) -> None:
    """Fetches each file into `folder`. If one fails, the message lists those still missing."""
    for index, remote in enumerate(files):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            _fetch(remote, folder / remote.name)
        except (OSError, http.client.HTTPException) as error:
            missing = "".join(f"\n  {file.url}" for file in files[index:])
            raise InputError(
                f"Could not download {remote.name} ({error}). Put these files in {folder}, or "
                f"name a folder that has them with --data_dir:{missing}"
            ) from error


def _fetch(remote: Remote, target: pathlib.Path) -> None:
    # A name of its own, because the jobs of a sweep may all download at once.
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    digest, size = hashlib.sha256(), 0
    try:
        with (
            urllib.request.urlopen(remote.url, timeout=30) as response,
            partial.open("wb") as file,
            tqdm.tqdm(
                desc=remote.name, total=remote.size, unit="B", unit_scale=True, disable=None
            ) as bar,
        ):
            expected = remote.size or int(response.headers.get("Content-Length", 0))
            while size <= (expected or 2**30) and (block := response.read(2**18)):
                digest.update(block)
                size += file.write(block)
                bar.update(len(block))
        if expected and size != expected:
            raise OSError(f"got {size:,} bytes, expected {expected:,}")
        if remote.sha256 and digest.hexdigest() != remote.sha256:
            raise OSError("its SHA-256 checksum is wrong")
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
