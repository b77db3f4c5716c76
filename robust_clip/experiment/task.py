"""Turns settings into what a run learns from: splits, noisy labels and scaling."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from robust_clip import targets
from robust_clip._src.errors import InputError, listing
from robust_clip._src.notes import Caution, Note
from robust_clip.data import records, sources, splits
from robust_clip.data.dataset import Dataset, Split
from robust_clip.data.features.featuriser import Featurised
from robust_clip.data.features.scaling import Scaling
from robust_clip.data.labels import UNLABELLED
from robust_clip.data.pictures import damage
from robust_clip.experiment import (
    assembly,
    base_rates,
    checks,
    corruption,
    defaults,
    dividing,
    fine_tuning,
    judging,
    list_judging,
    provenance,
    score_sources,
    soft_labels,
    target_rules,
    unlabelled,
)
from robust_clip.experiment.checks import Checks
from robust_clip.experiment.loading import Begun, DataRequest, Loaded, read
from robust_clip.experiment.related_rows import ROW_BY_ROW, Related
from robust_clip.experiment.settings import Settings
from robust_clip.experiment.warm_start import WarmStart
from robust_clip.models.model import Weights
from robust_clip.runs.access import Access
from robust_clip.runs.formats import Hashes, Source, TrainData
from robust_clip.targets import Tags, Target
from robust_clip.training import classifier
from robust_clip.training.job import Data, Job
from robust_clip.training.named_arrays import flatten


@dataclasses.dataclass(frozen=True)
class Task:
    """Resolved settings and their data. Training and validation labels are the noisy ones.

    Attributes:
      raw: The data as it was read, and `dataset` as features.
      source: Hashes of the examples and of any noisy labels that were read, whatever the seed.
      fingerprint: A hash of the data and of the labels that this run drew.
      train: Any rows with no label that the run learns from come last, and have UNLABELLED.
      knows_truth: Whether `corrupted` can be believed. A user's own labels may be wrong unseen.
      access: Who may read the files that it was made from.
      related: The rows that its splits keep together, if any.
      groups: A number for each row of `train`. With --checked, related rows have the same one.
      checks: What --checked says.
      judged: With --judge or --checked, the soft labels of `train`.
      takes_soft_labels: Whether the run learns from those. If not, it gets the likeliest classes.
      soft_labels: With no judge, those that the data has for `train`, if the run learns from them.
      damaged: The pictures left out of the test and validation splits for being unreadable.
      held_out: The places in `train` that are kept for calibration, unless checked ones can be.
      calibrated_to: What kind of label the rows have that calibrate the run, if any do.
    """

    settings: Settings
    raw: Dataset
    dataset: Featurised
    target: Target
    source: Source
    fingerprint: str
    train: Split
    corrupted: np.ndarray
    validation: Split | None
    test: Split
    notes: tuple[Note, ...]
    knows_truth: bool
    warm_start: WarmStart | None
    access: Access
    related: Related | None
    groups: np.ndarray
    checks: Checks | None
    judged: judging.Judging | None
    takes_soft_labels: bool
    soft_labels: np.ndarray | None
    damaged: tuple[str, ...]
    held_out: tuple[int, ...]
    calibrated_to: str = "given labels"

    @functools.cached_property
    def scaling(self) -> Scaling:
        if self.settings.scale == "none":
            return Scaling.none()
        if expected := self.dataset.featuriser.scaling:
            return expected
        earlier = self.warm_start.data if self.warm_start else None
        # Saved weights expect their inputs as they were scaled then.
        if earlier and tuple(earlier["example_shape"]) == self.train.example_shape:
            if (scaling := Scaling.from_json(earlier["scaling"])).untouched:
                raise InputError("--init_from was trained with --scale=none, so give that again.")
            return scaling
        return Scaling.fit(self.train)

    @property
    def weights(self) -> np.ndarray | None:
        """With --weight, those of `train`. Their mean is 1, so their unit cannot matter."""
        if self.dataset.weights is None:
            return None
        weights = self.dataset.weights[self.train.rows]
        return weights / weights.mean()

    @property
    def job(self) -> Job:
        job = self.assemble(self.scaling)
        stages: list[Callable[[Weights], Weights]] = []
        if isinstance(self.target, Tags):
            stages.append(functools.partial(base_rates.start_at, self.train.labels))
        if model := fine_tuning.of(job.model):
            stages.append(WarmStart.of(model.pretrained()))
        if self.warm_start:
            stages.append(self.warm_start)

        def start_from(weights: Weights) -> Weights:
            for stage in stages:
                weights = stage(weights)
            return weights

        return dataclasses.replace(job, start_from=start_from) if stages else job

    def assemble(self, scaling: Scaling) -> Job:
        data = Data(
            self.train,
            scaling=scaling,
            corrupted=self.corrupted,
            validation=self.validation,
            test=self.test,
            soft_labels=(self.judged or self.soft_labels) if self.takes_soft_labels else None,
            weights=self.weights,
            damage=damage.Damage.of(self.train),
            calibrate=bool(self.settings.calibrate),
            held_out=self.held_out,
        )
        return assembly.job(self.settings, self.dataset, self.target, data, self.warm_start)

    def truth(self, split: Split) -> np.ndarray:
        """The labels that the data has for a part of its training split, before any noise.

        A row with no label has UNLABELLED.
        """
        source = self.dataset.train
        of_row = np.full((source.store.shape[0], *source.labels.shape[1:]), UNLABELLED, np.int32)
        of_row[source.rows] = source.labels
        return of_row[split.rows]

    @property
    def noise_rate(self) -> float | None:
        """The share of the training labels that are wrong, if that is known."""
        labelled = self.train.labels != UNLABELLED
        return float(self.corrupted[labelled].mean()) if self.knows_truth else None

    @property
    def hashes(self) -> Hashes:
        return Hashes(source=self.source, fingerprint=self.fingerprint)

    def describe(self) -> TrainData:
        """What config.json records of the data: enough to resume on it, or to predict."""
        # A run learns from a part of the data set's training split, and has notes of its own.
        learnt_from = dataclasses.replace(
            self.dataset, train=self.train, validation=self.validation, notes=self.notes
        )
        return TrainData(
            **learnt_from.describe(),
            judge=dict(self.judged.source.identity) if self.judged else None,
            **self.hashes,
            calibration_examples=0 if self.checks else len(self.held_out),
            test_examples=len(self.test),
            scaling=self.scaling.to_json(),
        )


def prepare(
    asked: Settings, load: Callable[[DataRequest], Loaded] = read, begun: Begun | None = None
) -> Task:
    """Reads the data, as `begun` if given, and makes every check that can precede training."""
    target_rules.check(asked)
    loaded = load(DataRequest.of(asked, begun))
    dataset = _chosen_rows(asked, loaded.dataset)
    target = targets.of_settings(asked.values).of(dataset.classes)
    settings = defaults.resolve(asked, dataset, target)
    assembly.check_data(settings, dataset, target)
    if settings.scale == "none":
        dataset = _unscaled(settings, dataset)
    notes: list[Note] = [*dataset.notes, *defaults.ignored(asked, settings), *_on_leaks(dataset)]
    settings, related = dividing.with_groups(settings, dataset, loaded, notes)

    clean, test = dividing.train_and_test(settings, dataset, target, related, notes)
    clean, labels = corruption.corrupt(settings, dataset, target, clean, notes)
    train, checked = clean.relabel(labels), None
    if settings.checked:
        checked = checks.read(settings, loaded, dataset, train, notes)
    kept, validation = dividing.train_and_validation(
        settings, dataset, target, train, related, checked, notes
    )
    train, corrupted = train.take(kept), (labels != clean.labels)[kept]
    # Scores need every process to agree on the examples. Training finds its damage as it goes.
    test, damaged = damage.readable(test)
    if validation:
        validation, more = damage.readable(validation)
        damaged += more
    if not settings.target and train.labels.min() == train.labels.max():
        only = dataset.classes[train.labels.min()]
        raise InputError(f"Every training example has the label {only!r}; two classes are needed.")
    held_out: tuple[int, ...] = ()
    if settings.calibrate and not validation:
        held_out = dividing.for_calibration(
            settings, target, train, loaded, [] if checked else notes
        )

    scoring = (None if dataset.test else test, None if dataset.validation else validation)
    held = [split for split in scoring if split]
    settings, extra = unlabelled.choose(asked, settings, loaded, held, checked, notes)
    train = train.with_unlabelled(extra)
    corrupted = np.r_[corrupted, np.zeros_like(train.labels[len(corrupted) :], bool)]

    shares = soft_labels.of_run(settings, dataset, target, train, notes)
    groups, takes_soft_labels = None, True
    if checked:
        notes += checked.notes(train, None if dataset.test else test)
        takes_soft_labels = soft_labels.are_taken(settings, dataset, target, notes)
        if asked.reading.group != ROW_BY_ROW:
            groups = dividing.groups_of(loaded.related(settings.first_rows, len(extra) > 0), train)
    judged = None
    if settings.judge or checked:
        stored = begun.data["judge"] if begun and begun.same_judge else None
        source = score_sources.find(settings, loaded, dataset, train, stored, notes)
        truth = checked.of(train) if checked else None
        judged = list_judging.of(source, train.labels, target, truth)
    task = Task(
        settings=settings,
        raw=loaded.raw,
        dataset=dataset,
        target=target,
        source=provenance.source(asked, loaded, checked),
        fingerprint=provenance.fingerprint(
            settings, loaded, labels, related, judged, extra, checked
        ),
        train=train,
        corrupted=corrupted,
        validation=validation,
        test=test,
        notes=tuple(notes),
        knows_truth=_knows_truth(settings, dataset),
        warm_start=loaded.warm_start,
        access=loaded.access | Access.of(provenance.other_files(asked)),
        related=related,
        groups=np.arange(len(train)) if groups is None else groups,
        checks=checked,
        judged=judged,
        takes_soft_labels=takes_soft_labels,
        soft_labels=shares,
        damaged=tuple(damaged),
        held_out=held_out,
    )
    return dataclasses.replace(task, notes=(*notes, *_check(task, is_new=begun is None)))


def _check(task: Task, is_new: bool) -> list[Note]:
    """Assembles the job, which checks it. The notes are on the weights that it starts from."""
    settings, shape = task.settings, task.train.example_shape
    if settings.intact_only and not task.knows_truth:
        raise InputError("--intact_only needs the true labels: draw noise, or give --clean_label.")
    is_pretrained = task.dataset.featuriser.pretrained is not None
    if settings.scale == "none" or is_pretrained:
        job = task.assemble(task.scaling)
    else:  # Measuring the scaling is slow, and no check needs it.
        job = task.assemble(Scaling.identity(shape[-1]))
        if is_new and "scale" not in settings.given:
            _refuse_what_may_be_ids(settings, job)
    if task.warm_start is None:
        return []
    return task.warm_start.check(classifier.shapes(job.model, shape), is_pretrained)


def _chosen_rows(asked: Settings, dataset: Featurised) -> Featurised:
    if asked.first_rows:
        dataset = splits.first_rows(dataset, *asked.first_rows)
    if asked.positive:
        dataset = splits.make_binary(dataset, asked.positive, asked.negative or ())
    return dataset


def _on_leaks(dataset: Dataset) -> list[Note]:
    text = (
        f"{listing(dataset.perfect, 4)} alone gives nearly every label. If new rows will not have "
        "it, the scores are too high: name it in --ignore."
    )
    return [Caution(text)] if dataset.perfect else []


def _unscaled(settings: Settings, dataset: Featurised) -> Featurised:
    """Notes the type of the inputs, which a model must be built for when it is loaded."""
    dtype = dataset.train.store.dtype
    for split in filter(None, (dataset.train, dataset.test, dataset.validation)):
        for block in split.blocks() if dtype.itemsize > 1 and not dtype.names else ():
            records.check_integers(block, "x")
            if not settings.user_model and np.isnan(block).any():
                raise InputError("Some features are missing, and --scale=none fills none in.")
    typed = dataclasses.replace(dataset.featuriser, input_type=dtype)
    return dataclasses.replace(dataset, featuriser=typed)


def _refuse_what_may_be_ids(settings: Settings, job: Job) -> None:
    train = job.data.train
    is_picture = train.store.dtype == np.uint8 and len(train.items().example_shape) == 3
    if not settings.user_model or is_picture:
        return
    names = flatten(classifier.shapes(job.model, train.example_shape))
    sample = train.spread(256).features(slice(None))
    if any(name.endswith(".embedding") for name in names) and not (sample % 1).any():
        raise InputError(
            "The inputs are whole numbers and the model has an embedding. If they are ids, which "
            "standardising would destroy, add --scale=none. If not, add --scale=standard."
        )


def _knows_truth(settings: Settings, dataset: Dataset) -> bool:
    is_named = settings.dataset in sources.NAMES or settings.dataset.startswith("tfds:")
    is_noise_ours = any(name in settings.given for name in corruption.SOURCES)
    return (is_named and not settings.label) or dataset.noisy_labels is not None or is_noise_ours
