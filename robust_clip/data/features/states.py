"""Runs a transformer's frozen layers once on every example, and keeps what they give."""

import jax
import numpy as np

from robust_clip._src.progress_bar import ProgressBar
from robust_clip.data.dataset import Rows, Split
from robust_clip.data.features.scaling import Scaling
from robust_clip.data.sequences import Sequences
from robust_clip.models.pretrained import frozen
from robust_clip.models.pretrained.checkpoint import Params
from robust_clip.models.pretrained.transformer import Transformer


def shape_of(network: Transformer, params: Params, split: Split) -> tuple[int, ...]:
    """That of one example's outputs."""
    if network.window:
        return split.example_shape[0], network.design.width
    dtype = np.int32 if network.reads_text else np.float32
    x = jax.ShapeDtypeStruct((1, *split.example_shape), dtype)
    return jax.eval_shape(network.apply, {"params": params}, x).shape[1:]


def of(network: Transformer, params: Params, split: Split, scaling: Scaling) -> Rows:
    """The outputs for each row. A text keeps no states for the padding after it."""
    run, shape = frozen.runner(network, params), shape_of(network, params, split)
    found: np.ndarray | Sequences
    if len(shape) == 2 and isinstance(split.store, Sequences):
        lengths = split.store.lengths[split.rows]
        states = np.empty((lengths.sum(), shape[1]), np.float32)
        found = Sequences.of(states, lengths, shape[0], padding=0)
    else:
        found = np.empty((len(split), *shape), np.float32)
    # Few pictures at a time keep the attention weights in a CPU's cache.
    order, size = split.by_length(), 32 if network.reads_text else 8
    with ProgressBar("frozen layers", 0, len(split), "example") as bar:
        for start in range(0, len(split), size):
            rows = order[start : start + size]
            x = split.trimmed(rows).features(np.resize(rows, size))
            found[rows] = run(x if scaling.untouched else scaling.on_host(x * 1.0))[: len(rows)]
            bar.advance(len(rows))
    return found
