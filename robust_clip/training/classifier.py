"""A trained model: the one way from examples to logits."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator

import chex
import jax
import jax.numpy as jnp
import numpy as np

from robust_clip.data.dataset import Split
from robust_clip.data.features.scaling import Scaling
from robust_clip.data.records import as_inputs
from robust_clip.models.model import Inputs, Model, Tree, Weights, blank_inputs
from robust_clip.targets import Target
from robust_clip.training import devices
from robust_clip.training.optimizers import static

_STACK_BYTES = 2**24
# Over a CPU's, at the low end. Each call has a fixed cost on the host, which grows with the number
# of arrays in the state and with several hosts, so a call should last a good part of a second.
_ACCELERATOR_SPEED = 128
# (network, weights, a stack of inputs) to something for each of those inputs, in evaluation mode.
Readout = Callable[["Network", Weights, Inputs], jax.Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Network:
    """A model, with the scaling that the device applies to bytes. The host scales the rest."""

    mean: chex.Array
    scale: chex.Array
    constants: Tree
    unbound: Model = static()
    untouched: bool = static(False)

    @staticmethod
    def of(model: Model, scaling: Scaling) -> "Network":
        mean, scale = scaling.mean.astype(np.float32), scaling.scale.astype(np.float32)
        return Network(mean, scale, model.constants(), model, scaling.untouched)

    @property
    def model(self) -> Model:
        return self.unbound.given(self.constants)

    def inputs(self, x: Inputs) -> Inputs:
        if self.untouched or x.dtype != jnp.uint8:
            return x
        return (x - self.mean) * (1 / self.scale)


@dataclasses.dataclass(frozen=True)
class Classifier:
    """A model and its weights, on the host. `threshold` is what the target's `threshold` gave."""

    model: Model
    weights: Weights
    scaling: Scaling
    target: Target
    threshold: float = 0.0

    def outputs(self, split: Split) -> np.ndarray:
        network = Network.of(self.model, self.scaling)
        network, weights = devices.replicate((network, self.weights))
        inputs = stacks(self.model, self.scaling, split)
        return read(combined_outputs, network, weights, inputs, split)

    def logits(self, split: Split) -> np.ndarray:
        return self.target.decision_logits(self.outputs(split), self.threshold)


def stacks(model: Model, scaling: Scaling, split: Split) -> Iterator[Inputs]:
    """This process's share of a split's features, cut into the calls that evaluate it."""
    # Small batches keep a convolution's windows in a CPU's cache.
    is_heavy = len(split.example_shape) > 1 or split.lengths is not None
    per_device = 32 if is_heavy and not devices.is_accelerator() else 256
    batch_size = per_device * jax.device_count()
    needed = math.ceil(len(split) / batch_size)
    calls = math.ceil(needed / max(1, examples_per_call(model, split) // batch_size))
    rows = np.resize(split.by_length(), (calls, math.ceil(needed / calls), batch_size))
    return (features(split.trimmed(part), scaling, devices.local_share(part)) for part in rows)


def read(
    readout: Readout, network: Network, weights: Weights, inputs: Iterable[Inputs], split: Split
) -> np.ndarray:
    """What a replicated model gives for each row of a split's `stacks`, on every process.

    Where it gives something for each place in a row, only the places with a label are kept.
    """
    order, parts, done = split.by_length(), [], 0
    for x in inputs:
        found = devices.fetch(readout(network, weights, x))
        found = found.reshape(-1, *found.shape[2:])[: max(len(order) - done, 0)]
        rows, done = order[done : done + len(found)], done + len(found)
        is_by_place = split.labels.ndim == 2 and found.ndim == 3
        parts.append(found[split.labels[rows, : found.shape[1]] >= 0] if is_by_place else found)
    if is_by_place:
        order = order.repeat((split.labels >= 0).sum(1)[order])
    return np.concatenate(parts)[np.argsort(order, kind="stable")]


def features(split: Split, scaling: Scaling, rows: np.ndarray) -> Inputs:
    """The model's input for an array of rows of any shape."""
    x = scaling.on_host(split.features(rows.ravel()))
    return as_inputs(x.reshape(*rows.shape, *split.example_shape))


def examples_per_call(model: Model, split: Split) -> int:
    by_time = model.examples_per_call
    if devices.is_accelerator():
        by_time *= _ACCELERATOR_SPEED * jax.device_count()
    return max(1, min(by_time, _STACK_BYTES * jax.process_count() // split.example_bytes))


@functools.lru_cache(32)
def shapes(model: Model, example_shape: tuple[int, ...]) -> Weights:
    """The shapes of a model's weights, for filling from a file."""
    x = blank_inputs(model.sample_size, example_shape, model.input_type)
    return jax.eval_shape(lambda x: model.init(jax.random.key(0), x), x)


def _readout(of_batch: Callable[[Model, Weights, Inputs], jax.Array]) -> Readout:
    def of_stack(network: Network, weights: Weights, stack: Inputs) -> jax.Array:
        found = jax.lax.map(lambda x: of_batch(network.model, weights, network.inputs(x)), stack)
        return jax.lax.all_gather(found, devices.AXIS, axis=1, tiled=True)

    return devices.on_each(of_stack)


combined_outputs = _readout(lambda model, weights, x: model.combine(model.apply(weights, x)[0]))
separate_outputs = _readout(lambda model, weights, x: model.apply(weights, x)[0])
last_inputs = _readout(lambda model, weights, x: model.features(weights, x)[0])
