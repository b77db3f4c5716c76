"""Divides settings into those compiled into a program and those passed to it as numbers.

Runs that differ only in numbers (tau, learning rate, noise rate, seed) share one compilation.
"""

import dataclasses
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np

from robust_clip._numerics import Elementwise
from robust_clip.features.scaling import Scaling
from robust_clip.models.networks import MLP, ConvNet, ResNet
from robust_clip.training import objectives
from robust_clip.workflows.config import Config


@dataclasses.dataclass(frozen=True)
class Program:
    """What shapes the computation. `axis_name` is None on a single device."""

    model: nn.Module
    example_shape: tuple[int, ...]
    num_classes: int
    dtype: str
    augment: bool
    objective: str
    loss_name: str
    loss_arguments: tuple[float, ...]
    clip: str
    then_global_clip: bool
    optimizer: str
    axis_name: str | None
    l1_penalty: bool
    ema: bool
    penalize_inputs: bool = False

    @staticmethod
    def of(
        config: Config, example_shape: tuple[int, ...], num_classes: int, axis_name: str | None
    ) -> "Program":
        # In the order of each loss's parameters; those of other losses are None.
        arguments = (
            *(config.alpha, config.barrier_slope, config.barrier_width),
            *(config.loss_weights or ()),
            *(config.agce_a, config.agce_q, config.logit_tau, config.logit_delta),
        )
        return Program(
            model=_build_model(config, objectives.output_count(num_classes), axis_name),
            example_shape=example_shape,
            num_classes=num_classes,
            dtype=config.dtype,
            augment=bool(config.augment),
            objective=config.objective,
            loss_name=config.loss,
            loss_arguments=tuple(value for value in arguments if value is not None),
            clip="auto" if config.tau == "auto" else config.clip,
            then_global_clip=config.global_tau is not None,
            optimizer=str(config.optimizer),
            axis_name=axis_name,
            l1_penalty=bool(config.l1_penalty),
            ema=bool(config.ema),
        )

    @property
    def loss(self) -> Elementwise:
        """The loss of what `margins` gives."""
        if self.loss_name in objectives.BASELINES:
            return lambda values: values
        return objectives.LOSSES[self.loss_name](*self.loss_arguments)

    def margins(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        """A baseline has no margin, so its value for each example stands in for one."""
        if self.loss_name in objectives.BASELINES:
            return objectives.baseline(self.loss_name, self.loss_arguments, logits, labels)
        return objectives.margins(self.objective, logits, labels, self.axis_name)


class Numbers(NamedTuple):
    """The settings that are traced, and constant over a run."""

    global_tau: Any
    momentum: Any
    weight_decay: Any
    l1_penalty: Any
    input_penalty: Any
    ema: Any
    seed: Any
    mean: Any
    scale: Any

    @staticmethod
    def of(config: Config, scaling: Scaling) -> "Numbers":
        return Numbers(
            global_tau=np.float32(config.global_tau or np.inf),
            momentum=np.float32(config.momentum or 0),
            weight_decay=np.float32(config.weight_decay or 0),
            l1_penalty=np.float32(config.l1_penalty or 0),
            input_penalty=np.float32(0),
            ema=np.float32(config.ema or 0),
            seed=np.uint32(config.seed),
            mean=scaling.mean.astype(np.float32),
            scale=scaling.scale.astype(np.float32),
        )


def _build_model(config: Config, outputs: int, axis_name: str | None) -> nn.Module:
    native, rate = jax.default_backend() != "cpu", config.dropout or 0.0
    if config.model == "lenet":
        return ConvNet(outputs, (6, 16), (120, 84), 2, False, rate, native)
    if config.model == "cnn":
        return ConvNet(outputs, (18, 48), (800, 400), 0, True, rate, native)
    if config.width:
        deep = config.model == "resnet50"
        blocks = (3, 4, 6, 3) if deep else (2, 2, 2, 2)
        return ResNet(outputs, blocks, deep, config.width, axis_name, native)
    return MLP(outputs, config.hidden or (), rate)
