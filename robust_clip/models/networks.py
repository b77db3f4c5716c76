"""The classifiers. Each maps a batch to float32 logits, computing in the dtype of its input.

`keys` holds one random key per example in training, and is None in evaluation.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from robust_clip.models.layers import Conv, ConvPool, dense, dropout


class MLP(nn.Module):
    """ReLU layers of the given widths. With none, it is the linear model."""

    outputs: int
    hidden: tuple[int, ...] = ()
    dropout_rate: float = 0.0

    @nn.compact
    def __call__(self, x: jax.Array, keys: jax.Array | None = None) -> jax.Array:
        x = x.reshape(len(x), -1)
        for i, width in enumerate(self.hidden):
            x = nn.relu(dense(width, x.dtype, f"hidden{i}")(x))
            x = dropout(x, self.dropout_rate, keys, i)
        return dense(self.outputs, jnp.float32, "output")(x)


class ConvNet(nn.Module):
    """Two convolutions with pools, then an MLP: LeNet-5, or the CNN of Charoenphakdee et al."""

    outputs: int
    channels: tuple[int, int]
    hidden: tuple[int, ...]
    padding: int
    use_max: bool
    dropout_rate: float = 0.0
    native: bool = True

    @nn.compact
    def __call__(self, x: jax.Array, keys: jax.Array | None = None) -> jax.Array:
        x = ConvPool(self.channels[0], self.padding, self.use_max, self.native, name="conv0")(x)
        x = ConvPool(self.channels[1], 0, self.use_max, self.native, name="conv1")(x)
        return MLP(self.outputs, self.hidden, self.dropout_rate, name="head")(x, keys)


class ResNet(nn.Module):
    """He et al.'s network for 32x32 images: a 3x3 stem and no max pool."""

    outputs: int
    blocks: tuple[int, ...]
    bottleneck: bool
    width: int = 64
    axis_name: str | None = None
    native: bool = True

    @nn.compact
    def __call__(self, x: jax.Array, keys: jax.Array | None = None) -> jax.Array:
        def layer(
            x: jax.Array, name: str, features: int, size: int, stride: int = 1, scale: float = 1.0
        ) -> jax.Array:
            x = Conv(features, size, stride, self.native, name=name)(x)
            normalize = nn.BatchNorm(
                use_running_average=keys is None,
                momentum=0.9,
                axis_name=self.axis_name,
                dtype=x.dtype,
                scale_init=nn.initializers.constant(scale),
                name=f"{name}_norm",
            )
            if self.native:
                return normalize(x)
            # The products leave pixels in HWN order, and XLA sums a matrix's columns fastest.
            x = x.transpose(1, 2, 0, 3)
            return normalize(x.reshape(-1, features)).reshape(x.shape).transpose(2, 0, 1, 3)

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
        return dense(self.outputs, jnp.float32, "output")(x.mean((1, 2)))
