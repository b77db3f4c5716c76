"""The one training loop: a job in, something that predicts out. It touches no file."""

import dataclasses
import functools
import math
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from robust_clip._src.errors import DivergenceError, InputError
from robust_clip._src.progress_bar import ProgressBar
from robust_clip.models.model import Tree
from robust_clip.training import (
    calls,
    cluster,
    devices,
    evaluation,
    feed,
    method_state,
    signals,
    step,
)
from robust_clip.training.classifier import Classifier
from robust_clip.training.evaluation import Evaluator
from robust_clip.training.job import Job
from robust_clip.training.named_arrays import Arrays, flatten, unflatten
from robust_clip.training.step import TALLIES, Program, TrainState

Record = dict[str, Any]


@dataclasses.dataclass
class Progress:
    """All that a run needs to go on, besides the arrays of its state."""

    step: int = 0
    seconds: float = 0.0
    tallies: dict[str, float] = dataclasses.field(default_factory=lambda: dict.fromkeys(TALLIES, 0))
    history: list[Record] = dataclasses.field(default_factory=list)
    damaged: list[str] = dataclasses.field(default_factory=list)


class Observer:
    """Attaches saving, display and stopping to the loop. This one does nothing."""

    def signal(self) -> int:
        """The number of a signal that asks the run to stop, or 0."""
        return 0

    def stepped(self, progress: Progress, state: TrainState, selected: Arrays, final: bool) -> None:
        """Called after each burst of steps. `state` is replicated, and is valid only now.

        Args:
          progress: Its history gains a record at the end of each epoch.
          state: The weights, and the state of the optimiser and the method.
          selected: The weights of the best epoch so far, if there is a validation split.
          final: Whether the run ends or stops here.
        """


class StepBar(ProgressBar, Observer):
    """Follows the training loop."""

    def stepped(self, progress: Progress, state: TrainState, selected: Arrays, final: bool) -> None:
        if progress.history and "test_accuracy" in (record := progress.history[-1]):
            text = f"loss {record['train_loss']:.3f}, test accuracy {record['test_accuracy']:.1%}"
            self._bar.set_postfix_str(text, refresh=False)
        self.advance(progress.step - self._bar.n)


@dataclasses.dataclass(frozen=True)
class Trained:
    """The end of a run, on the host.

    Attributes:
      classifier: The model with the weights of the last step.
      state: Those weights, their average if any, and the state of the optimiser and the method.
      selected: The weights of the best epoch, if there is a validation split.
      progress: The history of metrics, among other things.
      test_predictions: The class that `classifier` gives each test example.
    """

    classifier: Classifier
    state: TrainState
    selected: Arrays
    progress: Progress
    test_predictions: np.ndarray | None


def train(
    job: Job, observer: Observer | None = None, resume: tuple[Arrays, Progress] | None = None
) -> Trained:
    """Trains to the end, from the start or from what an observer saved.

    Of several processes, each passes the progress, and only the first needs the arrays.
    """
    observer, plan, program = observer or Observer(), job.plan, devices.replicate(job.program)
    saved, progress = resume or ({}, Progress())
    state = _restore(job, saved) if progress.step else _start(job, program)
    selected = {name: array for name, array in saved.items() if name.startswith("selected")}
    started, predicted = time.monotonic() - progress.seconds, None
    evaluator = evaluation.Evaluator(job, program.network)
    end_epoch = functools.partial(run, job, evaluator)
    for burst in calls.of_job(job, program, state, progress.step, observer.signal, end_epoch):
        state, (tallies, signal) = burst.state, devices.fetch((burst.tallies, burst.signal))
        _count(progress, burst.steps, tallies)
        last = progress.step == plan.steps
        if last or not progress.step % plan.steps_per_epoch:
            epoch = math.ceil(progress.step / plan.steps_per_epoch)
            record = {"epoch": epoch, "step": progress.step} | _means(progress.tallies)
            if not math.isnan(burst.learning_rate):  # A user's optimiser may keep it to itself.
                record["learning_rate"] = burst.learning_rate
            record |= _readings(job, state)
            if last or epoch % job.schedule.eval_every == 0:
                scores, predicted = _evaluate(job, evaluator, state)
                record |= scores
            progress.tallies = Progress().tallies
            progress.history.append(record)
            if job.data.validation:
                selected |= weights_to_keep(progress.history, job.objective.metric, state)
        progress.seconds = time.monotonic() - started
        # A lone process need not wait for the next call to agree on stopping.
        stop = int(signal) or (observer.signal() if jax.process_count() == 1 else 0)
        if job.data.damage:
            names = job.data.damage.names()
            names = cluster.collect(names) if last or stop else names
            progress.damaged = sorted({*progress.damaged, *names})
        observer.stepped(progress, state, selected, final=last or bool(stop))
        if stop:
            raise signals.saved_and_stopped(progress.step, stop)
    if predicted is None:
        predicted = _evaluate(job, evaluator, state)[1]
    state = devices.fetch(state._replace(method=()))._replace(method=devices.view(state.method))
    threshold = progress.history[-1].get("threshold", 0.0)
    classifier = Classifier(job.model, state.weights, job.data.scaling, threshold)
    return Trained(classifier, state, selected, progress, predicted)


_initialize = devices.on_each(step.initial_state)


def state_shapes(job: Job) -> TrainState:
    """The shape and type of each array of a job's state."""
    shapes = jax.eval_shape(step.initial_state, job.program, feed.sample(job))
    return shapes._replace(method=job.method_shapes, examples=_no_history(job))


def _no_history(job: Job) -> np.ndarray | None:
    return np.zeros((len(job.data.train), 3), np.float32) if job.example_history else None


def _start(job: Job, program: Program) -> TrainState:
    state: TrainState = _initialize(program, devices.replicate(feed.sample(job)))
    if job.start_from:
        weights = job.start_from(devices.fetch(state.weights))
        average = devices.replicate(weights) if state.ema else None
        state = state._replace(**devices.replicate(weights), ema=average)
    examples = devices.replicate(_no_history(job)) if job.example_history else None
    return state._replace(method=method_state.first(job), examples=examples)


def _restore(job: Job, saved: Arrays) -> TrainState:
    shapes = state_shapes(job)
    if saved:
        state = unflatten(shapes, saved)
    else:
        state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    rest = devices.replicate(cluster.share_arrays(state._replace(method=())))
    return rest._replace(method=method_state.replicate(state.method))


def _count(progress: Progress, steps: int, tallies: Sequence[ArrayLike]) -> None:
    progress.step += steps
    for of_call in tallies:
        for name, value in zip(step.TALLIES, np.asarray(of_call).tolist(), strict=True):
            progress.tallies[name] += value
    if not math.isfinite(progress.tallies["loss"]):
        raise DivergenceError(
            f"The loss is not finite by step {progress.step:,}, so training has diverged. "
            "Try a lower --learning_rate, or add --global_tau=1."
        )


def _readings(job: Job, state: TrainState) -> Record:
    """What the clip and the method have measured for themselves."""
    readings = {}
    if job.optimizer.clip.automatic:
        clip = devices.fetch(state.optimizer["clip"])
        readings["tau"] = clip.tau
        if job.optimizer.clip.counts_disputes:
            readings["disputed_fraction"] = clip.disputed
    if metrics := getattr(job.method, "metrics", None):
        readings |= metrics(devices.view(state.method))
    return {name: float(value) for name, value in readings.items()}


def _evaluate(
    job: Job, evaluator: evaluation.Evaluator, state: TrainState
) -> tuple[Record, np.ndarray | None]:
    scores, predicted = evaluator.evaluate(state.weights)
    if state.ema and job.evaluate_average:
        averaged = evaluator.evaluate(state.ema)[0]
        scores |= {f"ema_{name}": value for name, value in averaged.items()}
    return scores, predicted


def _means(tallies: dict[str, float]) -> Record:
    """An epoch's training metrics. Accuracy is agreement with the given label, right or wrong."""

    def mean(total: float, count: float) -> float | None:
        return total / count if count else None

    examples, corrupted = tallies["examples"], tallies["corrupted"]
    intact_correct = tallies["correct"] - tallies["corrupted_correct"]
    return {
        "train_loss": mean(tallies["loss"], examples),
        "train_accuracy": mean(tallies["correct"], examples),
        "train_accuracy_intact": mean(intact_correct, examples - corrupted),
        "train_accuracy_corrupted": mean(tallies["corrupted_correct"], corrupted),
        "clipped_fraction": mean(tallies["clipped"], examples),
    }


def run(job: Job, evaluator: Evaluator, state: TrainState, epoch: int) -> TrainState:
    """The replicated state after `epoch`, which counts from 1 as the history's does."""
    end_epoch = getattr(job.method, "end_epoch", None)
    if end_epoch is None:
        return state
    before = jax.tree.map(jnp.asarray, devices.view(state.method))
    predict = functools.partial(evaluator.predict_training_rows, state.weights)
    after = end_epoch(predict, epoch, before)
    if describe_shapes(after) != describe_shapes(before):
        raise InputError(
            f"The method's end_epoch was given the state {describe_shapes(before)}, and gave "
            f"{describe_shapes(after)}. It must return a state of the same shapes."
        )
    if not jax.tree.leaves(after):
        return state
    after = jax.tree.map(lambda new, old: np.asarray(new, old.dtype), after, before)
    # Plain Python may draw at random, so every process takes the first one's result.
    return state._replace(method=method_state.replicate(after))


def describe_shapes(state: Tree) -> Tree:
    return jax.tree.map(lambda leaf: f"array{list(np.shape(leaf))}", state)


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
