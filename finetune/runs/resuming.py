"""Going on with a run: its stored settings, what may change, and what is refused by name."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from finetune import run_folder
from finetune.config.serialize import OBJECT_KEY, find_values, to_yaml
from finetune.errors import InputError, join_names
from finetune.runs import config, folder, lightning_loops
from finetune.runs.parsing import FinetuneCLI
from finetune.training.checkpoint_files import read_checkpoint
from finetune.training.feed import Feed
from finetune.training.rescheduling import epochs_begun, epochs_finished
from finetune.utils import distributed
from finetune.utils.console import note

_MAY_CHANGE = (
    *("trainer", "report", "model.optimizer.init_args", "model.scheduler"),
    *("model.scheduler_interval", "model.rates", "model.freeze.stages", "model.compile"),
    # Where the images are may change. That they are the same ones is checked once they have been read.
    *("data.train", "data.val", "data.test", "data.table", "data.nested", "data.image_scale"),
    *("data.num_workers", "data.batch_size", "data.epoch_batches"),
)
_ADVICE = "To change that, start a new run. Once this one has finished, it can be that run's model.init_from."


def parse_fit(args: Sequence[str], overrides: Mapping[str, Any]) -> tuple[FinetuneCLI, list[str]]:
    """The settings of a fit, and for `--resume` which of them differ from the run's own."""
    flags = [part for arg in args for part in (arg.split("=", 1) if arg.startswith("--resume=") else [arg])]
    if "--resume" not in flags[:-1]:
        cli = FinetuneCLI("fit", args, overrides)
        if cli.settings["resume"]:
            raise InputError("resume cannot stand in a config. Give it as `finetune fit --resume RUN`.")
        return cli, []
    run = Path(flags[flags.index("--resume") + 1]).expanduser()
    stored = folder.read_config(run)
    if "format_version" not in stored or "out" in stored:
        raise InputError(f"--resume: {run} holds no run. Give the folder that `finetune fit` wrote.")
    for section in ("data", "model", "trainer"):
        for name in [name for name, value in stored[section].items() if find_values(value, OBJECT_KEY)]:
            if name not in overrides.get(section, {}):
                raise InputError(f"{section}.{name} was a Python object. Pass it again to finetune.fit(resume=...).")
            del stored[section][name]
    cli = FinetuneCLI("fit", [f"--config={to_yaml(stored)}", *args], overrides)
    if cli.settings["out"] and Path(cli.settings["out"]).expanduser().resolve() != run.resolve():
        raise InputError(f"out: a resumed run stays in {run}. To go on in another folder, use --ckpt_path.")
    if cli.settings["ckpt_path"] != stored["ckpt_path"]:
        raise InputError("ckpt_path: a resumed run goes on from its own last.ckpt. Leave it out.")
    config.reuse_choices(cli.settings["model"], stored["model"])
    asks_anew = any(flag.startswith("--data.batch_size") for flag in flags)  # as after running out of memory
    config.reuse_choices(
        cli.settings["data"], {k: v for k, v in stored["data"].items() if k != "batch_size" or not asks_anew}
    )
    objects = tuple(f"{section}.{name}" for section, names in cli.objects.items() for name in names)
    given, before = config.flattened(config.portable(cli.settings, {})), config.flattened(stored)
    anew = [key for key, value in given.items() if value == "auto" != before.get(key)]
    return cli, [key for key in (*config.differing_keys(given, before), *anew) if not key.startswith(objects)]


def asked_of_trainer(settings: Mapping[str, Any], trainer: pl.Trainer) -> dict[str, Any]:
    """What decides when training ends."""
    return {"callbacks": settings["trainer"]["callbacks"], "ends": [trainer.max_epochs, trainer.max_steps]}


class Origin:
    """The checkpoint that a fit goes on from."""

    def __init__(self, path: Path, settings: Mapping[str, Any], changed: Sequence[str]) -> None:
        self.path, self.changed = path, changed
        checkpoint, self.architecture = read_checkpoint(path)
        if "optimizer_states" not in checkpoint or checkpoint["saw_validation"]:
            raise InputError(f"ckpt_path: {path} is a finished model. Go on from last.ckpt, or use model.init_from.")
        self.arguments, self.run = checkpoint["hyper_parameters"], checkpoint.get("run", {})
        self._asked_of_trainer, self._has_new_callbacks = checkpoint.get("trainer_settings"), False
        self.split_digest, self.steps = checkpoint["split_digest"], checkpoint["global_step"]
        self.epochs, self.batches = epochs_finished(checkpoint), lightning_loops.batches_done(checkpoint)
        self._restarts_epoch = bool(self.batches and settings["restart_epoch"])
        self.batches *= not self._restarts_epoch

        given, stored = (config.flattened(each, "model") for each in (settings["model"], self.arguments))
        lost = tuple(f"model.{name}" for name, value in self.arguments.items() if find_values(value, OBJECT_KEY))
        differing = [key for key in (*changed, *config.differing_keys(given, stored)) if not key.startswith(lost)]
        if refused := [
            key
            for key in dict.fromkeys(differing)
            if not f"{key}.".startswith(tuple(f"{each}." for each in _MAY_CHANGE))
        ]:
            raise InputError(
                f"The run was trained with another {join_names(refused)}, which cannot change midway.\n{_ADVICE}"
            )
        past, own_past = (
            [stage for stage in each["freeze"]["stages"] if stage["epoch"] < epochs_begun(checkpoint)]
            for each in (self.arguments, settings["model"])
        )
        if past != own_past:
            raise InputError(
                f"model.freeze.stages: only those from epoch {epochs_begun(checkpoint)} on can still change.\n{_ADVICE}"
            )

    def announce(self, settings: Mapping[str, Any], trainer: pl.Trainer) -> None:
        """Also keeps Lightning from preparing an epoch that will never come."""
        asked = asked_of_trainer(settings, trainer)
        before = self._asked_of_trainer or asked
        self._has_new_callbacks = asked["callbacks"] != before["callbacks"]
        ended = self.epochs == trainer.max_epochs or 0 <= trainer.max_steps <= self.steps
        if self.batches or not (ended or (self.run.get("stopped_early") and asked == before)):
            note(f"Going on from epoch {self.epochs}{f', batch {self.batches:,}' if self.batches else ''}.")
            return
        if idle := [key for key in self.changed if key.startswith(("model.", "data.batch_size", "data.epoch_batches"))]:
            raise InputError(
                f"{join_names(idle)} would have no effect, as the epochs are done. Raise trainer.max_epochs too."
            )
        trainer.limit_train_batches = 0
        note("The epochs are done. Finishing the run.")

    def check_data(self, feed: Feed) -> None:
        architecture = self.architecture
        if self.split_digest and (feed.size, feed.pixel_range) != (architecture.image_size, architecture.pixel_range):
            raise InputError(f"data.image_size or data.pixel_range is not what the run was trained with.\n{_ADVICE}")
        if self.split_digest in (None, feed.split_digest):
            return
        now = {row[0]: row[1:] for row in folder.image_rows(feed)}
        listed = run_folder.listed_images(self.path.parent.parent, "train", "val")
        then = {row["path"]: (row["label"], row["split"], row["digest"]) for row in listed}
        both = [path for path in then if path in now]
        changes = {
            "Gone": [path for path in then if path not in now],
            "New": [path for path in now if path not in then] if then else [],
            "Changed": [path for path in both if then[path][2] != now[path][2]],
            "With another label": [path for path in both if then[path][0] != now[path][0]],
        }
        lines = [f"{title}: {join_names(paths, 3)}." for title, paths in changes.items() if paths]
        found = "\n".join(lines) or "data.val, data.table.group or the order of the images differs."
        raise InputError(f"The data is not what the run was trained on.\n{found}\nPut it back. {_ADVICE}")

    def check_epoch(self, feed: Feed, trainer: pl.Trainer) -> None:
        """The rest of an epoch is only the rest if its batches are cut as they were."""
        assert feed.jobs
        shape = [len(feed.jobs), feed.jobs.batch_size * distributed.world_size(), trainer.accumulate_grad_batches]
        if self.batches and self.run.get("epoch_shape") not in (None, shape):
            raise InputError(
                f"The run stopped within an epoch of {self.run['epoch_shape'][1]} images a step, so "
                "data.batch_size times trainer.devices, and trainer.accumulate_grad_batches, cannot change now.\n"
                "To take that epoch again from its first batch, add --restart_epoch true."
            )

    def adapt(self, checkpoint: dict[str, Any], own: Sequence[pl.Callback]) -> None:
        """Lightning's callbacks restore some of their arguments, such as a patience, over what was asked for."""
        if self._restarts_epoch:
            lightning_loops.rewind_epoch(checkpoint)
        if self._has_new_callbacks:
            ours = {each.state_key for each in own if type(each).__module__.startswith("finetune.")}
            checkpoint["callbacks"] = {key: state for key, state in checkpoint["callbacks"].items() if key in ours}
            note("trainer.callbacks have changed, so they start afresh.")
