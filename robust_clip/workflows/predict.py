"""Applies the model in a `fit` or `train` workdir to new examples."""

import functools
import logging
import os

import jax
import numpy as np
from scipy import special

from robust_clip._errors import InputError
from robust_clip.audit.blend import per_class
from robust_clip.data.dataset import Split
from robust_clip.features.pipeline import load_features
from robust_clip.features.scaling import Scaling
from robust_clip.fitting.ensemble import Ensemble
from robust_clip.runs import checkpoints, storage
from robust_clip.runs.run_directory import Record, RunDirectory
from robust_clip.training import devices, evaluation, step
from robust_clip.training.program import Numbers, Program
from robust_clip.workflows import exports
from robust_clip.workflows.config import Config

# Which weights a run can be asked for, and the flags that made it keep them.
WEIGHTS = {
    "last": "",
    "ema": "--ema",
    "selected": "--validation_fraction",
    "selected_ema": "--ema and --validation_fraction",
}
_log = logging.getLogger(__name__)


def predict(
    workdir: str | os.PathLike[str], source: str, data_dir: str | None = None, weights: str = "last"
) -> str:
    """CSV text with a row for each example, in order: `prediction`, then `p_CLASS` per class."""
    directory = RunDirectory(storage.as_folder(workdir))
    stored = directory.description()
    if stored is None or stored.get("command") not in ("train", "fit"):
        raise InputError(
            f"{directory.path} holds no model. Give the --workdir of a fit or train command, or "
            "one run's folder within a sweep."
        )
    result = directory.result()
    if result is None:
        raise InputError(f"The run in {directory.path} has not finished. Run its command again.")
    prefix = "" if weights == "last" else f"{weights}_"
    if prefix and f"{prefix}test_accuracy" not in result:
        raise InputError(
            f"--weights={weights} needs a model from `train` with {WEIGHTS[weights]}, and "
            f"{directory.path} has none."
        )
    data = stored["data"]
    split, notes, ids = load_features(
        source, data_dir, data["encoding"], tuple(data["example_shape"])
    )
    for note in notes:
        _log.info(note)
    if stored["command"] == "fit":
        logits = Ensemble.load(directory.path).logits(split)
    else:
        logits = _logits_of_run(directory, stored, result, split, prefix)
    classes = data["classes"]
    rows = [["prediction", *(f"p_{name}" for name in classes)]] + [
        [classes[best], *(float(f"{p:.9g}") for p in row)]
        for best, row in zip(logits.argmax(1), special.softmax(logits, axis=1), strict=True)
    ]
    if ids:  # A folder has no order that a user could line these rows up with.
        rows = [[*row, name] for row, name in zip(rows, [ids[0], *ids[1]], strict=True)]
    return exports.as_csv(rows)


def _logits_of_run(
    directory: RunDirectory, stored: Record, result: Record, split: Split, prefix: str
) -> np.ndarray:
    saved = checkpoints.restore(directory.path / "checkpoints")
    if saved is None or saved[1]["step"] != result["steps"]:
        raise InputError(f"The final checkpoint of {directory.path} is missing or damaged.")
    config, scaling = Config(**stored["config"]), Scaling.from_json(stored["data"]["scaling"])
    classes = len(stored["data"]["classes"])
    program = Program.of(config, split.example_shape, classes, devices.axis_name())
    numbers = Numbers.of(config, scaling)
    shapes = jax.eval_shape(functools.partial(step.initial_state, program), numbers)
    shapes, name = {part: shapes[part] for part in step.MODEL}, prefix.rstrip("_")
    model = checkpoints.unflatten({name: shapes} if name else shapes, saved[0])
    state, numbers = devices.replicate((model[name] if name else model, numbers))
    outputs = evaluation.logits(config, program, numbers, state, scaling, split)
    return per_class(outputs.astype(np.float64) - result.get(f"{prefix}threshold", 0.0))
