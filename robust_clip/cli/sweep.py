"""Trains every combination of comma-separated values, as in --clip=none,cl --seed=0,1,2, and
prints the mean and standard error over seeds. A list within one value uses colons.

Finished runs are skipped, and later sweeps may add to the same workdir.
"""

import sys

from robust_clip.cli import runtime
from robust_clip.cli.flags import Flags
from robust_clip.training import cluster
from robust_clip.workflows import summary, sweep
from robust_clip.workflows.config import Kind

SHARD = Kind(
    lambda text: tuple(int(part) for part in text.split("/")),
    lambda parts: len(parts) == 2 and 0 <= parts[0] < parts[1],
    "I/N, with I from 0 to N - 1",
)


def main(arguments: list[str]) -> int:
    flags = Flags("robust-clip sweep --dataset=NAME --workdir=FOLDER [flags]", __doc__)
    flags.define_settings()
    runtime.define_flags(flags)
    flags.define("shard", SHARD, "I/N: train every Nth run from the Ith, beside other commands.")
    flags.parse(arguments)
    configs, (index, count) = sweep.cross(flags.texts()), flags["shard"] or (0, 1)
    flags.require("workdir")
    runtime.start(flags, configs)
    options = {name: flags[name] for name in ("checkpoint_seconds", "export_labels")}
    runs = sweep.sweep(configs, flags["workdir"], (index, count), **options)
    if not cluster.is_writer():
        return 0
    print(summary.as_columns(summary.table(runs)))
    missing = [run.name for run in runs[index::count] if run.status != "finished"]
    if missing:
        print(f"{len(missing)} of the runs did not finish: {'; '.join(missing)}", file=sys.stderr)
    return 1 if missing else 0
