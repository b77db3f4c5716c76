"""Keeps each finished piece of a benchmark in its workdir, so that a stopped script can go on."""

import io
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from robust_clip.runs import storage


def kept_json(path: storage.Folder, compute: Callable[[], object]) -> Any:
    if not path.exists():
        storage.write(path, json.dumps(compute()))
    return json.loads(path.read_text())


def kept_arrays(
    path: storage.Folder, compute: Callable[[], Mapping[str, Any]]
) -> dict[str, np.ndarray]:
    if not path.exists():
        np.savez(buffer := io.BytesIO(), **compute())
        storage.write(path, buffer.getvalue())
    return dict(np.load(io.BytesIO(path.read_bytes())))
