"""Builds cifar10n_embeddings.npz, which the other benchmarks read, in WORKDIR.

It embeds the first 20,000 training and 5,000 test images of CIFAR-10, and adds CIFAR-10N's labels.
It needs the `encoders` extra. The published figures used a file whose images were resized to 98
pixels and not the model's usual 224, so they will differ a little.
"""

import dataclasses
import io
from typing import Annotated

import numpy as np
from scripting import Experiment, ScriptFlags

from robust_clip._src.errors import InputError
from robust_clip._src.fields import Flag, Text
from robust_clip.cli import runtime
from robust_clip.data.datasets import cifar_n
from robust_clip.data.features import embedding, encoders
from robust_clip.runs import storage


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(ScriptFlags):
    data_dir: Annotated[
        Text | None, Flag("Folder that holds, or will receive, CIFAR-10 and CIFAR-10N.")
    ] = None
    encoder: Annotated[Text, Flag("A model's name or folder.")] = encoders.PICTURES


def main(arguments: list[str]) -> None:
    experiment = Experiment(__file__, __doc__, Flags, arguments)
    flags = experiment.flags
    if (path := experiment.workdir / "cifar10n_embeddings.npz").exists():
        raise InputError(f"{path} exists already.")
    train, test = (slice(size) for size in ((8, 4) if experiment.quick else (20_000, 5_000)))
    worst, aggregate = (cifar_n.read(name, flags.data_dir) for name in ("worst", "aggregate"))
    assert worst.test and worst.noisy_labels is not None and aggregate.noisy_labels is not None
    encoder, buffer = encoders.identify(flags.encoder, pictures=True), io.BytesIO()
    np.savez(
        buffer,
        x_train=embedding.of_pictures(worst.train.features(train), encoder),
        y_train=worst.noisy_labels[train],
        y_train_aggregate=aggregate.noisy_labels[train],
        y_train_clean=worst.train.labels[train],
        x_test=embedding.of_pictures(worst.test.features(test), encoder),
        y_test=worst.test.labels[test],
    )
    storage.write(path, buffer.getvalue())
    print(f"Wrote {path}")


if __name__ == "__main__":
    runtime.run(main)
