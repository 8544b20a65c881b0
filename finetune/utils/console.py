"""Notes, warnings, tables and progress. All go to stderr; raise the level of the `finetune` logger to quieten them."""

import logging
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Self

from rich import progress
from rich.cells import cell_len
from rich.console import Console

from finetune.utils.units import format_seconds

_SECONDS_BETWEEN_LOG_LINES = 10
_warned: set[str] = set()


class _Stderr(logging.Handler):
    """Looks `sys.stderr` up for each line, because a progress bar replaces it while it is drawn."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


def _logger() -> logging.Logger:
    logger = logging.getLogger("finetune")
    if not logger.handlers:
        logger.addHandler(_Stderr())
        logger.propagate = False
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    return logger


def printable(text: str) -> str:
    """Text with its control characters spelt out, so that a file name cannot drive the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def note(text: str) -> None:
    _logger().info(printable(text))


def warn(text: str, once: bool = False) -> None:
    """With `once`, a warning that begins like an earlier one is left out."""
    if not (once and text[:16] in _warned):
        _logger().warning(printable(f"warning: {text}"))
    if once:
        _warned.add(text[:16])


def silence() -> None:
    """For each rank but the first, which says it all."""
    _logger().setLevel(logging.ERROR)


@contextmanager
def log_levels(levels: Mapping[str, int]) -> Iterator[None]:
    """Set other libraries' loggers for the block."""
    before = {name: logging.getLogger(name).level for name in levels}
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)
    try:
        yield
    finally:
        for name, level in before.items():
            logging.getLogger(name).setLevel(level)


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> str:
    """Plain aligned columns that are never cut or wrapped; `right` numbers those to align on the right."""
    lines = [[printable(cell).replace("\n", r"\n") for cell in row] for row in (header, *rows)]
    widths = [max(cell_len(line[column]) for line in lines) for column in range(len(header))]

    def padded(column: int, cell: str) -> str:
        gap = " " * (widths[column] - cell_len(cell))
        return gap + cell if column in right else cell + gap

    return "\n".join("  ".join(padded(*cell) for cell in enumerate(line)).rstrip() for line in lines)


class Progress:
    """A bar on a terminal; elsewhere a plain line every few seconds."""

    def __init__(self, title: str, total: int | None) -> None:
        self.title, self.total, self.done = title, total, 0
        self._started = self._last_line = time.monotonic()
        self._bar: progress.Progress | None = None
        if sys.stderr.isatty() and _logger().isEnabledFor(logging.INFO):
            columns = [
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                progress.MofNCompleteColumn(),
                progress.TimeRemainingColumn(),
            ]
            self._bar = progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
            self._task = self._bar.add_task(title, total=total)
            self._bar.start()

    def advance(self, count: int = 1) -> None:
        self.done += count
        now = time.monotonic()
        if self._bar:
            self._bar.advance(self._task, count)
        elif now - self._last_line >= _SECONDS_BETWEEN_LOG_LINES and self.done != self.total:
            self._last_line = now
            line = f"{self.title}: {self.done:,}"
            if self.total and self.done:
                left = (now - self._started) * (self.total - self.done) / self.done
                line += f" of {self.total:,}, {format_seconds(left)} left"
            note(line)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
