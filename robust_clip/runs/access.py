"""Keeps a file that derives from the user's data no more readable than that data."""

import contextlib
import dataclasses
import os
import pathlib
import stat
from collections.abc import Iterable
from typing import NamedTuple


class Barrier(NamedTuple):
    """A file that not everyone may read, or a folder that not everyone may enter.

    Attributes:
      group: The one that may, if any.
      folder: The folder, or None for a file.
    """

    group: int | None
    folder: pathlib.Path | None


@dataclasses.dataclass(frozen=True)
class Access:
    """Who may read some sources. `a | b` admits only those whom both do."""

    barriers: frozenset[Barrier] = frozenset()

    @staticmethod
    def of(sources: Iterable[str | os.PathLike[str]]) -> "Access":
        """That of these files or folders. Names that are not on a disk are passed over."""
        on_disk = (source for source in sources if "://" not in str(source))
        paths = {os.path.realpath(os.path.expanduser(source)) for source in on_disk}
        paths = set(filter(os.path.exists, paths))
        folders = {pathlib.Path(folder) for folder in set(map(os.path.dirname, paths))}
        above = {parent for folder in folders for parent in (folder, *folder.parents)}
        found = map(_barrier, (*map(pathlib.Path, paths), *above))
        return Access(frozenset(barrier for barrier in found if barrier))

    def __or__(self, other: "Access") -> "Access":
        return Access(self.barriers | other.barriers)

    def restrict(self, path: pathlib.Path) -> None:
        """Shuts out of a file, or a folder and all in it, whoever cannot read the sources."""
        # A private folder that holds the copy too guards it already.
        shared = path.resolve().parents
        groups = {barrier.group for barrier in self.barriers if barrier.folder not in shared}
        if not groups:
            return
        group = groups.pop() if len(groups) == 1 else None
        for one in (path, *path.rglob("*")) if path.is_dir() else (path,):
            kept = stat.S_IRWXU | (stat.S_IRWXG if _give_to(group, one) else 0)
            # Another user's file cannot be changed, and nor can one on a disk with no permissions.
            with contextlib.suppress(PermissionError):
                one.chmod(one.stat().st_mode & kept)


ANYONE = Access()


def _barrier(path: pathlib.Path) -> Barrier | None:
    status = path.stat()
    is_folder = stat.S_ISDIR(status.st_mode)
    by_group, by_others = (
        (stat.S_IXGRP, stat.S_IXOTH) if is_folder else (stat.S_IRGRP, stat.S_IROTH)
    )
    if status.st_mode & by_group and status.st_mode & by_others:
        return None
    return Barrier(
        status.st_gid if status.st_mode & by_group else None, path if is_folder else None
    )


def _give_to(group: int | None, path: pathlib.Path) -> bool:
    """Whether the file now belongs to this group."""
    if group is not None:
        with contextlib.suppress(OSError):
            os.chown(path, -1, group)
    return path.stat().st_gid == group
