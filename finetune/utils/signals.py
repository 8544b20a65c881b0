"""Turning SIGINT and SIGTERM into exceptions that arrive. It imports nothing heavy."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

STOPS = (signal.SIGINT, signal.SIGTERM)


class Stopped(SystemExit):
    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.number = number


def stop_at_once(number: int, _frame: object) -> None:
    """As an exception, so that temporary files are removed on the way out."""
    raise KeyboardInterrupt if number == signal.SIGINT else Stopped(number)


@contextmanager
def handling_stops(handler: Callable[[int, Any], None], forget: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Give both signals to `handler` inside the block. Only the main thread can.

    Python prints and drops an exception that is raised in a finaliser, a weak reference's callback or a fork's hook.
    If that happens to the handler's, `forget` is called, and the signal comes again in a moment.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier_hook = sys.unraisablehook

    def dropped(unraisable: Any) -> None:
        if not isinstance(unraisable.exc_value, Stopped | KeyboardInterrupt):
            return earlier_hook(unraisable)
        forget()
        number = getattr(unraisable.exc_value, "number", signal.SIGINT)
        return threading.Timer(0.02, os.kill, (os.getpid(), number)).start()

    before = {each: signal.signal(each, handler) for each in STOPS}
    sys.unraisablehook = dropped
    try:
        yield
    finally:
        sys.unraisablehook = earlier_hook
        for number, earlier in before.items():
            signal.signal(number, earlier)


@contextmanager
def deferring_stops() -> Iterator[None]:
    """For a short block that an exception would leave half done. A signal that came is raised after it."""
    received: list[int] = []
    try:
        with handling_stops(lambda number, _frame: received.append(number)):
            yield
    finally:
        for number in received[:1]:
            signal.raise_signal(number)
