"""A fit, from parsed settings to a finished run folder."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import ProgressBar
from pytorch_lightning.plugins import CheckpointIO

from finetune import files
from finetune.console import note, warn
from finetune.data.labelled import LabelledImages
from finetune.errors import InputError, some
from finetune.inference.saved import run_folder_of, save_model
from finetune.runs import config, folder, summary
from finetune.runs.budget import TimeBudget
from finetune.runs.lightning_noise import honest_exits, quiet_lightning
from finetune.runs.parsing import FinetuneCLI
from finetune.runs.recording import AtomicCheckpointIO, Curves, EpochLines, LastCheckpoint
from finetune.runs.selection import Selection
from finetune.training import assembly
from finetune.training.checkpoint_files import read_checkpoint
from finetune.training.datamodule import ImageDataModule
from finetune.training.feed import Feed
from finetune.training.module import TransferLearningModel
from finetune.units import parse_seconds

_EPOCHS_AFTER_SOLVING = 3
_EPOCHS_FOR_A_HEAD = 20
_EPOCHS_FOR_A_BACKBONE = 10


def fit_run(
    args: Sequence[str], overrides: Mapping[str, Any] | None = None, started: float | None = None
) -> folder.Run:
    """`started` is a `time.perf_counter()` reading from which the run's time and its budget count."""
    started = time.perf_counter() if started is None else started
    with quiet_lightning(), honest_exits():
        cli = FinetuneCLI("fit", args, overrides)
        data = ImageDataModule(**cli.section("data"))
        for split in filter(data.has, ("val", "test")):
            # Refused now, if it is going to be.
            LabelledImages({split: data.sources.listing(split)}, data.classes, data.sources.task)
        data.sources.listing("train")
        out = folder.claim(cli.settings["out"], data.train)
        try:
            return _Fit(cli, data, out, started).run()
        except BaseException:
            folder.release(out)
            raise


class _Fit(pl.Callback):
    """As a callback, it records the run's settings and images as soon as they are known."""

    def __init__(self, cli: FinetuneCLI, data: ImageDataModule, out: Path, started: float) -> None:
        self.cli, self.data, self.out, self.started = cli, data, out, started
        given = cli.settings["time_budget"]
        seconds = None if given is None else parse_seconds(given, "time_budget")
        self.curves, classes = Curves(out), data.classes
        self._resumed_on: tuple[str, Any] | None = None
        self.trainer = self._trainer()
        self.model = self._model(classes)
        self.selection = Selection(self.model, self.curves)
        own: list[pl.Callback] = [self, self.selection]
        if cli.config.trainer.max_epochs is None and "max_epochs" not in cli.objects.get("trainer", {}):
            self.trainer.fit_loop.max_epochs = self._automatic_epochs()
        self.budget = self._budget(seconds) if seconds else None
        own += [self.budget] if self.budget else []
        self.trainer.callbacks[:0] = own  # type: ignore[attr-defined]

    def run(self) -> folder.Run:
        model, trainer, out = self.model, self.trainer, self.out
        trainer.fit(model, self.data, ckpt_path=self.cli.settings["ckpt_path"], weights_only=True)
        model.to(trainer.strategy.root_device)
        kept = self.selection.finish()
        unbeaten = kept.epoch is None and kept.scores and trainer.global_step
        note(f"Keeping {kept.description}{', as no epoch was clearly better on validation' if unbeaten else ''}.")
        if unbeaten and kept.tuning and (idle := self._settings_of_epochs()):
            warn(f"{some(idle)} shaped only the epochs, not the solved head. For that, set model.head.solve: false.")
        save_model(model, out)
        skipped = folder.write_lists(out, [self.feed])
        if self._checkpoints:
            if not (out / folder.CHECKPOINTS / "last.ckpt").exists():
                trainer.save_checkpoint(out / folder.CHECKPOINTS / "last.ckpt", weights_only=False)
            trainer.save_checkpoint(out / folder.CHECKPOINTS / "best.ckpt", weights_only=True)

        report: dict[str, Any] = {
            "format_version": summary.FORMAT_VERSION,
            "task": model.task.name,
            "backbone": model.architecture.backbone.name,
            "licence": model.architecture.backbone.licence,
            "classes": len(model.classes),
            "train": {"images": len(self.feed.images.train)},
            "val": self._validation(kept.scores) if kept.scores else None,
            "test": None,
            "kept": kept.description,
            "start": self.selection.start.scores if self.selection.start else None,
            "frozen_tensors_verified": model.verified_frozen,
            "skipped": skipped,
            **({"batches_per_epoch": list(self.budget.batches.values())} if self.budget else {}),
            **summary.environment(trainer.strategy.root_device),
        }
        self._write(report)  # the run is whole before the test images are touched
        if self.data.has("test"):
            report |= self._test()
            self._write(report)
        return folder.Run(out, report)

    @property
    def feed(self) -> Feed:
        assert self.model.feed
        return self.model.feed

    def on_fit_start(self, _trainer: pl.Trainer, _model: pl.LightningModule) -> None:
        settings = config.resolved(self.cli.settings, self.cli.objects, self.model, self.data)
        files.write_text(self.out / folder.CONFIG, config.to_yaml(settings))
        if self._earlier:
            self.feed.learnt_earlier = folder.learnt_from(self._earlier, folder.joined_validation(self._earlier))

    def on_train_start(self, _trainer: pl.Trainer, _model: pl.LightningModule) -> None:
        if self._resumed_on not in (None, (self.feed.split_digest, self.feed.size)):
            raise InputError(
                "ckpt_path: the images, their split or their size are not those that the checkpoint was trained on.\n"
                "Use its run's config.yaml and data, or start a new run from it with model.init_from."
            )
        folder.write_lists(self.out, [self.feed])

    def _trainer(self) -> pl.Trainer:
        arguments = self.cli.trainer_arguments()
        callbacks, loggers, plugins = (arguments[name] for name in ("callbacks", "logger", "plugins"))
        own_bar = any(isinstance(each, ProgressBar) for each in callbacks)
        callbacks.append(EpochLines(self.curves, bars=arguments["enable_progress_bar"] is not False and not own_bar))
        self._checkpoints = arguments["enable_checkpointing"] is not False
        callbacks += [LastCheckpoint(self.out)] if self._checkpoints else []
        plugins += [] if any(isinstance(each, CheckpointIO) for each in plugins) else [AtomicCheckpointIO()]
        arguments |= {"callbacks": callbacks, "logger": [*loggers, self.curves], "plugins": plugins}
        arguments |= {"enable_progress_bar": own_bar, "default_root_dir": arguments["default_root_dir"] or self.out}
        return self.cli.new_trainer(arguments)

    def _model(self, classes: list[str]) -> TransferLearningModel:
        arguments, path = self.cli.section("model"), self.cli.settings["ckpt_path"]
        if path is None:
            return TransferLearningModel(classes=classes, **arguments)
        checkpoint, architecture = read_checkpoint(path)
        if "optimizer_states" not in checkpoint or checkpoint["saw_validation"]:
            raise InputError(f"ckpt_path: {path} is a finished model. Go on from last.ckpt, or use model.init_from.")
        given, stored = (
            config.flattened(each, "model") for each in (self.cli.settings["model"], checkpoint["hyper_parameters"])
        )
        if changed := config.differing_keys(given, stored):
            raise InputError(
                f"ckpt_path: the checkpoint was trained with another {some(changed)}, which cannot change midway.\n"
                "Add --config with its run's config.yaml, or start a new run from it with model.init_from."
            )
        self._resumed_on = checkpoint["split_digest"] and (checkpoint["split_digest"], architecture.image_size)
        if arguments["backbone"] is None:  # only code that the user names is imported
            architecture.require_trust(path)
        arguments |= {name: checkpoint["hyper_parameters"][name] for name in ("head", "rates")}
        with assembly.restoring(architecture):
            return TransferLearningModel(classes=classes, **arguments)

    def _automatic_epochs(self) -> int | None:
        plan, trainer = self.model.plan, self.trainer
        if trainer.max_steps != -1:  # as `fast_dev_run` sets it too
            return trainer.max_epochs
        epochs = _EPOCHS_AFTER_SOLVING if self.model.settings.head.solve else _EPOCHS_FOR_A_HEAD
        if plan.ever_changes:
            epochs = max(_EPOCHS_FOR_A_BACKBONE, max(plan.stage_epochs, default=0) + _EPOCHS_FOR_A_BACKBONE // 2)
        return max(epochs, trainer.min_epochs or 0)

    def _budget(self, seconds: float) -> TimeBudget:
        trainer = self.trainer
        if (trainer.max_epochs or 0) < 1 or trainer.max_steps != -1 or trainer.limit_train_batches != 1.0:
            raise InputError(
                "time_budget decides how many batches each epoch gets.\n"
                "It needs trainer.max_epochs above 0, and neither max_steps nor limit_train_batches."
            )
        test_images = self.data.sources.listing("test").images if self.data.has("test") else []
        budget = TimeBudget(self.model, seconds, self.started, test_images)
        self.data.pace = budget.batches_for
        return budget

    def _settings_of_epochs(self) -> list[str]:
        """What a user would expect to shape a head on a frozen backbone, but the solver does not see."""
        settings, views = self.model.settings, self.feed.views
        given = {
            "model.loss": settings.loss,
            "model.extra_losses": settings.extra_losses,
            "model.distill": settings.distill.teacher,
            "data.augment": views.augmenter.is_random or views.mixes,
        }
        return [] if self.model.plan.ever_changes else [key for key, value in given.items() if value]

    def _validation(self, scores: dict[str, float]) -> dict[str, Any]:
        joined = self.model.saw_validation
        method = summary.SEPARATE if self.data.has("val") else summary.JOINED if joined else summary.HELD_OUT
        seen = self.feed.count_among("val", self._learnt_from(joined=False))
        figures = summary.figures("validation", scores, method, seen) | {"joined": joined}
        return figures | ({"leaked": self.feed.images.leaked} if self.feed.images.leaked else {})

    def _test(self) -> dict[str, Any]:
        self.trainer.test(self.model, self.data, verbose=False)
        feed = self.data.feeds["test"]
        assert isinstance(feed, Feed)
        seen = feed.count_among("test", self._learnt_from(self.model.saw_validation))
        scores = self.model.scores.get("test")
        test = summary.figures("test", scores, summary.SEPARATE, seen) if scores else None
        return {"test": test, "skipped": folder.write_lists(self.out, [self.feed, feed])}

    def _learnt_from(self, joined: bool) -> set[str]:
        """With what reached this model through the weights of `init_from`."""
        digests = folder.learnt_from(self.out, joined)
        if self._earlier:
            # Only a head learns from a held-out fraction, so one that was solved afresh carries none of that.
            digests |= folder.learnt_from(
                self._earlier, not self.model.tuning and folder.joined_validation(self._earlier)
            )
        return digests

    @property
    def _earlier(self) -> Path | None:
        return run_folder_of(self.model.settings.init_from) if self.model.settings.init_from else None

    def _write(self, report: dict[str, Any]) -> None:
        report["seconds"] = round(time.perf_counter() - self.started, 1)
        files.write_json(self.out / folder.SUMMARY, report)
