"""Orbax checkpoints of host arrays, so that they open on any number of devices or processes.

A checkpoint's `state/` holds one flat dictionary, with names such as `params.output.kernel`,
`batch_stats.stem_norm.mean` and `optimizer.moments.mu.output.kernel`. Other sets of weights are
under `ema.`, `selected.` and `selected_ema.`, a method's state is under `method`, and the sums
behind examples.csv are in `examples`. Beside it, `progress.json` has the step, the metrics so far,
and a SHA-256 of both. An array of a method's state that takes 32 MiB or more is `large/N.npy`
instead, where N is its place, from 0, in that file's list `large`.

Orbax's CheckpointManager is not used: its pruning deletes whatever a user has put in a step's
folder, and it will not save a step again once a later one, which may be damaged, exists.
"""

import hashlib
import json
import logging
import os
import pathlib
import re
import shutil
import tempfile
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from robust_clip._src import blocks
from robust_clip._src.errors import InputError
from robust_clip.runs import formats, migrations, storage
from robust_clip.runs.access import ANYONE, Access
from robust_clip.training.named_arrays import Arrays

if TYPE_CHECKING:
    import orbax.checkpoint as ocp

_KEPT = 2
_MANIFEST = "progress.json"
# Orbax copies what it saves and reads, so a method's large arrays are .npy files in this folder.
_LARGE = "large"
_log = logging.getLogger(__name__)


class Checkpoint(NamedTuple):
    """All that a run needs to go on. `progress` has the fields of the loop's `Progress`."""

    arrays: Arrays
    progress: dict[str, Any]


class _Damaged(Exception):
    """A checkpoint cannot be read, or is not what was saved."""


def save(folder: storage.Folder, checkpoint: Checkpoint, access: Access = ANYONE) -> None:
    """Writes a checkpoint whole, and only then drops all but the newest two."""
    step = checkpoint.progress["step"]
    remote, target = storage.is_remote(folder), folder / str(step)
    with storage.writing(target):
        storage.make_folder(folder)
        staging = pathlib.Path(tempfile.mkdtemp(prefix=".partial", dir=None if remote else folder))
        try:
            _write(staging / "step", checkpoint)
            _remove(target)
            if remote:
                _copy(staging / "step", target)
            else:
                access.restrict(folder)
                (staging / "step").rename(target)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        # Any later step was found damaged on resuming, and must not push out a sound one.
        keep = [str(saved) for saved in _steps(folder) if saved <= step][:_KEPT]
        for path in list(folder.iterdir()):
            if path.name not in keep and re.fullmatch(r"\d+|\.partial\w{8}", path.name):
                _remove(path)


def restore(folder: storage.Folder) -> Checkpoint | None:
    """The newest sound checkpoint, or None if none was ever saved."""
    paths = [folder / str(step) for step in _steps(folder)]
    for path in paths:
        try:
            return _read(path)
        except _Damaged as damage:
            _log.warning("Warning: skipping the damaged checkpoint %s (%s).", path, damage)
    if paths:
        raise InputError(f"Every checkpoint in {folder} is damaged. Delete it to start again.")
    return None


def is_sound(path: storage.Folder, read: bool) -> bool:
    """Whether one checkpoint is there; and if `read`, whether it is what was saved."""
    try:
        return bool(_read(path) if read else formats.read_json(path / _MANIFEST))
    except (_Damaged, InputError, OSError):
        return False


def _write(path: pathlib.Path, checkpoint: Checkpoint) -> None:
    arrays = checkpoint.arrays
    large = [name for name, array in arrays.items() if _is_kept_apart(name, array)]
    try:
        rest = {name: array for name, array in arrays.items() if name not in large}
        _checkpointer().save(path / "state", rest)
    except ValueError as error:
        # TensorStore raises this for a full disk, in a long text that ends with the system's code.
        code = re.search(r"os_error_code='(\d+)'", str(error))
        raise OSError(os.strerror(int(code[1])) if code else str(error)) from error
    for index, name in enumerate(large):
        _save_npy(path / _LARGE / f"{index}.npy", arrays[name])
    manifest = {"progress": checkpoint.progress, "sha256": _digest(checkpoint), _LARGE: large}
    formats.write_json(path / _MANIFEST, manifest)


def _read(path: storage.Folder) -> Checkpoint:
    try:
        if not storage.is_remote(path):
            return _read_from_disk(path)
        with tempfile.TemporaryDirectory() as local:
            _copy(path, pathlib.Path(local))
            return _read_from_disk(pathlib.Path(local))
    except (_Damaged, formats.NewerFormat):
        raise
    except Exception as error:  # Damage surfaces from Orbax as many types.
        summary = str(error) if isinstance(error, InputError) else str(error).strip()[:120]
        raise _Damaged(summary.partition("\n")[0] or type(error).__name__) from error


def _read_from_disk(path: pathlib.Path) -> Checkpoint:
    manifest = migrations.read(path / _MANIFEST)
    if manifest is None:
        raise _Damaged(f"it has no {_MANIFEST}")
    arrays = {k: np.asarray(v) for k, v in _checkpointer().restore(path / "state").items()}
    for index, name in enumerate(manifest[_LARGE]):
        arrays[name] = np.load(path / _LARGE / f"{index}.npy", mmap_mode="r")
    checkpoint = Checkpoint(arrays, manifest["progress"])
    if _digest(checkpoint) != manifest["sha256"]:
        raise _Damaged("its checksum is wrong")
    return checkpoint


def _is_kept_apart(name: str, array: np.ndarray) -> bool:
    is_plain = array.dtype.kind in "biuf"  # A .npy file cannot name bfloat16.
    return name.partition(".")[0] == "method" and is_plain and blocks.is_large(array)


def _save_npy(path: pathlib.Path, array: np.ndarray) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        np.save(file, array)
        os.fsync(file.fileno())


def _checkpointer() -> "ocp.Checkpointer":
    import orbax.checkpoint as ocp  # noqa: PLC0415 - half a second that the first step need not wait.

    # One process saves alone, so it must not wait for the others at Orbax's barriers.
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone, use_compression=False)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _digest(checkpoint: Checkpoint) -> str:
    arrays, progress = checkpoint
    digest = hashlib.sha256(json.dumps(json.loads(formats.to_json(progress))).encode())
    for name in sorted(arrays):
        digest.update(name.encode())
        for _, block in blocks.blocks(np.atleast_1d(arrays[name])):
            digest.update(block.tobytes())
    return digest.hexdigest()


def _steps(folder: storage.Folder) -> list[int]:
    paths = [path for path in folder.iterdir() if path.name.isdecimal()] if folder.exists() else []
    if storage.is_remote(folder):  # An upload that was cut short is unfinished, not damaged.
        paths = [path for path in paths if (path / _MANIFEST).exists()]
    return sorted((int(path.name) for path in paths), reverse=True)


def _copy(source: storage.Folder, target: storage.Folder) -> None:
    """Copies a tree to or from a bucket. The manifest goes last, and marks it as complete."""
    storage.make_folder(target)
    for path in sorted(source.iterdir(), key=lambda path: path.name == _MANIFEST):
        if path.is_dir():
            _copy(path, target / path.name)
        else:
            with path.open("rb") as original, (target / path.name).open("wb") as duplicate:
                shutil.copyfileobj(original, duplicate)


def _remove(path: storage.Folder) -> None:
    """Deletes a checkpoint, or what a kill left of one, unless the user has put something there."""
    ours = {"step", "state", _LARGE, _MANIFEST}
    if path.is_dir() and {entry.name for entry in path.iterdir()} <= ours:
        storage.remove_folder(path)
