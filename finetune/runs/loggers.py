"""Logging a run: its own `metrics.csv`, and what the user's loggers get besides the curves."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
from PIL import Image
from pytorch_lightning.core.saving import save_hparams_to_yaml
from pytorch_lightning.loggers import Logger, MLFlowLogger, TensorBoardLogger

from finetune import run_folder
from finetune.config.run import flatten
from finetune.config.serialize import to_plain, to_yaml
from finetune.errors import TrainingError, first_line
from finetune.utils import distributed, files
from finetune.utils.console import warn


class MetricsCSV(Logger):
    """Writes `metrics.csv`, with one row for each epoch. The model before training, if it was scored, is epoch -1."""

    folder: Path  # it is set once the run has claimed one

    def __init__(self) -> None:
        super().__init__()
        self.epoch = 0  # of the values that are logged without one
        self.rows: dict[int, dict[str, float]] = {}
        self._has_unsaved_rows = False

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(getattr(self, "folder", ""))

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """Do nothing, as `config.yaml` holds them."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        values = {name: value for name, value in metrics.items() if name != "epoch" and not name.startswith("test_")}
        if values:
            epoch = int(metrics.get("epoch", self.epoch))
            self.rows.setdefault(epoch, {}).update(to_plain(values))
            self._has_unsaved_rows = True

    def save(self) -> None:
        if not self._has_unsaved_rows or distributed.rank() != 0:
            return
        names = {name for row in self.rows.values() for name in row}
        columns = sorted(names, key=lambda name: (not name.startswith(("train_", "val_")), name))
        lines = []
        for epoch, row in self.rows.items():
            lines.append([epoch, *(_round(row.get(name)) for name in columns)])
        path = self.folder / run_folder.METRICS
        try:
            files.write_csv(path, ["epoch", *columns], lines)
            self._has_unsaved_rows = False
        except TrainingError as error:
            if not isinstance(error.__cause__, PermissionError):
                raise
            # Windows cannot replace a file that is open in a spreadsheet, which is no reason to stop training.
            warn(f"Cannot update {path}. If another program has it open, close it.", once=True)

    def finalize(self, status: str) -> None:
        self.save()


def _round(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.6g}")


class UserLoggers:
    """Sends the config, a training batch and the final metrics to the loggers of `trainer.logger`.

    The run folder holds all of this too, so a logger that fails does not end the run.
    """

    def __init__(self, trainer: pl.Trainer, folder: Path) -> None:
        self.trainer = trainer
        self.folder = folder
        self.loggers = []
        if trainer.is_global_zero:
            self.loggers = [logger for logger in trainer.loggers if not isinstance(logger, MetricsCSV)]

    def log_start(self, config: Mapping[str, Any], draw_batch: Callable[[], Image.Image] | None) -> None:
        # A logger's own arguments may hold a password.
        trainer_settings = {name: value for name, value in config["trainer"].items() if name != "logger"}
        config = {**config, "trainer": trainer_settings}
        text = to_yaml(config)
        step = self.trainer.global_step

        def log(logger: Logger) -> None:
            if isinstance(logger, TensorBoardLogger):
                as_code_block = "".join(f"    {line}\n" for line in text.splitlines())
                logger.experiment.add_text("config", as_code_block, step)
                if draw_batch:
                    logger.experiment.add_image("training batch", np.array(draw_batch()), step, dataformats="HWC")
            elif isinstance(logger, MLFlowLogger):
                logger.experiment.log_text(logger.run_id, text, run_folder.CONFIG)
                if draw_batch:
                    logger.experiment.log_image(logger.run_id, draw_batch(), "training-batch.png")
            logger.log_hyperparams(flatten(config) | {"out": str(self.folder.absolute())})
            if isinstance(logger, TensorBoardLogger):  # it writes this file once, and has done so while it was empty
                save_hparams_to_yaml(f"{logger.log_dir}/{logger.NAME_HPARAMS_FILE}", logger.hparams)

        self._for_each(log)

    def log_success(self, summary: Mapping[str, Any]) -> None:
        """Log the saved model's metrics. The curves end with the last epoch, which need not be that model."""
        metrics = {}
        for split in ("val", "cv", "test"):
            for name, value in (summary[split] or {}).items():
                if type(value) in (int, float):
                    metrics[f"kept_{split}_{name}"] = value

        def log(logger: Logger) -> None:
            logger.log_metrics(metrics, self.trainer.global_step)
            if isinstance(logger, MLFlowLogger):
                for name in (run_folder.SUMMARY, run_folder.REPORT):
                    if (self.folder / name).is_file():
                        logger.experiment.log_artifact(logger.run_id, str(self.folder / name))
            logger.finalize("success")

        self._for_each(log)

    @contextmanager
    def reporting_failure(self) -> Iterator[None]:
        """Lightning reports success when the epochs end, which is before there is a model."""
        try:
            yield
        except BaseException:
            self._for_each(lambda logger: logger.finalize("failed"))
            raise

    def _for_each(self, log: Callable[[Logger], None]) -> None:
        for logger in self.loggers:
            try:
                log(logger)
            except Exception as error:  # each library has errors of its own
                name = type(logger).__name__
                warn(f"{name} did not take everything ({first_line(error)}). It is in {self.folder}.")
