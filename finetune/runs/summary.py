"""What `summary.json` says about a run."""

import platform
import time
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch

from finetune import run_folder
from finetune.config.data import list_sources
from finetune.data.readers.filesystem import is_path
from finetune.data.readers.tables.formats import PARQUET_SUFFIXES, TABLE_SUFFIXES
from finetune.runs import artifacts
from finetune.runs.edit_record import record_label_edits
from finetune.runs.model_selection import Candidate, has_held_out_fraction
from finetune.training import evaluation, lightning_compat
from finetune.training.callbacks.freeze import FreezeSchedule
from finetune.training.callbacks.model_summary import BlockSummary
from finetune.training.datamodule import ImageDataModule, find_datamodule
from finetune.training.module import TransferLearningModel
from finetune.utils import distributed, files
from finetune.utils.console import warn
from finetune.utils.system import usable_cores

FORMAT_VERSION = 1
_PACKAGES = ("finetune-vision", "torch", "torchvision", "pytorch-lightning", "timm", "transformers", "pillow")

# How the images of a split relate to those that the model was trained on.
HELD_OUT = "a held-out fraction of the training data"
REFITTED = f"{HELD_OUT}, scored and then used in the final fit"
SEPARATE = "separate images, never trained on"
OWN_LOADER = "those of your own DataModule"


class PhaseTimer:
    """Adds up the seconds of each phase of a run. `started` is a `time.perf_counter()` reading."""

    def __init__(self, started: float, seconds_before_resuming: float) -> None:
        self._started = started - seconds_before_resuming
        self._phase_started = started
        self._phases = {"before it was resumed": seconds_before_resuming} if seconds_before_resuming else {}

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def end_phase(self, name: str) -> None:
        now = time.perf_counter()
        self._phases[name] = self._phases.get(name, 0.0) + now - self._phase_started
        self._phase_started = now

    def describe(self) -> dict[str, Any]:
        phases = {name: round(seconds, 1) for name, seconds in self._phases.items()}
        return {"seconds": round(self.seconds, 1), "phases": phases}


class Summary:
    """Writes `summary.json` at each stage of a run's end, and keeps its `content` on every rank."""

    def __init__(self, model: TransferLearningModel, folder: Path, timer: PhaseTimer) -> None:
        self.model = model
        self.folder = folder
        self.timer = timer
        self.content: dict[str, Any] = {}
        self.details: dict[str, dict[str, Any]] = {}  # more for the entries of val and test, and all of that of cv
        self.before_resuming: dict[str, Any] = {}  # the summary of a run that had finished, and now trains on

    def mark_resumed(self) -> None:
        """An earlier summary describes its model until that is replaced, but the run is no longer finished."""

        def mark() -> dict[str, Any]:
            earlier = run_folder.read_summary(self.folder)
            if earlier.get("status") not in ("finished", "resumed"):
                return {}
            self._save(earlier | {"status": "resumed"})
            return earlier

        self.before_resuming = distributed.on_rank_zero(mark)

    def write(self, saved: Candidate, initial: Candidate | None, status: str) -> None:
        """Describe the model that has just been saved. The lists of images are written again too."""
        self.content = distributed.on_rank_zero(lambda: self._save(self._describe(saved, initial, status)))

    def add(self, **content: Any) -> None:
        self.content.update(content)
        distributed.on_rank_zero(lambda: self._save(self.content))

    def mark_finished(self) -> None:
        self.add(status="finished", **self.timer.describe())

    def _save(self, content: dict[str, Any]) -> dict[str, Any]:
        files.write_json(self.folder / run_folder.SUMMARY, content)
        return content

    def _describe(self, saved: Candidate, initial: Candidate | None, status: str) -> dict[str, Any]:
        model = self.model
        trainer = model.trainer
        data = find_datamodule(trainer)
        freezing = lightning_compat.find_callback(trainer, FreezeSchedule)
        block_summary = lightning_compat.find_callback(trainer, BlockSummary)
        content: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "status": status,
            "task": model.task.name,
            "metric": evaluation.selection_metric(trainer, model),
            "backbone": model.architecture.backbone.name,
            "licence": model.architecture.backbone.licence,
            "classes": len(model.classes),
            "train": {"images": None},
            "headline": None,
            "val": self.content.get("val"),
            "cv": self.details.get("cv"),
            "test": None,
            "kept": saved.description,
            "start": initial.scores if initial else None,
            "frozen_tensors_verified": freezing.verified_count if freezing else None,
            "temperature": model.architecture.temperature,
            "blocks": [row._asdict() for row in block_summary.rows] if block_summary else [],
            "unfreezes": model.freeze_plan.stage_epochs,
            "skipped": {},
            "table_digests": {},
            "metrics_rows": sum(1 for _ in run_folder.rows(self.folder, run_folder.METRICS)),
        }
        if model.metrics:
            content["own_metrics"] = list(model.metrics)
        if data:
            # Only a head is fitted on a held-out fraction, so a new probe carries nothing of the earlier run's.
            has_new_probe = bool(initial and initial.tuning)
            inherited = model.list_inherited_images(with_validation=not has_new_probe)
            if data.unlabelled:
                inherited |= data.unlabelled.seen_by_teacher
            content.update(self._describe_data(data, saved, inherited))
        else:
            for split, scores in (("val", saved.scores), ("test", model.scores.get("test"))):
                content[split] = describe_split(split, scores, OWN_LOADER, 0) if scores else None
        for split in ("val", "test"):
            if content[split]:
                content[split] |= self.details.get(split, {})
        content["headline"] = choose_headline(content, has_held_out_fraction(data))
        return content | _describe_environment(trainer) | self.timer.describe()

    def _describe_data(self, data: ImageDataModule, saved: Candidate, inherited: set[str]) -> dict[str, Any]:
        fit_data = data.fit_data
        test_data = data.prepared("test")
        was_refitted = self.model.history.saw_validation
        content: dict[str, Any] = {
            "train": {"images": len(fit_data.dataset.train)},
            "skipped": artifacts.write_image_lists(self.folder, [fit_data, test_data] if test_data else [fit_data]),
            "engine": fit_data.feature_cache.engine.name,
            "table_digests": self.content.get("table_digests") or _hash_tables(data),
        }
        label_edits = record_label_edits(self.folder, data.sources)
        if label_edits:
            content["label_edits"] = label_edits
        if data.unlabelled:
            content["unlabelled"] = {"images": len(fit_data.dataset.unlabelled), "found": len(data.unlabelled.images)}
        if data.fit_plan.epochs.batch_counts:
            content["batches_per_epoch"] = list(data.fit_plan.epochs.batch_counts)

        if saved.scores and not self.content.get("val"):
            method = REFITTED if was_refitted else HELD_OUT
            if data.sources.has("val"):
                method = SEPARATE
            seen = fit_data.count_among("val", run_folder.trained_on(self.folder, with_validation=False) | inherited)
            was_announced = data.unlabelled is not None and seen == data.unlabelled.seen_validation_count
            content["val"] = describe_split("validation", saved.scores, method, seen, warns=not was_announced)
            content["val"]["joined"] = was_refitted
            if fit_data.dataset.leaked:
                content["val"]["leaked"] = fit_data.dataset.leaked
        if test_data and "test" in self.model.scores:
            seen = test_data.count_among("test", run_folder.trained_on(self.folder, was_refitted) | inherited)
            content["test"] = describe_split("test", self.model.scores["test"], SEPARATE, seen)
        return content


def choose_headline(summary: Mapping[str, Any], has_fraction: bool) -> str | None:
    """Name the split whose metric to go by. Out-of-fold predictions cover far more images than a held-out fraction."""
    order = ("test", "cv", "val") if has_fraction else ("test", "val", "cv")
    return next((split for split in order if summary.get(split)), None)


def describe_split(split: str, scores: dict[str, float], method: str, seen: int, warns: bool = True) -> dict[str, Any]:
    """Make one split's entry. `seen` counts its images that the model, or one that it started from, was trained on."""
    entry = {"images": scores["images"], "method": method, **scores}
    if seen and warns:
        warn(f"{seen:,} of the {split} images were also trained on, so the {split} metrics are too good.")
    if seen:
        entry["method"] = f"{method.removesuffix(', never trained on')}, of which {seen:,} were also trained on"
        entry["seen"] = seen
    return entry


def _hash_tables(data: ImageDataModule) -> dict[str, str]:
    """Hash each table of labels, so that it is recognised after a move and never overwritten with predictions."""
    digests = {}
    for split, source in (data.sources.given | {"corrections": data.settings.corrections}).items():
        for number, part in enumerate(list_sources(source)):
            # Only these can be a command's output. A Parquet file may be gigabytes of images.
            is_table = is_path(part) and Path(part).suffix.lower() in set(TABLE_SUFFIXES) - set(PARQUET_SUFFIXES)
            if is_table and Path(part).is_file():
                digests[f"{split}{number or ''}"] = run_folder.table_digest(Path(part))
    return digests


def _describe_environment(trainer: pl.Trainer) -> dict[str, Any]:
    device = trainer.strategy.root_device
    versions = {package: version(package) for package in _PACKAGES}
    return {
        "versions": {"python": platform.python_version(), **versions},
        "precision": trainer.precision,
        "hardware": {
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "processes": trainer.world_size,
            "machine": platform.machine(),
            "system": platform.system(),
            "cores": usable_cores(),
        },
    }
