"""Runs functions on every device. pmap is used here and nowhere else."""

import os
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

AXIS = "devices"


def axis_name() -> str | None:
    """None on one device, where a collective would cost time and do nothing."""
    return AXIS if jax.device_count() > 1 else None


def local_share(array: np.ndarray) -> np.ndarray:
    """Splits [steps, batch] into this process's [local devices, steps, batch per device]."""
    local = jax.local_device_count()
    shares = array.reshape(len(array), jax.device_count(), -1).swapaxes(0, 1)
    return shares[jax.process_index() * local :][:local]


def replicate(tree: Any) -> Any:
    """A copy for each local device, placed as pmap places its outputs."""
    count = jax.local_device_count()
    return _place(jax.tree.map(lambda x: np.broadcast_to(x, (count, *np.shape(x))), tree))


def fetch(tree: Any) -> Any:
    """One replica, as a NumPy copy that outlives donated buffers. `x[0]` would be slow."""
    return jax.tree.map(lambda x: np.array(x.addressable_shards[0].data).reshape(x.shape[1:]), tree)


_place = jax.pmap(lambda tree: tree)


def on_each(function: Callable[..., Any], donate_argnums: Any = ()) -> Callable[..., Any]:
    """Runs a function on every device. Its arguments and results have a leading device axis."""
    return jax.pmap(function, AXIS, donate_argnums=donate_argnums)


def cpu_cores() -> int:
    """The cores that this process may use, which a scheduler may have limited."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
