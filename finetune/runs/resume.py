"""Resuming a run: its stored config, what may change, and what is refused by name."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from finetune import run_folder
from finetune.config.options import walk_options
from finetune.config.run import PATH_KEYS, SECTIONS, RunConfig, check_version, flatten, may_change_on_resume
from finetune.config.serialize import OBJECT_KEY, holds_object, to_plain
from finetune.errors import InputError, join_names
from finetune.inference.checkpoint import read_checkpoint
from finetune.inference.saved_model import restoring
from finetune.model.network import require_trust, untrusted_class_paths
from finetune.runs.arguments import CLASS_SECTIONS, Arguments
from finetune.runs.artifacts import list_image_rows
from finetune.runs.build import build_model
from finetune.runs.parser import FinetuneCLI
from finetune.training import lightning_compat
from finetune.training.datamodule import ImageDataModule, find_datamodule
from finetune.training.module import TransferLearningModel
from finetune.training.warm_start import names_same_backbone
from finetune.utils import distributed
from finetune.utils.console import note

_ADVICE = "To change that, start a new run. Once this one has finished, it can be that run's model.init_from."


# ---- The config of a resumed run


def read_stored_config(folder: Path) -> dict[str, Any]:
    """Read a run's config, and refuse one of a newer format. It is empty if there is none."""
    stored = run_folder.read_config(folder)
    check_version(stored.get("format_version"))
    return stored


def parse_resumed_config(folder: Path, arguments: Arguments) -> tuple[RunConfig, list[str]]:
    """Lay the arguments over a run's stored config. Return the result, and the keys in which it differs."""
    stored = read_stored_config(folder)
    if "format_version" not in stored or "out" in stored:
        raise InputError(f"--resume: {folder} holds no run. Give the folder that `finetune fit` wrote.")
    if not arguments.look_up("trust_code"):
        named = {to_plain(cls) for cls in arguments.classes.values()}
        class_paths = [stored[section].get("class_path") for section in CLASS_SECTIONS]
        require_trust([path for path in class_paths if path and path not in named], folder)
    applied = folder.absolute() / run_folder.APPLIED_CORRECTIONS
    if stored["data"].get("corrections") and applied.is_file():  # a review may have added to the table since
        stored["data"]["corrections"] = str(applied)
    object_keys = _remove_objects(stored, arguments)
    arguments.add_base_config(stored)

    config = FinetuneCLI("fit", arguments).run_config
    if config.out and Path(config.out).expanduser().resolve() != folder.resolve():
        raise InputError(f"out: a resumed run stays in {folder}. To continue in another folder, use --ckpt_path.")
    if config.ckpt_path != stored["ckpt_path"]:
        raise InputError("ckpt_path: a resumed run continues from its own last.ckpt. Leave it out.")

    before = flatten(stored)
    # `--data.batch_size auto` is how one asks for a new choice after running out of memory.
    keeps_batch_size = "data.batch_size" not in arguments.flag_names
    _reuse_choices(
        config, {key: value for key, value in before.items() if key != "data.batch_size" or keeps_batch_size}
    )
    now = flatten(config.to_stored())
    defaults = flatten(RunConfig().to_stored())  # of the options that are newer than the run
    changed = find_differences(now, defaults | before)
    changed += [key for key, value in before.items() if key not in now and value not in (None, {})]
    changed += [key for key, value in before.items() if now.get(key) == "auto" and value != "auto"]
    return config, [key for key in dict.fromkeys(changed) if not _is_under(key, object_keys)]


def _remove_objects(stored: dict[str, Any], arguments: Arguments) -> list[str]:
    """Remove the marks that stand for Python objects, which must be given again. Return the keys of all objects."""
    keys = []
    for section in SECTIONS:
        given = {**arguments.overrides.get(section, {}), **arguments.objects.get(section, {})}
        for values in (stored[section].get("init_args", {}), stored[section]):
            for name in [name for name, value in values.items() if holds_object(value)]:
                if name not in given:
                    raise InputError(
                        f"{section}.{name} was a Python object. Pass it again to finetune.fit(resume=...)."
                    )
                del values[name]
        for name in arguments.objects.get(section, {}):
            keys += [f"{section}.{name}", f"{section}.init_args.{name}"]
    return keys


def _reuse_choices(config: RunConfig, stored: Mapping[str, Any]) -> None:
    """Where the config says `auto` again, as a recipe does, put what it became. `keep: auto` stays as it is."""
    for declared in walk_options(RunConfig):
        *groups, name = declared.key.split(".")
        holder: Any = config
        for group in groups:
            holder = getattr(holder, group)
        value = getattr(holder, name)
        if isinstance(value, str) and value == "auto" and declared.key in stored and declared.key != "keep":
            setattr(holder, name, stored[declared.key])


def find_differences(given: Mapping[str, Any], stored: Mapping[str, Any]) -> list[str]:
    """List the dotted keys whose given values contradict the stored ones."""
    return [key for key, value in given.items() if not _agrees(key, value, stored.get(key))]


def _agrees(key: str, value: Any, stored: Any) -> bool:
    if value in (stored, "auto") or key.startswith("model.cache"):  # the cache does not shape a model
        return True
    if key == "data.image_size" and isinstance(value, int):
        return bool(stored == [value, value])
    if key == "model.backbone":
        return value is None or names_same_backbone(value, str(stored))
    if key in PATH_KEYS and isinstance(value, str) and isinstance(stored, str):
        return Path(value).resolve() == Path(stored).resolve()
    return False


def _is_under(key: str, prefixes: Sequence[str]) -> bool:
    return any(key == prefix or key.startswith(f"{prefix}.") for prefix in prefixes)


def _refuse_fixed_keys(keys: Sequence[str]) -> None:
    fixed = [key for key in keys if not may_change_on_resume(key)]
    if fixed:
        raise InputError(
            f"The run was trained with another {join_names(fixed)}, which cannot change midway.\n{_ADVICE}"
        )


# ---- What a checkpoint stores for the checks below


def describe_ending(config: RunConfig, trainer: pl.Trainer) -> dict[str, Any]:
    """Describe what decides when training ends."""
    callbacks = config.trainer["callbacks"]
    return {
        "callbacks": None if holds_object(callbacks) else callbacks,
        "ends": [trainer.max_epochs, trainer.max_steps],
    }


def describe_epoch(trainer: pl.Trainer) -> list[int] | None:
    """Describe how the current epoch is cut into steps: its batches, their size over all ranks, and accumulation."""
    data = find_datamodule(trainer)
    if data is None or data.train_sampler is None:
        return None
    return [len(data.train_sampler), data.train_sampler.global_batch_size, trainer.accumulate_grad_batches]


# ---- The checkpoint that a fit continues from


class ResumeState(pl.Callback):
    """Checks that the model and the data are those of the checkpoint, and adapts it to what was allowed to change.

    `changed` lists the keys in which the config differs from the one that the run stored.
    """

    def __init__(self, path: Path, config: RunConfig, changed: Sequence[str]) -> None:
        checkpoint, self.architecture = read_checkpoint(path)
        if "optimizer_states" not in checkpoint or checkpoint["saw_validation"]:
            raise InputError(f"ckpt_path: {path} is a finished model. Resume from last.ckpt, or use model.init_from.")
        self.path = path
        self.config = config
        self.changed = changed
        self.run_state: dict[str, Any] = checkpoint.get("run", {})  # see `RunRecorder.on_save_checkpoint`

        self._hyperparameters: dict[str, Any] = checkpoint["hyper_parameters"]
        self._ending: dict[str, Any] | None = checkpoint.get("trainer_settings")
        self._split_digest: str | None = checkpoint["split_digest"]
        self._global_step: int = checkpoint["global_step"]
        self._epochs_begun = lightning_compat.epochs_begun(checkpoint)
        self._epochs_finished = lightning_compat.epochs_finished(checkpoint)
        self._batches_done = lightning_compat.batches_done(checkpoint)
        self._restarts_epoch = self._batches_done > 0 and config.restart_epoch
        if self._restarts_epoch:
            self._batches_done = 0
        _refuse_fixed_keys(changed)

    @classmethod
    def find(cls, config: RunConfig, folder: Path, changed: Sequence[str]) -> "ResumeState | None":
        """Continue from the folder's own last checkpoint if it has one, else from `ckpt_path`, else not at all."""
        last = folder / run_folder.LAST
        if distributed.on_rank_zero(last.is_file):
            return cls(last, config, changed)
        if config.ckpt_path:
            return cls(Path(config.ckpt_path).expanduser(), config, changed)
        return None

    def build_model(self, data: pl.LightningDataModule) -> TransferLearningModel:
        """Build the model without weights, which Lightning loads from the checkpoint."""
        config = self.config
        classes = getattr(data, "classes", None)
        if classes and set(classes) != set(self.architecture.classes):
            differing = join_names(sorted(set(classes) ^ set(self.architecture.classes)))
            raise InputError(f"The data is not what the run was trained on: the classes differ in {differing}.")
        subclass = self.architecture.subclass
        if "model" not in config.user_classes:
            if subclass:
                raise InputError(f"{self.path} is of a {subclass['class_path']}. Name that class in model.class_path.")
            self._check_options(to_plain(config.model))
        if config.model.backbone is None and not config.trust_code:  # only code that the user names is imported
            own = untrusted_class_paths(config.to_stored()["model"])
            require_trust([path for path in self.architecture.untrusted_class_paths if path not in own], self.path)

        with restoring(self.architecture):
            model = build_model(config, data)
        if "model" in config.user_classes:  # only the class knows what it makes of its arguments
            self._check_options(to_plain(model.hparams))
        return model

    def _check_options(self, options: dict[str, Any]) -> None:
        stored = self._hyperparameters
        given = {name: value for name, value in options.items() if name != "classes"}
        objects = []
        for name, value in given.items():
            if holds_object(value) or holds_object(stored.get(name)):
                objects.append(f"model.{name}")
        differing = find_differences(flatten(given, "model"), flatten(stored, "model"))
        _refuse_fixed_keys([key for key in differing if not _is_under(key, objects) and OBJECT_KEY not in key])

        def list_begun_stages(values: dict[str, Any]) -> list[Any]:
            return [stage for stage in values["freeze"]["stages"] if stage["epoch"] < self._epochs_begun]

        if list_begun_stages(given) != list_begun_stages(stored):
            raise InputError(
                f"model.freeze.stages: only those from epoch {self._epochs_begun} on can still change.\n{_ADVICE}"
            )

    def announce(self, trainer: pl.Trainer) -> None:
        """Say where training continues. If it is over, keep Lightning from preparing an epoch that will never come."""
        if self._batches_done:
            note(f"Going on from epoch {self._epochs_finished}, batch {self._batches_done:,}.")
            return
        reached_the_end = self._epochs_finished == trainer.max_epochs or 0 <= trainer.max_steps <= self._global_step
        has_same_ending = self._ending in (None, describe_ending(self.config, trainer))
        if not reached_the_end and not (self.run_state.get("stopped_early") and has_same_ending):
            note(f"Going on from epoch {self._epochs_finished}.")
            return

        idle = [key for key in self.changed if key.startswith(("model.", "data.batch_size", "data.epoch_batches"))]
        if idle:
            raise InputError(
                f"{join_names(idle)} would have no effect, as the epochs are done. Raise trainer.max_epochs too."
            )
        trainer.limit_train_batches = 0
        note("The epochs are done. Finishing the run.")

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._restarts_epoch:
            lightning_compat.rewind_epoch(checkpoint)
        # Lightning's callbacks restore some of their arguments, such as a patience, over what was asked for.
        if self._ending and self._ending["callbacks"] != describe_ending(self.config, trainer)["callbacks"]:
            callbacks = lightning_compat.list_callbacks(trainer)
            ours = {callback.state_key for callback in callbacks if type(callback).__module__.startswith("finetune.")}
            checkpoint["callbacks"] = {key: state for key, state in checkpoint["callbacks"].items() if key in ours}
            note("trainer.callbacks have changed, so they start afresh.")

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        data = find_datamodule(trainer)
        if data is None or self._split_digest is None:
            return
        before = (self.architecture.image_size, self.architecture.pixel_range)
        now = pl_module.architecture
        if (now.image_size, now.pixel_range) != before:  # type: ignore[union-attr]
            raise InputError(f"data.image_size or data.pixel_range is not what the run was trained with.\n{_ADVICE}")
        if data.prepare("fit").split_digest() != self._split_digest:
            changes = self._describe_changed_images(data)
            raise InputError(f"The data is not what the run was trained on.\n{changes}\nPut it back. {_ADVICE}")

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """The rest of an epoch is only the rest if its batches are cut as they were."""
        before = self.run_state.get("epoch_shape")
        if self._batches_done and before and before != describe_epoch(trainer):
            raise InputError(
                f"The run stopped within an epoch of {before[1]} images a step, so "
                "data.batch_size times trainer.devices, and trainer.accumulate_grad_batches, cannot change now.\n"
                "To take that epoch again from its first batch, add --restart_epoch true."
            )

    def _describe_changed_images(self, data: ImageDataModule) -> str:
        now = {row.path: row for row in list_image_rows(data.prepare("fit"))}
        before = {row["path"]: row for row in run_folder.listed_images(self.path.parent.parent, "train", "val")}
        in_both = [path for path in before if path in now]
        changes = {
            "Gone": [path for path in before if path not in now],
            "New": [path for path in now if path not in before] if before else [],
            "Changed": [path for path in in_both if before[path]["digest"] != now[path].digest],
            "With another label": [path for path in in_both if before[path]["label"] != now[path].label],
        }
        lines = [f"{title}: {join_names(paths, 3)}." for title, paths in changes.items() if paths]
        return "\n".join(lines) or "data.val, data.table.group or the order of the images differs."
