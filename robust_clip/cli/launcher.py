"""What the scripts in launch/ share: checking a command's flags here, before it runs elsewhere."""

import importlib.util
import pathlib
import shlex
import shutil
import subprocess
from collections.abc import Sequence

from robust_clip._src.errors import InputError, RunError
from robust_clip._src.settings import BOOLEAN, NON_NEGATIVE, TEXT
from robust_clip.cli.flags import Flags
from robust_clip.experiment import sweep
from robust_clip.experiment.config import SETTINGS
from robust_clip.experiment.user_code import Supplied

_PASSED_ON = (*SETTINGS, "checkpoint_seconds", "workdir", "tune")


class Launcher:
    """One script's command line. Define its own flags on `flags`, then call `parse`.

    Attributes:
      command: train or sweep.
      arguments: What follows `python`, with every flag file already read.
      runs: How many configurations the flags cross into.
      supplied: Each `module:name` among the flags.
    """

    def __init__(self, name: str, text: str, commands: Sequence[str] = ("train", "sweep")) -> None:
        self._commands = commands
        self.flags = Flags(f"python launch/{name}.py {'|'.join(commands)} [flags]", text)
        self.flags.define("dry_run", BOOLEAN, "Print exactly what would be executed, and stop.")

    def parse(self, arguments: Sequence[str], *required: str) -> None:
        flags = self.flags
        flags.define("workdir", TEXT, "The folder, or gs:// URL, that receives the results.")
        flags.define("checkpoint_seconds", NON_NEGATIVE, "Longest time between checkpoints.")
        flags.define_settings()
        if arguments[:1] != ["train"] and "sweep" in self._commands:
            flags.define("tune", sweep.TUNE.kind, f"For a sweep. {sweep.TUNE.help}")
        named = bool(arguments) and arguments[0] in self._commands
        flags.parse(arguments[named:])
        if not named:
            raise InputError(f"The first argument must be {' or '.join(self._commands)}.")
        flags.require("workdir", *required)
        flags["checkpoint_seconds"]  # Reading a flag checks it.
        self.command = arguments[0]
        configs = sweep.cross(flags.texts()) if self.command == "sweep" else [flags.config()]
        if "tune" in flags.names and flags["tune"]:
            sweep.tunable(flags["tune"], configs)
        supplied = {
            value for config in configs for value in config.values() if isinstance(value, Supplied)
        }
        self.runs, self.supplied = len(configs), sorted(supplied)
        passed = [f"--{name}={text}" for name, text in flags.texts(_PASSED_ON).items()]
        self.arguments = ["-m", "robust_clip", self.command, *passed]

    def own_code(self) -> list[pathlib.Path]:
        """The files and packages in the working directory that `own` names. None is imported."""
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
        if self.flags["dry_run"]:
            end = "END"
            while script and end in script.splitlines():
                end += "_"
            print(shlex.join(command) + (f" <<'{end}'\n{script}{end}" if script else ""))
        elif shutil.which(command[0]) is None:
            raise InputError(f"{command[0]} is not on PATH. --dry_run shows what would be run.")
        elif code := subprocess.run(command, input=script, text=True, check=False).returncode:
            raise RunError(f"{command[0]} failed with exit code {code}.")
