"""What the scripts in experiments/ and benchmarks/ share: their flags, and writing results."""

import csv
import dataclasses
import io
import pathlib
from collections.abc import Mapping, Sequence
from typing import Annotated, Generic, TypeVar

from matplotlib.figure import Figure

from robust_clip._src.errors import InputError
from robust_clip._src.fields import Flag, Text
from robust_clip.cli import command_line, runtime
from robust_clip.experiment import crossing, flag_files, sweep
from robust_clip.experiment.options import Shard
from robust_clip.experiment.settings import SETTINGS, Settings
from robust_clip.reports import exports, summary
from robust_clip.runs import storage

# What a figure's metadata names as the software that drew it.
_SOFTWARE = "robust_clip"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScriptFlags:
    """Those of every script. One that has more declares a subclass."""

    workdir: Annotated[Text, Flag("Keeps finished work, for resuming.")] = "runs"
    output: Annotated[
        Text | None, Flag("Receives the CSV and figures; default WORKDIR/results.")
    ] = None
    quick: Annotated[bool, Flag("A tiny version, which only shows that it runs.")] = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingFlags(ScriptFlags):
    data_dir: Annotated[Text | None, Flag("Folder that holds, or will receive, the data.")] = None
    train: Annotated[bool, Flag("With --notrain, only report what has finished.")] = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class SweepFlags(TrainingFlags):
    shard: Shard = (0, 1)


Declared = TypeVar("Declared", bound=ScriptFlags, covariant=True)


class Experiment(Generic[Declared]):
    """One run of a script: its flags, and the folders that they name."""

    def __init__(
        self, script: str, text: str, declaration: type[Declared], arguments: Sequence[str]
    ) -> None:
        self.script = pathlib.Path(script)
        usage = f"python {self.script.parent.name}/{self.script.name} [flags]"
        self.flags = command_line.read(declaration, arguments, usage, text)
        self.quick = self.flags.quick
        self.workdir = storage.as_folder(self.flags.workdir) / ("quick" if self.quick else "")
        self.output = storage.as_folder(self.flags.output or self.workdir / "results")
        runtime.use_compilation_cache()

    def configs(self: "Experiment[SweepFlags]", *files: str, **overrides: object) -> list[Settings]:
        """The runs that `sweep` would make of these files in flags/, and these further flags."""
        arguments = [f"--flagfile={self.script.parent / 'flags' / name}" for name in files]
        given = {**flag_files.parse(SETTINGS, arguments), "data_dir": self.flags.data_dir}
        return crossing.cross({**given, **overrides})

    def sweep(
        self: "Experiment[SweepFlags]", name: str, runs: Sequence[Settings]
    ) -> list[summary.Entry]:
        """Trains what is unfinished, one seed of everything first."""
        runs, flags = sorted(runs, key=lambda run: run.seed), self.flags
        if flags.train:
            runtime.use_cpu_cores(runs)
        return sweep.sweep(
            runs, self.workdir / name, flags.shard, only_plan=not flags.train
        ).entries

    def save_table(self, name: str, rows: Sequence[Mapping[str, object]]) -> None:
        """Writes NAME.csv and prints it. NaN and None become empty cells."""

        def text(value: object) -> str:
            if isinstance(value, float):
                return f"{value:.6g}" if value == value else ""
            return "" if value is None else str(value)

        table = [list(rows[0]), *([text(value) for value in row.values()] for row in rows)]
        content = exports.as_csv(table).replace("\r\n", "\n").encode()
        self._save(f"{name}.csv", content, ours=",".join(table[0][:3]).encode())
        if len(table) < 100:
            print(summary.as_columns(table))
        print(f"Wrote {self.output / name}.csv")

    def save_figure(self, name: str, figure: Figure) -> None:
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png", dpi=110, metadata={"Software": _SOFTWARE})
        self._save(f"{name}.png", buffer.getvalue(), ours=f"Software\0{_SOFTWARE}".encode())
        print(f"Wrote {self.output / name}.png")

    def _save(self, name: str, content: bytes, ours: bytes) -> None:
        """Results are kept in git, where a ledger would go stale, so they are known by a mark."""
        path = self.output / name
        if path.exists() and ours not in path.read_bytes()[:256]:
            raise InputError(
                f"{path} lacks the mark of this script. Move it, or use another --output."
            )
        storage.write(path, content)

    def published(self, name: str) -> list[dict[str, str]]:
        text = (self.script.parent / "published" / f"{name}.csv").read_text()
        return list(csv.DictReader(text.splitlines()))


def percent(runs: Sequence[summary.Entry], metric: str) -> dict[str, float]:
    """The columns that say how the finished runs of one cell did."""
    return as_percentages(summary.Group({}, list(runs)).values(metric))


def as_percentages(values: Sequence[float]) -> dict[str, float]:
    mean, error = summary.mean_and_error(values)
    return {"ours": round(100 * mean, 2), "ours_stderr": round(100 * error, 2), "runs": len(values)}


def matching(runs: Sequence[summary.Entry], **settings: object) -> list[summary.Entry]:
    return [run for run in runs if all(run.config.get(k) == value for k, value in settings.items())]
