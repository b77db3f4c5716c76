"""Finds a model's files, in a folder or on the Hugging Face hub, and fixes their revision."""

# The libraries are an extra.
# ruff: noqa: PLC0415

import dataclasses
import hashlib
import importlib.util
import json
import pathlib
from collections.abc import Sequence
from typing import Any

from robust_clip._src.errors import InputError

INSTALL = 'pip install "robust_clip[pretrained]"'
DESCRIPTIONS = ("*.json", "*.txt", "*.model")
# A folder's revision covers these. Stored models hold such revisions, so the list cannot change.
_HASHED = (*DESCRIPTIONS, "model*.safetensors", "*/model.safetensors", "*.bin")


def installed() -> bool:
    return all(map(importlib.util.find_spec, ("huggingface_hub", "safetensors", "tokenizers")))


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """One revision of a model.

    Attributes:
      name: Its name on the hub, or the absolute path of a folder.
      revision: A commit on the hub, or a hash of the folder's files.
      folder: Where its descriptions are. From the hub, other files come with `fetch`.
    """

    name: str
    revision: str
    folder: pathlib.Path

    def fetch(self, patterns: Sequence[str]) -> list[pathlib.Path]:
        """The files that match, which are downloaded if need be."""
        if not pathlib.Path(self.name).is_absolute():
            _download(self.name, self.revision, patterns)
        return sorted(path for pattern in patterns for path in self.folder.glob(pattern))

    def read(self, file: str) -> Any:
        """The contents of one of its JSON files; an empty dictionary if it has no such file."""
        try:
            return json.loads((self.folder / file).read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            raise InputError(f"{file} of {self.name} cannot be read: {error}.") from error


@dataclasses.dataclass
class Pinned:
    """The name and revision that are stored with a model. Its files are found when first needed.

    Checking a folder means reading all its weights, so each of these objects does that only once.
    """

    name: str
    revision: str
    _found: Snapshot | None = dataclasses.field(default=None, compare=False, repr=False)

    @staticmethod
    def of(snapshot: Snapshot) -> "Pinned":
        return Pinned(snapshot.name, snapshot.revision, snapshot)

    @property
    def snapshot(self) -> Snapshot:
        if self._found is None:
            self._found = find_again(self.name, self.revision)
        return self._found

    def to_json(self) -> dict[str, str]:
        return {"name": self.name, "revision": self.revision}


def find(name: str) -> Snapshot:
    """The folder of this name, or else the hub's newest revision."""
    if not installed():
        raise InputError(f"The model {name} needs an extra: {INSTALL}")
    if (folder := pathlib.Path(name).expanduser()).is_dir():
        return Snapshot(str(folder.absolute()), _checksum(folder), folder.absolute())
    if folder.is_absolute() or folder.exists() or name.startswith("."):
        raise InputError(f"There is no folder {name}. Name the one that holds a config.json.")
    folder = _download(name, None, DESCRIPTIONS)
    return Snapshot(name, folder.name, folder)


def find_again(name: str, revision: str) -> Snapshot:
    """Exactly what `find` once gave."""
    if not installed():
        raise InputError(f"The model {name} needs an extra: {INSTALL}")
    if not (folder := pathlib.Path(name)).is_absolute():
        return Snapshot(name, revision, _download(name, revision, DESCRIPTIONS))
    if not folder.is_dir() or _checksum(folder) != revision:
        raise InputError(f"This run needs the model in {name}, which has gone or changed.")
    return Snapshot(name, revision, folder)


def _checksum(folder: pathlib.Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(path for pattern in _HASHED for path in folder.glob(pattern)):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _download(name: str, revision: str | None, patterns: Sequence[str]) -> pathlib.Path:
    import huggingface_hub
    from huggingface_hub import errors
    from huggingface_hub.utils import disable_progress_bars

    try:
        with disable_progress_bars():
            folder = huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=list(patterns)
            )
    except errors.GatedRepoError as error:
        raise InputError(
            f"The model {name} is gated. Accept its terms on its Hugging Face page, then log in "
            "with `hf auth login` or set HF_TOKEN."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"There is no folder {name}, and Hugging Face has no such model. Check the spelling, "
            "which is OWNER/MODEL. For a private model, log in with `hf auth login`."
        ) from error
    except Exception as error:  # The network fails in many ways.
        reason = str(error.__cause__ or error).strip().split("\n")[0][:200]
        raise InputError(
            f"Could not download the model {name} ({reason}). Check the name and the network. To "
            "work offline, name a folder that holds the model, or copy ~/.cache/huggingface from "
            "a machine that has it."
        ) from error
    return pathlib.Path(folder)
