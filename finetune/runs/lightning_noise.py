"""Running Lightning without its advice and advertisements, and with honest exits."""

import logging
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from pytorch_lightning.utilities.exceptions import MisconfigurationException, SIGTERMException

from finetune.errors import InputError, TrainingError
from finetune.training.devices import is_out_of_memory
from finetune.utils.console import log_levels

# Advice that does not apply to how a run uses Lightning.
_BESIDE_THE_POINT = (
    ".*does not have many workers",
    ".*is smaller than the logging interval",
    ".*Consider setting `persistent_workers=True`",
    ".*Total length of `list` across ranks is zero",
    ".*Checkpoint directory .* exists and is not empty",
    ".*You're resuming from a checkpoint that ended before the epoch ended",
    "(?s).*(JsonargparseDeprecationWarning|Changing class_path from)",
    ".*Be aware that when using `ckpt_path`, callbacks used to create",
    r".*isinstance\(treespec, LeafSpec\)",
)
_LEVELS = {
    "pytorch_lightning": logging.WARNING,
    "lightning_fabric": logging.WARNING,
    "pytorch_lightning.profilers": logging.INFO,  # a profiler's report was asked for
}
# Wrong settings that Lightning reports with a general exception.
_WRONG_SETTINGS = ("Early stopping conditioned on metric", "`val_check_interval`", "is not in bounds, numpy accepts")


@contextmanager
def quiet_lightning() -> Iterator[None]:
    with warnings.catch_warnings(), log_levels(_LEVELS):
        for message in _BESIDE_THE_POINT:
            warnings.filterwarnings("ignore", message)
        yield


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
    except (MisconfigurationException, RuntimeError, ValueError, MemoryError) as error:
        if is_out_of_memory(error):
            raise TrainingError(
                "Out of memory. Lower data.batch_size (or set it to auto), data.image_size or data.num_workers, or let "
                "less learn with model.freeze.\ntrainer.accumulate_grad_batches makes up for a smaller batch."
            ) from error
        if not isinstance(error, MisconfigurationException) and not any(each in str(error) for each in _WRONG_SETTINGS):
            raise
        raise InputError(f"Lightning refuses a setting: {' '.join(str(error).split())}") from error
