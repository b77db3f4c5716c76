"""Runs the parts of a transformer that do not learn, outside any training step."""

import functools
from collections.abc import Callable
from typing import cast

import jax
import numpy as np

from robust_clip.models.pretrained.checkpoint import Params
from robust_clip.models.pretrained.transformer import Transformer


def runner(network: Transformer, params: Params) -> Callable[[np.ndarray], np.ndarray]:
    """`network` as a function of a batch, in evaluation mode.

    Every layer runs as the first one with other weights. So a new shape of batch costs one layer's
    compilation, however deep the model is.
    """
    stages = []
    for index, part in enumerate(network.parts, network.start):
        start, name = (1, "layer0") if part.startswith("layer") else (index, part)
        own = jax.device_put({name: params.get(part, {})})
        stages.append((network.clone(start=start, stop=start + 1), own))

    def run(x: np.ndarray) -> np.ndarray:
        if (window := network.window) and x.shape[1] > window:
            return np.concatenate(
                [run(x[:, i : i + window]) for i in range(0, x.shape[1], window)], 1
            )
        for stage, own in stages:
            x = _apply(stage, own, x)
        return np.asarray(x, np.float32)

    return run


@functools.partial(jax.jit, static_argnums=0)
def _apply(network: Transformer, params: Params, x: jax.Array) -> jax.Array:
    return cast(jax.Array, network.apply({"params": params}, x))
