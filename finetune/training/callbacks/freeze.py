"""Applying the freeze plan at each epoch, and verifying afterwards that it held."""

from collections.abc import Collection

import pytorch_lightning as pl

from finetune.cache.keys import tensor_digest
from finetune.errors import TrainingError, join_names
from finetune.model.freeze_plan import FreezePlan
from finetune.model.network import Network
from finetune.training import lightning_compat
from finetune.utils.console import note, warn


class FreezeSchedule(pl.Callback):
    """Unfreezes each stage in its epoch.

    Every frozen tensor is hashed first, and compared when it unfreezes or when training ends.
    `verified_count` is then the number of tensors that stayed bit-identical to the end.
    """

    def __init__(self, network: Network, freeze_plan: FreezePlan) -> None:
        self.network = network
        self.freeze_plan = freeze_plan
        self.verified_count: int | None = None
        self._digests: dict[str, str] = {}

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        lightning_compat.allow_eval_mode(trainer)
        self.network.enter_train_mode()  # Lightning never does; frozen modules stay in eval mode
        trainable = self.freeze_plan.trainable_names(lightning_compat.first_epoch(trainer))
        self._digests = self._hash_frozen_tensors(trainable)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.freeze_plan.apply(self.network, trainer.current_epoch)  # a run resumed within an epoch gets no epoch start

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._warn_of_changes_by_hand()
        unfreezing = self.freeze_plan.trainable_names(trainer.current_epoch) & self._digests.keys()
        if unfreezing:
            self._verify()
            for name in unfreezing:
                del self._digests[name]
            blocks = [block.name for block in self.freeze_plan.blocks if not unfreezing.isdisjoint(block.tensors)]
            note(f"Unfreezing {join_names(blocks)}.")
        self.freeze_plan.apply(self.network, trainer.current_epoch)

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._warn_of_changes_by_hand()
        self.freeze_plan.apply(self.network, max(0, trainer.current_epoch - 1))
        self._verify()
        self.verified_count = len(self._digests)
        if self._digests:
            note(f"Verified: the {len(self._digests):,} frozen tensors are bit-identical to what they were.")

    def _warn_of_changes_by_hand(self) -> None:
        if not self.freeze_plan.matches(self.network.feature_extractor):
            warn(
                "A hook changed the backbone's requires_grad, which the optimizer and the cache do not follow. "
                "It is undone. Use model.freeze.stages.",
                once=True,
            )

    def _hash_frozen_tensors(self, trainable: Collection[str]) -> dict[str, str]:
        """A tensor that is tied to a trainable one is trainable under each of its names."""
        state = self.network.feature_extractor.state_dict(keep_vars=True)
        trainable_ids = {id(state[name]) for name in trainable if name in state}
        return {name: tensor_digest([tensor]) for name, tensor in state.items() if id(tensor) not in trainable_ids}

    def _verify(self) -> None:
        state = self.network.feature_extractor.state_dict()
        changed = [name for name, digest in self._digests.items() if tensor_digest([state[name]]) != digest]
        if changed:
            raise TrainingError(
                f"Frozen tensors changed during training: {join_names(changed)}.\n"
                "A callback or the backbone's own code writes to them. If they should train, say so in model.freeze."
            )
