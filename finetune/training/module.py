"""The LightningModule."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self

import pytorch_lightning as pl
import torch
from pytorch_lightning.strategies import DDPStrategy
from torch import Tensor

from finetune.cache.keys import tensor_digest
from finetune.config.model import DistillSettings, FreezeSettings, HeadSettings, LoraSettings, LossTerm, RateSettings
from finetune.config.serialize import to_plain
from finetune.data.augment import Mixed
from finetune.errors import InputError
from finetune.inference.saved_model import SavedModel
from finetune.model.freeze_plan import FreezePlan
from finetune.model.freezing import eval_mode, frozen, set_trainable
from finetune.model.linear_probe import ProbeHyperparameters
from finetune.model.lora import Adapters, lora_targets
from finetune.model.names import check_prefixes
from finetune.model.network import Architecture, CachedFeatures, Network
from finetune.model.pooling import Tap
from finetune.model.structure import Structure
from finetune.training import assembly, checkpoint_files, checks, ddp, optimizers
from finetune.training.averaging import WeightAverage
from finetune.training.devices import Acceleration
from finetune.training.feed import Feed
from finetune.training.freeze_guard import FreezeGuard
from finetune.training.head_start import HeadStart
from finetune.training.model_settings import ModelSettings, resolved_head
from finetune.training.objective import Objective
from finetune.training.overview import Overview
from finetune.training.rescheduling import Rescheduling, epochs_finished
from finetune.training.schedule import RateSchedule, remove_warmup
from finetune.training.tally import Tally
from finetune.training.vitals import Vitals
from finetune.utils import distributed

if TYPE_CHECKING:
    from finetune.training.datamodule import ImageDataModule


class TransferLearningModel(Network, pl.LightningModule):
    """A pretrained `feature_extractor`, frozen unless a setting says otherwise, and a new head `fc`.

    Args:
        backbone: A timm name, hf-hub:<name>, torchvision/<name>, hf/<name>, a class_path, or (for `fit`) auto. A name
            on the Hub may end in @<revision>. By default that of `init_from`, else hf/facebook/dinov2-small.
        classes: The names of the classes or targets, or how many there are.
        task: multiclass, multilabel or regression. auto is that of `data.classes`, else multiclass.
        pretrained: true downloads the weights, false starts from random ones, and a path loads that file.
        init_from: An earlier run whose weights to start from. Head rows follow class names.
        train_bn: BatchNorm in frozen layers learns its weights and statistics.
        freeze: What learns in the backbone.
        head: The fully connected head.
        cache: Keep decoded images and what frozen layers give, on disk under $FINETUNE_CACHE; or false.
        cache_limit: The most that the cache may hold. What was used longest ago goes first.
        loss: Any nn.Module that takes outputs and labels. By default cross-entropy, its binary form, or squared error.
        label_smoothing: Softens the labels in the default loss, such as 0.1. Regression has none to soften.
        loss_weight: The weight of `loss` beside `distill` and `extra_losses`.
        extra_losses: More terms, such as [{name: focal, loss: {class_path: ...}, weight: 0.5}].
        distill: Learning from an earlier run's predictions.
        optimizer: Any torch or timm optimizer. By default AdamW, so {lr: 1.0e-3} is enough.
        scheduler: cosine, constant, or any torch scheduler.
        scheduler_interval: Whether a torch scheduler steps each epoch or step. auto is step for cyclic ones.
        rates: Warm-up, and how the rate varies over the network.
        lora: Low-rank updates to frozen weights.
        ema: The decay of a moving average of the weights, such as 0.99, which is then validated and saved.
        compile: Train the backbone through torch.compile. It pays on a GPU, in runs of more than a few minutes.
    """

    def __init__(
        self,
        backbone: Any = None,
        classes: int | Sequence[str] | None = None,
        *,
        task: str = "auto",
        pretrained: bool | str | os.PathLike[str] = True,
        init_from: str | os.PathLike[str] | None = None,
        train_bn: bool = False,
        freeze: FreezeSettings | Mapping[str, Any] | None = None,
        head: HeadSettings | Mapping[str, Any] | None = None,
        cache: bool | Literal["auto"] = "auto",
        cache_limit: str | int = "20GB",
        loss: Any = None,
        label_smoothing: float = 0.0,
        loss_weight: float = 1.0,
        extra_losses: Sequence[LossTerm | Mapping[str, Any]] = (),
        distill: DistillSettings | Mapping[str, Any] | None = None,
        optimizer: Any = None,
        scheduler: Any = "cosine",
        scheduler_interval: Literal["auto", "epoch", "step"] = "auto",
        rates: RateSettings | Mapping[str, Any] | None = None,
        lora: LoraSettings | Mapping[str, Any] | None = None,
        ema: float = 0.0,
        compile: bool = False,
    ) -> None:
        settings = ModelSettings.from_arguments(locals())
        checks.check_model(settings)
        stored = assembly.being_restored()
        task = assembly.task_name(task, classes)
        classes = assembly.class_names(classes, task)
        earlier = SavedModel(init_from, "model.init_from") if init_from and not stored else None
        net, info = assembly.obtain_backbone(settings, earlier)
        structure = Structure(net, info, settings.head.pooling)
        targets = lora_targets(net, settings.lora, info.name)
        plan = FreezePlan(net, structure, settings.freeze, train_bn, targets)
        check_prefixes(settings.rates.multipliers, net, "model.rates.multipliers", info.name)

        inherited = earlier.architecture if earlier else None
        settings.head = resolved_head(settings.head, plan.trains_backbone, inherited.head if inherited else None)
        if settings.rates.backbone == "auto":
            settings.rates = replace(settings.rates, backbone=optimizers.automatic_backbone_rate(net))
        if not info.is_own_code:
            settings.backbone = info.name
        if stored:
            assembly.refuse_changes(stored, settings.head, classes, task)
        taps = structure.taps if settings.head.features == "all" else structure.taps[-1:]
        standardized = bool(settings.head.solve or len(taps) > 1 or (inherited and inherited.standardized))
        size = inherited.image_size if inherited and inherited.backbone.name == info.name else None
        span = inherited.pixel_range if inherited else None
        super().__init__(
            net, stored or Architecture(info, settings.head, taps, classes, standardized, size, task, span)
        )

        self.settings, self.structure, self.plan = settings, structure, plan
        self.adapters = Adapters(net, targets, settings.lora) if targets else None
        self.objective = Objective(settings, self.fc)
        self._untrained_head = tensor_digest(self.fc.parameters())
        # new, inherited (from an earlier run), solved or trained
        self.head_origin = "trained" if stored else "new"
        if earlier and assembly.inherit_head(self.fc, classes, earlier):
            self.head_origin = "inherited"
        self.tuning: ProbeHyperparameters | None = None
        self.saw_validation = False  # whether a held-out fraction joined the head's last solve
        self.split_digest: str | None = None  # of the split that it was trained with
        self._average: WeightAverage | None = None
        self.verified_frozen: int | None = None
        self.scores: dict[str, dict[str, float]] = {}
        self.latest_losses: tuple[dict[str, Tensor], int] | None = None  # with the count of images behind them
        self.block_table: list[dict[str, str]] = []  # as it is shown before training
        self.first_epoch = 0  # of this fit, which may go on from a checkpoint
        self.freeze_for(0)
        self.save_hyperparameters(to_plain(settings) | {"classes": classes, "task": task})

    # ---- freezing

    def freeze_for(self, epoch: int) -> None:
        """Set every flag and mode as the plan has them for this epoch."""
        still = {module for block in self.plan.frozen_blocks(epoch) for module in block.modules}
        set_trainable(self.feature_extractor, self.plan.trainable_names(epoch), still)
        self.train()
        self._flags = [each.requires_grad for each in self.feature_extractor.parameters()]

    @contextmanager
    def trying(self, epoch: int) -> Iterator[list[Tensor]]:
        """For a step that changes nothing, in eval mode. Yields the parameters that learn in this epoch."""
        with eval_mode(self), frozen(self.feature_extractor), torch.enable_grad():
            set_trainable(self.feature_extractor, self.plan.trainable_names(epoch))
            yield [each for each in self.parameters() if each.requires_grad]

    def changing_state(self) -> dict[str, Tensor]:
        """The live tensors that training can change."""
        still = {
            f"feature_extractor.{name}"
            for name in self.feature_extractor.state_dict().keys() - self.plan.ever_trainable
        }
        return {name: tensor for name, tensor in self.state_dict().items() if name not in still}

    # ---- the link to the data

    @property
    def data(self) -> "ImageDataModule | None":
        data = getattr(self.trainer, "datamodule", None)
        return data if hasattr(data, "feeds") else None

    @property
    def feed(self) -> Feed | None:
        """What serves the training batches, unless they come from the user's own loader."""
        feed = self.data.feeds.get("fit") if self.data else None
        return feed if isinstance(feed, Feed) else None

    @property
    def stored_taps(self) -> list[Tap]:
        """The features to cache: those of every depth, so that another head finds its own among them."""
        return self.structure.taps if self.structure.taps[-len(self.fc.taps) :] == self.fc.taps else self.fc.taps

    def name_classes(self, names: list[str]) -> None:
        """A model that was given only a count takes the data's names."""
        if self.classes == [str(at) for at in range(len(names))] and set(names) != set(self.classes):
            self.architecture.classes = self.hparams["classes"] = list(names)

    def unpacked(self, batch: Any) -> tuple[Tensor | CachedFeatures, Tensor, Mixed | None]:
        if not isinstance(batch, tuple | list) or len(batch) < 2:
            raise InputError(f"A batch must be (images, labels), but the loader gave a {type(batch).__name__}.")
        labels = batch[1].to(self.task.label_dtype)
        if labels.is_floating_point() and labels.numel() == len(labels) * len(self.classes):
            labels = labels.reshape(len(labels), -1)
        return batch[0], labels, batch[2] if isinstance(batch[-1], Mixed) else None

    # ---- Lightning's hooks

    def setup(self, stage: str) -> None:
        distributed.use_process_group(self.trainer.world_size > 1)
        if stage != "fit":
            return
        self.first_epoch, self.architecture.temperature, self.architecture.thresholds = 0, 1.0, None
        checks.check_fit(self, self.data, self.trainer)
        flags = [each.requires_grad for each in self.feature_extractor.parameters()]
        if flags != self._flags:
            raise InputError(
                "The backbone's requires_grad was changed by hand, which training would undo. Use `freeze=`."
            )
        if self.settings.distill.teacher:
            self.objective.learn_from(self.settings.distill, self)
        ddp.before_wrapping(self)

    def configure_callbacks(self) -> list[pl.Callback]:
        if self.trainer.state.fn != "fit":
            return []
        schedule = RateSchedule(self.settings.rates.warmup, cosine=self.settings.scheduler == "cosine")
        self._average = WeightAverage(self, self.settings.ema) if self.settings.ema else None
        average = [self._average] if self._average else []
        shared = [ddp.RanksInStep(self)] if isinstance(self.trainer.strategy, DDPStrategy) else []
        first = [Acceleration(self), Rescheduling(self), Overview(self), HeadStart(self), FreezeGuard(self)]
        return [*first, schedule, *average, *shared, Vitals(self)]

    def configure_optimizers(self) -> Any:
        optimizer = optimizers.make_optimizer(self)
        scheduler = optimizers.make_scheduler(self, optimizer)
        return {"optimizer": optimizer} | ({"lr_scheduler": scheduler} if scheduler else {})

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        remove_warmup(scheduler.optimizer)
        super().lr_scheduler_step(scheduler, metric)

    def losses(self, batch: Any) -> dict[str, Tensor]:
        images, labels, mixed = self.unpacked(batch)
        logits = self(images)
        losses: dict[str, Tensor] = self.objective(logits, labels, mixed)
        if self.objective.teacher and isinstance(images, Tensor):
            losses["distill"] = self.objective.teacher.loss(logits, images, self)
        return losses

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        count = distributed.world_size()
        jobs = self.feed.jobs if self.feed else None
        share, images = jobs.portion(batch_idx) if jobs else (1 / count, len(batch[1]) * count)
        if self.fc.standardize:
            self.fc.standardize.portion = (share, images) if count > 1 else None
        losses = self.losses(batch)
        if share * count != 1:  # DDP takes the ranks' plain mean, and the last batch does not divide evenly
            losses = {name: loss * (share * count) for name, loss in losses.items()}
        total = self.objective.total(losses)
        terms = {f"train_loss_{name}": loss for name, loss in losses.items() if len(losses) > 1}
        self.latest_losses = {"train_loss": total, **terms}, images
        self.head_origin = "trained"
        if self.data is None:
            self.architecture.image_size = batch[0].shape[-2], batch[0].shape[-1]
        return total

    def on_fit_end(self) -> None:
        if self.feed and self.plan.trains_backbone:
            self.feed.forget_features()

    def on_validation_start(self) -> None:
        self._tally = Tally(self)

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self._score(batch)

    def on_validation_epoch_end(self) -> None:
        self._report("val", self.trainer.val_dataloaders)

    def on_test_start(self) -> None:
        if tensor_digest(self.fc.parameters()) == self._untrained_head:
            raise InputError("This model's head has never been trained. Fit it first, or give test() a ckpt_path.")
        self.on_validation_start()

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self._score(batch)

    def on_test_epoch_end(self) -> None:
        self._report("test", self.trainer.test_dataloaders)

    def predict_step(self, batch: Any, batch_idx: int) -> Tensor:
        """The probabilities of the classes, or a regression's values."""
        return self.answers(self(batch if isinstance(batch, Tensor) else batch[0]))

    def _score(self, batch: Any) -> None:
        images, labels, _ = self.unpacked(batch)
        logits = self(images)
        self._tally.add(logits, labels, self.objective(logits, labels)["labels"])

    def _report(self, split: str, loader: Any) -> None:
        self._tally.gather(ddp.unpadded_count(loader))
        if scores := self._tally.scores():
            self.scores[split] = scores
            for name, value in {"loss": self._tally.loss, **dict(list(scores.items())[1:])}.items():
                self.log(f"{split}_{name}", value, prog_bar=name == self.task.main_metric, sync_dist=True)

    # ---- checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[checkpoint_files.KEY] = self.architecture.to_plain()
        checkpoint |= {"saw_validation": self.saw_validation, "split_digest": self.split_digest}
        if self._average:
            self._average.put_into(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stored = Architecture.from_plain(checkpoint.get(checkpoint_files.KEY), "The checkpoint")
        self.name_classes(stored.classes)
        if (stored.classes, stored.task) != (self.classes, self.task.name):
            raise InputError("The checkpoint has other classes than this model. To start from it, use model.init_from.")
        if not (self._trainer and self.trainer.state.fn == "fit" and self.feed):  # a fit has chosen its size already
            self.architecture.image_size, self.architecture.pixel_range = stored.image_size, stored.pixel_range
            self.architecture.thresholds, self.architecture.temperature = stored.thresholds, stored.temperature
        self.head_origin, self.saw_validation = "trained", checkpoint["saw_validation"]
        self.split_digest = checkpoint["split_digest"]
        if self._trainer and self.trainer.state.fn == "fit":
            last = max(0, (self.trainer.max_epochs or 0) - 1) if self.trainer.max_epochs != -1 else math.inf
            self.first_epoch = int(min(epochs_finished(checkpoint), last))
        if self.settings.lost:
            checkpoint["state_dict"] = {
                k: v for k, v in checkpoint["state_dict"].items() if not k.startswith("objective.")
            }

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: Any, map_location: Any = None, *, trust_code: bool = False, **arguments: Any
    ) -> Self:
        """Lightning's method, with no network and no pickle. `trust_code` allows the class paths that it names."""
        checkpoint, architecture = checkpoint_files.read_checkpoint(checkpoint_path)
        given = checkpoint["hyper_parameters"]
        if not trust_code:
            architecture.require_trust(checkpoint_path)
            given = checkpoint_files.without_untrusted_code(given)
        if hasattr(checkpoint_path, "seek"):
            checkpoint_path.seek(0)
        with assembly.restoring(architecture):
            return super().load_from_checkpoint(
                checkpoint_path, map_location, **given | arguments | {"weights_only": True}
            )
