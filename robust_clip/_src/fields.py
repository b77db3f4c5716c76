"""A setting is a typed field of a dataclass, or a typed parameter of a function.

    epochs: Annotated[Count, Flag("Passes over the training set.")] = 30

From that one line come the flag --epochs, its help, its entry in the manual, its keyword in Python
and the check of its value.
"""

import dataclasses
import functools
import inspect
import math
import os
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeVar, Union

import numpy as np

from robust_clip._src.errors import InputError, suggestion

T = TypeVar("T")
# Settings by name. Each has its own type, which its declaration gives.
Values = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Flag:
    """Marks a field or a parameter as a setting.

    Attributes:
      help: What it does, for --help and the manual.
      name: The flag's name, if that is not the field's.
      default_from: Gives its default from the other settings of the run.
    """

    help: str
    name: str | None = None
    default_from: Callable[[Values], object] | None = None


@dataclasses.dataclass(frozen=True)
class Must:
    """Narrows a type to the values that a setting may take.

    Attributes:
      be: Those values, in words that follow "it must be".
      test: Whether a value of the right type is one of them.
      convert: Makes that type of what was given, where the usual conversion will not do.
      choices: The names among which to suggest one, after a misspelling.
    """

    be: str
    test: Callable[[Any], object] = lambda _: True
    convert: Callable[[Any], object] | None = None
    choices: tuple[str, ...] = ()


def one_of(*choices: str) -> Must:
    return Must(f"one of {', '.join(choices)}", choices.__contains__, choices=choices)


Text = Annotated[str, Must("a name or path", bool)]
Seed = Annotated[int, Must("a whole number from 0 to 4294967295", lambda x: 0 <= x < 2**32)]
Count = Annotated[int, Must("a whole number of 1 or more", lambda x: 1 <= x < 2**31)]
Counts = Annotated[
    tuple[int, ...],
    Must(
        "whole numbers of 1 or more, separated by colons",
        lambda counts: counts and all(1 <= x < 2**31 for x in counts),
    ),
]
Names = Annotated[tuple[str, ...], Must("names separated by colons", lambda x: x and all(x))]
Share = Annotated[float, Must("a number from 0 to 1", lambda x: 0 <= x <= 1)]
Part = Annotated[float, Must("a number from 0 to below 1", lambda x: 0 <= x < 1)]
Positive = Annotated[float, Must("a number above 0", lambda x: 0 < x < math.inf)]
NonNegative = Annotated[float, Must("a number of 0 or more", lambda x: 0 <= x < math.inf)]


@dataclasses.dataclass(frozen=True)
class Setting:
    """What `settings_of` finds in one declaration.

    Attributes:
      name: That of the flag, and of the keyword.
      type: That of its values, apart from None.
      default: None if it has none.
      required: Whether it must be given.
    """

    name: str
    type: object
    flag: Flag
    must: Must
    default: object
    required: bool

    @property
    def help(self) -> str:
        """What it does, its choices and its default."""
        text = self.flag.help
        if self.must.choices:
            text += f" {self.must.be[0].upper()}{self.must.be[1:]}."
        if self.default is not None and not isinstance(self.default, bool | tuple):
            text += f" Default: {as_text(self.default)}."
        return text

    def read(self, given: object) -> Any:
        """The checked value, from a Python value or from the text of a command line."""
        try:
            value = self.must.convert(given) if self.must.convert else convert(self.type, given)
            if self.must.test(value):
                return value
        except ValueError:
            pass
        text = as_text(given)
        hint = suggestion(text.lower(), self.must.choices)
        if isinstance(given, str) and "," in given:
            hint = " Commas cross values in `sweep` only; a list within one value uses colons."
        raise InputError(f"--{self.name}={text}: it must be {self.must.be}.{hint}")


def settings_of(declaration: Callable[..., object]) -> Mapping[str, Setting]:
    """Those of a dataclass or a function, by name. A field that is a dataclass adds its own."""
    found: dict[str, Setting] = {}
    for part in _parts(declaration).values():
        found |= {part.name: part} if isinstance(part, Setting) else settings_of(part)
    return found


def check(settings: Mapping[str, Setting], given: Mapping[str, object]) -> dict[str, Any]:
    """The checked value of each setting that was given. None means that it was not."""
    for name in given:
        if name not in settings:
            raise InputError(f"There is no setting {name}.{suggestion(name, settings)}")
    return {name: settings[name].read(value) for name, value in given.items() if value is not None}


def fill(declaration: Callable[..., T], values: Values, /, *first: object, **others: object) -> T:
    """Calls a dataclass or function with the checked values that it declares, and any more."""
    arguments = dict(others)
    for field, part in _parts(declaration).items():
        if not isinstance(part, Setting):
            arguments[field] = fill(part, values)
        elif values.get(part.name) is not None:
            arguments[field] = values[part.name]
        elif part.required:
            raise InputError(f"--{part.name} is required. {part.flag.help}")
    return declaration(*first, **arguments)


def values_of(filled: object) -> dict[str, Any]:
    """The settings in a dataclass, by name. It undoes `fill`."""
    values: dict[str, Any] = {}
    for field, part in _parts(type(filled)).items():
        value = getattr(filled, field)
        values |= {part.name: value} if isinstance(part, Setting) else values_of(value)
    return values


def as_json(value: object) -> Any:
    """A setting as JSON holds it, which has lists but no infinity."""
    if isinstance(value, tuple):
        return list(value)
    return as_text(value) if isinstance(value, str) or value == math.inf else value


def as_text(value: object) -> str:
    """A setting as it is written on the command line."""
    if isinstance(value, tuple | list):
        return ":".join(map(as_text, value))
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    return str(value).lower() if isinstance(value, bool) else str(value)


def convert(kind: object, given: object) -> Any:
    """A value of this type, or ValueError. In text, colons separate the items of a tuple."""
    if typing.get_origin(kind) is tuple:
        if isinstance(given, str):
            given = given.strip().split(":")
        items = given if isinstance(given, tuple | list) else [given]
        return tuple(_convert_one(typing.get_args(kind)[0], item) for item in items)
    return _convert_one(kind, given.strip() if isinstance(given, str) else given)


def _convert_one(kind: object, given: object) -> object:
    given = plain(given)
    if kind is str and isinstance(given, os.PathLike | int | float | tuple | list):
        # A class or a column may be called 3, or True.
        return str(given) if isinstance(given, bool) else as_text(given)
    if isinstance(given, bool) and kind is not bool:
        raise ValueError(given)
    return _validator(kind)(given)


def plain(value: object) -> object:
    """A NumPy or JAX scalar as Python's. float32(0.1) becomes 0.1, and so names the same run."""
    if getattr(value, "shape", None) != ():
        return value
    scalar = np.asarray(value)[()]
    return float(str(scalar)) if isinstance(scalar, np.floating) else scalar.item()


@functools.cache
def _validator(kind: Any) -> Callable[[object], object]:
    import pydantic  # noqa: PLC0415 - `import robust_clip` need not wait for it.

    return pydantic.TypeAdapter(kind).validate_python


def _parts(declaration: Callable[..., object]) -> Mapping[str, Setting | type]:
    """What each field or parameter declares: a setting, or a dataclass of further settings."""
    # A sweep fills the same classes for every run. A function may hold a user's object.
    is_class = isinstance(declaration, type)
    return _remembered_parts(declaration) if is_class else _find_parts(declaration)


def _find_parts(declaration: Callable[..., object]) -> Mapping[str, Setting | type]:
    found: dict[str, Setting | type] = {}
    for field, parameter in inspect.signature(declaration).parameters.items():
        kind, marks = _unwrap(parameter.annotation)
        if flag := next((mark for mark in marks if isinstance(mark, Flag)), None):
            must = next((mark for mark in marks if isinstance(mark, Must)), None) or _must(kind)
            required = parameter.default is parameter.empty
            default = None if required else parameter.default
            found[field] = Setting(flag.name or field, kind, flag, must, default, required)
        elif _is_section(parameter.annotation):
            found[field] = parameter.annotation
    return found


_remembered_parts = functools.cache(_find_parts)


def _is_section(kind: object) -> bool:
    return isinstance(kind, type) and dataclasses.is_dataclass(kind) and bool(_parts(kind))


def _unwrap(annotation: object) -> tuple[object, tuple[object, ...]]:
    """The type inside any `Annotated` and `| None`, and the marks on it."""
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        kind, marks = _unwrap(parts[0])
        return kind, (*marks, *parts[1:])
    if origin in (Union, types.UnionType) and parts[1:] == (type(None),):
        return _unwrap(parts[0])
    return annotation, ()


def _must(kind: object) -> Must:
    """For the types that need no narrowing."""
    if typing.get_origin(kind) is Literal:
        return one_of(*typing.get_args(kind))
    words: dict[object, str] = {bool: "true or false", int: "a whole number", float: "a number"}
    return Must(words.get(kind, "text"))


@dataclasses.dataclass(frozen=True)
class Choice:
    """One value of a flag such as --loss.

    Attributes:
      build: Makes the object. The settings among its parameters apply only with this choice.
      recipe: Its defaults for settings that are not its own.
      enables: Settings that the trainer acts on, but only with this choice; and their defaults.
    """

    build: Callable[..., Any]
    recipe: Values = dataclasses.field(default_factory=dict)
    enables: Values = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def settings(self) -> Mapping[str, Setting]:
        return settings_of(self.build)

    @property
    def defaults(self) -> dict[str, object]:
        """Of every setting that applies only with this choice."""
        return {name: setting.default for name, setting in self.settings.items()} | {**self.enables}

    def make(self, values: Values, /, *first: object, **others: object) -> Any:
        return fill(self.build, values, *first, **others)
