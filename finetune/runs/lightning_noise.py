"""Running Lightning without its advice and advertisements, and with honest exits."""

import logging
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from pytorch_lightning.utilities.exceptions import MisconfigurationException, SIGTERMException

from finetune.errors import InputError, first_line

# Advice that does not apply to how a run uses Lightning.
_BESIDE_THE_POINT = (
    ".*does not have many workers",
    ".*is smaller than the logging interval",
    ".*Consider setting `persistent_workers=True`",
    ".*Total length of `list` across ranks is zero",
    ".*Checkpoint directory .* exists and is not empty",
    r".*isinstance\(treespec, LeafSpec\)",
)


@contextmanager
def quiet_lightning() -> Iterator[None]:
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        for message in _BESIDE_THE_POINT:
            warnings.filterwarnings("ignore", message)
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)


@contextmanager
def honest_exits() -> Iterator[None]:
    """Lightning exits with 0 after SIGTERM, and after Ctrl-C exits with 1 and ignores any further one."""
    on_interrupt = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SIGTERMException:
        raise SystemExit(128 + signal.SIGTERM) from None
    except SystemExit as error:
        if not isinstance(error.__context__, KeyboardInterrupt):
            raise
        signal.signal(signal.SIGINT, on_interrupt)
        raise KeyboardInterrupt from None
    except MisconfigurationException as error:
        raise InputError(f"trainer: {first_line(error)}.") from error
