"""Turns settings into what a run learns from: splits, noisy labels and scaling."""

import dataclasses
import functools
import hashlib
import json
import pathlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from robust_clip._src.errors import InputError, listing
from robust_clip._src.notes import Caution, Note
from robust_clip._src.randomness import stream
from robust_clip.data import records, sources, splits
from robust_clip.data.dataset import Dataset, Split
from robust_clip.data.features import damage, pipeline
from robust_clip.data.features.crops import Crop
from robust_clip.data.features.scaling import Scaling
from robust_clip.data.hints import Hints
from robust_clip.experiment import (
    assembly,
    corruption,
    defaults,
    fine_tuning,
    judging,
    related_rows,
)
from robust_clip.experiment.related_rows import AUTOMATIC, ROW_BY_ROW
from robust_clip.experiment.settings import Settings, pretrained_name
from robust_clip.experiment.user_code import Supplied
from robust_clip.experiment.warm_start import WarmStart
from robust_clip.models.model import Weights
from robust_clip.runs.access import Access
from robust_clip.training import calibration, classifier
from robust_clip.training.job import Data, Job
from robust_clip.training.progress import flatten

# The settings that decide what features a file becomes.
READING: tuple[str, ...] = (
    "label",
    "clean_label",
    "encoding",
    "header",
    "id",
    "ignore",
    "categorical",
    "encoder",
    "no_label",
    "prefix",
    "max_length",
    "image_size",
)


class Loaded(NamedTuple):
    """The data as features, their hash, any saved weights, and the data as it was read.

    Attributes:
      related: Gives the related rows among so many first ones, or with None among all.
    """

    dataset: Dataset
    contents: str
    warm_start: WarmStart | None
    raw: Dataset
    access: Access
    related: Callable[[int | None], related_rows.Related | None]


Loader = Callable[..., Loaded]


@dataclasses.dataclass(frozen=True)
class Task:
    """Settings settings and their data. Training and validation labels are the noisy ones.

    Attributes:
      source: Hashes of the examples and of any noisy labels that were read, whatever the seed.
      fingerprint: A hash of the data and of the labels that this run drew.
      knows_truth: Whether `corrupted` can be believed. A user's own labels may be wrong unseen.
      access: Who may read the files that it was made from.
      related: The rows that its splits keep together, if any.
      judged: With --judge, the soft targets of `train`.
      damaged: The pictures left out of the test and validation splits for being unreadable.
      held_out: The places in `train` that are kept for calibration.
    """

    settings: Settings
    dataset: Dataset
    source: dict[str, str]
    fingerprint: str
    train: Split
    corrupted: np.ndarray
    validation: Split | None
    test: Split
    notes: tuple[Note, ...]
    knows_truth: bool
    warm_start: WarmStart | None
    access: Access
    related: related_rows.Related | None
    judged: judging.Judging | None = None
    damaged: tuple[str, ...] = ()
    held_out: tuple[int, ...] = ()

    @functools.cached_property
    def scaling(self) -> Scaling:
        if self.settings.scale == "none":
            return Scaling.none()
        if origin := self.dataset.encoding.get("pretrained"):
            return Crop.from_json(origin["crop"]).scaling if "crop" in origin else Scaling.none()
        earlier = self.warm_start and self.warm_start.data
        # Saved weights expect their inputs as they were scaled then.
        if earlier and tuple(earlier["example_shape"]) == self.train.example_shape:
            if (scaling := Scaling.from_json(earlier["scaling"])).untouched:
                raise InputError("--init_from was trained with --scale=none, so give that again.")
            return scaling
        return Scaling.fit(self.train)

    @property
    def job(self) -> Job:
        job = self.assemble(self.scaling)
        if model := fine_tuning.of(job.model):
            pretrained, warm_start = WarmStart.of(model.pretrained()), self.warm_start

            def start_from(fresh: Weights) -> Weights:
                return warm_start(pretrained(fresh)) if warm_start else pretrained(fresh)

            job = dataclasses.replace(job, start_from=start_from)
        return job

    def assemble(self, scaling: Scaling) -> Job:
        data = Data(
            self.train,
            len(self.dataset.classes),
            scaling,
            self.corrupted,
            self.validation,
            self.test,
            targets=self.judged,
            damage=damage.Damage.of(self.train),
            calibrate=bool(self.settings.calibrate),
            held_out=self.held_out,
        )
        return assembly.job(self.settings, self.dataset, data, self.warm_start)

    def truth(self, split: Split) -> np.ndarray:
        """The labels that the data has for a part of its training split, before any noise."""
        source = self.dataset.train
        return source.labels[np.searchsorted(source.rows, split.rows)]

    def describe(self) -> dict[str, Any]:
        """What config.json records of the data: enough to resume on it, or to predict."""
        judge = {"judge": self.judged.source.identity} if self.judged else {}
        return self.dataset.describe() | {
            **judge,
            "source": self.source,
            "fingerprint": self.fingerprint,
            "train_examples": len(self.train),
            "validation_examples": len(self.validation or ()),
            "calibration_examples": len(self.held_out),
            "test_examples": len(self.test),
            "notes": list(map(str, self.notes)),
            "scaling": self.scaling.to_json(),
        }


def read(
    source: str,
    data_dir: str | None,
    label: str | None,
    clean_label: str | None,
    init_from: str | None,
    hints: Hints,
    begun: str,
) -> Loaded:
    """`begun` is a stored run's description of this data, as JSON so that a cache can hash it."""
    held = source.value if isinstance(source, Supplied) else source
    raw = sources.read(held, data_dir, label, clean_label, hints)
    warm_start = WarmStart.read(init_from) if init_from else None
    (groups, notes), stored = related_rows.group_columns(raw, hints), json.loads(begun)
    raw = dataclasses.replace(raw, notes=(*raw.notes, *notes))
    hints = dataclasses.replace(hints, group=groups)
    if stored and tuple(stored["encoding"].get("groups", ())) != groups:
        stored = None  # A column that is a group is no feature.
    earlier = warm_start and warm_start.data
    # A table's columns must mean to the saved weights what they meant then.
    is_table = earlier and earlier["encoding"].get("kind") == raw.encoding.get("kind") == "table"
    if earlier and is_table and not hints.pretrained and "pretrained" not in earlier["encoding"]:
        dataset = pipeline.encode(raw, hints, earlier, same_rows=False)
    else:
        dataset = pipeline.encode(raw, hints, stored)
    if "groups" in dataset.encoding or groups:
        dataset = dataclasses.replace(dataset, encoding=dataset.encoding | {"groups": list(groups)})
    files = [] if isinstance(source, Supplied) else sources.files_of(source, data_dir)
    files += pipeline.named_pictures(raw.train.store, dataset.encoding)

    @functools.cache
    def related(count: int | None) -> related_rows.Related | None:
        return related_rows.find(raw, splits.first_rows(dataset, count) if count else dataset)

    return Loaded(dataset, dataset.fingerprint(), warm_start, raw, Access.of(files), related)


def as_begun(given: Settings, stored: Mapping[str, Any]) -> dict[str, Any] | None:
    """How a stored run read its data, if it was told to read as this one is."""
    settings, asked = stored.get("config", {}), given.to_json()
    if "data" not in stored or any(settings.get(name) != asked[name] for name in READING):
        return None
    was_pretrained = "pretrained" in stored["data"]["encoding"]
    if (pretrained_name(settings["model"]) if was_pretrained else None) != pretrained_name(
        given.model
    ):
        return None
    judge = stored["data"].get("judge") if settings.get("judge") == given.judge else None
    return {name: stored["data"][name] for name in ("encoding", "example_shape")} | {"judge": judge}


def prepare(given: Settings, loader: Loader = read, begun: Mapping[str, Any] | None = None) -> Task:
    """Reads the data, as `begun` if given, and makes every check that can precede training."""
    files = given.dataset, given.data_dir, given.label, given.clean_label, given.init_from
    as_given = given.scale == "none" and given.user_model is not None
    hints = dataclasses.replace(
        given.reading, as_given=as_given, pretrained=pretrained_name(given.model)
    )
    reading = begun and {name: value for name, value in begun.items() if name != "judge"}
    dataset, contents, warm_start, raw, access, find_related = loader(
        *files, hints, json.dumps(reading)
    )
    whole = dataset
    if given.first_rows:
        dataset = splits.first_rows(dataset, *given.first_rows)
    if given.positive:
        dataset = splits.make_binary(dataset, given.positive, given.negative or ())
    settings = defaults.resolve(given, dataset)
    assembly.check_data(settings, dataset)
    if settings.scale == "none":
        dataset = _unscaled(settings, dataset)
    notes = [*dataset.notes, *defaults.ignored(given, settings)]
    if dataset.perfect:
        notes.append(
            Caution(
                f"{listing(dataset.perfect, 4)} alone gives nearly every label. If new rows "
                "will not have it, the scores are too high: name it in --ignore."
            )
        )

    related = None
    if given.reading.group != ROW_BY_ROW and (dataset.test is None or settings.validation_fraction):
        related = find_related(given.first_rows[0] if given.first_rows else None)
        notes += [related.note] if related else []
    if given.reading.group in ((), AUTOMATIC):
        # If nothing was found, this is the run that --group=none gives, and is pooled with it.
        is_grouped = related or dataset.encoding.get("groups")
        settings = settings.with_values(
            settings.values | {"group": AUTOMATIC if is_grouped else ROW_BY_ROW}
        )

    clean, test = _split(settings, dataset, related, notes)
    clean, labels = corruption.corrupt(settings, dataset, clean, notes)
    train, corrupted, validation = clean.relabel(labels), labels != clean.labels, None
    if settings.validation_fraction:
        random = stream(settings.seed, "validation")
        groups = related.codes[train.rows] if related else None
        kept, held = splits.hold_out(labels, settings.validation_fraction, random, groups)
        train, corrupted, validation = train.take(kept), corrupted[kept], train.take(held)
    # Scores need every process to agree on the examples. Training finds its damage as it goes.
    test, damaged = damage.readable(test)
    if validation:
        validation, more = damage.readable(validation)
        damaged += more
    if train.labels.min() == train.labels.max():
        only = dataset.classes[train.labels[0]]
        raise InputError(f"Every training example has the label {only!r}; two classes are needed.")
    held_out: tuple[int, ...] = ()
    if settings.calibrate and not validation:
        together = None
        if settings.reading.group != ROW_BY_ROW:
            together = find_related(given.first_rows[0] if given.first_rows else None)
        held_out = _for_calibration(settings, train, together, notes)
    # The drawn labels count too, in case they came from a file that has changed.
    extra = warm_start.checksum if warm_start else b""
    matrix = pathlib.Path(settings.transition or "").expanduser()
    extra += matrix.read_bytes() if matrix.is_file() else b""
    extra += related.codes.tobytes() if related else b""  # They decide the splits.
    judged = None
    if settings.judge:
        stored = begun.get("judge") if begun else None
        source = judging.find(settings.judge, raw, dataset.train, train, hints, stored, notes)
        judged = judging.Judging(source, train.labels, len(dataset.classes))
        extra += json.dumps(source.identity, sort_keys=True).encode()
    fingerprint = hashlib.sha256(contents.encode() + labels.tobytes() + extra).hexdigest()
    named = given.dataset in sources.NAMES or given.dataset.startswith("tfds:")
    knows_truth = (named and not given.label) or dataset.noisy_labels is not None
    knows_truth |= any(name in given.given for name in corruption.SOURCES)
    if settings.intact_only and not knows_truth:
        raise InputError("--intact_only needs the true labels: draw noise, or give --clean_label.")
    task = Task(
        settings=settings,
        dataset=dataset,
        source=_source(given, whole, contents),
        fingerprint=fingerprint,
        train=train,
        corrupted=corrupted,
        validation=validation,
        test=test,
        notes=tuple(notes),
        knows_truth=knows_truth,
        warm_start=warm_start,
        access=access | Access.of(_other_files(given)),
        related=related,
        judged=judged,
        damaged=tuple(damaged),
        held_out=held_out,
    )
    # Measuring the scaling is slow, and no check needs it.
    if settings.scale == "none" or hints.pretrained:
        job = task.assemble(task.scaling)
    else:
        job = task.assemble(Scaling.identity(train.example_shape[-1]))
        if given.scale is None and not begun:
            _refuse_what_may_be_ids(settings, job)
    if warm_start:
        shapes = classifier.shapes(job.model, train.example_shape)
        notes += warm_start.check(shapes, on_pretrained=bool(hints.pretrained))
    return dataclasses.replace(task, notes=tuple(notes))


def _for_calibration(
    settings: Settings, train: Split, related: related_rows.Related | None, notes: list[Note]
) -> tuple[int, ...]:
    groups = related.codes[train.rows] if related else None
    held = calibration.rows_to_hold_out(train.labels, stream(settings.seed, "calibration"), groups)
    if held.size:
        held = held[np.isin(train.rows[held], damage.readable(train.take(held))[0].rows)]
        notes.append(
            f"{len(held):,} training examples are not learnt from, but calibrate the "
            "probabilities. --nocalibrate trains on them too."
        )
    else:
        notes.append("No training example can be spared, so the probabilities are not calibrated.")
    return tuple(held.tolist())


def _unscaled(settings: Settings, dataset: Dataset) -> Dataset:
    """Notes the type of the inputs, which a model must be built for when it is loaded."""
    dtype = dataset.train.store.dtype
    for split in filter(None, (dataset.train, dataset.test)):
        for block in split.blocks() if dtype.itemsize > 1 and not dtype.names else ():
            records.check_integers(block, "x")
            if not settings.user_model and np.isnan(block).any():
                raise InputError("Some features are missing, and --scale=none fills none in.")
    typed = dataset.encoding | {"input_type": records.type_as_text(dtype)}
    return dataclasses.replace(dataset, encoding=typed)


def _refuse_what_may_be_ids(settings: Settings, job: Job) -> None:
    train = job.data.train
    is_picture = train.store.dtype == np.uint8 and len(train.example_shape) == 3
    if not settings.user_model or is_picture:
        return
    names = flatten(classifier.shapes(job.model, train.example_shape))
    sample = train.spread(256).features(slice(None))
    if any(name.endswith(".embedding") for name in names) and not (sample % 1).any():
        raise InputError(
            "The inputs are whole numbers and the model has an embedding. If they are ids, which "
            "standardising would destroy, add --scale=none. If not, add --scale=standard."
        )


def _other_files(given: Settings) -> list[str]:
    """The files, beside the data, that a run learns from."""
    named = (given.noisy_labels, given.judge, given.init_from, given.transition)
    files = [name for name in named if name and not isinstance(name, Supplied)]
    files += [given.noise] if given.noise_is_matrix else []
    # A workdir's config.json is as private as its data was.
    return [*files, *([f"{given.init_from}/config.json"] if given.init_from in files else [])]


def _split(
    settings: Settings, dataset: Dataset, related: related_rows.Related | None, notes: list[Note]
) -> tuple[Split, Split]:
    clean, test, seed = dataset.train, dataset.test, settings.seed
    if test is None:
        groups = related.codes[clean.rows] if related else None
        kept, held = splits.hold_out(clean.labels, 0.2, stream(seed, "test"), groups)
        clean, test = clean.take(kept), clean.take(held)
        share = "about a fifth, in whole groups" if related else "a stratified fifth"
        notes.append(
            f"The data has no test split, so {share} ({len(test):,} of "
            f"{len(dataset.train):,} examples, chosen by --seed) is held out for testing."
        )
    if settings.test_size:
        test = splits.balanced_sample(test, settings.test_size, stream(seed, "test sample"))
    if settings.imbalance:
        clean = splits.long_tail(clean, settings.imbalance, stream(seed, "imbalance"))
    return clean, test


def _source(given: Settings, dataset: Dataset, contents: str) -> dict[str, str]:
    parts = [] if dataset.noisy_labels is None else [dataset.noisy_labels.tobytes()]
    for name in filter(None, (given.noisy_labels, given.noise if given.noise_is_matrix else None)):
        parts.append(pathlib.Path(name).expanduser().read_bytes())
    labels = hashlib.sha256(b"".join(parts)).hexdigest() if parts else ""
    return {"examples": contents, "noisy_labels": labels}
