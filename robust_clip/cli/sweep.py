"""Trains every combination of comma-separated values, as in --clip=none,cl --seed=0,1,2, and
prints the mean and standard error over seeds. A list within one value uses colons.

Combinations that cannot run are skipped and named. Finished runs are not repeated,
and later sweeps may add to the same workdir.
"""

import shlex
import sys

from robust_clip.cli import command_line, runtime
from robust_clip.experiment import crossing, sweep
from robust_clip.experiment.options import SweepOptions
from robust_clip.reports import summary, tuning
from robust_clip.runs import storage
from robust_clip.training import cluster

_USAGE = "robust-clip sweep --dataset=NAME --workdir=FOLDER [flags]"


def main(arguments: list[str]) -> int:
    options, given = command_line.read_run(SweepOptions, arguments, _USAGE, __doc__)
    runs, (index, count) = crossing.cross(given), options.shard
    runtime.start(options, runs)
    outcome = sweep.sweep(
        runs,
        options.workdir,
        options.shard,
        options.checkpoint_seconds,
        options.export_labels,
        tune=options.tune,
    )
    if not cluster.is_writer():
        return 0
    assert options.workdir  # `start` has required it.
    print(tuning.select(summary.read(storage.as_folder(options.workdir))))
    if outcome.report:
        print(f"The report is in {outcome.report}")
    elif count > 1:
        command = shlex.join(["robust-clip", "report", f"--workdir={options.workdir}"])
        print(f"Once every shard has finished: {command}")
    missing = [run.name for run in outcome.entries[index::count] if run.status != "finished"]
    if missing:
        print(f"{len(missing)} of the runs did not finish: {'; '.join(missing)}", file=sys.stderr)
    return 1 if missing else 0
