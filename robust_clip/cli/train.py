"""Trains one model. Settings left out follow the recipe for the data set and model.

Running the same command again resumes from the last checkpoint.
"""

import logging

import jax

from robust_clip.cli import runtime
from robust_clip.cli.flags import Flags
from robust_clip.runs import storage
from robust_clip.training import cluster, loop
from robust_clip.workflows import label_export as labels
from robust_clip.workflows import summary, task
from robust_clip.workflows.config import as_text

_log = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    flags = Flags("robust-clip train --dataset=NAME --workdir=FOLDER [flags]", __doc__)
    flags.define_settings()
    runtime.define_flags(flags)
    flags.parse(arguments)
    config = flags.config()
    flags.require("workdir")
    runtime.start(flags, [config])
    ready = task.prepare(config)
    for note in (*ready.notes, _overview(ready)):
        _log.info(note)
    result = loop.train(ready, flags["workdir"], flags["checkpoint_seconds"])
    if cluster.is_writer():
        if flags["export_labels"]:
            labels.export(ready, storage.as_folder(flags["workdir"]))
        for name in (*summary.METRICS, "realized_noise_rate"):
            if result.get(name) is not None:
                print(f"{name}: {result[name]:.4f}")
        print(f"Results are in {flags['workdir']}")


def _overview(ready: task.Task) -> str:
    config, classes = ready.config, ready.dataset.classes
    shown = ("model", "objective", "loss", "clip", "tau", "optimizer", "learning_rate", "epochs")
    values = {name: getattr(config, name) for name in shown}
    settings = " ".join(f"{name}={as_text(v)}" for name, v in values.items() if v is not None)
    positive = f" ({classes[1]!r} is positive)" if len(classes) == 2 else ""
    return (
        f"{len(ready.train):,} training examples, {ready.corrupted.mean():.1%} of them relabelled; "
        f"{len(ready.test):,} test examples; {len(classes)} classes{positive}.\n{settings}, on "
        f"{jax.device_count()} {jax.default_backend().upper()} device(s)."
    )
