"""Fills in the settings that a user left out, from the recipes of the choices that were made."""

from collections.abc import Mapping
from typing import Any

from robust_clip._src.loss_choices import ALIASES
from robust_clip._src.settings import Choice, as_text
from robust_clip.data import records
from robust_clip.data.dataset import Dataset
from robust_clip.experiment import user_choices
from robust_clip.experiment.config import CHOICES, DEFAULTS, Config, Resolved, pretrained_name
from robust_clip.experiment.user_code import Supplied
from robust_clip.models import MODELS
from robust_clip.models.model import FLOAT32, Problem
from robust_clip.models.pretrained.fine_tuned import PRETRAINED
from robust_clip.training import devices
from robust_clip.training.objectives import OBJECTIVES

_BASE = {
    "augment": False,
    "optimizer": "adam",
    "weight_decay": 0.0,
    "schedule": "constant",
    "epochs": 30,
    "batch_size": 128,
}
# At these values a setting does nothing, so the run is the one without it.
_OFF: dict[str, object] = dict.fromkeys(
    ("l1_penalty", "ema", "label_smoothing", "mixup", "example_history", "intact_only"), 0
)
_OFF |= {"imbalance": 1, "scale": "standard", "judge": "none", "strong_augment": False}
_OFF |= {"calibrate": False}
_OF_THE_RATE = ("learning_rate", "schedule", "warmup_steps", "warmup_share", "head_rate")
_SUPPLIED = {
    "model": user_choices.model,
    "loss": user_choices.loss,
    "method": user_choices.method,
    "optimizer": user_choices.optimizer,
}


def choice(settings: Mapping[str, Any], flag: str) -> Any:
    """What a flag such as --model names: a built-in choice, or the user's own."""
    value = settings[flag]
    if flag == "model" and pretrained_name(value):
        return PRETRAINED
    return _SUPPLIED[flag](value) if isinstance(value, Supplied) else CHOICES[flag][value]


def problem(settings: Mapping[str, Any], data: Mapping[str, Any]) -> Problem:
    """What a model must know of data that has this description."""
    input_type, origin = (data["encoding"].get(name) for name in ("input_type", "pretrained"))
    return Problem(
        tuple(data["example_shape"]),
        len(data["classes"]),
        OBJECTIVES[settings["objective"]].balanced,
        devices.axis_name(),
        data["encoding"].get("channel_added", False),
        records.type_from_text(input_type) if input_type else FLOAT32,
        origin and (origin["name"], origin["revision"]),
    )


def resolve(given: Config, dataset: Dataset) -> Resolved:
    """Every setting that applies gets a value, and every other becomes None.

    Two configurations therefore describe the same run exactly when they resolve to equal ones.
    """
    balanced = OBJECTIVES[given.objective].balanced
    values = {name: default for name, default in DEFAULTS.items() if default is not None}
    values |= {"model": _default_model(given, dataset, balanced), **given}
    values["loss"] = ALIASES.get(values["loss"], values["loss"])
    model = choice(values, "model")
    recipe = {
        **_BASE,
        **model.recipe,
        **model.recipe_for(problem(values, dataset.describe())),
    }
    recipe |= choice(values, "loss").recipe | choice(recipe | values, "optimizer").recipe
    values = recipe | values
    if "learning_rate" not in given:
        rate = recipe.get("learning_rates", {}).get(values["optimizer"], recipe["learning_rate"])
        values["learning_rate"] = rate(values) if callable(rate) else rate
    if dataset.train.store.dtype.names:  # A dict of arrays.
        values["scale"] = "none"
    if user_choices.has_own_rate(values["optimizer"]):
        values |= {"learning_rate": None, "schedule": "constant"}
        values |= dict.fromkeys(("warmup_steps", "warmup_share", "head_rate"))
    if given.warmup_steps:
        values["warmup_share"] = None
    values.setdefault("calibrate", (values["clip"], values["method"]) != ("none", "supervised"))
    if given.noise_is_matrix:
        values["noise_rate"] = 0.0
    for flag in CHOICES:
        for name, setting in choice(values, flag).settings.items():
            if name not in values:
                values[name] = (
                    setting.default(values) if callable(setting.default) else setting.default
                )
    unset = [*_idle(values), *(name for name, off in _OFF.items() if values.get(name) == off)]
    if values.get("tau") != "auto":
        unset.append("tau_rule")
    return Resolved({name: None if name in unset else values.get(name) for name in DEFAULTS})


def ignored(given: Config, resolved: Resolved) -> list[str]:
    """A note for each setting that was given and has no effect."""
    causes = {"noise_rate": "noise"} if given.noise_rate != resolved.noise_rate else {}
    if user_choices.has_own_rate(resolved.optimizer):
        causes |= dict.fromkeys(_OF_THE_RATE, "optimizer")
    return [
        f"--{name} has no effect with --{cause}={as_text(resolved[cause])}."
        for name, cause in (causes | _idle(resolved)).items()
        if name in given
    ]


def _idle(settings: Mapping[str, Any]) -> dict[str, str]:
    """The settings that belong to choices that were not made, each with the flag that chose."""
    idle: dict[str, str] = {}
    for flag, choices in CHOICES.items():
        made: Choice = choice(settings, flag)
        owned = (name for other in choices.values() for name in other.settings)
        idle |= {name: flag for name in owned if name not in made.settings}
    return idle


def _default_model(config: Config, dataset: Dataset, balanced: bool) -> str:
    shape = dataset.train.example_shape
    if "crop" in dataset.encoding:  # Streamed photographs. Up to 64 pixels suit CIFAR's stem.
        return "resnet50_imagenet" if shape[0] > 64 else "resnet18"
    if len(shape) < 3 or min(shape[:2]) < (MODELS["cnn"].smallest_image or 0):
        return "mlp"
    if balanced:
        return "cnn"
    cifar = config.dataset.removeprefix("tfds:") in ("cifar10", "cifar100")
    return "resnet50" if cifar else "lenet"
