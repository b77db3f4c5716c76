"""Builds the objects that the loop takes from settings, and refuses those that cannot combine."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable

import jax
import numpy as np

from robust_clip._src.errors import Incompatible, InputError, listing, suggestion
from robust_clip._src.fields import Values
from robust_clip._src.loss_choices import CROSS_ENTROPY, Loss, MarginLoss
from robust_clip.data.dataset import Dataset
from robust_clip.data.features.featuriser import Featurised, Featuriser
from robust_clip.experiment import fine_tuning, user_choices
from robust_clip.experiment.defaults import architecture, choice, method_choice, problem
from robust_clip.experiment.settings import Settings
from robust_clip.experiment.user_code import Supplied
from robust_clip.methods._protocol import AnyMethod, calls_model, gives_margins, takes_any_label
from robust_clip.models import MODELS
from robust_clip.models.item_wise import ItemWise
from robust_clip.models.model import Committee, Model, Weights
from robust_clip.models.pretrained.transformer import HEAD
from robust_clip.targets import Combination, Preference, Target, Tokens
from robust_clip.training import classifier, dry_run, schedules
from robust_clip.training.job import Data, Job
from robust_clip.training.mixup import Mixup
from robust_clip.training.optimizers import Optimizer, top_level_name

# For a method that reads the averaged weights in a run without --ema. It spans the last hundred
# steps, which is Mean Teacher's choice early in training and suits runs of any length.
AVERAGE_DECAY = 0.99


def model(values: Values, featuriser: Featuriser, target: Target, networks: int) -> Model:
    """The network for these inputs and outputs, which is all that predicting needs."""
    built = architecture(values["model"]).make(values, problem(featuriser, target))
    built = _in_dtype(built, values["dtype"])
    # A pretrained model, or the user's, reads a sentence whole. The others read one word.
    reads_one_word = isinstance(target, Tokens) and values["model"] in MODELS
    is_item_wise = reads_one_word or isinstance(target, Preference)
    return Committee.of(ItemWise.of(built) if is_item_wise else built, networks)


def job(
    settings: Settings,
    dataset: Featurised,
    target: Target,
    data: Data,
    start_from: Callable[[Weights], Weights] | None = None,
) -> Job:
    """Makes every check that can be made before training, once `check_data` has passed."""
    values, network = settings.values, architecture(settings.model)
    loss = choice("loss", settings.loss).make(values)
    if isinstance(settings.loss, Supplied):
        user_choices.check_loss(settings.loss, loss, target.num_values)
    method = _method(settings, dataset, loss)
    if settings.target and not takes_any_label(method):
        raise Incompatible(
            f"--method={settings.method} needs one class for each example. With "
            f"--target={settings.target}, use supervised, adaptive, elr or sop, or a method of "
            "your own that has only one network and `apply`."
        )
    optimizer = Optimizer(
        rule=choice("optimizer", settings.optimizer).make(values),
        clip=choice("clip", settings.clip).make(values),
        global_tau=settings.global_tau,
        momentum=settings.momentum or 0.0,
        weight_decay=settings.weight_decay,
        l1_penalty=settings.l1_penalty,
        frozen=settings.freeze or (),
        faster={HEAD: settings.head_rate} if settings.head_rate else None,
        decays_vectors=network.decays_vectors,
    )
    schedule = schedules.Schedule(
        decay=choice("schedule", settings.schedule).make(values),
        warmup_steps=settings.warmup_steps or 1,
        tau=schedules.constant(settings.tau if isinstance(settings.tau, float) else float("inf")),
        batch_size=settings.batch_size,
        epochs=settings.epochs,
        learning_rate=settings.learning_rate or math.nan,  # A user's optimiser may have its own.
        max_steps=settings.max_steps,
        eval_every=settings.eval_every,
        warmup_share=settings.warmup_share or 0.0,
    )
    built = Job(
        model(values, dataset.featuriser, target, getattr(method, "networks", 1)),
        method,
        optimizer,
        dataclasses.replace(
            data,
            shift=network.shift if settings.augment else None,
            strong=bool(settings.strong_augment),
            mixup=Mixup(settings.mixup) if settings.mixup else None,
            intact_only=bool(settings.intact_only),
        ),
        schedule,
        target,
        settings.seed,
        start_from,
        bool(settings.example_history),
        average_decay=settings.ema,
        evaluate_average=settings.ema is not None,
    )
    fine_tuning.check(settings, built)
    if isinstance(settings.method, Supplied):
        # It checks the memory before it makes a state.
        user_choices.check_method(settings.method, built)
    else:
        dry_run.check_memory(built)
    _check_method(settings, built, loss)
    target.check(_combination(settings, built))
    if gives_margins(method):
        _check_clip(settings, built, method.loss)
    _check_judge(settings, built)
    _check_parameters(settings, built)
    if (
        not settings.ema
        and calls_model(method)
        and dry_run.trace_objective(built, method).used_average
    ):
        decay = getattr(method, "average_decay", AVERAGE_DECAY)
        return dataclasses.replace(built, average_decay=decay)
    return built


def check_data(settings: Settings, dataset: Featurised, target: Target) -> None:
    shape, classes = dataset.train.items().example_shape, dataset.classes
    smallest = architecture(settings.model).smallest_image
    if isinstance(target, Tokens) and settings.model in MODELS and (smallest or len(shape) != 2):
        raise Incompatible(
            f"With --target=tokens, --model={settings.model} cannot read this data. mlp and linear "
            "take [sentences, words, features]. For ids, give a --model of your own."
        )
    target.check_classes(classes)
    if len(classes) > 2 and settings.pi is not None:
        raise Incompatible(
            f"--pi needs two classes, and this data has {len(classes)} ({listing(classes)}). "
            f"Group them with --positive, as in --positive={classes[0]}, or use --noise_rate."
        )
    if dataset.train.store.dtype.names and not isinstance(settings.model, Supplied):
        raise Incompatible("x is a dict of arrays, which only a --model of your own can take.")
    if settings.noise == "instance" and not shape:
        raise Incompatible("--noise=instance needs each example to be one vector or image.")
    if dataset.featuriser.pretrained:
        if flag := next((name for name in ("encoder", "scale") if settings.values[name]), None):
            raise Incompatible(f"--model={settings.model} prepares its own inputs: omit --{flag}.")
        return
    if settings.augment and len(shape) not in (1, 3):
        raise Incompatible("--augment needs images of shape [N, height, width, channels].")
    if len(shape) == 1 and (smallest or settings.augment):
        what = f"--model={settings.model}" if smallest else "--augment"
        raise Incompatible(
            f"{what} needs images, and this data has vectors of {shape[0]} features. Use "
            "--model=mlp or --model=linear, without --augment."
        )
    if smallest and min(shape[:2]) < smallest:
        raise Incompatible(
            f"--model={settings.model} needs images of at least {smallest} pixels a side, and "
            f"these are {shape[0]}x{shape[1]}. Use --model=mlp or --model=resnet18."
        )


def method_of(settings: Settings, dataset: Dataset) -> AnyMethod:
    """The method alone, to ask what it can learn from."""
    return _method(settings, dataset, choice("loss", settings.loss).make(settings.values))


def _method(settings: Settings, dataset: Dataset, loss: Loss) -> AnyMethod:
    way, arguments = method_choice(settings.method), settings.method_arguments
    if way.takes_loss:
        arguments["loss"] = loss
    if settings.transition:
        arguments["transition"] = _transition(settings.transition, settings, dataset)
    return way.make(settings.values, **arguments)


def _transition(file: str, settings: Settings, dataset: Dataset) -> np.ndarray:
    from robust_clip.data import noise_files  # noqa: PLC0415 - pandas is slow to import.

    if not os.path.isfile(os.path.expanduser(file)):
        raise InputError(f"--transition={file}: there is no such file.")
    return noise_files.read_matrix(file, dataset.classes, settings.reading.encoding)


@functools.lru_cache(32)  # A user's model equals only itself, so a sweep must reuse this copy.
def _in_dtype(model: Model, dtype: str) -> Model:
    return dataclasses.replace(model, dtype=dtype)


def _check_method(settings: Settings, job: Job, loss: Loss) -> None:
    way, name = method_choice(settings.method), f"--method={settings.method}"
    if not way.takes_loss and loss != CROSS_ENTROPY:
        is_own = isinstance(settings.method, Supplied)
        hint = " To take one, its class needs a parameter `loss`." if is_own else ""
        raise Incompatible(
            f"{name} has a loss of its own, so it takes no --loss={settings.loss}.{hint}"
        )
    if not gives_margins(job.method) and job.optimizer.clip.needs:
        raise Incompatible(
            f"{name} takes --clip=none or --clip=global, not --clip={settings.clip}."
        )
    if settings.intact_only and settings.mixup:
        raise Incompatible("--mixup would blend the wrong labels back into --intact_only.")
    if settings.tau == "auto" and not job.optimizer.clip.automatic:
        raise Incompatible(f"--tau=auto is for --clip=cl. Give --clip={settings.clip} a number.")


def _check_parameters(settings: Settings, job: Job) -> None:
    if not settings.freeze and not isinstance(settings.optimizer, Supplied):
        return
    params = classifier.shapes(job.model, job.data.train.example_shape)["params"]
    if isinstance(settings.optimizer, Supplied):
        user_choices.check_optimizer(settings.optimizer, params)
    names = dict.fromkeys(top_level_name(path) for path, _ in jax.tree.leaves_with_path(params))
    for name in settings.freeze or ():
        if name not in names:
            raise Incompatible(
                f"--freeze={name}: the top-level names of this model's parameters are "
                f"{listing(names)}.{suggestion(name, names)}"
            )
    if set(settings.freeze or ()) == set(names):
        raise Incompatible("--freeze names every parameter, so there is nothing to train.")


def _check_clip(settings: Settings, job: Job, loss: object) -> None:
    clip = job.optimizer.clip
    if not isinstance(loss, MarginLoss):
        if clip.needs in ("margin", "link"):
            raise Incompatible(
                f"--clip={settings.clip} needs a loss of the margin, such as ce or gce, and "
                f"--loss={settings.loss} is a loss of the logits. It takes --clip=none, global or "
                "per_example."
            )
    elif clip.needs == "link" and not loss.has_link:
        raise Incompatible(
            f"--clip=cl caps a slope in the probability, and --loss={settings.loss} has no link to "
            "give one. Use --clip=l, or a loss with a link: ce, gce, linear, sigmoid or savage."
        )
    if clip.needs == "examples" and job.model.batch_norm:
        raise Incompatible(
            f"--clip=per_example needs a gradient for each example alone, but {settings.model}'s "
            "BatchNorm ties examples together. Use --clip=l, --clip=cl or --clip=global."
        )


def _check_judge(settings: Settings, job: Job) -> None:
    if settings.checked and settings.intact_only:
        raise Incompatible("--intact_only knows every true label, so --checked can add nothing.")
    if not settings.judge or settings.checked:
        return
    if not gives_margins(job.method):
        raise Incompatible(
            f"--judge replaces the labels by soft labels, and --method={settings.method} works on "
            "the labels themselves. Use one of the two."
        )
    if settings.intact_only:
        raise Incompatible("--intact_only keeps only right labels, so there is nothing to --judge.")


def _combination(settings: Settings, job: Job) -> Combination:
    """What the run uses, for its target to accept or refuse."""
    method = job.method
    of_logits = gives_margins(method) and not isinstance(method.loss, MarginLoss)
    blending = [f"--{name}" for name in ("judge", "mixup") if settings.values[name]]
    if settings.checked and settings.judge:  # A target that cannot blend gets hard labels.
        blending.remove("--judge")
    return Combination(
        batch_size=job.plan.batch_size,
        method_without_margins=None if gives_margins(method) else f"--method={settings.method}",
        loss_of_logits=f"--loss={settings.loss}" if of_logits else None,
        blending=blending[0] if blending else None,
        per_example_clip=job.optimizer.clip.needs == "examples",
        label_smoothing=bool(settings.values["label_smoothing"]),
        example_history=bool(settings.example_history),
    )
