"""Runs functions on every device. pmap is used here and nowhere else."""

import os
import sys
from collections.abc import Callable, Hashable
from typing import TypeVar

import jax
import numpy as np

AXIS = "devices"
_Tree = TypeVar("_Tree")
_USUAL_MEMORY = 8 * 2**30


def axis_name() -> str | None:
    """None on one device, where a collective would cost time and do nothing."""
    return AXIS if jax.device_count() > 1 else None


def local_share(array: np.ndarray) -> np.ndarray:
    """Splits [steps, batch] into this process's [local devices, steps, batch per device]."""
    local = jax.local_device_count()
    shares = array.reshape(len(array), jax.device_count(), -1).swapaxes(0, 1)
    return shares[jax.process_index() * local :][:local]


def replicate(tree: _Tree) -> _Tree:
    """A copy for each local device, placed as pmap places its outputs."""
    count = jax.local_device_count()
    return place(jax.tree.map(lambda x: np.broadcast_to(x, (count, *np.shape(x))), tree))


def fetch(tree: _Tree) -> _Tree:
    """One replica, as a NumPy copy that outlives donated buffers. `x[0]` would be slow."""
    return jax.tree.map(np.array, view(tree))


def view(tree: _Tree) -> _Tree:
    """One replica, which on a CPU is no copy. Drop it before the next call, or that will copy."""
    return jax.tree.map(
        lambda x: np.asarray(x.addressable_shards[0].data).reshape(x.shape[1:]), tree
    )


def is_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def can_keep(size: int) -> bool:
    """Whether this many bytes of data should stay on each device. A CPU would only copy them."""
    return is_accelerator() and size <= accelerator_memory() / 5


def accelerator_memory() -> int:
    """The bytes that JAX may use on each device."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", _USUAL_MEMORY)


place = jax.pmap(lambda tree: tree)


class CompiledPrograms:
    """Counts the programs that JAX holds, and drops them all before there are more than `most`.

    A CPU program takes hundreds of the 65,530 memory maps that Linux allows a process. JAX keeps
    every one, so a long sweep or notebook would crash unless they were dropped now and then.
    """

    def __init__(self, most: int = 48) -> None:
        self._most = most
        self._held: set[Hashable] = set()

    def admit(self, signature: Hashable) -> None:
        if signature not in self._held and len(self._held) >= self._most:
            self.drop()
        self._held.add(signature)

    def drop(self) -> None:
        jax.clear_caches()
        self._held.clear()


PROGRAMS = CompiledPrograms()


def on_each(
    function: Callable[..., _Tree],
    donate_argnums: tuple[int, ...] = (),
    programs: CompiledPrograms = PROGRAMS,
) -> Callable[..., _Tree]:
    """Runs a function on every device. Its arguments and results have a leading device axis."""
    compiled = jax.pmap(function, AXIS, donate_argnums=donate_argnums)

    def call(*arguments: object) -> _Tree:
        leaves, structure = jax.tree.flatten(arguments)
        programs.admit((function, structure, *(leaf.shape for leaf in leaves)))
        return compiled(*arguments)

    return call


def cpu_cores() -> int:
    """The cores that this process may use, which a scheduler may have limited."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
