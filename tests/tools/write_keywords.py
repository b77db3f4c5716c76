"""Writes robust_clip/experiment/keywords.py from the settings. `make keywords` runs it."""

import pathlib
import typing

from robust_clip._src.fields import settings_of
from robust_clip.experiment.options import SweepOptions, TrainOptions
from robust_clip.experiment.settings import CODE, SETTINGS

PATH = pathlib.Path(__file__).parents[2] / "robust_clip/experiment/keywords.py"
TEMPLATE = '''\
"""The keywords of `rc.train` and `rc.sweep`, for editors. `make keywords` writes this file."""

from collections.abc import Iterable, Sequence
from os import PathLike
from typing import Generic, Literal, TypedDict, TypeVar

# What may stand in place of one value: None, and in a sweep several values.
Else = TypeVar("Else")
Name = str | int | PathLike[str]


class Keywords(TypedDict, Generic[Else], total=False):
{shared}
    flagfile: Name | None


TrainKeywords = Keywords[None]


class SweepKeywords(Keywords[Iterable[object] | None], total=False):
{of_sweep}
'''


def written(kind):
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is tuple:
        item = written(parts[0])
        return f"Sequence[{item}] | {item}" + ("" if item == "Name" else " | str")
    if origin is typing.Literal:
        return "Literal[" + ", ".join(f'"{part}"' for part in parts) + "]"
    if origin:
        return " | ".join(dict.fromkeys(" | ".join(map(written, parts)).split(" | ")))
    return "Name" if kind is str else kind.__name__


def line(setting, otherwise):
    if setting.name in (*CODE, "test_data", "validation_data", "init_from", "judge", "checked"):
        return f"    {setting.name}: object"
    kind = typing.Literal[setting.must.choices] if setting.must.choices else setting.type
    return f"    {setting.name}: {written(kind)} | {otherwise}"


def text():
    of_train, of_sweep = settings_of(TrainOptions), settings_of(SweepOptions)
    crossed = [s for name, s in SETTINGS.items() if name.isidentifier() and name != "dataset"]
    shared = [line(s, "Else") for s in crossed] + [line(s, "None") for s in of_train.values()]
    own = [line(s, "None") for name, s in of_sweep.items() if name not in of_train]
    return TEMPLATE.format(shared="\n".join(shared), of_sweep="\n".join(own))


if __name__ == "__main__":
    PATH.write_text(text())
