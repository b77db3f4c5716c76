"""Fills in the settings that a user left out, and refuses combinations that cannot work.

The MNIST and CIFAR recipes are those of Mizrahi et al. (ReScience C, 2021), since Menon et al.
give no learning rates or lengths. The CNN's recipe is that of Charoenphakdee et al.
"""

import dataclasses
from typing import Any

from robust_clip import Composite
from robust_clip._errors import InputError, listing
from robust_clip.data.dataset import Dataset
from robust_clip.training.objectives import ALIASES, BASELINES, LOSSES
from robust_clip.workflows.config import Config, as_text

MAX_AUC_BATCH = 8192
_SMALLEST_IMAGE = {"lenet": 12, "cnn": 16, "resnet18": 1, "resnet50": 1}

_BASE: dict[str, Any] = {
    "hidden": (256, 256),
    "width": 64,
    "dropout": 0.0,
    "augment": False,
    "alpha": 0.7,
    "barrier_slope": 200.0,
    "barrier_width": 50.0,
    "agce_a": 6.0,
    "agce_q": 1.5,
    "logit_tau": 1.5,
    "optimizer": "adam",
    "learning_rate": 1e-3,
    "momentum": 0.9,
    "weight_decay": 0.0,
    "schedule": "constant",
    "decay_factor": 0.1,
    "decay_steps": 10_000,
    "epochs": 30,
    "batch_size": 128,
}
# The paper's choice for global clipping.
_TAUS = {"global": 0.1, "per_example": 1.0, "l": 0.5, "cl": "auto"}
# Their authors' settings for CIFAR-10.
_BASELINES: dict[str, dict[str, Any]] = {
    "sce": {"loss_weights": (0.1, 1.0)},
    "nce_rce": {"loss_weights": (1.0, 1.0)},
    "nce_agce": {"loss_weights": (1.0, 4.0)},
    "anl": {"loss_weights": (5.0, 5.0), "l1_penalty": 5e-5},
}
_LENET = {"weight_decay": 1e-3, "schedule": "exponential", "epochs": 20, "batch_size": 32}
_CNN = {"optimizer": "amsgrad", "learning_rate": 1e-4, "dropout": 0.5, "epochs": 50}
_POSTER_TABLE = {"hidden": (500,), "optimizer": "amsgrad", "epochs": 100, "batch_size": 1000}
_RESNET = {"optimizer": "sgd", "momentum": 0.1, "weight_decay": 5e-4, "schedule": "step"}
_CIFAR10 = {"epochs": 400, "batch_size": 64, "decay_epochs": (160, 300, 360)}
_CIFAR100 = {"epochs": 200, "decay_factor": 0.2, "decay_epochs": (60, 120, 160)}


def resolve(given: Config, dataset: Dataset) -> Config:
    """Every setting that applies gets a value, and every other becomes None.

    Two configurations therefore describe the same run exactly when they resolve to equal ones.
    """
    settings = {k: v for k, v in dataclasses.asdict(given).items() if v is not None}
    settings.setdefault("model", _default_model(given, dataset))
    settings["loss"] = ALIASES.get(given.loss, given.loss)
    config = Config(**{**_recipe(settings, dataset), **settings})
    unset: dict[str, Any] = dict.fromkeys(_idle_settings(config))
    unset |= {name: None for name in ("l1_penalty", "ema") if not getattr(config, name)}
    if config.noise_is_matrix:
        unset["noise_rate"] = 0.0
    config = dataclasses.replace(config, **unset)
    _check(config, dataset)
    return config


def ignored(given: Config, resolved: Config) -> list[str]:
    """A note for each setting that was given and has no effect."""
    causes = {"noise_rate": "noise"} if given.noise_rate != resolved.noise_rate else {}
    return [
        f"--{name} has no effect with --{cause}={as_text(getattr(resolved, cause))}."
        for name, cause in (causes | _idle_settings(resolved)).items()
        if getattr(given, name) is not None
    ]


def _default_model(config: Config, dataset: Dataset) -> str:
    shape = dataset.train.example_shape
    if len(shape) == 1 or min(shape[:2]) < _SMALLEST_IMAGE["cnn"]:
        return "mlp"
    if config.objective != "accuracy":
        return "cnn"
    return (
        "resnet50" if config.dataset.removeprefix("tfds:") in ("cifar10", "cifar100") else "lenet"
    )


def _recipe(settings: dict[str, Any], dataset: Dataset) -> dict[str, Any]:
    model, shape = settings["model"], dataset.train.example_shape
    many_classes, colour = len(dataset.classes) > 10, len(shape) == 3 and shape[-1] == 3
    recipe = dict(_BASE)
    if model == "lenet":
        recipe |= _LENET
    elif model == "cnn":
        recipe |= _CNN | {"weight_decay": 1e-4 if colour else 0.0}
    elif model.startswith("resnet"):
        # Digits and letters must not be mirrored, and they come in grey.
        recipe |= _RESNET | (_CIFAR100 if many_classes else _CIFAR10) | {"augment": colour}
    elif settings["objective"] != "accuracy":
        recipe |= _POSTER_TABLE
    if model == "resnet50":
        recipe["warmup_steps"] = 100  # At 0.1 from the start, its 2,048-input head overshoots.
    if settings.get("optimizer", recipe["optimizer"]) == "sgd":
        recipe["learning_rate"] = 0.1 if model.startswith("resnet") else 0.01
    # A shortened run keeps the shape of its schedule.
    shares = [e / recipe["epochs"] for e in recipe.get("decay_epochs", ())] or [0.5, 0.75]
    epochs = settings.get("epochs", recipe["epochs"])
    recipe["decay_epochs"] = tuple(max(1, round(share * epochs)) for share in shares)
    recipe["logit_delta"] = 1 / settings.get("logit_tau", recipe["logit_tau"])
    return recipe | _BASELINES.get(settings["loss"], {}) | {"tau": _TAUS.get(settings["clip"])}


def _idle_settings(config: Config) -> dict[str, str]:
    """The settings that do not apply, each with the setting that makes it so."""
    applies = {
        "tau": ("clip", "global per_example l cl"),
        "hidden": ("model", "mlp"),
        "width": ("model", "resnet18 resnet50"),
        "dropout": ("model", "mlp lenet cnn"),
        "alpha": ("loss", "gce"),
        "barrier_slope": ("loss", "barrier_hinge"),
        "barrier_width": ("loss", "barrier_hinge"),
        "loss_weights": ("loss", "sce nce_rce nce_agce anl"),
        "agce_a": ("loss", "nce_agce"),
        "agce_q": ("loss", "nce_agce"),
        "logit_tau": ("loss", "logit_clip"),
        "logit_delta": ("loss", "logit_clip"),
        "momentum": ("optimizer", "sgd"),
        "decay_factor": ("schedule", "exponential step"),
        "decay_steps": ("schedule", "exponential"),
        "decay_epochs": ("schedule", "step"),
        "global_tau": ("clip", "none per_example l cl"),
    }
    return {
        name: cause
        for name, (cause, values) in applies.items()
        if getattr(config, cause) not in values.split()
    }


def _check(config: Config, dataset: Dataset) -> None:
    shape, model, classes = dataset.train.example_shape, str(config.model), dataset.classes
    if len(classes) > 2 and (config.objective == "auc" or config.pi is not None):
        what, other = ("--objective=auc", "--objective=ber")
        if config.objective != "auc":
            what, other = "--pi", "--noise_rate"
        raise InputError(
            f"{what} needs two classes, and this data has {len(classes)} ({listing(classes)}). "
            f"Group them with --positive, as in --positive={classes[0]}, or use {other}."
        )
    if len(shape) == 1 and (model in _SMALLEST_IMAGE or config.augment):
        what = "--augment" if model not in _SMALLEST_IMAGE else f"--model={model}"
        raise InputError(
            f"{what} needs images, and this data has vectors of {shape[0]} features. Use "
            "--model=mlp or --model=linear, without --augment."
        )
    if min(shape[:2]) < _SMALLEST_IMAGE.get(model, 0):
        raise InputError(
            f"--model={model} needs images of at least {_SMALLEST_IMAGE[model]} pixels a side, "
            f"and these are {shape[0]}x{shape[1]}. Use --model=mlp or --model=resnet18."
        )
    if config.tau == "auto" and config.clip != "cl":
        raise InputError(f"--tau=auto is for --clip=cl. Give --clip={config.clip} a number.")
    if config.loss in BASELINES and (config.clip in ("l", "cl") or config.objective == "auc"):
        what = "--objective=auc" if config.objective == "auc" else f"--clip={config.clip}"
        raise InputError(
            f"{what} needs a loss of the margin, such as ce or gce, and --loss={config.loss} is a "
            "loss of the logits. It takes --clip=none, global or per_example, and --objective=ber."
        )
    if config.clip == "cl" and not isinstance(LOSSES[config.loss](), Composite):
        raise InputError(
            f"--clip=cl caps a slope in the probability, and --loss={config.loss} has no link to "
            "give one. Use --clip=l, or a loss with a link: ce, gce, linear, sigmoid or savage."
        )
    if config.clip == "per_example" and (model.startswith("resnet") or config.objective == "auc"):
        cause = (
            "--objective=auc pairs" if config.objective == "auc" else f"{model}'s BatchNorm ties"
        )
        raise InputError(
            f"--clip=per_example needs a gradient for each example alone, but {cause} examples "
            "together. Use --clip=l, --clip=cl or --clip=global."
        )
    batch_size = min(config.batch_size or 0, config.train_size or len(dataset.train))
    if config.objective == "auc" and not 2 <= batch_size <= MAX_AUC_BATCH:
        raise InputError(
            "--objective=auc compares every pair in a batch, so --batch_size must be from 2 to "
            f"{MAX_AUC_BATCH}."
        )
