"""From the arguments of `finetune fit` to the process, or the processes, that call `runs.fit.fit`."""

import json
import os
import signal
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from finetune import run_folder
from finetune.config.run import RunConfig
from finetune.errors import InputError, TrainingError
from finetune.run_folder import Run
from finetune.runs import folder, kfold
from finetune.runs.arguments import Arguments
from finetune.runs.checkpointing import StopRequests
from finetune.runs.fit import fit
from finetune.runs.parser import FinetuneCLI
from finetune.runs.resume import parse_resumed_config
from finetune.runs.trainer import Hardware, find_hardware, quiet_lightning, translating_errors
from finetune.utils import launcher
from finetune.utils.console import note, silence
from finetune.utils.signals import Stopped, handling_stops
from finetune.utils.system import threads_within_quota


def launch_fit(args: Sequence[str], overrides: Mapping[str, Any] | None = None, started: float | None = None) -> Run:
    """Parse the arguments and run the fit, in this process or in one new process for each device.

    `overrides` are values from Python, which win over `args`. `started` is a `time.perf_counter()` reading.
    """
    if started is None:
        started = time.perf_counter()
    place = launcher.launch()
    if place and place.rank:
        silence()
    stops = StopRequests()
    try:
        with threads_within_quota(), quiet_lightning(), translating_errors():
            arguments = _read_arguments(args, overrides)
            config, changed = _parse(arguments)
            kfold.check_folds(config)
            if config.folds and place:
                raise InputError("folds runs in one process. Once this run has finished, add it to `--resume`.")
            run = _find_finished_run(config, changed)
            if run is None:
                hardware = find_hardware(config.trainer)
                if hardware.devices * hardware.nodes > 1 and not place:
                    run = _start_ranks(config, _read_arguments(args, overrides), hardware)
                else:
                    with handling_stops(stops.handle, stops.forget):
                        run = fit(config, hardware.device, changed, stops, started)
            return kfold.cross_validate_run(run, config, launch_fit) if config.folds else run
    except (Stopped, Exception) as error:
        # A signal may also end a loader worker or another rank, and that is no failure of its own.
        if not stops.received or (isinstance(error, TrainingError) and not place):
            raise
        if stops.received == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise SystemExit(128 + stops.received) from None


def _read_arguments(args: Sequence[str], overrides: Mapping[str, Any] | None) -> Arguments:
    """`finetune fit DATA` is short for `--data.train DATA`, and several are a list."""
    arguments = Arguments.read(args, overrides)
    if arguments.positional:
        sources = arguments.positional
        source = sources[0] if len(sources) == 1 else json.dumps(sources, ensure_ascii=False)
        arguments.positional = []
        if "data.train" in arguments.flag_names:
            raise InputError(f"The data is given twice: as {source!r}, and as --data.train. Keep one.")
        arguments.flags.append(("--data.train", source))
    resume = arguments.overrides.pop("resume", None)
    if resume:
        arguments.flags.append(("--resume", os.fspath(resume)))
    return arguments


def _parse(arguments: Arguments) -> tuple[RunConfig, list[str]]:
    """Return the config, and for a resumed run the keys in which it differs from the stored one."""
    resume = arguments.look_up("resume")
    if isinstance(resume, str):
        return parse_resumed_config(Path(resume).expanduser(), arguments)
    config = FinetuneCLI("fit", arguments).run_config
    if config.resume:
        raise InputError("resume cannot stand in a config. Give it as `finetune fit --resume RUN`.")
    return config, []


def _find_finished_run(config: RunConfig, changed: Sequence[str]) -> Run | None:
    """Return the run to resume if it has finished, and no setting asks for more."""
    if not config.resume:
        return None
    path = Path(config.resume).expanduser()
    summary = run_folder.read_summary(path)
    if summary.get("status") != "finished":
        return None
    if not changed:
        if not config.folds:
            note(f"{path} has finished already. To train on, add --trainer.max_epochs.")
        return Run(path, summary)
    if not (path / run_folder.LAST).is_file():
        raise InputError(f"{path} has finished, and has no checkpoint to resume from. Use it as model.init_from.")
    return None


def _start_ranks(config: RunConfig, arguments: Arguments, hardware: Hardware) -> Run:
    """Run the same command once for each device, and wait for them."""
    for section, objects in arguments.objects.items():
        key = f"{section}.{next(iter(objects))}"
        raise InputError(f"{key} is a Python object, which other processes cannot get. Start yours with torchrun.")
    given = config.resume or config.out
    out = Path(given).expanduser() if given else folder.make_new(config.data.train)
    arguments.overrides.pop("folds", None)  # this process fits the folds afterwards
    launcher.supervise(["fit", *arguments.to_args(), "--folds=null", f"--out={out}"], hardware.devices, hardware.nodes)
    return Run(out, run_folder.read_summary(out))
