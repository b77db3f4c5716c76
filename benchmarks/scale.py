"""How the time and memory of `fit` and of the auditor grow with rows and with classes.

The tables are made up, with 20 features and a fifth of the labels wrong. Run nothing beside it.
"""

import pathlib
import tempfile
import time

import numpy as np
import pandas as pd
from scipy import special
from scripting import Experiment, ScriptFlags
from speed import alone, peak_memory

import robust_clip as rc
from robust_clip.cli import runtime
from robust_clip.cli.main import dispatch

# Each pair is a job, and one ten times its size.
FITS = ((100_000, 2), (1_000_000, 2), (15_000, 150), (15_000, 1500))
AUDITS = ((1_000_000, 10), (100_000, 1000))
# These have 200 checked rows.
CHECKS, CHECKED = 200, ((20_000, 10), (200_000, 10))
POSTERIORS = ((100_000, 10), (1_000_000, 10), (10_000, 100), (100_000, 100))


def write(path: pathlib.Path, rows: int, classes: int) -> None:
    random, truth = np.random.default_rng(0), np.arange(rows) % classes
    x = random.standard_normal((classes, 20))[truth] + 0.5 * random.standard_normal((rows, 20))
    frame = pd.DataFrame(x.round(4)).add_prefix("x")
    frame.assign(label=rc.noise.symmetric(truth, classes, 0.2, 0)).to_parquet(path)
    pd.Series(truth[:CHECKS], name="label").to_csv(path.with_suffix(".csv"), index_label="row")


def run(command: str, path: pathlib.Path, flag: str | None) -> tuple[float, float]:
    """One epoch, so that the job is in proportion to the rows. `flag` takes the checks."""
    with tempfile.TemporaryDirectory() as workdir:
        flags = [f"--dataset={path}", "--epochs=1", f"--workdir={workdir}"]
        flags += [f"--{flag}={path.with_suffix('.csv')}"] if flag else []
        started = time.perf_counter()
        dispatch([command, *flags])
        return time.perf_counter() - started, peak_memory()


def audit(job: str, rows: int, classes: int) -> tuple[float, float]:
    random, truth = np.random.default_rng(0), np.arange(rows) % classes
    p = 2 * random.standard_normal((rows, classes), np.float32)
    p[np.arange(rows), truth] += 8
    p, labels = special.softmax(p, axis=1), rc.noise.symmetric(truth, classes, 0.2, 0)
    started = time.perf_counter()
    if job == "posterior":
        rc.audit.posterior(labels, p, dict(enumerate(truth[:CHECKS])))
    else:
        rc.audit.find_label_errors(labels, p)
    return time.perf_counter() - started, peak_memory()


def main(arguments: list[str]) -> None:
    experiment = Experiment(__file__, __doc__, ScriptFlags, arguments)
    commands = {
        "fit": ("fit", None, FITS),
        "fit with checks": ("fit", "decisions", CHECKED),
        "train with checks": ("train", "checked", CHECKED),
    }
    found = {}
    with tempfile.TemporaryDirectory() as scratch:
        for job, (command, flag, sizes) in commands.items():
            for size in ((500, 2),) if experiment.quick else sizes:
                write(path := pathlib.Path(scratch, "{}_{}.parquet".format(*size)), *size)
                found[job, *size] = alone(run, command, path, flag)
    for job, shapes in (("find_label_errors", AUDITS), ("posterior", POSTERIORS)):
        for size in ((500, 2),) if experiment.quick else shapes:
            found[job, *size] = alone(audit, job, *size)
    names = ("job", "rows", "classes", "seconds", "peak_gb")
    rows = [(*key, round(seconds, 1), round(peak, 2)) for key, (seconds, peak) in found.items()]
    experiment.save_table("scale", [dict(zip(names, row, strict=True)) for row in rows])


if __name__ == "__main__":
    runtime.run(main)
