"""Building a run's Trainer, and running it without Lightning's advice and with honest exits."""

import copy
import logging
import os
import re
import signal
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import Checkpoint, ProgressBar
from pytorch_lightning.cli import LightningArgumentParser
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins import CheckpointIO, MixedPrecision, Precision
from pytorch_lightning.plugins.environments import ClusterEnvironment, LightningEnvironment
from pytorch_lightning.utilities.exceptions import MisconfigurationException, SIGTERMException

from finetune.config.run import RunConfig
from finetune.config.serialize import PARSER_MODE, find_values, holds_object
from finetune.errors import InputError, TrainingError, first_line
from finetune.model.cpu_arithmetic import detect_instructions
from finetune.model.engine import default_engine
from finetune.runs.checkpointing import AtomicCheckpointIO
from finetune.training import lightning_compat
from finetune.training.checks import check_strategy
from finetune.training.devices import is_out_of_memory
from finetune.utils import distributed, extras, launcher, nvidia
from finetune.utils.console import log_levels, note
from finetune.utils.system import reuse_freed_memory

_LOGGER_EXTRAS = {"TensorBoardLogger": "tensorboard", "MLFlowLogger": "mlflow"}
_NO_OUTPUT = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
# Advice that does not apply to how a run uses Lightning.
_IGNORED_WARNINGS = (
    ".*does not have many workers",
    ".*is smaller than the logging interval",
    ".*Consider setting `persistent_workers=True`",
    ".*Total length of `list` across ranks is zero",
    ".*Checkpoint directory .* exists and is not empty",
    ".*You're resuming from a checkpoint that ended before the epoch ended",
    "(?s).*(JsonargparseDeprecationWarning|Changing class_path from)",
    ".*Be aware that when using `ckpt_path`, callbacks used to create",
    r".*isinstance\(treespec, LeafSpec\)",
)
_LOG_LEVELS = {
    "pytorch_lightning": logging.WARNING,
    "lightning_fabric": logging.WARNING,
    "lightning.pytorch": logging.WARNING,  # once this package is imported, it logs for both
    "lightning.fabric": logging.WARNING,
    "pytorch_lightning.profilers": logging.INFO,  # a profiler's report was asked for
}
# Wrong settings that Lightning reports with a general exception.
_WRONG_SETTINGS = ("Early stopping conditioned on metric", "`val_check_interval`", "is not in bounds, numpy accepts")


class Hardware(NamedTuple):
    """What a fit runs on."""

    device: torch.device  # this process's
    devices: int  # on each node
    nodes: int


def find_hardware(settings: dict[str, Any]) -> Hardware:
    """Ask Lightning what the `trainer` settings select. A launcher such as torchrun overrules their counts."""
    strategy = str(settings["strategy"])
    if strategy.startswith(("ddp_spawn", "ddp_fork", "ddp_notebook")):
        raise InputError(f"trainer.strategy: {strategy} is not supported. Use auto or ddp.")
    asked = instantiate_arguments({name: settings[name] for name in ("accelerator", "devices")})
    trainer = new_trainer(asked | _NO_OUTPUT)
    launch = launcher.launch()
    if launch is None:
        return Hardware(trainer.strategy.root_device, trainer.num_devices, settings["num_nodes"])

    settings["num_nodes"] = launch.nodes
    if trainer.num_devices != launch.devices:
        if str(settings["devices"]) not in ("1", "auto", "-1"):
            note(f"trainer.devices: using the {launch.devices} that the launcher started on each node.")
        settings["devices"] = launch.devices
        trainer = new_trainer(asked | _NO_OUTPUT | {"devices": launch.devices})
    return Hardware(trainer.strategy.root_device, trainer.num_devices, launch.nodes)


def choose_device_defaults(device: torch.device, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a CUDA card gets, of the Trainer's arguments that were left alone."""
    if device.type != "cuda":
        return {}
    chosen: dict[str, Any] = {}
    if arguments["precision"] is None and not has_instance(arguments["plugins"], Precision):
        chosen["precision"] = default_engine(device).name
    if arguments["benchmark"] is None and not arguments["deterministic"]:
        chosen["benchmark"] = True
    return chosen


def build_fit_trainer(config: RunConfig, device: torch.device, own_logger: Logger) -> pl.Trainer:
    """Build the Trainer of a fit. The defaults that are chosen for the device are added to the config."""
    settings = config.trainer
    # Either way of asking for fp32 holds for both training and the frozen pass.
    if str(settings["precision"]) in ("32", "32-true") and config.model.engine == "auto":
        config.model.engine = "fp32"
    if settings["barebones"]:
        raise InputError("trainer.barebones turns off the logging and the checkpoints that a run needs. Leave it out.")
    arguments = instantiate_arguments(settings)
    chosen = choose_device_defaults(device, arguments)
    if config.model.engine == "fp32":
        chosen.pop("precision", None)
    settings.update(chosen)
    arguments.update(chosen)

    # The run shows its own progress and writes its own checkpoints. Lightning's stay on only for a user's callbacks.
    callbacks = arguments["callbacks"]
    arguments["enable_progress_bar"] = has_instance(callbacks, ProgressBar)
    wants_checkpoints = arguments["enable_checkpointing"] is not False
    arguments["enable_checkpointing"] = wants_checkpoints and has_instance(callbacks, Checkpoint)
    arguments["logger"].append(own_logger)
    if not has_instance(arguments["plugins"], CheckpointIO):
        arguments["plugins"].append(AtomicCheckpointIO())

    trainer = new_trainer(arguments)
    for tuner in lightning_compat.find_tuners(trainer):
        raise InputError(
            f"trainer.callbacks: {type(tuner).__name__} would change a setting after the run has recorded it.\n"
            "Use Lightning's Tuner from Python, and put what it finds into the config."
        )
    lightning_compat.disable_signal_handling(trainer)
    return trainer


def train_in_bf16_if_fast(trainer: pl.Trainer, config: RunConfig) -> None:
    """Switch to bf16 mixed precision on a CPU that has the instructions, unless the config has chosen a precision."""
    is_left_alone = config.trainer["precision"] is None and type(trainer.precision_plugin) is Precision
    if not is_left_alone or trainer.strategy.root_device.type != "cpu":
        return
    if all(distributed.all_gather(detect_instructions().bf16)):
        trainer.strategy.precision_plugin = MixedPrecision("bf16-mixed", "cpu")
        reuse_freed_memory()
        note("trainer.precision: bf16-mixed, as this CPU has bf16. Set it to 32 for fp32.")


def instantiate_arguments(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Build each `class_path` among the Trainer's arguments. Callbacks, loggers and plugins each become a list."""
    arguments = dict(settings)
    specs = {name: value for name, value in settings.items() if find_values(value, "class_path")}
    specs = {name: value for name, value in specs.items() if not holds_object(value)}
    if specs:
        parser = LightningArgumentParser(exit_on_error=False, parser_mode=PARSER_MODE)
        parser.add_lightning_class_args(pl.Trainer, "trainer")
        try:
            built = parser.instantiate(parser.parse_object({"trainer": copy.deepcopy(specs)})).trainer
        except Exception as error:  # a logger's library has errors of its own
            _require_logger_extras(specs.get("logger"))
            raise InputError(f"trainer: {first_line(error)}.") from error
        arguments.update({name: built[name] for name in specs})
    for name in arguments.keys() & {"callbacks", "logger", "plugins"}:
        arguments[name] = _to_list(arguments[name])
    return arguments


def new_trainer(arguments: Mapping[str, Any]) -> pl.Trainer:
    """Call `Trainer`, and turn what it refuses into a short message."""
    plugins = list(arguments.get("plugins") or [])
    launch = launcher.launch()
    if launch and not launcher.is_supervised():
        if "SLURM_NTASKS" in os.environ:  # Lightning insists on this one too, and `srun -n 4` leaves it out
            os.environ.setdefault("SLURM_NTASKS_PER_NODE", str(launch.devices))
    elif not has_instance(plugins, ClusterEnvironment):
        # Inside a SLURM job, Lightning would take every process for the job's own first task.
        plugins.append(LightningEnvironment())

    accelerator = _usable_accelerator(arguments.get("accelerator", "auto"))
    try:
        trainer = pl.Trainer(**{**arguments, "accelerator": accelerator, "plugins": plugins})
    except (MisconfigurationException, ValueError, TypeError) as error:
        if accelerator in ("gpu", "cuda", "mps", "tpu") and re.search("gpu|accelerator", str(error), re.IGNORECASE):
            raise InputError(
                f"trainer.accelerator: {accelerator} was asked for, but torch finds no such device here.\n"
                "Use auto or cpu, or check the driver and that torch is a build for it."
            ) from error
        raise InputError(f"trainer: {first_line(error)}.") from error
    check_strategy(trainer)
    return trainer


def has_instance(objects: list[Any], cls: type) -> bool:
    return any(isinstance(item, cls) for item in objects)


def _require_logger_extras(logger_specs: Any) -> None:
    for class_path in find_values(logger_specs, "class_path"):
        name = class_path.rpartition(".")[2]
        if name in _LOGGER_EXTRAS:
            extras.require(_LOGGER_EXTRAS[name], name)


def _to_list(value: Any) -> list[Any]:
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _usable_accelerator(accelerator: Any) -> Any:
    """Lightning would take a card that the driver lists, and fail when CUDA does not start on it."""
    if accelerator == "cpu":
        nvidia.start_cuda()  # if that fails, torch must know not to touch the card
    if accelerator == "auto" and nvidia.falls_back_to_cpu():
        return "cpu"
    if accelerator in ("gpu", "cuda"):
        problem = nvidia.why_cuda_is_unusable()
        if problem:
            raise InputError(f"trainer.accelerator: {accelerator} was asked for, but cannot be used.\n{problem}")
    return accelerator


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide Lightning's tips, and those of its warnings that do not apply."""
    with warnings.catch_warnings(), log_levels(_LOG_LEVELS):
        for message in _IGNORED_WARNINGS:
            warnings.filterwarnings("ignore", message)
        yield


@contextmanager
def translating_errors() -> Iterator[None]:
    """Give Lightning's ways of ending their proper exit status, and its complaints a short message.

    Lightning exits with 0 after SIGTERM. After Ctrl-C it exits with 1, and ignores any further one.
    """
    on_interrupt = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SIGTERMException:
        raise SystemExit(128 + signal.SIGTERM) from None
    except SystemExit as error:
        if not isinstance(error.__context__, KeyboardInterrupt):
            raise
        signal.signal(signal.SIGINT, on_interrupt)
        raise KeyboardInterrupt from None
    except (MisconfigurationException, RuntimeError, ValueError, MemoryError) as error:
        if is_out_of_memory(error):
            raise TrainingError(
                "Out of memory. Lower data.batch_size (or set it to auto), data.image_size or data.num_workers, or "
                "freeze more with model.freeze.\ntrainer.accumulate_grad_batches makes up for a smaller batch."
            ) from error
        is_wrong_setting = any(message in str(error) for message in _WRONG_SETTINGS)
        if is_wrong_setting or isinstance(error, MisconfigurationException):
            raise InputError(f"Lightning refuses a setting: {' '.join(str(error).split())}") from error
        raise
