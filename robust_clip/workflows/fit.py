"""The `fit` command's work: from a data set to the files of its workdir."""

import logging
import os
import shutil
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from robust_clip._errors import listing
from robust_clip.audit.suspects import Suspects
from robust_clip.data.dataset import Dataset
from robust_clip.features.pipeline import load
from robust_clip.fitting.cross_validation import FOLDS, CrossValidation
from robust_clip.fitting.ensemble import Ensemble
from robust_clip.runs import ownership, storage
from robust_clip.runs.run_directory import FIT_FILES, PARTS, Record, RunDirectory
from robust_clip.training import evaluation
from robust_clip.training.objectives import OBJECTIVES
from robust_clip.workflows import exports, pages
from robust_clip.workflows.config import Config

SETTINGS = ("dataset", "data_dir", "label", "objective", "epochs", "seed")
_log = logging.getLogger(__name__)


def fit(config: Config, workdir: str | os.PathLike[str]) -> Record:
    """Fits, or goes on from the candidates that are finished, and returns result.json."""
    started, dataset = time.monotonic(), load(config.dataset, config.data_dir, config.label)
    for note in dataset.notes:
        _log.info(note)
    folds = CrossValidation(
        dataset.train, len(dataset.classes), config.objective, config.seed, config.epochs
    )
    directory = RunDirectory(storage.as_folder(workdir))
    settings = {name: getattr(config, name) for name in SETTINGS}
    data = dataset.describe() | {"fingerprint": dataset.fingerprint()}
    with storage.locked(directory.path):
        began = (directory.description() or {}).get("format_version")
        directory.claim({"command": "fit", "config": settings, "data": data}, {})
        if result := directory.result():
            _log.info("%s is already finished.", workdir)
            return result
        if began == 1 and not (directory.path / PARTS).exists():
            _log.info("An earlier release began this fit, so its candidates are trained again.")
        ownership.check(directory.path, FIT_FILES)
        trials = folds.run(parts=directory.path / PARTS)
        mix = folds.weigh(trials)
        model, suspects = folds.assemble(trials, mix), folds.judge(trials)
        ranking = list(_ranking(dataset, suspects))
        result = folds.compare(trials, mix) | _noise(dataset, suspects) | _test(dataset, model)
        shown = int(np.clip(result["flagged"], 6, 24))
        result |= {
            "id_column": dataset.ids and dataset.ids[0],
            "top_suspects": [row for row in ranking if not row["note"]][:shown],
            "notes": _notes(dataset, folds, suspects),
            "fit_seconds": time.monotonic() - started,
        }
        files = model.files() | {
            "suspects.csv": _suspects_csv(dataset, ranking),
            "report.html": _page(dataset, settings, data, result),
        }
        ownership.write(directory.path, files)
        directory.write_history(result["candidates"])
        result = directory.finish(result)
        if not storage.is_remote(directory.path):
            shutil.rmtree(directory.path / PARTS)
        return result


def _ranking(dataset: Dataset, suspects: Suspects) -> Iterator[Record]:
    """Every row of the source, likeliest error first. Rows that had no label come last."""
    train, names = dataset.train, dataset.classes

    def entry(row: int, given: str, suggested: str, score: float, note: str) -> Record:
        return {
            "row": row,
            "given_label": given,
            "suggested_label": suggested,
            "score": score,
            "flagged": score > 0.5,
            "id": dataset.ids and dataset.ids[1][row],
            "note": note,
        }

    for i in np.argsort(-suspects.scores, kind="stable"):
        labels = names[train.labels[i]], names[suspects.suggested[i]]
        note = "" if suspects.judged[i] else "class too small to judge"
        yield entry(int(train.rows[i]), *labels, float(suspects.scores[i]), note)
    for row in dataset.unlabelled:
        yield entry(int(row), "", "", 0.0, "no label")


def _suspects_csv(dataset: Dataset, ranking: list[Record]) -> str:
    fields = ["row", "given_label", "suggested_label", "score", "flagged", "note"]
    headings = list(fields)
    if dataset.ids:
        fields.insert(5, "id")
        headings.insert(
            5, f"your_{dataset.ids[0]}" if dataset.ids[0] in headings else dataset.ids[0]
        )
    rows = (row | {"flagged": str(row["flagged"]).lower()} for row in ranking)
    return exports.as_csv([headings, *([row[field] for field in fields] for row in rows)])


def _noise(dataset: Dataset, suspects: Suspects) -> Record:
    classes = []
    for index, name in enumerate(dataset.classes):
        rows = dataset.train.labels == index
        rate = float(suspects.scores[rows].mean()) if suspects.judged[rows].any() else None
        counts = {"rows": int(rows.sum()), "flagged": int(suspects.flagged[rows].sum())}
        classes.append({"name": name, **counts, "estimated_noise_rate": rate})
    wrong = suspects.joint - np.diag(np.diag(suspects.joint))
    worst = zip(*np.unravel_index(np.argsort(-wrong, axis=None)[:10], wrong.shape), strict=True)
    return {
        "estimated_noise_rate": suspects.noise_rate,
        "flagged": int(suspects.flagged.sum()),
        "classes": classes,
        "confusions": [
            {
                "true_label": dataset.classes[true],
                "given_label": dataset.classes[given],
                "rows": float(wrong[true, given]),
                "share": float(wrong[true, given] / suspects.joint[true].sum()),
            }
            for true, given in worst
            if wrong[true, given] >= 1
        ],
    }


def _test(dataset: Dataset, model: Ensemble) -> Record:
    if not dataset.test:
        return {}
    logits, labels = model.logits(dataset.test), dataset.test.labels
    by_class = evaluation.by_class(logits.argmax(1), labels, dataset.classes)
    return evaluation.scores(logits, labels, "test") | by_class


def _notes(dataset: Dataset, folds: CrossValidation, suspects: Suspects) -> list[str]:
    notes = []
    if repeats := len(folds.groups) - len(np.unique(folds.groups)):
        notes.append(f"Rows that repeat the features of another, and share its fold: {repeats:,}.")
    if count := len(folds.preprocessing.ranks):
        notes.append(f"Heavy-tailed features replaced by their ranks: {count:,}.")
    if suspects.patterned:
        notes.append(
            "Even the clearest rows have more wrong labels than random slips explain. The "
            "estimates allow for regular confusions, and may still run low. The model's "
            "probabilities include those confusions."
        )
    if small := [dataset.classes[c] for c in np.unique(dataset.train.labels[~suspects.judged])]:
        notes.append(
            f"Classes with under {FOLDS} distinct examples are learnt, but are too small to judge: "
            f"{listing(map(repr, small))}."
        )
    return notes


def _page(dataset: Dataset, settings: Record, data: Record, result: Record) -> str:
    pictures: list[Any] = []
    if len(dataset.train.example_shape) == 3:
        rows = np.array([suspect["row"] for suspect in result["top_suspects"]], int)
        pictures = [pages.inline_picture(pixels) for pixels in dataset.train.store[rows]]
    metric = OBJECTIVES[settings["objective"]].metric.replace("_", " ").replace("auc", "AUC")
    values = {"config": settings, "data": data, "result": result, "pictures": pictures}
    return pages.render("fit.html", title="Label report", metric=metric, **values)
