"""The fitted model: a weighted sum of its members' logits, stored as JSON and npz.

model.npz has each member's arrays, named as in `0.hidden0.kernel`. A first layer with more rows
than there are features also takes the preprocessing's `quartiles`. A linear model has `bias`, and
`kernel` or for sparse features `terms`. `trees` is LightGBM's text format, as bytes.
"""

import dataclasses
import io
import json
import zipfile
from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy import special
from scipy.sparse import csr_matrix

from robust_clip._src.errors import InputError
from robust_clip.audit import blend
from robust_clip.data.dataset import Split
from robust_clip.data.features.preprocessing import Preprocessing, Quartile, with_quartiles
from robust_clip.data.features.scaling import Scaling
from robust_clip.fit import candidates, learners
from robust_clip.models.model import Weights
from robust_clip.runs import formats, storage
from robust_clip.runs.run_directory import RunDirectory
from robust_clip.targets import Classes, Target
from robust_clip.training import classifier
from robust_clip.training.named_arrays import Arrays, unflatten


@dataclasses.dataclass(frozen=True)
class Ensemble:
    """The models of every fold of every candidate that has a weight.

    Attributes:
      architecture: The `model` and `hidden` that all the networks have.
      num_classes: How many classes there are.
      preprocessing: From raw features to the members' input.
      members: Each member's parameters, by name.
      weights: Each member's weight.
      offset: Added to the score, for two classes.
    """

    architecture: candidates.NetworkShape
    num_classes: int
    preprocessing: Preprocessing
    members: list[Arrays]
    weights: list[float]
    offset: float

    def logits(self, split: Split) -> np.ndarray:
        target = Classes(self.num_classes)
        dense, sparse = split.parts()
        inputs = *self.preprocessing.apply(dense), self.preprocessing.quartiles, sparse
        outputs = (
            member_outputs(self.architecture, target, member, *inputs) for member in self.members
        )
        total = sum(
            w * out.astype(np.float64) for w, out in zip(self.weights, outputs, strict=True)
        )
        return blend.centred(np.asarray(total) + self.offset)

    def probabilities(self, split: Split) -> np.ndarray:
        return special.softmax(self.logits(split), axis=1)

    def files(self) -> dict[str, str | bytes]:
        description = {
            "config": self.architecture,
            "num_classes": self.num_classes,
            "preprocessing": self.preprocessing.to_json(),
            "weights": self.weights,
            "offset": self.offset,
        }
        return {"model.npz": pack(self.members), "model.json": formats.versioned(description)}

    @staticmethod
    def _of(stored: dict[str, Any], members: list[Arrays]) -> "Ensemble":
        """From what model.json and model.npz hold."""
        return Ensemble(
            {"model": stored["config"]["model"], "hidden": stored["config"]["hidden"]},
            stored["num_classes"],
            Preprocessing.from_json(stored["preprocessing"]),
            members,
            stored["weights"],
            stored["offset"],
        )

    @staticmethod
    def from_files(files: dict[str, str | bytes]) -> "Ensemble":
        """Undoes `files`."""
        assert isinstance(files["model.npz"], bytes)
        return Ensemble._of(json.loads(files["model.json"]), _members(files["model.npz"]))

    @staticmethod
    def load(folder: storage.Folder) -> "Ensemble":
        stored = RunDirectory(folder).read("model.json")
        if stored is None:
            raise InputError(f"{folder} has no model.json.")
        model = Ensemble._of(stored, unpack(folder / "model.npz"))
        if len(model.members) != len(model.weights):
            raise InputError(f"{folder / 'model.npz'} is damaged, or is not that of model.json.")
        return model


def member_outputs(
    architecture: candidates.NetworkShape,
    target: Target,
    member: Arrays,
    split: Split,
    scaling: Scaling,
    quartiles: list[Quartile],
    sparse: csr_matrix | None,
) -> np.ndarray:
    """One member's outputs. The size of a network's first layer tells if it takes the quartiles."""
    if learners.is_learnt(member):
        return learners.outputs(member, learners.Matrices.of(split, scaling, sparse))
    model = candidates.network(architecture, target)
    splits: Iterable[Split] = [split]
    shape = split.example_shape
    if quartiles and len(member.get("hidden0.kernel", ())) > shape[0]:
        shape = (shape[0] + len(quartiles),)
        scaling = Scaling.identity(shape[0])
        splits = (
            Split.whole(with_quartiles(x, quartiles), np.zeros(len(x))) for x in split.blocks()
        )
    params = unflatten(classifier.shapes(model, shape)["params"], member)
    weights: Weights = {"params": params, "batch_stats": {}}
    trained = classifier.Classifier(model, weights, scaling, target=target)
    return np.concatenate([trained.outputs(part) for part in splits])


def pack(members: list[Arrays]) -> bytes:
    """An npz whose arrays are named `MEMBER.path`."""
    named = {
        f"{index}.{name}": array
        for index, member in enumerate(members)
        for name, array in member.items()
    }
    buffer = io.BytesIO()
    np.savez(buffer, **named)  # type: ignore[arg-type]  # No name is "allow_pickle".
    return buffer.getvalue()


def unpack(path: storage.Folder) -> list[Arrays]:
    try:
        return _members(path.read_bytes())
    except (OSError, EOFError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} is missing or damaged ({type(error).__name__}). Delete it, and fit again."
        ) from error


def _members(npz: bytes) -> list[Arrays]:
    members: dict[int, Arrays] = {}
    with np.load(io.BytesIO(npz), allow_pickle=False) as arrays:
        for key in arrays.files:
            index, name = key.split(".", 1)
            members.setdefault(int(index), {})[name] = arrays[key]
    return [members[index] for index in sorted(members)]
