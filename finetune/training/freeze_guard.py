"""Applying the freeze plan at each epoch, and proving afterwards that it held."""

from collections.abc import Collection
from typing import TYPE_CHECKING

import pytorch_lightning as pl

from finetune.cache.keys import tensor_digest
from finetune.errors import TrainingError, join_names
from finetune.utils.console import note

if TYPE_CHECKING:
    from finetune.training.module import TransferLearningModel


class FreezeGuard(pl.Callback):
    """Each frozen tensor is fingerprinted first, and compared when it unfreezes or when training ends."""

    def __init__(self, model: "TransferLearningModel") -> None:
        self.model = model
        self._digests: dict[str, str] = {}

    def on_fit_start(self, _trainer: pl.Trainer, _model: pl.LightningModule) -> None:
        # Lightning warns of modules in eval mode, so they take their modes only when the first epoch starts.
        for module in self.model.modules():
            module.training = True
        self._digests = self._fingerprints(self.model.plan.trainable_names(self.model.first_epoch))
        self.model.verified_frozen = None

    def on_train_start(self, trainer: pl.Trainer, _model: pl.LightningModule) -> None:
        self.model.freeze_for(trainer.current_epoch)  # a run that resumes within an epoch gets no epoch start

    def on_train_epoch_start(self, trainer: pl.Trainer, _model: pl.LightningModule) -> None:
        epoch, plan = trainer.current_epoch, self.model.plan
        if joining := plan.trainable_names(epoch) & self._digests.keys():
            self._verify()
            self._digests = {name: digest for name, digest in self._digests.items() if name not in joining}
            blocks = [block.name for block in plan.blocks if not joining.isdisjoint(block.tensors)]
            note(f"Unfreezing {join_names(blocks)}.")
        self.model.freeze_for(epoch)

    def on_fit_end(self, trainer: pl.Trainer, _model: pl.LightningModule) -> None:
        self.model.freeze_for(max(0, trainer.current_epoch - 1))
        self._verify()
        self.model.verified_frozen = len(self._digests)
        if self._digests:
            note(f"Verified: the {len(self._digests):,} frozen tensors are bit-identical to what they were.")

    def _fingerprints(self, leave_out: Collection[str]) -> dict[str, str]:
        state = self.model.feature_extractor.state_dict(keep_vars=True)
        tied = {id(state[name]) for name in leave_out if name in state}
        return {name: tensor_digest([tensor]) for name, tensor in state.items() if id(tensor) not in tied}

    def _verify(self) -> None:
        state = self.model.feature_extractor.state_dict()
        if moved := [name for name, digest in self._digests.items() if tensor_digest([state[name]]) != digest]:
            raise TrainingError(
                f"Frozen tensors changed during training: {join_names(moved)}.\n"
                "A callback or the backbone's own code writes to them. If they should learn, say so in model.freeze."
            )
