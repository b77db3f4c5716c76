"""What it gains to train several seeds in one program, as `fit` does its folds on a GPU or TPU."""

import functools
import time

import numpy as np

from robust_clip.experiment import loading, task
from robust_clip.experiment.settings import Settings
from robust_clip.training import calls, loop


def gains(config: Settings, seeds: int, rounds: int) -> np.ndarray:
    """For each round, the time of the runs one by one over their time side by side.

    Compiling is left out. Side by side, nothing is evaluated, so give the runs a tiny test set.
    """
    read = functools.cache(loading.read)
    config = config.replace(clip="cl", noise_rate=0.4, calibrate=False, eval_every=10**6)
    jobs = [task.prepare(config.replace(seed=seed), read).job for seed in range(seeds)]
    ratios = []
    for _ in range(rounds + 1):
        started = time.perf_counter()
        for job in jobs:
            loop.train(job)
        halfway = time.perf_counter()
        calls.together(jobs)
        ratios.append((halfway - started) / (time.perf_counter() - halfway))
    return np.array(ratios[1:])
