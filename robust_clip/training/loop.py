"""The one training loop: a job in, something that predicts out. It touches no file.

The devices take steps in bursts, and none passes the end of an epoch. After each burst, `train`
adds up the tallies. At the end of an epoch it writes a record into the history, and keeps the
weights if they are the best so far. Then it shows the observer the state, and stops if asked to.
"""

import dataclasses
import functools
import math
import time

import jax
import jax.numpy as jnp
import numpy as np

from robust_clip._src.errors import DivergenceError, InputError
from robust_clip._src.progress_bar import ProgressBar
from robust_clip.models.model import Tree
from robust_clip.training import calls, cluster, devices, feed, method_state, signals
from robust_clip.training.classifier import Classifier
from robust_clip.training.evaluation import Evaluator
from robust_clip.training.job import Job
from robust_clip.training.named_arrays import Arrays, flatten, unflatten
from robust_clip.training.step import TALLIES, Program, TrainState, initial_state

# What was measured at the end of one epoch. A mean over no examples is None.
Metrics = dict[str, float | None]


def _no_tallies() -> dict[str, float]:
    return dict.fromkeys(TALLIES, 0)


@dataclasses.dataclass
class Progress:
    """All that a run needs to go on, besides the arrays of its state.

    Attributes:
      step: How many steps have been taken.
      seconds: The time that they took, over all attempts.
      tallies: The sums of this epoch so far.
      history: The metrics of each finished epoch.
      damaged: The names of the training pictures that could not be read.
    """

    step: int = 0
    seconds: float = 0.0
    tallies: dict[str, float] = dataclasses.field(default_factory=_no_tallies)
    history: list[Metrics] = dataclasses.field(default_factory=list)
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
    """A progress bar that follows the loop."""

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
      test_predictions: The labels that `classifier` gives the test examples.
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
    observer = observer or Observer()
    saved, progress = resume or ({}, Progress())
    plan, program = job.plan, devices.replicate(job.program)
    state = _restore(job, saved) if progress.step else _start(job, program)
    selected = {name: array for name, array in saved.items() if name.startswith("selected")}
    started = time.monotonic() - progress.seconds
    evaluator = Evaluator(job, program.network)
    end_epoch = functools.partial(_call_end_epoch, job, evaluator)
    predicted = None

    for burst in calls.of_job(job, program, state, progress.step, observer.signal, end_epoch):
        state = burst.state
        tallies, signal = devices.fetch((burst.tallies, burst.signal))
        _count(progress, burst.steps, tallies)

        is_last = progress.step == plan.steps
        if is_last or progress.step % plan.steps_per_epoch == 0:
            epoch = math.ceil(progress.step / plan.steps_per_epoch)
            record: Metrics = {"epoch": epoch, "step": progress.step}
            record |= _training_metrics(job, progress.tallies, burst)
            if is_last or epoch % job.schedule.eval_every == 0:
                scores, predicted = _evaluate(job, evaluator, state)
                record |= scores
            progress.tallies = _no_tallies()
            progress.history.append(record)
            if job.data.validation:
                selected |= _weights_if_best(progress.history, job.target.metric, state)
        progress.seconds = time.monotonic() - started

        stop = int(signal)
        if not stop and jax.process_count() == 1:  # It need not wait for others to agree.
            stop = observer.signal()
        is_final = is_last or bool(stop)
        _note_damage(job, progress, is_final)
        observer.stepped(progress, state, selected, final=is_final)
        if stop:
            raise signals.saved_and_stopped(progress.step, stop)

    if predicted is None:  # The run was resumed after its last step.
        predicted = _evaluate(job, evaluator, state)[1]
    # The method's state may be too large to copy.
    state = devices.fetch(state._replace(method=()))._replace(method=devices.view(state.method))
    threshold = progress.history[-1].get("threshold") or 0.0
    classifier = Classifier(job.model, state.weights, job.data.scaling, job.target, threshold)
    return Trained(classifier, state, selected, progress, predicted)


# The first state.

_initialize = devices.on_each(initial_state)


def state_shapes(job: Job) -> TrainState:
    """The shape and type of each array of a job's state."""
    shapes = jax.eval_shape(initial_state, job.program, feed.sample(job))
    return shapes._replace(method=job.method_shapes, examples=_blank_example_history(job))


def _blank_example_history(job: Job) -> np.ndarray | None:
    return np.zeros((len(job.data.train), 3), np.float32) if job.example_history else None


def _start(job: Job, program: Program) -> TrainState:
    state: TrainState = _initialize(program, devices.replicate(feed.sample(job)))
    if job.start_from:
        weights = job.start_from(devices.fetch(state.weights))
        average = devices.replicate(weights) if state.ema else None
        state = state._replace(**devices.replicate(weights), ema=average)
    examples = devices.replicate(_blank_example_history(job)) if job.example_history else None
    return state._replace(method=method_state.first(job), examples=examples)


def _restore(job: Job, saved: Arrays) -> TrainState:
    shapes = state_shapes(job)
    if saved:
        state = unflatten(shapes, saved)
    else:  # This is not the first process, whose arrays take the place of these.
        state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    rest = devices.replicate(cluster.share_arrays(state._replace(method=())))
    return rest._replace(method=method_state.replicate(state.method))


# After each burst.


def _count(progress: Progress, steps: int, tallies: list[jax.Array]) -> None:
    progress.step += steps
    for of_call in tallies:
        for name, value in zip(TALLIES, of_call.tolist(), strict=True):
            progress.tallies[name] += value
    if not math.isfinite(progress.tallies["loss"]):
        raise DivergenceError(
            f"The loss is not finite by step {progress.step:,}, so training has diverged. "
            "Try a lower --learning_rate, or add --global_tau=1."
        )


def _note_damage(job: Job, progress: Progress, is_final: bool) -> None:
    """Each process reads its own share of the pictures, so at the end they pool what they met."""
    if job.data.damage:
        names = job.data.damage.names()
        if is_final:
            names = cluster.collect(names)
        progress.damaged = sorted({*progress.damaged, *names})


# After each epoch.


def _call_end_epoch(job: Job, evaluator: Evaluator, state: TrainState, epoch: int) -> TrainState:
    """Calls the method's `end_epoch`, if it has one, on the host. Epochs count from 1."""
    end_epoch = getattr(job.method, "end_epoch", None)
    if end_epoch is None:
        return state
    before = jax.tree.map(jnp.asarray, devices.view(state.method))
    predict = functools.partial(evaluator.predict_training_rows, state.weights)
    after = end_epoch(predict, epoch, before)
    if _describe_shapes(after) != _describe_shapes(before):
        raise InputError(
            f"The method's end_epoch was given the state {_describe_shapes(before)}, and gave "
            f"{_describe_shapes(after)}. It must return a state of the same shapes."
        )
    if not jax.tree.leaves(after):
        return state
    after = jax.tree.map(lambda new, old: np.asarray(new, old.dtype), after, before)
    # Plain Python may draw at random, so every process takes the first one's result.
    return state._replace(method=method_state.replicate(after))


def _describe_shapes(state: Tree) -> Tree:
    return jax.tree.map(lambda leaf: f"array{list(np.shape(leaf))}", state)


def _training_metrics(job: Job, tallies: dict[str, float], last: calls.Burst) -> Metrics:
    """The means of an epoch's tallies, and what the clip and the method have measured themselves.

    Accuracy is agreement with the given label, right or wrong.
    """

    def mean(total: float, count: float) -> float | None:
        return total / count if count else None

    examples, corrupted = tallies["examples"], tallies["corrupted"]
    intact_correct = tallies["correct"] - tallies["corrupted_correct"]
    found = {
        "train_loss": mean(tallies["loss"], examples),
        "train_accuracy": mean(tallies["correct"], examples),
        "train_accuracy_intact": mean(intact_correct, examples - corrupted),
        "train_accuracy_corrupted": mean(tallies["corrupted_correct"], corrupted),
        "clipped_fraction": mean(tallies["clipped"], examples),
    }
    if not math.isnan(last.learning_rate):  # A user's optimiser may keep it to itself.
        found["learning_rate"] = last.learning_rate
    if job.optimizer.clip.automatic:
        clip = devices.fetch(last.state.optimizer["clip"])
        found["tau"] = float(clip.tau)
        if job.optimizer.clip.counts_disputes:
            found["disputed_fraction"] = float(clip.disputed)
    if metrics := getattr(job.method, "metrics", None):
        of_method = metrics(devices.view(last.state.method))
        found |= {name: float(value) for name, value in of_method.items()}
    return found


def _evaluate(
    job: Job, evaluator: Evaluator, state: TrainState
) -> tuple[dict[str, float], np.ndarray | None]:
    scores, predicted = evaluator.evaluate(state.weights)
    if state.ema and job.evaluate_average:
        averaged = evaluator.evaluate(state.ema)[0]
        scores |= {f"ema_{name}": value for name, value in averaged.items()}
    return scores, predicted


# The best epoch is the one that does best on the noisy validation split. The weights have one, and
# their moving average has another, whose names have the prefix "ema_".


def best_epoch_metrics(history: list[Metrics], metric: str) -> Metrics:
    """The test metrics of the best epochs, if there are any, under names with `selected_`."""
    found: Metrics = {}
    for prefix in ("", "ema_"):
        if best := _best_epoch(history, f"{prefix}validation_{metric}"):
            names = "test_", "threshold", "logit_scale", f"validation_{metric}"
            kept = tuple(prefix + name for name in names)
            found[f"selected_{prefix}epoch"] = best["epoch"]
            found |= {f"selected_{name}": best[name] for name in best if name.startswith(kept)}
    return found


def _weights_if_best(history: list[Metrics], metric: str, state: TrainState) -> Arrays:
    """Whichever of the present weights the newest record shows to be the best so far."""
    kept: dict[str, Tree] = {}
    if _best_epoch(history, f"validation_{metric}") is history[-1]:
        kept["selected"] = state.weights
    if _best_epoch(history, f"ema_validation_{metric}") is history[-1]:
        kept["selected_ema"] = state.ema
    return flatten(devices.fetch(kept))


def _best_epoch(history: list[Metrics], name: str) -> Metrics | None:
    """The first record with the highest value of this metric. NaN is never the highest."""
    best, highest = None, -math.inf
    for record in history:
        value = record.get(name)
        if value is not None and value > highest:
            best, highest = record, value
    return best
