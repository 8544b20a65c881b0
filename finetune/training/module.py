"""The LightningModule: the forward pass, the loss, the metrics and the optimizer.

Everything else that happens during a fit is a callback, and `configure_callbacks` lists them in their order.
A hook that is marked `@essential` also runs if a subclass overrides it without calling `super()`.
"""

from dataclasses import replace
from typing import Any, Self

import pytorch_lightning as pl
from torch import Tensor, nn

from finetune import run_folder
from finetune.cache.keys import tensor_digest
from finetune.config.model import ModelConfig
from finetune.config.options import takes_options_of
from finetune.config.serialize import OBJECT_KEY, find_values, to_plain
from finetune.errors import InputError
from finetune.inference.checkpoint import ARCHITECTURE_KEY, read_checkpoint
from finetune.inference.saved_model import SavedModel, architecture_being_restored, rebuild_module
from finetune.model.freeze_plan import FreezePlan
from finetune.model.lora import Adapters, lora_targets
from finetune.model.names import check_prefixes
from finetune.model.network import Architecture, Network
from finetune.model.structure import Structure
from finetune.training import checks, evaluation, lightning_compat, optim, warm_start
from finetune.training.arguments import (
    RecordsArguments,
    choose_stored_arguments,
    keep_trusted_arguments,
    take_constructor_arguments,
    update_subclass_arguments,
)
from finetune.training.callbacks.acceleration import Acceleration
from finetune.training.callbacks.ddp import DDPSync
from finetune.training.callbacks.ema import EMA
from finetune.training.callbacks.freeze import FreezeSchedule
from finetune.training.callbacks.linear_probe import LinearProbe
from finetune.training.callbacks.lr_schedule import LearningRateSchedule, remove_warmup
from finetune.training.callbacks.model_summary import BlockSummary
from finetune.training.callbacks.monitor import TrainingMonitor
from finetune.training.callbacks.override_checks import OverrideChecks
from finetune.training.callbacks.prepare_data import PrepareData
from finetune.training.callbacks.recenter import RecenterFeatures
from finetune.training.callbacks.reschedule import Reschedule
from finetune.training.datamodule import ImageDataModule, batch_share, find_datamodule
from finetune.training.fit_plan import AttachedModel
from finetune.training.fit_setup import set_up_fit
from finetune.training.history import TrainingHistory
from finetune.training.loaders import count_unpadded
from finetune.training.losses import MAIN_TERM, TeacherOutputs, WeightedLoss
from finetune.training.subclassing import BATCH_HOOKS, describe_override, essential, keep_essential_hooks
from finetune.utils import distributed
from finetune.utils.console import warn
from finetune.utils.units import parse_bytes

# If a subclass overrides one of these, the linear probe would not be the model that it trains.
_TRAINING_METHODS = ("forward", "features", "training_step", "compute_losses")
# If it overrides one of these, it must be given images, and never cached features.
_METHODS_WITH_IMAGES = (*_TRAINING_METHODS, "validation_step", "test_step", "predict_step", *BATCH_HOOKS)
# If it overrides one of these, its predictions cannot be made without its code.
_PREDICTING_METHODS = ("__init__", "forward", "features", "probabilities")


class TransferLearningModel(RecordsArguments, Network, lightning_compat.LightningModule):
    """A pretrained `feature_extractor`, which is frozen unless an option says otherwise, and a new head `fc`.

    It can be subclassed like any LightningModule. Added parameters are trained, added arguments are saved, and an
    overridden `forward` or step is given uint8 images.
    """

    objective: WeightedLoss  # the loss; like `fc`, it exists once the classes are known
    learning_rate: float | None = None  # if set, as `Tuner.lr_find` does, it replaces the optimizer's own

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        keep_essential_hooks(cls, TransferLearningModel)

    @takes_options_of(ModelConfig)
    def __init__(self, *args: Any, **options: Any) -> None:
        """Take the options of the config's `model` section, which `finetune.config.model.ModelConfig` declares."""
        settings = ModelConfig(*args, **options)
        settings.validate()
        backbone_as_given = settings.backbone
        restored = architecture_being_restored()  # a checkpoint's, if `rebuild_module` is calling us
        if settings.backbone == "auto":  # `finetune.fit` has replaced it by now, but a plain LightningCLI has not
            settings.backbone = None
            if not restored:
                warn("model.backbone: auto compares backbones only in `finetune fit`, so the default is used.")
        earlier = None  # the model behind `init_from`
        if settings.init_from and not restored:
            earlier = SavedModel(settings.init_from, "model.init_from")
        task = warm_start.resolve_task(settings.task, settings.classes, restored)
        classes = warm_start.resolve_classes(settings.classes, task, restored)

        # The backbone, and what is trainable in it.
        backbone, info = warm_start.obtain_backbone(settings, earlier, restored)
        structure = Structure(backbone, info, settings.head.pooling)
        targets = lora_targets(backbone, settings.lora, info.name)
        freeze_plan = FreezePlan(backbone, structure, settings.freeze, settings.train_bn, targets)
        check_prefixes(settings.rates.multipliers, backbone, "model.rates.multipliers", info.name)

        # The head's shape.
        if restored:
            warm_start.check_restored(restored, settings.head, classes, task)
            architecture = replace(restored)
        else:
            inherited = earlier.architecture if earlier else None
            head = warm_start.resolve_head(
                settings.head,
                freeze_plan.trains_backbone,
                earlier=inherited.head if inherited else None,
                allows_probe=not self._find_override(_TRAINING_METHODS),
                custom_forward=self.has_custom_forward,
            )
            architecture = warm_start.new_architecture(structure, head, classes, task, inherited)
        super().__init__(backbone, architecture)

        # From here on, the settings say what each `auto` became.
        settings.head = architecture.head
        if settings.rates.backbone == "auto" and not restored:  # it depends on the weights, so a checkpoint has it
            settings.rates = replace(settings.rates, backbone=optim.automatic_backbone_multiple(backbone))
        if not info.is_own_code:
            settings.backbone = info.name

        self.settings = settings
        self.freeze_plan = freeze_plan
        self.adapters = Adapters(backbone, targets, settings.lora) if targets else None
        self.metrics = evaluation.build_user_metrics(settings.metrics)
        self.history = TrainingHistory("trained" if restored else "new")
        self.scores: dict[str, evaluation.Scores] = {}  # of the latest "val" and "test" epoch
        self._inherited_layers = earlier.added_state if earlier else {}  # a subclass has yet to create its own
        if classes:
            self._build_loss_and_inherit_head(earlier)
        freeze_plan.apply(self, epoch=0)
        self._record_arguments(backbone_as_given)
        if self._find_override(_METHODS_WITH_IMAGES):
            backbone.register_forward_pre_hook(_NormalizeUint8(self.normalize))

    def find_structure(self) -> Structure:
        """Return the structure that was traced when this model was built."""
        return self.freeze_plan.structure

    # ---- Forward pass and loss. `forward` itself is `Network.forward`.

    def compute_losses(self, batch: Any) -> dict[str, Tensor]:
        """Run the model on a batch, and return each term of the loss without its weight."""
        inputs, labels, mixed = evaluation.unpack_batch(self, batch)
        logits = self(inputs)
        losses: dict[str, Tensor] = self.objective(logits, labels, mixed)
        teacher = self.objective.teacher
        if teacher and isinstance(batch[-1], TeacherOutputs):
            losses["distill"] = teacher.divergence(logits, batch[-1].outputs, self)
        elif teacher and isinstance(inputs, Tensor):
            losses["distill"] = teacher.loss(logits, inputs, self)
        return losses

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        world_size = distributed.world_size()
        share, image_count = batch_share(self.trainer, batch, batch_idx)
        if self.fc.standardize:
            self.fc.standardize.batch_share = (share, image_count) if world_size > 1 else None
        losses = self.compute_losses(batch)
        # DDP takes the plain mean of the ranks' gradients, but the last batch does not divide evenly among them.
        if share * world_size != 1:
            losses = {name: loss * (share * world_size) for name, loss in losses.items()}
        self._note_training_batch(batch)
        return self.objective.total(losses)

    @essential
    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._note_training_batch(batch)  # for a subclass that has a training_step of its own

    def predict_step(self, batch: Any, batch_idx: int) -> Tensor:
        """Return the probabilities of the classes, or a regression's values."""
        inputs = batch if isinstance(batch, Tensor) else batch[0]
        return self.probabilities(self(inputs))

    # ---- Metrics

    @essential
    def on_validation_start(self) -> None:
        data = find_datamodule(self.trainer)
        if self.trainer.state.fn == "validate" and data and data.val_fraction:
            self.history.check_held_out(data.prepare("validate").split_digest())
        self._accumulator = evaluation.MetricAccumulator(self, self.metrics)

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self._accumulate(batch)

    @essential
    def on_validation_epoch_end(self) -> None:
        self._log_scores("val", self.trainer.val_dataloaders)

    @essential
    def on_test_start(self) -> None:
        if not self.classes or tensor_digest(self.fc.parameters()) == self.history.initial_head_digest:
            raise InputError("This model's head has never been trained. Fit it first, or give test() a ckpt_path.")
        self._accumulator = evaluation.MetricAccumulator(self, self.metrics)

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self._accumulate(batch)

    @essential
    def on_test_epoch_end(self) -> None:
        self._log_scores("test", self.trainer.test_dataloaders)

    def _accumulate(self, batch: Any) -> None:
        inputs, labels, _ = evaluation.unpack_batch(self, batch)
        logits = self(inputs)
        loss = self.objective(logits, labels)[MAIN_TERM]
        self._accumulator.add(logits, labels, loss)

    def _log_scores(self, split: str, loader: Any) -> None:
        self._accumulator.gather(count_unpadded(loader))
        scores = self._accumulator.compute()
        if not scores:
            return
        self.scores[split] = scores
        self.log(f"{split}_loss", self._accumulator.loss, sync_dist=True)
        for name, value in scores.items():
            if name != "images":
                self.log(f"{split}_{name}", value, prog_bar=name == self.task.main_metric, sync_dist=True)

    # ---- Optimizer

    @property
    def lr(self) -> float | None:
        """The other name under which Lightning looks for `learning_rate`."""
        return self.learning_rate

    @lr.setter
    def lr(self, value: float | None) -> None:
        self.learning_rate = value

    def configure_optimizers(self) -> Any:
        groups = optim.parameter_groups(self, self.freeze_plan, self.settings.rates)
        optimizer = optim.make_optimizer(self.settings.optimizer, groups, self.trainer, self.learning_rate)
        scheduler = optim.make_scheduler(self.settings, optimizer, self.trainer, self.task.main_metric)
        if scheduler is None:
            return {"optimizer": optimizer}
        return {"optimizer": optimizer, "lr_scheduler": scheduler}

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        remove_warmup(scheduler.optimizer)
        super().lr_scheduler_step(scheduler, metric)
        if lightning_compat.is_lr_finder_schedule(scheduler):  # it gives every group the same learning rate
            optim.set_learning_rate(scheduler.optimizer, None)

    # ---- Setting up a fit

    @property
    def uses_probe(self) -> bool:
        """Whether the head starts as a linear probe in the current fit."""
        data = getattr(lightning_compat.attached_trainer(self), "datamodule", None)
        return bool(self.settings.head.solve) and not self.find_probe_obstacle(data)

    def find_probe_obstacle(self, data: Any) -> str | None:
        """Name the user's code, in this model or in `data`, that a linear probe would bypass."""
        override = self._find_override(_TRAINING_METHODS)
        if not override and self.classes and self.settings.head.solve and not self.fc.is_linear:
            return "the replaced fc.layers"
        if isinstance(data, ImageDataModule):  # its probe is fitted on cached features, which pass through no hook
            return override or data.find_batch_hook(self)
        return override

    @essential
    def setup(self, stage: str) -> None:
        checks.check_attributes(self)
        distributed.use_process_group(self.trainer.world_size > 1)
        if self._inherited_layers:
            warm_start.inherit_added_layers(self, self._inherited_layers)
            self._inherited_layers = {}
        data = getattr(self.trainer, "datamodule", None)
        if isinstance(data, ImageDataModule):
            data.attach(self._describe_for_datamodule())
        if stage == "fit":
            if not self.classes or isinstance(data, ImageDataModule):
                self._adopt_classes(getattr(data, "classes", None) or getattr(data, "num_classes", None))
            set_up_fit(self.trainer, self, self.settings, self.freeze_plan, self.objective, self.history)
            checks.note_bypassed_probe(self.settings, self.find_probe_obstacle(data))
        if self.classes:
            evaluation.check_user_metrics(self, self.metrics)
        if find_values(self.settings.metrics, OBJECT_KEY):
            warn("The checkpoint could not restore all of model.metrics. Pass them to load_from_checkpoint again.")

    def configure_callbacks(self) -> list[pl.Callback]:
        if self.trainer.state.fn != "fit":
            return []
        checks.check_callbacks(self.trainer, self)
        # A Trainer keeps the callbacks of its last fit, which may have been another model's.
        attached = lightning_compat.list_callbacks(self.trainer)
        attached[:] = [callback for callback in attached if not _is_ours(callback)]

        plan = self.freeze_plan
        settings = self.settings
        callbacks: list[pl.Callback] = [
            # Set up the device's fast paths, and torch.compile.
            Acceleration(self, plan, compile_blocks=settings.compile),
            # On resuming, apply learning rates that differ from the checkpoint's.
            Reschedule(self._describe_schedule),
            # Print what is frozen and what is cached, before any long work.
            BlockSummary(self, plan, self.uses_probe),
            # Choose the engine, decode the images, fill the cache, and split. The probe needs all that.
            PrepareData(self.history, self.uses_probe, settings.engine, lambda: self.objective),
            # Fit the head in closed form.
            LinearProbe(self, plan, self.history, self.uses_probe, self.list_inherited_images),
            # Unfreeze what is due in each epoch.
            FreezeSchedule(self, plan),
            # Set the learning rates for each step.
            LearningRateSchedule(settings.rates.warmup, cosine=settings.scheduler == "cosine"),
        ]
        if settings.ema:
            callbacks.append(EMA(self, plan, settings.ema))
        callbacks.append(RecenterFeatures(self, plan))
        if lightning_compat.is_ddp(self.trainer):
            callbacks.append(DDPSync(self, plan))
        callbacks.append(OverrideChecks(self, settings, lambda: self.objective))
        callbacks.append(TrainingMonitor(self, plan, lambda: self.objective))
        return callbacks

    @essential
    def on_fit_end(self) -> None:
        self.history.head_origin = "trained"
        self._note_split()

    def list_inherited_images(self, with_validation: bool = True) -> set[str]:
        """Return the digests of the images that the run behind `init_from` was trained on."""
        if not self.settings.init_from:
            return set()
        earlier = run_folder.run_behind(self.settings.init_from)
        return run_folder.trained_on(earlier, with_validation and run_folder.was_refitted_on_validation(earlier))

    def _describe_for_datamodule(self) -> AttachedModel:
        cache_limit = parse_bytes(self.settings.cache_limit, "model.cache_limit")
        return AttachedModel(
            network=self,
            freeze_plan=self.freeze_plan,
            cache_limit=cache_limit if self.settings.cache else None,
            override=self._find_override(_METHODS_WITH_IMAGES),
            teacher_needs_images=self.settings.distill.needs_batch_images,
        )

    def _adopt_classes(self, classes: Any) -> None:
        """Take the classes of the data or of a checkpoint, if this model was given none or only their count."""
        architecture = self.architecture
        if not self.classes:
            if not classes:
                raise InputError("classes: give the class names or their count, or a DataModule that has `classes`.")
            architecture.task = warm_start.resolve_task(self.settings.task, classes, None)
            architecture.classes = warm_start.resolve_classes(classes, architecture.task, None)
            self.build_head()
            init_from = self.settings.init_from
            self._build_loss_and_inherit_head(SavedModel(init_from, "model.init_from") if init_from else None)
            self.fc.to(self.normalize.mean)
        elif _are_placeholders(self.classes, classes):
            architecture.classes = list(classes)
        self.hparams.update(classes=self.classes, task=architecture.task)

    def _build_loss_and_inherit_head(self, earlier: SavedModel | None) -> None:
        """Build the loss for a new head, and give the head what fits of an `earlier` run's."""
        self.objective = WeightedLoss(self.settings, self.fc)
        self.history.initial_head_digest = tensor_digest(self.fc.parameters())
        if earlier and warm_start.inherit_head(self.fc, self.classes, earlier):
            self.history.head_origin = "inherited"
            self.architecture.target_offsets = warm_start.inherit_target_offsets(self.classes, earlier.architecture)

    def _note_training_batch(self, batch: Any) -> None:
        """With the user's own loader, only the batches tell at which size the model is trained."""
        self.history.head_origin = "trained"
        images = batch[0] if isinstance(batch, tuple | list) else None
        if isinstance(images, Tensor) and images.ndim == 4 and find_datamodule(self.trainer) is None:
            self.architecture.image_size = (images.shape[-2], images.shape[-1])

    def _note_split(self) -> None:
        data = find_datamodule(self.trainer)
        prepared = data.prepared("fit") if data else None
        self.history.split_digest = prepared.split_digest() if prepared else None

    def _find_override(self, names: tuple[str, ...]) -> str | None:
        return describe_override(type(self), TransferLearningModel, names)

    # ---- Checkpoints

    def _record_arguments(self, backbone_as_given: Any) -> None:
        """Save the hyperparameters, and what is needed to build a subclass again."""
        arguments = take_constructor_arguments(self)
        if isinstance(backbone_as_given, str) and arguments.get("backbone") == backbone_as_given:
            arguments["backbone"] = self.settings.backbone  # the full name, which means the same anywhere
        self.architecture.subclass = None
        if self._find_override(_PREDICTING_METHODS):
            self.architecture.subclass = {"class_path": to_plain(type(self)), "init_args": arguments}
        lightning_compat.set_hyperparameters(self, arguments | self._resolved_options())

    def _resolved_options(self) -> dict[str, Any]:
        options: dict[str, Any] = to_plain(self.settings)
        options["classes"] = self.classes or None
        options["task"] = self.architecture.task if self.classes else self.settings.task
        return options

    def _describe_schedule(self) -> dict[str, Any]:
        return self._resolved_options() | {"learning_rate": to_plain(self.learning_rate)}

    @essential
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        trainer = self.trainer
        if trainer.state.fn == "fit" and not trainer.state.finished:
            self._note_split()
        # A subclass's own `save_hyperparameters()` puts in values that `torch.load(weights_only=True)` would refuse.
        checkpoint["hyper_parameters"] = to_plain(self.hparams) | self._resolved_options()
        update_subclass_arguments(type(self), self.architecture, self.hparams)
        checkpoint[ARCHITECTURE_KEY] = self.architecture.to_plain()
        checkpoint["learning_rate"] = to_plain(self.learning_rate)
        self.history.save_into(checkpoint)
        ema = lightning_compat.find_callback(trainer, EMA)
        if ema:  # Lightning leaves callbacks out of a weights-only checkpoint
            ema.save_into(checkpoint)

    @essential
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stored = Architecture.from_plain(checkpoint.get(ARCHITECTURE_KEY), "The checkpoint")
        if not self.classes:
            self.settings.task = stored.task
        self._adopt_classes(stored.classes)
        if stored.classes != self.classes or stored.task != self.task.name:
            raise InputError("The checkpoint has other classes than this model. To start from it, use model.init_from.")
        self.architecture.target_offsets = stored.target_offsets
        trainer = lightning_compat.attached_trainer(self)
        has_chosen_preprocessing = trainer and trainer.state.fn == "fit" and find_datamodule(trainer)
        if not has_chosen_preprocessing:
            for name in ("image_size", "pixel_range", "thresholds", "temperature"):
                setattr(self.architecture, name, getattr(stored, name))
        if self.settings.rates.backbone == "auto":
            multiple = checkpoint["hyper_parameters"]["rates"]["backbone"]
            self.settings.rates = replace(self.settings.rates, backbone=multiple)
        self.history.load_from(checkpoint)
        if self.settings.unrestored:
            state = checkpoint["state_dict"]
            checkpoint["state_dict"] = {name: state[name] for name in state if not name.startswith("objective.")}

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: Any,
        map_location: Any = None,
        *,
        trust_code: bool = False,
        strict: bool | None = None,
        **arguments: Any,
    ) -> Self:
        """Build the model and load its weights, as Lightning does, but with no download and no pickle.

        `trust_code` allows importing the class paths that the checkpoint names. `arguments` replace stored ones.
        """
        for name in ("weights_only", "hparams_file"):  # Lightning's, which the checkpoint's own content overrules
            arguments.pop(name, None)
        if map_location is None:
            map_location = lightning_compat.default_map_location()
        checkpoint, architecture = read_checkpoint(checkpoint_path, map_location)
        if architecture.subclass and cls is TransferLearningModel:
            warn(f"The checkpoint is of a {architecture.subclass['class_path']}, whose own code this model lacks.")
        stored = choose_stored_arguments(cls, architecture, checkpoint["hyper_parameters"])
        if not trust_code:
            stored = keep_trusted_arguments(stored, architecture, arguments, checkpoint_path)

        model: Self = rebuild_module(cls, architecture, stored, arguments)
        if checkpoint.get("learning_rate") and "optimizer" not in arguments and model.learning_rate is None:
            model.learning_rate = checkpoint["learning_rate"]
        model.on_load_checkpoint(checkpoint)
        model.load_state_dict(checkpoint["state_dict"], strict=model.strict_loading if strict is None else strict)
        device = next(iter(checkpoint["state_dict"].values())).device
        return model.to(device)


def _are_placeholders(own: list[str], names: Any) -> bool:
    """Tell whether `own` are only the numbers that stand in for a count of classes, and `names` are their names."""
    numbers = [str(index) for index in range(len(names))]
    return own == numbers and set(names) != set(own)


def _is_ours(callback: pl.Callback) -> bool:
    return type(callback).__module__.startswith("finetune.training.callbacks.")


class _NormalizeUint8:
    """A forward pre-hook for the backbone, so that a subclass can call it directly on the images that it is given."""

    def __init__(self, normalize: nn.Module) -> None:
        self.normalize = normalize

    def __call__(self, _backbone: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if args and isinstance(args[0], Tensor) and not args[0].is_floating_point():
            return (self.normalize(args[0]), *args[1:])
        return None
