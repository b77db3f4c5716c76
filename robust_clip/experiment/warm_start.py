"""Starts a run from saved weights."""

import dataclasses
import hashlib
import io
import re
from collections.abc import Mapping

import flax.serialization
import jax
import numpy as np
import safetensors.numpy

from robust_clip._src.errors import InputError, listing
from robust_clip._src.notes import Caution, Note
from robust_clip.experiment.trained import Run
from robust_clip.experiment.user_code import Supplied
from robust_clip.models.model import COLLECTIONS, Weights
from robust_clip.runs import checkpoints, storage
from robust_clip.runs.formats import TrainData
from robust_clip.runs.run_directory import RunDirectory
from robust_clip.training.named_arrays import Arrays, flatten, unflatten


@dataclasses.dataclass(frozen=True)
class WarmStart:
    """Saved arrays by name; and if a run saved them, its description of the data."""

    arrays: Arrays
    data: TrainData | None = None

    @staticmethod
    def of(variables: Weights) -> "WarmStart":
        return WarmStart(_named(variables))

    @staticmethod
    def read(source: str) -> "WarmStart":
        held = source.value if isinstance(source, Supplied) else None
        if isinstance(held, Run):
            return WarmStart(flatten(held.variables), held._trained["data"])
        if isinstance(held, Mapping):
            return WarmStart.of(dict(held))
        if held is not None:
            raise InputError("init_from must be a path, a Run, or a mapping of Flax variables.")
        path = storage.as_folder(source)
        stored = RunDirectory(path).description() if path.is_dir() else None
        if (
            stored
            and stored["command"] == "train"
            and (saved := checkpoints.restore(path / "checkpoints"))
        ):
            arrays = {k: v for k, v in saved.arrays.items() if k.startswith(COLLECTIONS)}
            return WarmStart(arrays, stored["data"])
        if not path.is_file():
            raise InputError(
                f"--init_from={source}: it must be a train workdir that has a checkpoint, or a "
                ".npz, .msgpack or .safetensors file."
            )
        try:
            if path.suffix.lower() == ".npz":
                return WarmStart(_named(dict(np.load(io.BytesIO(path.read_bytes())))))
            if path.suffix.lower() == ".safetensors":
                return WarmStart(_named(_read_safetensors(path)))
            return WarmStart(_named(flax.serialization.msgpack_restore(path.read_bytes())))
        except Exception as error:  # A damaged file surfaces as many types.
            raise InputError(f"--init_from={source} cannot be read as weights: {error}") from error

    @property
    def checksum(self) -> bytes:
        return hashlib.sha256(
            b"".join(x.tobytes() for _, x in sorted(self.arrays.items()))
        ).digest()

    def check(self, shapes: Weights, on_pretrained: bool = False) -> list[Note]:
        """A warning of what the saved weights lack, such as a head for other classes."""
        sources = {name: self._source(name, leaf.shape) for name, leaf in flatten(shapes).items()}
        fresh = [name for name, source in sources.items() if source is None]
        # Two models' biases often agree by chance in name and shape, so matrices decide.
        telling = [name for name, array in self.arrays.items() if array.ndim > 1] or self.arrays
        if not set(telling) & set(sources.values()):
            raise InputError(
                f"--init_from is of another model: it has nothing of the right name and shape for "
                f"{listing(fresh, 4)}. It has {listing(self.arrays, 4)}."
            )
        unused = [name for name in self.arrays if name not in {*sources, *sources.values()}]
        problems = []
        if fresh:
            how = "as they would without it" if on_pretrained else "afresh"
            problems.append(
                f"--init_from has nothing that fits {listing(fresh)}; they start {how}."
            )
        if unused:
            problems.append(f"The model has no place for {listing(unused)} of --init_from.")
        return [Caution(" ".join(problems))] if problems else []

    def __call__(self, fresh: Weights) -> Weights:
        arrays = flatten(fresh)
        for name, leaf in arrays.items():
            if source := self._source(name, leaf.shape):
                arrays[name] = self.arrays[source].astype(leaf.dtype)
        return unflatten(fresh, arrays)

    def _source(self, name: str, shape: tuple[int, ...]) -> str | None:
        """The saved array for this one. Each of several networks may start from the same."""
        for source in (name, re.sub(r"^(\w+)\.\d+\.", r"\1.", name)):
            if source in self.arrays and self.arrays[source].shape == shape:
                return source
        return None


def _read_safetensors(path: storage.Folder) -> Arrays:
    # Only the reader of files knows bfloat16, and a bucket's object is not a file.
    if storage.is_remote(path):
        return safetensors.numpy.load(path.read_bytes())
    return safetensors.numpy.load_file(str(path))


def _named(tree: Weights) -> Arrays:
    """Takes variables or bare parameters, nested or with dots or slashes in their names."""
    arrays = {k.replace("/", "."): np.asarray(v) for k, v in flatten(jax.device_get(tree)).items()}
    if any(name.startswith("params.") for name in arrays):
        return arrays
    return {f"params.{name}": array for name, array in arrays.items()}
