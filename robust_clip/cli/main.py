"""robust-clip: training classifiers on wrong labels."""

import importlib
from typing import NoReturn

from robust_clip._src.errors import InputError, suggestion
from robust_clip._src.version import __version__
from robust_clip.cli import runtime

COMMANDS = {
    "train": "Train one model, with label noise and a clip of your choice.",
    "sweep": "Train every combination of comma-separated flag values.",
    "report": "Turn a run or sweep folder into an HTML page and tables.",
    "fit": "From mislabelled data: a better classifier, and the wrong labels.",
    "clean": "Write a fitted table again with its labels corrected.",
    "predict": "Apply the model in a fit or train folder to new examples.",
    "export": "Write a fine-tuned model as a folder that transformers loads.",
}


def dispatch(arguments: list[str]) -> int | None:
    name, *rest = arguments or ["--help"]
    if name in COMMANDS:
        return importlib.import_module(f"robust_clip.cli.{name}").main(rest)
    if name == "--version":
        print(__version__)
    elif name in ("-h", "--help", "help"):
        print(f"usage: robust-clip COMMAND [--flag=value ...]\n\n{__doc__}\n")
        print("\n".join(f"  {command:<9}{text}" for command, text in COMMANDS.items()))
        print("\nrobust-clip COMMAND --help lists a command's flags.")
    else:
        hint = suggestion(name, COMMANDS)
        raise InputError(f"{name!r} is not a command; they are {', '.join(COMMANDS)}.{hint}")
    return 0 if arguments else 2


def main() -> NoReturn:
    runtime.run(dispatch)
