"""Lists what a reader should know before trusting a run's metrics."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from finetune.data.listing import SKIPPED_BECAUSE
from finetune.errors import join_names
from finetune.run_folder import list_scored_splits

_SPLIT_NAMES = {"val": "validation", "cv": "cross-validated", "test": "test"}
_FEW_IMAGES = 100
_LARGE_TEST_GAP = 0.1  # in units of the main metric
_IMBALANCE_RATIO = 10
_RARE_CLASS_SIZE = 2
# The validation loss must exceed its minimum by both this factor and this margin to count as overfitting.
_OVERFITTING_FACTOR = 1.2
_OVERFITTING_MARGIN = 0.02

Summary = Mapping[str, Any]
History = Sequence[Mapping[str, float]]  # the rows of `metrics.csv`


class Caution(NamedTuple):
    """One warning at the top of the report."""

    title: str
    text: str


def list_cautions(summary: Summary, history: History, class_counts: Mapping[str, int], metric: str) -> list[Caution]:
    """Run every check. `class_counts` holds the number of training images in each class."""
    return [
        *_check_status(summary),
        *_check_held_out_size(summary),
        *_check_leakage(summary),
        *_check_corrected_labels(summary),
        *_check_test_gap(summary, metric),
        *_check_overfitting(summary, history),
        *_check_class_sizes(class_counts),
        *_check_skipped_files(summary),
    ]


def list_scoring_cautions(summary: Summary) -> list[Caution]:
    """Run the checks that are about held-out images alone."""
    return [
        *_check_held_out_size(summary),
        *_check_leakage(summary),
        *_check_corrected_labels(summary),
        *_check_skipped_files(summary),
    ]


def _check_status(summary: Summary) -> Iterator[Caution]:
    if summary.get("status") == "failed":
        yield Caution("Training failed", "The loss became NaN. This is the best model from before that.")


def _check_held_out_size(summary: Summary) -> Iterator[Caution]:
    split = next(iter(list_scored_splits(summary)), None)
    if split is None:
        yield Caution("Not evaluated", "No images were held out, so this model's performance is unknown.")
        return
    image_count = summary[split]["images"]
    if image_count < _FEW_IMAGES:
        yield Caution(
            f"Few {_SPLIT_NAMES[split]} images",
            f"With only {image_count}, the metric could be far off. Go by its confidence interval.",
        )


def _check_leakage(summary: Summary) -> Iterator[Caution]:
    inherited_leak = (summary.get("val") or {}).get("inherited_leak")
    if inherited_leak:
        yield Caution(
            "The teacher may know the validation images",
            f"{inherited_leak}, so the validation metrics can be far too good.",
        )
    for split, split_name in _SPLIT_NAMES.items():
        scores = summary.get(split) or {}
        leaked_count = max(scores.get("seen", 0), scores.get("leaked", 0))
        if leaked_count:
            yield Caution(
                "Data leakage",
                f"The training set has a duplicate or a member of the same group for {leaked_count:,} of the "
                f"{split_name} images, so the {split_name} metrics are too optimistic.",
            )


def _check_corrected_labels(summary: Summary) -> Iterator[Caution]:
    held_out = summary.get("label_edits", {}).get("held_out", {})
    sentences = []
    for split in list_scored_splits(summary):
        counts = [f"{count:,} {action.replace('_', ' ')}" for action, count in held_out.get(split, {}).items() if count]
        if counts:
            sentences.append(f"{_SPLIT_NAMES[split].capitalize()} images: {', '.join(counts)}.")
    if sentences:
        yield Caution(
            "Held-out labels were corrected",
            f"{' '.join(sentences)} Accepting a model's suggestions, or dropping what it gets wrong, raises these "
            "metrics even if the model is no better.",
        )


def _check_test_gap(summary: Summary, metric: str) -> Iterator[Caution]:
    estimate = summary.get("cv") or summary["val"]
    if not estimate or not summary["test"]:
        return
    gap = estimate[metric] - summary["test"][metric]
    if gap > _LARGE_TEST_GAP:
        yield Caution(
            "Validation is optimistic",
            "The test metric is much lower. The test images may come from another distribution than the training set.",
        )


def _check_overfitting(summary: Summary, history: History) -> Iterator[Caution]:
    epochs = [row for row in history if "train_loss" in row and "val_loss" in row]
    if len(epochs) <= 2:
        return
    best = min(epochs, key=lambda row: row["val_loss"])
    last = epochs[-1]
    val_loss_rose = last["val_loss"] > _OVERFITTING_FACTOR * best["val_loss"] + _OVERFITTING_MARGIN
    train_loss_fell = last["train_loss"] < best["train_loss"]
    if val_loss_rose and train_loss_fell:
        yield Caution(
            "Overfitting",
            f"After epoch {best['epoch']:.0f} the validation loss rose while the training loss fell. "
            f"The saved model is {summary['kept']}. More images or stronger augmentation would help.",
        )


def _check_class_sizes(class_counts: Mapping[str, int]) -> Iterator[Caution]:
    if not class_counts:
        return
    largest = max(class_counts, key=class_counts.__getitem__)
    smallest = min(class_counts, key=class_counts.__getitem__)
    largest_size = class_counts[largest]
    smallest_size = class_counts[smallest]
    if largest_size >= _IMBALANCE_RATIO * max(1, smallest_size):
        yield Caution(
            "Class imbalance",
            f"{largest} has {largest_size:,} training images and {smallest} has {smallest_size:,}. "
            "Check the per-class metrics below, and consider data.balance.",
        )
    rare = [name for name, count in class_counts.items() if count <= _RARE_CLASS_SIZE]
    if rare:
        yield Caution("Rare classes", f"There are at most two training images of {join_names(rare)}.")


def _check_skipped_files(summary: Summary) -> Iterator[Caution]:
    parts = []
    for reason, count in summary["skipped"].items():
        parts.append(f"{count:,} {SKIPPED_BECAUSE.get(reason, reason)}")
    if parts:
        yield Caution("Skipped files", f"{'; '.join(parts)}. skipped.csv lists them.")
