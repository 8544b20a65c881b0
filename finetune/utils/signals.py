"""Turning SIGINT and SIGTERM into exceptions that are never lost. This module imports nothing heavy."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

STOPS = (signal.SIGINT, signal.SIGTERM)
_RESEND_DELAY_SECONDS = 0.02


class Stopped(SystemExit):
    """The process was told to stop by signal `number`. It exits with the shell's status for that signal."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.number = number


def stop_at_once(number: int, _frame: object) -> None:
    """Handle a signal by raising an exception, so that temporary files are removed on the way out."""
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    raise Stopped(number)


@contextmanager
def handling_stops(handler: Callable[[int, Any], None], forget: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Send SIGINT and SIGTERM to `handler` inside the block. Outside the main thread this does nothing.

    Python prints and drops an exception that is raised in a finaliser, a weak reference's callback or a fork hook.
    If that happens to the handler's exception, `forget` is called and the signal is sent again a moment later.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_hook = sys.unraisablehook

    def resend_dropped_signal(unraisable: Any) -> None:
        error = unraisable.exc_value
        if not isinstance(error, Stopped | KeyboardInterrupt):
            previous_hook(unraisable)
            return
        forget()
        number = getattr(error, "number", signal.SIGINT)
        timer = threading.Timer(_RESEND_DELAY_SECONDS, os.kill, (os.getpid(), number))
        timer.start()

    previous_handlers = {number: signal.signal(number, handler) for number in STOPS}
    sys.unraisablehook = resend_dropped_signal
    try:
        yield
    finally:
        sys.unraisablehook = previous_hook
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)


@contextmanager
def deferring_stops() -> Iterator[None]:
    """Hold back SIGINT and SIGTERM until the end of a short block that an exception would leave half done."""
    received: list[int] = []

    def remember(number: int, _frame: object) -> None:
        received.append(number)

    try:
        with handling_stops(remember):
            yield
    finally:
        if received:
            signal.raise_signal(received[0])


@contextmanager
def blocking_stops() -> Iterator[None]:
    """Block SIGINT and SIGTERM in this thread, and for good in any process that it starts inside the block."""
    if not hasattr(signal, "pthread_sigmask"):  # Windows
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
