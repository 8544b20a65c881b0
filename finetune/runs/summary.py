"""What `summary.json` says about a run."""

import platform
import time
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from finetune import run_folder
from finetune.data.readers.tables.formats import TABLE_SUFFIXES
from finetune.data.sources import SPLITS
from finetune.run_folder import run_folder_of
from finetune.runs import folder
from finetune.runs.selection import Candidate
from finetune.training.feed import Feed
from finetune.training.module import TransferLearningModel
from finetune.utils import distributed, files
from finetune.utils.console import warn
from finetune.utils.system import usable_cores

FORMAT_VERSION = 1
_PACKAGES = ("finetune-vision", "torch", "torchvision", "pytorch-lightning", "timm", "transformers", "pillow")

HELD_OUT = "a held-out fraction of train"
JOINED = f"{HELD_OUT}, scored before it joined the last solve of the head"
SEPARATE = "separate images, never trained on"


class Summary:
    """`started` is the `time.perf_counter()` reading from which seconds count, and `earlier` those before a stop."""

    def __init__(self, model: TransferLearningModel, out: Path, started: float, earlier: float) -> None:
        self.model, self.out, self.started = model, out, started
        self.content: dict[str, Any] = {}
        self.earlier: dict[str, Any] = {}  # the summary of a run that had finished, and trains on
        self._phases, self._phase_began = {"before it was resumed": earlier} if earlier else {}, started
        self.started -= earlier

    @cached_property
    def _table_digests(self) -> dict[str, str]:
        """By these, a table of labels is still known after it has moved, and is not overwritten with predictions."""
        sources = {split: getattr(self.model.data, split) for split in SPLITS}
        paths = {split: Path(source) for split, source in sources.items() if isinstance(source, str)}
        tables = {split: path for split, path in paths.items() if path.suffix.lower() in TABLE_SUFFIXES}
        return {split: run_folder.table_digest(path) for split, path in tables.items() if path.is_file()}

    def end_phase(self, name: str) -> None:
        now = time.perf_counter()
        self._phases[name], self._phase_began = self._phases.get(name, 0.0) + now - self._phase_began, now

    def finish(self) -> None:
        self.content |= {"status": "finished", **self._times()}
        distributed.on_rank_zero(lambda: files.write_json(self.out / run_folder.SUMMARY, self.content))

    def _times(self) -> dict[str, Any]:
        phases = {name: round(seconds, 1) for name, seconds in self._phases.items()}
        return {"seconds": round(time.perf_counter() - self.started, 1), "phases": phases}

    def write(self, kept: Candidate, start: Candidate | None, status: str) -> None:
        self.content = distributed.on_rank_zero(lambda: self._written(kept, start, status))

    def withdraw(self) -> None:
        """An earlier end's summary describes its model until that is replaced, but the run is not finished now."""

        def mark() -> dict[str, Any]:
            earlier = run_folder.read_summary(self.out)
            if earlier.get("status") not in ("finished", "resumed"):
                return {}
            files.write_json(self.out / run_folder.SUMMARY, earlier | {"status": "resumed"})
            return earlier

        self.earlier = distributed.on_rank_zero(mark)

    def learnt_earlier(self, joined: bool) -> set[str]:
        """The digests of what reached the model through `init_from`. `joined` lets that run's val images count."""
        earlier = run_folder_of(self.model.settings.init_from) if self.model.settings.init_from else None
        return folder.learnt_from(earlier, joined and folder.joined_validation(earlier)) if earlier else set()

    def _written(self, kept: Candidate, start: Candidate | None, status: str) -> dict[str, Any]:
        model, data, feed = self.model, self.model.data, self.model.feed
        assert data and feed
        test = data.feeds.get("test")
        skipped = folder.write_lists(self.out, [feed, test] if isinstance(test, Feed) else [feed])
        # Only a head learns from a held-out fraction, so one that was solved afresh carries none of that.
        inherited = self.learnt_earlier(joined=not (start and start.tuning))
        content = {
            "format_version": FORMAT_VERSION,
            "status": status,
            "task": model.task.name,
            "metric": feed.main_metric,
            "backbone": model.architecture.backbone.name,
            "licence": model.architecture.backbone.licence,
            "classes": len(model.classes),
            "train": {"images": len(feed.images.train)},
            "val": self.content.get("val") or (self._validation(kept.scores, inherited) if kept.scores else None),
            "test": None,
            "kept": kept.description,
            "start": start.scores if start else None,
            "frozen_tensors_verified": model.verified_frozen,
            "temperature": model.architecture.temperature,
            "blocks": model.block_table,
            "unfreezes": model.plan.stage_epochs,
            "skipped": skipped,
            "table_digests": self._table_digests,
            "metrics_rows": sum(1 for _ in run_folder.rows(self.out, run_folder.METRICS)),
            **({"batches_per_epoch": data.epoch_batches} if data.epoch_batches else {}),
            **_environment(model),
            **self._times(),
        }
        if isinstance(test, Feed) and "test" in model.scores:
            seen = test.count_among("test", folder.learnt_from(self.out, model.saw_validation) | inherited)
            content["test"] = figures("test", model.scores["test"], SEPARATE, seen)
        files.write_json(self.out / run_folder.SUMMARY, content)
        return content

    def _validation(self, scores: dict[str, float], inherited: set[str]) -> dict[str, Any]:
        feed, joined = self.model.feed, self.model.saw_validation
        assert feed
        method = SEPARATE if feed.data.has("val") else JOINED if joined else HELD_OUT
        seen = feed.count_among("val", folder.learnt_from(self.out, joined=False) | inherited)
        entry = figures("validation", scores, method, seen) | {"joined": joined}
        return entry | ({"leaked": feed.images.leaked} if feed.images.leaked else {})


def figures(split: str, scores: dict[str, float], method: str, seen: int) -> dict[str, Any]:
    """One split's entry. `seen` counts its images whose very content the model, or one behind it, learnt from."""
    entry = {"images": scores["images"], "method": method, **scores}
    if seen:
        warn(f"{seen:,} of the {split} images were also learnt from, so the {split} figures are too good.")
        entry |= {"method": f"{method.removesuffix(', never trained on')}, of which {seen:,} were also learnt from"}
        entry |= {"seen": seen}
    return entry


def _environment(model: TransferLearningModel) -> dict[str, Any]:
    device = model.trainer.strategy.root_device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return {
        "versions": {"python": platform.python_version(), **{package: version(package) for package in _PACKAGES}},
        "hardware": {
            "device": name,
            "processes": model.trainer.world_size,
            "machine": platform.machine(),
            "system": platform.system(),
            "cores": usable_cores(),
        },
    }
