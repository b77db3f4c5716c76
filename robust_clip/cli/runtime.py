"""Sets up the process for a command: messages, devices, the compilation cache and exit codes."""

import contextlib
import logging
import math
import os
import pathlib
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import absl.logging
import jax
from jax.experimental.compilation_cache import compilation_cache

from robust_clip._src.errors import InputError, RunError, Stopped
from robust_clip._src.fields import settings_of
from robust_clip.data.datasets.download import private_cache
from robust_clip.experiment import crossing
from robust_clip.experiment.options import TrainOptions
from robust_clip.experiment.settings import Settings
from robust_clip.models import MODELS
from robust_clip.runs import storage
from robust_clip.training import cluster, devices

_MOST_CPU_DEVICES = 4


def start(options: TrainOptions, runs: Sequence[Settings]) -> None:
    """Acts on the options of `train` or `sweep`. It must come before JAX first touches a device."""
    if options.workdir is None:
        raise InputError(f"--workdir is required. {settings_of(TrainOptions)['workdir'].help}")
    if not options.join():
        use_cpu_cores(runs)
    use_compilation_cache()
    crossing.check_method_arguments(runs)
    if options.is_silent:
        logging.getLogger("robust_clip").setLevel(logging.WARNING)


def use_cpu_cores(runs: Sequence[Settings]) -> None:
    """Gives a small CNN one CPU device per core: its products are too small for XLA to split."""
    is_chosen = jax.config.values["jax_num_cpu_devices"] != -1
    is_chosen |= "device_count" in os.environ.get("XLA_FLAGS", "")
    # The data has not been read yet, but MNIST and its kin get lenet.
    models = [
        run.given.get("model", "lenet" if run.dataset.endswith("mnist") else None) for run in runs
    ]
    if is_chosen or not all(model in MODELS and MODELS[model].narrow for model in models):
        return
    sizes = [
        run.given.get("batch_size", MODELS[model].recipe.get("batch_size", 32))
        for run, model in zip(runs, models, strict=True)
    ]
    count = max(1, min(devices.cpu_cores(), min(sizes) // 16, _MOST_CPU_DEVICES))
    if "fastnet" in models:  # BatchNorm needs equal shares.
        count = max(n for n in range(1, count + 1) if math.gcd(*sizes) % n == 0)
    with contextlib.suppress(RuntimeError):  # If JAX is already in use, its devices stand.
        jax.config.update("jax_num_cpu_devices", count)


def use_compilation_cache() -> None:
    """Keeps compiled programs between commands, unless JAX has been told where or not to."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    folder = _folder_for_programs()
    # Only the first process writes entries, and GPUs share the work of compiling. A process that
    # could not read what the first has would wait for its help for ever.
    if (jax.distributed.is_initialized() and not cluster.share_a_folder(folder)) or not folder:
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    if jax.distributed.is_initialized():
        compilation_cache.reset_cache()  # The exchange above compiled, and so found it off.
    show = warnings.showwarning

    def mend(message: Warning | str, *rest: Any, **options: Any) -> None:
        """JAX compiles again when an entry is damaged, but stores nothing while it exists."""
        damaged = re.match(
            r"Error reading persistent compilation cache entry for '(\w+)'", str(message)
        )
        for path in folder.glob(f"{damaged[1]}-*") if damaged else ():
            path.unlink(missing_ok=True)
        if not damaged:
            show(message, *rest, **options)

    warnings.showwarning = mend


def _folder_for_programs() -> pathlib.Path | None:
    try:
        return private_cache("compiled")  # A program may hold constants, such as a column's mean.
    except (OSError, RuntimeError):
        return None  # No writable home: compile each time.


def run(command: Callable[[list[str]], int | None]) -> NoReturn:
    """Calls a command with the process's arguments, and exits with one message if it fails."""
    log = logging.getLogger("robust_clip")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    # Orbax logs a traceback for each error that it then raises, and we report those ourselves.
    absl.logging.get_absl_logger().addFilter(lambda record: record.levelno != logging.ERROR)
    sys.unraisablehook = _ignore_late_callbacks
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        sys.exit(command(sys.argv[1:]))
    except Stopped as stop:
        print(stop, file=sys.stderr)
        sys.exit(128 + stop.signal_number)
    except KeyboardInterrupt:
        message, code = "Interrupted.", 130
    except (InputError, RunError, OSError) as error:
        message, code = f"Error: {error}", 2 if isinstance(error, InputError) else 1
    except Exception as error:
        known = cluster.explain(error) or storage.explain(error)
        message, code = known or traceback.format_exc(), 1
    print(message, file=sys.stderr, flush=True)
    if jax.distributed.is_initialized():
        # A normal exit would wait five minutes for processes that are waiting for this one.
        sys.stdout.flush()
        os._exit(code)
    sys.exit(code)


def _ignore_late_callbacks(unraisable: "sys.UnraisableHookArgs") -> None:
    """After one read or write of a checkpoint fails, the others report to a loop that has gone."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)
