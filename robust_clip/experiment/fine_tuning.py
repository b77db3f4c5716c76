"""What a run of --model=hf:NAME adds: its starting weights, and frozen layers that run once."""

import dataclasses
import math
import weakref

import jax
import numpy as np

from robust_clip._src.errors import Incompatible
from robust_clip._src.progress_bar import ProgressBar
from robust_clip.data.dataset import MAX_DECODED_BYTES, Rows, Split
from robust_clip.data.features.scaling import Scaling
from robust_clip.data.sequences import Sequences
from robust_clip.experiment.settings import Settings
from robust_clip.methods._protocol import calls_model
from robust_clip.models.model import Committee, Model
from robust_clip.models.pretrained import frozen
from robust_clip.models.pretrained.fine_tuned import FineTuned
from robust_clip.models.pretrained.resnet import PretrainedResNet
from robust_clip.training.job import Job

# For each store that is still in use, what was last made of it. The runs of a sweep share this.
_LATEST: weakref.WeakKeyDictionary[Rows, tuple[object, Rows]] = weakref.WeakKeyDictionary()


def of(model: Model) -> FineTuned | PretrainedResNet | None:
    """The pretrained model that this is, or is made of copies of."""
    member = model.member if isinstance(model, Committee) else model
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
        sharing = [other for other in splits.values() if other and other.store is split.store]
        rows = np.unique(np.concatenate([other.rows for other in sharing]))
        key = model.checkpoint, model.frozen, rows.tobytes()
        if _LATEST.get(split.store, (None,))[0] != key:
            whole = Split(split.store, rows, np.zeros(len(rows), np.int32))
            _LATEST[split.store] = key, _outputs(model, whole, data.scaling)
        return Split(_LATEST[split.store][1], rows.searchsorted(split.rows), split.labels)

    train, validation, test = (split and through_frozen(split) for split in splits.values())
    assert train
    return dataclasses.replace(
        job,
        model=Committee.of(model.after_frozen(), getattr(job.method, "networks", 1)),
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
    shape, values = _output_shape(model, data.train), 0
    for split in filter(None, (data.train, data.validation, data.test)):
        if len(shape) == 2 and isinstance(split.store, Sequences):
            values += int(split.store.lengths[split.rows].sum()) * shape[1]
        else:
            values += len(split) * math.prod(shape)
    return 4 * values <= MAX_DECODED_BYTES


def _output_shape(model: FineTuned, split: Split) -> tuple[int, ...]:
    x = jax.ShapeDtypeStruct((1, *split.example_shape), model.input_type)
    return jax.eval_shape(model.frozen.apply, {"params": model.constants()}, x).shape[1:]


def _outputs(model: FineTuned, split: Split, scaling: Scaling) -> Rows:
    """Those of the frozen layers, for each row. A text keeps no states for its padding."""
    run, shape = frozen.runner(model.frozen, model.constants() or {}), _output_shape(model, split)
    found: np.ndarray | Sequences
    if len(shape) == 2 and isinstance(split.store, Sequences):
        lengths = split.store.lengths[split.rows]
        states = np.empty((lengths.sum(), shape[1]), np.float32)
        found = Sequences.of(states, lengths, shape[0], padding=0)
    else:
        found = np.empty((len(split), *shape), np.float32)
    # Few pictures at a time keep the attention weights in a CPU's cache.
    order, size = split.by_length(), 32 if model.module.reads_text else 8
    with ProgressBar("frozen layers", 0, len(split), "example") as bar:
        for start in range(0, len(split), size):
            rows = order[start : start + size]
            x = split.trimmed(rows).features(np.resize(rows, size))
            found[rows] = run(x if scaling.untouched else scaling.on_host(x * 1.0))[: len(rows)]
            bar.advance(len(rows))
    return found
