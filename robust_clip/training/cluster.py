"""Several processes in one run: joining them, and sharing what only the first has read."""

import contextlib
import importlib.util
import json
import os
import pathlib
import tempfile
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from robust_clip._src.errors import InputError

# How long a killed process goes unnoticed. JAX's default is 100 seconds.
_HEARTBEAT_SECONDS = 15
_Value = TypeVar("_Value")


def join(address: str | None, count: int | None, index: int | None) -> None:
    """Joins a run, at the given address or, with none, where Slurm or the TPU pod says."""
    # Preemption is SIGTERM to us; JAX's own service would swallow the signal.
    jax.config.update("jax_enable_preemption_service", False)
    if address is None and count is None and index is None:
        slurm = "SLURM_STEP_NODELIST" in os.environ
        if not slurm and importlib.util.find_spec("libtpu") is None:
            raise InputError(
                "--distributed found neither srun nor a TPU. Elsewhere, give "
                "--coordinator_address, --num_processes and --process_id."
            )
        jax.distributed.initialize(
            cluster_detection_method="slurm" if slurm else None,
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        )
        return
    if address is None or count is None or index is None:
        raise InputError("--coordinator_address, --num_processes and --process_id go together.")
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise InputError(f"--coordinator_address={address}: it must be HOST:PORT.")
    if not 0 <= index < count:
        raise InputError(f"--process_id={index}: it must be from 0 to {count - 1}.")
    loopback = host in ("localhost", "[::1]") or host.startswith("127.")
    jax.distributed.initialize(
        address,
        count,
        index,
        cluster_detection_method="deactivate",  # Detection may ask a cloud metadata server.
        coordinator_bind_address=address if loopback else None,
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
    )


def is_writer() -> bool:
    """Whether this is the one process that touches the workdir."""
    return jax.process_index() == 0


def share_arrays(tree: _Value, source: int = 0) -> _Value:
    """One process's arrays, by default the writer's, on all. The others pass the same shapes."""
    if jax.process_count() == 1:
        return tree
    return multihost_utils.broadcast_one_to_all(tree, jax.process_index() == source)


def share(value: _Value, source: int = 0) -> _Value:
    """One process's value, by default the writer's, on all. JSON must be able to hold it."""
    if jax.process_count() == 1:
        return value
    data = np.frombuffer(json.dumps(value).encode(), np.uint8)
    size = int(share_arrays(np.int32(data.size), source))
    return json.loads(np.asarray(share_arrays(np.resize(data, size), source), np.uint8).tobytes())


def collect(texts: list[str]) -> list[str]:
    """Every process's texts, on all of them."""
    return [text for source in range(jax.process_count()) for text in share(texts, source)]


def share_a_folder(folder: pathlib.Path | None) -> bool:
    """Whether `folder` is one and the same for every process, as on a network file system."""
    with contextlib.ExitStack() as stack:
        name = None
        if folder and is_writer():
            with contextlib.suppress(OSError):
                mark = stack.enter_context(tempfile.NamedTemporaryFile(dir=folder, prefix=".mark"))
                name = os.path.basename(mark.name)
        name = share(name)
        is_seen = bool(folder and name and (folder / name).exists())
        return bool(multihost_utils.process_allgather(np.int32(is_seen)).all())


def explain(error: Exception) -> str | None:
    """The error and what to check, if it is a failure of communication between devices."""
    text = str(error)
    if jax.distributed.is_initialized() and "gloo" in text.lower():
        return (
            f"Error: {text.strip()[:1000]}\nEither another process of this run has stopped, and "
            "its log says why, or the hosts cannot reach each other. Start them all again to "
            "resume."
        )
    if "nccl" in text.lower():
        return (
            f"Error: {text.strip()[:1000]}\nNCCL, which connects the GPUs, has failed. If no other "
            "process of this run has stopped, check the network's set-up: NCCL_DEBUG=INFO logs it, "
            "and NCCL_SOCKET_IFNAME chooses an interface."
        )
    return None
