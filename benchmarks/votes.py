"""The consensus of `fit --votes` beside the majority, Dawid-Skene (crowd-kit) and CROWDLAB.

CROWDLAB gets the same out-of-fold probabilities as ours. It needs the `benchmark` extra.
"""

import dataclasses
import pathlib
import warnings
from collections.abc import Iterator
from typing import Annotated

import numpy as np
import pandas as pd
from scripting import Experiment, ScriptFlags

import robust_clip as rc
from robust_clip._src.fields import Flag, Text
from robust_clip.cli import runtime
from robust_clip.fit import cross_validation
from robust_clip.fit.loading import encode, read_labelled
from robust_clip.fit.settings import FitSettings
from robust_clip.runs.formats import Flags


@dataclasses.dataclass(frozen=True, kw_only=True)
class VotesFlags(ScriptFlags):
    data_dir: Annotated[Text, Flag("Holds crowd/ and the two CIFAR-10 files.")]
    encoder: Annotated[Text, Flag("As for fit.")] = "none"


def problems(
    folder: pathlib.Path, scratch: pathlib.Path
) -> Iterator[tuple[str, Flags, np.ndarray]]:
    """Each one's name, settings of `fit` and true labels."""
    scratch.mkdir(parents=True, exist_ok=True)
    for name in ("music", "polarity"):
        frame = pd.read_csv(folder / "crowd" / f"{name}_train.csv")
        frame.filter(regex="^feature|^text").to_csv(scratch / f"{name}.csv", index=False)
        votes = str(folder / "crowd" / f"{name}_votes.csv")
        yield (
            name,
            {"dataset": str(scratch / f"{name}.csv"), "votes": votes},
            frame.clean_label.to_numpy(),
        )
    labels, names = np.load(folder / "cifar10_first20000.npz"), [f"y_annotator{i}" for i in "123"]
    x = np.load(folder / "cifar10n_embeddings.npz")["x_train"]
    np.savez(scratch / "cifar10n.npz", x=x, **{name: labels[name] for name in names})
    yield (
        "cifar10n",
        {"dataset": str(scratch / "cifar10n.npz"), "label": ":".join(names)},
        labels["y_train"],
    )


def compare(flags: Flags, truth: np.ndarray) -> dict[str, float]:
    from cleanlab.multiannotator import get_label_quality_multiannotator  # noqa: PLC0415 - extras.
    from crowdkit.aggregation.classification.dawid_skene import DawidSkene  # noqa: PLC0415

    settings = FitSettings.from_json(flags)
    reviewed = encode(read_labelled(settings), settings, None).reviewed({})
    votes, classes, size = reviewed.votes, reviewed.dataset.classes, len(truth)
    assert votes is not None
    truth = np.array([classes.index(str(label)) for label in truth])
    p = cross_validation.fit(
        cross_validation.Material.of(reviewed.dataset), "accuracy", 0, None
    ).probabilities
    long = pd.DataFrame({"task": votes.items, "worker": votes.annotators, "label": votes.labels})
    wide = long.pivot_table("label", "task", "worker", "last").astype("Int64")
    tally = votes.tally((size, len(classes)))
    leaders = tally == tally.max(1, keepdims=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        crowdlab = get_label_quality_multiannotator(
            wide, p, return_detailed_quality=False, return_annotator_stats=False, verbose=False
        )
        found = {
            "fit": rc.audit.combine_votes(votes.items, votes.annotators, votes.labels, p).labels,
            "dawid_skene": DawidSkene().fit_predict(long).sort_index().to_numpy(),
            "crowdlab": crowdlab["label_quality"].consensus_label.to_numpy(),
        }
    # A tie counts as its chance of being broken the right way.
    right = {"majority": leaders[np.arange(size), truth] / leaders.sum(1)}
    right |= {name: labels == truth for name, labels in found.items()}
    return {name: round(100 * float(np.mean(share)), 2) for name, share in right.items()}


def main(arguments: list[str]) -> None:
    experiment = Experiment(__file__, __doc__, VotesFlags, arguments)
    found = problems(pathlib.Path(experiment.flags.data_dir), experiment.workdir / "votes")
    encoder = {"encoder": experiment.flags.encoder}
    rows = [
        {"dataset": name} | compare(settings | encoder, truth) for name, settings, truth in found
    ]
    experiment.save_table("votes", rows)


if __name__ == "__main__":
    runtime.run(main)
