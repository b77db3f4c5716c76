"""Finds a model's files, in a folder or on the Hugging Face hub, and fixes their revision."""

import dataclasses
import glob
import hashlib
import importlib.util
import json
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

from robust_clip._src.errors import InputError
from robust_clip.models.pretrained import downloads

INSTALL = 'pip install "robust_clip[pretrained]"'
DESCRIPTIONS = ("*.json", "*.txt", "*.model")
_INDEX = "model.safetensors.index.json"
# A folder's revision covers these and its weights. Stored models hold such revisions, so neither
# list can change.
_LOADED = (
    *("config.json", _INDEX, "adapter_config.json", "adapter_model.safetensors"),
    *("preprocessor_config.json", "processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "entity_vocab.json", "merges.txt", "bpe.codes", "dict.txt"),
    *("tokenizer.model", "spiece.model", "sentencepiece*.model", "spm*.model", "*.spm"),
    *("modules.json", "router_config.json", "config_sentence_transformers.json"),
    "sentence_*_config.json",
)
_LOOSELY_HASHED = (*DESCRIPTIONS, "model*.safetensors", "*/model.safetensors", "*.bin")


def installed() -> bool:
    return all(map(importlib.util.find_spec, ("huggingface_hub", "safetensors", "tokenizers")))


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """One revision of a model.

    Attributes:
      name: Its name on the hub, or the absolute path of a folder.
      revision: A commit on the hub, or a hash of the folder's files.
      folder: Where its descriptions are. From the hub, other files come with `fetch`.
      as_transformers: Whether its files are read as transformers reads them. If not, as some
        stored models were trained, tokenizer.json alone decides, every shard is loaded whatever
        the index says, rare options are ignored, and a folder's hash covers `_LOOSELY_HASHED`.
    """

    name: str
    revision: str
    folder: pathlib.Path
    as_transformers: bool = True

    def fetch(self, patterns: Sequence[str]) -> list[pathlib.Path]:
        """The files that match, which are downloaded if need be."""
        if not pathlib.Path(self.name).is_absolute():
            downloads.download(self.name, self.revision, patterns)
        return sorted(path for pattern in patterns for path in self.folder.glob(pattern))

    def weights(self) -> list[pathlib.Path]:
        """Its safetensors files, which are downloaded if need be. Empty if it has none."""
        if not self.as_transformers:
            return self.fetch(["model.safetensors"]) or self.fetch(["model-*.safetensors"])
        config = self.read("config.json")
        file = config.get("transformers_weights") if isinstance(config, dict) else None
        if not file and (single := self.fetch(["model.safetensors"])):
            return single
        if not file and not (self.folder / _INDEX).exists():
            return self._only_shards()
        file = str(file or _INDEX)
        if not file.endswith(".safetensors.index.json"):
            return self._named([file], "config.json") if file.endswith(".safetensors") else []
        self._named([file], "config.json")
        index = self.read(file)
        if not isinstance(index, dict) or not isinstance(index.get("weight_map"), dict):
            raise InputError(f"{file} of {self.name} has no weight_map.")
        return self._named(sorted(set(map(str, index["weight_map"].values()))), file)

    def _only_shards(self) -> list[pathlib.Path]:
        shards = self.fetch(["model-*.safetensors"])
        if len({path.stem.partition("-of-")[2] for path in shards}) > 1:
            raise InputError(
                f"{self.name} has the shards of several models, and no {_INDEX} to say which are "
                "its own. Fetch it again."
            )
        return shards

    def _named(self, names: Sequence[str], by: str) -> list[pathlib.Path]:
        found = self.fetch([glob.escape(name) for name in names if _is_below(name)])
        if absent := [name for name in names if self.folder / name not in found]:
            raise InputError(f"{self.name} lacks {absent[0]}, which its {by} names.")
        return found

    def require(self, files: Sequence[str]) -> None:
        """Refuses a cached copy that lacks one of these files, unless the hub lacks it too."""
        if pathlib.Path(self.name).is_absolute() or not self.as_transformers:
            return
        for file in files:
            if not (self.folder / file).is_file():
                downloads.check_absent(self.name, self.revision, file)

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
    as_transformers: bool = True
    _found: Snapshot | None = dataclasses.field(default=None, compare=False, repr=False)

    @staticmethod
    def of(snapshot: Snapshot) -> "Pinned":
        return Pinned(snapshot.name, snapshot.revision, snapshot.as_transformers, snapshot)

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "Pinned":
        return Pinned(stored["name"], stored["revision"], stored.get("as_transformers", False))

    @property
    def snapshot(self) -> Snapshot:
        if self._found is None:
            self._found = find_again(self.name, self.revision, self.as_transformers)
        return self._found

    def to_json(self) -> dict[str, str | int]:
        """Caches and judges are known by a hash of this, so an option that is off is left out."""
        stored: dict[str, str | int] = {"name": self.name, "revision": self.revision}
        return stored | ({"as_transformers": True} if self.as_transformers else {})


def find(name: str) -> Snapshot:
    """The folder of this name, or else the hub's newest revision."""
    if not installed():
        raise InputError(f"The model {name} needs an extra: {INSTALL}")
    if (folder := pathlib.Path(name).expanduser()).is_dir():
        return Snapshot(str(folder.absolute()), _checksum(folder.absolute()), folder.absolute())
    if folder.is_absolute() or folder.exists() or name.startswith("."):
        raise InputError(f"There is no folder {name}. Name the one that holds a config.json.")
    folder = downloads.download(name, None, DESCRIPTIONS)
    return Snapshot(name, folder.name, folder)


def find_again(name: str, revision: str, as_transformers: bool = True) -> Snapshot:
    """Exactly what `find` once gave."""
    if not installed():
        raise InputError(f"The model {name} needs an extra: {INSTALL}")
    if not (folder := pathlib.Path(name)).is_absolute():
        return Snapshot(
            name, revision, downloads.download(name, revision, DESCRIPTIONS), as_transformers
        )
    checksum = _checksum if as_transformers else _loose_checksum
    if not folder.is_dir() or checksum(folder) != revision:
        raise InputError(f"This run needs the model in {name}, which has gone or changed.")
    return Snapshot(name, revision, folder, as_transformers)


def _checksum(folder: pathlib.Path) -> str:
    """A hash of the names and contents of the files that a model is loaded from."""
    digest = hashlib.sha256()
    for path in sorted(_loaded_files(Snapshot(str(folder), "", folder))):
        digest.update(path.relative_to(folder).as_posix().encode() + b"\0" + _digest(path))
    return digest.hexdigest()


def _loaded_files(snapshot: Snapshot) -> set[pathlib.Path]:
    """sentence-transformers keeps each further module, such as the pooling, in a subfolder."""
    files = {*snapshot.fetch(_LOADED), *snapshot.weights()}
    try:
        modules = [module["path"] for module in snapshot.read("modules.json")]
        modules += snapshot.read("router_config.json").get("types", ())
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"The list of the modules of {snapshot.name} is damaged.") from error
    for folder in (snapshot.folder / name for name in modules if _is_below(name)):
        files |= _loaded_files(Snapshot(str(folder), "", folder)) if folder.is_dir() else set()
    return set(filter(pathlib.Path.is_file, files))


def _is_below(name: object) -> bool:
    """Whether a path that a model's file gives leads into the model's folder."""
    path = pathlib.Path(str(name))
    return isinstance(name, str) and bool(path.parts) and not (path.anchor or ".." in path.parts)


def _loose_checksum(folder: pathlib.Path) -> str:
    paths = sorted(path for pattern in _LOOSELY_HASHED for path in folder.glob(pattern))
    return hashlib.sha256(b"".join(map(_digest, paths))).hexdigest()


def _digest(path: pathlib.Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
