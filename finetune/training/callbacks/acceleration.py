"""Faster arithmetic while training lasts: TF32 on CUDA, and `model.compile`."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import pytorch_lightning as pl
import torch

from finetune.model.freeze_plan import FreezePlan
from finetune.model.network import Network


class Acceleration(pl.Callback):
    """Turns TF32 and compilation on for a fit, and leaves no trace of either afterwards."""

    def __init__(self, network: Network, freeze_plan: FreezePlan, compile_blocks: bool) -> None:
        self.network = network
        self.freeze_plan = freeze_plan
        self.compile_blocks = compile_blocks
        self._undo = ExitStack()

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if pl_module.device.type != "cuda":
            return
        # Only this way of asking works after either of torch's two ways of setting it. A program's own choice stays.
        matmul = torch.backends.cuda.matmul
        if matmul.fp32_precision == "none":
            matmul.allow_tf32 = True  # the older flag sets the newer one too, so other code can still read either
            self._undo.callback(_set_matmul_precision, "none")
            self._undo.callback(setattr, matmul, "allow_tf32", False)
        if matmul.fp32_precision == "tf32":  # the head stays in full precision, as it is when the model predicts
            head = self.network.fc
            before = head.register_forward_pre_hook(partial(_set_matmul_precision, "ieee"))
            after = head.register_forward_hook(partial(_set_matmul_precision, "tf32"), always_call=True)
            self._undo.enter_context(before)
            self._undo.enter_context(after)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Compile each block on its own, so that the hooks between them, which tap and cut, stay as they are."""
        if not self.compile_blocks:
            return
        blocks = self.freeze_plan.blocks
        # Blocks of one class share their code, and each has its own shapes and modes.
        self._undo.enter_context(torch._dynamo.config.patch(recompile_limit=8 * len(blocks)))
        for block in blocks:
            for name in block.modules:
                module = self.network.feature_extractor.get_submodule(name)
                is_container = next(module.children(), None) is not None
                if is_container and "forward" not in vars(module):
                    module.forward = torch.compile(module.forward)
                    self._undo.callback(delattr, module, "forward")

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._undo.close()

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._undo.close()

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._undo.close()


def _set_matmul_precision(precision: str, *_hook_arguments: Any) -> None:
    torch.backends.cuda.matmul.fp32_precision = precision
