"""Turns settings into absl flags. Each command has flags of its own, and its own --help."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from robust_clip._src import fields
from robust_clip._src.fields import Setting
from robust_clip.experiment import flag_files, options
from robust_clip.experiment.options import Options
from robust_clip.experiment.settings import SETTINGS

T = TypeVar("T")
_ASKS_FOR_HELP = {"-h", "-help", "--help", "--helpfull", "--helpshort"}


def read(declaration: Callable[..., T], arguments: Sequence[str], usage: str, summary: str) -> T:
    """The dataclass that declares a command's settings, filled from its command line."""
    settings = fields.settings_of(declaration)
    texts = parse(settings, arguments, usage, summary)
    return fields.fill(declaration, fields.check(settings, texts))


def read_run(
    declaration: type[Options], arguments: Sequence[str], usage: str, summary: str
) -> tuple[Options, dict[str, object]]:
    """For `train` and `sweep`: their options, and the text of each setting of a run."""
    settings = {**SETTINGS, **fields.settings_of(declaration)}
    return options.split(declaration, parse(settings, arguments, usage, summary))


def parse(
    settings: Mapping[str, Setting], arguments: Sequence[str], usage: str, summary: str
) -> dict[str, str]:
    """The text of each flag that was given. With --help, prints that and exits."""
    if _ASKS_FOR_HELP & set(arguments):
        print(_help(settings, usage, summary))
        raise SystemExit(0)
    return flag_files.parse(settings, arguments)


def _help(settings: Mapping[str, Setting], usage: str, summary: str) -> str:
    entries = {
        f"[no]{name}" if setting.type is bool else name: setting.help
        for name, setting in settings.items()
    }
    entries["flagfile"] = "A file of flags, one --name=value to a line. Later flags win."
    lines = [f"usage: {usage}", "", summary.strip(), ""]
    for name, text in entries.items():
        first, rest = f"  --{name:<21} ", " " * 26
        lines.append(textwrap.fill(text, 100, initial_indent=first, subsequent_indent=rest))
    return "\n".join(lines)
