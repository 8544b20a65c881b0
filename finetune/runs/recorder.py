"""Writing into the run folder: the config and the lists while training goes on, and the model at its end."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from finetune import run_folder
from finetune.config.run import RunConfig
from finetune.config.serialize import to_yaml
from finetune.inference.checkpoint import read_checkpoint
from finetune.inference.saved_model import save_model
from finetune.runs import artifacts, kfold, resume
from finetune.runs.build import resolve_config
from finetune.runs.folder import set_model_aside
from finetune.runs.loggers import MetricsCSV, UserLoggers
from finetune.runs.model_selection import Candidate, ModelSelection
from finetune.runs.stored_images import Decoding
from finetune.runs.summary import PhaseTimer, Summary
from finetune.training.datamodule import find_datamodule
from finetune.training.module import TransferLearningModel
from finetune.utils import distributed, files
from finetune.utils.console import warn

_FILES_ABOUT_THE_MODEL = (
    run_folder.REPORT,
    run_folder.SCORED,
    run_folder.OUT_OF_FOLD,
    run_folder.LEAKS,
    run_folder.MISTAKES,
)


class RunRecorder(pl.Callback):
    """Records each thing as soon as it is known, so that a run which is stopped can be resumed and inspected."""

    def __init__(
        self,
        config: RunConfig,
        folder: Path,
        model: TransferLearningModel,
        trainer: pl.Trainer,
        metrics_csv: MetricsCSV,
        resume_state: resume.ResumeState | None,
        started: float,
    ) -> None:
        self.config = config
        self.model = model
        self.trainer = trainer
        self.metrics_csv = metrics_csv
        self.folder = folder
        self.is_resumed = resume_state is not None

        run_state = resume_state.run_state if resume_state else {}
        metrics_csv.rows = run_state.get("curves", {})
        self.timer = PhaseTimer(started, run_state.get("seconds", 0))
        self.summary = Summary(model, self.folder, self.timer)
        self.user_loggers = UserLoggers(trainer, self.folder)
        self._has_recorded_start = False

    # ---- During training

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not self.is_resumed:  # a resumed run's folder stays as it was until nothing more can be refused
            self.write_config()

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.metrics_csv.epoch = trainer.current_epoch
        self.record_start()
        data = find_datamodule(trainer)
        if data and self.config.report and self.model.freeze_plan.trains_backbone and not self.is_resumed:
            artifacts.write_label_issues(self.folder, data)  # while the backbone is still untouched
        self.timer.end_phase("reading images and features")

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.metrics_csv.epoch = trainer.current_epoch

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint["trainer_settings"] = resume.describe_ending(self.config, trainer)
        checkpoint["run"] = {
            "curves": self.metrics_csv.rows,
            "seconds": self.timer.seconds,
            "precision": trainer.precision,
            "stopped_early": trainer.should_stop,
            "epoch_shape": resume.describe_epoch(trainer),
        }

    def write_config(self) -> dict[str, Any]:
        """Write `config.yaml` with what each `auto` has become, and return its content."""
        data = find_datamodule(self.trainer)
        if data:
            data.plan_fit()  # the config is written before `PrepareData` runs, so that a stop during that can resume
        stored = resolve_config(self.config, self.model, self.trainer).to_stored()
        distributed.on_rank_zero(partial(files.write_text, self.folder / run_folder.CONFIG, to_yaml(stored)))
        return stored

    def update_config(self) -> None:
        """Write the config again, unless it is that of a resumed run which may still be refused."""
        if self._has_recorded_start or not self.is_resumed:
            self.write_config()

    def record_start(self) -> None:
        """Write the config and the lists of images, and tell the user's loggers. Only the first call does anything."""
        if self._has_recorded_start:
            return
        self._has_recorded_start = True
        self.summary.mark_resumed()
        stored = self.write_config()
        data = find_datamodule(self.trainer)
        draw_batch = None
        if data:
            distributed.on_rank_zero(partial(artifacts.write_image_lists, self.folder, [data.prepare("fit")]))
            if self.config.folds:
                decoding = Decoding.of_model(self.model.architecture, self.model.settings)
                kfold.list_images_to_fold(self.folder, self.config.folds, data.sources.has("val"), decoding)
            draw_batch = partial(artifacts.draw_training_batch, data)
        distributed.on_rank_zero(partial(self.user_loggers.log_start, stored, draw_batch))

    # ---- After training

    def save_model(self, saved: Candidate, metric: str) -> None:
        """Write the model. One from before the run was resumed is set aside if it validated better."""
        earlier_score = (self.summary.before_resuming.get("val") or {}).get(metric, -math.inf)
        if saved.scores and earlier_score > saved.scores[metric]:
            aside = distributed.on_rank_zero(partial(set_model_aside, self.folder))
            warn(f"The model from before it was resumed validated better ({earlier_score:.3f}). It is now in {aside}.")
        distributed.on_rank_zero(self._replace_model)

    def _replace_model(self) -> None:
        for name in _FILES_ABOUT_THE_MODEL:
            (self.folder / name).unlink(missing_ok=True)
        save_model(self.model, self.folder)
        for pattern in ("model*.onnx", "model*.pt2", "hub"):
            for export in sorted(self.folder.glob(pattern)):
                warn(f"{export} is the model from before the run was resumed. Run `finetune export` again.")

    def save_last_good_model(self, selection: ModelSelection) -> str:
        """After a NaN, save the best model from before it. Return a sentence that says what the folder holds."""
        advice = "`--resume` takes a lower learning rate."
        if self.summary.before_resuming:
            return f"{self.folder} keeps the model from when it finished before. {advice}"
        best = selection.restore_best()
        last = self.folder / run_folder.LAST
        if best is None and distributed.on_rank_zero(last.is_file):
            checkpoint, _ = read_checkpoint(last)
            self.model.load_state_dict(checkpoint["state_dict"])
            best = Candidate(checkpoint["epoch"], None)
        if best is None:
            return ""
        self.save_model(best, selection.metric)
        self.summary.write(best, selection.initial, "failed")
        return f"{self.folder} keeps the last good model: {best.description}. {advice}"
