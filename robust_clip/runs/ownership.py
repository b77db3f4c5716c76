"""Tells our files from the user's, so that no command replaces what it did not write.

A name proves nothing: anyone may have a report.html, or may have edited ours. So each folder
keeps a ledger of the checksums of what we wrote there.
"""

import hashlib
import re
from collections.abc import Collection, Iterable, Mapping

from robust_clip._src.errors import InputError, listing
from robust_clip.runs import storage
from robust_clip.runs.access import Access

LEDGER = ".robust_clip_files.json"
# Format version 1 kept no ledger, so its files are known by their contents.
_VERSION_1 = {
    "report.html": rb"<!DOCTYPE html>.*<footer>Written by robust_clip [\d.]+</footer>.{,20}",
    "report.md": rb"\|[^\n]*\(%\) \| Runs \|\n(\|[^\n]*\|\n)+",
    "report.csv": rb"[^\n]*_stderr,finished,failed,unfinished\r\n.*",
    "report.tex": rb"\\begin\{tabular\}\{l+\}\n\\hline\n[^\n]* & Runs \\\\\n.*\\end\{tabular\}\n",
    "suspects.csv": rb"row,given_label,suggested_label,score,flagged,([^\n]*,)?note\r\n.*",
    "model.json": rb'\{\n  "format_version": 1,\n  "config": .*',
    "model.npz": rb"PK\x03\x04.{26}0\.\w+\..*",
}


def check(folder: storage.Folder, names: Iterable[str]) -> None:
    """Refuses if any of these exists and is not exactly as we left it."""
    refuse(folder, changed(folder, names))


def changed(folder: storage.Folder, names: Iterable[str]) -> list[str]:
    ledger = _ledger(folder)
    return [name for name in names if not _may_replace(folder / name, ledger.get(name))]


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
    storage.write_json(folder / LEDGER, {"files": ledger | both}, access)
    settled = {LEDGER: storage.versioned({"files": ledger | new})}
    storage.write_together(folder, {**(unlisted or {}), **files, **settled}, access, marker)


def listed(folder: storage.Folder) -> list[str]:
    """The names of the files that we have written here, whatever has become of them."""
    return list(_ledger(folder))


def _may_replace(path: storage.Folder, checksums: list[str] | None) -> bool:
    if not path.is_file():
        return not path.exists()
    if checksums is not None:
        return _checksum(path.read_bytes()) in checksums
    pattern = _VERSION_1.get(path.name)
    return pattern is not None and bool(re.fullmatch(pattern, path.read_bytes(), re.S))


def _ledger(folder: storage.Folder) -> dict[str, list[str]]:
    return (storage.read_json(folder / LEDGER) or {}).get("files", {})


def _checksum(content: str | bytes) -> str:
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()
