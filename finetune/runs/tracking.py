"""What the user's own loggers get beside the curves: the config, a training batch, and the final figures."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
from PIL import Image
from pytorch_lightning.core.saving import save_hparams_to_yaml
from pytorch_lightning.loggers import Logger, MLFlowLogger, TensorBoardLogger

from finetune import run_folder
from finetune.config.serialize import to_yaml
from finetune.errors import first_line
from finetune.runs import config
from finetune.runs.recording import Curves
from finetune.utils.console import warn


class Trackers:
    """The run folder holds all of this too, so a logger that refuses it does not end the run."""

    def __init__(self, trainer: pl.Trainer, out: Path) -> None:
        self.trainer, self.out = trainer, out
        self.loggers = [each for each in trainer.loggers if not isinstance(each, Curves) and trainer.is_global_zero]

    def start(self, settings: Mapping[str, Any], batch: Callable[[], Image.Image]) -> None:
        # A logger's own arguments may hold a password.
        settings = {**settings, "trainer": {k: v for k, v in settings["trainer"].items() if k != "logger"}}
        text, step = to_yaml(settings), self.trainer.global_step

        def log(logger: Logger) -> None:
            if isinstance(logger, TensorBoardLogger):
                logger.experiment.add_text("config", "".join(f"    {line}\n" for line in text.splitlines()), step)
                logger.experiment.add_image("training batch", np.array(batch()), step, dataformats="HWC")
            elif isinstance(logger, MLFlowLogger):
                logger.experiment.log_text(logger.run_id, text, run_folder.CONFIG)
                logger.experiment.log_image(logger.run_id, batch(), "training-batch.png")
            logger.log_hyperparams(config.flattened(settings) | {"out": str(self.out.absolute())})
            if isinstance(logger, TensorBoardLogger):  # it writes this file once, and has done so while it was empty
                save_hparams_to_yaml(f"{logger.log_dir}/{logger.NAME_HPARAMS_FILE}", logger.hparams)

        self._for_each(log)

    def finish(self, summary: Mapping[str, Any]) -> None:
        """The curves end with the last epoch, which need not be the model that was kept."""
        figures = {
            f"kept_{split}_{name}": value
            for split in ("val", "test")
            for name, value in (summary[split] or {}).items()
            if type(value) in (int, float)
        }

        def log(logger: Logger) -> None:
            logger.log_metrics(figures, self.trainer.global_step)
            if isinstance(logger, MLFlowLogger):
                for path in filter(Path.is_file, (self.out / run_folder.SUMMARY, self.out / run_folder.REPORT)):
                    logger.experiment.log_artifact(logger.run_id, str(path))
            logger.finalize("success")

        self._for_each(log)

    def fail(self) -> None:
        """Lightning reports success when the epochs end, which is before there is a model."""
        self._for_each(lambda logger: logger.finalize("failed"))

    def _for_each(self, log: Callable[[Logger], None]) -> None:
        for logger in self.loggers:
            try:
                log(logger)
            except Exception as error:  # each library has errors of its own
                warn(f"{type(logger).__name__} did not take everything ({first_line(error)}). It is in {self.out}.")
