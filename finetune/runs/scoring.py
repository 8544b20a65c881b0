"""`validate` and `test`: scoring a run's saved model, or a checkpoint."""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytorch_lightning.cli import LightningArgumentParser

from finetune.console import note
from finetune.data.sources import Listing
from finetune.errors import InputError, some
from finetune.inference.saved import SavedModel
from finetune.model.network import foreign_code
from finetune.runs import config, folder, summary
from finetune.runs.lightning_noise import honest_exits, quiet_lightning
from finetune.runs.parsing import FinetuneCLI
from finetune.settings import plain
from finetune.training import assembly
from finetune.training.checkpoint_files import read_checkpoint
from finetune.training.datamodule import ImageDataModule
from finetune.training.feed import Feed
from finetune.training.module import TransferLearningModel


class _ScoringCLI(FinetuneCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--trust_code", action="store_true", help="Import a custom backbone or head that the model names."
        )


@dataclass
class _Scored:
    """A model to score: its settings when it was trained, its run folder, and whether it learnt from its val images."""

    model: TransferLearningModel
    settings: dict[str, Any]
    run: Path
    joined: bool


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

        arguments = cli.section("data")
        stored = _stored_config(scored.run).get("data", {})
        source = arguments[split] if isinstance(arguments[split], str | dict) else stored.get(split)
        if isinstance(source, dict) and source is not arguments[split] and not cli.settings["trust_code"]:
            raise InputError(f"The run's data.{split} is a class_path. Name it in --data.{split}, or add --trust_code.")
        method = summary.SEPARATE
        if split == "val" and not isinstance(source, str | dict):
            if scored.joined:
                note("The held-out images joined the head's last solve, so they cannot be scored again.")
                note("This is the figure from before that. To score other images, give --data.val FOLDER.")
                return dict(folder.read_summary(scored.run)["val"])
            if held_out := _held_out(scored.run):
                source, method = held_out, summary.HELD_OUT
        if isinstance(source, int | float | None):
            raise InputError(f"There are no {split} images to score. Give --data.{split} FOLDER.")
        arguments |= {"train": None, "val": 0, "test": None, split: source}
        data = ImageDataModule(**arguments)
        with tempfile.TemporaryDirectory() as elsewhere:  # scoring writes nothing unless a logger is named
            trainer_arguments = cli.trainer_arguments() | {"enable_progress_bar": False, "enable_checkpointing": None}
            trainer_arguments["logger"] = trainer_arguments["logger"] or False
            trainer = cli.new_trainer(
                trainer_arguments | {"default_root_dir": trainer_arguments["default_root_dir"] or elsewhere}
            )
            getattr(trainer, command)(scored.model, data, verbose=False)
    feed = data.feeds[command]
    assert isinstance(feed, Feed)
    if split not in scored.model.scores:
        raise InputError(f"No batch was scored. Check trainer.limit_{split}_batches.")
    seen = feed.count_among(split, folder.learnt_from(scored.run, scored.joined))
    return summary.figures(split, scored.model.scores[split], method, seen)


def _from_run(run: str, cli: FinetuneCLI) -> _Scored:
    saved = SavedModel(run)
    architecture = saved.architecture
    if not cli.settings["trust_code"]:
        architecture.require_trust(saved.folder)
    cache = {name: cli.settings["model"][name] for name in ("cache", "cache_limit")}
    with assembly.restoring(architecture):
        model = TransferLearningModel(saved.backbone(), architecture.classes, head=architecture.head, **cache)
    saved.loaded(model.fc, saved.head_state)
    settings = _stored_config(saved.folder).get(
        "model", {"backbone": architecture.backbone.name, "head": plain(architecture.head)}
    )
    return _Scored(
        model, settings, saved.folder, bool((folder.read_summary(saved.folder).get("val") or {}).get("joined"))
    )


def _from_checkpoint(cli: FinetuneCLI) -> _Scored:
    path = Path(cli.settings["ckpt_path"]).expanduser()
    checkpoint, _ = read_checkpoint(path)
    # Code that the user's own config names has been imported already, at their word.
    named = json.dumps(cli.settings["model"])
    trusted = cli.settings["trust_code"] or all(path in named for path in foreign_code(checkpoint["hyper_parameters"]))
    cache = {name: cli.settings["model"][name] for name in ("cache", "cache_limit")}
    model = TransferLearningModel.load_from_checkpoint(path, "cpu", trust_code=trusted, **cache)
    return _Scored(model, checkpoint["hyper_parameters"], path.parent.parent, checkpoint["saw_validation"])


def _refuse_contradictions(cli: FinetuneCLI, flags: Sequence[str], stored: dict[str, Any]) -> None:
    """The model is what it is, so a setting that asks for another cannot be honoured."""
    given, defaults = (
        config.flattened(each["model"], "model") for each in (cli.settings, cli.as_plain(cli.parser.get_defaults()))
    )
    named = {flag.partition("=")[0].removeprefix("--") for flag in flags}
    asked = {key: value for key, value in given.items() if key in named or value != defaults.get(key)}
    if changed := config.differing_keys(asked, config.flattened(stored, "model")):
        raise InputError(
            f"The model was trained with another {some(changed)}, which scoring cannot change. Leave it out."
        )


def _stored_config(run: Path) -> dict[str, Any]:
    try:
        stored = config.from_yaml((run / folder.CONFIG).read_text(encoding="utf-8"))
    except FileNotFoundError:
        return {}
    except Exception as error:
        raise InputError(f"{run / folder.CONFIG} is damaged. Copy it again from the original.") from error
    return stored if isinstance(stored, dict) else {}


def _held_out(run: Path) -> Listing | None:
    """The very images that the run held out, whatever has been added to the data since."""
    rows = folder.listed_images(run, "val")
    return Listing([row["path"] for row in rows], [row["label"] for row in rows]) if rows else None
