"""`validate` and `test`: scoring a run's saved model, or a checkpoint."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytorch_lightning.callbacks import ProgressBar
from pytorch_lightning.cli import LightningArgumentParser

from finetune import run_folder
from finetune.config.options import add_trust_option
from finetune.config.serialize import find_values, to_plain
from finetune.errors import InputError, join_names
from finetune.inference.saved_model import SavedModel
from finetune.model.network import Architecture
from finetune.runs import config, folder, summary
from finetune.runs.lightning_noise import honest_exits, quiet_lightning
from finetune.runs.parsing import FinetuneCLI
from finetune.tasks import REGRESSION
from finetune.training import assembly
from finetune.training.checkpoint_files import read_checkpoint, without_untrusted_code
from finetune.training.datamodule import ImageDataModule
from finetune.training.feed import Feed
from finetune.training.module import TransferLearningModel
from finetune.utils.console import note

_ONLY_FOR_TRAINING = {"out", "time_budget", "resume", "restart_epoch", "report"} | {
    f"data.{name}"
    for name in (
        "image_scale",
        "augment",
        "flip",
        "views",
        "mixup",
        "cutmix",
        "progressive",
        "balance",
        "epoch_batches",
    )
}


class _ScoringCLI(FinetuneCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add_trust_option(parser)


@dataclass
class _Scored:
    """A model to score, its `model` settings when it was trained, and its run folder."""

    model: TransferLearningModel
    settings: dict[str, Any]
    run: Path


def score_run(command: str, args: Sequence[str]) -> dict[str, Any]:
    """The figures of `validate` or `test`, as in `summary.json`. A first argument that is no flag is the run."""
    split = "val" if command == "validate" else "test"
    run, flags = (args[0], args[1:]) if args and not args[0].startswith("-") else (None, args)
    with quiet_lightning(), honest_exits():
        cli = _ScoringCLI(command, flags)
        if (run is None) == (cli.settings["ckpt_path"] is None):
            raise InputError(f"Say which model to score, in one way: `finetune {command} RUN`, or --ckpt_path FILE.")
        scored = _from_run(run, cli) if run else _from_checkpoint(cli)
        _refuse_contradictions(cli, flags, scored.settings)
        model, sources = scored.model, _sources(cli, scored.run, split)
        held_out = split == "val" and not _is_source(sources["val"])
        if held_out and next(run_folder.listed_images(scored.run, "val"), None):
            _refuse_flags(flags, {"data.train", "data.val", "data.seed"}, "the run's own held-out images are used")
        if held_out and model.saw_validation:
            return _figure_from_before(scored.run)
        if held_out and (own := folder.held_out_images(scored.run, model.architecture)).images:
            sources = {"val": own}
        arguments: dict[str, Any] = cli.section("data") | {"train": None, "val": 0, "test": None} | sources
        arguments |= _way_of_reading(cli, scored, sources[split])
        data = ImageDataModule(**arguments)
        data.sources.caches_indexes = bool(model.settings.cache)
        if not data.has(split) and not (held_out and data.val_fraction and data.has("train")):
            raise InputError(f"There are no {split} images to score. Give --data.{split} FOLDER.")
        _run_trainer(cli, command, model, data)
    feed = data.feeds[command]
    assert isinstance(feed, Feed)
    if split not in model.scores:
        raise InputError(f"No batch was scored. Check trainer.limit_{split}_batches.")
    seen = feed.count_among(split, folder.learnt_from(scored.run, model.saw_validation))
    return summary.figures(split, model.scores[split], summary.HELD_OUT if held_out else summary.SEPARATE, seen)


def _is_source(setting: Any) -> bool:
    """Whether a setting names images, and is not a fraction or left alone."""
    return isinstance(setting, str | dict) and setting != "auto"


def _sources(cli: FinetuneCLI, run: Path, split: str) -> dict[str, Any]:
    """The data arguments that say what to score: the user's, else the run's own."""
    given, stored = cli.section("data"), folder.read_config(run).get("data", {}).get(split)
    if _is_source(given[split]):
        return {split: given[split]}
    if isinstance(stored, dict) and not cli.settings["trust_code"]:
        raise InputError(f"The run's data.{split} is not a folder. Give --data.{split}, or add --trust_code.")
    return {split: stored} if _is_source(stored) else {"train": given["train"], split: given[split]}


def _way_of_reading(cli: FinetuneCLI, scored: _Scored, source: Any) -> dict[str, Any]:
    """Labels are read as they were in training, unless the user says otherwise."""
    given, stored = cli.settings["data"], folder.read_config(scored.run).get("data", {})
    defaults = cli.as_plain(cli.parser.get_defaults())["data"]
    table = {name: stored.get("table", {}).get(name) if own is None else own for name, own in given["table"].items()}
    if source not in (stored.get("val"), stored.get("test")):  # another table's images are its own affair
        table["images"] = given["table"]["images"]
    if table["label"] is None and scored.model.task is REGRESSION and len(scored.model.classes) > 1:
        table["label"] = scored.model.classes
    return {
        "task": scored.model.task.name if given["task"] == "auto" else given["task"],
        "nested": stored.get("nested", "top") if given["nested"] == defaults["nested"] else given["nested"],
        "table": table,
    }


def _figure_from_before(run: Path) -> dict[str, Any]:
    reason = "The held-out images joined the head's last solve, so they cannot be scored again."
    if not (figures := run_folder.read_summary(run).get("val")):
        raise InputError(f"{reason} Give --data.val FOLDER.")
    note(f"{reason}\nThis is the figure from before that. To score other images, give --data.val FOLDER.")
    return dict(figures)


def _run_trainer(cli: FinetuneCLI, command: str, model: TransferLearningModel, data: ImageDataModule) -> None:
    """Scoring writes nothing, unless a logger is named."""
    arguments = cli.trainer_arguments()
    own_bar = any(isinstance(each, ProgressBar) for each in arguments["callbacks"])
    with tempfile.TemporaryDirectory() as elsewhere:
        arguments |= {"enable_progress_bar": own_bar, "logger": arguments["logger"] or False}
        arguments |= {"default_root_dir": arguments["default_root_dir"] or elsewhere}
        if (arguments["devices"], arguments["num_nodes"]) != (1, 1) and not isinstance(arguments["devices"], list):
            note(f"`finetune {command}` uses one device.")
        arguments |= {
            "devices": arguments["devices"][:1] if isinstance(arguments["devices"], list) else 1,
            "num_nodes": 1,
        }
        getattr(cli.new_trainer(arguments), command)(model, data, verbose=False)


def _from_run(run: str, cli: FinetuneCLI) -> _Scored:
    saved = SavedModel(run)
    architecture = saved.architecture
    _require_trust(cli, architecture, saved.folder)
    shape = {"backbone": architecture.backbone.name, "head": to_plain(architecture.head)}
    settings = folder.read_config(saved.folder).get("model", shape)
    with assembly.restoring(architecture):
        model = TransferLearningModel(
            saved.backbone(), architecture.classes, head=architecture.head, **_cache(cli, settings)
        )
    saved.loaded(model.fc, saved.head_state)
    model.saw_validation = folder.joined_validation(saved.folder)
    return _Scored(model, settings, saved.folder)


def _from_checkpoint(cli: FinetuneCLI) -> _Scored:
    path = Path(cli.settings["ckpt_path"]).expanduser()
    checkpoint, architecture = read_checkpoint(path)
    _require_trust(cli, architecture, path)
    settings = checkpoint["hyper_parameters"]
    arguments = without_untrusted_code(settings) | _cache(cli, settings)
    model = TransferLearningModel.load_from_checkpoint(path, "cpu", trust_code=True, **arguments)
    return _Scored(model, settings, path.parent.parent)


def _require_trust(cli: FinetuneCLI, architecture: Architecture, where: Path) -> None:
    """Code that the user's own flags or configs name is imported at their word."""
    named = [*find_values(cli.settings["model"], "class_path"), cli.settings["model"]["backbone"]]
    if not cli.settings["trust_code"] and any(path not in named for path in architecture.untrusted_class_paths):
        architecture.require_trust(where)


def _cache(cli: FinetuneCLI, stored: dict[str, Any]) -> dict[str, Any]:
    """The run's own settings for the cache, unless the user changes them."""
    given, defaults = cli.settings["model"], cli.parser.get_defaults().model
    names = ("cache", "cache_limit")
    return {name: stored.get(name, given[name]) if given[name] == defaults[name] else given[name] for name in names}


def _named(flags: Sequence[str]) -> set[str]:
    return {flag.partition("=")[0].removeprefix("--") for flag in flags if flag.startswith("--")}


def _refuse_flags(flags: Sequence[str], idle: set[str], why: str) -> None:
    if found := sorted(_named(flags) & idle):
        raise InputError(f"{join_names(found)} would have no effect: {why}. Leave it out.")


def _refuse_contradictions(cli: FinetuneCLI, flags: Sequence[str], stored: dict[str, Any]) -> None:
    """The model is what it is, so a setting that asks for another cannot be honoured."""
    _refuse_flags(flags, _ONLY_FOR_TRAINING, "only `finetune fit` uses that")
    named = _named(flags)
    defaults = config.flattened(cli.as_plain(cli.parser.get_defaults())["model"], "model")
    given = config.flattened(cli.settings["model"], "model")
    asked = {key: value for key, value in given.items() if key in named or value != defaults.get(key)}
    if changed := config.differing_keys(asked, config.flattened(stored, "model")):
        raise InputError(f"The model was trained with another {join_names(changed)}, which is fixed now. Leave it out.")
