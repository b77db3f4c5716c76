"""Scores each training row with a copy of the run's own model that was not trained on it.

This is what a judge falls back on when the run has no frozen features.
"""

import dataclasses
import io

import numpy as np

from robust_clip._src.errors import InputError
from robust_clip._src.randomness import stream
from robust_clip.data import splits
from robust_clip.data.labels import any_of_row
from robust_clip.data.pictures.damage import Damage
from robust_clip.runs.formats import PARTS
from robust_clip.runs.run_directory import RunDirectory
from robust_clip.targets import Tags
from robust_clip.training import cluster, loop
from robust_clip.training.job import Job
from robust_clip.training.named_arrays import unflatten

# Each trains on two thirds of the rows, so together they take twice as long as the run itself.
FOLDS = 3


def logits(job: Job, groups: np.ndarray, directory: RunDirectory | None) -> np.ndarray:
    """As the target has them. A workdir keeps each fold, so that a stopped run goes on."""
    labels, target = job.data.train.labels, job.target
    group = np.unique(groups, return_inverse=True)[1]
    strata = splits.class_of_each_group(target.strata(labels) + 1, group)
    order = stream(job.seed, "folds").permutation(len(strata))
    # Dealing out the groups class by class gives every fold its share of each.
    fold_of = (np.argsort(order[np.argsort(strata[order], kind="stable")]) % FOLDS)[group]
    if len(np.unique(fold_of[any_of_row(labels >= 0)])) < FOLDS:
        raise InputError(
            f"--checked needs {FOLDS} or more groups of rows, to score each by the others. Name a "
            "--judge, or smaller groups."
        )
    parts = directory.below(PARTS) if directory else None
    owners = target.examples_of_logits(labels)
    tags = (target.num_names,) if isinstance(target, Tags) else ()
    found = np.zeros((len(owners), *tags, target.num_values), np.float32)
    for fold in range(FOLDS):
        held, name = fold_of[owners] == fold, f"fold{fold}.npy"
        if cluster.share(bool(parts and (parts.path / name).exists())):
            saved = np.load(io.BytesIO((parts.path / name).read_bytes())) if parts else found[held]
            found[held] = cluster.share_arrays(saved)
            continue
        found[held] = _held_out_logits(job, fold_of == fold, f"fold {fold + 1} of {FOLDS}")
        if parts:
            np.save(buffer := io.BytesIO(), found[held])
            parts.write(name, buffer.getvalue())
    return found


def _held_out_logits(job: Job, held: np.ndarray, title: str) -> np.ndarray:
    """From the epoch that agrees best with the fold's labels, before the model learns the noise."""
    data, labelled = job.data, any_of_row(job.data.train.labels >= 0)
    rest = labelled & ~held
    of_fold = dataclasses.replace(
        data,
        train=data.train.take(rest),
        validation=data.train.take(labelled & held),
        weights=None if data.weights is None else data.weights[rest],
        damage=Damage.of(data.train.take(rest)),
        test=None,
        corrupted=None,
        soft_labels=None,
        calibrate=False,
        held_out=(),
    )
    job = dataclasses.replace(job, data=of_fold, example_history=False, evaluate_average=False)
    with loop.StepBar(title, 0, job.plan.steps) as bar:
        trained = loop.train(job, bar)
    best = unflatten({"selected": trained.state.weights}, trained.selected)["selected"]
    return dataclasses.replace(trained.classifier, weights=best).logits(data.train.take(held))
