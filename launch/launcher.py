"""What the scripts in launch/ share: checking a command's flags here, before it runs elsewhere."""

import dataclasses
import importlib.util
import pathlib
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from typing import Annotated, Generic, TypeVar

from robust_clip._src import fields
from robust_clip._src.errors import InputError, RunError
from robust_clip._src.fields import Flag, Text
from robust_clip.cli import command_line
from robust_clip.experiment import crossing, options
from robust_clip.experiment.options import SweepOptions
from robust_clip.experiment.settings import SETTINGS, Settings
from robust_clip.experiment.user_code import Supplied


@dataclasses.dataclass(frozen=True, kw_only=True)
class LaunchFlags:
    """Those of every launcher, beside the flags of the command that it starts."""

    dry_run: Annotated[bool, Flag("Print exactly what would be executed, and stop.")] = False
    workdir: Annotated[Text, Flag("The folder, or gs:// URL, that receives the results.")]


Declared = TypeVar("Declared", bound=LaunchFlags)


class Launcher(Generic[Declared]):
    """One script's command line.

    Attributes:
      flags: The script's own.
      command: train or sweep.
      arguments: What follows `python`, with every flag file already read.
      runs: How many runs the flags cross into.
      supplied: Each `module:name` among the flags.
    """

    def __init__(
        self,
        name: str,
        text: str,
        declaration: type[Declared],
        arguments: Sequence[str],
        commands: Sequence[str] = ("train", "sweep"),
    ) -> None:
        command = arguments[0] if arguments and arguments[0] in commands else None
        own, of_sweep = fields.settings_of(declaration), fields.settings_of(SweepOptions)
        # The launcher sets the other options itself.
        offered = ["checkpoint_seconds"] if command == "train" else ["checkpoint_seconds", "tune"]
        settings = {**own, **{option: of_sweep[option] for option in offered}, **SETTINGS}
        usage = f"python launch/{name}.py {'|'.join(commands)} [flags]"
        texts = command_line.parse(settings, arguments[1:] if command else arguments, usage, text)
        if command is None:
            raise InputError(f"The first argument must be {' or '.join(commands)}.")
        self.command = command
        self.flags = fields.fill(declaration, fields.check(own, {k: texts.get(k) for k in own}))

        passed = {flag: value for flag, value in texts.items() if flag not in own}
        how, given = options.split(SweepOptions, passed)
        runs = crossing.cross(given) if command == "sweep" else [Settings.of(**given)]
        crossing.tunable(how.tune or (), runs)
        if not any(isinstance(run.method, Supplied) for run in runs):
            crossing.check_method_arguments(runs)  # Otherwise it would import the user's code.
        values = (value for run in runs for value in run.given.values())
        self.supplied = sorted({value for value in values if isinstance(value, Supplied)})
        self.runs = len(runs)
        passed["workdir"] = texts["workdir"]
        flags = [f"--{flag}={value}" for flag, value in passed.items()]
        self.arguments = ["-m", "robust_clip", command, *flags]

    def user_code(self) -> list[pathlib.Path]:
        """The files and packages in the working directory that the flags name. None is imported."""
        found = []
        for supplied in self.supplied:
            top = supplied.partition(":")[0].partition(".")[0]
            here = [
                path for path in (pathlib.Path(f"{top}.py"), pathlib.Path(top)) if path.exists()
            ]
            if not here and importlib.util.find_spec(top) is None:
                raise supplied.mistake(f"there is no module {top} here or on Python's path.")
            found += here[:1]
        return sorted(set(found))

    def execute(self, command: Sequence[str], script: str | None = None) -> None:
        """Runs a program with `script` as its input, or in a dry run prints that as shell code."""
        if self.flags.dry_run:
            end = "END"
            while script and end in script.splitlines():
                end += "_"
            print(shlex.join(command) + (f" <<'{end}'\n{script}{end}" if script else ""))
        elif shutil.which(command[0]) is None:
            raise InputError(f"{command[0]} is not on PATH. --dry_run shows what would be run.")
        elif code := subprocess.run(command, input=script, text=True, check=False).returncode:
            raise RunError(f"{command[0]} failed with exit code {code}.")
