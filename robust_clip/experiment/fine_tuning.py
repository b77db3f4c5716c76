"""What a run of --model=hf:NAME adds: its starting weights, and frozen layers that run once."""

import dataclasses
import math
import weakref

import numpy as np

from robust_clip._src.errors import Incompatible
from robust_clip.data.dataset import MAX_DECODED_BYTES, Pairs, Rows, Split
from robust_clip.data.features import states
from robust_clip.data.features.scaling import Scaling
from robust_clip.data.sequences import Sequences
from robust_clip.experiment.settings import Settings
from robust_clip.methods._protocol import calls_model
from robust_clip.models.item_wise import ItemWise
from robust_clip.models.model import Committee, Model
from robust_clip.models.pretrained.fine_tuned import FineTuned
from robust_clip.models.pretrained.resnet import PretrainedResNet
from robust_clip.training.job import Job

# For each store that is still in use, what was last made of it. The runs of a sweep share this.
_LATEST: weakref.WeakKeyDictionary[Rows, tuple[object, Rows]] = weakref.WeakKeyDictionary()


def of(model: Model) -> FineTuned | PretrainedResNet | None:
    """The pretrained model that this is, or that it runs several times."""
    member = model.member if isinstance(model, Committee | ItemWise) else model
    return member if isinstance(member, FineTuned | PretrainedResNet) else None


def check(settings: Settings, job: Job) -> None:
    model = of(job.model)
    if not isinstance(model, FineTuned) or not model.module.reads_text:
        return
    if settings.augment:
        raise Incompatible("--augment moves pictures, and this model reads text.")
    if settings.noise == "instance":
        raise Incompatible("--noise=instance needs vectors or images, and this model reads text.")
    if settings.mixup and not _runs_once(job, model):
        raise Incompatible(
            "--mixup cannot blend token ids. It blends what the frozen layers make of them, so it "
            f"needs --train_layers, of {model.module.depth} at most, and texts whose states fit in "
            f"{MAX_DECODED_BYTES / 2**30:g} GiB."
        )


def with_frozen_done(job: Job) -> Job:
    """If it can be: the same job, on the outputs of its frozen layers and without those layers."""
    model, data = of(job.model), job.data
    if not isinstance(model, FineTuned) or not _runs_once(job, model):
        return job
    splits = {"train": data.train, "validation": data.validation, "test": data.test}

    def through_frozen(split: Split) -> Split:
        store = split.items().store
        sharing = [other.items() for other in splits.values() if other]
        rows = np.unique(np.concatenate([other.rows for other in sharing if other.store is store]))
        key = model.checkpoint, model.frozen, rows.tobytes()
        if _LATEST.get(store, (None,))[0] != key:
            whole = Split(store, rows, np.zeros(len(rows), np.int32))
            constants = model.constants() or {}
            _LATEST[store] = key, states.of(model.frozen, constants, whole, data.scaling)
        if isinstance(pairs := split.store, Pairs):
            index = rows.searchsorted(pairs.index[split.rows])
            return Split.whole(Pairs(_LATEST[store][1], index), split.labels)
        return Split(_LATEST[store][1], rows.searchsorted(split.rows), split.labels)

    train, validation, test = (split and through_frozen(split) for split in splits.values())
    assert train
    rest = model.after_frozen()
    return dataclasses.replace(
        job,
        model=Committee.of(
            ItemWise.of(rest) if isinstance(job.model, ItemWise) else rest,
            getattr(job.method, "networks", 1),
        ),
        data=dataclasses.replace(
            data, train=train, validation=validation, test=test, scaling=Scaling.none()
        ),
    )


def _runs_once(job: Job, model: FineTuned) -> bool:
    """Whether the frozen layers see the same inputs in every epoch, and their outputs fit."""
    data = job.data
    varied = data.shift or data.strong or data.mixup or calls_model(job.method)
    if not model.frozen.parts or (varied and not model.module.reads_text):
        return False
    shape, values = states.shape_of(model.frozen, model.constants() or {}, data.train.items()), 0
    for split in (split.items() for split in (data.train, data.validation, data.test) if split):
        if len(shape) == 2 and isinstance(split.store, Sequences):
            values += int(split.store.lengths[split.rows].sum()) * shape[1]
        else:
            values += len(split) * math.prod(shape)
    return 4 * values <= MAX_DECODED_BYTES
