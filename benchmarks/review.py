"""What reviewing labels wins back, how little it moves the split, and how quick the review is.

python benchmarks/review.py ../shared recovery moves refit large
"""

import math
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from harness import TASKS, draw_subset, run_measures, write_table
from PIL import Image

import finetune
from finetune import run_folder
from finetune.review.decisions import Decision
from finetune.review.session import Change, Review
from finetune.utils.console import silence

_SEEDS = 3
_WRONG_FRACTION = 0.1
_REVIEWED_FRACTION = 0.15
_CHANGED_LABELS = 5


def corrupt(labels: dict[Path, str], count: int, seed: int) -> dict[Path, str]:
    """Return another class for `count` random images."""
    classes = sorted(set(labels.values()))
    rng = random.Random(seed)
    chosen = rng.sample(sorted(labels), count)
    return {path: rng.choice([name for name in classes if name != labels[path]]) for path in chosen}


def recovery(tasks: Path, scratch: Path) -> None:
    """Make a tenth of the labels wrong, review the first 15% of the queue with the true ones, and fit again."""
    for task in TASKS:
        labels = draw_subset(tasks / task / "train", None, seed=0)
        accuracies = []
        found = []
        for seed in range(_SEEDS):
            folder = scratch / f"{task}-{seed}"
            wrong = corrupt(labels, round(_WRONG_FRACTION * len(labels)), seed)
            noisy_table = write_table(folder / "noisy.csv", labels | wrong)
            options = {"test": tasks / task / "test", "seed": seed}
            clean = _fit(write_table(folder / "clean.csv", labels), folder / "clean", **options)
            noisy = _fit(noisy_table, folder / "noisy", **options)

            review = Review(noisy.path, finetune.load(noisy.path))
            queue = review.list_queue("issues")
            paths = {
                int(index): Path(review.names[index]) for index in queue[: math.floor(_REVIEWED_FRACTION * len(queue))]
            }
            review.decide([Change(index, Decision(labels[path]), None) for index, path in paths.items()])
            found.append(len(wrong.keys() & paths.values()) / len(wrong))
            reviewed = _fit(noisy_table, folder / "reviewed", corrections=review.table.path, **options)
            accuracies.append([100 * run.summary["test"]["accuracy"] for run in (clean, noisy, reviewed)])
        clean, noisy, reviewed = np.mean(accuracies, axis=0)
        print(
            f"{task}: clean {clean:.1f}, noisy {noisy:.1f}, reviewed {reviewed:.1f}, won back "
            f"{(reviewed - noisy) / (clean - noisy):.0%}, found {np.mean(found):.0%}; "
            f"{np.round(accuracies, 1).tolist()}",
            flush=True,
        )


def moves(tasks: Path, scratch: Path) -> None:
    """Count the images that change between train and val when five labels are corrected."""
    for task in TASKS:
        source = tasks / task / "train"
        labels = draw_subset(source, None, seed=0)
        before = _list_held_out(source, None)
        counts = []
        for seed in range(10):
            table = write_table(scratch / "changes.csv", corrupt(labels, _CHANGED_LABELS, seed))
            counts.append(len(before ^ _list_held_out(source, table)))
        print(f"{task}: {np.mean(counts):.1f} of {len(labels)} images move, and at most {max(counts)}", flush=True)


def refit(tasks: Path, scratch: Path) -> None:
    """Time a refit on 5,000 crops of grocery's photos, with the default backbone's features and 81 classes."""
    table = _write_crops(tasks / "grocery/train", scratch / "crops", 5000)
    run = _fit(table, scratch / "refit", image_size=28)  # the number of features does not depend on the size
    review = _time("Opening", lambda: Review(run.path, finetune.load(run.path)))
    for _ in range(3):
        _accept(review, review.list_queue("issues")[:50])
        _time("A refit", review.refit)


def large(tasks: Path, scratch: Path) -> None:
    """Time what the page asks for, on 100,000 crops of trash's photos with a miniature backbone's features."""
    table = _write_crops(tasks / "trash/train", scratch / "many", 100_000)
    model = {"backbone": "test_resnet", "pretrained": False}
    run = finetune.fit(
        table, model=model, data={"image_size": 32}, trainer={"max_epochs": 0}, report=False, out=scratch / "large"
    )
    review = _time("Opening", lambda: Review(run.path, finetune.load(run.path)))
    _accept(review, review.list_queue("issues")[:5000])
    _time("A decision, after 5,000", lambda: (_accept(review, review.list_queue("issues")[:1]), review.describe()))
    _time("The next decision", lambda: (_accept(review, review.list_queue("issues")[:1]), review.describe()))
    _time("A page of a queue", lambda: review.describe_images(review.list_queue("issues")[:48]))
    _time("An image's neighbours", lambda: review.describe_neighbours(0))
    _time("A refit", review.refit)


def _fit(source: Path, out: Path, **data: Any) -> run_folder.Run:
    return finetune.fit(source, data=data, report=False, out=out)


def _list_held_out(source: Path, corrections: Path | None) -> set[str]:
    dataset = finetune.ImageDataModule(source, corrections=corrections, image_size=64).prepare("fit").dataset
    return {str(dataset.images[index]) for index in dataset.val}


def _accept(review: Review, ids: np.ndarray) -> None:
    images = review.describe_images(ids)
    review.decide([Change(image["id"], review.make_decision(image["predicted"]), None) for image in images])


def _time(name: str, action: Callable[[], Any]) -> Any:
    started = time.perf_counter()
    result = action()
    print(f"{name}: {time.perf_counter() - started:.3f} s", flush=True)
    return result


def _write_crops(source: Path, folder: Path, count: int) -> Path:
    labels = {}
    photos = draw_subset(source, None, seed=0)
    rng = random.Random(0)
    folder.mkdir(parents=True)
    for number, (path, label) in enumerate(photos.items()):
        with Image.open(path) as file:
            photo = file.convert("RGB").resize((64, 64))
        for index in range(number, count, len(photos)):
            left = rng.randrange(32)
            top = rng.randrange(32)
            photo.crop((left, top, left + 32, top + 32)).save(folder / f"{index}.jpg")
            labels[folder / f"{index}.jpg"] = label
    return write_table(folder / "labels.csv", labels)


MEASURES = {measure.__name__: measure for measure in (recovery, moves, refit, large)}


if __name__ == "__main__":
    silence()
    run_measures(__doc__, MEASURES)
