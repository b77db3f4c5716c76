"""LeNet-5, with the recipe of Mizrahi et al., and the CNN of Charoenphakdee et al., with theirs."""

import flax.linen as nn
import jax

from robust_clip.models.layers import ConvPool
from robust_clip.models.mlp import MLP
from robust_clip.models.model import Architecture, Dropout, Model, Problem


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


def _lenet(problem: Problem, dropout: Dropout = 0.0) -> Model:
    module = ConvNet(problem.target.outputs, (6, 16), (120, 84), 2, False, dropout, problem.native)
    return Model(module, examples_per_call=4096)


def _cnn(problem: Problem, dropout: Dropout = 0.5) -> Model:
    module = ConvNet(problem.target.outputs, (18, 48), (800, 400), 0, True, dropout, problem.native)
    return Model(module, examples_per_call=2048)


LENET = Architecture(
    _lenet,
    {"weight_decay": 1e-3, "schedule": "exponential", "epochs": 20, "batch_size": 32},
    smallest_image=12,
    narrow=True,
)
CNN = Architecture(
    _cnn,
    {
        "optimizer": "amsgrad",
        "learning_rates": dict.fromkeys(("adam", "amsgrad", "adamw"), 1e-4),
        "epochs": 50,
    },
    recipe_for=lambda problem: {"weight_decay": 1e-4 if problem.colour else 0.0},
    smallest_image=16,
    narrow=True,
)
