"""Defers SIGTERM and Ctrl-C to a point where the run can be saved."""

import contextlib
import dataclasses
import signal
import threading
from collections.abc import Iterator
from typing import Any


@dataclasses.dataclass
class Request:
    """The signal that asked for a stop, or 0."""

    number: int = 0


@contextlib.contextmanager
def deferred() -> Iterator[Request]:
    """Records the signals instead of acting on them. A second Ctrl-C does not wait."""
    request = Request()

    def record(number: int, _: Any) -> None:
        if request.number == number == signal.SIGINT:
            raise KeyboardInterrupt
        request.number = number

    main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if main else ()
    previous = {number: signal.signal(number, record) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
