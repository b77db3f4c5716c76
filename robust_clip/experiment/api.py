"""The commands, as functions. `robust_clip` loads this module on first use."""

import contextlib
import inspect
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Unpack, overload

from robust_clip._src.errors import InputError
from robust_clip._src.fields import Values, settings_of
from robust_clip.experiment import crossing, flag_files, options
from robust_clip.experiment import sweep as sweeping
from robust_clip.experiment import train as training
from robust_clip.experiment.keywords import SweepKeywords, TrainKeywords
from robust_clip.experiment.options import Options, SweepOptions, TrainOptions
from robust_clip.experiment.settings import SETTINGS, Settings
from robust_clip.experiment.trained import Run, load
from robust_clip.reports import tuning
from robust_clip.runs import storage

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["Run", "Sweep", "load", "sweep", "train"]


class Sweep(Sequence[Run]):
    """The finished runs of `rc.sweep`, as a sequence, with their table.

    Attributes:
      skipped: A sentence for each kind of combination that cannot run.
      failed: Why each run failed, by its name.
      tuned: The runs that `table` counts. With `tune`, one for each method, noise and seed.

    >>> x = np.linspace(-1, 1, 60)[:, None]
    >>> found = rc.sweep(dataset=(x, x[:, 0] > 0), model="linear", seed=[0, 1], quiet=True)
    >>> len(found), found.table.finished.tolist()
    (2, [2])
    """

    def __init__(self, outcome: sweeping.Outcome, workdir: str | None) -> None:
        self._outcome, self._workdir, self.skipped = outcome, workdir, outcome.skipped
        self.failed = {e.name: e.outcome.reason for e in outcome.entries if e.status == "failed"}
        runs = outcome.runs()
        kept = {entry.name for entry in tuning.select(outcome.entries).entries}
        self._runs = list(runs.values())
        self.tuned = [run for name, run in runs.items() if name in kept]

    def __len__(self) -> int:
        return len(self._runs)

    @overload
    def __getitem__(self, index: int) -> Run: ...

    @overload
    def __getitem__(self, index: slice) -> list[Run]: ...

    def __getitem__(self, index: int | slice) -> Run | list[Run]:
        return self._runs[index]

    def __repr__(self) -> str:
        return str(tuning.select(self._outcome.entries))

    @property
    def table(self) -> "pd.DataFrame":
        """A row for each setting, with means and standard errors over seeds, as in report.csv."""
        import pandas as pd  # noqa: PLC0415 - slow to import.

        from robust_clip.reports import report  # noqa: PLC0415

        return pd.DataFrame(report.numbers(self._outcome.entries))

    def report(
        self,
        folder: str | os.PathLike[str] | None = None,
        names: Mapping[str, str] | None = None,
        last_epochs: int = 1,
    ) -> storage.Folder:
        """Writes what `robust-clip report` does, and returns the path of the page.

        Args:
          folder: Where to write; by default, the workdir.
          names: New names for rows and columns of the paper's table, as in `{"CE": "Baseline"}`.
          last_epochs: Each run is scored by its mean over this many final epochs.
        """
        from robust_clip.reports import report  # noqa: PLC0415 - slow to import.

        if (place := folder or self._workdir) is None:
            raise InputError("This sweep has no workdir, so name a folder for its report.")
        entries, access = self._outcome.entries, self._outcome.access
        target = storage.as_folder(place)
        return report.write(target, entries, self.skipped, names, last_epochs, access)[0]


def train(dataset: object = None, **flags: Unpack[TrainKeywords]) -> Run:
    """Trains one model, as `robust-clip train` does. Every flag is a keyword.

    With `clip="cl"` it takes the steps of Menon et al., eq. 9. Without a `workdir`, nothing is
    written; with one, the same call resumes.

    Args:
      dataset: A name or a path; a DataFrame with a `label` column; (x, y) or (x, y, x_test,
        y_test), where x is an array or a DataFrame; or a mapping with the names of an npz.
        For a model of your own, x may also be a dict of arrays. `test_data` and
        `validation_data` take the same forms.
      **flags: `model`, `loss`, `method` and `optimizer` take a name, `module:name`, or the thing
        itself.

    >>> run = rc.train(dataset="digits", noise_rate=0.4, clip="cl", epochs=10, quiet=True)
    >>> run.result["test_accuracy"] > 0.8, len(run.history)
    (True, 10)
    """
    how, given = _split(TrainOptions, {**flags, "dataset": dataset})
    settings = Settings.of(**given)
    with _running(how, [settings]):
        return training.run(settings, how.workdir, how.checkpoint_seconds, how.export_labels)


def sweep(dataset: object = None, **flags: Unpack[SweepKeywords]) -> Sweep:
    """Trains every combination, as `robust-clip sweep` does. It takes the keywords of `train`.

    A list is crossed, and a tuple is one value, as in `hidden=[(64,), (256, 256)]`. Combinations
    that cannot run, such as `loss="sce"` with `clip="cl"` (eq. 9), are skipped and named.
    `tune` names flags among whose values the held-out noisy labels choose; see `Sweep.tuned`.

    >>> found = rc.sweep(loss=["ce", "sce"], clip=["none", "cl"], epochs=1, quiet=True)
    >>> len(found), len(found.skipped)
    (3, 1)
    """
    how, given = _split(SweepOptions, {**flags, "dataset": dataset})
    runs = crossing.cross(given)
    with _running(how, runs):
        outcome = sweeping.sweep(
            runs, how.workdir, how.shard, how.checkpoint_seconds, how.export_labels, tune=how.tune
        )
        return Sweep(outcome, how.workdir)


def _split(declaration: type[Options], keywords: Values) -> tuple[Options, dict[str, object]]:
    """Parts the options that say how to run from the settings that say what."""
    given = {name: value for name, value in keywords.items() if value is not None}
    if path := given.pop("flagfile", None):
        settings = {**SETTINGS, **settings_of(declaration)}
        given = flag_files.parse(settings, [f"--flagfile={path}"]) | given
    how, rest = options.split(declaration, given)
    if how.export_labels and how.workdir is None:
        raise InputError("export_labels writes a file, so it needs a workdir.")
    return how, rest


def _name_keywords(function: Callable[..., object], declaration: type[TrainOptions]) -> None:
    """Notebooks and `help` read a function's keywords from its signature, as it runs."""
    signature = inspect.signature(function)
    names = [name for name in (*SETTINGS, *settings_of(declaration)) if name.isidentifier()]
    dataset, rest = signature.parameters.values()
    keywords = [
        inspect.Parameter(name, rest.KEYWORD_ONLY, default=None)
        for name in (*names, "flagfile")
        if name != dataset.name
    ]
    vars(function)["__signature__"] = signature.replace(parameters=[dataset, *keywords, rest])


_name_keywords(train, TrainOptions)
_name_keywords(sweep, SweepOptions)


@contextlib.contextmanager
def _running(how: TrainOptions, runs: Sequence[Settings]) -> Iterator[None]:
    """Joins any other processes, and shows notes and progress meanwhile."""
    how.join()
    crossing.check_method_arguments(runs)
    log, handler = logging.getLogger("robust_clip"), logging.StreamHandler()
    level = log.level
    if not log.hasHandlers():
        log.addHandler(handler)
    log.setLevel(logging.WARNING if how.is_silent else logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
