"""The arrays in a model's safetensors files. Pickled weights are never read."""

import dataclasses
import functools
import pathlib
from typing import NamedTuple

import numpy as np
import safetensors

from robust_clip._src.errors import InputError
from robust_clip.models.pretrained.hub import Snapshot


class Unsupported(InputError):
    """A sound model, which these modules do not compute."""


def only_pickles(snapshot: Snapshot) -> InputError:
    return InputError(
        f"{snapshot.name} has no model.safetensors for some or all of its weights. Pickled "
        "weights, such as pytorch_model.bin, can run code and are not loaded. If you trust them, "
        "load the model in transformers or sentence-transformers, call save_pretrained(FOLDER), "
        "and name that folder."
    )


class _Place(NamedTuple):
    file: pathlib.Path
    key: str
    shape: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Tensors:
    """Arrays by their names in a classifier's file.

    Attributes:
      body: What such a file puts before the names below the head. One without a head omits it.
    """

    snapshot: Snapshot
    body: str

    def shape(self, name: str) -> tuple[int, ...] | None:
        """None if there is no such array. The first call downloads the weights."""
        place = self._find(name)
        return None if place is None else place.shape

    def read(self, name: str) -> np.ndarray | None:
        """In float32, or None if there is no such array."""
        if (place := self._find(name)) is None:
            return None
        with safetensors.safe_open(place.file, "numpy") as file:
            return file.get_tensor(place.key).astype(np.float32, copy=False)

    def misfit(self, problem: str) -> InputError:
        name = self.snapshot.name
        return InputError(f"The weights of {name} do not fit its config.json: {problem}.")

    def _find(self, name: str) -> _Place | None:
        return self._places.get(name) or self._places.get(name.removeprefix(f"{self.body}."))

    @functools.cached_property
    def _places(self) -> dict[str, _Place]:
        snapshot, found = self.snapshot, {}
        if snapshot.as_transformers:
            if (snapshot.folder / "adapter_config.json").exists():
                raise Unsupported(
                    f"{snapshot.name} has an adapter. Merge it into the weights, with PEFT's "
                    "merge_and_unload, and save those in another folder."
                )
            if snapshot.read("config.json").get("quantization_config"):
                raise Unsupported(f"{snapshot.name} is quantised. Name the original model.")
        if not (files := snapshot.weights()):
            raise only_pickles(snapshot)
        for path in files:
            try:
                with safetensors.safe_open(path, "numpy") as file:
                    for key in file.keys():  # noqa: SIM118 - it is no dictionary.
                        # The first BERT checkpoints have TensorFlow's names for a norm's weights.
                        name = key.replace(".gamma", ".weight").replace(".beta", ".bias")
                        found[name] = _Place(path, key, tuple(file.get_slice(key).get_shape()))
            except (OSError, safetensors.SafetensorError) as error:
                raise InputError(f"{path} is damaged ({error}). Fetch it again.") from error
        return found
