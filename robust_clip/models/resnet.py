"""ResNets. The CIFAR recipes are Mizrahi et al.'s, as Menon et al. give no rates or lengths."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from robust_clip._src.fields import Values
from robust_clip.models.augmentation import Shift
from robust_clip.models.layers import Conv, dense, normalize, overlapping_max_pool
from robust_clip.models.model import Architecture, Model, Problem, Width


class ResNet(nn.Module):
    """He et al.'s network. A block strides in its 3x3 convolution, as torchvision's does.

    Attributes:
      imagenet_stem: Whether it starts with a strided 7x7 convolution and a max pool, which quarter
        each side. Otherwise it starts with one 3x3 convolution, which suits 32x32 images.
      head_name: What its last layer is called among the parameters.
    """

    outputs: int
    blocks: tuple[int, ...]
    bottleneck: bool
    width: int = 64
    axis_name: str | None = None
    native: bool = True
    imagenet_stem: bool = False
    head_name: str = "output"

    @nn.compact
    def __call__(self, x: jax.Array, keys: jax.Array | None = None) -> jax.Array:
        def layer(
            x: jax.Array, name: str, features: int, size: int, stride: int = 1, scale: float = 1.0
        ) -> jax.Array:
            x = Conv(features, size, stride, self.native, name=name)(x)
            norm = nn.BatchNorm(
                use_running_average=keys is None,
                momentum=0.9,
                axis_name=self.axis_name,
                dtype=x.dtype,
                scale_init=nn.initializers.constant(scale),
                name=f"{name}_norm",
            )
            return normalize(norm, x, self.native)

        if self.imagenet_stem:
            x = overlapping_max_pool(nn.relu(layer(x, "stem", self.width, 7, 2)))
        else:
            x = nn.relu(layer(x, "stem", self.width, 3))
        for stage, count in enumerate(self.blocks):
            width = self.width * 2**stage
            for index in range(count):
                name, stride = f"block{stage}_{index}", 2 if stage > 0 and index == 0 else 1
                # A last scale of 0 starts each block as the identity, which steadies the first
                # steps of a deep network.
                if self.bottleneck:
                    y = nn.relu(layer(x, f"{name}_a", width, 1))
                    y = nn.relu(layer(y, f"{name}_b", width, 3, stride))
                    y = layer(y, f"{name}_c", 4 * width, 1, scale=0.0)
                else:
                    y = nn.relu(layer(x, f"{name}_a", width, 3, stride))
                    y = layer(y, f"{name}_b", width, 3, scale=0.0)
                if x.shape[-1] != y.shape[-1]:
                    x = layer(x, f"{name}_shortcut", y.shape[-1], 1, stride)
                x = nn.relu(x + y)
        return dense(self.outputs, jnp.float32, self.head_name)(x.mean((1, 2)))


def _build(blocks: tuple[int, ...], bottleneck: bool, problem: Problem, width: Width = 64) -> Model:
    module = ResNet(
        problem.target.outputs, blocks, bottleneck, width, problem.axis_name, problem.native
    )
    return Model(module, batch_norm=True, examples_per_call=32 if bottleneck else 128)


def _build_for_imagenet(problem: Problem, width: Width = 64) -> Model:
    model = _build((3, 4, 6, 3), True, problem, width)
    module = model.module.clone(imagenet_stem=True)
    return dataclasses.replace(model, module=module, examples_per_call=8)


def _recipe(problem: Problem) -> Values:
    cifar10 = {"epochs": 400, "batch_size": 64, "decay_shares": (0.4, 0.75, 0.9)}
    cifar100 = {"epochs": 200, "decay_factor": 0.2, "decay_shares": (0.3, 0.6, 0.8)}
    # Digits and letters must not be mirrored, and they come in grey.
    return (cifar100 if problem.target.num_classes > 10 else cifar10) | {"augment": problem.colour}


_SGD = {
    "optimizer": "sgd",
    "learning_rates": {"sgd": 0.1, "heavy_ball": 0.1},
    "momentum": 0.1,
    "weight_decay": 5e-4,
    "schedule": "step",
}
RESNET18 = Architecture(
    functools.partial(_build, (2, 2, 2, 2), False), _SGD, recipe_for=_recipe, smallest_image=1
)
RESNET50 = Architecture(
    functools.partial(_build, (3, 4, 6, 3), True),
    _SGD | {"warmup_steps": 100},  # At 0.1 from the start, its 2,048-input head overshoots.
    recipe_for=_recipe,
    smallest_image=1,
)
RESNET50_IMAGENET = Architecture(
    _build_for_imagenet,
    _SGD
    | {"momentum": 0.9, "weight_decay": 1e-4, "warmup_steps": 100}
    | {"epochs": 90, "batch_size": 256, "decay_shares": (1 / 3, 2 / 3)},
    recipe_for=lambda problem: {"augment": problem.colour},
    smallest_image=1,
    shift=Shift(16, "reflect"),  # As far as a crop of 224 pixels can move within 256.
)
