"""Scores a model on every example of a split."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from robust_clip import metrics
from robust_clip._src.errors import DivergenceError, listing
from robust_clip._src.margins import per_class
from robust_clip.data.dataset import Split
from robust_clip.models.model import Inputs, Weights
from robust_clip.targets import calibration
from robust_clip.training import classifier, devices
from robust_clip.training.job import Job


def scores(logits: np.ndarray, labels: np.ndarray, prefix: str) -> dict[str, float]:
    """Accuracy, balanced accuracy and, for two classes, AUC."""
    predicted = logits.argmax(1)
    found = {
        f"{prefix}_accuracy": float(np.mean(predicted == labels)),
        f"{prefix}_balanced_accuracy": metrics.balanced_accuracy(predicted, labels),
    }
    return found | (
        {f"{prefix}_auc": metrics.auc(logits[:, 1], labels)} if logits.shape[1] == 2 else {}
    )


class Evaluator:
    """Scores a job's replicated weights. An accelerator keeps the splits that fit, once sent."""

    def __init__(self, job: Job, network: classifier.Network) -> None:
        self._job, self._network = job, network
        self._kept: dict[str, list[Inputs]] = {}

    def evaluate(self, weights: Weights) -> tuple[dict[str, float], np.ndarray | None]:
        """The test and validation metrics, and the test predictions."""
        data, predicted = self._job.data, None
        found: dict[str, float] = {}
        # AUC training fixes no threshold, so the training labels do.
        if self._job.objective.pairs and (data.test or data.validation):
            outputs = self._outputs(weights, "train")[:, 0]
            found["threshold"] = metrics.best_threshold(outputs, data.train.labels)

        @functools.cache
        def logits(name: str) -> np.ndarray:
            return per_class(self._outputs(weights, name) - found.get("threshold", 0.0))

        if data.calibration:
            held = logits("calibration" if data.held_out else "validation")
            balanced = self._job.objective.balanced
            found["logit_scale"] = calibration.logit_scale(held, data.calibration.labels, balanced)
        if data.test is not None:
            found |= scores(logits("test"), data.test.labels, "test")
            scaled = found.get("logit_scale", 1) * logits("test")
            found |= {
                f"test_{k}": v for k, v in calibration.scores(scaled, data.test.labels).items()
            }
            predicted = logits("test").argmax(1)
        if data.validation is not None:
            found |= scores(logits("validation"), data.validation.labels, "validation")
        return found, predicted

    def predict_training_rows(self, weights: Weights, features: bool = False) -> np.ndarray:
        """Logits, or the last layer's inputs. Of several networks, each keeps its own."""
        if features:
            return self._run(classifier.last_inputs, weights, "train")
        return per_class(self._run(classifier.separate_outputs, weights, "train"))

    def _outputs(self, weights: Weights, name: str) -> np.ndarray:
        found = self._run(classifier.combined_outputs, weights, name)
        return classifier.as_scores(found).astype(np.float64)

    def _run(self, reading: classifier.Reading, weights: Weights, name: str) -> np.ndarray:
        split: Split = getattr(self._job.data, name)
        stacks = classifier.stacks(self._job.model, self._job.data.scaling, split)
        if name not in self._kept and devices.can_keep(len(split) * split.example_bytes):
            self._kept[name] = [devices.place(stack) for stack in stacks]
        inputs = self._kept.get(name, stacks)
        found = classifier.read(reading, self._network, weights, inputs, split)
        if not np.isfinite(found).all():
            raise DivergenceError(
                "The model's outputs are not finite. Try a lower --learning_rate."
            )
        return found


def by_class(predicted: np.ndarray, labels: np.ndarray, classes: Sequence[str]) -> dict[str, Any]:
    """Each class's recall on the test set, and a warning for any class that is lost."""
    present = np.bincount(labels, minlength=len(classes)).tolist()
    right = np.bincount(labels, predicted == labels, len(classes)).tolist()
    recall = {name: right[i] / present[i] if present[i] else None for i, name in enumerate(classes)}
    lost = [repr(classes[index]) for index in np.setdiff1d(labels, predicted)]
    warning = (
        f"{len(lost)} of the {len(classes)} classes {'is' if len(lost) == 1 else 'are'} never "
        f"predicted on the test set: {listing(lost)}."
    )
    return {"test_recall": recall, "warnings": [warning] if lost else []}
