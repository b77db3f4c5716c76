"""Cross-validates every candidate on the given labels, and builds the ensemble."""

import concurrent.futures
import dataclasses
import hashlib
import logging
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from robust_clip import metrics
from robust_clip._errors import InputError
from robust_clip._random import stream
from robust_clip.audit import blend, suspects
from robust_clip.data.dataset import Split
from robust_clip.features.preprocessing import Preprocessing
from robust_clip.fitting import candidate_training, candidates, ensemble
from robust_clip.fitting.candidates import Candidate
from robust_clip.runs import storage
from robust_clip.training import devices, evaluation
from robust_clip.training.objectives import OBJECTIVES
from robust_clip.training.progress import Arrays
from robust_clip.training.progress_bar import ProgressBar

FOLDS = 5
# In nats a row. A near tie goes to the tight recipes, since memorising noise is the costlier error.
_CLEAR_LEAD = 0.01
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Trial:
    """One candidate's network for each fold, and each row's output from the one that lacked it."""

    candidate: Candidate
    members: list[Arrays]
    outputs: np.ndarray


class CrossValidation:
    """The folds of one data set. Identical rows share a fold, so that none predicts its twin."""

    def __init__(
        self,
        split: Split,
        num_classes: int,
        objective: str = "accuracy",
        seed: int = 0,
        epochs: int | None = None,
    ) -> None:
        if OBJECTIVES[objective].pairs and num_classes != 2:
            raise InputError(f"The auc objective needs two classes, not {num_classes}. Use ber.")
        self.raw, self.num_classes = split, num_classes
        self.basis = candidate_training.Basis.of(split, objective, seed, epochs)
        self.objective = OBJECTIVES[objective]
        self.preprocessing = Preprocessing.fit(split)
        self.split, self.scaling = self.preprocessing.apply(split)
        self.groups = _group_identical(self.split)
        _, firsts = np.unique(self.groups, return_index=True)
        if len(firsts) < 2:
            raise InputError("Every example has the same features, so nothing can be learnt.")
        # Dealing out the groups class by class gives every fold its share of each.
        order = stream(seed, "folds").permutation(len(firsts))
        order = order[np.argsort(split.labels[firsts][order], kind="stable")]
        self.folds = (np.argsort(order) % FOLDS)[self.groups]

    def run(self, parts: storage.Folder | None = None) -> list[Trial]:
        """Both rounds of candidates. Those finished are kept in `parts`, and reused from there."""
        trials = self.try_all(candidates.LOOSE + candidates.TIGHT, parts, "fit, round 1 of 2")
        count = len(candidates.LOOSE)
        lead = self.weigh(trials[count:]).loss - self.weigh(trials[:count]).loss
        more = candidates.MORE_LOOSE if lead > _CLEAR_LEAD else candidates.MORE_TIGHT
        return trials + self.try_all(more, parts, "fit, round 2 of 2")

    def try_all(
        self, tried: Sequence[Candidate], parts: storage.Folder | None = None, title: str = "fit"
    ) -> list[Trial]:
        case = self.objective.balanced, self.basis.pictures, bool(self.preprocessing.pieces)
        tried = [candidate.suited_to(*case) for candidate in tried]
        paths = [parts and parts / f"{c.key}.npz" for c in tried]
        saved, trials = [_saved_members(path) for path in paths], []
        # One network is too small to fill a device. So a CPU gives each a thread of its own, and an
        # accelerator trains all the folds in one program.
        folds, together = range(self.folds.max() + 1), devices.is_accelerator()
        alone = together or jax.device_count() > 1
        workers = 1 if alone else min(devices.cpu_cores(), 2 * FOLDS)
        pool = concurrent.futures.ThreadPoolExecutor(workers)
        parts_of_folds = [folds] if together else [[fold] for fold in folds]

        def start(candidate: Candidate, own: Sequence[int]) -> concurrent.futures.Future[Any]:
            job = pool.submit(self._train, candidate, own)
            if candidate == Candidate() and own[0] == 0:
                # The very first goes alone, or each thread would compile the program. Meanwhile
                # a spare core compiles the second round's.
                if workers > 1 and self.preprocessing.pieces:
                    pool.submit(self._train, Candidate(pieces=True), [0], steps=1)
                job.result()
            return job

        try:
            with ProgressBar(title, 0, len(tried), "candidate") as bar:
                jobs = [
                    [] if members else [start(c, own) for own in parts_of_folds]
                    for c, members in zip(tried, saved, strict=True)
                ]
                for candidate, path, members, own in zip(tried, paths, saved, jobs, strict=True):
                    members = members or [member for job in own for member in job.result()]
                    if path and own:
                        storage.write(path, ensemble.pack(members))
                    trials.append(Trial(candidate, members, self._out_of_fold(members)))
                    bar.advance(1)
        finally:
            pool.shutdown(cancel_futures=True)
        return trials

    def judge(self, trials: Sequence[Trial]) -> suspects.Suspects:
        """The verdict on each label, from the outputs of networks that never saw it."""
        labels = self.split.labels
        distinct = np.unique(np.stack([labels, self.groups]), axis=1)[0]
        judged = np.bincount(distinct, minlength=self.num_classes)[labels] >= FOLDS
        return suspects.judge([trial.outputs for trial in trials], labels, judged)

    def weigh(self, trials: Sequence[Trial]) -> blend.Blend:
        return blend.fit(
            [trial.outputs for trial in trials], self.split.labels, self.objective.balanced
        )

    def compare(self, trials: Sequence[Trial], mix: blend.Blend) -> dict[str, Any]:
        """Out-of-fold scores on the given labels. The first trial is the one to beat."""
        rows: list[dict[str, Any]] = []
        for trial, share in zip(trials, mix.shares.tolist(), strict=True):
            score, loss = self._score(blend.centred(trial.outputs)), self.weigh([trial]).loss
            rows.append(
                {"name": trial.candidate.name, "score": score, "log_loss": loss, "share": share}
            )
        score = self._score(mix.logits([trial.outputs for trial in trials]))
        return {
            "best_candidate": min(rows, key=lambda row: row["log_loss"])["name"],
            "out_of_fold_score": score,
            "log_loss": mix.loss,
            "gain_over_cross_entropy": score - rows[0]["score"],
            "candidates": rows,
        }

    def assemble(self, trials: Sequence[Trial], mix: blend.Blend) -> ensemble.Ensemble:
        used = [(t, w) for t, w in zip(trials, mix.weights, strict=True) if w]
        model = ensemble.Ensemble(
            self.basis.architecture,
            self.num_classes,
            self.preprocessing,
            members=[member for trial, _ in used for member in trial.members],
            weights=[float(w) / len(t.members) for t, w in used for _ in t.members],
            offset=mix.offset,
        )
        if not self.objective.pairs:
            return model
        threshold = metrics.best_threshold(np.diff(model.logits(self.raw))[:, 0], self.raw.labels)
        return dataclasses.replace(model, offset=model.offset - threshold)

    def _score(self, logits: np.ndarray) -> float:
        return evaluation.scores(logits, self.split.labels, "fold")[f"fold_{self.objective.metric}"]

    def _train(self, candidate: Candidate, folds: Sequence[int], **changes: Any) -> list[Arrays]:
        seeds = stream(self.basis.seed, candidate.key).randint(2**31, size=FOLDS).tolist()
        splits = [self.split.take(self.folds != fold) for fold in folds]
        shared = self.scaling, self.preprocessing.pieces, self.num_classes
        bases = [dataclasses.replace(self.basis, seed=seeds[fold], **changes) for fold in folds]
        jobs = [
            candidate_training.job(candidate, *own, *shared)
            for own in zip(bases, splits, strict=True)
        ]
        members = candidate_training.train(jobs, candidate.name)
        # AUC leaves the offset free, and the folds' scores must be comparable.
        for member, split in zip(members, splits, strict=True) if self.objective.pairs else ():
            (bias,) = (name for name in member if name.endswith("output.bias"))
            member[bias] = member[bias] - self._outputs(member, split.spread(4096)).mean()
        return members

    def _outputs(self, member: Arrays, split: Split) -> np.ndarray:
        inputs = split, self.scaling, self.preprocessing.pieces
        return ensemble.member_outputs(
            candidate_training.network(self.basis.architecture, self.num_classes), member, *inputs
        )

    def _out_of_fold(self, members: list[Arrays]) -> np.ndarray:
        parts = [self._outputs(m, self.split.take(self.folds == f)) for f, m in enumerate(members)]
        return np.concatenate(parts)[np.argsort(np.argsort(self.folds, kind="stable"))]


def _saved_members(path: storage.Folder | None) -> list[Arrays] | None:
    try:
        return ensemble.unpack(path) if path and path.exists() else None
    except InputError as error:
        _log.warning("Warning: %s It is trained again.", error)
        return None


def _group_identical(split: Split) -> np.ndarray:
    numbers: dict[bytes, int] = {}
    # Adding 0 turns -0.0 into 0.0, whose bytes differ.
    keys = (hashlib.sha256(row.tobytes()).digest() for block in split.blocks() for row in block + 0)
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])
