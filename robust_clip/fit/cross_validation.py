"""Cross-validates every candidate on the given labels, and blends them into one model."""

import concurrent.futures
import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypedDict

import jax
import numpy as np
import threadpoolctl
from scipy import special

from robust_clip._src.errors import InputError
from robust_clip._src.notes import Caution, log_notes
from robust_clip._src.progress_bar import ProgressBar
from robust_clip._src.randomness import stream
from robust_clip.audit import blend
from robust_clip.data.dataset import Dataset, Split
from robust_clip.data.features.preprocessing import Preprocessing
from robust_clip.fit import candidates, ensemble, learners
from robust_clip.fit.candidates import Candidate
from robust_clip.fit.folds import FOLDS, divide
from robust_clip.fit.learners import Learner
from robust_clip.runs.run_directory import RunDirectory
from robust_clip.targets import OBJECTIVES, Auc
from robust_clip.training import devices
from robust_clip.training.named_arrays import Arrays

# In nats a row. A near tie goes to the tight candidates: memorising noise is the costlier error.
_CLEAR_LEAD = 0.01
# With this many rows in a fold, a learner that gains less than this on the first goes no further.
_SCREENING_ROWS, _LEAST_GAIN = 800, 0.001
# With less of the blend than this, two networks on that many rows are not worth following up.
_LEAST_SHARE = 0.1


class CandidateScores(TypedDict):
    """One candidate's out-of-fold score and log loss, and its share of the blend."""

    name: str
    score: float
    log_loss: float
    share: float


class Comparison(TypedDict):
    """The blend's scores beside each candidate's, as result.json has them."""

    best_candidate: str
    out_of_fold_score: float
    log_loss: float
    gain_over_cross_entropy: float
    candidates: list[CandidateScores]


@dataclasses.dataclass(frozen=True)
class Trial:
    """One candidate's model for each fold, and each row's output from the one that lacked it."""

    candidate: Candidate | Learner
    members: list[Arrays]
    outputs: np.ndarray


class Material(NamedTuple):
    """What is learnt from. Arrays have a value for each row of `split`.

    Attributes:
      groups: Rows with the same code in any of these share a fold.
      weights: How much each row counts.
      scored: If a row has a copy for each class that it may have, which is that of the likeliest.
    """

    split: Split
    num_classes: int
    groups: Sequence[np.ndarray] = ()
    weights: np.ndarray | None = None
    scored: np.ndarray | None = None

    @staticmethod
    def of(dataset: Dataset) -> "Material":
        rows = dataset.train.rows
        groups = [codes[rows] for codes in dataset.groups]
        weights = None if dataset.weights is None else dataset.weights[rows]
        return Material(dataset.train, len(dataset.classes), groups, weights)


class CrossValidation:
    """The folds of one data set."""

    def __init__(
        self,
        material: Material,
        objective: str = "accuracy",
        seed: int = 0,
        epochs: int | None = None,
    ) -> None:
        split, num_classes, groups, weights, scored = material
        self.raw, self.num_classes = split, num_classes
        self.scored = slice(None) if scored is None else scored
        self.target = OBJECTIVES[objective](num_classes)
        if isinstance(self.target, Auc) and num_classes != 2:
            raise InputError(f"The auc objective needs two classes, not {num_classes}. Use ber.")
        self.weights = None if weights is None else weights / weights.mean()
        dense, self.sparse = split.parts()
        self.budget = candidates.Budget.of(dense, objective, seed, epochs)
        self.preprocessing = Preprocessing.fit(dense)
        self.split, self.scaling = self.preprocessing.apply(dense)
        self.folds = divide(self.split, self.sparse, groups, seed)

    def run(self, parts: RunDirectory | None = None) -> list[Trial]:
        """Every round of candidates. Those finished are kept in `parts`, and reused from there."""
        if not self.split.example_shape[0]:
            return self.try_learners([], parts)
        if learners.TREES[0] in learners.suited_to(self.split, self.sparse, self.num_classes):
            learners.load_lightgbm()  # If it is to fail, then before the networks have trained.
        first = self.try_all(candidates.FIRST, parts, "fit, networks")
        learnt = self.try_learners(first, parts)
        large = len(self.split) >= FOLDS * _SCREENING_ROWS
        if large and self.weigh(first + learnt).shares[: len(first)].sum() < _LEAST_SHARE:
            return first + learnt
        second = self.try_all(candidates.SECOND, parts, "fit, more networks")
        loose, tight = zip(first, second, strict=True)
        lead = self.weigh(tight).loss - self.weigh(loose).loss
        more = candidates.MORE_LOOSE if lead > _CLEAR_LEAD else candidates.MORE_TIGHT
        more = more[: 1 if candidates.is_wide(self.split) else None]
        return [*loose, *tight, *self.try_all(more, parts, "fit, last networks"), *learnt]

    def try_all(
        self, tried: Sequence[Candidate], parts: RunDirectory | None = None, title: str = "fit"
    ) -> list[Trial]:
        case = self.target.balanced, self.budget.pictures, bool(self.preprocessing.quartiles)
        tried = [candidate.suited_to(*case) for candidate in tried]
        saved, trials = [_saved_members(parts, candidate) for candidate in tried], []
        # One network is too small to fill a device. So a CPU gives each a thread of its own, and an
        # accelerator trains all the folds in one program.
        folds, together = range(self.folds.count), devices.is_accelerator()
        workers = 1 if together or jax.device_count() > 1 else devices.cpu_cores()
        shares = [folds] if together else [[fold] for fold in folds]

        def start(
            candidate: Candidate, own: Sequence[int]
        ) -> concurrent.futures.Future[list[Arrays]]:
            job = pool.submit(self._train, candidate, own)
            if candidate == Candidate() and own[0] == 0:
                # The very first goes alone, or each thread would compile the program. Meanwhile
                # a spare core compiles the last round's.
                if workers > 1 and self.preprocessing.quartiles:
                    pool.submit(self._train, Candidate(quartiles=True), [0], steps=1)
                job.result()
            return job

        with (
            ProgressBar(title, 0, len(tried) * len(shares), "model") as bar,
            _threads(workers) as pool,
        ):
            jobs = [
                [] if members else [start(candidate, own) for own in shares]
                for candidate, members in zip(tried, saved, strict=True)
            ]
            for candidate, members, own in zip(tried, saved, jobs, strict=True):
                bar.advance(len(shares) - len(own))
                for job in own:
                    members += job.result()
                    bar.advance(1)
                trials.append(self._trial(candidate, members, parts if own else None))
        return trials

    def try_learners(self, earlier: list[Trial], parts: RunDirectory | None) -> list[Trial]:
        """Each finds its regularisation on the first fold, and uses it on the others."""
        tried = learners.suited_to(self.split, self.sparse, self.num_classes)
        saved, trials = [_saved_members(parts, learner) for learner in tried], list[Trial]()
        with (
            ProgressBar("fit, linear models and trees", 0, len(tried), "candidate") as bar,
            _threads(devices.cpu_cores()) as pool,
            threadpoolctl.threadpool_limits(1),
        ):
            searches = [
                None if s else pool.submit(self._search, t)
                for t, s in zip(tried, saved, strict=True)
            ]
            for learner, members, search in zip(tried, saved, searches, strict=True):
                if search and self._adds_to(earlier + trials, (found := search.result())[0]):
                    rest = functools.partial(self._learn, learner, limit=found[1])
                    members = [found[0], *map(next, pool.map(rest, range(1, self.folds.count)))]
                if members:
                    trials.append(self._trial(learner, members, parts if search else None))
                bar.advance(1)
        return trials

    def weigh(self, trials: Sequence[Trial], evenly: bool = False) -> blend.Blend:
        """The best blend for the objective; or if `evenly`, with every row counting the same."""
        outputs = [trial.outputs for trial in trials]
        return blend.fit(outputs, self.split.labels, None if evenly else self._emphasis)

    def compare(self, trials: Sequence[Trial], mix: blend.Blend) -> Comparison:
        """Out-of-fold scores on the given labels. The first trial is the one to beat."""
        rows: list[CandidateScores] = []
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
        used = [
            (learners.average(t.members), w) for t, w in zip(trials, mix.weights, strict=True) if w
        ]
        model = ensemble.Ensemble(
            self.budget.architecture,
            self.num_classes,
            self.preprocessing,
            members=[member for members, _ in used for member in members],
            weights=[float(weight) / len(members) for members, weight in used for _ in members],
            offset=mix.offset,
        )
        scored = self.raw.take(self.scored)
        threshold = self.target.threshold(lambda: model.logits(scored), scored.labels)
        return dataclasses.replace(model, offset=model.offset - (threshold or 0.0))

    def _blend(self, outputs: Sequence[np.ndarray], rows: np.ndarray) -> blend.Blend:
        return blend.fit(outputs, self.split.labels[rows], self._emphasis[rows])

    @functools.cached_property
    def _emphasis(self) -> np.ndarray:
        """How much each row counts. For BER and AUC, every class counts the same."""
        labels = self.split.labels
        weights = np.ones(len(labels)) if self.weights is None else self.weights
        if self.target.balanced:
            weights = weights / np.maximum(np.bincount(labels, weights), 1e-30)[labels]
        return weights / weights.mean()

    def _score(self, logits: np.ndarray) -> float:
        return self.target.metrics(logits[self.scored], self.split.labels[self.scored])[
            self.target.metric
        ]

    def _train(
        self, candidate: Candidate, folds: Sequence[int], steps: int | None = None
    ) -> list[Arrays]:
        seeds = stream(self.budget.seed, candidate.key).randint(2**31, size=FOLDS).tolist()
        shared, jobs = (self.scaling, self.preprocessing.quartiles, self.num_classes), []
        for fold in folds:
            budget = dataclasses.replace(
                self.budget, seed=seeds[fold], steps=steps or self.budget.steps
            )
            rows = self.folds.of_row != fold
            weights = None if self.weights is None else self.weights[rows]
            jobs.append(candidates.job(candidate, budget, self.split.take(rows), *shared, weights))
        members = candidates.train(jobs, candidate.name)
        if not isinstance(self.target, Auc):
            return members
        # AUC leaves the offset free, and the folds' scores must be comparable.
        for member, fold in zip(members, folds, strict=True):
            (bias,) = (name for name in member if name.endswith("output.bias"))
            rows = np.flatnonzero(self.folds.of_row != fold)
            member[bias] = (
                member[bias] - self._outputs(member, rows[:: 1 + len(rows) // 4096]).mean()
            )
        return members

    @functools.cached_property
    def _examples(self) -> learners.WeightedRows:
        inputs = learners.Matrices.of(self.split, self.scaling, self.sparse)
        return learners.WeightedRows(inputs, self.split.labels, self._emphasis, self.num_classes)

    def _learn(self, learner: Learner, fold: int, limit: int | None) -> Iterator[Arrays]:
        examples = self._examples.take(np.flatnonzero(self.folds.of_row != fold))
        path = learner.path(examples, (self.budget.seed + fold) % 2**31, limit)
        return iter(list(path)) if limit else path

    def _search(self, learner: Learner) -> tuple[Arrays, int]:
        """The first fold's best model, and how far along its path it lies."""
        rows = np.flatnonzero(self.folds.of_row == 0)
        best: tuple[float, Arrays, int] = np.inf, {}, 0
        for place, member in enumerate(self._learn(learner, 0, None), 1):
            loss = self._blend([self._outputs(member, rows)], rows).loss
            if loss < best[0] - 1 / len(rows):  # A looser model must gain a nat, to beat chance.
                best = loss, member, place
            # A small fold is a noisy judge, so it gets a second look.
            if place - best[2] > (len(rows) < _SCREENING_ROWS):
                break
        return best[1:]

    def _adds_to(self, trials: list[Trial], member: Arrays) -> bool:
        rows = np.flatnonzero(self.folds.of_row == 0)
        if len(rows) < _SCREENING_ROWS or not trials:
            return True
        before = [trial.outputs[rows] for trial in trials]
        after = self._blend([*before, self._outputs(member, rows)], rows)
        # Boosting grows a tree for each class, so it must gain more to be worth its time.
        least = _LEAST_GAIN * (self.num_classes / 2 if "trees" in member else 1)
        return self._blend(before, rows).loss - after.loss > least or after.shares[-1] > 0.2

    def _outputs(self, member: Arrays, rows: np.ndarray) -> np.ndarray:
        sparse = None if self.sparse is None else self.sparse[rows]
        inputs = self.split.take(rows), self.scaling, self.preprocessing.quartiles
        return ensemble.member_outputs(
            self.budget.architecture, self.target, member, *inputs, sparse
        )

    def _trial(
        self, candidate: Candidate | Learner, members: list[Arrays], parts: RunDirectory | None
    ) -> Trial:
        if parts:
            parts.write(f"{candidate.key}.npz", ensemble.pack(members))
        fold = self.folds.of_row
        found = [
            self._outputs(member, np.flatnonzero(fold == f)) for f, member in enumerate(members)
        ]
        return Trial(
            candidate, members, np.concatenate(found)[np.argsort(np.argsort(fold, kind="stable"))]
        )


@dataclasses.dataclass(frozen=True)
class Fitted:
    """Arrays have a value for each training example.

    Attributes:
      probabilities: Of the true classes, from models that did not see that example.
    """

    model: ensemble.Ensemble
    validation: CrossValidation
    probabilities: np.ndarray
    comparison: Comparison


def fit(
    material: Material,
    objective: str,
    seed: int,
    epochs: int | None,
    parts: RunDirectory | None = None,
) -> Fitted:
    validation = CrossValidation(material, objective, seed, epochs)
    trials = validation.run(parts)
    mix, outputs = validation.weigh(trials), [trial.outputs for trial in trials]
    # A blend for BER or AUC takes the classes to be equally common, and a verdict must not.
    plain = validation.weigh(trials, evenly=True) if validation.target.balanced else mix
    logits = _pooled(plain.logits(outputs), validation.folds.groups, material.split.labels)
    probabilities = special.softmax(logits, axis=1)
    return Fitted(
        validation.assemble(trials, mix), validation, probabilities, validation.compare(trials, mix)
    )


def _pooled(logits: np.ndarray, groups: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Where each group has one label, that label is judged on all the group's rows at once."""
    sizes = np.bincount(groups)
    if len(np.unique(groups * logits.shape[1] + labels)) > len(sizes) or sizes.max() == 1:
        return logits
    sums = np.zeros((len(sizes), logits.shape[1]))
    np.add.at(sums, groups, logits)
    return (sums / sizes[:, None])[groups]


@contextlib.contextmanager
def _threads(count: int) -> Iterator[concurrent.futures.ThreadPoolExecutor]:
    pool = concurrent.futures.ThreadPoolExecutor(min(count, 2 * FOLDS))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _saved_members(parts: RunDirectory | None, candidate: Candidate | Learner) -> list[Arrays]:
    path = parts and parts.path / f"{candidate.key}.npz"
    try:
        return ensemble.unpack(path) if path and path.exists() else []
    except InputError:
        log_notes([Caution(f"{path} is damaged, so it is trained again.")])
        return []
