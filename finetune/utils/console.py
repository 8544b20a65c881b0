"""Notes, warnings, tables and progress bars.

Notes, warnings and progress go to stderr. Raise the level of the `finetune` logger to silence them.
"""

import logging
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Self

from rich import progress
from rich.cells import cell_len
from rich.console import Console

from finetune.utils.units import format_seconds

_SECONDS_BETWEEN_LOG_LINES = 10
_WARNING_PREFIX_LENGTH = 16  # warnings that share this many leading characters count as the same one
_warned: set[str] = set()


class _StderrHandler(logging.Handler):
    """A handler that looks up `sys.stderr` for every line, because a progress bar replaces it while it is drawn."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


def _get_logger() -> logging.Logger:
    """Return the package's logger, with a handler and a level unless the user has set their own."""
    logger = logging.getLogger("finetune")
    if not logger.handlers:
        logger.addHandler(_StderrHandler())
        logger.propagate = False
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    return logger


def printable(text: str) -> str:
    """Escape control characters other than newlines, so that a file name cannot send commands to the terminal."""
    characters = []
    for character in text:
        if character.isprintable() or character == "\n":
            characters.append(character)
        else:
            characters.append(ascii(character).strip("'"))
    return "".join(characters)


def note(text: str) -> None:
    """Log a line of information."""
    _get_logger().info(printable(text))


def warn(text: str, once: bool = False) -> None:
    """Log a warning. With `once`, skip it if it begins like an earlier one."""
    if once:
        prefix = text[:_WARNING_PREFIX_LENGTH]
        if prefix in _warned:
            return
        _warned.add(prefix)
    _get_logger().warning(printable(f"warning: {text}"))


def silence() -> None:
    """Turn off notes, warnings and progress. Every rank but rank zero calls this, so that nothing is said twice."""
    _get_logger().setLevel(logging.ERROR)


def quietly() -> AbstractContextManager[None]:
    """Turn off notes, warnings and progress inside a block."""
    return log_levels({_get_logger().name: logging.ERROR})


@contextmanager
def log_levels(levels: Mapping[str, int]) -> Iterator[None]:
    """Set the levels of other libraries' loggers inside the block."""
    previous_levels = {}
    for name, level in levels.items():
        logger = logging.getLogger(name)
        previous_levels[name] = logger.level
        logger.setLevel(level)
    try:
        yield
    finally:
        for name, level in previous_levels.items():
            logging.getLogger(name).setLevel(level)


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> str:
    """Lay out a plain-text table whose cells are never cut or wrapped.

    `right` holds the indices of the columns that are aligned on the right.
    """
    table = []
    for row in (header, *rows):
        table.append([_escape_cell(cell) for cell in row])
    widths = []
    for column in range(len(header)):
        widths.append(max(cell_len(row[column]) for row in table))
    return "\n".join(_format_row(row, widths, right) for row in table)


def _escape_cell(cell: str) -> str:
    return printable(cell).replace("\n", r"\n")


def _format_row(row: Sequence[str], widths: Sequence[int], right: Sequence[int]) -> str:
    """Pad the cells by their width on screen, which differs from their length for CJK text and emoji."""
    cells = []
    for column, cell in enumerate(row):
        padding = " " * (widths[column] - cell_len(cell))
        if column in right:
            cells.append(padding + cell)
        else:
            cells.append(cell + padding)
    return "  ".join(cells).rstrip()


class Progress:
    """Shows progress as a bar on a terminal, and as a plain line every few seconds elsewhere."""

    def __init__(self, title: str, total: int | None) -> None:
        self.title = title
        self.total = total
        self.done = 0
        self._last_line_time = time.monotonic()
        # The pace is measured from the first step on, because that one also pays for starting up.
        self._first_step_time = self._last_line_time
        self._done_in_first_step = 0
        self._bar: progress.Progress | None = None
        if sys.stderr.isatty() and _get_logger().isEnabledFor(logging.INFO):
            self._bar = _make_bar()
            self._task = self._bar.add_task(title, total=total)
            self._bar.start()

    def advance(self, count: int = 1) -> None:
        """Record that `count` more items are done."""
        self.done += count
        if self._bar:
            self._bar.advance(self._task, count)
            return
        now = time.monotonic()
        if not self._done_in_first_step:
            self._first_step_time, self._done_in_first_step = now, self.done
        is_line_due = now - self._last_line_time >= _SECONDS_BETWEEN_LOG_LINES
        if is_line_due and self.done != self.total:
            self._last_line_time = now
            self._log_line(now)

    def _log_line(self, now: float) -> None:
        line = f"{self.title}: {self.done:,}"
        if self.total:
            line += f" of {self.total:,}"
            timed_items = self.done - self._done_in_first_step
            if timed_items:
                seconds_left = (now - self._first_step_time) * (self.total - self.done) / timed_items
                line += f", {format_seconds(seconds_left)} left"
        note(line)

    def close(self) -> None:
        """Remove the bar, if there is one."""
        if self._bar:
            self._bar.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _make_bar() -> progress.Progress:
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
