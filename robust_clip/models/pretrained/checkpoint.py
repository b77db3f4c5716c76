"""A pretrained model's architecture and weights. Only JSON and safetensors are ever read."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, TypeVar

import flax.traverse_util
import jax
import jax.numpy as jnp
import numpy as np

from robust_clip._src.errors import InputError, listing
from robust_clip.models.pretrained import bert, dinov2, distilbert, roberta, vit
from robust_clip.models.pretrained.embeddings import Patches, Tokens
from robust_clip.models.pretrained.hub import Snapshot
from robust_clip.models.pretrained.tensors import Tensors, Unsupported
from robust_clip.models.pretrained.transformer import Config, Family, Head, Transformer

# By the `model_type` of a config.json.
FAMILIES = {
    "bert": bert.BERT,
    "distilbert": distilbert.DISTILBERT,
    "roberta": roberta.ROBERTA,
    "xlm-roberta": roberta.XLM_ROBERTA,
    "vit": vit.VIT,
    "dinov2": dinov2.DINOV2,
}
# Flax parameters, nested by module.
Params = dict[str, Any]
_Embeddings = TypeVar("_Embeddings", Tokens, Patches)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A model of one of the `FAMILIES`. Making one checks its config.json, and reads no weight."""

    snapshot: Snapshot

    def __post_init__(self) -> None:
        self.network(classes=2)

    @functools.cached_property
    def config(self) -> Config:
        config = self.snapshot.read("config.json")
        if not config or not isinstance(config, dict):
            raise Unsupported(f"{self.snapshot.name} has no config.json to say what model it is.")
        return config

    @functools.cached_property
    def family(self) -> Family:
        name, kind = self.snapshot.name, self.config.get("model_type")
        if str(kind) not in FAMILIES:
            what = f"the architecture {kind}" if kind else "no model_type in its config.json"
            raise Unsupported(
                f"{name} has {what}. Those that run in JAX are {listing(FAMILIES)}, and for "
                "fine-tuning also resnet."
            )
        if "AutoModel" in self.config.get("auto_map", ()):
            raise Unsupported(f"{name} is computed by code of its own, which is never run.")
        gated = kind == "dinov2" and self.config.get("use_swiglu_ffn")
        return dinov2.GATED_DINOV2 if gated else FAMILIES[str(kind)]

    def network(self, classes: int) -> Transformer:
        """The classifier that transformers has for this family."""
        family, name = self.family, self.snapshot.name
        try:
            return family.build(self.config, classes)
        except KeyError as error:
            raise Unsupported(f"The config.json of {name} lacks {error}.") from error
        except (ValueError, TypeError, ZeroDivisionError) as error:
            raise Unsupported(f"{name} is a variant that does not run in JAX: {error}.") from error

    def tagger(self, classes: int, window: int) -> Transformer:
        """The classifier of each token that transformers has for this family."""
        self.reading(Tokens)
        rates = (self.config.get(key) for key in self.family.word_dropout)
        head = Head(classes, dropout=next((rate for rate in rates if rate is not None), 0.1))
        return self.network(classes).clone(head=head, window=window)

    def reading(self, kind: type[_Embeddings]) -> _Embeddings:
        """The model's first layer, which must be of this kind."""
        if not isinstance(embeddings := self.network(2).embeddings, kind):
            has, wanted = ("pictures", "text") if kind is Tokens else ("text", "pictures")
            raise InputError(
                f"{self.snapshot.name} is a model of {has}, so it cannot read {wanted}."
            )
        return embeddings

    def check(self) -> None:
        """Downloads the weights, and refuses them unless they are what config.json describes."""
        if problem := next(self._misfits(), None):
            raise self._tensors.misfit(problem)

    def params(self, network: Transformer) -> Params:
        """What the file has for the parts that `network` runs. An output layer is never taken."""
        self.check()
        found = {}
        for path, leaf in _shapes(network).items():
            array = (
                None if path[:2] == ("head", "output") else self.tensor(self.family.name_of(path))
            )
            if array is not None and _ours(path, array.shape) == leaf.shape:
                kernel = path[-1] == "kernel"
                found[path] = array.reshape(len(array), -1).T.copy() if kernel else array
        return flax.traverse_util.unflatten_dict(found)

    def tensor(self, name: str) -> np.ndarray | None:
        """One array in float32, by its name in a classifier's file; None if it is absent."""
        return self._tensors.read(name)

    def as_stored(self, params: Params, family: Family | None = None) -> dict[str, np.ndarray]:
        """Parameters under the names and in the layouts of the classifier of a `family`."""
        stored, embeddings, family = {}, self.network(2).embeddings, family or self.family
        for path, array in flax.traverse_util.flatten_dict(params).items():
            array = np.asarray(array).T if path[-1] == "kernel" else np.asarray(array)
            if isinstance(embeddings, Patches) and path == ("embeddings", "projection", "kernel"):
                array = array.reshape(len(array), 3, embeddings.patch, embeddings.patch)
            stored[family.name_of(path)] = np.ascontiguousarray(array)
        return stored

    def _misfits(self) -> Iterator[str]:
        network = self.network(2)
        for path, leaf in _shapes(network.clone(stop=-1)).items():
            name = self.family.name_of(path)
            if (shape := self._tensors.shape(name)) is None:
                yield f"{name} is missing"
            elif _ours(path, shape) != leaf.shape:
                yield f"{name} has the shape {shape}"
        if self._tensors.shape(self.family.name_of((f"layer{network.depth}", "query", "kernel"))):
            yield f"they have more than {network.depth} layers"

    @functools.cached_property
    def _tensors(self) -> Tensors:
        return Tensors(self.snapshot, self.family.body)


def _ours(path: tuple[str, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape that a stored array has here. PyTorch puts a kernel's outputs first."""
    return (math.prod(shape[1:]), *shape[:1]) if path[-1] == "kernel" else shape


def _shapes(network: Transformer) -> dict[tuple[str, ...], jax.ShapeDtypeStruct]:
    every = _all_shapes(network.clone(start=0, stop=None))
    return {path: leaf for path, leaf in every.items() if path[0] in network.parts}


@functools.lru_cache(8)
def _all_shapes(network: Transformer) -> dict[tuple[str, ...], jax.ShapeDtypeStruct]:
    x = jax.ShapeDtypeStruct((1, 2), jnp.int32)
    if isinstance(network.embeddings, Patches):
        x = jax.ShapeDtypeStruct((1, *[network.embeddings.patch] * 2, 3), jnp.float32)
    variables = jax.eval_shape(lambda x: network.init(jax.random.key(0), x), x)
    return flax.traverse_util.flatten_dict(variables["params"])
