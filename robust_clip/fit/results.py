"""What a finished `fit` reports: the figures of result.json, and the files beside it."""

import itertools
from typing import TypedDict

import numpy as np

from robust_clip._src.errors import listing
from robust_clip.audit.label_errors import CANNOT_JUDGE, LabelErrors
from robust_clip.data.dataset import Split
from robust_clip.data.features import grouping
from robust_clip.data.tables.table import Table
from robust_clip.fit import findings, page, sample
from robust_clip.fit.cross_validation import Fitted
from robust_clip.fit.decisions import Decision
from robust_clip.fit.findings import Findings
from robust_clip.fit.learning import Learnt
from robust_clip.fit.loading import Reviewed, scored
from robust_clip.fit.rounds import Review
from robust_clip.reports import exports, suspects
from robust_clip.runs.formats import FitDescription, Result
from robust_clip.runs.run_directory import RunDirectory

_MOST_CONFLICTS, _MOST_IN_A_CONFLICT = 200, 20


class Conflicting(TypedDict):
    """One of some rows that have the same features and different labels."""

    split: str
    row: int
    id: str | None
    label: str


def of_round(
    reviewed: Reviewed,
    review: Review,
    description: FitDescription,
    seed: int,
    fitted_rows: list[Decision],
    learnt: Learnt,
    directory: RunDirectory,
) -> tuple[Result, dict[str, str | bytes]]:
    """result.json, and the contents of the other files by name.

    `fitted_rows` has a line for each row of the workdir's last fit, if it has had one.
    """
    dataset, model, found = reviewed.dataset, learnt.final, findings.of_training(reviewed, learnt)
    earlier = sample.NamedSample.of(directory)
    checking = sample.advanced(earlier, review.decisions, fitted_rows, reviewed, found, seed)
    files = model.model.files() | {suspects.FILE: found.suspects_csv()}
    files |= checking.sample.files(reviewed.index)
    result = {**model.comparison, **_by_class(found, dataset.train, reviewed.checked)}
    warnings = checking.warnings + found.errors.warnings
    for name, split in scored(dataset).items():
        target = model.validation.target
        logits = model.model.logits(Split.whole(split.store, np.zeros(split.store.shape[0])))
        tested = findings.of_test(dataset, split, logits, reviewed.split_ids[name])
        files[f"{name}_{suspects.FILE}"] = tested.suspects_csv()
        logits = logits[split.rows]
        by_class = target.by_class(target.predict(logits), split.labels, dataset.classes)
        figures = target.metrics(logits, split.labels) | _verdict(tested.errors)
        figures["recall"] = by_class.recall
        result |= {f"{name}_{figure}": value for figure, value in figures.items()}
        warnings += by_class.warnings if name == "test" else []
    conflicts = _conflicts(reviewed) if _has_media(reviewed) else []
    if conflicts:
        warnings.append(_conflict_warning(conflicts))
    shown = int(np.clip(found.errors.flagged.sum(), 6, 24))
    result |= _verdict(found.errors) | checking.summary(reviewed)
    result |= {
        "warnings": warnings,
        "conflicts": conflicts,
        "id_column": reviewed.index.id_column,
        "columns": reviewed.index.columns,
        "top_suspects": [one._asdict() for one in itertools.islice(found.to_review(), shown)],
        "decisions": [d.to_json() for d in review.decisions if d.row is not None],
        "notes": _notes(reviewed, learnt.first),
        "taught": _taught(reviewed) if learnt.is_taught else None,
    }
    if annotators := found.annotators():
        files["annotators.csv"] = exports.as_csv([findings.Annotator._fields, *annotators])
    files["report.html"] = page.render(
        reviewed, learnt.first, found, checking, description, result, directory.path
    )
    return result | {"files": sorted(files)}, files


def _verdict(errors: LabelErrors) -> Result:
    return {
        "verdict": errors.verdict,
        "warnings": errors.warnings,
        "estimated_noise_rate": None if errors.verdict == CANNOT_JUDGE else errors.noise_rate,
        "noise_rate_interval": None,
        "flagged": int(errors.flagged.sum()),
    }


def _taught(reviewed: Reviewed) -> Result:
    """How many checks taught the model, and how many of them corrected a label."""
    checked, given = reviewed.checked, reviewed.given
    return {
        "checks": int(np.sum((checked >= 0) & (given >= 0))),
        "corrected": int(np.sum((checked >= 0) & (given >= 0) & (checked != given))),
    }


def _notes(reviewed: Reviewed, model: Fitted) -> list[str]:
    folds, notes = model.validation.folds, []
    if repeats := len(folds.identical) - len(np.unique(folds.identical)):
        notes.append(f"Rows that repeat the features of another, and share its fold: {repeats:,}.")
    if folds.near_copies > len(folds.identical) / 50:
        notes.append(
            f"Rows that are near-copies of another, and share its fold: {folds.near_copies:,}."
        )
    if count := len(model.validation.preprocessing.ranks):
        notes.append(f"Heavy-tailed features replaced by their ranks: {count:,}.")
    if reviewed.votes:
        notes.append("A row's given label is the majority of its votes, and the rate is of those.")
    if reviewed.decisions:
        notes.append(f"Reviewed rows, which are trusted: {len(reviewed.decisions):,}.")
    return notes


def _by_class(findings: Findings, train: Split, checked: np.ndarray) -> Result:
    errors, names, classes = findings.errors, findings.classes, []
    sizes = np.bincount(train.labels, minlength=len(names))
    probabilities = findings.probabilities[train.rows]
    found = np.bincount(train.labels, probabilities.argmax(1) == train.labels, len(names))
    for index, name in enumerate(names):
        rows = findings.given == index
        known = errors.judged[rows].any() and errors.verdict != CANNOT_JUDGE
        classes.append(
            {
                "name": name,
                "rows": int(rows.sum()),
                "flagged": int(errors.flagged[rows].sum()),
                "estimated_noise_rate": float(errors.scores[rows].mean()) if known else None,
                "recall": float(found[index] / sizes[index]) if sizes[index] else None,
            }
        )
    wrong = errors.joint - np.diag(np.diag(errors.joint))
    worst = zip(*np.unravel_index(np.argsort(-wrong, axis=None)[:10], wrong.shape), strict=True)
    return {
        "majority_baseline": float(sizes.max() / sizes.sum()),
        "out_of_fold_accuracy": float(found.sum() / sizes.sum()),
        "classes": classes,
        "confusions": [
            {
                "true_label": names[true],
                "given_label": names[given],
                "rows": float(wrong[true, given]),
                "share": float(wrong[true, given] / errors.joint[true].sum()),
                "checks": int(np.sum((checked == true) & (findings.given == given))),
            }
            for true, given in worst
            if wrong[true, given] >= 1
        ],
    }


def _conflicts(reviewed: Reviewed) -> list[list[Conflicting]]:
    """The sets of rows, of any split, that have the same features and different labels."""
    dataset = reviewed.dataset
    splits = [("train", dataset.train, dataset.ids)]
    splits += [(name, split, reviewed.split_ids[name]) for name, split in scored(dataset).items()]
    sets: dict[bytes, list[Conflicting]] = {}
    for name, split, ids in splits:
        digests = grouping.digests(*split.parts())
        for digest, row, label in zip(digests, split.rows.tolist(), split.labels, strict=True):
            own_id = ids[1][row] if ids else None
            one = Conflicting(split=name, row=row, id=own_id, label=dataset.classes[label])
            sets.setdefault(digest, []).append(one)
    clashing = [rows for rows in sets.values() if len({row["label"] for row in rows}) > 1]
    return [rows[:_MOST_IN_A_CONFLICT] for rows in clashing[:_MOST_CONFLICTS]]


def _conflict_warning(found: list[list[Conflicting]]) -> str:
    def name(row: Conflicting) -> str:
        return row["id"] or f"{row['split']} row {row['row']}".removeprefix("train ")

    count = f"{len(found)} or more" if len(found) == _MOST_CONFLICTS else len(found)
    sets = "; ".join(listing(map(name, rows), 3) for rows in found[:5])
    return f"Conflicts, where the same example has different labels: {count} ({sets})."


def _has_media(reviewed: Reviewed) -> bool:
    """Whether examples are texts or pictures, which should not have two labels."""
    examples = reviewed.index.examples
    if isinstance(examples, Table):
        return reviewed.dataset.featuriser.has_media
    return len(examples.shape) != 2
