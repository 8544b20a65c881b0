"""A device's arithmetic, and what fits into its memory and into the shared memory of loader workers."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch

from finetune.model.engine import Engine
from finetune.utils.console import warn
from finetune.utils.units import format_bytes

USUAL_BATCH_SIZE = 32
_LARGEST_BATCH_SIZE = 512
_FEWEST_STEPS = 50  # in an epoch; a larger batch would leave too few to learn from
_SHARE_FOR_FEATURES = 0.25  # of the device's free memory
_BATCHES_PER_WORKER = 3  # two that wait, and the one being made
_SHARED_MEMORY = Path("/dev/shm")
_OUT_OF_MEMORY_MESSAGES = ("out of memory", "can't allocate memory", "not enough memory")


def is_accelerator(device: torch.device) -> bool:
    return device.type != "cpu"


def engine_of(trainer: pl.Trainer) -> Engine:
    """Return the engine that runs the frozen pass in the Trainer's precision."""
    plugin = trainer.precision_plugin
    return Engine(str(plugin.precision), plugin.forward_context)


def free_bytes(device: torch.device) -> float:
    """Return 0 for a device that shares the host's memory, as nothing is gained by keeping a copy there."""
    if device.type != "cuda":
        return 0
    free, _total = torch.cuda.mem_get_info(device)
    return free


def has_room_for(size: int, device: torch.device) -> bool:
    return size < _SHARE_FOR_FEATURES * free_bytes(device)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(message in str(error) for message in _OUT_OF_MEMORY_MESSAGES)


def automatic_batch_size(try_step: Callable[[int], Any], image_count: int, device: torch.device) -> int:
    """Find the largest power of two at which an epoch keeps enough steps, and 1.5 times that batch still fits."""
    size = USUAL_BATCH_SIZE
    if not is_accelerator(device):
        return size
    while size < _LARGEST_BATCH_SIZE and 2 * size * _FEWEST_STEPS <= image_count:
        size *= 2
    while size > 2:
        try:
            try_step(size * 3 // 2)  # the margin is room for the optimizer's state
            break
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        size //= 2
    torch.cuda.empty_cache()
    return size


def workers_that_fit(workers: int, batch_bytes: int) -> int:
    """Workers hand batches over in shared memory, of which a container has only 64 MB unless told otherwise."""
    if not workers or not _SHARED_MEMORY.is_dir():
        return workers
    free = shutil.disk_usage(_SHARED_MEMORY).free
    batches_that_fit = int(free / 2 / batch_bytes)  # the validation loader needs the other half
    fitting = max(0, (batches_that_fit - 1) // _BATCHES_PER_WORKER)
    if fitting >= workers:
        return workers
    warn(
        f"Shared memory has {format_bytes(free)} free, so {fitting} of {workers} loader workers are used. "
        "In Docker, add --shm-size=8g.",
        once=True,
    )
    return fitting
