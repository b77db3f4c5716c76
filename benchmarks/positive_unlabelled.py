"""Learns from rows that are marked positive and rows that have no label, on spambase and MNIST.

A random share of the positive rows is marked, and every other row is given the label 0. Each risk
trains the same small network in the same way, and is scored on true test labels: at the last step,
and at the check with the best AUC on held-out given labels.
"""

import dataclasses
import functools
import pathlib
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from resuming import kept_json
from scipy import special
from scripting import Experiment, ScriptFlags
from sklearn import metrics

import robust_clip as rc
from robust_clip._src.fields import Flag, Text
from robust_clip._src.randomness import stream
from robust_clip.cli import runtime
from robust_clip.data.features.pipeline import load
from robust_clip.reports.summary import mean_and_error

MARKED, WIDTH, BATCH, SEEDS, MNIST_ROWS = 0.2, 100, 500, 3, 15_000
CHECKS, STEPS_PER_CHECK = 40, 50
ADAM, AUTO = optax.adam(1e-3), rc.auto_sigmoid_cross_entropy()
TRUE_LABELS, CLIPPED = "cross-entropy, true labels", "automatic tau"
# Calls a row positive where it is likelier to be marked than the average row is.
MOVED = "cross-entropy, threshold moved"


def _cross_entropy(scores: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.sigmoid_binary_cross_entropy(scores, labels).mean()


RISKS: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "cross-entropy": _cross_entropy,
    MOVED: _cross_entropy,
    "balanced, cross-entropy": functools.partial(rc.ber_risk, rc.losses.cross_entropy()),
    "balanced, sigmoid": functools.partial(rc.ber_risk, rc.losses.sigmoid()),
    "balanced, barrier hinge": functools.partial(rc.ber_risk, rc.losses.barrier_hinge()),
    TRUE_LABELS: _cross_entropy,
}
Rows = tuple[np.ndarray, np.ndarray]
Params = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(ScriptFlags):
    data_dir: Annotated[Text, Flag("Holds tables/spambase.csv and mnist/.")] = "data"


def spambase(folder: pathlib.Path) -> Rows:
    table = pd.read_csv(folder / "tables/spambase.csv").drop_duplicates()
    is_spam = table.pop("label").to_numpy(int)
    x = np.log1p(table.to_numpy(np.float32))
    return (x - x.mean(0)) / x.std(0), is_spam


def mnist(folder: pathlib.Path) -> Rows:
    """Even digits are positive."""
    images = load("mnist", str(folder)).train
    rows = np.arange(min(len(images), MNIST_ROWS))
    x = images.features(rows).reshape(len(rows), -1).astype(np.float32) / 255
    return x, 1 - images.labels[rows] % 2


def network(params: Params, x: jax.Array) -> jax.Array:
    return jax.nn.relu(x @ params["hidden"] + params["biases"]) @ params["output"] + params["bias"]


@functools.partial(jax.jit, static_argnums=0)
def advance(method: str, state: Any, x: jax.Array, y: jax.Array, batches: jax.Array) -> Any:
    def loss_fn(params: Params, clip: Any, rows: jax.Array) -> tuple[jax.Array, Any]:
        scores = network(params, x[rows])
        if method != CLIPPED:
            return RISKS[method](scores, y[rows]), clip
        losses, clip = AUTO.apply(scores, y[rows], clip)
        return losses.mean(), clip

    def step(state: Any, rows: jax.Array) -> tuple[Any, None]:
        params, moments, clip = state
        grads, clip = jax.grad(loss_fn, has_aux=True)(params, clip, rows)
        updates, moments = ADAM.update(grads, moments)
        return (optax.apply_updates(params, updates), moments, clip), None

    return jax.lax.scan(step, state, batches)[0]


def run(data: Rows, method: str, seed: int, checks: int) -> dict[str, float]:
    (x, truth), random = data, stream(seed, "positive and unlabelled")
    test, held_out, train = np.split(random.permutation(len(x)), [len(x) // 5, 2 * len(x) // 5])
    marked = truth * (random.rand(len(x)) < MARKED)
    params = {
        "hidden": jnp.asarray(random.randn(x.shape[1], WIDTH) / np.sqrt(x.shape[1])),
        "biases": jnp.zeros(WIDTH),
        "output": jnp.asarray(random.randn(WIDTH) / np.sqrt(WIDTH)),
        "bias": jnp.zeros(()),
    }
    labels = truth if method == TRUE_LABELS else marked
    threshold = special.logit(labels[train].mean()) if method == MOVED else 0
    state, on_device, history = (params, ADAM.init(params), AUTO.init()), jnp.asarray(x), []
    for batches in random.choice(train, (checks, STEPS_PER_CHECK, BATCH)):
        state = advance(method, state, on_device, labels, batches)
        history.append(np.asarray(network(state[0], on_device)))
    best = max(history, key=lambda s: metrics.roc_auc_score(labels[held_out], s[held_out]))
    found = {}
    for when, scores in {"last": history[-1][test], "stopped": best[test]}.items():
        balanced = metrics.balanced_accuracy_score(truth[test], scores > threshold)
        found[f"{when}_balanced_accuracy"] = 100 * balanced
        found[f"{when}_auc"] = 100 * metrics.roc_auc_score(truth[test], scores)
    return found


def measure(experiment: Experiment[Flags]) -> Iterator[dict[str, object]]:
    seeds, checks = (1, 1) if experiment.quick else (SEEDS, CHECKS)
    for read in (spambase, mnist):
        name, data = read.__name__, read(pathlib.Path(experiment.flags.data_dir))
        for method in (CLIPPED, *RISKS):
            folder = experiment.workdir / "unlabelled" / name / method
            runs = [
                kept_json(
                    folder / f"{seed}.json", functools.partial(run, data, method, seed, checks)
                )
                for seed in range(seeds)
            ]
            row: dict[str, object] = {"data": name, "method": method}
            for metric in runs[0]:
                row[metric], row[f"{metric}_stderr"] = mean_and_error([r[metric] for r in runs])
            yield row


def main(arguments: list[str]) -> None:
    experiment = Experiment(__file__, __doc__, Flags, arguments)
    experiment.save_table("positive_unlabelled", list(measure(experiment)))


if __name__ == "__main__":
    runtime.run(main)
