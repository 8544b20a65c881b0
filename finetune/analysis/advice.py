"""Chooses a run's next steps from the evidence in its folder.

No step rests on the model's predictions for test images, since following it would then tune the model to them.
"""

import json
import math
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from finetune import run_folder
from finetune.analysis.predictions import Predictions, read_whole_split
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
_MIN_EVIDENCE = 5  # fewer independent images than this show nothing
_GROUPS_TO_JUDGE = 3  # a class's labels are judged only if it has this many groups
_MANY_LEAKS = 0.01  # of the images
_FOLDS = 5
_CONFUSED_FRACTION = 0.2  # of the images of two classes
_CONFUSED_MISTAKES = 0.75  # of their mistakes; at chance, a class among three has half of them in each other one
_IMBALANCE_RATIO = 3
_IMBALANCE_GAP = 0.1  # between accuracy and balanced accuracy

# The settings that say which images a run has, and those that say what its frozen backbone makes of them.
_DATA_KEYS = (
    *("train", "val", "test", "task", "format", "label_pattern", "table", "nested"),
    *("exclude", "rename", "corrections", "balance", "seed"),
)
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
    """Examines one run. Each `_check` method yields a step if the run's results support it."""

    def __init__(self, folder: Path, summary: dict[str, Any], task: Task, classes: list[str]) -> None:
        self.folder = folder
        self.summary = summary
        self.task = task
        self.classes = classes
        self.metric = summary.get("metric", task.main_metric)
        self.split = "cv" if summary.get("cv") else "val"
        self.scores = summary[self.split] or {}

    def advise(self) -> Iterator[Step]:
        """Yield every step that applies, with the most urgent first."""
        yield from self._check_leaks()
        wrong_labels = list(self._check_labels())
        confusions = list(self._check_confusion())
        yield from wrong_labels
        yield from self._check_finetuning()
        yield from self._check_imbalance()
        yield from confusions
        yield from self._check_learning_curve(blames_labels=bool(wrong_labels or confusions))

    @cached_property
    def config(self) -> dict[str, Any]:
        return run_folder.read_config(self.folder)

    @cached_property
    def settings(self) -> dict[str, Any]:
        return flatten(self.config)

    @cached_property
    def rows(self) -> list[dict[str, str]]:
        return read_whole_split(self.folder, self.summary, self.split)

    @cached_property
    def predictions(self) -> Predictions | None:
        """The out-of-fold or validation predictions of a multi-class run."""
        if not self.task.is_single_label or not self.scores:
            return None
        return Predictions(self.rows, self.split, self.task, self.classes) if self.rows else None

    # The checks

    def _check_leaks(self) -> Iterator[Step]:
        """Advise removing the held-out images that are related to training images."""
        parts = []
        for split in ("val", "test"):
            scores = self.summary[split] or {}
            if scores.get("leaked") and scores["leaked"] >= _MANY_LEAKS * scores["images"]:
                parts.append(f"{scores['leaked']:,} of the {scores['images']:,} {split} images")
        # `check` cannot see what an earlier run was trained on.
        if not parts or run_folder.list_earlier_runs(self.folder):
            return
        text = f"{' and '.join(parts)} have a copy, a near-duplicate or their group in the training data."
        names = [name for name in _DATA_KEYS if name not in ("balance", "seed")]
        if not isinstance(self.settings.get("data.val"), str | list):
            names.remove("val")
        command = self._build_command("check", [f"data.{name}" for name in names])
        yield Step("Remove the leaks", f"{text} Keep each on one side only. This lists them:", command)

    def _check_labels(self) -> Iterator[Step]:
        """Advise a review if a probe confidently disagrees with many labels."""
        ranked = run_folder.label_issues(self.folder)
        confident_issues = takewhile(lambda row: float(row["score"]) > _WRONG_LABEL_SCORE, ranked)
        issue_paths = {row["path"] for row in confident_issues}
        if len(issue_paths) < _MIN_EVIDENCE:
            return
        images = list(run_folder.listed_images(self.folder, "train", "val"))
        image_count = len(images)
        groups_by_label = defaultdict(set)
        for image in images:
            groups_by_label[image["label"]].add(image.get("group", image["digest"]))
        # A probe cannot be right about a class of which it has seen hardly any other group.
        judged = [image for image in images if len(groups_by_label[image["label"]]) >= _GROUPS_TO_JUDGE]
        groups = [image.get("group", image["digest"]) for image in judged if image["path"] in issue_paths]
        count = len(groups)
        # A multi-label image can look wrong in any of its labels, so more of them must.
        scaled_count = image_count if self.task.is_single_label else image_count * math.sqrt(len(self.classes))
        if len(set(groups)) >= _MIN_EVIDENCE and count >= _MANY_WRONG_LABELS * scaled_count:
            yield Step(
                "Check the labels",
                f"For {count:,} of {image_count:,} images, a probe that had not seen them is sure of another label. "
                f"They are at the top of {run_folder.LABEL_ISSUES}. To go through them in a browser:",
                shlex.join(["finetune", "review", str(self.folder)]),
            )

    def _check_finetuning(self) -> Iterator[Step]:
        """Advise a frozen backbone if fine-tuning lost to the probe, and otherwise check the interval."""
        is_frozen = self.split == "cv" and self.scores["kind"] != "refits"
        if is_frozen or self.settings.get("trainer.max_epochs") == 0:
            return
        if self._trains_backbone and self.summary["kept"] == run_folder.INITIAL_PROBE and self.summary["val"]:
            probe_keys = [*_FEATURE_KEYS, "model.distill"] if self.summary.get("unlabelled") else _FEATURE_KEYS
            yield Step(
                "Leave the backbone frozen",
                f"Fine-tuning was not clearly better than the linear probe on {self.summary['val']['images']:,} "
                "validation images, so the probe was saved. A frozen fit gives it sooner:",
                self._build_command("fit", [*(f"data.{name}" for name in _DATA_KEYS), *probe_keys]),
            )
            return
        yield from self._check_interval()

    def _check_interval(self) -> Iterator[Step]:
        """Advise `--folds` if the only metric is from a small held-out fraction."""
        has_own_split = self.summary["test"] or not isinstance(self.settings.get("data.val"), int | float)
        if self.split != "val" or has_own_split or "interval" not in self.scores:
            return
        low, high = self.scores["interval"] or (0, 1)
        if high - low <= _WIDE_INTERVAL or not self._can_be_folded():
            return
        doubt = "has no interval"
        if self.scores["interval"]:
            doubt = f"could be anywhere from {format_metric(self.metric, low)} to {format_metric(self.metric, high)}"
        flags = ["--trust_code"] if "model.class_path" in self.settings else []
        yield Step(
            "Measure it on more images",
            f"The {name_metric(self.metric)} rests on only {self.scores['images']:,} images, and {doubt}. "
            f"Cross-validation scores every image, at the cost of {_FOLDS} more fits:",
            self._finish_command(["fit", "--resume", str(self.folder), "--folds", str(_FOLDS), *flags]),
        )

    def _can_be_folded(self) -> bool:
        """Tell whether `--folds` would be accepted for this run."""
        images = list(run_folder.listed_images(self.folder, "train", "val"))
        earlier_runs = run_folder.list_earlier_runs(self.folder)
        return (
            len({image["group"] for image in images}) >= _FOLDS
            and "data.class_path" not in self.settings
            and not holds_object(self.config.get("model"))
            and all((earlier / run_folder.IMAGES).is_file() for earlier in earlier_runs)
            and run_folder.inherited_by(self.folder).isdisjoint(image["digest"] for image in images)
        )

    def _check_imbalance(self) -> Iterator[Step]:
        """Advise class weights if rare classes are often predicted as common ones."""
        if self.predictions is None or self.metric != "accuracy":  # `data.balance` makes it the balanced accuracy
            return
        sizes = np.bincount(self.predictions.targets, minlength=len(self.classes))
        is_rare = sizes[self.predictions.targets] * _IMBALANCE_RATIO <= sizes.max()
        is_taken_for_common = sizes[self.predictions.predicted] * _IMBALANCE_RATIO > sizes.max()
        mistake_count = np.count_nonzero(is_rare & is_taken_for_common)
        accuracy = self.scores["accuracy"]
        balanced = self.scores["balanced_accuracy"]
        if accuracy - balanced >= _IMBALANCE_GAP and mistake_count >= _MIN_EVIDENCE:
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
        is_swapped = is_either & np.isin(self.predictions.predicted, [one, other]) & ~self.predictions.is_correct
        if len({self.rows[index]["group"] for index in np.flatnonzero(is_swapped)}) < _MIN_EVIDENCE:
            return
        if swapped >= max(2 * _MIN_EVIDENCE, _CONFUSED_FRACTION * image_count, _CONFUSED_MISTAKES * mistake_count):
            larger_size = [round(1.5 * side) for side in self.settings.get("data.image_size") or ()]
            yield Step(
                f"Look at {self.classes[one]} and {self.classes[other]}",
                f"{swapped:,} of their {image_count:,} images are taken for the other class, which is most of their "
                "mistakes. If they mean the same, give them one label. If small details tell them apart, try larger "
                "images:",
                self._repeat_with("--data.image_size", json.dumps(larger_size)),
            )

    def _check_learning_curve(self, blames_labels: bool) -> Iterator[Step]:
        """Advise more labels if the learning curve still rises, and another backbone if it is flat.

        With `blames_labels`, an earlier step has found that the labels may be what holds the metric down.
        """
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
        elif high < 2 * _MIN_GAIN and whole[self.metric] < 1 - _LARGE_SHORTFALL and not blames_labels:
            yield Step(
                "Try other features",
                f"{evidence}. That change is at most {format_difference(self.metric, high)}, so more of the same "
                "would add little. This chooses a backbone for your data, and fine-tunes it:",
                self._build_command("fit", [f"data.{name}" for name in _DATA_KEYS], "--config", "best"),
            )

    @property
    def _trains_backbone(self) -> bool:
        return any(self.settings.get(f"model.{key}") for key in _TRAINABLE_KEYS)

    # The commands

    def _repeat_with(self, *flags: str) -> str | None:
        """Write the command that fits the run's config again, with these flags."""
        if self.config.get("ckpt_path"):  # that checkpoint belongs to the data and the settings as they were
            flags = (*flags, "--ckpt_path", "null")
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
        """Join the words into a command, or return None if the run was given Python objects."""
        is_text = all(isinstance(word, str) for word in words)
        if not self.config or holds_object(self.config) or not is_text:
            return None
        return shlex.join(["finetune", *words])
