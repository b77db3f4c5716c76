"""The settings of a run: those that always apply, and those of each model, loss and method.

To add one, add a field to `Settings`, or a parameter to what a choice builds. `make keywords` then
tells editors of it.
"""

import contextlib
import dataclasses
import math
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from robust_clip import noise
from robust_clip._src import fields
from robust_clip._src.errors import InputError
from robust_clip._src.fields import (
    Choice,
    Count,
    Flag,
    Must,
    Names,
    NonNegative,
    Part,
    Positive,
    Seed,
    Setting,
    Share,
    Text,
    Values,
    as_text,
    one_of,
)
from robust_clip._src.loss_choices import ALIASES, LOSSES
from robust_clip.data import sources, split_files
from robust_clip.data.reading import Reading
from robust_clip.experiment.flag_files import METHOD_ARGUMENT
from robust_clip.experiment.user_code import Supplied, is_reference, name_of
from robust_clip.methods._choices import METHODS
from robust_clip.methods.elr_plus import StrongAugment
from robust_clip.models import MODELS
from robust_clip.models.pretrained.fine_tuned import PREFIX
from robust_clip.targets import OBJECTIVES, TARGETS
from robust_clip.training.clips import CLIPS, Tau
from robust_clip.training.optimizers import OPTIMIZERS
from robust_clip.training.schedules import SCHEDULES

CHOICES: dict[str, Mapping[str, Choice]] = {
    "model": MODELS,
    "method": METHODS,
    "loss": LOSSES,
    "clip": CLIPS,
    "optimizer": OPTIMIZERS,
    "schedule": SCHEDULES,
}
# These may name a user's code. In Python they may be the thing itself.
CODE = ("model", "loss", "method", "optimizer")
_BY_RECIPE = "A model's recipe may have another default."


def pretrained_name(model: str | None) -> str | None:
    """The NAME of --model=hf:NAME; None for any other model."""
    if model and not isinstance(model, Supplied) and model.startswith(PREFIX):
        return model.removeprefix(PREFIX)
    return None


def _choice_or_code(flag: str) -> Must:
    def convert(given: object) -> str:
        if isinstance(given, Supplied):
            return given
        if not isinstance(given, str):
            return Supplied(flag, name_of(given), given)
        if not is_reference(name := given.strip()):
            return name
        # hf:NAME is a pretrained model, unless the user's module `hf` has that name.
        supplied = Supplied(flag, name)
        return name if is_pretrained(name) and not supplied.exists else supplied

    def is_pretrained(name: str) -> bool:
        return flag == "model" and bool(pretrained_name(name))

    def is_known(name: str) -> bool:
        is_ours = name in CHOICES[flag] or (flag == "loss" and name in ALIASES)
        return is_ours or isinstance(name, Supplied) or is_pretrained(name)

    names = one_of(*CHOICES[flag])
    return Must(f"{names.be}, or module:name for your own", is_known, convert, names.choices)


def _path_or_data(flag: str) -> Must:
    def convert(given: object) -> str:
        if isinstance(given, Supplied):
            return given
        if isinstance(given, str | os.PathLike):
            return fields.convert(str, given)
        return Supplied(flag, "<in memory>", given)

    return Must("a name or path", bool, convert)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """What one run is. Make one with `Settings.of`; `defaults.resolve` then applies the recipes.

    Attributes:
      of_choices: The settings that a choice declares, such as `hidden`, and the arguments of a
        user's method, such as `method.q`.
      given: The settings that the user gave, as opposed to defaults.
    """

    dataset: Annotated[
        str,
        _path_or_data("dataset"),
        Flag(
            "digits, mnist, fashion_mnist, cifar10, cifar100, animal10n, clothing1m, webvision, "
            "webvision50, tfds:NAME, list:TRAIN:TEST, or a path."
        ),
    ] = "digits"
    test_data: Annotated[
        str | None,
        _path_or_data("test_data"),
        Flag("A separate file or folder to test on, read like --dataset."),
    ] = None
    validation_data: Annotated[
        str | None,
        _path_or_data("validation_data"),
        Flag(
            "A separate file or folder whose labels select an epoch, tune and calibrate. By "
            "default, any arrays x_val and y_val of --dataset do; with none, they do not."
        ),
    ] = None
    data_dir: Annotated[
        Text | None, Flag("Folder, or gs:// URL, that holds or will receive a named set.")
    ] = None
    target: Annotated[
        str | None,
        one_of(*TARGETS),
        Flag(
            "What a row's label is: one class (the default), a list of tags, a class for each of "
            "its tokens, or a preference between its two items."
        ),
    ] = None
    label: Annotated[
        Text | None,
        Flag(
            "Label column (default label) or array (default y_train); or a:b:c, one for each "
            "annotator or tag. For cifar10, one of CIFAR-10N's: worst, aggregate, annotator1 to "
            "3. For cifar100, CIFAR-100N's: noisy."
        ),
    ] = None
    votes: Annotated[
        Text | None, Flag("A table of item, annotator and label, in place of the labels.")
    ] = None
    clean_label: Annotated[
        Text | None,
        Flag("A second column or array, of true labels: never trained on, only scored against."),
    ] = None
    reading: Reading = dataclasses.field(default_factory=Reading)

    # Which examples are used.
    positive: Annotated[
        Names | None, Flag("Makes the data binary: the positive classes, or even or odd.")
    ] = None
    negative: Annotated[Names | None, Flag("The negative classes; default the rest.")] = None
    imbalance: Annotated[
        float | None,
        Must("a number of 1 or more", lambda x: 1 <= x < math.inf),
        Flag("Thins the training classes geometrically, to this ratio of largest to smallest."),
    ] = None
    first_rows: Annotated[
        tuple[int, ...] | None,
        Must("one or two whole numbers of 1 or more", lambda n: len(n) in (1, 2) and min(n) > 0),
        Flag("Read only the first N training rows, or with N:M also the first M test rows."),
    ] = None
    train_size: Annotated[
        Count | None,
        Flag("Use this many training examples; with --pi, half in each corrupted set."),
    ] = None
    test_size: Annotated[Count | None, Flag("Test on a class-balanced sample of this size.")] = None
    unlabelled: Annotated[
        bool | None,
        Flag(
            "Also learn from the rows that have no label, if the run can. It is on with "
            "--method=consistent, --judge or --checked; --nounlabelled turns it off."
        ),
    ] = None
    validation_fraction: Annotated[
        Part,
        Flag("Share of the training rows, or of any --checked ones, held out to select an epoch."),
    ] = 0.0

    # Their labels.
    noise: Annotated[
        Text,
        Flag(
            "symmetric, pair, instance, or the file of a transition matrix. For tags and tokens, "
            "symmetric or missing."
        ),
    ] = "symmetric"
    noise_rate: Annotated[Share, Flag("Chance that a training label is corrupted.")] = 0.0
    noisy_labels: Annotated[Text | None, Flag("A CSV or .npy of your own labels to train on.")] = (
        None
    )
    pi: Annotated[Share | None, Flag("Share of true positives among those labelled positive.")] = (
        None
    )
    pi_prime: Annotated[Share | None, Flag("Their share among those labelled negative.")] = None
    intact_only: Annotated[
        bool | None, Flag("Learn only from the labels that are right, as a yardstick.")
    ] = None
    judge: Annotated[
        str | None,
        _path_or_data("judge"),
        Flag(
            "A frozen encoder's name, or a .npy of features with a row for each training example. "
            "It turns the labels into soft labels, and ranks them in suspects.csv. Default none."
        ),
    ] = None
    checked: Annotated[
        str | None,
        _path_or_data("checked"),
        Flag(
            "True labels for some training rows: a file of decisions, or a `fit` workdir. They "
            "show how all the other labels go wrong. Default none."
        ),
    ] = None

    # The model.
    model: Annotated[
        str, _choice_or_code("model"), Flag("The network. For images the default is a CNN.")
    ] = "mlp"
    head_rate: Annotated[Positive | None, Flag("The head's learning rate over the body's.")] = None
    warmup_share: Annotated[
        Part | None, Flag("Share of the steps that warm up, unless --warmup_steps is given.")
    ] = None
    init_from: Annotated[
        str | None,
        _path_or_data("init_from"),
        Flag("Start from the weights in a train workdir, .npz, .msgpack or .safetensors."),
    ] = None
    freeze: Annotated[
        Names | None, Flag("The parameters under these top-level names never change.")
    ] = None
    scale: Annotated[
        Literal["standard", "none"] | None,
        Flag(
            "By default features are standardised. With none they reach the model as they are, "
            "integers included."
        ),
    ] = None
    augment: Annotated[bool, Flag("Shift images by a few pixels, and flip them, at random.")] = (
        False
    )
    dtype: Annotated[
        Literal["float32", "bfloat16"],
        Flag(
            "Compute type; parameters stay float32. On a CPU, the built-in convolutional networks "
            "compute in float32 either way, which is quicker. GPUs and TPUs round the inputs of "
            "float32 products unless JAX_DEFAULT_MATMUL_PRECISION=highest."
        ),
    ] = "float32"

    # What it learns by.
    objective: Annotated[str, one_of(*OBJECTIVES), Flag("What to optimise.")] = "accuracy"
    method: Annotated[str, _choice_or_code("method"), Flag("The way of training.")] = "supervised"
    mixup: Annotated[
        NonNegative | None, Flag("Blend pairs of examples, in Beta(mixup, mixup) shares.")
    ] = None
    strong_augment: StrongAugment | None = None
    transition: Annotated[
        Text | None, Flag("The file of a known transition matrix; else it is estimated.")
    ] = None
    loss: Annotated[str, _choice_or_code("loss"), Flag("The loss.")] = "ce"
    clip: Annotated[str, one_of(*CLIPS), Flag("What is clipped.")] = "none"
    global_tau: Annotated[
        float | None,
        Must("a number above 0", lambda x: x > 0),
        Flag("Adds global clipping after another clip."),
    ] = None
    tau: Tau | None = None
    calibrate: Annotated[
        bool | None,
        Flag(
            "Scale the outputs to be probabilities, on the validation split or else on at most 5% "
            "and 500 of the training rows, which are then not learnt from. It is on after any "
            "--clip or --method, and with --checked; --nocalibrate turns it off."
        ),
    ] = None

    # How it steps, and for how long.
    optimizer: Annotated[
        str, _choice_or_code("optimizer"), Flag(f"The optimiser. {_BY_RECIPE}")
    ] = "adam"
    momentum: Annotated[
        Part | None, Flag("Momentum: plain for heavy_ball, or else Nesterov's.")
    ] = None
    learning_rate: Annotated[Positive | None, Flag("The initial learning rate.")] = None
    weight_decay: Annotated[
        NonNegative, Flag(f"L2 penalty, after any clipping; for adamw, decoupled. {_BY_RECIPE}")
    ] = 0.0
    l1_penalty: Annotated[NonNegative | None, Flag("L1 penalty; by default only anl has one.")] = (
        None
    )
    ema: Annotated[
        Part | None,
        Flag("Also keep a moving average of the weights, with this decay per step, as in 0.99."),
    ] = None
    schedule: Annotated[
        str, one_of(*SCHEDULES), Flag(f"How the learning rate falls. {_BY_RECIPE}")
    ] = "constant"
    warmup_steps: Annotated[
        Count | None, Flag("Steps over which the learning rate first rises.")
    ] = None
    epochs: Annotated[Count, Flag(f"Passes over the training set. {_BY_RECIPE}")] = 30
    max_steps: Annotated[Count | None, Flag("Stop after this many steps, if that is sooner.")] = (
        None
    )
    batch_size: Annotated[
        Count, Flag(f"Examples per step, over all devices together. {_BY_RECIPE}")
    ] = 128
    eval_every: Annotated[Count, Flag("Epochs between evaluations.")] = 1
    example_history: Annotated[
        bool | None,
        Flag("Write examples.csv: each example's mean margin, and how often it was clipped."),
    ] = None
    seed: Annotated[Seed, Flag("Fixes splits, noise, initial weights and batch order.")] = 0

    of_choices: Values = dataclasses.field(default_factory=dict)
    given: Values = dataclasses.field(default_factory=dict)

    @staticmethod
    def of(**given: object) -> "Settings":
        """Checks each value, which is a Python value or a flag's text. None leaves one out."""
        checked = fields.check(known(given), given)
        settings = Settings(given=checked).with_values(checked)
        settings._check_together()
        return settings

    def replace(self, **changes: object) -> "Settings":
        return Settings.of(**{**self.given, **changes})

    def with_values(self, values: Values) -> "Settings":
        """The same request with these values, which are not checked again."""
        of_choices = {name: value for name, value in values.items() if name not in _FIELDS}
        return fields.fill(Settings, values, of_choices=of_choices, given=self.given)

    @property
    def values(self) -> dict[str, Any]:
        """Every setting by the name of its flag, with None where it has no value."""
        return dict.fromkeys(_NAMES) | fields.values_of(self) | {**self.of_choices}

    def to_json(self) -> dict[str, Any]:
        stored = self.values | self.reading.to_json()
        return {name: fields.as_json(value) for name, value in stored.items()}

    def given_to_json(self) -> dict[str, Any]:
        stored = self.to_json()
        return {name: stored[name] for name in self.given}

    def over(self, stored: Values) -> "Settings":
        """The same request, with these stored flags in place of the defaults."""
        return Settings.of(**{**stored, **self.given})

    @property
    def other_target(self) -> str | None:
        """The value of --target, unless each example has one class."""
        return None if self.target == "class" else self.target

    @property
    def noise_is_matrix(self) -> bool:
        return self.noise not in ("symmetric", "pair", "instance", "missing")

    @property
    def distorts_probabilities(self) -> bool:
        return (self.clip, self.method) != ("none", "supervised")

    @property
    def user_model(self) -> Supplied | None:
        return self.model if isinstance(self.model, Supplied) else None

    @property
    def method_arguments(self) -> dict[str, object]:
        """What --method.NAME gives to a user's method, by NAME."""
        named = {name: value for name, value in self.of_choices.items() if is_method_argument(name)}
        return {name.removeprefix("method."): value for name, value in named.items()}

    @property
    def code(self) -> dict[str, str | None]:
        """A checksum of each part that is the user's own."""
        parts = {name: getattr(self, name) for name in CODE}
        return {name: part.checksum for name, part in parts.items() if isinstance(part, Supplied)}

    def _check_together(self) -> None:
        if self.pi is not None and self.pi_prime is not None:
            noise.check_priors(self.pi, self.pi_prime)
        elif self.pi is not None or self.pi_prime is not None:
            raise InputError("--pi and --pi_prime go together, as in --pi=0.65 --pi_prime=0.45.")
        is_symmetric = self.noise == "symmetric"
        noises = {
            "pi": self.pi is not None,
            "noise": not is_symmetric,
            "noise_rate": is_symmetric and self.noise_rate,
            "noisy_labels": self.noisy_labels,
            "clean_label": self.clean_label,
        }
        if len(used := [name for name, is_used in noises.items() if is_used]) > 1:
            raise InputError(f"--{used[0]} and --{used[1]} are two sources of noise; use one.")
        if self.clean_label and self.clean_label == self.label:
            raise InputError("--clean_label and --label must name different labels.")
        if self.validation_fraction and split_files.is_named(self.validation_data):
            raise InputError(
                "--validation_data and --validation_fraction each give a validation split; use one."
            )
        if self.negative and not self.positive:
            raise InputError("--negative needs --positive.")
        sources.check_data_dir(self.dataset, self.data_dir)


def is_method_argument(name: str) -> bool:
    return name.startswith("method.") and name.removeprefix("method.").isidentifier()


def known(names: Values) -> dict[str, Setting]:
    """Every setting, with one for each of these names that is an argument of a user's method."""
    arguments = filter(is_method_argument, names)
    return SETTINGS | {name: dataclasses.replace(_ARGUMENT, name=name) for name in arguments}


def _number_or_word(given: object) -> object:
    """Text is a number, true or false if it reads as one, since its type is not declared."""
    if not isinstance(given, str):
        return fields.plain(given)
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(given)
    return {"true": True, "false": False}.get(given.lower(), given)


_ARGUMENT = Setting(
    name=METHOD_ARGUMENT,
    type=object,
    flag=Flag("An argument of your own method's class, as in --method=mine:Gce --method.q=0.7."),
    must=Must(
        "a number, a word, true or false",
        lambda x: isinstance(x, int | str) or (isinstance(x, float) and x > -math.inf),
        _number_or_word,
    ),
    default=None,
    required=False,
)
_FIELDS = fields.settings_of(Settings)


def _of_choices(flag: str) -> dict[str, Setting]:
    """The settings that apply only with some values of this flag. Their help says with which."""
    choices, found = CHOICES[flag], {}
    for name in dict.fromkeys(name for choice in choices.values() for name in choice.defaults):
        owners = {key: choice for key, choice in choices.items() if name in choice.defaults}
        setting = _FIELDS.get(name) or next(iter(owners.values())).settings[name]
        shown = [
            f"{key} (default {as_text(default)})" if (default := choice.defaults[name]) else key
            for key, choice in owners.items()
        ]
        text = f"{setting.flag.help} For --{flag}={', '.join(shown)}."
        found[name] = dataclasses.replace(setting, flag=Flag(text), default=None, required=False)
    return found


def _every_setting() -> dict[str, Setting]:
    """Each choice's settings follow the flag that makes the choice."""
    found: dict[str, Setting] = {}
    for name, setting in _FIELDS.items():
        found.setdefault(name, setting)
        found |= _of_choices(name) if name in CHOICES else {}
        found |= {METHOD_ARGUMENT: _ARGUMENT} if name == "method" else {}
    return found


SETTINGS = _every_setting()
_NAMES = [name for name in SETTINGS if name != METHOD_ARGUMENT]
