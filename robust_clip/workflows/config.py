"""Every setting of a run, in one frozen object. The command line's flags are made from it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from robust_clip import noise
from robust_clip._errors import InputError, suggestion
from robust_clip.training.objectives import BASELINES, LOSSES


@dataclasses.dataclass(frozen=True)
class Kind:
    """How to read one setting from text, and which values it may take."""

    parse: Callable[[str], Any]
    accepts: Callable[[Any], bool]
    description: str
    choices: tuple[str, ...] = ()

    def read(self, name: str, text: str) -> Any:
        try:
            value = self.parse(text.strip())
            if self.accepts(value):
                return value
        except (ValueError, KeyError):
            pass
        hint = suggestion(text.lower(), self.choices)
        if "," in text:
            hint = " Commas cross values in `sweep` only; a list within one value uses colons."
        raise InputError(f"--{name}={text}: it must be {self.description}.{hint}")


def one_of(*choices: str) -> Kind:
    return Kind(str, choices.__contains__, f"one of {', '.join(choices)}", choices)


def _number(accepts: Callable[[float], bool], description: str) -> Kind:
    return Kind(float, accepts, f"a number {description}")


_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
BOOLEAN = Kind(lambda text: _BOOLEANS[text.lower()], lambda _: True, "true or false")
TEXT = Kind(str, bool, "a name or path")
SEED = Kind(int, lambda x: 0 <= x < 2**32, "a whole number from 0 to 4294967295")
COUNT = Kind(int, lambda x: 1 <= x < 2**31, "a whole number of 1 or more")
_COUNTS = Kind(
    lambda text: tuple(int(part) for part in text.split(":")),
    lambda xs: all(1 <= x < 2**31 for x in xs),
    "whole numbers of 1 or more, separated by colons",
)
_NAMES = Kind(lambda text: tuple(text.split(":")), all, "class names separated by colons")
_SHARE = _number(lambda x: 0 <= x <= 1, "from 0 to 1")
_PART = _number(lambda x: 0 <= x < 1, "from 0 to below 1")
_POSITIVE = _number(lambda x: 0 < x < math.inf, "above 0")
_THRESHOLD = _number(lambda x: x > 0, "above 0")
_TAU = Kind(
    lambda text: text if text == "auto" else float(text),
    lambda x: x == "auto" or x > 0,
    "a number above 0, or auto",
)
_WEIGHTS = Kind(
    lambda text: tuple(float(part) for part in text.split(":")),
    lambda xs: len(xs) == 2 and all(0 <= x < math.inf for x in xs) and any(xs),
    "two numbers of 0 or more, as in 1:0.1",
)
NON_NEGATIVE = _number(lambda x: 0 <= x < math.inf, "of 0 or more")


def _setting(kind: Kind, text: str, default: Any = None) -> Any:
    return dataclasses.field(default=default, metadata={"kind": kind, "help": text})


@dataclasses.dataclass(frozen=True)
class Config:
    """A setting left at None is filled in by `recipes.resolve`, or does not apply."""

    dataset: str = _setting(
        TEXT, "digits, mnist, fashion_mnist, cifar10, cifar100, tfds:NAME, or a path.", "digits"
    )
    data_dir: str | None = _setting(TEXT, "Folder that holds, or will receive, a named set.")
    label: str | None = _setting(TEXT, "Label column (default label) or array (default y_train).")
    clean_label: str | None = _setting(
        TEXT, "A second column or array, of true labels: never trained on, only scored against."
    )
    positive: tuple[str, ...] | None = _setting(
        _NAMES, "Makes the data binary: the positive classes, or even or odd."
    )
    negative: tuple[str, ...] | None = _setting(_NAMES, "The negative classes; default the rest.")
    train_size: int | None = _setting(
        COUNT, "Use this many training examples; with --pi, half in each corrupted set."
    )
    test_size: int | None = _setting(COUNT, "Test on a class-balanced sample of this size.")
    validation_fraction: float = _setting(
        _PART, "Share of the noisy training set held out to select an epoch.", 0.0
    )

    noise: str = _setting(
        TEXT, "symmetric, pair, instance, or the file of a transition matrix.", "symmetric"
    )
    noise_rate: float = _setting(_SHARE, "Chance that a training label is corrupted.", 0.0)
    noisy_labels: str | None = _setting(TEXT, "A CSV or .npy of your own labels to train on.")
    pi: float | None = _setting(_SHARE, "Share of true positives among those labelled positive.")
    pi_prime: float | None = _setting(_SHARE, "Their share among those labelled negative.")

    model: str | None = _setting(
        one_of("linear", "mlp", "lenet", "cnn", "resnet18", "resnet50"), "The network."
    )
    hidden: tuple[int, ...] | None = _setting(_COUNTS, "Layer widths of the mlp, as in 256:256.")
    width: int | None = _setting(COUNT, "Channels in a ResNet's first stage (default 64).")
    dropout: float | None = _setting(_PART, "Dropout rate after each hidden dense layer.")
    augment: bool | None = _setting(BOOLEAN, "Pad images by 4, crop and flip them at random.")
    dtype: str = _setting(
        one_of("float32", "bfloat16"), "Compute type; parameters stay float32.", "float32"
    )

    objective: str = _setting(one_of("accuracy", "ber", "auc"), "What to optimise.", "accuracy")
    loss: str = _setting(one_of(*LOSSES, *BASELINES), "The loss.", "ce")
    alpha: float | None = _setting(_SHARE, "Exponent of gce (default 0.7).")
    barrier_slope: float | None = _setting(
        _number(lambda x: 1 < x < math.inf, "above 1"), "Slope of barrier_hinge (default 200)."
    )
    barrier_width: float | None = _setting(_POSITIVE, "Width of barrier_hinge (default 50).")
    loss_weights: tuple[float, ...] | None = _setting(
        _WEIGHTS, "alpha:beta, the weights of the two terms of sce, nce_rce, nce_agce and anl."
    )
    agce_a: float | None = _setting(_POSITIVE, "Offset of nce_agce (default 6).")
    agce_q: float | None = _setting(_POSITIVE, "Exponent of nce_agce (default 1.5).")
    logit_tau: float | None = _setting(_POSITIVE, "Norm above which logit_clip acts (default 1.5).")
    logit_delta: float | None = _setting(_POSITIVE, "The norm it gives (default 1 / logit_tau).")
    clip: str = _setting(
        one_of("none", "global", "per_example", "l", "cl"), "What is clipped.", "none"
    )
    tau: float | str | None = _setting(
        _TAU, "The clip's threshold. Each has a default; that of cl is auto, which sets itself."
    )
    global_tau: float | None = _setting(_THRESHOLD, "Adds global clipping after another clip.")

    optimizer: str | None = _setting(one_of("adam", "amsgrad", "sgd"), "The optimiser.")
    learning_rate: float | None = _setting(_POSITIVE, "The initial learning rate.")
    momentum: float | None = _setting(_PART, "Nesterov momentum of sgd.")
    weight_decay: float | None = _setting(NON_NEGATIVE, "L2 penalty, added after any clipping.")
    l1_penalty: float | None = _setting(NON_NEGATIVE, "L1 penalty; by default only anl has one.")
    ema: float | None = _setting(
        _PART, "Also keep a moving average of the weights, with this decay per step, as in 0.99."
    )
    schedule: str | None = _setting(
        one_of("constant", "exponential", "step", "cosine"), "How the learning rate falls."
    )
    decay_factor: float | None = _setting(_POSITIVE, "Factor of the exponential or step schedule.")
    decay_steps: int | None = _setting(COUNT, "Steps per factor of the exponential schedule.")
    decay_epochs: tuple[int, ...] | None = _setting(_COUNTS, "Where the step schedule falls.")
    warmup_steps: int | None = _setting(COUNT, "Steps over which the learning rate first rises.")
    epochs: int | None = _setting(COUNT, "Passes over the training set.")
    max_steps: int | None = _setting(COUNT, "Stop after this many steps, if that is sooner.")
    batch_size: int | None = _setting(COUNT, "Examples per step, over all devices together.")
    eval_every: int = _setting(COUNT, "Epochs between evaluations.", 1)
    seed: int = _setting(SEED, "Fixes splits, noise, initial weights and batch order.", 0)

    def __post_init__(self) -> None:
        for name, kind in KINDS.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, kind.read(name, as_text(value)))
        if (self.pi is None) != (self.pi_prime is None):
            raise InputError("--pi and --pi_prime go together; the poster uses 0.65 and 0.45.")
        if self.pi is not None and self.pi_prime is not None:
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

    @property
    def noise_is_matrix(self) -> bool:
        return self.noise not in ("symmetric", "pair", "instance")

    def to_json(self) -> dict[str, Any]:
        """The settings as JSON holds them, which has lists but no infinity."""
        values = dataclasses.asdict(self)
        return {
            name: list(value) if isinstance(value, tuple) else "inf" if value == math.inf else value
            for name, value in values.items()
        }


KINDS: dict[str, Kind] = {f.name: f.metadata["kind"] for f in dataclasses.fields(Config)}


def as_text(value: Any) -> str:
    """A setting as it is written on the command line."""
    if isinstance(value, tuple | list):
        return ":".join(map(as_text, value))
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    return str(value).lower() if isinstance(value, bool) else str(value)
