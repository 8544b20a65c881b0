"""What a reader should know before trusting a run's figure, in plain words."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from finetune.data.listing import SKIPPED_BECAUSE
from finetune.errors import join_names

_FEW_IMAGES, _LOPSIDED, _OVERFITTING, _FLATTERING = 100, 10, 1.2, 0.05
_TITLES = {"val": "validation", "test": "test"}


def cautions(
    summary: Mapping[str, Any], curves: Sequence[Mapping[str, float]], counts: Mapping[str, int], metric: str
) -> Iterator[tuple[str, str]]:
    """A title and a sentence for each. `counts` are the training images of each class."""
    split = next((each for each in ("test", "val") if summary[each]), None)
    if summary.get("status") == "failed":
        yield "Training failed", "The loss became NaN. This is the best model from before that."
    if split is None:
        yield "Not measured", "No images were held out, so nothing is known of how good this model is."
    elif (count := summary[split]["images"]) < _FEW_IMAGES:
        yield f"Few {_TITLES[split]} images", f"With only {count}, the figure could be far off. Go by its interval."
    for each, title in _TITLES.items():
        if leaked := max((summary[each] or {}).get(key, 0) for key in ("seen", "leaked")):
            yield "Leak", f"{leaked:,} {title} images have a copy or their group in train, so that figure is too good."
    if summary["val"] and summary["test"] and summary["val"][metric] - summary["test"][metric] > 2 * _FLATTERING:
        yield "Validation flatters", "The test figure is much lower. The test images may differ from the training set."

    epochs = [row for row in curves if "train_loss" in row and "val_loss" in row]
    if len(epochs) > 2:
        best, last = min(epochs, key=lambda row: row["val_loss"]), epochs[-1]
        if last["val_loss"] > _OVERFITTING * best["val_loss"] + 0.02 and last["train_loss"] < best["train_loss"]:
            yield (
                "Overfitting",
                (
                    f"After epoch {best['epoch']:.0f} the validation loss rose while the training loss fell. "
                    f"The run kept {summary['kept']}. More images or stronger augmentation would help."
                ),
            )
    if counts:
        largest, smallest = max(counts, key=counts.__getitem__), min(counts, key=counts.__getitem__)
        if counts[largest] >= _LOPSIDED * max(1, counts[smallest]):
            yield (
                "Imbalance",
                (
                    f"{largest} has {counts[largest]:,} training images and {smallest} has {counts[smallest]:,}. "
                    "Look at each class below, and consider data.balance."
                ),
            )
        if rare := [name for name, count in counts.items() if count <= 2]:
            yield "Rare classes", f"There are at most two training images of {join_names(rare)}."
    if summary["skipped"]:
        parts = (f"{count:,} {SKIPPED_BECAUSE.get(reason, reason)}" for reason, count in summary["skipped"].items())
        yield "Skipped files", f"{'; '.join(parts)}. skipped.csv lists them."
