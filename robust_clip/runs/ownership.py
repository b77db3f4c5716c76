"""Tells our files from the user's, so that no command replaces what it did not write.

A name proves nothing: anyone may have a report.html, or may have edited ours. So each folder
keeps a ledger of the checksums of what we wrote there.
"""

import hashlib
from collections.abc import Collection, Iterable, Mapping

from robust_clip._src.errors import InputError, listing
from robust_clip.runs import formats, migrations, storage
from robust_clip.runs.access import Access

LEDGER = ".robust_clip_files.json"


def check(folder: storage.Folder, names: Iterable[str]) -> None:
    """Refuses if any of these exists and is not exactly as we left it."""
    refuse(folder, changed(folder, names))


def changed(folder: storage.Folder, names: Iterable[str]) -> list[str]:
    ledger = _ledger(folder)
    return [name for name in names if not _may_replace(folder / name, ledger.get(name, []))]


def refuse(folder: storage.Folder, theirs: list[str]) -> None:
    if theirs:
        raise InputError(
            f"{folder} has {listing(theirs)}, which robust-clip did not write, or which has been "
            "edited since. This command would replace that, so move it or use another --workdir."
        )


def write(
    folder: storage.Folder,
    files: Mapping[str, str | bytes],
    access: Access,
    unlisted: Mapping[str, str | bytes] | None = None,
    marker: str | None = None,
    copied: Collection[str] = (),
) -> None:
    """Writes all of these files, or none if one would replace the user's.

    Args:
      folder: Receives them.
      files: Their contents, by name.
      access: Who may read what they derive from.
      unlisted: Files that are written with them, and that the ledger does not list.
      marker: As for `storage.write_together`.
      copied: Those of `files` that the user has edited, and of which `unlisted` has a copy.
    """
    check(folder, [name for name in files if name not in copied])
    ledger, new = _ledger(folder), {name: [_checksum(data)] for name, data in files.items()}
    # The old contents stay listed meanwhile, in case a kill comes between two files.
    old = {
        name: ledger[name] if name in copied else [_checksum((folder / name).read_bytes())]
        for name in files
        if (folder / name).exists()
    }
    both = {name: old.get(name, []) + new[name] for name in files}
    formats.write_json(folder / LEDGER, {"files": ledger | both}, access)
    settled = {LEDGER: formats.versioned({"files": ledger | new})}
    storage.write_together(folder, {**(unlisted or {}), **files, **settled}, access, marker)


def listed(folder: storage.Folder) -> list[str]:
    """The names of the files that we have written here, whatever has become of them."""
    return list(_ledger(folder))


def checksums(folder: storage.Folder, names: Iterable[str]) -> dict[str, str]:
    """Of those of these files that exist."""
    paths = (folder / name for name in names)
    return {path.name: _checksum(path.read_bytes()) for path in paths if path.is_file()}


def _may_replace(path: storage.Folder, ours: list[str]) -> bool:
    if not path.is_file():
        return not path.exists()
    return bool(ours) and _checksum(path.read_bytes()) in ours


def _ledger(folder: storage.Folder) -> dict[str, list[str]]:
    return migrations.ledger(folder / LEDGER)


def _checksum(content: str | bytes) -> str:
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()
