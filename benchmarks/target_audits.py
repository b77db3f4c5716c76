"""Compares the audits of tags, words and pairs with cleanlab's, on labels that are really wrong.

Every method gets the same out-of-fold probabilities, from logistic regression on a frozen encoder.
Each of cleanlab's ways of scoring and of flagging is tried. It has none for pairs. The script needs
cleanlab and the `pretrained` extra.
"""

import dataclasses
import functools
import json
import pathlib
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import numpy as np
import pandas as pd
from resuming import kept_arrays, kept_json
from scripting import Experiment, ScriptFlags
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.preprocessing import StandardScaler

import robust_clip as rc
from robust_clip._src.fields import Flag, Text
from robust_clip.cli import runtime
from robust_clip.data.features import embedding, encoders, tokenizer_files, tokens
from robust_clip.data.sequences import round_up
from robust_clip.models.pretrained import frozen, hub
from robust_clip.models.pretrained.checkpoint import Checkpoint
from robust_clip.runs import storage

FOLDS, SEEDS, INVERSE_PENALTIES = 5, 3, (1e-4, 1e-3, 1e-2, 1e-1)
SCORINGS = ("self_confidence", "normalized_margin", "confidence_weighted_entropy")
FILTERS = (
    "prune_by_noise_rate",
    "prune_by_class",
    "both",
    "confident_learning",
    "predicted_neq_given",
)
# Each method's name, with its scores (higher is more suspect) or its flags (booleans).
Findings = Iterator[tuple[str, np.ndarray]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(ScriptFlags):
    data_dir: Annotated[Text, Flag("Holds targets/NAME_train.jsonl.gz.")] = "data"


@dataclasses.dataclass(frozen=True)
class Problem:
    """One data set, as a table.

    Attributes:
      labels: [rows, heads]. Each head is a model of its own: there are several only for tags.
      groups: Rows with the same value share a fold.
      wrong: For each tag, word or pair, 1 if the reference differs, or NaN if there is none.
      audit: Our findings, from each head's probabilities.
      rivals: The findings of the others.
    """

    features: np.ndarray
    labels: np.ndarray
    groups: np.ndarray
    wrong: np.ndarray
    audit: Callable[[list[np.ndarray]], rc.audit.LabelErrors]
    rivals: Callable[[list[np.ndarray]], Findings]

    def probabilities(self, inverse_penalty: float, seed: int) -> list[np.ndarray]:
        x = StandardScaler().fit_transform(self.features)
        model = LogisticRegression(C=inverse_penalty, max_iter=1000)
        folds = GroupKFold(FOLDS, shuffle=True, random_state=seed)
        return [
            cross_val_predict(model, x, y, groups=self.groups, cv=folds, method="predict_proba")
            for y in self.labels.T
        ]

    def log_loss(self, inverse_penalty: float) -> float:
        heads = zip(self.labels.T, self.probabilities(inverse_penalty, 0), strict=True)
        return float(np.mean([metrics.log_loss(y, p) for y, p in heads]))


def embedded(texts: pd.Series, model: str) -> np.ndarray:
    return embedding.of_texts(texts.tolist(), encoders.identify(model, pictures=False), [])


def word_states(sentences: pd.Series) -> dict[str, np.ndarray]:
    """The encoder's last state at the first piece of each word."""
    checkpoint = Checkpoint(hub.find(encoders.ENGLISH))
    network = checkpoint.network(2).clone(stop=-2)
    run = frozen.runner(network, checkpoint.params(network))
    tokenizer, states = tokenizer_files.load(checkpoint.snapshot).backend, []
    for words in sentences:
        pieces = tokenizer.encode(words, is_pretokenized=True)
        padding = (0, round_up(len(pieces)) - len(pieces))
        ids = np.pad(pieces.ids, padding, constant_values=tokens.PADDING)
        states.append(run(ids[None])[0, list(map(pieces.word_ids.index, range(len(words))))])
    return {"states": np.concatenate(states)}


def emotions(rows: pd.DataFrame, _: storage.Folder) -> Problem:
    names = sorted(set().union(*rows.label))
    given, true = (
        np.array([np.isin(names, tags) for tags in column], int)
        for column in (rows.label, rows.clean_label)
    )
    lists = [np.flatnonzero(row).tolist() for row in given]

    def present(heads: list[np.ndarray]) -> np.ndarray:
        return np.stack([p[:, 1] for p in heads], 1)

    def audit(heads: list[np.ndarray]) -> rc.audit.LabelErrors:
        return rc.audit.find_tag_errors(rows.label, present(heads), classes=names)

    def rivals(heads: list[np.ndarray]) -> Findings:
        from cleanlab import multilabel_classification  # noqa: PLC0415 - it is an extra.

        score = multilabel_classification.rank.get_label_quality_scores_per_class
        flag = multilabel_classification.filter.find_multilabel_issues_per_class
        p = present(heads)
        for method in SCORINGS:
            yield f"cleanlab, {method}", -score(lists, p, method=method)
        for method in SCORINGS[:2]:  # cleanlab cannot adjust the third.
            adjusted = score(lists, p, method=method, adjust_pred_probs=True)
            yield f"cleanlab, {method}, adjusted", -adjusted
        for method in FILTERS:
            yield f"cleanlab, {method}", flag(lists, p, filter_by=method, n_jobs=1)

    x = embedded(rows.text, encoders.MULTILINGUAL)
    return Problem(x, given, np.arange(len(x)), (given != true).ravel(), audit, rivals)


def wikigold(rows: pd.DataFrame, folder: storage.Folder) -> Problem:
    words, lengths = np.concatenate(rows.label.tolist()), rows.label.map(len).to_numpy()
    names, given = np.unique(words, return_inverse=True)
    starts = np.cumsum(lengths) - lengths
    lists = [sentence.tolist() for sentence in np.split(given, starts[1:])]

    def audit(heads: list[np.ndarray]) -> rc.audit.LabelErrors:
        return rc.audit.find_token_errors(rows.label, np.split(heads[0], starts[1:]), classes=names)

    def rivals(heads: list[np.ndarray]) -> Findings:
        from cleanlab import token_classification  # noqa: PLC0415 - it is an extra.

        score, flag = token_classification.rank, token_classification.filter
        p = np.split(heads[0], starts[1:])
        for method in SCORINGS:
            _, quality = score.get_label_quality_scores(lists, p, token_score_method=method)
            yield f"cleanlab, {method}", -np.concatenate(quality)
        for method in FILTERS:
            issues = flag.find_label_issues(lists, p, filter_by=method, n_jobs=1)
            places = [starts[sentence] + word for sentence, word in issues]
            yield f"cleanlab, {method}", np.isin(np.arange(len(given)), places)

    x = kept_arrays(folder / "words.npz", lambda: word_states(rows.tokens))["states"]
    wrong = words != np.concatenate(rows.clean_label.tolist())
    return Problem(x, given[:, None], np.repeat(rows.index, lengths), wrong, audit, rivals)


def arguments(rows: pd.DataFrame, _: storage.Folder) -> Problem:
    """A linear reward model, which sees each pair in both orders."""
    x = embedded(rows.chosen, encoders.ENGLISH) - embedded(rows.rejected, encoders.ENGLISH)
    size = len(x)

    def audit(heads: list[np.ndarray]) -> rc.audit.LabelErrors:
        return rc.audit.find_preference_errors(heads[0][:size, 1])

    def rivals(heads: list[np.ndarray]) -> Findings:
        yield "the model's own doubt", heads[0][:size, 0]
        yield "the model disagrees", heads[0][:size, 0] > 1 / 2

    labels, wrong = np.repeat([[1], [0]], size, 0), rows.flipped.to_numpy(float)
    return Problem(np.vstack([x, -x]), labels, np.tile(np.arange(size), 2), wrong, audit, rivals)


def one_seed(problem: Problem, inverse_penalty: float, seed: int) -> dict[str, Any]:
    heads, known = problem.probabilities(inverse_penalty, seed), ~np.isnan(problem.wrong)
    ours, wrong = problem.audit(heads), problem.wrong[known] == 1
    findings = [("ours", np.hstack(list(values))) for values in (ours.scores, ours.flagged)]
    scores: dict[str, dict[str, float]] = {}
    for method, values in (*findings, *problem.rivals(heads)):
        found, row = values.ravel()[known], scores.setdefault(method, {})
        if found.dtype == bool:
            three = metrics.precision_recall_fscore_support(
                wrong, found, average="binary", zero_division=0
            )
            row |= zip(("precision", "recall", "f1"), three, strict=False)
        else:
            row["average_precision"] = metrics.average_precision_score(wrong, found)
    verdict = {"verdict": ours.verdict, "noise_rate": ours.noise_rate, "warnings": ours.warnings}
    return verdict | {"methods": scores}


def measure(problem: Problem, folder: storage.Folder, quick: bool) -> dict[str, Any]:
    # The penalty is chosen on the given labels, as a user would have to choose it.
    choices = INVERSE_PENALTIES[:1] if quick else INVERSE_PENALTIES
    best = kept_json(folder / "penalty.json", lambda: min(choices, key=problem.log_loss))
    seeds = [
        kept_json(folder / f"{seed}.json", functools.partial(one_seed, problem, best, seed))
        for seed in range(1 if quick else SEEDS)
    ]
    means = pd.concat([pd.DataFrame(seed["methods"]) for seed in seeds]).groupby(level=0).mean()
    print(folder.name, means.T.round(3).to_string(na_rep=""), sep="\n")
    return {
        "labels": int(np.sum(~np.isnan(problem.wrong))),
        "wrong": float(np.nanmean(problem.wrong)),
        "inverse_penalty": best,
        "mean": {method: means[method].dropna().to_dict() for method in means},
        "seeds": seeds,
    }


def main(flags: list[str]) -> None:
    experiment, results = Experiment(__file__, __doc__, Flags, flags), {}
    for make in (emotions, wikigold, arguments):
        name, quick = make.__name__, experiment.quick
        path = pathlib.Path(experiment.flags.data_dir) / f"targets/{name}_train.jsonl.gz"
        rows = pd.read_json(path, lines=True, nrows=100 if quick else None)
        folder = experiment.workdir / "audits" / name
        results[name] = measure(make(rows, folder), folder, quick)
    rounded = json.loads(json.dumps(results), parse_float=lambda text: round(float(text), 4))
    storage.write(experiment.output / "target_audits.json", json.dumps(rounded, indent=1) + "\n")


if __name__ == "__main__":
    runtime.run(main)
