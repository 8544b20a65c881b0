"""One process's part in a run: building the model, training it, and saving what is kept."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from torch import Tensor

from finetune import run_folder
from finetune.config.serialize import to_yaml
from finetune.errors import InputError, TrainingError, join_names
from finetune.inference.saved_model import save_model
from finetune.runs import config, evidence, folder, lightning_loops
from finetune.runs.auto_backbone import best_backbone
from finetune.runs.budget import TimeBudget
from finetune.runs.parsing import FinetuneCLI
from finetune.runs.recording import Curves, EpochLines
from finetune.runs.resuming import Origin, asked_of_trainer
from finetune.runs.selection import Candidate, Selection
from finetune.runs.stopping import LastCheckpoint, SeededSteps, StopRequests
from finetune.runs.summary import Summary
from finetune.runs.tracking import Trackers
from finetune.training import assembly
from finetune.training.checkpoint_files import read_checkpoint
from finetune.training.datamodule import ImageDataModule
from finetune.training.feed import Feed
from finetune.training.module import TransferLearningModel
from finetune.training.vitals import NotFiniteError
from finetune.utils import distributed, files
from finetune.utils.console import note, warn
from finetune.utils.units import parse_seconds

_EPOCHS_AFTER_SOLVING = 3
_EPOCHS_FOR_A_HEAD = 20
_EPOCHS_FOR_A_BACKBONE = 10


class TrainingRun(pl.Callback):
    """As a callback, it records the run's settings and images as soon as they are known."""

    def __init__(
        self,
        cli: FinetuneCLI,
        changed: Sequence[str],
        data: ImageDataModule,
        trainer: pl.Trainer,
        bars: bool,
        curves: Curves,
        stops: StopRequests,
        started: float,
    ) -> None:
        self.cli, self.data, self.trainer, self.curves, self.out = cli, data, trainer, curves, curves.folder
        given = cli.settings["time_budget"]
        seconds = None if given is None else parse_seconds(given, "time_budget")
        path = (
            self.out / run_folder.LAST
            if distributed.on_rank_zero((self.out / run_folder.LAST).is_file)
            else cli.settings["ckpt_path"]
        )
        self.origin = Origin(Path(path).expanduser(), cli.settings, changed) if path else None
        if cli.section("model")["backbone"] == "auto":
            chosen = (
                self.origin.architecture.backbone.name if self.origin else best_backbone(cli, data, trainer, seconds)
            )
            cli.settings["model"]["backbone"] = chosen
            pl.seed_everything(verbose=False)  # as if it had been named
        self.model = self._model()
        if self.origin:
            curves.rows = self.origin.run.get("curves", {})
        self.summary = Summary(self.model, self.out, started, self.origin.run.get("seconds", 0) if self.origin else 0)
        self.summary.end_phase("starting")
        self.reports = cli.settings["report"]
        self.selection = Selection(self.model, curves)
        self.trackers = Trackers(trainer, self.out)
        lightning_loops.leave_logging_settings_to_us(self.model)
        self._is_recorded = False
        self.last: LastCheckpoint | None = None
        if cli.section("trainer")["enable_checkpointing"] is not False:
            self.last = LastCheckpoint(self.model, self.out / run_folder.LAST, stops, curves, self.summary.started)
            self.last.attach(trainer)
        own = [self, SeededSteps(self.model), self.selection, EpochLines(curves, bars), *filter(None, [self.last])]
        epochs = self._automatic_epochs() if cli.section("trainer")["max_epochs"] is None else trainer.max_epochs
        root = None if cli.section("trainer")["default_root_dir"] else str(self.out)
        lightning_loops.set_up(trainer, epochs, root, own)
        if seconds:
            self._keep_to(seconds, started)

    def run(self) -> folder.Run:
        try:
            self._train_and_save()
        except BaseException:
            self.trackers.fail()
            raise
        self.trackers.finish(self.summary.content)
        return folder.Run(self.out, self.summary.content)

    def _train_and_save(self) -> None:
        model, trainer, out = self.model, self.trainer, self.out
        if self.origin:
            self.origin.announce(self.cli.settings, trainer)
        try:
            trainer.fit(model, self.data, ckpt_path=self.origin.path if self.origin else None, weights_only=True)
        except NotFiniteError as error:
            raise TrainingError(f"{error}\n{self._rescue()}".strip()) from error
        finally:
            lightning_loops.end_workers(trainer)
        model.to(trainer.strategy.root_device)
        self._record()
        if self.last and not distributed.on_rank_zero(self.last.path.exists):
            self.last.save()
        self.summary.end_phase("epochs")
        kept = self.selection.finish()
        self._explain(kept)
        self._keep_a_better_earlier_model(kept)
        if self.reports:
            evidence.learn_what_is_known(self.feed)
        self._save_model()
        if self.last:
            trainer.save_checkpoint(out / run_folder.BEST, weights_only=True)
        self.summary.end_phase("solving and saving")
        self.summary.write(kept, self.selection.start, "testing")  # the run is whole before the test images are touched
        scored = {} if self.selection.val_outputs is None else {"val": (self.feed, self.selection.val_outputs)}
        if self.data.has("test"):
            trainer.test(model, self.data, verbose=False)
            model.to(trainer.strategy.root_device)
            test = self.data.feeds.get("test")
            if isinstance(test, Feed) and model.scores.get("test", {}).get("images") == len(test.images.test):
                scored["test"] = test, test.outputs("test")
            self.summary.end_phase("testing")
            self.summary.write(kept, self.selection.start, "testing")
        if self.reports:
            self._report(scored)
        self.summary.finish()

    def _save_model(self) -> None:
        def save() -> None:
            for name in (run_folder.REPORT, run_folder.SCORED, run_folder.MISTAKES):  # they would be an earlier model's
                (self.out / name).unlink(missing_ok=True)
            save_model(self.model, self.out)
            for path in filter(Path.exists, (self.out / "model.onnx", self.out / "model.pt2")):
                warn(f"{path} is the model from before the run was resumed. Run `finetune export` again.")

        distributed.on_rank_zero(save)

    def _report(self, scored: dict[str, tuple[Feed, Tensor]]) -> None:
        if not (self.model.plan.trains_backbone and self.trainer.global_step):
            evidence.write_suspects(self.out, self.feed)

        def write() -> None:
            if self.origin:
                evidence.inherit_suspects(self.out, self.origin.path.parent.parent)
            evidence.write_scored(self.out, scored)
            evidence.write_batch(self.out, self.feed)
            evidence.write_page(self.out, [self.feed, *(feed for feed, _ in scored.values())])

        distributed.on_rank_zero(write)
        self.summary.end_phase("the report")

    @property
    def feed(self) -> Feed:
        assert self.model.feed
        return self.model.feed

    def on_load_checkpoint(self, trainer: Any, _model: pl.LightningModule, checkpoint: dict[str, Any]) -> None:
        if self.origin:
            self.origin.adapt(checkpoint, trainer.callbacks)

    def on_save_checkpoint(self, _trainer: Any, _model: pl.LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["trainer_settings"] = asked_of_trainer(self.cli.settings, self.trainer)

    def on_fit_start(self, _trainer: pl.Trainer, _model: pl.LightningModule) -> None:
        self.feed.learnt_earlier = self.summary.learnt_earlier(joined=True)
        if self.origin:
            self.origin.check_data(self.feed)
        else:
            self._record_settings()

    def on_train_start(self, trainer: pl.Trainer, _model: pl.LightningModule) -> None:
        if self.origin:
            self.origin.check_epoch(self.feed, trainer)
        self._record()
        if self.reports and self.model.plan.trains_backbone and not self.origin:
            evidence.write_suspects(self.out, self.feed)
        self.summary.end_phase("reading images and features")

    def _record(self) -> None:
        """A resumed run's folder stays as it was until nothing more can be refused."""
        if not self._is_recorded:
            self.summary.withdraw()
            self._record_settings()
            distributed.on_rank_zero(lambda: folder.write_lists(self.out, [self.feed]))
            distributed.on_rank_zero(
                lambda: self.trackers.start(self._settings(), lambda: evidence.batch_picture(self.feed))
            )
        self._is_recorded = True

    def _settings(self) -> dict[str, Any]:
        return config.resolved(self.cli.settings, self.cli.objects, self.model, self.data)

    def _record_settings(self) -> None:
        text = to_yaml(self._settings())
        distributed.on_rank_zero(lambda: files.write_text(self.out / run_folder.CONFIG, text))

    def _model(self) -> TransferLearningModel:
        arguments, classes = self.cli.section("model"), self.data.classes
        if self.origin is None:
            return TransferLearningModel(classes=classes, **arguments)
        architecture, stored = self.origin.architecture, self.origin.arguments
        if set(classes) != set(architecture.classes):
            odd = join_names(sorted(set(classes) ^ set(architecture.classes)))
            raise InputError(f"The data is not what the run was trained on: the classes differ in {odd}.")
        if arguments["backbone"] is None:  # only code that the user names is imported
            architecture.require_trust(self.origin.path)
        arguments["head"] = stored["head"]
        if isinstance(arguments["rates"], dict) and arguments["rates"]["backbone"] == "auto":
            arguments["rates"] = arguments["rates"] | {"backbone": stored["rates"]["backbone"]}
        with assembly.restoring(architecture):
            return TransferLearningModel(classes=classes, **arguments)

    def _automatic_epochs(self) -> int | None:
        plan, trainer = self.model.plan, self.trainer
        if trainer.max_steps != -1:  # as `fast_dev_run` sets it too
            return trainer.max_epochs
        epochs = _EPOCHS_AFTER_SOLVING if self.model.settings.head.solve else _EPOCHS_FOR_A_HEAD
        if plan.trains_backbone:
            epochs = max(_EPOCHS_FOR_A_BACKBONE, max(plan.stage_epochs, default=0) + _EPOCHS_FOR_A_BACKBONE // 2)
        return max(epochs, trainer.min_epochs or 0)

    def _keep_to(self, seconds: float, started: float) -> None:
        trainer = self.trainer
        if self.data.epoch_batches:
            note("time_budget: following its plan in data.epoch_batches. To plan anew, set that to null.")
            return
        if (trainer.max_epochs or 0) < 1 or trainer.max_steps != -1 or trainer.limit_train_batches != 1.0:
            raise InputError(
                "time_budget decides how many batches each epoch gets.\n"
                "It needs trainer.max_epochs above 0, and neither max_steps nor limit_train_batches."
            )
        test_images = self.data.sources.listing("test").images if self.data.has("test") else []
        budget = TimeBudget(self.model, seconds, started, test_images, self.reports)
        lightning_loops.set_up(trainer, trainer.max_epochs, None, [budget])

        def pace(*asked: Any) -> None:
            self.data.epoch_batches = budget.plan(*asked)
            self._record_settings()

        self.data.pace = pace

    def _rescue(self) -> str:
        """After a NaN, save the best model from before it, and say what there is."""
        if self.summary.earlier:
            return f"{self.out} keeps the model from when it finished before. `--resume` takes a lower rate."
        kept, last = self.selection.restore_leader(), self.out / run_folder.LAST
        if kept is None and distributed.on_rank_zero(last.is_file):
            checkpoint, _ = read_checkpoint(last)
            self.model.load_state_dict(checkpoint["state_dict"])
            kept = Candidate(checkpoint["epoch"], None)
        if kept is None:
            return ""
        self._save_model()
        self.summary.write(kept, self.selection.start, "failed")
        return f"{self.out} keeps the last good model: {kept.description}. `--resume` takes a lower rate."

    def _keep_a_better_earlier_model(self, kept: Candidate) -> None:
        """Training on is no promise of a better model, and the one from before is in no checkpoint."""
        metric, before = self.feed.main_metric, self.summary.earlier.get("val") or {}
        if kept.scores and before.get(metric, -math.inf) > kept.scores[metric]:
            aside = distributed.on_rank_zero(lambda: folder.set_aside(self.out))
            warn(f"The model from before it was resumed validated better ({before[metric]:.3f}). It is now in {aside}.")

    def _explain(self, kept: Candidate) -> None:
        unbeaten = kept.epoch is None and kept.scores and self.trainer.global_step
        note(f"Keeping {kept.description}{', as no epoch was clearly better on validation' if unbeaten else ''}.")
        settings, views = self.model.settings, self.feed.views
        # What a user would expect to shape a head on a frozen backbone, but the solver does not see.
        given = {
            "model.loss": settings.loss,
            "model.label_smoothing": settings.label_smoothing,
            "model.extra_losses": settings.extra_losses,
            "model.distill": settings.distill.teacher,
            "data.augment": views.augmenter.is_random or views.mixes,
        }
        idle = [key for key, value in given.items() if value]
        if unbeaten and kept.tuning and idle and not self.model.plan.trains_backbone:
            warn(
                f"{join_names(idle)} shaped only the epochs, not the solved head. "
                "For that, set model.head.solve: false."
            )
