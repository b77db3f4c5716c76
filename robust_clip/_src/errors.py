"""The errors that a command reports as one plain message, with no traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A flag, file or request is wrong."""


class Incompatible(InputError):
    """Settings that are each valid cannot go together. A sweep skips such a combination."""


class RunError(RuntimeError):
    """A run cannot go on, for instance because its disk is full."""


class DivergenceError(RunError):
    """The loss or the outputs are not finite. Every process of a run sees this at one step."""


class Stopped(BaseException):
    """A signal ended the run after it was saved. Like KeyboardInterrupt, it is not a failure."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def listing(names: Iterable[object], limit: int = 12) -> str:
    """Names for a message, cut short if there are many."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return (
        ", ".join(text if len(text) <= 60 else text[:57] + "..." for text in texts[:limit]) + rest
    )


def suggestion(word: str, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {close[0]}?" if close else ""
