"""Submits `train` as one job on any number of nodes, or `sweep` as a job array.

A job that is preempted, or nears its time limit, saves, is requeued and resumes. The workdir and
this Python must be on a file system that the nodes share.
"""

import dataclasses
import pathlib
import shlex
import sys
from typing import Annotated

from launcher import Launcher, LaunchFlags

from robust_clip._src.errors import InputError
from robust_clip._src.fields import Count, Flag, Text
from robust_clip.cli import runtime
from robust_clip.runs import storage

# Slurm's default MaxArraySize is 1001. A longer sweep puts several runs in each element.
MOST_ELEMENTS = 1000
SCRIPT = """\
#!/bin/bash
job=$SLURM_JOB_ID
[[ -n $SLURM_ARRAY_JOB_ID ]] && job=${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID
# USR1 warns of the time limit, and on preemption the tasks get TERM. Before 24.05, Slurm does not
# requeue a job that exits within its grace time, so in both cases the job requeues itself.
trap 'out_of_time=1; scancel --signal=TERM "$job"' USR1
trap : TERM
{command} &
step=$!
until wait $step; status=$?; ! kill -0 $step 2>/dev/null; do :; done
if [[ $status != 0 ]]; then
  [[ $(scontrol show job "$job") =~ PreemptTime=[0-9] ]] && preempted=1
  [[ -n $out_of_time$preempted ]] && scontrol requeue "$job"
fi
exit $status
"""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(LaunchFlags):
    nodes: Annotated[Count, Flag("Nodes for each run.")] = 1
    gpus_per_node: Annotated[
        Count | None, Flag("GPUs on each node; each gets a task. Default: none.")
    ] = None
    tasks_per_node: Annotated[
        Count | None, Flag("Tasks on each node, where there are no GPUs.")
    ] = None
    cpus_per_task: Annotated[Count | None, Flag("CPU cores for each task.")] = None
    jobs: Annotated[
        Count | None, Flag("Elements in a sweep's array; by default, one for each run.")
    ] = None
    time: Annotated[Text | None, Flag("Time limit before a requeue, in sbatch's format.")] = None
    partition: Annotated[Text | None, Flag("The partition.")] = None
    account: Annotated[Text | None, Flag("The account to charge.")] = None
    sbatch: Annotated[
        Text | None, Flag("More options for sbatch, as in '--mem=32G --qos=long'.")
    ] = None
    python: Annotated[Text | None, Flag("The Python on the nodes; by default, this one.")] = None


def main(arguments: list[str]) -> None:
    launcher = Launcher("slurm", __doc__, Flags, arguments)
    flags = launcher.flags
    if not flags.python:  # Another Python may have modules that this one lacks.
        launcher.user_code()
    if flags.gpus_per_node and flags.tasks_per_node:
        raise InputError("JAX gives each Slurm task one GPU, so leave out --tasks_per_node.")
    tasks = flags.gpus_per_node or flags.tasks_per_node or 1
    elements = min(flags.jobs or MOST_ELEMENTS, launcher.runs)
    is_array, workdir = launcher.command == "sweep", flags.workdir
    logs = pathlib.Path.cwd() if "://" in workdir else storage.as_folder(workdir)
    if "\\" in str(logs):
        raise InputError(f"Slurm cannot log to a path with a backslash: {logs}")

    options = {
        "job-name": "robust-clip",
        "nodes": flags.nodes,
        "ntasks-per-node": tasks,
        "gres": flags.gpus_per_node and f"gpu:{flags.gpus_per_node}",
        "cpus-per-task": flags.cpus_per_task,
        "array": f"0-{elements - 1}" if is_array else None,
        "time": flags.time,
        "partition": flags.partition,
        "account": flags.account,
        "signal": "B:USR1@120",
        "open-mode": "append",
        "output": f"{str(logs).replace('%', '%%')}/slurm-{'%A_%a' if is_array else '%j'}.out",
    }
    try:
        extra = shlex.split(flags.sbatch or "")
    except ValueError as error:
        raise InputError(f"--sbatch: {error}.") from error
    srun = ["srun", "--kill-on-bad-exit=1"]
    # Some Slurm releases do not hand sbatch's value down to srun.
    srun += [f"--cpus-per-task={flags.cpus_per_task}"] * bool(flags.cpus_per_task)
    command = shlex.join([*srun, flags.python or sys.executable, *launcher.arguments])
    command += " --distributed" * (flags.nodes * tasks > 1)
    command += f' "--shard=$SLURM_ARRAY_TASK_ID/{elements}"' * is_array
    given = [f"--{name}={value}" for name, value in options.items() if value is not None]
    launcher.execute(["mkdir", "-p", str(logs)])
    launcher.execute(["sbatch", "--requeue", *given, *extra], SCRIPT.format(command=command))


if __name__ == "__main__":
    runtime.run(main)
