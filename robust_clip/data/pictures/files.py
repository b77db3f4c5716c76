"""Image files that have not been opened: those below a folder, or those that a list names."""

import dataclasses
import pathlib
import re
from collections.abc import Sequence

from robust_clip._src.errors import listing
from robust_clip._src.notes import Note
from robust_clip.data.dataset import Ids
from robust_clip.data.names import is_hidden

EXTENSIONS = "png|jpe?g|jfif|bmp|gif|tiff?|webp|p[pgb]m|avif"
IMAGE_NAME = re.compile(rf".*\.({EXTENSIONS})", re.I | re.S)


@dataclasses.dataclass(frozen=True)
class Pictures:
    """Image files, not yet opened."""

    root: pathlib.Path
    files: Sequence[pathlib.Path]

    @property
    def shape(self) -> tuple[int]:
        return (len(self.files),)

    @property
    def ids(self) -> Ids:
        # A list may name a file by its whole path, outside its own folder.
        root = self.root
        paths = (p.relative_to(root) if p.is_relative_to(root) else p for p in self.files)
        return "file", [path.as_posix() for path in paths]


@dataclasses.dataclass(frozen=True)
class _Paths(Sequence[pathlib.Path]):
    root: pathlib.Path
    names: Sequence[str]

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, row: int) -> pathlib.Path:  # type: ignore[override]
        return self.root / self.names[row]


@dataclasses.dataclass(frozen=True)
class Listed(Pictures):
    """Files that a list names. They may be millions, so each is opened only when it is needed.

    Attributes:
      own_side: The side in pixels, if the set is published as squares of one size.
    """

    files: _Paths
    own_side: int | None = None

    @staticmethod
    def of(root: pathlib.Path, names: Sequence[str]) -> "Listed":
        return Listed(root, _Paths(root, names))

    @property
    def ids(self) -> Ids:
        return "file", self.files.names


def list_images(folder: pathlib.Path, notes: list[Note]) -> list[pathlib.Path]:
    """Every image below a folder, sorted. Other visible files are named in a note."""
    # Globbing each entry, and not the folder, follows a class folder that is a link.
    found = [
        p for top in folder.iterdir() for p in (top, *(top.rglob("*") if top.is_dir() else ()))
    ]
    visible = [p for p in sorted(found) if not any(map(is_hidden, p.relative_to(folder).parts))]
    files = [path for path in visible if not path.is_dir()]
    if others := [p.relative_to(folder) for p in files if not IMAGE_NAME.fullmatch(p.name)]:
        notes.append(f"Left out for not being images: {listing(others)}.")
    return [path for path in files if IMAGE_NAME.fullmatch(path.name)]
