"""The run folder: claiming it, and the lists of images that it keeps."""

import json
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from finetune import files
from finetune.data.listing import Listing
from finetune.errors import InputError
from finetune.inference.saved import DESCRIPTION, WEIGHTS
from finetune.model.network import Architecture
from finetune.tasks import MULTICLASS, TASKS
from finetune.training.feed import Feed

CONFIG, SUMMARY, METRICS, CHECKPOINTS = "config.yaml", "summary.json", "metrics.csv", "checkpoints"
IMAGES, SKIPPED = "images.csv", "skipped.csv"
_OURS = (CONFIG, SUMMARY, METRICS, CHECKPOINTS, IMAGES, SKIPPED, DESCRIPTION, WEIGHTS)


@dataclass(frozen=True)
class Run:
    """A finished run: its folder, and what `summary.json` holds."""

    path: Path
    summary: dict[str, Any]


def claim(out: str | None, data: object) -> Path:
    """Make a run folder ours, by being the one that creates its config file."""
    if out is not None:
        folder = Path(out).expanduser()
        if not _claimed(folder):
            taken = next((name for name in _OURS if (folder / name).exists()), CONFIG)
            raise InputError(
                f"out: {out} already holds a run, or a file that one writes ({taken}). Choose another folder."
            )
        return folder
    label = re.sub(r"[^\w-]+", "-", _data_name(data))[:40].strip("-")
    name = "-".join(filter(None, [time.strftime("%Y%m%d-%H%M%S"), label]))
    return next(filter(_claimed, (Path("runs", f"{name}-{n}" if n > 1 else name) for n in count(1))))


def release(folder: Path) -> None:
    """Undo `claim` after a run that trained nothing, so that the same `out` can be tried again."""
    if not any((folder / name).exists() for name in (CHECKPOINTS, WEIGHTS)):
        for name in (CONFIG, METRICS, IMAGES, SKIPPED):
            (folder / name).unlink(missing_ok=True)
        with suppress(OSError):
            folder.rmdir()


def _claimed(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any((folder / name).exists() for name in _OURS):
            return False
        with suppress(FileExistsError):
            (folder / CONFIG).touch(exist_ok=False)
            return True
    except OSError as error:
        raise InputError(f"out: cannot write in {folder}: {error.strerror}. Choose another folder.") from error
    return False


def _data_name(data: object) -> str:
    if not isinstance(data, str):
        return ""
    path = Path(data).absolute()
    name = path.stem if path.is_file() else path.name
    return path.parent.name if name.lower() in ("train", "training", "images", "labels") else name


def write_lists(folder: Path, feeds: Iterable[Feed]) -> dict[str, int]:
    """Record which image went where, and what was skipped. Returns a count for each reason to skip."""
    feeds = list(feeds)

    def used() -> Iterator[tuple[str, str, str, str]]:
        for feed in feeds:
            images = feed.images
            for split in ("train", "val", "test"):
                for at in getattr(images, split):
                    label = images.task.decode(images.labels[at], images.classes)
                    text = label if isinstance(label, str) else json.dumps(label, ensure_ascii=False)
                    yield str(images.images[at]), text, split, feed.pixels.keys[at].hex()

    files.write_csv(folder / IMAGES, ["path", "label", "split", "digest"], used())
    skipped = [
        (name, why, detail) for feed in feeds for why, each in feed.images.skipped.items() for name, detail in each
    ]
    if skipped:
        files.write_csv(folder / SKIPPED, ["path", "reason", "detail"], skipped)
    return {why: sum(row[1] == why for row in skipped) for why in dict.fromkeys(row[1] for row in skipped)}


def listed_images(folder: Path, *splits: str) -> Iterator[dict[str, str]]:
    rows = files.read_csv(folder / IMAGES) if (folder / IMAGES).is_file() else []
    return (row for row in rows if row["split"] in splits)


def held_out_images(folder: Path, architecture: Architecture) -> Listing:
    """The very images that the run validated on, whatever has been added to the data since."""
    task = TASKS[architecture.task]
    listing = Listing(task=task, columns=architecture.classes)
    for row in listed_images(folder, "val"):
        listing.add(row["path"], row["label"] if task is MULTICLASS else tuple(json.loads(row["label"])))
    return listing


def read_summary(folder: Path) -> dict[str, Any]:
    """Empty for a run that did not finish."""
    try:
        summary: dict[str, Any] = json.loads((folder / SUMMARY).read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise InputError(f"{folder / SUMMARY} is damaged. Copy it again from the original.") from error
    return summary


def joined_validation(folder: Path) -> bool:
    return bool((read_summary(folder).get("val") or {}).get("joined"))


def learnt_from(folder: Path, joined: bool) -> set[str]:
    """The digests of the images that a run's model learnt from. `joined` says whether its val images count."""
    return {row["digest"] for row in listed_images(folder, "train", *(["val"] if joined else []))}
