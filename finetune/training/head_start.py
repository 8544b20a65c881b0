"""Giving the head its start before the first epoch: standardised features and, where it allows, the solution."""

import math
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
import pytorch_lightning as pl
import torch

from finetune.model import linear_probe
from finetune.model.freezing import eval_mode
from finetune.training.ddp import on_first_rank
from finetune.utils.console import Progress, note

if TYPE_CHECKING:
    from finetune.training.module import TransferLearningModel

_IMAGES_TO_STANDARDIZE = 512  # from a loader; enough for a mean and a deviation


class HeadStart(pl.Callback):
    def __init__(self, model: "TransferLearningModel") -> None:
        self.model = model

    def on_fit_start(self, trainer: pl.Trainer, _model: pl.LightningModule) -> None:
        model, feed, solve = self.model, self.model.feed, self.model.settings.head.solve
        if feed:
            feed.prepare()
        model.split_digest = feed.split_digest if feed else None
        if feed and feed.data.balance == "weights":
            model.objective.weigh_classes(
                torch.from_numpy(feed.images.counts(feed.images.train)), len(feed.images.train)
            )
            model.objective.to(model.device)
        if trainer.ckpt_path:
            return
        if model.head_origin in ("solved", "trained") or (model.head_origin == "inherited" and not solve):
            return
        if feed and model.fc.scale and model.head_origin == "new":
            model.fc.scale.fit(torch.from_numpy(feed.images.labels[feed.images.train]))
        if model.fc.standardize is None and (feed or not model.fc.scale):
            return
        examples = feed.examples(feed.images.train) if feed else self._from_loader(trainer, everything=bool(solve))
        if examples is None:
            note("The head is not solved or standardised first, as the loader has no length.")
            return
        if not feed and model.fc.scale and model.head_origin == "new":
            model.fc.scale.fit(torch.from_numpy(examples.labels))
        if solve:
            self._solve(examples)
        elif model.fc.standardize:
            on_first_rank(model.fc, lambda: linear_probe.fit_standardization(model.fc, examples))

    def on_train_start(self, trainer: pl.Trainer, _model: pl.LightningModule) -> None:
        self._follow_backbone(trainer.current_epoch)

    def on_train_epoch_start(self, trainer: pl.Trainer, _model: pl.LightningModule) -> None:
        self._follow_backbone(trainer.current_epoch)

    def _follow_backbone(self, epoch: int) -> None:
        head, plan = self.model.fc, self.model.plan
        if head.standardize is not None:
            head.standardize.uses_batch_statistics = len(plan.frozen_blocks(epoch)) < len(plan.blocks)
            if head.standardize.uses_batch_statistics:
                linear_probe.rescale_logits(head)

    def _solve(self, examples: linear_probe.ProbeData) -> None:
        model, feed = self.model, self.model.feed
        inherited = {name: tensor.clone() for name, tensor in model.fc.state_dict().items()}
        # An inherited head can only be judged on images that it has not seen.
        can_compare = model.head_origin == "inherited" and feed and len(feed.images.val) and not feed.seen_earlier
        before = feed.score_head()[feed.main_metric] if feed and can_compare else -math.inf
        tuning = on_first_rank(model.fc, lambda: linear_probe.fit_probe(model.fc, examples, feed.seed if feed else 0))
        if feed and can_compare and feed.score_head()[feed.main_metric] <= before:
            model.fc.load_state_dict(inherited)
            note("init_from: the earlier head validates at least as well as a newly solved one, so it stays.")
            return
        if model.head_origin == "inherited":
            note("init_from: the head was solved again on this data. With model.head.solve: false it would stay.")
        model.head_origin, model.tuning = "solved", tuning

    def _from_loader(self, trainer: pl.Trainer, everything: bool) -> linear_probe.ProbeData | None:
        """One pass over the user's own loader, within `limit_train_batches`."""
        loader = trainer.fit_loop._data_source.dataloader()
        try:
            limit = trainer.limit_train_batches
            batches = min(len(loader), limit if isinstance(limit, int) else math.ceil(limit * len(loader)))
        except TypeError:
            return None
        features, labels = [], []
        with eval_mode(self.model), torch.no_grad(), Progress("Starting the head", batches) as progress:
            for batch in islice(loader, batches):
                batch = trainer.strategy.batch_to_device(trainer.precision_plugin.convert_input(batch))
                images, truth, _ = self.model.unpacked(batch)
                with trainer.precision_plugin.forward_context():
                    features.append(self.model.features(images).float().cpu())
                labels.append(truth.cpu())
                progress.advance()
                if not everything and sum(map(len, labels)) >= _IMAGES_TO_STANDARDIZE:
                    break
        if not features:
            return None
        rows = torch.cat(features)
        positions = np.arange(len(rows))
        return linear_probe.ProbeData(rows.__getitem__, torch.cat(labels).numpy(), positions, positions)
