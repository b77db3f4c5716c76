"""Defers SIGTERM and Ctrl-C to a point where the run can be saved."""

import contextlib
import dataclasses
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from robust_clip._src.errors import Stopped


@dataclasses.dataclass
class Request:
    """The signal that asked for a stop, or 0."""

    number: int = 0


@contextlib.contextmanager
def deferred() -> Iterator[Request]:
    """Records the signals instead of acting on them. A second Ctrl-C does not wait."""
    request = Request()

    def record(number: int, _: FrameType | None) -> None:
        if request.number == number == signal.SIGINT:
            raise KeyboardInterrupt
        request.number = number

    with _handled_by(record):
        yield request


def saved_and_stopped(step: int, number: int) -> Stopped:
    return Stopped(f"Saved at step {step:,}. Run the same command to resume.", number)


def stopping(message: str) -> contextlib.AbstractContextManager[None]:
    """Raises Stopped at once on either signal, for work that has nothing left to save."""

    def stop(number: int, _: FrameType | None) -> None:
        raise Stopped(message, number)

    return _handled_by(stop)


@contextlib.contextmanager
def _handled_by(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if main else ()
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, signal.SIG_DFL if old is None else old)
