"""Spreads a sweep over this host, with one process for each GPU or each CPU core.

Each process logs to WORKDIR/shard-N.log. Run the same command again to resume.
"""

import contextlib
import dataclasses
import os
import pathlib
import shlex
import shutil
import signal
import subprocess
import sys
import time
from typing import Annotated

from launcher import Launcher, LaunchFlags

from robust_clip._src.errors import InputError
from robust_clip._src.fields import Count, Flag, Text
from robust_clip.cli import runtime
from robust_clip.reports import summary, tuning
from robust_clip.runs import storage
from robust_clip.training import signals


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(LaunchFlags):
    gpus: Annotated[
        Text | None, Flag("GPU ids, as in 0,1,3; repeat one to share it. Default: all.")
    ] = None
    cpu_jobs: Annotated[
        Count | None, Flag("Use no GPU, and this many processes with cores of their own.")
    ] = None


def main(arguments: list[str]) -> int:
    launcher = Launcher("local", __doc__, Flags, arguments, ["sweep"])
    flags = launcher.flags
    launcher.user_code()
    prefixes = cpu_prefixes(flags.cpu_jobs) if flags.cpu_jobs else gpu_prefixes(flags.gpus)
    prefixes = prefixes[: launcher.runs]
    workdir = storage.as_folder(flags.workdir)
    folder = pathlib.Path.cwd() if storage.is_remote(workdir) else workdir
    jobs = {
        folder / f"shard-{i}.log": [
            *prefix,
            *(sys.executable, *launcher.arguments, f"--shard={i}/{len(prefixes)}"),
        ]
        for i, prefix in enumerate(prefixes)
    }
    if flags.dry_run:
        print(shlex.join(["mkdir", "-p", str(folder)]))
        for log, command in jobs.items():
            print(f"{shlex.join(command)} >> {shlex.quote(str(log))} 2>&1 &")
        print("wait")
        return 0
    folder.mkdir(parents=True, exist_ok=True)
    print(f"Running {len(jobs)} processes; their logs are in {folder}", flush=True)
    codes = run_together(jobs)
    if runs := summary.read(workdir):
        print(tuning.select(runs))
    for log, code in zip(jobs, codes, strict=True):
        if code:
            last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
            print(f"{log.name}: {last_line}", file=sys.stderr)
    return int(any(codes))


def gpu_prefixes(chosen: str | None) -> list[list[str]]:
    ids = (chosen or os.environ.get("CUDA_VISIBLE_DEVICES", "")).replace(",", " ").split()
    if not ids and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        found = subprocess.run(query, capture_output=True, text=True, check=False)
        ids = [] if found.returncode else found.stdout.split()
    if not ids:
        raise InputError("No GPU was found. Name some with --gpus, or use --cpu_jobs.")
    # JAX otherwise takes three quarters of a GPU's memory, and leaves too little to share.
    shared = ["XLA_PYTHON_CLIENT_PREALLOCATE=false"] * (len(set(ids)) < len(ids))
    return [["env", f"CUDA_VISIBLE_DEVICES={gpu}", *shared] for gpu in ids]


def cpu_prefixes(count: int) -> list[list[str]]:
    prefix = ["env", "JAX_PLATFORMS=cpu"]
    if sys.platform != "linux" or not shutil.which("taskset"):
        return [prefix] * count
    cores = [str(core) for core in sorted(os.sched_getaffinity(0))]
    return [
        [*prefix, "taskset", "-c", ",".join(cores[i % len(cores) :: count])] for i in range(count)
    ]


def run_together(jobs: dict[pathlib.Path, list[str]]) -> list[int]:
    """Waits for every job. A signal is passed on once, so that each saves before it exits."""
    with contextlib.ExitStack() as stack:
        request, running, told = stack.enter_context(signals.deferred()), [], False
        for path, command in jobs.items():
            log = stack.enter_context(path.open("ab"))
            running.append(subprocess.Popen(command, stdout=log, stderr=log))
        while any(process.poll() is None for process in running):
            if request.number and not told:
                for process in running:
                    process.send_signal(signal.SIGTERM)
                told = True
            time.sleep(0.1)
    return [process.returncode for process in running]


if __name__ == "__main__":
    runtime.run(main)
