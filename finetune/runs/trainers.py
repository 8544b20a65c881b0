"""A run's Trainer: the user's options, with ours added and the hardware's defaults filled in."""

from collections.abc import Mapping
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ProgressBar
from pytorch_lightning.plugins import CheckpointIO, Precision

from finetune.errors import InputError
from finetune.model.engine import default_engine
from finetune.runs import lightning_loops
from finetune.runs.parsing import FinetuneCLI
from finetune.runs.recording import AtomicCheckpointIO, Curves
from finetune.utils import launcher
from finetune.utils.console import note

_QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def hardware(cli: FinetuneCLI) -> tuple[torch.device, int, int]:
    """The kind of device, how many there are on each node, and how many nodes. A launcher has the last word."""
    given = cli.section("trainer")
    if str(given["strategy"]).startswith(("ddp_spawn", "ddp_fork", "ddp_notebook")):
        raise InputError(f"trainer.strategy: {given['strategy']} is not supported. Use auto or ddp.")
    found, asked = launcher.launch(), {name: given[name] for name in ("accelerator", "devices")}
    probe = cli.new_trainer(asked | _QUIET)
    if found and probe.num_devices != found.devices:
        if str(given["devices"]) not in ("1", "auto", "-1"):
            note(f"trainer.devices: using the {found.devices} that the launcher started on each node.")
        cli.settings["trainer"]["devices"] = found.devices
        probe = cli.new_trainer(asked | _QUIET | {"devices": found.devices})
    return probe.strategy.root_device, probe.num_devices, found.nodes if found else given["num_nodes"]


def defaults_for(device: torch.device, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """What a CUDA card gets, of the options that were left alone."""
    if device.type != "cuda":
        return {}
    chosen: dict[str, Any] = {}
    if arguments["precision"] is None and not any(isinstance(each, Precision) for each in arguments["plugins"]):
        chosen["precision"] = default_engine(device).name
    if arguments["benchmark"] is None and not arguments["deterministic"]:
        chosen["benchmark"] = True
    return chosen


def fit_trainer(cli: FinetuneCLI, device: torch.device, nodes: int, curves: Curves) -> tuple[pl.Trainer, bool]:
    """The Trainer, and whether our own progress bars are wanted. What was chosen goes into `cli.settings`."""
    arguments = cli.trainer_arguments()
    chosen = defaults_for(device, arguments) | {"devices": cli.settings["trainer"]["devices"], "num_nodes": nodes}
    cli.settings["trainer"] |= chosen
    callbacks, loggers, plugins = (arguments[name] for name in ("callbacks", "logger", "plugins"))
    own_bar = any(isinstance(each, ProgressBar) for each in callbacks)
    bars = arguments["enable_progress_bar"] is not False and not own_bar
    plugins += [] if any(isinstance(each, CheckpointIO) for each in plugins) else [AtomicCheckpointIO()]
    has_own_checkpoints = any(isinstance(each, pl.callbacks.Checkpoint) for each in callbacks)
    arguments |= chosen | {"logger": [*loggers, curves], "enable_progress_bar": own_bar}
    arguments["enable_checkpointing"] = has_own_checkpoints and arguments["enable_checkpointing"] is not False
    trainer = cli.new_trainer(arguments)
    lightning_loops.leave_signals_to_us(trainer)
    return trainer, bars
