"""`validate` and `test`: scoring a run's saved model, or a checkpoint."""

import copy
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import ProgressBar

from finetune import run_folder
from finetune.analysis.leaks import find_leaks
from finetune.config import instantiate
from finetune.config.data import DataConfig, list_sources
from finetune.config.options import walk_options
from finetune.config.run import RunConfig, flatten
from finetune.config.serialize import find_values, holds_object, to_plain
from finetune.data.listing import Listing
from finetune.data.readers.stored_names import images_named
from finetune.errors import InputError, join_names
from finetune.inference.checkpoint import read_checkpoint, without_untrusted_code
from finetune.inference.saved_model import SavedModel, restoring
from finetune.model.network import Architecture, require_trust
from finetune.runs import summary
from finetune.runs.arguments import Arguments
from finetune.runs.build import build_datamodule
from finetune.runs.held_out import HeldOut, describe_leaks, describe_uncertainty, list_for_leaks, predict_held_out
from finetune.runs.parser import FinetuneCLI
from finetune.runs.resume import find_differences, read_stored_config
from finetune.runs.scoring_folder import check_scoring_folder, write_scoring_folder
from finetune.runs.stored_images import Decoding, list_training_images
from finetune.runs.trainer import has_instance, instantiate_arguments, new_trainer, quiet_lightning, translating_errors
from finetune.training.datamodule import ImageDataModule
from finetune.training.evaluation import build_user_metrics
from finetune.training.module import TransferLearningModel
from finetune.utils.console import note, warn

_TRAINING_ONLY_KEYS = {declared.key for declared in walk_options(RunConfig) if declared.info.training_only}
_REFITTED = "The held-out images were used in the final fit of the linear probe, so they cannot be scored again."


@dataclass(frozen=True)
class _TrainedModel:
    """A model to score, and where it comes from."""

    model: TransferLearningModel
    options: dict[str, Any]  # the `model` section that it was trained with
    path: Path  # its run folder, or its checkpoint

    @property
    def folder(self) -> Path:
        """Its run folder, or the file itself for a checkpoint without a run."""
        return run_folder.run_behind(self.path)


@dataclass(frozen=True)
class Evaluation:
    """What `validate` or `test` has found."""

    model: TransferLearningModel
    entry: dict[str, Any]  # the split's, as `summary.json` would have it
    metric: str  # the one that the entry's interval is for
    output: Path | None = None  # the folder that was written


def evaluate(command: str, args: Sequence[str]) -> Evaluation:
    """Run `validate` or `test`."""
    split = "val" if command == "validate" else "test"
    with quiet_lightning(), translating_errors():
        arguments = Arguments.read(args)
        output = _take_output(arguments)
        cli = FinetuneCLI(command, arguments)
        config = cli.run_config
        asked = cli.list_asked()
        if len(arguments.positional) + bool(config.ckpt_path) != 1:
            raise InputError(f"Say which model to score, in one way: `finetune {command} RUN`, or --ckpt_path FILE.")

        trained = _load_run(arguments.positional[0], config) if arguments.positional else _load_checkpoint(config)
        model = trained.model
        _refuse_flags(arguments, _TRAINING_ONLY_KEYS, "only `finetune fit` uses that")
        _refuse_contradictions(asked, trained.options)
        _apply_scoring_options(trained, config, asked)

        metric = run_folder.read_summary(trained.folder).get("metric", model.task.main_metric)
        stored = read_stored_config(trained.folder).get("data", {})
        has_val_source = _is_source(config.data.val) or _is_source(stored.get("val"))
        is_held_out = split == "val" and not has_val_source
        is_held_out = is_held_out and "data" not in config.user_classes
        if is_held_out and next(run_folder.listed_images(trained.folder, "val"), None):
            _refuse_flags(arguments, {"data.train", "data.val", "data.seed"}, "the run's own held-out images are used")
        if is_held_out and model.history.saw_validation:
            if output:
                raise InputError(f"{_REFITTED} For --output, give --data.val FOLDER.")
            return Evaluation(model, _read_earlier_validation(trained.folder), metric)

        data = _build_data(config, asked, trained, stored, split, is_held_out)
        if output and not isinstance(data, ImageDataModule):
            raise InputError(f"--output: {type(data).__name__} does not say which images it serves. Leave it out.")
        held_out = _run_trainer(config, command, split, model, data)

    if split not in model.scores:
        raise InputError(f"No batch was scored. Check trainer.limit_{split}_batches.")
    if not isinstance(data, ImageDataModule):
        return Evaluation(model, summary.describe_split(split, model.scores[split], summary.OWN_LOADER, 0), metric)
    inherited = run_folder.inherited_by(trained.folder)
    learnt_from = run_folder.trained_on(trained.folder, model.history.saw_validation) | inherited
    seen = data.prepare(command).count_among(split, learnt_from)
    method = summary.HELD_OUT if is_held_out else summary.SEPARATE
    entry = summary.describe_split(split, model.scores[split], method, seen)
    if held_out is None:
        if output:
            raise InputError(f"--output needs every image to be scored. Leave trainer.limit_{split}_batches out.")
        return Evaluation(model, entry, metric)

    decoding = Decoding.of_model(model.architecture, model.settings)
    training = list_training_images(trained.folder, model.history.saw_validation, decoding)
    leaks = find_leaks(list_for_leaks(held_out.stage_data, held_out.indices), training, inherited)
    entry |= describe_uncertainty(model, metric, held_out) | describe_leaks(model, metric, held_out, leaks)
    if output:
        write_scoring_folder(output, trained.path, model, metric, split, entry, held_out, leaks, data.sources)
    return Evaluation(model, entry, metric, output)


def _take_output(arguments: Arguments) -> Path | None:
    """Remove `--output`, which no config has, from the flags. Return its folder, if that is safe to write."""
    given = arguments.look_up("output")
    if given is None:
        return None
    if not isinstance(given, str) or not given:
        raise InputError("--output needs a folder.")
    arguments.flags = [(name, value) for name, value in arguments.flags if name != "--output"]
    return check_scoring_folder(Path(given).expanduser())


# ---- The model


def _load_run(path: str, config: RunConfig) -> _TrainedModel:
    saved = SavedModel(path)
    if saved.path.is_file():
        return _load_checkpoint(replace(config, ckpt_path=path))
    architecture = saved.architecture
    _require_trust(config, architecture, saved.path)
    options = dict(read_stored_config(saved.path).get("model", {}))
    if architecture.subclass:
        model = saved.build_subclass()
    else:
        cls = _find_scoring_class(options.get("class_path"), config)
        with restoring(architecture):
            model = cls(saved.build_backbone(), architecture.classes, head=architecture.head)
        saved.load_into(model.fc, saved.head_state)
    model.history.saw_validation = run_folder.was_refitted_on_validation(saved.path)

    options.update(options.pop("init_args", {}))
    options.update(backbone=options.get("backbone") or architecture.backbone.name, head=to_plain(architecture.head))
    options.update(classes=architecture.classes, task=architecture.task)
    return _TrainedModel(model, options, saved.path)


def _find_scoring_class(class_path: str | None, config: RunConfig) -> Any:
    """A subclass that predictions do not depend on may still have its own `test_step` or `validation_step`."""
    if class_path is None:
        return TransferLearningModel
    named = config.user_classes.get("model")
    if config.trust_code or (named and named.class_path == class_path):
        return instantiate.import_class(class_path, "model.class_path")
    warn(
        f"The run trained a {class_path}, and is scored without that class's own steps. To use them, add --trust_code."
    )
    return TransferLearningModel


def _load_checkpoint(config: RunConfig) -> _TrainedModel:
    assert config.ckpt_path is not None
    path = Path(config.ckpt_path).expanduser()
    checkpoint, architecture = read_checkpoint(path)
    _require_trust(config, architecture, path)
    options = checkpoint["hyper_parameters"]
    if architecture.subclass:
        cls: Any = instantiate.import_class(architecture.subclass["class_path"], str(path))
        model = cls.load_from_checkpoint(path, "cpu", trust_code=True)
    else:
        # Scoring needs no loss and no optimizer, so those of the user's own are not imported.
        arguments = without_untrusted_code(options) | {"metrics": None}
        model = TransferLearningModel.load_from_checkpoint(path, "cpu", trust_code=True, **arguments)
    return _TrainedModel(model, options, path)


def _require_trust(config: RunConfig, architecture: Architecture, where: Path) -> None:
    """Code that the user's own flags or configs name is imported at their word."""
    named = [*find_values(config.to_stored()["model"], "class_path"), config.model.backbone]
    if not config.trust_code and any(path not in named for path in architecture.untrusted_class_paths):
        require_trust(architecture.untrusted_class_paths, where)


def _refuse_flags(arguments: Arguments, keys: set[str], reason: str) -> None:
    found = sorted(arguments.flag_names & keys)
    if found:
        raise InputError(f"{join_names(found)} would have no effect: {reason}. Leave it out.")


def _refuse_contradictions(asked: dict[str, Any], options: dict[str, Any]) -> None:
    """The model is what it is, so a setting that asks for another cannot be honoured."""
    fixed = {key: value for key, value in asked.items() if key.startswith("model.")}
    fixed = {key: value for key, value in fixed.items() if not key.startswith(("model.metrics", "model.class_path"))}
    changed = find_differences(fixed, flatten(options, "model"))
    if changed:
        raise InputError(f"The model was trained with another {join_names(changed)}, which is fixed now. Leave it out.")


def _apply_scoring_options(trained: _TrainedModel, config: RunConfig, asked: dict[str, Any]) -> None:
    """The cache and the extra metrics are those of the run, unless the user changes them."""
    settings = trained.model.settings
    for name in ("cache", "cache_limit"):
        value = getattr(config.model, name)
        if f"model.{name}" not in asked:
            value = trained.options.get(name, value)
        setattr(settings, name, value)

    stored = {"metrics": trained.options.get("metrics")}
    metrics = config.model.metrics or (stored if config.trust_code else without_untrusted_code(stored))["metrics"]
    if holds_object(metrics):
        warn("Some of the run's model.metrics are left out: they were Python objects, or need --trust_code.")
    settings.metrics = None
    trained.model.metrics = build_user_metrics(metrics)


# ---- The data


def _is_source(setting: Any) -> bool:
    """Tell whether a setting names images, and is not a fraction or left alone."""
    return isinstance(setting, str | dict | list) and setting != "auto"


def _build_data(
    config: RunConfig,
    asked: dict[str, Any],
    trained: _TrainedModel,
    stored: dict[str, Any],
    split: str,
    is_held_out: bool,
) -> pl.LightningDataModule:
    """Build the DataModule that the user names, else one for the images that they name, else the run's own."""
    given = getattr(config.data, split)
    if "data" in config.user_classes:
        return build_datamodule(config)
    if "class_path" in stored and not _is_source(given):
        if not config.trust_code:
            require_trust([stored["class_path"]], trained.folder)
        arguments = Arguments()
        arguments.add_base_config({"data": stored, "seed_everything": False})
        return build_datamodule(FinetuneCLI("fit", arguments).run_config)

    settings = copy.copy(config.data)
    settings.train = None
    settings.val = 0
    settings.test = None
    held_out = _list_held_out_images(trained) if is_held_out else None
    if _is_source(given):
        setattr(settings, split, given)
    elif _is_source(stored.get(split)):
        if any(isinstance(part, dict) for part in list_sources(stored[split])) and not config.trust_code:
            raise InputError(f"The run's data.{split} is not a folder. Give --data.{split}, or add --trust_code.")
        setattr(settings, split, stored[split])
    elif held_out and held_out.images:
        settings.val = held_out
    else:  # the split is inside the training data that the user names, or is a fraction of it
        settings.train = config.data.train
        setattr(settings, split, given)
    _read_labels_as_in_training(settings, asked, trained.model, stored, getattr(settings, split))
    has_edits_already = held_out is not None and settings.val is held_out
    inherited_edits = (
        set() if has_edits_already else _edit_labels_as_in_training(settings, asked, trained.folder, stored)
    )

    data = ImageDataModule(**vars(settings))
    data.sources.caches_indexes = bool(trained.model.settings.cache)
    data.sources.inherited_edits = inherited_edits
    data.sources.expect(trained.model.task, trained.model.classes)
    can_hold_out = is_held_out and data.val_fraction and data.sources.has("train")
    if not data.sources.has(split) and not can_hold_out:
        raise InputError(f"There are no {split} images to score. Give --data.{split} FOLDER.")
    return data


def _read_labels_as_in_training(
    settings: DataConfig, asked: dict[str, Any], model: TransferLearningModel, stored: dict[str, Any], source: Any
) -> None:
    """Fill in the run's own way of reading labels, wherever the user has not said otherwise."""
    if settings.task == "auto":
        settings.task = model.task.name
    is_the_runs_own = source in (stored.get("val"), stored.get("test"))
    # Other data may well be in another format than the run's own.
    for name in ("nested", "label_pattern", "format") if is_the_runs_own else ("nested", "label_pattern"):
        if f"data.{name}" not in asked:
            setattr(settings, name, stored.get(name, getattr(settings, name)))

    table = settings.table = copy.copy(settings.table)
    for name, value in stored.get("table", {}).items():
        is_about_the_file = name in ("images", "encoding")
        if getattr(table, name) is None and (is_the_runs_own or not is_about_the_file):
            setattr(table, name, value)
    if table.label is None and not model.task.is_classification and len(model.classes) > 1:
        table.label = list(model.classes)


def _edit_labels_as_in_training(
    settings: DataConfig, asked: dict[str, Any], folder: Path, stored: dict[str, Any]
) -> set[str]:
    """Fill in the run's label edits wherever the user has given no others, and return their names.

    The run's record of its corrections is used, as their table may have changed since.
    """
    applied = folder / run_folder.APPLIED_CORRECTIONS
    values = {
        "exclude": stored.get("exclude", []),
        "rename": stored.get("rename", {}),
        "corrections": applied if applied.is_file() else None,
    }
    inherited = set()
    for name, value in values.items():
        is_asked = any(f"{key}.".startswith(f"data.{name}.") for key in asked)
        if not is_asked or to_plain(getattr(settings, name)) == stored.get(name):
            setattr(settings, name, value)
            inherited.add(name)
    return inherited


def _list_held_out_images(trained: _TrainedModel) -> Listing:
    """List the very images that the run validated on, whatever has been added to the data since."""
    task = trained.model.task
    listing = Listing(task=task, columns=trained.model.classes)
    rows = list(run_folder.listed_images(trained.folder, "val"))
    for image, row in zip(images_named(row["path"] for row in rows), rows, strict=True):
        listing.add(image, task.parse_label(row["label"]))
    listing.groups = [row.get("group_name", "") for row in rows]
    return listing


def _read_earlier_validation(folder: Path) -> dict[str, Any]:
    entry = run_folder.read_summary(folder).get("val")
    if not entry:
        raise InputError(f"{_REFITTED} Give --data.val FOLDER.")
    note(f"{_REFITTED}\nThese are the metrics from before that. To score other images, give --data.val FOLDER.")
    return dict(entry)


# ---- The Trainer


def _run_trainer(
    config: RunConfig, command: str, split: str, model: TransferLearningModel, data: pl.LightningDataModule
) -> HeldOut | None:
    """Score on one device, and return the predictions if they are known. Only a logger that is named writes."""
    arguments = instantiate_arguments(config.trainer)
    arguments["enable_progress_bar"] = has_instance(arguments["callbacks"], ProgressBar)
    arguments["logger"] = arguments["logger"] or False
    if isinstance(arguments["devices"], list):
        arguments["devices"] = arguments["devices"][:1]
    elif (arguments["devices"], arguments["num_nodes"]) != (1, 1):
        note(f"`finetune {command}` uses one device.")
        arguments["devices"] = 1
    arguments["num_nodes"] = 1

    with tempfile.TemporaryDirectory() as elsewhere:
        arguments["default_root_dir"] = arguments["default_root_dir"] or elsewhere
        trainer = new_trainer(arguments)
        run = trainer.validate if command == "validate" else trainer.test
        run(model, datamodule=data, verbose=False)
    if not isinstance(data, ImageDataModule):
        return None
    model.to(trainer.strategy.root_device)  # Lightning has moved it to the CPU
    return predict_held_out(model, data.prepared(command), split)
