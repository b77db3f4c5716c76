"""The flags of a run: those that always apply, and those of each model, loss and method."""

import codecs
import dataclasses
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

from robust_clip import noise
from robust_clip._src.errors import InputError, suggestion
from robust_clip._src.loss_choices import ALIASES, LOSSES
from robust_clip._src.settings import (
    BOOLEAN,
    COUNT,
    COUNTS,
    NON_NEGATIVE,
    PART,
    POSITIVE,
    SEED,
    SHARE,
    TEXT,
    Choice,
    Kind,
    Setting,
    as_text,
    number,
    one_of,
)
from robust_clip.experiment.user_code import Supplied, is_reference, name_of
from robust_clip.methods._choices import METHODS
from robust_clip.models import MODELS
from robust_clip.models.pretrained.fine_tuned import PREFIX
from robust_clip.training.clips import CLIPS
from robust_clip.training.objectives import OBJECTIVES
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
# In Python, these may be the thing itself in place of its name.
_CODE, _HELD = ("model", "loss", "method", "optimizer"), ("dataset", "init_from", "judge")
_NAMES = Kind(lambda text: tuple(text.split(":")), all, "class names separated by colons")
_LAYERS = dataclasses.replace(_NAMES, description="names of parameters, separated by colons")


def _codec(name: str) -> str:
    try:
        b"".decode(name)
        return codecs.lookup(name).name
    except LookupError as error:
        raise ValueError(name) from error


_CODEC = Kind(_codec, bool, "the name of a text encoding, such as utf-8, cp1251 or shift_jis")


def pretrained_name(model: object) -> str | None:
    """The NAME of --model=hf:NAME; None for any other model."""
    if isinstance(model, str) and not isinstance(model, Supplied) and model.startswith(PREFIX):
        return model.removeprefix(PREFIX)
    return None


def _read_choice(flag: str, text: str) -> str:
    """hf:NAME is a pretrained model, unless the user's module `hf` has that name."""
    if not is_reference(text):
        return text
    supplied = Supplied(flag, text)
    return text if flag == "model" and pretrained_name(text) and not supplied.exists else supplied


def _choosing(flag: str, text: str, default: str | None = None) -> dict[str, Setting]:
    """A flag that picks a choice, followed by the flags that its choices own."""
    choices = CHOICES[flag]
    kind = one_of(*choices)
    if flag in _CODE:
        kind = dataclasses.replace(
            kind,
            parse=lambda text: _read_choice(flag, text),
            accepts=lambda x: (
                x in choices
                or isinstance(x, Supplied)
                or (flag == "loss" and x in ALIASES)
                or (flag == "model" and bool(pretrained_name(x)))
            ),
            description=f"{kind.description}, or module:name for your own",
        )
    settings = {flag: Setting(kind, text, default)}
    for name in dict.fromkeys(name for choice in choices.values() for name in choice.settings):
        owners = {key: c.settings[name] for key, c in choices.items() if name in c.settings}
        shown = ", ".join(
            key
            if s.default is None or callable(s.default)
            else f"{key} (default {as_text(s.default)})"
            for key, s in owners.items()
        )
        first = next(iter(owners.values()))
        settings[name] = Setting(first.kind, f"{first.help} For --{flag}={shown}.")
    return settings


SETTINGS: dict[str, Setting] = {
    "dataset": Setting(
        TEXT,
        "digits, mnist, fashion_mnist, cifar10, cifar100, animal10n, clothing1m, webvision, "
        "webvision50, tfds:NAME, list:TRAIN:TEST, or a path.",
        "digits",
    ),
    "data_dir": Setting(TEXT, "Folder, or gs:// URL, that holds or will receive a named set."),
    "label": Setting(
        TEXT,
        "Label column (default label) or array (default y_train). "
        "For cifar10, one of CIFAR-10N's: worst, aggregate, annotator1 to 3. "
        "For cifar100, CIFAR-100N's: noisy.",
    ),
    "clean_label": Setting(
        TEXT, "A second column or array, of true labels: never trained on, only scored against."
    ),
    "no_label": Setting(TEXT, "The label that means no label, such as -1. A blank always does."),
    "encoding": Setting(_CODEC, "That of text files, if it is not Unicode: cp1251, shift_jis."),
    "header": Setting(
        BOOLEAN, "With --noheader, a table's columns are column1, column2 and so on."
    ),
    "id": Setting(TEXT, "The column that names each row."),
    "ignore": Setting(TEXT, "Columns to leave out, and never to show, separated by colons."),
    "group": Setting(
        TEXT,
        "Columns whose equal values keep rows on one side of the test and validation splits. "
        "Copies, near-copies and columns such as customer_id do so unasked. With none, rows are "
        "split one by one.",
    ),
    "categorical": Setting(TEXT, "Columns to read as categories, such as postcodes."),
    "encoder": Setting(
        TEXT,
        "Makes features of text and pictures: auto, none (no download), or a Hugging Face model's "
        "name or folder. By default `fit` has auto, and `train` takes pixels and no text.",
    ),
    "prefix": Setting(
        Kind(str, lambda _: True, "text", keeps_spaces=True),
        "What a pretrained model gets before each text, spaces included; default its own.",
    ),
    "max_length": Setting(COUNT, "The most tokens that it reads of a text; default its own."),
    "image_size": Setting(
        COUNT,
        "The side in pixels at which pictures are streamed; default a pretrained model's own.",
    ),
    "positive": Setting(_NAMES, "Makes the data binary: the positive classes, or even or odd."),
    "negative": Setting(_NAMES, "The negative classes; default the rest."),
    "imbalance": Setting(
        number(lambda x: 1 <= x < math.inf, "of 1 or more"),
        "Thins the training classes geometrically, to this ratio of largest to smallest.",
    ),
    "first_rows": Setting(
        dataclasses.replace(COUNTS, accepts=lambda sizes: COUNTS.accepts(sizes) and len(sizes) < 3),
        "Read only the first N training rows, or with N:M also the first M test rows.",
    ),
    "train_size": Setting(
        COUNT, "Use this many training examples; with --pi, half in each corrupted set."
    ),
    "test_size": Setting(COUNT, "Test on a class-balanced sample of this size."),
    "validation_fraction": Setting(
        PART, "Share of the noisy training set held out to select an epoch.", 0.0
    ),
    "noise": Setting(
        TEXT, "symmetric, pair, instance, or the file of a transition matrix.", "symmetric"
    ),
    "noise_rate": Setting(SHARE, "Chance that a training label is corrupted.", 0.0),
    "noisy_labels": Setting(TEXT, "A CSV or .npy of your own labels to train on."),
    "pi": Setting(SHARE, "Share of true positives among those labelled positive."),
    "pi_prime": Setting(SHARE, "Their share among those labelled negative."),
    "intact_only": Setting(BOOLEAN, "Learn only from the labels that are right, as a yardstick."),
    "judge": Setting(
        TEXT,
        "A frozen encoder's name, or a .npy of features with a row for each training example. It "
        "turns the labels into soft targets, and ranks them in suspects.csv. Default none.",
    ),
    **_choosing("model", "The network."),
    "init_from": Setting(
        TEXT, "Start from the weights in a train workdir, .npz, .msgpack or .safetensors."
    ),
    "freeze": Setting(_LAYERS, "The parameters under these top-level names never change."),
    "scale": Setting(
        one_of("standard", "none"),
        "By default features are standardised. With none they reach the model as they are, "
        "integers included.",
    ),
    "augment": Setting(BOOLEAN, "Shift images by a few pixels, and flip them, at random."),
    "dtype": Setting(
        one_of("float32", "bfloat16"),
        "Compute type; parameters stay float32. GPUs and TPUs round the inputs of float32 products "
        "unless JAX_DEFAULT_MATMUL_PRECISION=highest.",
        "float32",
    ),
    "objective": Setting(one_of(*OBJECTIVES), "What to optimise.", "accuracy"),
    **_choosing("method", "The way of training.", "supervised"),
    **_choosing("loss", "The loss.", "ce"),
    **_choosing("clip", "What is clipped.", "none"),
    "calibrate": Setting(
        BOOLEAN,
        "Scale the outputs to be probabilities, on the validation split or else on at most 5% and "
        "500 of the training rows, which are then not learnt from. It is on after any --clip or "
        "--method; --nocalibrate turns it off.",
    ),
    **_choosing("optimizer", "The optimiser."),
    "learning_rate": Setting(POSITIVE, "The initial learning rate."),
    "weight_decay": Setting(NON_NEGATIVE, "L2 penalty, after any clipping; for adamw, decoupled."),
    "l1_penalty": Setting(NON_NEGATIVE, "L1 penalty; by default only anl has one."),
    "ema": Setting(
        PART, "Also keep a moving average of the weights, with this decay per step, as in 0.99."
    ),
    **_choosing("schedule", "How the learning rate falls."),
    "warmup_steps": Setting(COUNT, "Steps over which the learning rate first rises."),
    "epochs": Setting(COUNT, "Passes over the training set."),
    "max_steps": Setting(COUNT, "Stop after this many steps, if that is sooner."),
    "batch_size": Setting(COUNT, "Examples per step, over all devices together."),
    "eval_every": Setting(COUNT, "Epochs between evaluations.", 1),
    "example_history": Setting(
        BOOLEAN, "Write examples.csv: each example's mean margin, and how often it was clipped."
    ),
    "seed": Setting(SEED, "Fixes splits, noise, initial weights and batch order.", 0),
}
DEFAULTS = {name: setting.default for name, setting in SETTINGS.items()}


class _Values(Mapping[str, Any]):
    """Values by flag, which are attributes too. One that is absent reads as its default."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = dict(values)

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __getattr__(self, name: str) -> Any:
        if name not in DEFAULTS:
            raise AttributeError(name)
        return self._values.get(name, DEFAULTS[name])

    @property
    def noise_is_matrix(self) -> bool:
        return self.noise not in ("symmetric", "pair", "instance")

    @property
    def own_model(self) -> Supplied | None:
        return self.model if isinstance(self.model, Supplied) else None

    @property
    def code(self) -> dict[str, str | None]:
        """A checksum of each part that is the user's own."""
        return {name: self[name].checksum for name in _CODE if isinstance(self.get(name), Supplied)}

    def to_json(self) -> dict[str, Any]:
        """As JSON holds them, which has lists but no infinity."""

        def plain(value: Any) -> Any:
            if isinstance(value, tuple | Supplied):
                return list(value) if isinstance(value, tuple) else str(value)
            return "inf" if value == math.inf else value

        return {name: plain(value) for name, value in self.items()}


class Config(_Values):
    """What was asked for. Each value is checked, and a setting that was left out is absent."""

    def __init__(self, **given: Any) -> None:
        super().__init__(
            {k: read(k, v) for k, v in given.items() if v is not None or k not in SETTINGS}
        )
        if (self.pi is None) != (self.pi_prime is None):
            raise InputError("--pi and --pi_prime go together, as in --pi=0.65 --pi_prime=0.45.")
        if self.pi is not None:
            noise.check_priors(self.pi, self.pi_prime)
        ways = {
            "pi": self.pi is not None,
            "noise" if self.noise != "symmetric" else "noise_rate": (
                self.noise != "symmetric" or self.noise_rate
            ),
            "noisy_labels": self.noisy_labels,
            "clean_label": self.clean_label,
        }
        if len(used := [name for name, given in ways.items() if given]) > 1:
            raise InputError(f"--{used[0]} and --{used[1]} are two sources of noise; use one.")
        if self.clean_label and self.clean_label == self.label:
            raise InputError("--clean_label and --label must name different labels.")
        if self.negative and not self.positive:
            raise InputError("--negative needs --positive.")

    def replace(self, **changes: Any) -> "Config":
        return Config(**dict(self) | changes)


class Resolved(_Values):
    """Every setting of a run: a value where it applies, and None where it does not."""


def read(name: str, value: Any) -> Any:
    """One setting's checked value, from text or from a Python value."""
    if name not in SETTINGS:
        raise InputError(f"There is no setting {name}.{suggestion(name, SETTINGS)}")
    if isinstance(value, Supplied):
        return value
    if not isinstance(value, str | os.PathLike) and name in (*_CODE, *_HELD):
        return Supplied(name, name_of(value) if name in _CODE else "<in memory>", value)
    return SETTINGS[name].kind.read(name, as_text(value))
