"""Puts a method's state on the devices. It may fill most of their memory, so it is never doubled.

Checkpoints and the end of a run read it through `devices.view`, and each call overwrites it.
"""

import chex
import jax
import jax.numpy as jnp
import numpy as np

from robust_clip._src import blocks
from robust_clip.models.model import Tree
from robust_clip.training import cluster, devices
from robust_clip.training.job import Job


def first(job: Job) -> Tree:
    """The replicated state before the first step."""
    state = jax.tree.map(jnp.asarray, job.method.init(job.setup))
    if jax.device_count() == 1 and getattr(job.method, "init_is_fresh", False):
        return jax.tree.map(_take_over, state)
    state = jax.tree.map(np.asarray, state)  # This frees an accelerator's own copy.
    return replicate(state)


def replicate(state: Tree) -> Tree:
    """The first process's arrays, on every device. The others pass any of the same shapes."""

    def of_array(array: np.ndarray) -> chex.Array:
        if not blocks.is_large(array):
            return devices.replicate(cluster.share_arrays(array))
        whole = _zeros(devices.replicate(np.zeros((0, *array.shape), array.dtype)))
        for start, block in blocks.blocks(array):
            part = devices.replicate((np.int32(start), cluster.share_arrays(block)))
            whole = jax.block_until_ready(_write(whole, *part))  # Or all blocks would queue up.
        return whole

    return jax.tree.map(of_array, state)


def _take_over(array: jax.Array) -> chex.Array:
    """Gives a fresh array the device axis. A large one is moved, and not copied."""
    if not blocks.is_large(array):
        return devices.replicate(np.asarray(array))
    return _as_it_is(_with_device_axis(array))


# An empty array tells it the shape.
_zeros = devices.on_each(lambda empty: jnp.zeros(empty.shape[1:], empty.dtype))
_write = devices.on_each(
    lambda whole, start, block: jax.lax.dynamic_update_slice_in_dim(whole, block, start, 0),
    donate_argnums=(0,),
)
_with_device_axis = jax.jit(lambda array: array[None], donate_argnums=0)
_as_it_is = devices.on_each(lambda array: array, donate_argnums=(0,))
