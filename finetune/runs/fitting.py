"""A fit, from parsed settings to a finished run folder."""

import json
import os
import shlex
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from finetune import run_folder
from finetune.config.serialize import to_yaml
from finetune.data.dataset import ImageDataset
from finetune.errors import InputError, TrainingError
from finetune.runs import config, folder, resuming, trainers
from finetune.runs.lightning_noise import honest_exits, quiet_lightning
from finetune.runs.parsing import FinetuneCLI
from finetune.runs.recording import Curves
from finetune.runs.stopping import StopRequests
from finetune.runs.training_run import TrainingRun
from finetune.training.datamodule import ImageDataModule
from finetune.utils import distributed, launcher
from finetune.utils.console import note, silence
from finetune.utils.signals import Stopped, handling_stops
from finetune.utils.system import threads_within_quota


def fit_run(
    args: Sequence[str], overrides: Mapping[str, Any] | None = None, started: float | None = None
) -> folder.Run:
    """`started` is a `time.perf_counter()` reading from which the run's time and its budget count."""
    started, overrides = time.perf_counter() if started is None else started, dict(overrides or {})
    if resume := overrides.pop("resume", None):
        args = [*args, f"--resume={os.fspath(resume)}"]
    if (place := launcher.launch()) and place.rank:
        silence()
    stops = StopRequests()
    try:
        with threads_within_quota(), quiet_lightning(), honest_exits(), ExitStack() as stack:
            cli, changed = resuming.parse_fit(args, overrides)
            if (done := _already_finished(cli, changed)) is not None:
                return done
            device, devices, nodes = trainers.hardware(cli)
            if devices * nodes > 1 and not place:
                return _on_several_devices(cli, args, overrides, devices, nodes)
            stack.enter_context(handling_stops(stops.handle, stops.forget))
            curves = Curves()
            trainer, bars = trainers.fit_trainer(cli, device, nodes, curves)
            if trainer.world_size > 1:
                trainer.strategy.setup_environment()
                stack.enter_context(launcher.together())
            data = _listed(cli)
            curves.folder = out = distributed.on_rank_zero(lambda: stack.enter_context(_opened(cli, data)))
            stack.push(lambda _kind, error, _trace: _say_how_to_go_on(out, error))
            return TrainingRun(cli, changed, data, trainer, bars, curves, stops, started).run()
    except (Stopped, Exception) as error:
        # A signal may also end a loader worker or another rank, and that is no failure of its own.
        if not stops.received or (isinstance(error, TrainingError) and not place):
            raise
        if stops.received == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise SystemExit(128 + stops.received) from None


def _listed(cli: FinetuneCLI) -> ImageDataModule:
    data = ImageDataModule(**cli.section("data"))
    data.sources.caches_indexes = cli.section("model")["cache"] not in (False, "off")
    data.classes  # noqa: B018 (whatever is going to be refused is refused now)
    for split in filter(data.has, ("val", "test")):
        ImageDataset.from_listings({split: data.sources.listing(split)}, data.classes, data.sources.task)
    return data


def _opened(cli: FinetuneCLI, data: ImageDataModule) -> Any:
    if cli.settings["resume"]:
        return folder.reopened(Path(cli.settings["resume"]).expanduser())
    settings = to_yaml(config.portable(cli.settings, cli.objects))
    out = cli.settings["out"] or folder.new_name(data.train)
    return folder.claimed(Path(out).expanduser(), settings)


def _already_finished(cli: FinetuneCLI, changed: Sequence[str]) -> folder.Run | None:
    run = Path(cli.settings["resume"]).expanduser() if cli.settings["resume"] else None
    if run is None or (summary := run_folder.read_summary(run)).get("status") != "finished":
        return None
    if not changed:
        note(f"{run} has finished already. To train on, add --trainer.max_epochs.")
        return folder.Run(run, summary)
    if not (run / run_folder.LAST).is_file():
        raise InputError(f"{run} has finished, and has no checkpoint to go on from. Use it as model.init_from.")
    return None


def _on_several_devices(
    cli: FinetuneCLI, args: Sequence[str], overrides: Mapping[str, Any], devices: int, nodes: int
) -> folder.Run:
    if cli.objects:
        named = next(f"{section}.{name}" for section, given in cli.objects.items() for name in given)
        raise InputError(f"{named} is a Python object, which other processes cannot get. Start yours with torchrun.")
    extra = [f"--config={json.dumps(config.separate_objects(overrides)[0])}"] if overrides else []
    given = cli.settings["resume"] or cli.settings["out"]
    out = Path(given or folder.new_name(cli.settings["data"]["train"])).expanduser()
    launcher.supervise(["fit", *args, *extra, f"--out={out}"], devices, nodes)
    return folder.Run(out, run_folder.read_summary(out))


def _say_how_to_go_on(out: Path, error: BaseException | None) -> None:
    if isinstance(error, Stopped):
        note(f"Stopped. To go on: {shlex.join(['finetune', 'fit', '--resume', str(out)])}")
