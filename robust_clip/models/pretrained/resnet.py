"""Pretrained ResNets (He et al. 2016), as transformers stores them, in our own `ResNet` module."""

import dataclasses
import functools
import re
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from robust_clip.models.model import Model, Weights
from robust_clip.models.pretrained.hub import Snapshot
from robust_clip.models.pretrained.tensors import Tensors, Unsupported
from robust_clip.models.pretrained.transformer import HEAD
from robust_clip.models.resnet import ResNet

CLASSIFIER = "ResNetForImageClassification"
# The usual rates for fine-tuning one, a tenth or less of those that train it from scratch.
LEARNING_RATES = dict.fromkeys(("adamw", "adam", "amsgrad"), 1e-4)
LEARNING_RATES |= dict.fromkeys(("sgd", "heavy_ball", "muon"), 2e-3)
_LEAVES = {
    "kernel": "convolution.weight",
    "scale": "normalization.weight",
    "bias": "normalization.bias",
    "mean": "normalization.running_mean",
    "var": "normalization.running_var",
}
Path = tuple[str, ...]


def describes(snapshot: Snapshot) -> bool:
    config = snapshot.read("config.json")
    return isinstance(config, dict) and config.get("model_type") == "resnet"


@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainedResNet(Model):
    """A ResNet, with the files that it starts from."""

    module: ResNet
    snapshot: Snapshot

    @staticmethod
    def of(
        snapshot: Snapshot, classes: int, axis_name: str | None = None, native: bool = True
    ) -> "PretrainedResNet":
        config = snapshot.read("config.json")
        width, depths = config.get("embedding_size", 64), config.get("depths", [3, 4, 6, 3])
        bottleneck = config.get("layer_type", "bottleneck") == "bottleneck"
        usual = {
            "hidden_sizes": [width * 2**n * (4 if bottleneck else 1) for n in range(len(depths))],
            "hidden_act": "relu",
            "num_channels": 3,
            "downsample_in_first_stage": False,
            "downsample_in_bottleneck": False,
        }
        if odd := [name for name, value in usual.items() if config.get(name, value) != value]:
            raise Unsupported(
                f"{snapshot.name} is a variant that does not run in JAX: its {odd[0]} is "
                f"{config[odd[0]]}."
            )
        module = ResNet(classes, tuple(depths), bottleneck, width, axis_name, native, True, HEAD)
        return PretrainedResNet(
            module=module, snapshot=snapshot, batch_norm=True, examples_per_call=8
        )

    def check(self) -> None:
        """Downloads the weights, and refuses them unless they are what config.json describes."""
        for path, leaf in self._body.items():
            name, shape = _name_of(path), _as_stored(np.broadcast_to(0, leaf.shape)).shape
            if (found := self._tensors.shape(name)) != shape:
                problem = "is missing" if found is None else f"has the shape {found}"
                raise self._tensors.misfit(f"{name} {problem}")
        for stage, depth in enumerate(self.module.blocks):
            if self._tensors.shape(_name_of(("params", f"block{stage}_{depth}_a", "kernel"))):
                raise self._tensors.misfit(f"a stage has more than {depth} layers")

    def pretrained(self) -> Weights:
        """The parameters and statistics below the head."""
        self.check()
        arrays = {path: np.asarray(self._tensors.read(_name_of(path))) for path in self._body}
        return unflatten_dict(
            {path: x.transpose(2, 3, 1, 0) if x.ndim == 4 else x for path, x in arrays.items()}
        )

    def as_stored(self, weights: Weights) -> Mapping[str, np.ndarray]:
        """All the weights, under the names and in the layouts of transformers' classifier."""
        arrays = flatten_dict(jax.device_get(weights)).items()
        stored = {_name_of(path): np.ascontiguousarray(_as_stored(x)) for path, x in arrays}
        # PyTorch never reads these counts, but transformers warns if they are missing.
        norms = [name.removesuffix(".running_mean") for name in stored if "running_mean" in name]
        return stored | {f"{norm}.num_batches_tracked": np.zeros((), np.int64) for norm in norms}

    @functools.cached_property
    def _tensors(self) -> Tensors:
        return Tensors(self.snapshot, "resnet")

    @functools.cached_property
    def _body(self) -> dict[Path, jax.ShapeDtypeStruct]:
        x = jax.ShapeDtypeStruct((1, 32, 32, 3), jnp.float32)
        shapes = jax.eval_shape(self.module.clone(native=True).init, jax.random.key(0), x)
        return {path: leaf for path, leaf in flatten_dict(shapes).items() if path[1] != HEAD}


def _as_stored(x: np.ndarray) -> np.ndarray:
    """PyTorch puts a kernel's outputs first, and then its inputs."""
    return x.transpose(3, 2, 0, 1) if x.ndim == 4 else x.T


def _name_of(path: Path) -> str:
    _, module, leaf = path
    if module == HEAD:
        return "classifier.1.weight" if leaf == "kernel" else "classifier.1.bias"
    if block := re.match(r"block(\d+)_(\d+)_([a-z]+)", module):
        stage, index, part = block.groups()
        within = part if part == "shortcut" else f"layer.{'abc'.index(part)}"
        return f"resnet.encoder.stages.{stage}.layers.{index}.{within}.{_LEAVES[leaf]}"
    return f"resnet.embedder.embedder.{_LEAVES[leaf]}"
