"""Fills in the settings that a user left out, from the recipes of the choices that were made."""

from typing import Any

from robust_clip._src.fields import Choice, Values, as_text
from robust_clip._src.loss_choices import ALIASES
from robust_clip.data import split_files
from robust_clip.data.features.featuriser import Featurised, Featuriser
from robust_clip.experiment import user_choices
from robust_clip.experiment.settings import CHOICES, Settings, pretrained_name
from robust_clip.experiment.user_code import Supplied
from robust_clip.methods._choices import METHODS, MethodChoice
from robust_clip.models import MODELS
from robust_clip.models.model import FLOAT32, Architecture, Problem
from robust_clip.models.pretrained.fine_tuned import PRETRAINED
from robust_clip.targets import Preference, Target, Tokens
from robust_clip.training import devices

# At these values a setting does nothing, so the run is the one without it.
_OFF = {
    "calibrate": False,
    "checked": "none",
    "ema": 0,
    "example_history": False,
    "imbalance": 1,
    "intact_only": False,
    "judge": "none",
    "l1_penalty": 0,
    "label_smoothing": 0,
    "mixup": 0,
    "scale": "standard",
    "strong_augment": False,
    "target": "class",
}
_SENTENCES = 8  # In a batch, as in transformers.
_OF_THE_RATE = ("learning_rate", "schedule", "warmup_steps", "warmup_share", "head_rate")


def architecture(model: str) -> Architecture:
    """What --model names."""
    if isinstance(model, Supplied):
        return user_choices.model(model)
    return PRETRAINED if pretrained_name(model) else MODELS[model]


def method_choice(method: str) -> MethodChoice:
    """What --method names."""
    return user_choices.method(method) if isinstance(method, Supplied) else METHODS[method]


def choice(flag: str, value: str) -> Choice:
    """What a flag such as --loss names: a built-in choice, or the user's own."""
    if flag == "model":
        return architecture(value)
    if flag == "method":
        return method_choice(value)
    if isinstance(value, Supplied):
        return user_choices.loss(value) if flag == "loss" else user_choices.optimizer(value)
    return CHOICES[flag][value]


def problem(featuriser: Featuriser, target: Target) -> Problem:
    """What a model must know of its inputs and outputs."""
    return Problem(
        featuriser.shape,
        target,
        devices.axis_name(),
        featuriser.layout.channel_added,
        FLOAT32 if featuriser.input_type is None else featuriser.input_type,
        featuriser.pretrained.snapshot if featuriser.pretrained else None,
        featuriser.window,
    )


def resolve(asked: Settings, dataset: Featurised, target: Target) -> Settings:
    """Every setting that applies gets a value, and every other becomes None.

    Two requests therefore describe the same run exactly when they resolve to equal values.
    """
    values = _with_recipes(asked, dataset, target)
    if dataset.train.store.dtype.names:  # A dict of arrays.
        values["scale"] = "none"
    if user_choices.has_own_rate(values["optimizer"]):
        values |= dict.fromkeys(_OF_THE_RATE) | {"schedule": "constant"}
    if not split_files.is_named(asked.test_data):
        values["test_data"] = None
    if not split_files.is_named(asked.validation_data):
        values["validation_data"] = split_files.OWN if dataset.validation else None
    if asked.warmup_steps:
        values["warmup_share"] = None
    has_checks = asked.checked not in (None, _OFF["checked"])
    values.setdefault("calibrate", asked.distorts_probabilities or has_checks)
    if asked.noise_is_matrix:
        values["noise_rate"] = 0.0
    for flag in CHOICES:
        made = choice(flag, values[flag])
        left_out = [setting for name, setting in made.settings.items() if name not in values]
        values = made.defaults | values
        values |= {s.name: s.flag.default_from(values) for s in left_out if s.flag.default_from}
    unset = [*_idle(asked, values), *(name for name in _OFF if values.get(name) == _OFF[name])]
    if values.get("tau") != "auto":
        unset.append("tau_rule")
    names = [name for name in asked.values if name not in unset]
    return asked.with_values({name: values.get(name) for name in names})


def ignored(asked: Settings, resolved: Settings) -> list[str]:
    """A note for each setting that was given and has no effect."""
    values = resolved.values
    causes = {"noise_rate": "noise"} if asked.noise_rate != resolved.noise_rate else {}
    if user_choices.has_own_rate(resolved.optimizer):
        causes |= dict.fromkeys(_OF_THE_RATE, "optimizer")
    return [
        f"--{name} has no effect with --{cause}={as_text(values[cause])}."
        for name, cause in (causes | _idle(asked, values)).items()
        if name in asked.given
    ]


def _with_recipes(asked: Settings, dataset: Featurised, target: Target) -> dict[str, Any]:
    """The given settings, over the recipes of the optimiser, the loss and the model in turn."""
    given = {"model": _default_model(asked, dataset, target), **asked.given}
    given["loss"] = ALIASES.get(asked.loss, asked.loss)
    model = architecture(given["model"])
    recipe = {name: value for name, value in asked.values.items() if value is not None}
    recipe |= {**model.recipe, **model.recipe_for(problem(dataset.featuriser, target))}
    optimizer = given.get("optimizer", recipe["optimizer"])
    recipe |= {**choice("loss", given["loss"]).recipe, **choice("optimizer", optimizer).recipe}
    if isinstance(target, Tokens | Preference):  # Augmentation varies an example that is one input.
        recipe["augment"] = False
    if isinstance(target, Tokens):  # A sentence has dozens of labels, and there are few sentences.
        recipe["batch_size"] = _SENTENCES
    values = recipe | given
    if "learning_rate" not in given:
        rate = recipe.get("learning_rates", {}).get(optimizer, recipe["learning_rate"])
        values["learning_rate"] = rate(values) if callable(rate) else rate
    return values


def _idle(asked: Settings, values: Values) -> dict[str, str]:
    """The settings that belong to choices that were not made, each with the flag that chose."""
    idle: dict[str, str] = {}
    for flag, choices in CHOICES.items():
        made = choice(flag, values[flag])
        owned = (name for other in choices.values() for name in other.defaults)
        idle |= {name: flag for name in owned if name not in made.defaults}
    for name in asked.method_arguments:
        if not user_choices.takes_argument(asked.method, name):
            idle[f"method.{name}"] = "method"
    return idle


def _default_model(asked: Settings, dataset: Featurised, target: Target) -> str:
    shape = dataset.featuriser.shape
    if isinstance(target, Tokens):
        return "mlp"
    if dataset.featuriser.streams:  # Streamed photographs. Up to 64 pixels suit CIFAR's stem.
        return "resnet50_imagenet" if shape[0] > 64 else "resnet18"
    if len(shape) < 3 or min(shape[:2]) < (MODELS["cnn"].smallest_image or 0):
        return "mlp"
    if target.balanced:
        return "cnn"
    cifar = asked.dataset.removeprefix("tfds:") in ("cifar10", "cifar100")
    return "resnet50" if cifar else "lenet"
