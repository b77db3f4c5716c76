"""A user's own model, loss, method or data: finding it, naming it and keeping it in a setting."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.util
import inspect
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import optax

from robust_clip._src.errors import InputError, RunError, suggestion

_REFERENCE = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")
_LIBRARIES = (
    "<frozen",
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
)
_PLAIN = (bool, int, float, str, tuple, type(None))


class Supplied(str):
    """The name under which something of the user's is stored, carrying the thing itself.

    A name read back from a workdir is a plain `str`, which nothing here will import.
    """

    flag: str
    built: dict[str, Any]

    def __new__(cls, flag: str, name: str, value: object = None) -> "Supplied":
        supplied = super().__new__(cls, name)
        # What is built from it is shared by one sweep's runs, so that they share a compilation.
        supplied.flag, supplied.built = flag, {}
        if value is not None:
            supplied.value = value
        return supplied

    @functools.cached_property
    def value(self) -> Any:
        module, _, path = self.partition(":")
        _look_in_working_directory()
        with self.blame("importing it failed"):
            try:
                found = importlib.import_module(module)
            except ModuleNotFoundError as error:
                if not f"{module}.".startswith(f"{error.name}."):
                    raise
                hint = " Leave out the .py." if module.endswith(".py") else ""
                raise self.mistake(
                    f"there is no module {module} in {os.getcwd()} or on Python's path.{hint}"
                ) from error
        for name in path.split("."):
            if not hasattr(found, name):
                raise self.mistake(f"{module} has no {path}.{suggestion(name, dir(found))}")
            found = getattr(found, name)
        return found

    @property
    def exists(self) -> bool:
        """Whether there is such a module, and it has such a name."""
        module, _, path = self.partition(":")
        _look_in_working_directory()
        with self.blame("importing it failed"):
            found = sys.modules.get(module) or importlib.util.find_spec(module)
            return bool(found) and hasattr(importlib.import_module(module), path.split(".")[0])

    @property
    def checksum(self) -> str | None:
        """Of its source code, where Python has kept that."""
        if "checksum" in self.built:  # An optax transformation has no source of its own.
            return self.built["checksum"]
        value = getattr(self.value, "func", self.value)
        try:
            named = inspect.isclass(value) or inspect.isfunction(value)
            code = value if named else type(value)
            source = inspect.getsource(code)
        except (OSError, TypeError):
            return None
        if code.__module__.startswith("robust_clip."):  # Such as rc.methods.ELR: not the user's.
            return None
        return hashlib.sha256(source.encode()).hexdigest()[:16]

    def mistake(self, problem: str) -> InputError:
        return InputError(f"--{self.flag}={self}: {problem}")

    @contextlib.contextmanager
    def blame(self, doing: str) -> Iterator[None]:
        """Turns whatever the user's code raises into one message, with the line that raised it."""
        try:
            yield
        except (InputError, RunError):
            raise
        except (Exception, SystemExit) as error:
            theirs = [
                f" ({os.path.basename(frame.filename)}, line {frame.lineno})"
                for frame in traceback.extract_tb(error.__traceback__)
                if not frame.filename.startswith(_LIBRARIES)
            ]
            reason = str(error).strip().partition("\n")[0][:300]
            place = theirs[-1] if theirs else ""
            raise self.mistake(f"{doing}: {type(error).__name__}: {reason}{place}") from error

    def __reduce__(self) -> tuple[object, ...]:
        return Supplied, (self.flag, str(self), vars(self).get("value"))


def _look_in_working_directory() -> None:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    importlib.invalidate_caches()


def is_reference(text: str) -> bool:
    """Whether this has the form module:name."""
    return bool(_REFERENCE.fullmatch(text))


def name_of(value: Any, depth: int = 3) -> str:
    """`module:name`, followed by the plain values that tell this object from others of its kind."""
    if isinstance(value, optax.GradientTransformation):
        return "<optax transformation>"
    if isinstance(value, _PLAIN):
        return re.sub(r" at 0x\w+", "", repr(value))
    kind = value
    details: Mapping[Any, object] = {}
    if isinstance(value, functools.partial):
        kind, details = value.func, dict(enumerate(value.args)) | value.keywords
    elif inspect.isfunction(value):
        with contextlib.suppress(ValueError):  # A cell that is still empty.
            details = dict(inspect.getclosurevars(value).nonlocals)
    elif not hasattr(value, "__qualname__"):
        kind, details = type(value), getattr(value, "__dict__", {})
        if dataclasses.is_dataclass(value):
            details = {
                field.name: getattr(value, field.name) for field in dataclasses.fields(value)
            }
    shown = [
        f"{key}={name_of(inner, depth - 1)}"
        for key, inner in details.items()
        if depth and (isinstance(inner, _PLAIN) or callable(inner))
        if not str(key).startswith("_") and inner is not None
    ]
    name = f"{kind.__module__}:{getattr(kind, '__qualname__', type(kind).__name__)}"
    return name + (f"({', '.join(shown)})" if shown else "")
