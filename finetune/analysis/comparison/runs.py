"""Reads what a comparison needs of a run, without loading its model."""

import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any

from finetune import run_folder
from finetune.analysis.predictions import read_whole_split
from finetune.config.run import RunConfig, check_version, flatten
from finetune.errors import InputError, first_line
from finetune.model.network import Architecture
from finetune.tasks import TASKS

# These do not shape a model, and a logger's arguments may hold a password.
_UNIMPORTANT_KEYS = ("format_version", "report", "trainer.logger", "trainer.default_root_dir", "model.cache")


class ComparedRun:
    """A run folder, or a folder that `finetune test --output` wrote for a run.

    Attributes:
        name: The path as it was given.
        folder: The folder that holds the predictions.
        summary: That folder's `summary.json`.
        run: The folder of the run that trained the model, or a checkpoint that has none.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = os.fspath(path)
        self.folder = run_folder.run_folder_of(path)
        self.summary = self._read_summary()
        self.task = TASKS[self.summary["task"]]
        self._scored_model = run_folder.find_scored_model(self.summary)
        self.run = self.folder
        if self._scored_model is None:
            self.classes = self._read_classes()
            return
        self.run = run_folder.run_behind(self._scored_model)
        self.classes = self.summary["class_names"]
        if run_folder.read_weights_checksum(self.run) != self.summary["weights_sha256"] or not self.run.exists():
            raise InputError(
                f"{self.name} holds the results of {self._scored_model}, which is gone or is another model now.\n"
                "Put it back, or run `finetune test` again."
            )

    @property
    def seconds(self) -> float | None:
        """How long the fit took."""
        return run_folder.read_summary(self.run).get("seconds")

    @property
    def model_bytes(self) -> int | None:
        """The size of the saved weights, or None for a bare checkpoint."""
        weights = self.run / run_folder.WEIGHTS
        return weights.stat().st_size if weights.is_file() else None

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The config by dotted keys, with the defaults of the options that are newer than the run."""
        stored = run_folder.read_config(self.run)
        check_version(stored.get("format_version"))
        settings = flatten(RunConfig().to_stored()) | flatten(stored) if stored else {}
        return {key: value for key, value in settings.items() if not key.startswith(_UNIMPORTANT_KEYS)}

    def read_predictions(self, split: str) -> list[dict[str, str]]:
        """Return a split's predictions, each with its image's digest and group."""
        return read_whole_split(self.folder, self.summary, split)

    def list_seen_images(self, split: str) -> set[str]:
        """Return the digests of the images that the model had been trained on when it predicted this split."""
        if split == "cv":
            return set()  # a run is not cross-validated if its model may have seen the images
        if split == "val" and self._scored_model is None:  # a held-out fraction is scored before it joins the fit
            return run_folder.trained_on(self.run, with_validation=False) | self._inherited_by_validation
        return run_folder.learnt_from(self.run)

    def map_related_images(self) -> dict[str, str]:
        """Map the digest of each image in `leaks.csv` to that of the training image which it is related to."""
        leaks = list(run_folder.rows(self.folder, run_folder.LEAKS))
        if not leaks:
            return {}
        held_out = {row["path"]: row["digest"] for row in run_folder.listed_images(self.folder, "val", "test")}
        splits = run_folder.list_trained_splits(with_validation=True)
        training = {row["path"]: row["digest"] for row in run_folder.listed_images(self.run, *splits)}
        return {held_out.get(leak["path"], ""): training.get(leak["training_path"], "") for leak in leaks}

    @property
    def _inherited_by_validation(self) -> set[str]:
        """The digests of what earlier runs were trained on, if the run counted validation images among them."""
        return run_folder.inherited_by(self.run) if (self.summary["val"] or {}).get("seen") else set()

    def _read_summary(self) -> dict[str, Any]:
        if self.folder.is_file():
            raise InputError(f"{self.name} is a file. Give a run folder, or a folder from `finetune test --output`.")
        if not self.folder.is_dir():
            raise InputError(f"{self.name} does not exist. Give the run folder that `finetune fit` wrote.")
        summary = run_folder.read_summary(self.folder)
        if not isinstance(summary, dict) or summary.get("task") not in TASKS:
            raise InputError(f"{self.name} holds no finished run. Give one that finished, or `--resume` it.")
        if summary["status"] != "finished":
            raise InputError(f"{self.name} has not finished (its status is {summary['status']}). `--resume` it.")
        return summary

    def _read_classes(self) -> list[str]:
        path = self.folder / run_folder.DESCRIPTION
        try:
            description = json.loads(Path(path).read_bytes())
        except (OSError, ValueError) as error:
            raise run_folder.damaged(path, first_line(error)) from error
        return Architecture.from_plain(description, path).classes
