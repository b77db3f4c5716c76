"""Picks the epoch that does best on the noisy validation split, and keeps its weights."""

import math

from robust_clip.training import devices
from robust_clip.training.program import TrainState
from robust_clip.training.progress import Arrays, Record, flatten

_PREFIXES = ("", "ema_")


def select(history: list[Record], metric: str) -> Record:
    """The test metrics at the best epoch, if any: for the weights, and apart for their average."""
    result: Record = {}
    for prefix in _PREFIXES:
        if best := _best(history, prefix, metric):
            names = "test_", "threshold", "logit_scale", f"validation_{metric}"
            kept = tuple(prefix + name for name in names)
            result[f"selected_{prefix}epoch"] = best["epoch"]
            result |= {f"selected_{k}": v for k, v in best.items() if k.startswith(kept)}
    return result


def weights_to_keep(history: list[Record], metric: str, state: TrainState) -> Arrays:
    """Whichever of the present weights the newest record shows to be the best so far."""
    kept = {
        f"selected_{prefix}".rstrip("_"): state.ema if prefix else state.weights
        for prefix in _PREFIXES
        if _best(history, prefix, metric) is history[-1]
    }
    return flatten(devices.fetch(kept))


def _best(history: list[Record], prefix: str, metric: str) -> Record | None:
    key = f"{prefix}validation_{metric}"
    scored = [r for r in history if r.get(key) is not None and not math.isnan(r[key])]
    return max(scored, key=lambda record: record[key], default=None)
