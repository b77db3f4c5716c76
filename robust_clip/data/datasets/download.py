"""Fetches a file whole and verified, or not at all."""

import dataclasses
import os
import pathlib
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from robust_clip._src.errors import InputError

if TYPE_CHECKING:
    import upath

_RETRIES = 2


@dataclasses.dataclass(frozen=True)
class Remote:
    """A file to fetch. With no checksum, its reader must check what arrives."""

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


def private_cache(name: str) -> pathlib.Path:
    """A folder in the cache that only its owner may enter, for what derives from their data."""
    folder = cache_folder() / name
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if folder.stat().st_mode & 0o077:
        folder.chmod(0o700)
    return folder


def is_url(location: object) -> bool:
    return "://" in str(location)


def local_folder(location: str | os.PathLike[str]) -> pathlib.Path:
    if is_url(location):
        raise InputError(f"--data_dir={location}: here it must be a folder on a disk.")
    return pathlib.Path(location).expanduser()


def download(files: Sequence[Remote], folder: pathlib.Path) -> None:
    """Fetches each file into `folder`. If one fails, the message lists those still missing."""
    for index, remote in enumerate(files):
        try:
            _fetch(remote, folder)
        except (OSError, ValueError) as error:
            missing = "".join(f"\n  {file.url}" for file in files[index:])
            raise InputError(
                f"Could not download {remote.name} ({str(error).split('. ')[0]}). Put these files "
                f"in {folder}, or name a folder that has them with --data_dir:{missing}"
            ) from error


def mirror(files: Sequence[Remote], url: str, name: str) -> None:
    """Brings a set's files into the cache from a bucket, and adds to the bucket those it lacks."""
    import upath  # noqa: PLC0415 - only buckets need it.

    folder = cache_folder() / name
    try:
        root = upath.UPath(url)
        for remote in files:
            local, places = folder / remote.name, (root / name / remote.name, root / remote.name)
            stored = next((place for place in places if place.exists()), None)
            if not local.exists():
                _fetch(remote, folder, stored) if stored else download([remote], folder)
            if not stored:
                root.fs.put_file(str(local), places[0].path)
    except InputError:
        raise
    except Exception as error:  # A bucket's failures are of many types.
        raise InputError(f"--data_dir={url} cannot be used: {error}") from error


def _fetch(remote: Remote, folder: pathlib.Path, stored: "upath.UPath | None" = None) -> None:
    import pooch  # noqa: PLC0415 - only a first run needs it.

    def from_bucket(url: str, target: str, *_: object) -> None:
        assert stored
        stored.fs.get_file(stored.path, target)

    pooch.get_logger().setLevel("WARNING")
    fetcher = pooch.create(
        folder,
        base_url="",
        registry={remote.name: remote.sha256},
        urls={remote.name: remote.url},
        retry_if_failed=_RETRIES,
    )
    from_web = pooch.HTTPDownloader(progressbar=sys.stderr.isatty())
    fetcher.fetch(remote.name, downloader=from_bucket if stored else from_web)
