"""`fit` beside scikit-learn's models, with and without cleanlab, on tables, text and photographs.

The peer is the best of up to eight set-ups for each measure in each cell, picked in hindsight.
Above 300 features only logistic regression and the MLP compete, and on text and photographs it is
logistic regression at two strengths, on TF-IDF or on the same vectors as ours. A peer's flags are
cleanlab's, or every row that it disputes. A table with no test split is split 75/25.
Clean labels are used only for scoring. It needs the `benchmark` extra.
"""

import dataclasses
import io
import itertools
import pathlib
import time
import warnings
from typing import Annotated, Any

import jax
import numpy as np
import pandas as pd
from fit_cells import GROUPS, Problem, problem
from scripting import Experiment, ScriptFlags
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.neural_network import MLPClassifier

import robust_clip as rc
from robust_clip._src.errors import InputError
from robust_clip._src.fields import Count, Flag, Text
from robust_clip.cli import runtime
from robust_clip.data.dataset import Split
from robust_clip.data.features import pipeline
from robust_clip.data.features.scaling import Scaling
from robust_clip.data.reading import Reading
from robust_clip.runs import formats, storage

Row = dict[str, Any]
MEASURES = ("accuracy", "precision", "f1")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(ScriptFlags):
    data_dir: Annotated[Text, Flag("Holds tables/, text/, crowd/, photos/ and the embeddings.")]
    cases: Annotated[
        Text | None, Flag("A folder of tables with a wrong_rows.json, for the group `cases`.")
    ] = None
    datasets: Annotated[Text, Flag("Groups, data sets or cells to run.")] = "standard,business,text"
    seeds: Annotated[Text, Flag("Which to run; finished ones are reported too.")] = "0"
    rows: Annotated[Count | None, Flag("Trains on only this many rows of each data set.")] = None
    peer: Annotated[bool, Flag("With --nopeer, run only our side.")] = True


def score(case: Problem, predicted: Any, suspicion: np.ndarray, flagged: np.ndarray) -> Row:
    noisy = case.wrong.any()
    return {
        "accuracy": None if predicted is None else 100 * np.mean(predicted == case.y_test),
        "precision": average_precision_score(case.wrong, suspicion) if noisy else None,
        "f1": f1_score(case.wrong, flagged) if noisy else None,
    }


def ours(case: Problem, encoder: str, seed: int, path: storage.Folder) -> Row:
    """`path` receives the out-of-fold probabilities, for verdicts.py."""
    jax.clear_caches()  # A user's one fit pays for compilation, so every timed one does.
    started = time.perf_counter()
    model = rc.RobustClassifier(random_state=seed, encoder=encoder).fit(case.x, case.labels)
    seconds, flagged = time.perf_counter() - started, model.flagged_
    p, buffer = model.out_of_fold_probabilities_, io.BytesIO()
    np.savez(buffer, labels=case.labels, truth=case.truth, p=p)
    storage.write(path, buffer.getvalue())
    followed = np.where(flagged, model.suggested_labels_, case.labels)
    predicted = None if case.x_test is None else model.predict(case.x_test)
    return score(case, predicted, model.label_scores_, flagged) | {
        "verdict": model.verdict_,
        "true_rate": 100 * case.wrong.mean(),
        "rate": 100 * model.noise_rate_,
        "labels_mended": int(case.wrong.sum() - np.sum(followed != case.truth)),
        "most_flagged": 100 * max(flagged[case.labels == c].mean() for c in set(case.labels)),
        "seconds": seconds,
    }


def peer_inputs(case: Problem, encoder: str) -> tuple[Any, Any, bool]:
    """Features of the training and test rows, and whether they are of text or pictures."""
    parts = [part for part in (case.x, case.x_test) if part is not None]
    media = isinstance(case.x, pd.DataFrame) and list(case.x) in (["text"], ["path"])
    if media and "text" in case.x and encoder == "none":
        vectorizer = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True)
        return vectorizer.fit_transform(case.x.text), vectorizer.transform(case.x_test.text), True
    data = (case.x, case.labels, *([case.x_test, case.y_test] if len(parts) > 1 else ()))
    dataset = pipeline.load(data, reading=Reading(encoder=encoder if media else None))
    split: Split = dataset.train
    scaling = Scaling.fit(split)
    x, x_test = (s and scaling.on_host(s.features(slice(None))) for s in (split, dataset.test))
    return x, x_test, media


def peers(case: Problem, encoder: str, seed: int) -> Row:
    try:
        from cleanlab.classification import CleanLearning  # noqa: PLC0415 - it is an extra.
    except ImportError as error:
        raise InputError("The peer needs the `benchmark` extra; or pass --nopeer.") from error
    x, x_test, media = peer_inputs(case, encoder)
    models = [
        LogisticRegression(max_iter=1000),
        # The size of our own networks, with early stopping as its guard against the noise.
        MLPClassifier((128, 128), early_stopping=True, random_state=seed),
        HistGradientBoostingClassifier(random_state=seed),
        RandomForestClassifier(n_jobs=-1, random_state=seed),
    ][: 2 if x.shape[1] > 300 else 4]
    if media:  # Sparse text needs less regularisation than the default, and embeddings more.
        strengths = (1, 10) if hasattr(x, "nnz") else (1, 0.01)
        models = [LogisticRegression(C=strength, max_iter=1000) for strength in strengths]
    results, seconds, y = [], 0.0, case.labels
    for model in models:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            started, folds = (
                time.perf_counter(),
                StratifiedKFold(5, shuffle=True, random_state=seed),
            )
            p = cross_val_predict(model, x, y, cv=folds, method="predict_proba")
            # One job, because cleanlab would otherwise fork a process that JAX has threaded.
            cleaned = CleanLearning(clone(model), seed=seed, find_label_issues_kwargs={"n_jobs": 1})
            issues = cleaned.fit(x, y, pred_probs=p).get_label_issues()
            seconds += time.perf_counter() - started
            tested = (
                [None] * 2
                if x_test is None
                else [m.predict(x_test) for m in (cleaned, model.fit(x, y))]
            )
        results += [
            score(case, tested[0], -issues.label_quality, issues.is_label_issue),
            score(case, tested[1], -p[np.arange(len(y)), y], p.argmax(1) != y),
        ]
    return {"set_ups": results, "seconds": seconds}


def summarize(group: str, cell: str, trials: list[Row]) -> Row:
    def mean(values: Any) -> float:
        return float(np.mean(np.array(list(values), float)).round(3))

    row: Row = {"dataset": cell.split()[0], "noise": cell.split()[1], "seeds": len(trials)}
    row |= {
        "group": group,
        "verdict": "/".join(dict.fromkeys(t["ours"]["verdict"] for t in trials)),
    }
    row |= {k: mean(t["ours"][k] for t in trials) for k in trials[0]["ours"] if k != "verdict"}
    set_ups = list(zip(*(trial["peers"].get("set_ups", ()) for trial in trials), strict=True))
    for measure in MEASURES:
        means = (mean(one[measure] for one in seeds) for seeds in set_ups)
        row[f"peer_{measure}"] = max(means, default=np.nan)
    return row | {"peer_seconds": mean(trial["peers"].get("seconds") for trial in trials)}


def main(arguments: list[str]) -> None:
    experiment = Experiment(__file__, __doc__, Flags, arguments)
    flags = experiment.flags
    jax.config.update("jax_enable_compilation_cache", False)
    rows, title = flags.rows, f"fit_{flags.rows}_rows" if flags.rows else "fit"
    store = experiment.workdir / f"{title}_benchmark" / ("" if flags.peer else "without_peer")
    folders = [pathlib.Path(folder or ".") for folder in (flags.data_dir, flags.cases)]
    every = [(group, cell) for group, cells in GROUPS.items() for cell in cells]
    asked = ["spambase 0.2"] if experiment.quick else flags.datasets.split(",")
    cells = [
        cell for name in asked for group, cell in every if name in (group, cell, cell.split()[0])
    ]
    for seed, cell in itertools.product(map(int, flags.seeds.split(",")), cells):
        if not (path := store / f"{cell} {seed}.json").exists():
            case = problem(folders[0], folders[1], cell, seed, experiment.workdir)
            case, encoder = (
                case.first(100 if experiment.quick else rows, seed),
                [*cell.split(), "none"][2],
            )
            # The peer goes first, so that neither side's time includes the embedding.
            theirs = peers(case, encoder, seed) if flags.peer else {}
            found_by_us = ours(case, encoder, seed, path.with_suffix(".npz"))
            formats.write_json(path, {"ours": found_by_us, "peers": theirs})
            print(f"Finished {path.stem}", flush=True)
    found = {(group, cell): sorted(store.glob(f"{cell} *.json")) for group, cell in every}
    table = [
        summarize(*key, [formats.read_json(p) or {} for p in paths])
        for key, paths in found.items()
        if paths
    ]
    experiment.save_table(title, table)


if __name__ == "__main__":
    runtime.run(main)
