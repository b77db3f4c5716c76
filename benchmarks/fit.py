"""`fit` beside cleanlab's CleanLearning, on tables with drawn noise and on CIFAR-10N's human noise.

The peer is the best of up to four models for each measure in each cell, picked in hindsight.
Tables are split 75/25, and clean labels are used only for scoring. It needs the `benchmark` extra.
"""

import dataclasses
import itertools
import pathlib
import time
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.neural_network import MLPClassifier

import robust_clip as rc
from robust_clip._errors import InputError
from robust_clip._random import stream
from robust_clip._settings import BOOLEAN, COUNT, TEXT
from robust_clip.cli import runtime
from robust_clip.cli.experiment import Experiment
from robust_clip.data import splits
from robust_clip.data.dataset import Split
from robust_clip.features.pipeline import load
from robust_clip.features.scaling import Scaling
from robust_clip.fitting.cross_validation import CrossValidation, Trial
from robust_clip.runs import storage

TABLES = ("spambase", "dna", "satellite", "letter")
CELLS = [
    *itertools.product(TABLES, ("0", "0.2", "0.4")),
    ("cifar10n", "aggregate"),
    ("cifar10n", "worst"),
]


@dataclasses.dataclass(frozen=True)
class Problem:
    train: Split
    wrong: np.ndarray
    test: Split
    classes: int
    seed: int

    def score(self, predicted: np.ndarray, suspicion: np.ndarray) -> dict[str, Any]:
        precision = average_precision_score(self.wrong, suspicion) if self.wrong.any() else None
        return {"accuracy": 100 * np.mean(predicted == self.test.labels), "precision": precision}


def problem(folder: pathlib.Path, name: str, noise: str, seed: int, size: int | None) -> Problem:
    if name == "cifar10n":
        path = str(folder / "cifar10n_embeddings.npz")
        data = load(path, label="y_train_clean")
        clean, test = data.train, data.test or data.train
        labels = load(
            path, label="y_train" if noise == "worst" else "y_train_aggregate"
        ).train.labels
    else:
        data = load(str(folder / "tables" / f"{name}.csv"))
        kept, held = splits.hold_out(data.train.labels, 0.25, stream(seed, "benchmark"))
        clean, test = data.train.take(kept), data.train.take(held)
        labels = rc.noise.symmetric(clean.labels, len(data.classes), float(noise), seed)
    rows = np.sort(splits.stratified_order(labels, stream(seed, "size"))[:size])
    wrong = (labels != clean.labels)[rows]
    return Problem(clean.relabel(labels).take(rows), wrong, test, len(data.classes), seed)


def ours(case: Problem, twins_too: bool) -> dict[str, Any]:
    """The whole of `fit`, then its recipes again with the clip taken out, and plain CE alone."""
    jax.clear_caches()  # A user's one fit pays for compilation, so every timed one does.
    started = time.perf_counter()
    folds = CrossValidation(case.train, case.classes, seed=case.seed)

    def measure(chosen: list[Trial]) -> dict[str, Any]:
        model, judged = folds.assemble(chosen, folds.weigh(chosen)), folds.judge(chosen)
        seconds, error = time.perf_counter() - started, judged.noise_rate - case.wrong.mean()
        scores = case.score(model.logits(case.test).argmax(1), judged.scores)
        return scores | {"seconds": seconds, "noise_error": 100 * error}

    trials = folds.run()
    results = {"fit": measure(trials), "plain_ce": measure(trials[:1])}
    unclipped = [trial for trial in trials if not trial.candidate.clip]
    if not twins_too:
        return results
    twins = [dataclasses.replace(t.candidate, clip=False) for t in trials if t.candidate.clip]
    return results | {"no_clipping": measure(unclipped + folds.try_all(twins))}


def peers(case: Problem) -> dict[str, Any]:
    try:
        from cleanlab.classification import CleanLearning  # noqa: PLC0415 - it is an extra.
    except ImportError as error:
        raise InputError("The peer needs the `benchmark` extra; or pass --nopeer.") from error
    scaling, results = Scaling.fit(case.train), {}
    x, x_test = (scaling.on_host(split.features(slice(None))) for split in (case.train, case.test))
    models = {
        "logistic": LogisticRegression(max_iter=1000),
        # The size of our own networks, with early stopping as its guard against the noise.
        "mlp": MLPClassifier((128, 128), early_stopping=True, random_state=case.seed),
        "boosting": HistGradientBoostingClassifier(random_state=case.seed),
        "forest": RandomForestClassifier(n_jobs=-1, random_state=case.seed),
    }
    for name, model in list(models.items())[: 2 if x.shape[1] > 300 else 4]:
        started = time.perf_counter()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # One job, because cleanlab would otherwise fork a process that JAX has threaded.
            peer = CleanLearning(model, seed=case.seed, find_label_issues_kwargs={"n_jobs": 1})
            peer.fit(x, case.train.labels)
        results[name] = {"seconds": time.perf_counter() - started}
        quality = peer.get_label_issues()["label_quality"].to_numpy()
        results[name] |= case.score(peer.predict(x_test), -quality)
    return results


def summarize(name: str, noise: str, trials: list[dict[str, Any]]) -> dict[str, Any]:
    def mean(side: str, method: str, measure: str) -> float:
        values = [trial[side].get(method, {}).get(measure) for trial in trials]
        return np.nan if None in values else round(float(np.mean(values)), 3)

    def over_peers(measure: str) -> Iterator[float]:
        return (mean("peers", method, measure) for method in trials[0]["peers"])

    row: dict[str, Any] = {"dataset": name, "noise": noise, "seeds": len(trials)}
    for measure in ("accuracy", "precision"):
        row[measure] = mean("ours", "fit", measure)
        row[f"peer_{measure}"] = max(over_peers(measure), default=np.nan)
    row |= {f"{m}_accuracy": mean("ours", m, "accuracy") for m in ("no_clipping", "plain_ce")}
    row["noise_error"] = mean("ours", "fit", "noise_error")
    # Only the first seed is timed, so that the others may share the machine.
    peer_seconds = sum(peer["seconds"] for peer in trials[0]["peers"].values())
    row["seconds"] = round(trials[0]["ours"]["fit"]["seconds"], 1)
    return row | {"peer_seconds": round(peer_seconds, 1)}


def main(arguments: list[str]) -> None:
    experiment = Experiment(__file__, __doc__, trains=False)
    flags = experiment.flags
    flags.define("data_dir", TEXT, "Holds tables/NAME.csv and cifar10n_embeddings.npz.")
    flags.define("datasets", TEXT, "Which to run.", ",".join([*TABLES, "cifar10n"]))
    flags.define("seeds", TEXT, "Which to run; finished ones are reported too.", "0,1,2")
    flags.define("rows", COUNT, "Trains on only this many rows of each data set.")
    flags.define("peer", BOOLEAN, "With --nopeer, run only our side.", True)
    flags.define("unclipped", BOOLEAN, "With --nounclipped, skip the recipes without a clip.", True)
    experiment.parse(arguments)
    flags.require("data_dir")
    jax.config.update("jax_enable_compilation_cache", False)
    rows, title = flags["rows"], f"fit_{flags['rows']}_rows" if flags["rows"] else "fit"
    folder, store = pathlib.Path(flags["data_dir"]), experiment.workdir / f"{title}_benchmark"
    store = store if flags["peer"] else store / "without_peer"
    cells = [cell for cell in CELLS if cell[0] in flags["datasets"].split(",")]
    cells, seeds = (cells[1:2], ["0"]) if experiment.quick else (cells, flags["seeds"].split(","))
    for seed, (name, noise) in itertools.product(seeds, cells):
        if not (path := store / f"{name}_{noise}_{seed}.json").exists():
            case = problem(folder, name, noise, int(seed), 100 if experiment.quick else rows)
            storage.write_json(
                path,
                {
                    "ours": ours(case, flags["unclipped"]),
                    "peers": peers(case) if flags["peer"] else {},
                },
            )
            print(f"Finished {path.stem}", flush=True)
    found = {cell: sorted(store.glob("{}_{}_*.json".format(*cell))) for cell in CELLS}
    trials = {
        cell: [storage.read_json(path) or {} for path in paths] for cell, paths in found.items()
    }
    experiment.save_table(title, [summarize(*cell, done) for cell, done in trials.items() if done])


if __name__ == "__main__":
    runtime.run(main)
