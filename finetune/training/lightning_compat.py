"""Every private name of Lightning that we use, and every patch that we apply to it.

`tests/training/test_lightning_compat.py` checks each against the installed version. Start there before raising
Lightning's upper bound.
"""

import copy
import inspect
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module, metadata
from typing import TYPE_CHECKING, Any, TypeVar

import pytorch_lightning as pl
import torch
from lightning_fabric.utilities.apply_func import move_data_to_device
from torch.optim.swa_utils import AveragedModel

Found = TypeVar("Found")
Checkpoint = dict[str, Any]

# ---- One class for both of Lightning's packages
#
# `pytorch_lightning` and `lightning.pytorch` are two copies of the same code, and each Trainer accepts only its own
# LightningModule. Where both are installed, our classes therefore inherit from both.


def _import_other_package() -> Any:
    """Import `lightning.pytorch` if it is the same release series as `pytorch_lightning`."""
    try:
        version = metadata.version("lightning")
    except metadata.PackageNotFoundError:
        return None
    if version.split(".")[:2] != pl.__version__.split(".")[:2]:
        return None
    return import_module("lightning.pytorch")


_OTHER_PACKAGE = _import_other_package()


def package_of(trainer: Any) -> Any:
    """Return the package, `pytorch_lightning` or `lightning.pytorch`, that a Trainer comes from."""
    if _OTHER_PACKAGE is not None and isinstance(trainer, _OTHER_PACKAGE.Trainer):
        return _OTHER_PACKAGE
    return pl


class _MethodOfTheTrainersPackage:
    """A base method that is looked up in the package of the attached Trainer.

    A Trainer compares a hook's code with its own base class's to see if the hook is overridden. The two packages
    differ in their docstrings, so each must be shown its own copy.
    """

    def __init__(self, class_name: str, method_name: str) -> None:
        self.class_name = class_name
        self.method_name = method_name

    def __get__(self, instance: Any, owner: type) -> Any:
        attributes = getattr(instance, "__dict__", {})
        package = package_of(attributes.get("_trainer") or attributes.get("trainer"))
        method = getattr(getattr(package, self.class_name), self.method_name)
        return method.__get__(instance, owner)


def _base_for_both_packages(class_name: str) -> Any:
    own_base = getattr(pl, class_name)
    if _OTHER_PACKAGE is None:
        return own_base
    other_base = getattr(_OTHER_PACKAGE, class_name)
    namespace: dict[str, Any] = {"__module__": __name__, "__doc__": own_base.__doc__}
    for name, method in inspect.getmembers(own_base, inspect.isfunction):
        other_method = getattr(other_base, name, method)
        if method.__code__ != other_method.__code__ and name != "__init__":
            namespace[name] = _MethodOfTheTrainersPackage(class_name, name)
    return type(class_name, (own_base, other_base), namespace)


if TYPE_CHECKING:
    LightningModule = pl.LightningModule
    LightningDataModule = pl.LightningDataModule
else:
    LightningModule = _base_for_both_packages("LightningModule")
    LightningDataModule = _base_for_both_packages("LightningDataModule")


def is_datamodule_class(cls: Any) -> bool:
    """Tell whether this is a subclass of either package's LightningDataModule."""
    bases = tuple(package.LightningDataModule for package in (pl, _OTHER_PACKAGE) if package)
    return isinstance(cls, type) and issubclass(cls, bases)


def adapt_datamodule(datamodule: Any) -> pl.LightningDataModule:
    """Let a DataModule that is written for `lightning.pytorch` serve a Trainer of `pytorch_lightning`."""
    if not isinstance(datamodule, pl.LightningDataModule):
        cls = type(datamodule)
        datamodule.__class__ = type(cls.__name__, (cls, LightningDataModule), {"__module__": cls.__module__})
    return datamodule


def defines_hook(datamodule: Any, name: str) -> bool:
    """Tell whether a DataModule of either package has its own `val_dataloader`, or another such hook."""
    owner = next(base for base in type(datamodule).__mro__ if name in vars(base))
    return owner.__module__ not in (__name__, "pytorch_lightning.core.hooks", "lightning.pytorch.core.hooks")


# ---- Messages that do not apply


def _check_matmul_precision(check: Callable[[torch.device], None], device: torch.device) -> None:
    """Lightning reads torch's older TF32 flag to print a tip, and torch raises if a program has set the newer one."""
    with suppress(RuntimeError):
        check(device)


for _package in filter(None, (pl, _OTHER_PACKAGE)):
    _cuda = _package.accelerators.cuda
    _cuda._check_cuda_matmul_precision = partial(_check_matmul_precision, _cuda._check_cuda_matmul_precision)


def allow_eval_mode(trainer: pl.Trainer) -> None:
    """Lightning warns of modules that are in eval mode when training starts, which is what frozen ones should be."""
    trainer.fit_loop._warn_if_modules_in_eval_mode = lambda: None  # type: ignore[method-assign]


# ---- The module


def attached_trainer(module: pl.LightningModule) -> pl.Trainer | None:
    """`module.trainer` raises if there is none."""
    return module._trainer


def set_hyperparameters(module: pl.LightningModule, values: dict[str, Any]) -> None:
    """Do what `save_hyperparameters` does, which would look for each option among its caller's local variables."""
    module._set_hparams(values)
    module._hparams_initial = copy.copy(module.hparams)  # type: ignore[assignment]
    module._log_hyperparams = True


def disable_hyperparameter_logging(module: pl.LightningModule) -> None:
    module._log_hyperparams = False


def default_map_location() -> Any:
    """Tensors return to the device that they were saved from if there is a GPU, and else to the CPU."""
    return None if torch.accelerator.is_available() else "cpu"


# ---- Callbacks


def list_callbacks(trainer: pl.Trainer) -> list[pl.Callback]:
    """Return the Trainer's own list, so changes to it take effect. The attribute is public, but is not declared."""
    return trainer.callbacks  # type: ignore[attr-defined]


def prepend_callbacks(trainer: pl.Trainer, callbacks: list[pl.Callback]) -> None:
    """Have these callbacks called before the user's and the module's."""
    list_callbacks(trainer)[:0] = callbacks


def find_callback(trainer: pl.Trainer | None, callback_class: type[Found]) -> Found | None:
    for callback in list_callbacks(trainer) if trainer else []:
        if isinstance(callback, callback_class):
            return callback
    return None


def find_tuners(trainer: pl.Trainer) -> list[pl.Callback]:
    """Return the callbacks through which `Tuner.lr_find` and `Tuner.scale_batch_size` work."""
    callbacks = package_of(trainer).callbacks
    tuner_classes = (callbacks.LearningRateFinder, callbacks.BatchSizeFinder)
    return [callback for callback in list_callbacks(trainer) if isinstance(callback, tuner_classes)]


def run_tuners_last(trainer: pl.Trainer) -> None:
    """A tuner's search runs without any other callback, so ours must have prepared the model before it starts."""
    callbacks = list_callbacks(trainer)
    for tuner in find_tuners(trainer):
        callbacks.remove(tuner)
        callbacks.append(tuner)


def try_weight_averaging(callback: Any, module: torch.nn.Module) -> torch.nn.Module:
    """Return a copy of the module after a `WeightAveraging` callback has averaged it with itself."""
    averaged = AveragedModel(module, use_buffers=callback._use_buffers, **callback._kwargs)
    for _ in range(2):  # the first update only copies
        averaged.update_parameters(module)
    return averaged.module


def list_pruned_modules(callback: Any) -> list[torch.nn.Module]:
    """List the modules that a `ModelPruning` callback was given. An empty list stands for all."""
    return [module for module, _name in callback._parameters_to_prune or ()]


def is_lr_finder_schedule(scheduler: Any) -> bool:
    return type(scheduler).__module__.endswith(".tuner.lr_finder")


class LateCallback(pl.callbacks.Checkpoint):
    """Lightning calls a `Checkpoint` after all other callbacks, when the epoch's metrics have been logged."""


# ---- Where training is


def epoch_of_next_batch(trainer: pl.Trainer) -> int:
    """`trainer.current_epoch` is one behind when a resumed run asks for its first loader."""
    progress: Any = trainer.fit_loop.epoch_progress
    return int(progress.current.processed)


def first_epoch(trainer: pl.Trainer) -> int:
    """Return the epoch at which a fit starts, in `on_fit_start`, when the loops have not been restored yet."""
    checkpoint = trainer._checkpoint_connector._loaded_checkpoint
    epoch = epochs_finished(checkpoint) if "loops" in checkpoint else epoch_of_next_batch(trainer)
    if trainer.max_epochs is None or trainer.max_epochs == -1:
        return epoch
    return max(0, min(epoch, trainer.max_epochs - 1))


def batch_number(trainer: pl.Trainer) -> int:
    """Count the batches of this epoch that have been begun."""
    return trainer.fit_loop.epoch_loop.batch_progress.current.ready


def batches_to_skip(trainer: pl.Trainer) -> int:
    """Count the batches that were done before a checkpoint was written within the epoch that is being resumed."""
    loop: Any = trainer.fit_loop
    epochs = loop.epoch_progress.total
    if not loop.is_resuming or epochs.started <= epochs.processed:
        return 0
    return loop.epoch_loop.batch_progress.current.processed


def is_restarting(trainer: pl.Trainer) -> bool:
    return trainer.fit_loop.restarting


def is_accumulating_gradients(trainer: pl.Trainer) -> bool:
    return trainer.fit_loop.epoch_loop._should_accumulate()


# ---- Where a checkpoint was written


def _loop_state(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    state: dict[str, Any] = checkpoint["loops"]["fit_loop"][name]
    return state


def epochs_finished(checkpoint: Checkpoint) -> int:
    return int(_loop_state(checkpoint, "epoch_progress")["total"]["processed"])


def epochs_begun(checkpoint: Checkpoint) -> int:
    return int(_loop_state(checkpoint, "epoch_progress")["total"]["started"])


def epochs_stepped(checkpoint: Checkpoint) -> int:
    """Count an epoch scheduler's steps. It steps after an epoch's last batch, before the validation."""
    if _loop_state(checkpoint, "epoch_loop.batch_progress")["is_last_batch"]:
        return epochs_begun(checkpoint)
    return epochs_finished(checkpoint)


def batches_done(checkpoint: Checkpoint) -> int:
    """Count the finished batches of the epoch that was under way, if one was."""
    if epochs_begun(checkpoint) <= epochs_finished(checkpoint):
        return 0
    return int(_loop_state(checkpoint, "epoch_loop.batch_progress")["current"]["processed"])


def tidy_progress(checkpoint: Checkpoint, validating: bool) -> None:
    """Make a checkpoint's counters say plainly what comes next: an epoch, a batch, or a validation from its start."""
    epochs = _loop_state(checkpoint, "epoch_progress")
    batches = _loop_state(checkpoint, "epoch_loop.batch_progress")
    zeros = dict.fromkeys(batches["current"], 0)
    epochs["current"] = dict(epochs["total"])
    if epochs["total"]["started"] == epochs["total"]["completed"]:
        checkpoint["epoch"] = max(0, checkpoint["epoch"] - 1)  # the one that has ended, as in Lightning's own files
        batches["current"] = dict(zeros)
        batches["is_last_batch"] = False

    validation = {"total": dict(zeros), "current": dict(zeros), "is_last_batch": False}
    if validating:
        validation["total"] = zeros | {"ready": 1, "started": 1}
    checkpoint["loops"]["fit_loop"]["epoch_loop.val_loop.batch_progress"] = validation


def rewind_epoch(checkpoint: Checkpoint) -> None:
    """Go back to the first batch of the epoch that was under way. The weights and the count of steps stay."""
    totals = _loop_state(checkpoint, "epoch_progress")["total"]
    totals.update(dict.fromkeys(totals, totals["completed"]))
    tidy_progress(checkpoint, validating=False)


# ---- Data loaders


def reload_dataloaders_every_epoch(trainer: pl.Trainer) -> None:
    trainer.reload_dataloaders_every_n_epochs = 1  # type: ignore[attr-defined]


@contextmanager
def delaying_teardown(datamodule: pl.LightningDataModule) -> Iterator[None]:
    """Hold back a DataModule's `teardown("fit")` until the block ends, so that its loaders outlast `trainer.fit`."""
    datamodule.teardown = _skip_teardown  # type: ignore[method-assign]
    try:
        yield
    finally:
        del datamodule.teardown
    datamodule.teardown("fit")


def _skip_teardown(stage: str) -> None:
    """Do nothing. It is no lambda, since a DataModule may be pickled for its loader's workers."""


def request_train_dataloader(trainer: pl.Trainer) -> Any:
    """Return the training loader, whether it was given to `fit` or comes from a DataModule."""
    return trainer.fit_loop._data_source.dataloader()


def transfer_batches(trainer: pl.Trainer, loader: Iterable[Any], validating: bool) -> Generator[Any, None, None]:
    """Yield a loader's batches as a step would get them: on the device, and through the batch transfer hooks."""
    stages = package_of(trainer).trainer.states.RunningStage
    stage_before = trainer.state.stage
    trainer.state.stage = stages.VALIDATING if validating else stages.TRAINING
    try:
        for batch in loader:
            batch = trainer.precision_plugin.convert_input(batch)
            batch = trainer.lightning_module._on_before_batch_transfer(batch)
            yield trainer.strategy.batch_to_device(batch)
    finally:
        trainer.state.stage = stage_before


def move_to_device(batch: Any, device: torch.device) -> Any:
    return move_data_to_device(batch, device)


def count_training_steps(trainer: pl.Trainer) -> int:
    steps = int(trainer.estimated_stepping_batches)
    trainer.fit_loop._combined_loader = None  # counting made the first epoch's loader, and a resume needs another
    return steps


def stop_loader_workers(trainer: pl.Trainer) -> None:
    """After an exception in validation, Lightning leaves the training loader's workers running."""
    trainer.fit_loop.teardown()


# ---- DDP


def is_ddp(trainer: pl.Trainer) -> bool:
    return isinstance(trainer.strategy, package_of(trainer).strategies.DDPStrategy)


def replace_sync_batchnorm(trainer: pl.Trainer, replacement: Any) -> None:
    """If `sync_batchnorm` was asked for, have `replacement` convert the layers."""
    strategy: Any = trainer.strategy
    if isinstance(getattr(strategy, "_layer_sync", None), package_of(trainer).plugins.TorchSyncBatchNorm):
        strategy._layer_sync = replacement


def find_unused_parameters(trainer: pl.Trainer) -> None:
    trainer.strategy._ddp_kwargs["find_unused_parameters"] = True  # type: ignore[attr-defined]


def wrap_in_ddp_again(trainer: pl.Trainer) -> None:
    strategy: Any = trainer.strategy
    strategy.model._remove_autograd_hooks()
    strategy.model = trainer.lightning_module
    strategy.configure_ddp()


# ---- Stopping and resuming a run exactly


def disable_signal_handling(trainer: pl.Trainer) -> None:
    """Lightning's handler saves nothing and can hang the ranks, and its check makes a GPU wait at every step."""
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]


def call_between_steps(trainer: pl.Trainer, after_step: Callable[[], None], after_epoch: Callable[[], None]) -> None:
    """Call these at the moments when a checkpoint would be whole.

    Lightning's own hooks come before its counters, plateau schedulers and logs have moved on.
    """
    fit_loop = trainer.fit_loop
    epoch_loop = fit_loop.epoch_loop
    end_step = epoch_loop.on_advance_end
    end_epoch = fit_loop.on_advance_end

    def end_step_and_call(data_fetcher: Any) -> None:
        end_step(data_fetcher)
        if not (epoch_loop._is_training_done or trainer.should_stop or epoch_loop._should_accumulate()):
            after_step()

    def end_epoch_and_call() -> None:
        fit_loop._restarting = False  # or an epoch that was resumed would not step a plateau scheduler
        end_epoch()
        after_epoch()

    epoch_loop.on_advance_end = end_step_and_call  # type: ignore[method-assign]
    fit_loop.on_advance_end = end_epoch_and_call  # type: ignore[method-assign]


# A run's Trainer must exist before the ranks can agree on a folder or a backbone, so these two are set later.


def set_max_epochs(trainer: pl.Trainer, max_epochs: int) -> None:
    trainer.fit_loop.max_epochs = max_epochs


def set_default_root_dir(trainer: pl.Trainer, folder: str) -> None:
    trainer._default_root_dir = folder  # type: ignore[attr-defined]
