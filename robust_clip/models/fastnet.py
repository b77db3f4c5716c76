"""A small network for 32x32 images that trains in minutes, after Jordan's CIFAR-10 speed run.

Muon trains its kernels, and Adam its other parameters at a twelfth of the learning rate. Colour
images are shifted by up to two pixels and flipped, and each prediction is then averaged with that
of the mirror image. A width of 128 gives about the speed run's two million parameters.
"""

from typing import Annotated

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from robust_clip._src.fields import Flag
from robust_clip.models.augmentation import Shift
from robust_clip.models.layers import (
    Conv,
    dense,
    global_max_pool,
    in_working_type,
    normalize,
    uniform,
)
from robust_clip.models.model import Architecture, Model, Problem, Width


class FastNet(nn.Module):
    """Frozen whitening of 2x2 patches, five convolutions, a global max pool and a linear head."""

    outputs: int
    width: int = 48
    mirror: bool = False
    axis_name: str | None = None
    native: bool = True

    def __call__(self, x: jax.Array, keys: jax.Array | None = None) -> jax.Array:
        if keys is not None or not self.mirror or self.is_initializing():
            return self._logits(x, keys)
        both = self._logits(jnp.concatenate([x, x[:, :, ::-1]]), None)
        return (both[: len(x)] + both[len(x) :]) / 2

    @nn.compact
    def _logits(self, x: jax.Array, keys: jax.Array | None) -> jax.Array:
        x = in_working_type(x, self.native)
        rows, columns = x.shape[1] // 2, x.shape[2] // 2
        x = x[:, : 2 * rows, : 2 * columns].reshape(len(x), rows, 2, columns, 2, -1)
        x = x.transpose(0, 1, 3, 2, 4, 5).reshape(len(x), rows, columns, -1)
        # It is kept with the statistics, which are saved and never trained.
        x = x @ self.variable("batch_stats", "whitening", _whitening, x).value.astype(x.dtype)
        x = nn.relu(jnp.concatenate([x, -x], -1))
        for index, thirds in enumerate((3, 3, 6, 6, 8)):
            features = max(1, self.width * thirds // 3)
            pool = index in (0, 2)
            x = Conv(features, 3, 1, self.native, _identity_first, pool, name=f"conv{index}")(x)
            norm = nn.BatchNorm(
                use_running_average=keys is None,
                momentum=0.6,
                use_scale=False,
                axis_name=self.axis_name,
                dtype=x.dtype,
                name=f"norm{index}",
            )
            x = nn.relu(normalize(norm, x, self.native))
        # Larger logits would leave a clip no middle ground: it would mute every hard example.
        return dense(self.outputs, jnp.float32, "output")(global_max_pool(x)) / 16


def _whitening(patches: jax.Array) -> jax.Array:
    flat = patches.reshape(-1, patches.shape[-1]).astype(jnp.float32)
    variances, directions = jnp.linalg.eigh(flat.T @ flat / len(flat))
    return directions * jax.lax.rsqrt(variances + 5e-4)


def _identity_first(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The first outputs start as copies of the inputs, and any others at random."""
    inputs, outputs = shape[2:]
    identity = np.zeros(shape, np.float32)
    identity[1, 1] = np.eye(inputs, outputs)
    return jnp.where(np.arange(outputs) < inputs, identity, uniform(key, shape))


_Mirror = Annotated[
    bool,
    Flag(
        "Average each prediction with the mirror image's. It follows --augment.",
        default_from=lambda settings: settings["augment"],
    ),
]


def _build(problem: Problem, width: Width = 48, mirror: _Mirror = False) -> Model:
    module = FastNet(problem.target.outputs, width, mirror, problem.axis_name, problem.native)
    return Model(module, batch_norm=True, examples_per_call=2000, sample_size=500)


FASTNET = Architecture(
    _build,
    {"optimizer": "muon", "schedule": "linear", "epochs": 25, "batch_size": 250},
    recipe_for=lambda problem: {"augment": problem.colour},
    smallest_image=8,
    narrow=True,
    shift=Shift(2, "reflect"),
)
