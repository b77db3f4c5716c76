"""Scores a model on every example of a split."""

import math

import jax
import numpy as np

from robust_clip import metrics
from robust_clip._errors import DivergenceError
from robust_clip.data.dataset import Split
from robust_clip.features.scaling import Scaling
from robust_clip.training import devices, feed, objectives
from robust_clip.training.program import Numbers, Program
from robust_clip.training.step import MODEL, State
from robust_clip.workflows.config import Config
from robust_clip.workflows.task import Task

METRIC_OF = {"accuracy": "accuracy", "ber": "balanced_accuracy", "auc": "auc"}


def logits(
    config: Config, program: Program, numbers: Numbers, state: State, scaling: Scaling, split: Split
) -> np.ndarray:
    """The outputs for a whole split, in order, on every process."""
    # Small batches keep a convolution's windows in a CPU's cache.
    per_device = 32 if jax.default_backend() == "cpu" and len(split.example_shape) > 1 else 256
    batch_size = per_device * jax.device_count()
    needed = math.ceil(len(split) / batch_size)
    calls = math.ceil(needed / max(1, feed.examples_per_call(config, split) // batch_size))
    rows = np.resize(np.arange(len(split)), (calls, math.ceil(needed / calls), batch_size))
    stacks = (feed.features(split, scaling, devices.local_share(part)) for part in rows)
    run, state = devices.evaluator(program), {name: state[name] for name in MODEL}
    outputs = np.stack([devices.fetch(run(state, numbers, x)) for x in stacks])
    return outputs.reshape(rows.size, -1)[: len(split)]


def evaluate(task: Task, program: Program, numbers: Numbers, state: State) -> dict[str, float]:
    """Test and validation metrics, and with `ema_` before their names those of the average."""
    scores = _scores(task, program, numbers, state)
    if program.ema:
        scores |= {f"ema_{k}": v for k, v in _scores(task, program, numbers, state["ema"]).items()}
    return scores


def _scores(task: Task, program: Program, numbers: Numbers, state: State) -> dict[str, float]:
    """AUC training fixes no threshold, so the training labels do."""

    def outputs(split: Split) -> np.ndarray:
        values = logits(task.config, program, numbers, state, task.scaling, split)
        if not np.isfinite(values).all():
            raise DivergenceError(
                "The model's outputs are not finite. Try a lower --learning_rate."
            )
        return values

    scores = {}
    if task.config.objective == "auc":
        scores["threshold"] = metrics.best_threshold(outputs(task.train)[:, 0], task.train.labels)
    for name, split in (("test", task.test), ("validation", task.validation)):
        if split is not None:
            values = outputs(split)
            predicted = objectives.predictions(values, scores.get("threshold", 0.0))
            scores[f"{name}_accuracy"] = float(np.mean(predicted == split.labels))
            scores[f"{name}_balanced_accuracy"] = metrics.balanced_accuracy(predicted, split.labels)
            if program.num_classes == 2:
                scores[f"{name}_auc"] = metrics.auc(values[:, 0], split.labels)
    return scores
