"""Chooses a run's next steps from the evidence in its folder.

No step rests on the model's predictions for test images, since following it would then tune the model to them.
"""

import json
import math
import shlex
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from finetune import run_folder
from finetune.analysis.predictions import Predictions, read_predictions
from finetune.config.run import RunConfig, flatten
from finetune.config.serialize import holds_object
from finetune.tasks import Task
from finetune.utils.units import format_difference, format_metric, name_metric

_MAX_STEPS = 3
_MIN_GAIN = 0.01  # in units of the main metric; a smaller one is not worth any work
_WIDE_INTERVAL = 0.06
_LARGE_SHORTFALL = 0.05  # from a perfect score
_WRONG_LABEL_SCORE = 0.7  # a label looks wrong if another is more probable by this much
_MANY_WRONG_LABELS = 0.05  # of the images; with correct labels, a probe's own confident mistakes are fewer
_FEW = 5  # fewer images than this show nothing
_CONFUSED_FRACTION = 0.2  # of the images of two classes
_IMBALANCE_RATIO = 3
_IMBALANCE_GAP = 0.1  # between accuracy and balanced accuracy

# The settings that say which images a run has, and those that say what its frozen backbone makes of them.
_DATA_KEYS = ("train", "val", "test", "task", "format", "label_pattern", "table", "nested", "balance", "seed")
_FEATURE_KEYS = ("model.backbone", "model.pretrained", "model.init_from", "data.image_size")
_TRAINABLE_KEYS = ("freeze.trainable", "freeze.last_blocks", "freeze.stages", "lora.targets", "train_bn")


class Step(NamedTuple):
    """One piece of advice. There is no command if the run was given Python objects, which no command can name."""

    title: str
    text: str
    command: str | None


def list_next_steps(folder: Path, summary: dict[str, Any], task: Task, classes: list[str]) -> list[Step]:
    """Return at most three steps. Those that put the metrics right come before those that improve the model."""
    return list(islice(_Advisor(folder, summary, task, classes).advise(), _MAX_STEPS))


class _Advisor:
    """Each `_check` method yields a step if the run's evidence supports it."""

    def __init__(self, folder: Path, summary: dict[str, Any], task: Task, classes: list[str]) -> None:
        self.folder = folder
        self.summary = summary
        self.task = task
        self.classes = classes
        self.metric = summary.get("metric", task.main_metric)
        self.split = "cv" if summary.get("cv") else "val"
        self.scores = summary[self.split] or {}

    def advise(self) -> Iterator[Step]:
        yield from self._check_leaks()
        yield from self._check_labels()
        yield from self._check_finetuning()
        yield from self._check_imbalance()
        yield from self._check_confusion()
        yield from self._check_learning_curve()

    @cached_property
    def config(self) -> dict[str, Any]:
        return run_folder.read_config(self.folder)

    @cached_property
    def settings(self) -> dict[str, Any]:
        return flatten(self.config)

    @cached_property
    def predictions(self) -> Predictions | None:
        """The out-of-fold or validation predictions of a multi-class run."""
        if not self.task.is_single_label or not self.scores:
            return None
        rows = read_predictions(self.folder, self.split)
        return Predictions(rows, self.split, self.task, self.classes) if rows else None

    # The checks

    def _check_leaks(self) -> Iterator[Step]:
        parts = []
        for split in ("val", "test"):
            scores = self.summary[split] or {}
            if scores.get("leaked") and scores["leaked"] >= _MIN_GAIN * scores["images"]:
                parts.append(f"{scores['leaked']:,} of the {scores['images']:,} {split} images")
        if not parts or self._has_earlier_run:  # `check` cannot see what an earlier run was trained on
            return
        text = f"{' and '.join(parts)} have a copy, a near-duplicate or their group in the training data."
        names = [name for name in _DATA_KEYS if name not in ("balance", "seed")]
        if not isinstance(self.settings.get("data.val"), str | list):
            names.remove("val")
        command = self._build_command("check", [f"data.{name}" for name in names])
        yield Step("Remove the leaks", f"{text} Keep each on one side only. This lists them:", command)

    def _check_labels(self) -> Iterator[Step]:
        ranked = run_folder.rows(self.folder, run_folder.LABEL_ISSUES)
        count = sum(1 for _ in takewhile(lambda row: float(row["score"]) > _WRONG_LABEL_SCORE, ranked))
        image_count = self.summary["train"]["images"] + (self.summary["val"] or {}).get("images", 0)
        # A multi-label image has a chance to look wrong for each of its labels.
        chances = image_count if self.task.is_single_label else image_count * math.sqrt(len(self.classes))
        if count >= max(_FEW, _MANY_WRONG_LABELS * chances):
            yield Step(
                "Check the labels",
                f"For {count:,} of {image_count:,} images, a probe that had not seen them is sure of another label. "
                f"They are the first rows of {run_folder.LABEL_ISSUES}. Correct those that are wrong, and fit again:",
                self._repeat_with(),
            )

    def _check_finetuning(self) -> Iterator[Step]:
        is_frozen = self.split == "cv" and "fit_seconds" not in self.scores
        if is_frozen or self.settings.get("trainer.max_epochs") == 0:
            return
        if self._trains_backbone and self.summary["kept"] == "the linear probe" and self.summary["val"]:
            yield Step(
                "Leave the backbone frozen",
                f"Fine-tuning was not clearly better than the linear probe on {self.summary['val']['images']:,} "
                "validation images, so the probe was saved. A frozen fit gives it sooner:",
                self._build_command("fit", [*(f"data.{name}" for name in _DATA_KEYS), *_FEATURE_KEYS]),
            )
            return
        yield from self._check_interval()

    def _check_interval(self) -> Iterator[Step]:
        has_own_split = self.summary["test"] or not isinstance(self.settings.get("data.val"), int | float)
        low, high = self.scores.get("interval") or (0, 0)
        if self.split == "val" and not has_own_split and high - low > _WIDE_INTERVAL and not self._has_earlier_run:
            yield Step(
                "Measure it on more images",
                f"The {name_metric(self.metric)} rests on only {self.scores['images']:,} images, and could be anywhere "
                f"from {format_metric(self.metric, low)} to {format_metric(self.metric, high)}. Cross-validation "
                "scores every image, at the cost of five more fits:",
                self._finish_command(["fit", "--resume", str(self.folder), "--folds", "5"]),
            )

    def _check_imbalance(self) -> Iterator[Step]:
        if self.predictions is None or self.metric != "accuracy":  # `data.balance` makes it the balanced accuracy
            return
        sizes = np.bincount(self.predictions.targets, minlength=len(self.classes))
        is_rare = sizes[self.predictions.targets] * _IMBALANCE_RATIO <= sizes.max()
        is_taken_for_common = sizes[self.predictions.predicted] * _IMBALANCE_RATIO > sizes.max()
        accuracy, balanced = self.scores["accuracy"], self.scores["balanced_accuracy"]
        if accuracy - balanced >= _IMBALANCE_GAP and np.count_nonzero(is_rare & is_taken_for_common) >= _FEW:
            yield Step(
                "Weigh the rare classes",
                f"The accuracy is {accuracy:.1%}, but the mean recall per class is {balanced:.1%}, and rare classes "
                "are taken for common ones. If every class matters alike:",
                self._repeat_with("--data.balance", "weights"),
            )

    def _check_confusion(self) -> Iterator[Step]:
        """Look for two classes that are often taken for each other, and seldom for the rest."""
        if self.predictions is None or len(self.classes) <= 2:
            return
        counts = self.predictions.count_confusions()
        pairs = [(one, other) for one, other in counts if one < other and counts[other, one]]
        if not pairs:
            return
        one, other = max(pairs, key=lambda pair: counts[pair] + counts[pair[::-1]])
        swapped = counts[one, other] + counts[other, one]
        is_either = np.isin(self.predictions.targets, [one, other])
        image_count = np.count_nonzero(is_either)
        mistake_count = np.count_nonzero(is_either & ~self.predictions.is_correct)
        # At chance, a class among three has half of its mistakes in each other one.
        if swapped >= max(2 * _FEW, _CONFUSED_FRACTION * image_count, 0.75 * mistake_count):
            larger_size = [round(1.5 * side) for side in self.settings.get("data.image_size") or ()]
            yield Step(
                f"Look at {self.classes[one]} and {self.classes[other]}",
                f"{swapped:,} of their {image_count:,} images are taken for the other class, which is most of their "
                "mistakes. If they mean the same, give them one label. If small details tell them apart, try larger "
                "images:",
                self._repeat_with("--data.image_size", json.dumps(larger_size)),
            )

    def _check_learning_curve(self) -> Iterator[Step]:
        curve = self.summary.get("learning_curve")
        if not curve or not curve[-2]["gain"]:
            return
        half, whole = curve[-2:]
        low, high = half["gain"]
        gain = whole[self.metric] - half[self.metric]
        evidence = (
            f"From half of the training images to all, the {name_metric(self.metric)} goes from "
            f"{format_metric(self.metric, half[self.metric])} to {format_metric(self.metric, whole[self.metric])}"
        )
        if low > 0 and gain >= _MIN_GAIN:
            text = f"{evidence}, so more are likely to help. Add them to the data, and fit again:"
            yield Step("Label more images", text, self._repeat_with())
        elif high < 2 * _MIN_GAIN and whole[self.metric] < 1 - _LARGE_SHORTFALL:
            yield Step(
                "Try other features",
                f"{evidence}. That change is at most {format_difference(self.metric, high)}, so more of the same "
                "would add little. This chooses a backbone for your data, and fine-tunes it:",
                self._build_command("fit", [f"data.{name}" for name in _DATA_KEYS], "--config", "best"),
            )

    @property
    def _trains_backbone(self) -> bool:
        return any(self.settings.get(f"model.{key}") for key in _TRAINABLE_KEYS)

    @property
    def _has_earlier_run(self) -> bool:
        return bool(self.settings.get("model.init_from") or self.settings.get("model.distill.teacher"))

    # The commands

    def _repeat_with(self, *flags: str) -> str | None:
        return self._finish_command(["fit", "--config", str(self.folder / run_folder.CONFIG), *flags])

    def _build_command(self, name: str, keys: Sequence[str], *flags: str) -> str | None:
        """Write a command with those of the run's settings under `keys` that are not the default."""
        defaults = flatten(RunConfig().to_stored())
        sources = self.settings.get("data.train")
        words = [name, *(sources if isinstance(sources, list) else [sources])]
        for key, value in self.settings.items():
            is_wanted = any(key == wanted or key.startswith(f"{wanted}.") for wanted in keys)
            is_implied = (key, value) in (("data.val", 0.15), ("data.task", "multiclass")) or key == "data.train"
            if is_wanted and not is_implied and value != defaults.get(key):
                words += [f"--{key}", value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)]
        return self._finish_command([*words, *flags])

    def _finish_command(self, words: list[Any]) -> str | None:
        is_text = all(isinstance(word, str) for word in words)
        if not self.config or holds_object(self.config) or not is_text:
            return None
        return shlex.join(["finetune", *words])
