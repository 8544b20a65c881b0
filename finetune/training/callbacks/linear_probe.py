"""Initialising the head before the first epoch: standardised features and, if it is linear, a linear probe."""

import math
from collections.abc import Callable
from contextlib import closing
from itertools import islice
from typing import TypeVar

import numpy as np
import pytorch_lightning as pl
import torch

from finetune.model import linear_probe
from finetune.model.freeze_plan import FreezePlan
from finetune.model.freezing import eval_mode
from finetune.model.head import Head
from finetune.model.linear_probe import ProbeData, ProbeHyperparameters
from finetune.model.network import Network
from finetune.training import evaluation, lightning_compat, target_offsets
from finetune.training.datamodule import find_datamodule
from finetune.training.history import TrainingHistory
from finetune.utils import distributed
from finetune.utils.console import Progress, note

Result = TypeVar("Result")

_IMAGES_TO_STANDARDIZE = 512  # from a user's loader; enough for a mean and a deviation


class LinearProbe(pl.Callback):
    """Fits the head in closed form on the frozen backbone's features. The epochs then start from there.

    When the backbone starts to train, this callback also adapts the head to that.
    A head that is no probe only has its input standardised. `hyperparameters` is set if a probe was fitted and kept.
    """

    def __init__(
        self,
        network: Network,
        freeze_plan: FreezePlan,
        history: TrainingHistory,
        uses_probe: bool,
        list_inherited_images: Callable[[], set[str]],
    ) -> None:
        self.network = network
        self.freeze_plan = freeze_plan
        self.history = history
        self.uses_probe = uses_probe
        self.list_inherited_images = list_inherited_images
        self.hyperparameters: ProbeHyperparameters | None = None

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        origin = self.history.head_origin
        needs_initialising = origin == "new" or (origin == "inherited" and self.uses_probe)
        if needs_initialising and not trainer.ckpt_path:
            self._initialise_head(trainer)
        if lightning_compat.find_tuners(trainer):  # their search runs without our other hooks
            self._adapt_head_to_finetuning(0)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._adapt_head_to_finetuning(trainer.current_epoch)  # a run that resumes within an epoch gets no epoch start

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._adapt_head_to_finetuning(trainer.current_epoch)

    def _adapt_head_to_finetuning(self, epoch: int) -> None:
        """Once the backbone trains, standardise by batch statistics and scale the probe's logits down.

        The features then drift, and a confident probe would send the backbone almost no gradient. Only the first call
        of `rescale_logits` changes anything.
        """
        head = self.network.fc
        if head.standardize is None:
            return
        backbone_trains = not self.freeze_plan.is_fully_frozen(epoch)
        head.standardize.uses_batch_statistics = backbone_trains
        if backbone_trains:
            linear_probe.rescale_logits(head)

    def _initialise_head(self, trainer: pl.Trainer) -> None:
        head = self.network.fc
        data = find_datamodule(trainer)
        scales_targets = head.scale is not None and self.history.head_origin == "new"
        probe_data: ProbeData | None = None
        if data:
            stage_data = data.fit_data
            train = stage_data.dataset.train
            if head.scale and scales_targets:
                head.scale.fit(stage_data.labels(train))
                scales_targets = False
            sees_plain_images = not self.network.has_custom_forward and not data.find_batch_hook(self.network)
            if head.standardize and sees_plain_images:
                probe_data = stage_data.probe_data(train, balanced=data.settings.balance != "none")
        if head.standardize is None and not scales_targets:
            return

        probe_data = probe_data or self._read_loader(trainer)
        if probe_data is None:
            note("No linear probe is fitted and the features are not standardised, as the loader has no length.")
            return
        if head.scale and scales_targets:
            head.scale.fit(torch.from_numpy(probe_data.labels))
        if self.uses_probe:
            self._fit_probe(trainer, probe_data, seed=data.split_seed if data else 0)
        elif head.standardize:
            fit_on_rank_zero(head, lambda: linear_probe.fit_standardization(head, probe_data))

    def _fit_probe(self, trainer: pl.Trainer, probe_data: ProbeData, seed: int) -> None:
        """Fit the probe. An inherited head is put back if it validates at least as well."""
        head = self.network.fc
        is_inherited = self.history.head_origin == "inherited"
        inherited_state = {name: tensor.clone() for name, tensor in head.state_dict().items()}
        inherited_score = self._validate(trainer) if is_inherited and self._can_judge_inherited(trainer) else None

        hyperparameters = fit_on_rank_zero(head, lambda: linear_probe.fit_probe(head, probe_data, seed))
        if inherited_score is not None and self._validate(trainer) <= inherited_score:
            head.load_state_dict(inherited_state)
            note("init_from: the earlier head validates at least as well as a new linear probe, so it stays.")
            return
        if is_inherited:
            note("init_from: the head is a new linear probe on this data. With model.head.solve: false it would stay.")
        self.hyperparameters = hyperparameters

    def _can_judge_inherited(self, trainer: pl.Trainer) -> bool:
        """An inherited head can only be judged on validation images that it was not trained on."""
        data = find_datamodule(trainer)
        if data is None:
            return False
        stage_data = data.fit_data
        return len(stage_data.dataset.val) > 0 and not stage_data.count_among("val", self.list_inherited_images())

    def _validate(self, trainer: pl.Trainer) -> float:
        predictions = evaluation.predict_validation(trainer, self.network)
        assert predictions is not None
        scores = evaluation.score(self.network, predictions, {})
        return scores[evaluation.selection_metric(trainer, self.network)]

    def _read_loader(self, trainer: pl.Trainer) -> ProbeData | None:
        """Compute features in one pass over the training loader, within `limit_train_batches`."""
        loader = lightning_compat.request_train_dataloader(trainer)
        try:
            length = len(loader)
        except TypeError:
            return None
        limit = trainer.limit_train_batches
        batch_count = min(length, limit if isinstance(limit, int) else math.ceil(limit * length))

        features = []
        labels = []
        given_labels = []
        batches = lightning_compat.transfer_batches(trainer, islice(loader, batch_count), validating=False)
        progress = Progress("Initialising the head", batch_count)
        with closing(batches), progress, eval_mode(self.network), torch.no_grad():
            for batch in batches:
                images, batch_labels, _ = evaluation.unpack_batch(self.network, batch)
                with trainer.precision_plugin.forward_context():
                    features.append(self.network.features(images).float().cpu())
                labels.append(batch_labels.cpu())
                given_labels.append(batch[1].cpu())
                progress.advance()
                if not self.uses_probe and sum(map(len, labels)) >= _IMAGES_TO_STANDARDIZE:
                    break
        if not features:
            return None
        self._warn_if_labels_are_rounded(given_labels)
        rows = torch.cat(features)
        indices = np.arange(len(rows))
        groups = indices  # each image is a group of its own
        return ProbeData(rows.__getitem__, torch.cat(labels).numpy(), groups, indices)

    def _warn_if_labels_are_rounded(self, batches: list[torch.Tensor]) -> None:
        """A user's own loader gives a model no target offsets, so its labels are cast to float32 as they are."""
        network = self.network
        if network.task.is_classification or network.architecture.target_offsets:
            return
        labels = torch.cat(batches).double().reshape(-1, len(network.classes))
        target_offsets.warn_if_rounded(network.task.choose_offsets(labels.numpy()), network.classes)


def fit_on_rank_zero(head: Head, fit: Callable[[], Result]) -> Result:
    """Let one rank change the head and send it to the others, so that all have the very same weights."""
    if distributed.world_size() == 1:
        return fit()

    def fit_and_copy() -> tuple[Result, dict[str, torch.Tensor]]:
        result = fit()
        return result, {name: tensor.cpu() for name, tensor in head.state_dict().items()}

    result, state = distributed.on_rank_zero(fit_and_copy)
    head.load_state_dict(state)
    return result
