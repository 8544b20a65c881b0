"""Getting the most from the device: fast arithmetic, compiled blocks, and what fits in its memory."""

import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.accelerators import cuda

from finetune.utils.console import warn
from finetune.utils.units import format_bytes

if TYPE_CHECKING:
    from finetune.training.module import TransferLearningModel

_USUAL_BATCH, _LARGEST_BATCH = 32, 512
_FEWEST_STEPS = 50  # in an epoch; a larger batch would leave too few to learn from
_SHARE_FOR_FEATURES = 0.25  # of the device's free memory
_BATCHES_PER_WORKER = 3  # two that wait, and the one being made
_SHARED_MEMORY = Path("/dev/shm")


def is_accelerator(device: torch.device) -> bool:
    return device.type != "cpu"


def free_bytes(device: torch.device) -> float:
    """0 where the device shares the host's memory, so that nothing is gained by keeping a copy there."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0


def has_room_for(size: int, device: torch.device) -> bool:
    return size < _SHARE_FOR_FEATURES * free_bytes(device)


def is_out_of_memory(error: BaseException) -> bool:
    said = ("out of memory", "can't allocate memory", "not enough memory")
    is_said = isinstance(error, RuntimeError) and any(words in str(error) for words in said)
    return is_said or isinstance(error, torch.OutOfMemoryError | MemoryError)


def automatic_batch_size(step: Callable[[int], Any], images: int, device: torch.device) -> int:
    """The largest power of two at which an epoch keeps enough steps, and a step of half as much again still fits."""
    size = _USUAL_BATCH
    while is_accelerator(device) and size < _LARGEST_BATCH and 2 * size * _FEWEST_STEPS <= images:
        size *= 2
    while is_accelerator(device) and size > 2:
        try:
            step(size * 3 // 2)  # the rest is room for the optimizer's state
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
    fitting = min(workers, max(0, (int(free / 2 / batch_bytes) - 1) // _BATCHES_PER_WORKER))  # validation needs half
    if fitting < workers:
        warn(
            f"Shared memory has {format_bytes(free)} free, so {fitting} of {workers} loader workers are used. "
            "In Docker, add --shm-size=8g.",
            once=True,
        )
    return fitting


def _set_matmul_precision(precision: str, *_hook_arguments: Any) -> None:
    torch.backends.cuda.matmul.fp32_precision = precision


def _advise_on_tf32(device: torch.device, advise: Callable[..., None] = cuda._check_cuda_matmul_precision) -> None:
    """Lightning reads the older flag to print a tip, and torch raises if the program has set the newer one."""
    with suppress(RuntimeError):
        advise(device)


cuda._check_cuda_matmul_precision = _advise_on_tf32  # type: ignore[assignment]


class Acceleration(pl.Callback):
    """TF32 and `model.compile`, for as long as training lasts."""

    def __init__(self, model: "TransferLearningModel") -> None:
        self.model, self._undo = model, ExitStack()

    def on_fit_start(self, _trainer: pl.Trainer, _model: pl.LightningModule) -> None:
        if self.model.device.type != "cuda":
            return
        # Only this way of asking works after either of torch's two ways of setting it. A program's own choice stays.
        matmul = torch.backends.cuda.matmul
        if matmul.fp32_precision == "none":
            matmul.allow_tf32 = True  # the older flag sets the newer one too, so other code can still read either
            self._undo.callback(_set_matmul_precision, "none")
            self._undo.callback(setattr, matmul, "allow_tf32", False)
        if matmul.fp32_precision == "tf32":  # the head stays in full precision, as it is when the model predicts
            head = self.model.fc
            self._undo.enter_context(head.register_forward_pre_hook(partial(_set_matmul_precision, "ieee")))
            self._undo.enter_context(
                head.register_forward_hook(partial(_set_matmul_precision, "tf32"), always_call=True)
            )

    def on_train_start(self, _trainer: pl.Trainer, _model: pl.LightningModule) -> None:
        """Each block is compiled apart, so that the hooks between them, which tap and cut, stay as they are."""
        if not self.model.settings.compile:
            return
        blocks = self.model.plan.blocks
        # Blocks of one class share their code, and each has its own shapes and modes.
        self._undo.enter_context(torch._dynamo.config.patch(recompile_limit=8 * len(blocks)))
        for block in blocks:
            for module in map(self.model.feature_extractor.get_submodule, block.modules):
                if next(module.children(), None) is not None and "forward" not in vars(module):
                    module.forward = torch.compile(module.forward)
                    self._undo.callback(delattr, module, "forward")

    def on_train_end(self, _trainer: pl.Trainer, _model: pl.LightningModule) -> None:
        self._undo.close()

    def on_fit_end(self, _trainer: pl.Trainer, _model: pl.LightningModule) -> None:
        self._undo.close()

    def on_exception(self, *_: Any, **__: Any) -> None:
        self._undo.close()
