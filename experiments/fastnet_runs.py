"""The set-up that the tables of fastnet on CIFAR share."""

import dataclasses
from typing import Annotated

from script import Experiment, SweepFlags

from robust_clip._src.fields import Flag, Text
from robust_clip.experiment.settings import Settings

HUMAN = "human"
JUDGE = {"judge": "facebook/dinov2-small", "image_size": 98}
_QUICK = {"first_rows": "40:10", "max_steps": "2", "batch_size": "8", "width": "3"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class FastnetFlags(SweepFlags):
    dataset: Annotated[
        Text | None, Flag("An npz of the same images, with the human labels as y_worst.")
    ] = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class JudgedFlags(FastnetFlags):
    features: Annotated[
        Text | None, Flag("A .npy of the images' features, in place of the judge's encoder.")
    ] = None


def start(experiment: Experiment[FastnetFlags]) -> Settings:
    """The run with cross-entropy and clean labels, on the first 10,000 images of CIFAR-10."""
    changes = _QUICK if experiment.quick else {}
    (base,) = experiment.configs(
        "fastnet.flags", dataset=experiment.flags.dataset or "cifar10", **changes
    )
    return base


def with_noise(config: Settings, noise: str) -> Settings:
    """`noise` is a rate of symmetric noise, or HUMAN for CIFAR-10N's worst labels."""
    if noise != HUMAN:
        return config.replace(noise_rate=noise)
    if config.dataset == "cifar10":
        return config.replace(label="worst")
    return config.replace(label="y_worst", clean_label="y_train")
