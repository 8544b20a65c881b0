"""Measuring the mean that the head subtracts from the features anew, while the backbone is being fine-tuned.

The running mean is that of augmented views, and lags behind the weights. A transformer's features can move by a whole
standard deviation within an epoch, so a model that is scored or saved with that mean can be far off.
"""

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities import move_data_to_device

from finetune.cache.frozen_pass import StoredOutputs
from finetune.model.freeze_plan import FreezePlan
from finetune.model.freezing import eval_mode
from finetune.model.head import MIN_BATCH_FOR_STATISTICS
from finetune.model.network import Network
from finetune.training.callbacks.linear_probe import fit_on_rank_zero
from finetune.training.datamodule import ImageDataModule, find_datamodule
from finetune.utils import distributed
from finetune.utils.batching import batched

_SAMPLE_SIZE = 128  # their mean is within a tenth of a standard deviation


class RecenterFeatures(pl.Callback):
    """Recentres before each validation, and after an unvalidated last step. It follows EMA, which sets the weights.

    Attributes:
        runs_after_training: A run turns this off and calls `recenter` itself, since it may have the features by then.
    """

    def __init__(self, network: Network, freeze_plan: FreezePlan) -> None:
        self.network = network
        self.freeze_plan = freeze_plan
        self.runs_after_training = True
        self._stale_epoch: int | None = None  # the epoch of the last step, unless the mean has been measured since

    def on_train_batch_end(self, trainer: pl.Trainer, *_: object, **__: object) -> None:
        self._stale_epoch = trainer.current_epoch

    def on_validation_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self.recenter(trainer, trainer.current_epoch)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self.runs_after_training and self._stale_epoch is not None:
            self.recenter(trainer, self._stale_epoch)

    def recenter(self, trainer: pl.Trainer, epoch: int, features: StoredOutputs | None = None) -> None:
        """Measure the mean on unaugmented training images, if the backbone was trainable in this epoch.

        `features` are those of the present weights. Without them, the images are run through the backbone.
        """
        self._stale_epoch = None
        network = self.network
        layer = network.fc.standardize
        data = find_datamodule(trainer)
        if not (layer and data) or self.freeze_plan.is_fully_frozen(epoch):
            return
        sampler = data.make_train_sampler(epoch)
        image_count = count_images_to_recenter(data, sampler.batch_size)
        if not image_count:
            return
        sample = sampler.draw_sample(image_count, data.fit_data.dataset.strata)
        if features:
            fit_on_rank_zero(network.fc, lambda: layer.recenter(features.pooled(sample)))
            return

        cache = data.fit_data.feature_cache
        activations = cache.extract_unaugmented(None) if cache.plan.has_plain_view else None

        def measure() -> None:
            batches = []
            for indices in batched(sample, sampler.batch_size):
                inputs = activations[indices] if activations else cache.images.pixels(indices)
                with eval_mode(network), torch.no_grad(), trainer.precision_plugin.forward_context():
                    batches.append(network.features(move_data_to_device(inputs, layer.mean.device)))
            layer.recenter(torch.cat(batches))

        fit_on_rank_zero(network.fc, measure)


def count_images_to_recenter(data: ImageDataModule, batch_size: int) -> int:
    """Return how many training images are run before each validation, once the backbone is being fine-tuned."""
    model = data.attached_model
    if model is None or model.network.fc.standardize is None:
        return 0
    if batch_size * distributed.world_size() < MIN_BATCH_FOR_STATISTICS:  # the head trains against the stored mean
        return 0
    if model.override or data.find_batch_hook(model.network):  # the user's code may change the images
        return 0
    return min(_SAMPLE_SIZE, len(data.fit_data.dataset.all_training))
