"""Splits a command line, and any flag files that it names, with absl."""

import re
from collections.abc import Mapping, Sequence

from absl import flags

from robust_clip._src.errors import InputError
from robust_clip._src.fields import Setting

# The setting that stands for every argument of a user's method, such as --method.q.
METHOD_ARGUMENT = "method.NAME"


def parse(settings: Mapping[str, Setting], arguments: Sequence[str]) -> dict[str, str]:
    """The text of each flag that was given. It is checked later, as a Python keyword is."""
    values = flags.FlagValues()
    values.set_gnu_getopt(True)
    is_boolean = {name: setting.type is bool for name, setting in settings.items()}
    try:
        arguments = values.read_flags_from_files(list(arguments))
        if is_boolean.pop(METHOD_ARGUMENT, None) is not None:
            named = (re.match(r"--(method\.\w+)(=|$)", argument) for argument in arguments)
            is_boolean |= {match[1]: False for match in named if match}
        for name, boolean in is_boolean.items():
            parser: flags.ArgumentParser[str] = flags.ArgumentParser()
            flag = flags.Flag(parser, flags.ArgumentSerializer(), name, None, "", boolean=boolean)
            flags.DEFINE_flag(flag, values)
        _, *stray = values(["", *arguments])
    except flags.UnrecognizedFlagError as error:
        raise InputError(f"{str(error).rstrip('?. ')}. --help lists the flags.") from error
    except (flags.Error, UnicodeError) as error:
        raise InputError(str(error).removeprefix("ERROR:: ")) from error
    if stray:
        raise InputError(f"Unexpected argument {stray[0]!r}. Write flags as --name=value.")
    return {name: str(values[name].value) for name in is_boolean if values[name].value is not None}
