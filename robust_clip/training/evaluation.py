"""Runs a model on every example of a job's splits, and has the target score it."""

import functools
from typing import Literal

import numpy as np

from robust_clip._src.errors import DivergenceError
from robust_clip.data.dataset import Split
from robust_clip.models.model import Inputs, Weights
from robust_clip.training import classifier, devices
from robust_clip.training.job import Job

# An attribute of `job.Data`.
SplitName = Literal["train", "calibration", "validation", "test"]


class Evaluator:
    """Scores a job's replicated weights. An accelerator keeps the splits that fit, once sent."""

    def __init__(self, job: Job, network: classifier.Network) -> None:
        self._job, self._network = job, network
        self._kept: dict[SplitName, list[Inputs]] = {}

    def evaluate(self, weights: Weights) -> tuple[dict[str, float], np.ndarray | None]:
        """The test and validation metrics, and the test predictions."""
        data, target = self._job.data, self._job.target
        outputs = functools.partial(self._run, classifier.combined_outputs, weights)
        found: dict[str, float] = {}
        threshold, scale, predicted = None, 1.0, None
        if data.test or data.validation:
            threshold = target.threshold(lambda: outputs("train"), data.train.labels)
        if threshold is not None:
            found["threshold"] = threshold

        @functools.cache
        def logits(name: SplitName) -> np.ndarray:
            return target.decision_logits(outputs(name), threshold or 0.0)

        if data.calibration:
            held = logits("calibration" if data.held_out else "validation")
            scale = found["logit_scale"] = target.logit_scale(held, data.calibration.labels)
        if data.test is not None:
            scores = target.metrics(logits("test"), data.test.labels)
            scores |= target.probability_metrics(scale * logits("test"), data.test.labels)
            found |= {f"test_{name}": value for name, value in scores.items()}
            predicted = target.predict(logits("test"))
        if data.validation is not None:
            scores = target.metrics(logits("validation"), data.validation.labels)
            found |= {f"validation_{name}": value for name, value in scores.items()}
        return found, predicted

    def predict_training_rows(self, weights: Weights, features: bool = False) -> np.ndarray:
        """Logits, or the last layer's inputs. Of several networks, each keeps its own."""
        if features:
            return self._run(classifier.last_inputs, weights, "train")
        return self._job.target.logits(self._run(classifier.separate_outputs, weights, "train"))

    def _run(self, readout: classifier.Readout, weights: Weights, name: SplitName) -> np.ndarray:
        split: Split = getattr(self._job.data, name)
        stacks = classifier.stacks(self._job.model, self._job.data.scaling, split)
        if name not in self._kept and devices.can_keep(len(split) * split.example_bytes):
            self._kept[name] = [devices.place(stack) for stack in stacks]
        inputs = self._kept.get(name, stacks)
        found = classifier.read(readout, self._network, weights, inputs, split)
        if not np.isfinite(found).all():
            raise DivergenceError(
                "The model's outputs are not finite. Try a lower --learning_rate."
            )
        return found
