"""Readying a model for a fit, once its classes are known and before any image is decoded."""

import pytorch_lightning as pl

from finetune import run_folder
from finetune.config.model import ModelConfig
from finetune.model.freeze_plan import FreezePlan
from finetune.model.network import Network
from finetune.training import checks, lightning_compat, target_offsets
from finetune.training.callbacks.ddp import configure_ddp
from finetune.training.callbacks.freeze import FreezeSchedule
from finetune.training.datamodule import find_datamodule
from finetune.training.history import TrainingHistory
from finetune.training.losses import WeightedLoss
from finetune.training.preprocessing import choose_preprocessing
from finetune.training.unlabelled import UnlabelledImages
from finetune.utils.console import warn


def set_up_fit(
    trainer: pl.Trainer,
    network: Network,
    settings: ModelConfig,
    freeze_plan: FreezePlan,
    loss: WeightedLoss,
    history: TrainingHistory,
) -> None:
    """Choose the preprocessing, refuse what cannot work, load the teacher, and adapt the Trainer."""
    data = find_datamodule(trainer)
    architecture = network.architecture
    architecture.temperature = 1.0  # training makes an earlier calibration void
    architecture.thresholds = None
    architecture.allows_fast_engines = settings.engine != "fp32"
    if data:
        size, pixel_range = choose_preprocessing("fit", data.settings, data.sources, network)
        architecture.image_size = size
        architecture.pixel_range = pixel_range
        architecture.may_mirror = data.settings.flip and isinstance(data.settings.augment, str)

    checks.check_fit(trainer, network, settings, freeze_plan, loss)
    is_trained = history.head_origin == "trained"
    if data and network.fc.scale and not is_trained:
        target_offsets.choose(network, data.sources.listing("train"))
    if settings.init_from and not is_trained and run_folder.run_behind(settings.init_from).is_file():
        warn("init_from: a bare checkpoint does not list its training images. Keep those out of validation and test.")
    if settings.distill.teacher:
        loss.add_teacher(settings.distill, network)
    if settings.distill.unlabelled:
        assert data is not None and loss.teacher is not None  # anything else has been refused
        data.unlabelled = UnlabelledImages(settings.distill, loss.teacher, network)

    if lightning_compat.find_callback(trainer, FreezeSchedule) is None:
        warn(
            f"{type(network).__name__}.configure_callbacks leaves out those of its base class, so there is no linear "
            "probe, no freeze stage and no learning rate schedule. Add super().configure_callbacks()."
        )
    if lightning_compat.is_ddp(trainer):
        configure_ddp(trainer, network, freeze_plan)
    lightning_compat.run_tuners_last(trainer)
