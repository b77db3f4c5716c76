"""Refuses the flags that make no sense for a run's --target, before any data is read."""

from robust_clip import targets
from robust_clip._src.errors import Incompatible, listing
from robust_clip.experiment.settings import Settings
from robust_clip.experiment.user_code import Supplied

# Each needs one class for each example.
_FOR_CLASSES = (
    *("votes", "positive", "imbalance", "test_size", "noisy_labels", "pi", "transition"),
    *("mixup", "unlabelled"),
)
# Augmentation varies an example that is one input, and words and pairs have columns of their own.
_UNSUITED = {
    "tags": ("no_label",),
    "tokens": ("augment", "strong_augment", "text", "prefix"),
    "preference": ("augment", "strong_augment", "text", "no_label"),
}


def check(asked: Settings) -> None:
    name, values = asked.target or "class", asked.values
    for other, kind in targets.TARGETS.items():
        if asked.loss in kind.own_losses and other != name:
            raise Incompatible(f"--loss={asked.loss} is a loss for --target={other}, not {name}.")
    if name == "class":
        if asked.noise == "missing":
            raise Incompatible("--noise=missing is for --target=tags or --target=tokens.")
        return
    used = [f"--{flag}" for flag in (*_FOR_CLASSES, *_UNSUITED[name]) if values[flag]]
    used += [f"--objective={asked.objective}"] if asked.objective != "accuracy" else []
    if used:
        raise Incompatible(f"{used[0]} cannot be used with --target={name}.")
    if asked.noise not in (noises := targets.TARGETS[name].noises):
        raise Incompatible(f"--noise={asked.noise}: for {name} the choices are {listing(noises)}.")
    is_array = isinstance(asked.judge, Supplied) or str(asked.judge).lower().endswith(".npy")
    if is_array and name != "tags":
        raise Incompatible(
            f"A --judge that is an array has features for each row, and --target={name} needs them "
            "for each part of a row. Name an encoder."
        )
