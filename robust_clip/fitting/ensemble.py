"""The fitted model: a weighted sum of networks' logits, stored as JSON and npz."""

import dataclasses
import functools
import io
import zipfile
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from scipy import special

from robust_clip._errors import InputError
from robust_clip.audit import blend
from robust_clip.data.dataset import Split
from robust_clip.features.pieces import Piece, append
from robust_clip.features.preprocessing import Preprocessing
from robust_clip.features.scaling import Scaling
from robust_clip.fitting import candidates
from robust_clip.runs import checkpoints, storage
from robust_clip.training import devices, evaluation, step
from robust_clip.training.program import Numbers
from robust_clip.workflows.config import Config


@dataclasses.dataclass(frozen=True)
class Ensemble:
    """The networks of every fold of every candidate that has a weight.

    Attributes:
      config: The architecture that all members have.
      num_classes: How many classes there are.
      preprocessing: From raw features to the members' input.
      members: Each network's parameters, by name.
      weights: Each network's weight.
      offset: Added to the score, for two classes.
    """

    config: Config
    num_classes: int
    preprocessing: Preprocessing
    members: list[checkpoints.Arrays]
    weights: list[float]
    offset: float

    def logits(self, split: Split) -> np.ndarray:
        split, scaling = self.preprocessing.apply(split)
        inputs = split, scaling, self.preprocessing.pieces
        outputs = (member_outputs(self.config, self.num_classes, m, *inputs) for m in self.members)
        total = sum(
            w * out.astype(np.float64) for w, out in zip(self.weights, outputs, strict=True)
        )
        return blend.per_class(np.asarray(total) + self.offset)

    def probabilities(self, split: Split) -> np.ndarray:
        return special.softmax(self.logits(split), axis=1)

    def files(self) -> dict[str, str | bytes]:
        description = {
            "config": self.config.to_json(),
            "num_classes": self.num_classes,
            "preprocessing": self.preprocessing.to_json(),
            "weights": self.weights,
            "offset": self.offset,
        }
        return {"model.npz": pack(self.members), "model.json": storage.versioned(description)}

    @staticmethod
    def load(folder: storage.Folder) -> "Ensemble":
        stored = storage.read_json(folder / "model.json")
        if stored is None:
            raise InputError(f"{folder} has no model.json.")
        return Ensemble(
            Config(**stored["config"]),
            stored["num_classes"],
            Preprocessing.from_json(stored["preprocessing"]),
            unpack(folder / "model.npz"),
            stored["weights"],
            stored["offset"],
        )


def member_outputs(
    config: Config,
    num_classes: int,
    member: checkpoints.Arrays,
    split: Split,
    scaling: Scaling,
    pieces: list[Piece],
) -> np.ndarray:
    """One network's outputs. Its first layer's size tells whether it takes the pieces."""
    splits: Iterable[Split] = [split]
    shape = split.example_shape
    if pieces and len(member.get("hidden0.kernel", ())) > shape[0]:
        shape = (shape[0] + len(pieces),)
        scaling = Scaling.identity(shape[0])
        splits = (Split.whole(append(x, pieces), np.zeros(len(x))) for x in split.blocks())
    program = candidates.program_of(config, shape, num_classes)
    numbers = devices.replicate(Numbers.of(config, scaling))
    params = checkpoints.unflatten(_shapes(program, len(scaling.mean)), member)
    state = devices.replicate({"params": params, "batch_stats": {}})
    return np.concatenate(
        [evaluation.logits(config, program, numbers, state, scaling, part) for part in splits]
    )


@functools.cache
def _shapes(program: Any, channels: int) -> Any:
    numbers = Numbers.of(Config(), Scaling.identity(channels))
    return jax.eval_shape(functools.partial(step.initial_state, program), numbers)["params"]


def pack(members: list[checkpoints.Arrays]) -> bytes:
    """An npz whose arrays are named `MEMBER.path`."""
    named: dict[str, Any] = {f"{i}.{k}": v for i, m in enumerate(members) for k, v in m.items()}
    buffer = io.BytesIO()
    np.savez(buffer, **named)
    return buffer.getvalue()


def unpack(path: storage.Folder) -> list[checkpoints.Arrays]:
    members: dict[int, checkpoints.Arrays] = {}
    try:
        with np.load(io.BytesIO(path.read_bytes()), allow_pickle=False) as arrays:
            for key in arrays.files:
                index, name = key.split(".", 1)
                members.setdefault(int(index), {})[name] = arrays[key]
    except (OSError, EOFError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is missing or damaged ({type(error).__name__}).") from error
    return [members[index] for index in sorted(members)]
